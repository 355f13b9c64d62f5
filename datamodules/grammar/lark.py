"""Pieces of grammars in llguidance's Lark."""

import json
from collections.abc import Iterable
from itertools import count
from typing import Any

ANY = "/(?s:.*)/"
# Free spacing would let a weak model write spaces until its limit.
_JSON_LAYOUT = {"item_separator": ", ?", "key_separator": ": ?", "whitespace_flexible": False}


class Grammar:
    """Its lexer is greedy and never goes back, so free text and what ends it must be one terminal."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._numbers = count()

    def new_name(self) -> str:
        return f"r{next(self._numbers)}"

    def rule(self, *choices: str, name: str | None = None) -> str:
        name = name or self.new_name()
        self._lines.append(f"{name}: {' | '.join(choices)}")
        return name

    def terminal(self, pattern: str) -> str:
        return self.rule(pattern, name=self.new_name().upper())

    def json(self, schema: dict[str, Any], lenient: bool = False) -> str:
        options = _JSON_LAYOUT | {"lenient": lenient}
        return self.rule(f"%json {json.dumps(schema | {'x-guidance': options})}")

    def text(self, start: str) -> str:
        # With forcing, fixed text could be spelt only as the tokenizer would spell it alone.
        return "\n".join(['%llguidance {"no_forcing": true}', f"start: {start}", *self._lines])


def literal(text: str) -> str:
    return json.dumps(text) if text else ""


def optional(pattern: str) -> str:
    return f"({pattern})?" if pattern else ""


def without(markers: Iterable[str], text: str = ANY) -> str:
    """A pattern for such `text` as holds none of them."""
    listed = " | ".join(map(literal, sorted(set(markers))))
    return f"(({text}) & ~({ANY} ({listed}) {ANY}))" if listed else text
