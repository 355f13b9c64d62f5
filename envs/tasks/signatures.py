"""A function's schema, and the check of a call against it. pydantic makes both from the signature."""

import inspect
import json
import re
import typing
from collections.abc import Callable
from functools import cached_property
from typing import Any

from pydantic import PydanticUserError, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema

from envs.errors import UserError
from envs.messages import Tool

MOST_PROBLEMS = 5
_CHOICES = re.compile(r"\s*\(choices:\s*(.*?)\)\s*$", re.IGNORECASE)
_WORDINGS = {
    "missing_keyword_only_argument": "missing a required argument: {!r}",
    "unexpected_keyword_argument": "got an unexpected keyword argument {!r}",
}


class BadArguments(Exception):
    """A call's arguments do not fit its tool."""


class Signature:
    """`is_method` says that the first parameter is the instance."""

    def __init__(self, function: Callable[..., Any], is_method: bool = False) -> None:
        self._function, self._is_method = function, is_method

    def schema(self) -> Tool:
        # It imports torch, so only a first worker calls it.
        from transformers.utils.chat_template_utils import parse_google_format_docstring

        try:
            if not (docstring := inspect.getdoc(self._function)):
                raise ValueError("It has no docstring.")
            summary, described, returns = parse_google_format_docstring(docstring.strip())
            function = {
                "name": self._function.__name__,
                "description": summary,
                "parameters": self._parameters_schema(described or {}),
            }
            if (returned := self._return_schema()) is not None:
                function["return"] = returned | ({} if returns is None else {"description": returns})
        except Exception as error:  # a type hint may raise anything
            raise UserError(
                f"The tool {self._function.__qualname__} needs a docstring that describes each argument "
                "under `Args:`, and type hints that pydantic can read from JSON. A method that is no tool "
                f"must start with _. {str(error).partition(chr(10))[0].partition(' Set `arbitrary')[0]}"
            ) from error
        return {"type": "function", "function": function}

    def call(self, function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        """`function` is this one, or its instance's."""
        unset = {one.name for one in self._parameters if one.default is None}  # as in `count: int = None`
        given = {name: value for name, value in arguments.items() if value is not None or name not in unset}
        try:
            checked = self._adapter.validate_json(json.dumps(given))
        except ValidationError as error:
            raise BadArguments("; ".join(map(_worded, error.errors()[:MOST_PROBLEMS]))) from error
        return function(**checked)

    @cached_property
    def _hints(self) -> dict[str, Any]:
        return typing.get_type_hints(self._function, include_extras=True)

    @cached_property
    def _parameters(self) -> list[inspect.Parameter]:
        parameters = list(inspect.signature(self._function).parameters.values())[self._is_method :]
        for one in parameters:
            if one.name not in self._hints:
                raise ValueError(f"The argument {one.name!r} has no type hint.")
            if one.kind in (one.POSITIONAL_ONLY, one.VAR_POSITIONAL):
                raise ValueError(f"The argument {one.name!r} cannot be given by name.")
        return [one.replace(kind=max(one.kind, one.KEYWORD_ONLY)) for one in parameters]

    @cached_property
    def _adapter(self) -> TypeAdapter[dict[str, Any]]:
        """Of a stand-in, since a `ValidationError` from inside the tool is not the call's fault."""

        def checked(**arguments: Any) -> dict[str, Any]:
            return arguments

        checked.__signature__ = inspect.Signature(self._parameters)  # type: ignore[attr-defined]
        checked.__annotations__ = {one.name: self._hints[one.name] for one in self._parameters}
        return TypeAdapter(typing.cast(Any, checked))

    def _parameters_schema(self, described: dict[str, str]) -> dict[str, Any]:
        schema = _tidy_schema(self._adapter)
        plain = {one.name for one in self._parameters if not isinstance(one.default, FieldInfo)}
        for name, own in schema["properties"].items():
            if name in plain:
                own.pop("default", None)
            if name in described:
                if choices := _CHOICES.search(described[name]):
                    own["enum"] = [
                        one.strip() if isinstance(one, str) else one for one in json.loads(choices[1])
                    ]
                own["description"] = _CHOICES.sub("", described[name])
            elif "description" not in own and not re.search(r'"(properties|\$ref)"', json.dumps(own)):
                raise ValueError(f"It has no description for the argument {name!r}.")
        if schema.get("additionalProperties") is False:
            del schema["additionalProperties"]
        return schema

    def _return_schema(self) -> dict[str, Any] | None:
        """Only of plain types: a model's would lengthen every prompt, and the result shows it anyway."""
        try:
            schema = _tidy_schema(TypeAdapter(self._hints["return"]))
        except (KeyError, PydanticUserError):
            return None
        return None if re.search(r'"(properties|\$ref|format)"', json.dumps(schema)) else schema


class _Unsorted(GenerateJsonSchema):
    def sort(self, value: Any, parent_key: str | None = None) -> Any:
        return value


def _tidy_schema(adapter: TypeAdapter[Any]) -> dict[str, Any]:
    """In the form that transformers gives plain types, which templates are written for.

    Several of them show neither `$defs` nor `anyOf`, so only a model that holds itself stays a reference.
    """
    schema = adapter.json_schema(schema_generator=_Unsorted)
    definitions, needed = schema.pop("$defs", {}), list[str]()

    def tidy(node: Any, inside: tuple[str, ...]) -> Any:
        if not isinstance(node, dict):
            return [tidy(one, inside) for one in node] if isinstance(node, list) else node
        node = {key: value for key, value in node.items() if key not in ("title", "discriminator")}
        if name := node.get("$ref", "").rpartition("/")[2]:
            if name not in inside:
                return tidy(definitions[name] | _without(node, "$ref"), (*inside, name))
            needed.extend({name} - {*needed})
        for key in node.keys() & {
            "items",
            "prefixItems",
            "anyOf",
            "oneOf",
            "additionalProperties",
            "propertyNames",
        }:
            node[key] = tidy(node[key], inside)
        for key in node.keys() & {"properties", "patternProperties"}:
            node[key] = {field: tidy(own, inside) for field, own in node[key].items()}
        return _compact(node)

    tidied = tidy(schema, ())
    kept = {name: tidy(definitions[name], (name,)) for name in needed}  # which may need more
    return tidied | ({"$defs": kept} if kept else {})


def _compact(node: dict[str, Any]) -> dict[str, Any]:
    if "const" in node:
        node["enum"] = [node.pop("const")]
    if "prefixItems" in node:
        node = _without(node, "minItems", "maxItems")
    if node.get("items") == {}:
        del node["items"]
    if node.get("additionalProperties") is True:
        del node["additionalProperties"]
    if parts := [one for one in node.get("anyOf", ()) if one != {"type": "null"}]:
        are_simple = all(one.keys() == {"type"} for one in parts)
        union = {"type": sorted(one["type"] for one in parts)} if are_simple else {"anyOf": parts}
        nullable = {"nullable": True} if len(parts) < len(node["anyOf"]) else {}
        node = (union if parts[1:] else parts[0]) | nullable | _without(node, "anyOf")
    return ({"type": node["type"]} if "type" in node else {}) | node


def _without(node: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in node.items() if key not in keys}


def _worded(problem: Any) -> str:
    place = ".".join(map(str, problem["loc"]))
    wording = _WORDINGS.get(problem["type"])
    return wording.format(place) if wording else f"{place}: {problem['msg']}"
