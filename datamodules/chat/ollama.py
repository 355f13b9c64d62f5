"""Ollama's Modelfile, with a chat template again in Go's language, which is the only one that it runs."""

import json
import re
import warnings
from typing import Any

from datamodules.chat.known_syntaxes import HERMES
from datamodules.chat.prompts import Chat
from envs.messages import Message, Tool, tidy_messages

# Stand-ins for text. The template's own layout is what stands between them.
_SYSTEM, _USER, _REPLY, _NEXT, _RESULT, _OTHER, _END = (f"\ue000{number}\ue001" for number in range(7))
_TOOLS: list[Tool] = [{"type": "function", "function": {"name": name}} for name in ("f", "g")]
# Ollama takes the first text under `if .ToolCalls` for the tag that opens a call.
_CALLS = (
    "{{ $calls := .ToolCalls }}{{ if and .Content $calls }}\n{{ end }}"
    "{{ if .ToolCalls }}{{ range $n, $_ := .ToolCalls }}"
    '<tool_call>\n{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}\n</tool_call>'
    "{{ if gt (len (slice $calls $n)) 1 }}\n{{ end }}{{ end }}{{ end }}"
)
# Each <NAME> is what the template writes between two messages' texts.
_TALK = (
    '{{ $last := "" }}{{ range .Messages }}{{ if ne .Role "system" }}'
    '{{ if eq .Role "user" }}{{ if $last }}<reply to user>{{ end }}{{ .Content }}'
    '{{ else if eq .Role "tool" }}'
    '{{ if eq $last "tool" }}<result to result>{{ else }}<call to result>{{ end }}{{ .Content }}'
    '{{ else }}{{ if eq $last "tool" }}<result to cue>{{ else }}<user to reply>{{ end }}{{ .Content }}<calls>'
    "{{ end }}{{ $last = .Role }}{{ end }}{{ end }}"
    '{{ if eq $last "tool" }}<result to cue>{{ else }}<user to cue>{{ end }}'
)


def modelfile(chat: Chat, prompt_format: dict[str, Any]) -> str:
    """Ollama's own defaults of sampling and of length are not those of validation."""
    generation, template = prompt_format["generation"], ollama_template(chat)
    stops = [chat.decode([token]) for token in generation["eos_token_id"]] + (
        generation["stop_strings"] or []
    )
    settings = {"temperature": generation.get("temperature", 0), "top_k": 0, "top_p": 1, "repeat_penalty": 1}
    settings |= {"num_ctx": prompt_format["max_context_tokens"], "num_predict": generation["max_new_tokens"]}
    # Of a mixture's several prompts, only the caller knows which fits.
    system = prompt_format["system_prompt"] * (len(set(prompt_format["system_prompts"].values())) < 2)
    if template and not _is_quotable(system):
        template = template.replace("{{ .System }}", "{{ $system }}").replace("if .System", "if $system")
        template, system = f"{{{{ $system := or .System {_go_string(system)} }}}}{template}", ""
    lines = ["FROM .", *(f"PARAMETER {name} {value}" for name, value in settings.items())]
    for name, text in [
        ("TEMPLATE", template),
        ("SYSTEM", system),
        *(("PARAMETER stop", one) for one in stops),
    ]:
        if text and _is_quotable(text):
            lines.append(f'{name} """{text}"""')
        elif text:
            warnings.warn(f"A Modelfile cannot hold {name} {text!r:.60}, which is left out.", stacklevel=1)
    return "\n".join(lines) + "\n"


def _is_quotable(text: str) -> bool:
    """A Modelfile has no escapes, and its reader drops what is not printable."""
    return '"""' not in text and re.sub("[\n\t]", "", text).isprintable()


def _go_string(text: str) -> str:
    escaped = (one if one.isprintable() and one not in '"\\' else f"\\U{ord(one):08x}" for one in text)
    return f'"{"".join(escaped)}"'


def ollama_template(chat: Chat) -> str | None:
    """None for an agent with tools, unless calls are JSON between Hermes's tags and tools are listed so."""

    def layout(*said: tuple[str, str] | Message, tools: bool = False) -> str:
        listed = [one if isinstance(one, dict) else {"role": one[0], "content": one[1]} for one in said]
        text = chat.decode(chat.prompt_ids(tidy_messages(listed), _TOOLS * tools))
        text = text.removeprefix(chat.decode(chat.tokenizer.encode("")))  # Ollama adds those tokens itself
        return text.replace("{{", '{{ "{{" }}').replace(_SYSTEM, "{{ .System }}") + _END

    def head(tools: bool) -> str:
        both = (layout(*system, ("user", _USER), tools=tools) for system in ([("system", _SYSTEM)], []))
        first, second = (text.partition(_USER)[0] for text in both)
        return "{{ if .System }}" + first + "{{ else }}" + second + "{{ end }}"

    talk, opening = layout(("user", _USER), ("assistant", _REPLY), ("user", _NEXT)), head(False)
    joints = {
        "user to reply": (_USER, _REPLY),
        "reply to user": (_REPLY, _NEXT),
        "user to cue": (_NEXT, _END),
    }
    parts = {name: _between(talk, *ends) for name, ends in joints.items()}
    if chat.has_met_tools:
        if chat.calls.syntax is not HERMES or not (listing := _with_any_tools(head(True))):
            return None
        opening = "{{ if .Tools }}" + listing + "{{ else }}" + opening + "{{ end }}"
        calling = {"role": "assistant", "tool_calls": [{"name": "f"}, {"name": "f"}]}
        talk = layout(("user", _USER), calling, ("tool", _RESULT), ("tool", _OTHER), tools=True)
        parts["calls"], parts["call to result"] = (
            _CALLS,
            talk.partition(_RESULT)[0].rpartition("</tool_call>")[2],
        )
        parts["result to result"] = _between(talk, _RESULT, _OTHER)
        parts["result to cue"] = _between(talk, _OTHER, _END)
    return opening + re.sub("<([a-z ]+)>", lambda found: parts.get(found[1], ""), _TALK)


def _between(text: str, first: str, second: str) -> str:
    return text.partition(first)[2].partition(second)[0]


def _with_any_tools(head: str) -> str | None:
    for field, tools in ((".", _TOOLS), (".Function", [tool["function"] for tool in _TOOLS])):
        if (listed := "\n".join(map(json.dumps, tools))) in head:
            loop = "{{ range $n, $_ := .Tools }}{{ if $n }}\n{{ end }}{{ json " + field + " }}{{ end }}"
            return head.replace(listed, loop)
    return None
