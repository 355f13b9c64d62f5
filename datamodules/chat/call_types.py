"""An argument's type, by its schema, where a call spells it as text."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

import regex

from envs.messages import Tool

_TYPES = {
    "null": type(None),
    "boolean": bool,
    "integer": int,
    "number": float,
    "string": str,
    "array": list,
    "object": dict,
}
_ANY = frozenset(_TYPES.values())
_PYTHON = {"None": "null", "True": "true", "False": "false"}


class Parameters:
    """Those of one tool. A schema may come from a client, and so may be anything."""

    def __init__(self, name: str, tools: Sequence[Tool]) -> None:
        functions = (tool.get("function", tool) for tool in tools)
        self._root = next((one.get("parameters") for one in functions if one.get("name") == name), None)
        self._objects = list(self._parts(self._root, set()))
        self.names = {key for one in self._objects for key in _table(one, "properties")}

    def from_quoted(self, key: str, value: Any) -> Any:
        """Where the form has quotes, text is only converted if it could not stay."""
        types = self._types(key)
        return _lenient(value, types) if isinstance(value, str) and str not in types else value

    def from_bare(self, key: str, text: str, writes_python: bool) -> Any:
        """Where it has none, text that may stay does, unless it is just how another type is written."""
        types = self._types(key)
        if str not in types:
            return _lenient(text, types)
        with suppress(ValueError, RecursionError):
            spelt = _PYTHON.get(text, text) if writes_python else text
            value = _from_json(spelt)
            is_exact = text == text.strip() if isinstance(value, list | dict) else json.dumps(value) == spelt
            if is_exact and type(value) in types - {str} and not self._is_a_choice(key, text):
                return value
        return text

    def _schemas(self, key: str) -> list[Any]:
        named = [one["properties"][key] for one in self._objects if key in _table(one, "properties")]
        patterns = (pair for one in self._objects for pair in _table(one, "patternProperties").items())
        others = [one["additionalProperties"] for one in self._objects if "additionalProperties" in one]
        return named or [schema for pattern, schema in patterns if _fits(pattern, key)] or others

    def _types(self, key: str) -> frozenset[type]:
        if self._root is None:
            return frozenset({str})
        return frozenset().union(*(self._allowed(one, ()) for one in self._schemas(key))) or _ANY

    def _is_a_choice(self, key: str, text: str) -> bool:
        parts = (part for schema in self._schemas(key) for part in self._parts(schema, set()))
        return any(text in _choices(part) for part in parts)

    def _allowed(self, schema: Any, followed: tuple[str, ...]) -> frozenset[type]:
        if not isinstance(schema, dict):
            return _ANY
        types, declared = _ANY, schema.get("type")
        names = [str(name).lower() for name in (declared if isinstance(declared, list) else [declared])]
        if named := {_TYPES[name] for name in names if name in _TYPES}:
            types &= named | ({int} if float in named else set())
        if choices := _choices(schema):
            types &= set(map(type, choices))
        if isinstance(link := schema.get("$ref"), str):
            is_a_loop = link in followed
            types &= frozenset() if is_a_loop else self._allowed(self._linked(link), (*followed, link))
        for part in _listed(schema, "allOf"):
            types &= self._allowed(part, followed)
        for parts in filter(None, (_listed(schema, "anyOf"), _listed(schema, "oneOf"))):
            types &= frozenset().union(*(self._allowed(part, followed) for part in parts))
        return types | {type(None)} if schema.get("nullable") else types

    def _parts(self, schema: Any, seen: set[int]) -> Iterator[dict[str, Any]]:
        """A schema, and all that it is made of."""
        if isinstance(schema, dict) and id(schema) not in seen:
            seen.add(id(schema))
            yield schema
            joined = [part for word in ("allOf", "anyOf", "oneOf") for part in _listed(schema, word)]
            for part in (self._linked(str(schema.get("$ref"))), *joined):
                yield from self._parts(part, seen)

    def _linked(self, link: str) -> Any:
        """Only within the schema: nothing is fetched."""
        start, *steps = unquote(link).split("/")
        node: Any = self._root if start == "#" else None
        for step in steps:
            node = {str(place): one for place, one in enumerate(node)} if isinstance(node, list) else node
            node = node.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
        return node


def _lenient(text: str, types: frozenset[type]) -> Any:
    """Text that is none of these types stays, for the tool to refuse."""
    word = text.strip()
    readings = [_PYTHON.get(word.capitalize(), word), regex.sub(r"^\+?(-?)0*(?=\d)", r"\1", word)]
    for reading in (*readings, {"1": "true", "0": "false"}.get(word, "")):
        with suppress(ValueError, RecursionError):
            value = _from_json(reading)
            if type(value) in types:
                return value
            if type(value) is float and value.is_integer() and int in types:
                return int(value)
    return text


def _from_json(text: str) -> Any:
    json.dumps(value := json.loads(text), allow_nan=False, ensure_ascii=False).encode()  # as a client must
    return value


def _fits(pattern: str, key: str) -> bool:
    try:
        return bool(regex.search(pattern, key, timeout=1))
    except (regex.error, TimeoutError):
        return False


def _choices(schema: dict[str, Any]) -> list[Any]:
    return [schema["const"]] if "const" in schema else _listed(schema, "enum")


def _table(schema: dict[str, Any], word: str) -> dict[str, Any]:
    return schema[word] if isinstance(schema.get(word), dict) else {}


def _listed(schema: dict[str, Any], word: str) -> list[Any]:
    return schema[word] if isinstance(schema.get(word), list) else []
