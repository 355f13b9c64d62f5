"""The ways in which models spell a call, each as a field of one of transformers' response templates."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import regex
from transformers.utils.chat_parsing import parse_response

from envs.messages import Tool


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any]
    fault: str = ""  # why it could not be read


@dataclass(frozen=True)
class Syntax:
    """`opener` finds where a call is tried, if that takes less than the field's own opening."""

    field: dict[str, Any]
    opener: str | None = None

    @property
    def has_closer(self) -> bool:
        return self._closer is not None

    def start_in(self, text: str) -> int | None:
        found = self._opener.search(text)
        return found.start() if found else None

    def end_in(self, text: str) -> int:
        """Of the last call, or of its opening where nothing closes one."""
        found = list(self._closer.finditer(text)) if self._closer else []
        return found[-1].end() if found else self.start_in(text) or 0

    def calls_in(self, text: str, tools: Sequence[Tool]) -> list[Call]:
        """One by one, so that a malformed call costs no other."""
        return [call for piece, closed in self._pieces(text) for call in self._read(piece, closed, tools)]

    def _pieces(self, text: str) -> Iterator[tuple[str, bool]]:
        position = 0
        while opened := self._opener.search(text, position):
            ended = (self._closer or self._opener).search(text, opened.end())
            position = len(text) if not ended else ended.end() if self._closer else ended.start()
            yield text[opened.start() : position].rstrip("; \n"), bool(ended) or not self._closer

    def _read(self, piece: str, closed: bool, tools: Sequence[Tool]) -> list[Call]:
        spec = {"start_anchor": "\0", "fields": {"tool_calls": self.field}}
        try:
            if not closed and self.field["content"] != "json":  # JSON shows by itself that it is whole
                raise ValueError("it is not closed")
            found = parse_response(piece, spec, prefix="", tools=list(tools)).get("tool_calls")
            return [_call(one) for one in _flat(found)] or [Call("", {}, "it names no function")]
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            return [Call("", {}, str(error.__cause__ or error).partition("\n")[0][:200])]

    @cached_property
    def _opener(self) -> regex.Pattern[str]:
        return regex.compile(self.opener or _pattern(self.field, "open"), regex.DOTALL)

    @cached_property
    def _closer(self) -> regex.Pattern[str] | None:
        pattern = _pattern(self.field, "close")
        return regex.compile(pattern, regex.DOTALL) if pattern else None


def _pattern(field: dict[str, Any], side: str) -> str:
    literals = field.get(side, [])
    literals = [literals] if isinstance(literals, str) else literals
    return field.get(f"{side}_pattern") or "|".join(map(regex.escape, literals))


def _flat(found: Any) -> list[Any]:
    return (
        [one for part in found for one in _flat(part)] if isinstance(found, list) else [found] * bool(found)
    )


def _call(parsed: Any) -> Call:
    function = parsed.get("function", parsed) if isinstance(parsed, dict) else None
    if not isinstance(function, dict) or not function.get("name") or not isinstance(function["name"], str):
        raise ValueError('it needs a "name"')
    arguments = function.get("arguments", function.get("parameters", {}))
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(arguments, dict):
        raise ValueError("its arguments must be an object")
    json.dumps(
        [function["name"], arguments], allow_nan=False, ensure_ascii=False
    ).encode()  # as a client must
    return Call(function["name"], arguments)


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


def _tags(pattern: str) -> dict[str, Any]:
    return {"tag_pattern": pattern, "value_parser": {"name": "text", "args": {"strip": False}}}


_LLAMA_CALL = r'\{\s*(?:"type":\s*"function",\s*)?"name":\s*"[^"]*",\s*"parameters"'

HERMES = Syntax(_field("json", None, open="<tool_call>", close="</tool_call>"))
SYNTAXES = (
    HERMES,  # Qwen 2.5 and 3
    Syntax(  # Qwen 3.5 and Coder, Nemotron
        _field(
            "xml-inline",
            open_pattern=r"<tool_call>\s*<function=(?P<name>[^>\n]+)>",
            close="</tool_call>",
            content_args=_tags(r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"),
        ),
        opener="<tool_call>",
    ),
    Syntax(  # GLM, Laguna
        _field(
            "xml-inline",
            open_pattern=r"<tool_call>\s*(?P<name>[^\s<]+)(?=\s*<)",
            close="</tool_call>",
            content_args=_tags(r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"),
        ),
        opener="<tool_call>",
    ),
    Syntax(  # Gemma 4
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
