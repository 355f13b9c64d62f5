"""The ways in which models spell a call."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import regex

from datamodules.chat.call_syntax import STRING, Call, Syntax
from datamodules.chat.call_types import Parameters
from envs.messages import Tool


class GemmaSyntax(Syntax):
    """JSON with bare keys, and with a token for a quote. transformers reads only some keys and no None."""

    _strings = r'<\|"\|>(?P<text>(?:(?!:<\|"\|>[^],}]).)*?)<\|"\|>(?=\s*[],:}])|' + STRING

    def _parsed(self, piece: str, tools: Sequence[Tool]) -> Any:
        def as_json(found: regex.Match[str]) -> str:
            text = found["key"] if found["text"] is None else found["text"]
            return json.dumps(text) if text is not None else "null" if found[0] == "None" else found[0]

        if not (opening := self._opening.match(piece)):
            return None
        key = r'(?<=[{,]\s*)(?P<key>[^][{},:"<\s][^][{},:"<]*?)(?=\s*:)'
        body = piece[opening.end() :].removesuffix(self.field["close"])
        arguments = json.loads(regex.sub(f"{self._strings}|{key}|None", as_json, body, flags=regex.DOTALL))
        return {"name": opening["name"], "arguments": arguments}


@dataclass(frozen=True, eq=False, kw_only=True)
class TaggedSyntax(Syntax):
    """Values stand bare between tags, so only what follows a tag says whether it ends one."""

    before_value: str  # a pattern, with the group `key`
    after_value: str
    padding: str = ""  # on both sides of a value
    after_values: str = ""

    def _reading(self, text: str, opened: regex.Match[str], tools: Sequence[Tool]) -> tuple[int, list[Call]]:
        start, nearest = opened.start(), self._end_after(text, opened.end())
        if not self._opening.match(text, start):
            return nearest, [Call("", {}, "it names no function")]
        failed = None
        for end in self._possible_ends(text, start):
            calls = self._read(text[start:end], tools)
            if calls[0].fault:
                failed = end, calls
                continue
            following = self._opener.search(text, end)
            if (stray := text.rfind(self.after_value, end, following and following.start())) >= 0:
                return stray, [Call("", {}, "it is not clear where its last value ends")]
            return end, calls
        return failed or (nearest, [Call("", {}, "it is not closed")])

    def _possible_ends(self, text: str, start: int) -> Iterator[int]:
        """Each closer before the next call, but those of calls that a value quotes."""
        depth, markers = 0, f"{self._opening.pattern}|(?P<closer>{self.field['close']})"
        for found in regex.finditer(markers, text, pos=start):
            if not found["closer"] and depth <= 0 and found.start() > start:
                return
            depth += -1 if found["closer"] else 1
            if depth <= 0:
                yield found.end()

    def _parsed(self, piece: str, tools: Sequence[Tool]) -> Any:
        opening = self._opening.search(piece)
        assert opening
        body = piece[opening.end() :].removesuffix(self.field["close"]).rstrip()
        body = body.removesuffix(self.after_values)
        quoted = f"{self._opening.pattern}.*?{self.field['close']}"
        bare = regex.sub(quoted, lambda found: "-" * len(found[0]), body, flags=regex.DOTALL)
        argument = regex.compile(
            rf"\s*{self.before_value}{self.padding}(?P<value>.*?){self.padding}{self.after_value}"
            rf"(?=\s*(?:{self.before_value.replace('?P<key>', '?:')}|\Z))",
            regex.DOTALL,
        )
        arguments: dict[str, str] = {}
        position, unclosed = 0, list[str]()
        while bare[position:].strip():
            if not (found := argument.match(bare, position)):
                raise ValueError(
                    f"each argument must end with {self.after_value}, and have nothing beside it"
                )
            if found["key"] in arguments:
                raise ValueError(f"it gives {found['key']} twice")
            if unclosed and self.after_value in found["value"]:
                raise ValueError("it is not clear where a value ends")
            unclosed += regex.findall(self.before_value, found["value"].rpartition(self.after_value)[2])
            arguments[found["key"]], position = body[slice(*found.span("value"))], found.end()
        if lost := sorted(Parameters(opening["name"], tools).names.intersection(unclosed) - arguments.keys()):
            raise ValueError(f"the value before {lost[0]} is not closed")
        return {"name": opening["name"], "arguments": arguments}


def _field(
    content: str, arguments: str | None = "{content}", name: str = "{name}", **more: Any
) -> dict[str, Any]:
    function = {"name": name, "arguments": arguments} if arguments else "{content}"
    return {
        "content": content,
        "repeats": True,
        "transform": {"type": "function", "function": function},
        **more,
    }


def _tagged(opening: str, before: str, after: str, padding: str = "", last: str = "") -> TaggedSyntax:
    follows = "|".join(filter(None, [before.replace("?P<key>", "?:"), last, r"\Z"]))
    tags = {
        "tag_pattern": rf"{before}{padding}(?P<value>.*?){padding}{after}(?=\s*(?:{follows}))",
        "value_parser": {"name": "text", "args": {"strip": False}},
    }
    field = _field("xml-inline", open_pattern=opening, close="</tool_call>", content_args=tags)
    return TaggedSyntax(
        field, "<tool_call>", before_value=before, after_value=after, padding=padding, after_values=last
    )


_LLAMA_CALL = r'\{\s*(?:"type":\s*"function",\s*)?"name":\s*"[^"]*",\s*"parameters"'

HERMES = Syntax(_field("json", None, open="<tool_call>", close="</tool_call>"))
SYNTAXES = (
    HERMES,  # Qwen 2.5 and 3
    _tagged(  # Qwen 3.5 and Coder, Nemotron
        r"<tool_call>\s*<function=(?P<name>[^<>\n]+)>",
        r"<parameter=(?P<key>[^<>\n]+)>",
        "</parameter>",
        padding=r"\n?",
        last="</function>",
    ),
    _tagged(  # GLM, Laguna
        r"<tool_call>\s*(?P<name>[^\s<]+)(?=\s*(?:<arg_key>|</tool_call>))",
        r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>",
        "</arg_value>",
    ),
    GemmaSyntax(  # Gemma 4
        _field(
            "json",
            open_pattern=r"<\|tool_call>call:(?P<name>[^{]+)(?=\{)",
            close="<tool_call|>",
            content_args={"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
        ),
        opener=r"<\|tool_call>",
    ),
    Syntax(  # LFM 2.5
        _field(
            "python-call-list",
            "{arguments}",
            open="<|tool_call_start|>",
            close="<|tool_call_end|>",
            transform_each=True,
        )
    ),
    Syntax(  # Mistral
        _field("json", open_pattern=r"\[TOOL_CALLS\](?P<name>[^\[]+)(?:\[CALL_ID\]\w+)?\[ARGS\]"),
        opener=r"\[TOOL_CALLS\]",
    ),
    Syntax(  # Llama 3.1 and 3.2
        _field(
            "json", "{content.parameters}", "{content.name}", open_pattern=r"^(?:<\|python_tag\|>)?\s*(?=\{)"
        ),
        opener=rf"(?:<\|python_tag\|>\s*)?{_LLAMA_CALL}",
    ),
)
