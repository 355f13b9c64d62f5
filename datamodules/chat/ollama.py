"""A chat template again in Go's template language, which is the only one that Ollama runs."""

import json

from datamodules.chat.call_syntax import HERMES
from datamodules.chat.prompts import Chat
from envs.messages import Message, Tool, tidy_messages

# Stand-ins for text. The template's own layout is what stands between them.
_SYSTEM, _USER, _REPLY, _NEXT, _RESULT, _OTHER = (f"\ue000{number}\ue001" for number in range(6))
_TOOLS: list[Tool] = [{"type": "function", "function": {"name": name}} for name in ("f", "g")]
# Ollama takes the first text under `if .ToolCalls` for the tag that opens a call.
_CALLS = (
    "{{ $calls := .ToolCalls }}{{ if and .Content $calls }}\n{{ end }}"
    "{{ if .ToolCalls }}{{ range $n, $_ := .ToolCalls }}"
    '<tool_call>\n{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}\n</tool_call>'
    "{{ if gt (len (slice $calls $n)) 1 }}\n{{ end }}{{ end }}{{ end }}"
)


def ollama_template(chat: Chat) -> str | None:
    """None unless calls are JSON between Hermes's tags, and tools are listed as JSON."""

    def layout(*said: tuple[str, str] | Message, tools: bool = False) -> str:
        listed = [one if isinstance(one, dict) else {"role": one[0], "content": one[1]} for one in said]
        text = chat.decode(chat.prompt_ids(tidy_messages(listed), _TOOLS * tools))
        return text.removeprefix(chat.decode(chat.tokenizer.encode("")))  # Ollama adds those tokens itself

    def between(text: str, first: str, second: str) -> str:
        return _literal(text.partition(first)[2].partition(second)[0] if second else text.partition(first)[2])

    if not chat.has_met_tools:
        with_tools, calls = "", ""
    elif chat.calls.syntax is not HERMES:
        return None
    else:
        calling = {"role": "assistant", "tool_calls": [{"name": "f"}, {"name": "f"}]}
        text = layout(("user", _USER), calling, ("tool", _RESULT), ("tool", _OTHER), tools=True)
        heads = [layout(*system, ("user", _USER), tools=True) for system in ([("system", _SYSTEM)], [])]
        listings = [_listing(_literal(head.partition(_USER)[0])) for head in heads]
        if None in listings:
            return None
        with_tools = "{{ if .Tools }}{{ if .System }}%s{{ else }}%s{{ end }}{{ else }}" % tuple(listings)  # noqa: UP031
        after_calls = _literal(text.partition(_RESULT)[0].rpartition("</tool_call>")[2])
        calls = (
            '{{ else if eq .Role "tool" }}{{ if eq $last "tool" }}' + between(text, _RESULT, _OTHER)
            + "{{ else }}" + after_calls + "{{ end }}{{ .Content }}"
        )  # fmt: skip
        after_results = between(text, _OTHER, "")
    heads = [layout(*system, ("user", _USER)).partition(_USER)[0] for system in ([("system", _SYSTEM)], [])]
    talk = layout(("user", _USER), ("assistant", _REPLY), ("user", _NEXT))
    after_results = after_results if calls else between(talk, _NEXT, "")
    parts = [
        with_tools
        + "{{ if .System }}"
        + _literal(heads[0])
        + "{{ else }}"
        + _literal(heads[1])
        + "{{ end }}",
        "{{ end }}" * bool(with_tools),
        '{{ $last := "" }}{{ range .Messages }}{{ if ne .Role "system" }}',
        '{{ if eq .Role "user" }}{{ if $last }}' + between(talk, _REPLY, _NEXT) + "{{ end }}{{ .Content }}",
        calls,
        '{{ else }}{{ if eq $last "tool" }}' + after_results + "{{ else }}" + between(talk, _USER, _REPLY),
        "{{ end }}{{ .Content }}" + _CALLS * bool(calls),
        "{{ end }}{{ $last = .Role }}{{ end }}{{ end }}",
        '{{ if eq $last "tool" }}' + after_results + "{{ else }}" + between(talk, _NEXT, "") + "{{ end }}",
    ]
    return "".join(parts).replace(_SYSTEM, "{{ .System }}")


def _listing(head: str) -> str | None:
    for field, tools in ((".", _TOOLS), (".Function", [tool["function"] for tool in _TOOLS])):
        before, found, after = head.partition("\n".join(map(json.dumps, tools)))
        if found:
            return (
                before
                + "{{ range $n, $_ := .Tools }}{{ if $n }}\n{{ end }}{{ json "
                + field
                + " }}{{ end }}"
                + after
            )
    return None


def _literal(text: str) -> str:
    return text.replace("{{", '{{ "{{" }}')
