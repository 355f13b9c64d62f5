"""Takes back what an Arrow table adds: each object in a column gets the keys of all the others, with nulls.

A file of any format may have been a table. A null may also be meant, so only a padded row loses any.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from envs.messages import Message, Tool, calls_of, tool_call

_SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_TAKE_NULL = ("default", "const", "example")


def was_tabled(listed: Sequence[Any]) -> bool:
    """Only a table gives a user's message the `tool_calls` of the assistant's."""
    return any(
        isinstance(one, Mapping)
        and one.get("role") in ("user", "system")
        and any(one.get(name, ...) is None for name in ("tool_calls", "function_call"))
        for one in listed
    )


def without_nulls(value: Any) -> Any:
    """Text is left alone, and so are arguments that were kept as JSON text."""
    if isinstance(value, dict):
        return {key: without_nulls(one) for key, one in value.items() if one is not None}
    return [without_nulls(one) for one in value] if isinstance(value, list) else value


def unpadded_tools(tools: list[Tool], is_tabled: bool) -> list[Tool]:
    schemas = [tool["function"].get("parameters") for tool in tools]
    if not (is_tabled or any(map(_has_padding, schemas))):
        return tools
    bare = without_nulls(tools)
    for tool, schema in zip(bare, schemas, strict=True):
        if schema is not None:
            tool["function"]["parameters"] = _unpadded_schema(schema)
    return bare


def unpadded_calls(messages: list[Message], tools: Sequence[Tool], is_tabled: bool) -> list[Message]:
    """Of tidy messages. `is_tabled` says that their arguments were objects in a table."""
    schemas = {tool["function"]["name"]: _fields(tool["function"].get("parameters")) for tool in tools}
    calls = [call for message in messages for call in calls_of(message)]
    if not (is_tabled or any(_has_foreign_null(one["arguments"], schemas.get(one["name"])) for one in calls)):
        return messages

    def bare(message: Message) -> list[dict[str, Any]]:
        return [
            tool_call(one["name"], _fitted(one["arguments"], schemas.get(one["name"])), given["id"])
            for one, given in zip(calls_of(message), message["tool_calls"], strict=True)
        ]

    return [one | {"tool_calls": bare(one)} if "tool_calls" in one else one for one in messages]


def _has_padding(schema: Any) -> bool:
    """A null where JSON Schema allows none."""
    if isinstance(schema, list):
        return any(map(_has_padding, schema))
    inner = [
        one
        for key, value in _fields(schema).items()
        if key not in (*_TAKE_NULL, "examples")
        for one in (value.values() if key in _SCHEMA_MAPS and isinstance(value, dict) else [value])
    ]
    return any(one is None or _has_padding(one) for one in inner)


def _unpadded_schema(schema: Any) -> Any:
    """A default of null stays where the type allows it, as pydantic writes an optional field."""
    if not isinstance(schema, dict):
        return list(map(_unpadded_schema, schema)) if isinstance(schema, list) else schema
    return {
        key: _unpadded_schema(value)
        for key, value in schema.items()
        if value is not None or (key == "default" and "null" in _types(schema))
    }


def _has_foreign_null(arguments: dict[str, Any], schema: dict[str, Any] | None) -> bool:
    if schema is None or schema.get("additionalProperties"):
        return False
    return any(
        value is None and key not in _fields(schema.get("properties")) for key, value in arguments.items()
    )


def _fitted(value: Any, schema: Any) -> Any:
    """A required null stays. A table also makes floats of a column that has one."""
    schema = _fields(schema)
    if isinstance(value, dict):
        own, required = _fields(schema.get("properties")), schema.get("required")
        return {
            key: _fitted(one, own.get(key))
            for key, one in value.items()
            if one is not None
            or (isinstance(required, list) and key in required and "null" in _types(own.get(key)))
        }
    if isinstance(value, list):
        return [_fitted(one, schema.get("items")) for one in value]
    is_whole = isinstance(value, float) and value.is_integer() and _types(schema) - {"null"} == {"integer"}
    return int(value) if is_whole else value


def _types(schema: Any) -> set[str]:
    kind, choices = _fields(schema).get("type"), _fields(schema).get("anyOf")
    own = {one for one in (kind if isinstance(kind, list) else [kind]) if isinstance(one, str)}
    return own.union(*map(_types, choices if isinstance(choices, list) else ()))


def _fields(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
