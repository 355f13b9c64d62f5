"""The grammar of arguments that a template writes one by one, in tags or as code, and not as JSON."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from datamodules.grammar.lark import Grammar, literal, without

PROBE = {"probed_a": 111, "probed_b": 222}
_TAG = re.compile(r"<[^<>]+>")
_NUMBERS = {"integer", "number"}
_NOTES = {"title", "description", "default", "examples", "deprecated", "$defs", "definitions", "$schema"}
_KEYWORDS = {
    "string": {"type", "minLength", "maxLength"},
    "array": {"type", "items", "minItems", "maxItems"},
    "object": {"type", "properties", "required", "additionalProperties"},
}

Schema = dict[str, Any]


@dataclass(frozen=True)
class Punctuation:
    """Fields are `opening`, key, `colon`, value, `shut`, `comma`, key, …, value, `shut`, `closing`."""

    opening: str
    colon: str
    shut: str  # a tag, if one ends each value
    comma: str
    closing: str
    empty: str  # in place of all that

    @classmethod
    def of(cls, spell: Callable[[Schema], str]) -> "Punctuation":
        opening, colon, comma, _, closing = re.split("probed_[ab]|111|222", spell(PROBE))
        tag = _TAG.search(comma)
        shut = comma[: tag.end()] if tag and closing.startswith(comma[: tag.end()]) else ""
        return cls(opening, colon, shut, comma.removeprefix(shut), closing.removeprefix(shut), spell({}))


class ArgumentGrammar:
    """For one tool. What it cannot enforce raises `ValueError`, or is let pass if the tool is not strict."""

    def __init__(
        self, grammar: Grammar, spell: Callable[[Schema], str], opener: str, root: Schema, is_strict: bool
    ) -> None:
        self._grammar, self._spell, self._root, self._is_strict = grammar, spell, root, is_strict
        self._around = spell({"probed_a": 111}).split("111")
        self._quotes = self._spelled("TEXT").split("TEXT")
        self._markers = [opener, *_TAG.findall(spell({"probed_a": "TEXT"}))]
        self._as_json = _NUMBERS | {
            kind
            for kind, probe in (("object", PROBE), ("array", [PROBE]))
            if self._spelled(probe).replace(" ", "") == json.dumps(probe).replace(" ", "")
        }
        self._references: dict[tuple[str, str], str] = {}

    def fields(self, schema: Schema, marks: Punctuation, name: str = "") -> str:
        """In the schema's order."""
        self._allow(schema, _KEYWORDS["object"])
        properties, required = schema.get("properties", {}), schema.get("required", [])
        if self._is_strict and (unknown := set(required) - set(properties)):
            raise ValueError(f"{min(unknown)!r} is required, but is no property")
        later = literal(marks.closing) or '""'
        first = [] if set(required) & set(properties) else [literal(name + marks.empty)]
        starts: list[str] = []
        for key in reversed(properties):
            rest = self._grammar.rule(f"{self._value(properties[key], marks.shut)} {later}")
            starts = [f"{literal(name + marks.opening + key + marks.colon)} {rest}"] + starts * (
                key not in required
            )
            given = f"{literal(marks.comma + key + marks.colon)} {rest}"
            later = self._grammar.rule(given, *[later] * (key not in required))
        return self._grammar.rule(*starts, *first)

    def _value(self, schema: Any, shut: str) -> str:
        schema = schema if isinstance(schema, dict) else {}
        if "$ref" in schema:
            self._allow(schema, {"$ref"})
            return self._referred(schema["$ref"], shut)
        if "enum" in schema or "const" in schema:
            self._allow(schema, {"type", "enum", "const"})
            values = [schema["const"]] if "const" in schema else schema["enum"]
            return self._grammar.rule(*(literal(self._spelled(one) + shut) for one in values))
        if "anyOf" in schema:
            self._allow(schema, {"anyOf"})
            return self._grammar.rule(*(self._value(one, shut) for one in schema["anyOf"]))
        kind = schema.get("type")
        if isinstance(kind, list):
            return self._grammar.rule(*(self._value(schema | {"type": one}, shut) for one in kind))
        if kind in ("boolean", "null"):
            return self._value({"enum": [None] if kind == "null" else [True, False]}, shut)
        if kind is None:
            if self._is_strict and self._quotes[0]:
                raise ValueError("each value must have a type")
            self._allow(schema, set())
            return self._value({"type": ["string", "number", "boolean", "null"]}, shut)
        if kind == "string":
            return self._string(schema, shut)
        if shut and self._is_strict and kind in self._as_json - _NUMBERS:
            with suppress(ValueError):
                self._inside(Grammar())._value(schema, "")  # a failure would leave rules half written
                return f"{self._inside(self._grammar)._value(schema, '')} {literal(shut)}"
        return f"{self._unquoted(schema, kind)} {literal(shut)}"

    def _inside(self, grammar: Grammar) -> "ArgumentGrammar":
        """For JSON between tags. llguidance's own would let a string in it spell them."""
        inner = ArgumentGrammar(grammar, self._spelled, "", self._root, is_strict=True)
        inner._markers, inner._as_json = self._markers, _NUMBERS
        return inner

    def _unquoted(self, schema: Schema, kind: str) -> str:
        if kind in self._as_json:
            definitions = {key: self._root[key] for key in ("$defs", "definitions") if key in self._root}
            return self._grammar.json(schema | definitions, lenient=not self._is_strict)
        if kind == "object":
            if not schema.get("properties") and schema.get("additionalProperties") is not False:
                raise ValueError("an object must name its properties")
            return self.fields(schema, Punctuation.of(self._spelled))
        self._allow(schema, _KEYWORDS["array"])
        opening, comma, closing = map(literal, re.split("111|222", self._spelled([111, 222])))
        item, least, most = (
            self._value(schema.get("items"), ""),
            schema.get("minItems", 0),
            schema.get("maxItems"),
        )
        more = f"({comma} {item}){{{max(least - 1, 0)},{'' if most is None else most - 1}}}" * (most != 1)
        return f"{opening} {f'({item} {more})' + '?' * (not least) if most != 0 else ''} {closing}"

    def _string(self, schema: Schema, shut: str) -> str:
        """Tags have no escapes, so it holds none of them."""
        self._allow(schema, _KEYWORDS["string"])
        opening, closing = self._quotes
        letter = rf"([^{closing}\\\x00-\x1f]|\\[\\nrt{closing}])" if closing in ("'", '"') else "(?s:.)"
        lengths = f"{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}}"
        text = without(self._markers, f"/{letter}{lengths}/")
        return self._grammar.terminal(f"{literal(opening)} {text} {literal(closing + shut)}")

    def _referred(self, reference: str, shut: str) -> str:
        if (reference, shut) not in self._references:
            name = self._references[reference, shut] = self._grammar.new_name()
            schema: Any = self._root
            for step in reference.split("/")[1:]:
                schema = schema.get(step) if isinstance(schema, dict) else None
            if not reference.startswith("#") or schema is None:
                raise ValueError(f"{reference!r:.80} is not in its schema")
            self._grammar.rule(self._value(schema, shut), name=name)
        return self._references[reference, shut]

    def _spelled(self, value: Any) -> str:
        return self._spell({"probed_a": value}).removeprefix(self._around[0]).removesuffix(self._around[1])

    def _allow(self, schema: Schema, keywords: set[str]) -> None:
        if self._is_strict and (others := schema.keys() - keywords - _NOTES):
            raise ValueError(f"{min(others)!r} is not supported there")
