"""A message's content as a list of parts, in the spellings of OpenAI, Anthropic and the trainers."""

from collections.abc import Mapping
from typing import Any

_TEXT = (None, "text", "input_text", "output_text")
_REASONING = ("reasoning", "thinking")


def spread(message: Mapping[str, Any], role: str) -> Mapping[str, Any]:
    """Its parts become its `content`, and a reply's its reasoning and its calls too."""
    parts = message.get("content")
    if not isinstance(parts, list) or (role == "tool" and not all(map(_is_plain_text, parts))):
        return message  # a tool's list is its result
    texts, thoughts, calls = list[str](), list[str](), list[Any]()
    for part in parts:
        fields = part if isinstance(part, Mapping) else {}
        kind = fields.get("type")
        if kind in _TEXT and (text := _text_in(fields)) is not None:
            texts.append(text)
        elif role == "assistant" and kind in _REASONING and (text := _text_in(fields, kind)) is not None:
            thoughts.append(text)
        elif role == "assistant" and kind == "tool_call":
            calls.append(fields.get("value"))
        else:
            what = f"of the type {kind!r:.40}" if kind not in _TEXT else "with no text"
            raise ValueError(f'needs a "content" that is text, and has a part {what}')
    found = {"reasoning_content": "".join(thoughts), "tool_calls": calls}
    if twice := [name for name, value in found.items() if value and message.get(name)]:
        raise ValueError(f'has "{twice[0]}", and the same kind among its parts')
    return {**message, "content": "".join(texts)} | {name: value for name, value in found.items() if value}


def _text_in(part: Mapping[str, Any], *more: str) -> str | None:
    for value in map(part.get, ("text", "value", "content", *more)):
        if isinstance(value, list) and value and all(map(_is_plain_text, value)):  # Mistral's reasoning
            return "".join(_text_in(one) or "" for one in value)
        if isinstance(value, str):
            return value
    return None


def _is_plain_text(part: Any) -> bool:
    """Not a record that happens to have a `text`, such as a search's hit."""
    if not isinstance(part, Mapping) or part.get("type") not in _TEXT or _text_in(part) is None:
        return False
    return bool(part.get("type")) or [name for name in part if part[name] is not None] == ["text"]
