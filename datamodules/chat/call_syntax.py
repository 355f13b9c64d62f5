"""Finds a reply's calls and reads them. A marker inside a value is part of that value."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import regex
from transformers.utils.chat_parsing import parse_response

from envs.messages import Tool

STRING = r'"(?:\\.|[^"\\])*+"'
_FAULTS = (ValueError, LookupError, TypeError, RecursionError)


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any]
    fault: str = ""  # why it could not be read


@dataclass(frozen=True, eq=False)
class Syntax:
    """A `field` of one of transformers' response templates.

    `opener` finds where a call is tried, if that takes less than the field's own opening.
    """

    field: dict[str, Any]
    opener: str | None = None

    @property
    def has_closer(self) -> bool:
        return self._closer is not None

    @property
    def has_quotes(self) -> bool:
        """Without them only the schema tells text from a number."""
        options = self.field.get("content_args", {})
        parser = options.get("value_parser", {}).get("name", "text")
        return self.field.get("content") != "xml-inline" or parser != "text" or "value_parser_by" in options

    def start_in(self, text: str) -> int | None:
        found = self._opener.search(text)
        return found.start() if found else None

    def end_in(self, text: str) -> int:
        """Of the last call, or of its opening where nothing closes one."""
        found = list(self._closer.finditer(text)) if self._closer else []
        return found[-1].end() if found else self.start_in(text) or 0

    def calls_in(self, text: str, tools: Sequence[Tool]) -> list[Call]:
        """One by one, so that a malformed call costs no other. Values have the types that they spell."""
        calls, position = [], 0
        while opened := self._opener.search(text, position):
            position, found = self._reading(text, opened, tools)
            calls += found
        return calls

    def blanked(self, text: str) -> str:
        """With spaces in place of each call that can be read."""
        position = 0
        while opened := self._opener.search(text, position):
            end, calls = self._reading(text, opened, ())
            position = opened.end() if calls[0].fault else end
            if not calls[0].fault:
                text = text[: opened.start()] + " " * (end - opened.start()) + text[end:]
        return text

    def _reading(self, text: str, opened: regex.Match[str], tools: Sequence[Tool]) -> tuple[int, list[Call]]:
        """Where the call ends, and what it says. A lost quote must not swallow the next call."""
        start, nearest = opened.start(), self._end_after(text, opened.end())
        whole = self._end_after(text, max(opened.end(), start + self._value_end(text[start:])))
        calls = self._read(text[start:whole], tools)
        if calls[0].fault and whole != nearest:
            return nearest, self._read(text[start:nearest], tools)
        return whole, calls

    def _end_after(self, text: str, position: int) -> int:
        ended = (self._closer or self._opener).search(text, position)
        return len(text) if not ended else ended.end() if self._closer else ended.start()

    def _value_end(self, piece: str) -> int:
        """Where the brackets that follow the opening are all closed, or 0."""
        opening, depth = self._opening.match(piece), 0
        if not opening or not piece[opening.end() :].lstrip().startswith(("{", "[")):
            return 0
        for found in regex.finditer(rf"{self._strings}|[][{{}}]", piece, regex.DOTALL, opening.end()):
            depth += (found[0] in ("{", "[")) - (found[0] in ("}", "]"))
            if not depth:
                return found.end()
        return 0

    def _read(self, piece: str, tools: Sequence[Tool]) -> list[Call]:
        try:
            found = self._parsed(piece.rstrip("; \n"), tools)
            return [_call(one) for one in _flat(found)] or [Call("", {}, "it names no function")]
        except _FAULTS as error:
            return [Call("", {}, str(error.__cause__ or error).partition("\n")[0][:200])]

    def _parsed(self, piece: str, tools: Sequence[Tool]) -> Any:
        field = {key: value for key, value in self.field.items() if key != "close"}
        if self._closer:
            field["close_pattern"] = last = rf"(?:{self._closer.pattern})\Z"
            # JSON shows by itself that it is whole.
            if field["content"] != "json" and not regex.search(last, piece, regex.DOTALL):
                raise ValueError("it is not closed")
        if tag := field.get("content_args", {}).get("tag_pattern"):
            ends = {
                piece[one.end("value") : one.end()].strip()
                for one in regex.finditer(tag, piece, regex.DOTALL)
            }
            if any(end and end in regex.sub(tag, "", piece, flags=regex.DOTALL) for end in ends):
                raise ValueError("a value holds the tag that ends it")
        spec = {"start_anchor": "\0", "fields": {"tool_calls": field}}
        return parse_response(piece, spec, prefix="").get("tool_calls")

    @property
    def _strings(self) -> str:
        pairs = self.field.get("content_args", {}).get("string_delims", ())
        own = [f"{regex.escape(first)}.*?{regex.escape(last)}" for first, last in pairs]
        python = [STRING.replace('"', "'")] * (self.field.get("content") == "python-call-list")
        return "|".join([*own, *python, STRING])

    @cached_property
    def _opening(self) -> regex.Pattern[str]:
        return regex.compile(_pattern(self.field, "open"), regex.DOTALL)

    @cached_property
    def _opener(self) -> regex.Pattern[str]:
        return regex.compile(self.opener, regex.DOTALL) if self.opener else self._opening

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
