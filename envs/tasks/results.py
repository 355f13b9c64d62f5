"""What a tool returns, as the text that the model reads."""

import base64
import dataclasses
import json
from collections.abc import Collection, Iterator, Mapping, Set
from contextlib import suppress
from enum import Enum
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python


def as_text(result: Any) -> str:
    """Data as JSON. Text, and an object that is no data, stays as `str` gives it."""
    plain = _plain(result)
    return plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)


def mcp_text(parts: list[dict[str, Any]], structured: Any) -> str:
    """An MCP result's `content`, and its `structuredContent` unless that says the same again."""
    texts = list(map(_part_text, parts))
    wrapped = (
        structured["result"] if isinstance(structured, dict) and [*structured] == ["result"] else structured
    )
    items = wrapped if isinstance(wrapped, list) and wrapped else [wrapped]  # a list comes an item a part
    is_said = any(_says(text, value) for text in texts for value in (structured, wrapped)) or (
        len(items) == len(texts) and all(map(_says, texts, items))
    )
    return "\n".join(
        texts + [json.dumps(structured, ensure_ascii=False)] * (structured is not None and not is_said)
    )


def _plain(value: Any) -> Any:
    if isinstance(value, Enum):
        return _plain(value.value)
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, bytes | bytearray):
        return value.decode(errors="backslashreplace")
    if isinstance(value, BaseModel):
        return to_jsonable_python(value, fallback=_plain)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: _plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if type(value).__module__.startswith("pandas") and hasattr(value, "to_dict"):
        return _plain(value.to_dict("split") if value.ndim == 2 else value.to_dict())
    if type(value).__module__ == "numpy" and hasattr(value, "dtype") and value.dtype.kind in "fMm":
        text = value.astype(str)  # or float32's 0.1 would gain digits, and a date become a number
        return (text.astype(float) if value.dtype.kind == "f" else text).tolist()
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    if isinstance(value, Mapping) or (
        isinstance(value, Collection) and hasattr(value, "keys")
    ):  # sqlite3.Row
        return {as_text(key): _plain(one) for key, one in dict(value).items()}
    if isinstance(value, Set):  # whose own order differs between runs
        return sorted(
            map(_plain, value), key=lambda one: (0, one) if isinstance(one, int | float) else (1, str(one))
        )
    if isinstance(value, Collection | Iterator):
        return list(map(_plain, value))
    return str(value)


def _part_text(part: dict[str, Any]) -> str:
    body = part.get("resource") or part
    if isinstance(body.get("text"), str):
        return body["text"]
    kind = body.get("mimeType") or body.get("mime_type") or ""
    if body.get("blob") and (kind.startswith("text/") or kind.endswith(("json", "xml", "yaml"))):
        return base64.b64decode(body["blob"]).decode(errors="replace")
    words = (part.get("type"), *map(body.get, ("uri", "name", "title", "description")))
    return f"[{' '.join(str(word) for word in words if word)}]"


def _says(text: str, value: Any) -> bool:
    with suppress(ValueError, RecursionError):
        return text == value or json.loads(text) == value
    return False
