"""Files of demonstrations: JSON Lines or one JSON array, of `messages` or ShareGPT `conversations`."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from datamodules.chat.template import REASONING_FIELDS
from envs.errors import UserError

MAX_FILE_BYTES = 2**31
MAX_MESSAGES = 10_000

_ROLES = {"human": "user", "observation": "user", "gpt": "assistant", "function_call": "assistant"}
_SPACE = re.compile(r"\s*")


@dataclass(frozen=True)
class Conversation:
    place: str  # its line, and its number in an array
    system: str | None
    exchanges: list[tuple[str, str]]  # each observation, and the reply to it
    unanswered: bool  # it closes with an observation, which has nothing to teach
    unweighted: bool  # it marks a reply as not to be trained on
    unread: bool  # it has tool calls, or a system prompt that is not used
    reasonings: tuple[str, ...] = ()  # for each reply, what a field beside its content holds


def read_conversations(path: Path, max_chars: int) -> list[Conversation]:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise UserError(f"data.demos, {path}, is over the limit of {MAX_FILE_BYTES / 2**30:g} GiB.")
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"Cannot read data.demos, {path}: {error}") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"Cannot read data.demos, {path}, line {line}: save it as UTF-8. {error}") from error
    conversations = []
    for line, number, row in _rows(text, path):
        try:
            conversations.append(_conversation(row, f"{line}#{number}" if number else str(line), max_chars))
        except ValueError as error:
            raise UserError(f"{path}, line {line}{f', row {number}' * bool(number)}: {error}") from error
    if not conversations:
        raise UserError(f"{path} holds no demonstrations.")
    return conversations


def _rows(text: str, path: Path) -> Iterator[tuple[int, int, Any]]:
    """Each row, after the line on which it starts and its number in the array; 0 if there is none."""
    decoder, line, counted, number = json.JSONDecoder(), 1, 0, 0

    def after_space(position: int) -> int:
        return _SPACE.match(text, position).end()  # type: ignore[union-attr]

    position = after_space(0)
    in_array = text.startswith("[", position)
    position = after_space(position + in_array)
    while position < len(text) or in_array:
        line, counted = line + text.count("\n", counted, position), position
        if in_array and text.startswith("]", position):
            if after_space(position + 1) < len(text):
                raise UserError(
                    f'{path}, line {line}: more follows the array. Rows need "messages" around them.'
                )
            return
        try:
            row, end = decoder.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            raise UserError(f"{path}, line {line}: the row that starts here is not JSON. {error}") from error
        number += in_array
        yield line, number, row
        position = after_space(end)
        if in_array and text.startswith(",", position):
            position = after_space(position + 1)


def _conversation(row: Any, place: str, max_chars: int) -> Conversation:
    fields = row if isinstance(row, dict) else {}
    listed = fields.get("messages") or fields.get("conversations")
    if not isinstance(listed, list):
        raise ValueError('expected an object with a list of "messages" or "conversations"')
    if len(listed) > MAX_MESSAGES:
        raise ValueError(f"{len(listed):,} messages are over the limit of {MAX_MESSAGES:,}")
    messages = [_message(message, number, max_chars) for number, message in enumerate(listed, start=1)]
    first = 1 if messages[0][0] == "system" else 0
    for index, (role, _) in enumerate(messages[first:]):
        expected = "assistant" if index % 2 else "user"
        if role != expected:
            raise ValueError(f"message {first + index + 1} has the role {role!r:.40}, expected {expected!r}")
    texts = [text for _, text in messages[first:]]
    if len(texts) < 2:
        raise ValueError("there is no assistant message to learn from")
    system = messages[0][1] if first else None
    if (
        system is None and fields.get("system") and not fields.get("messages")
    ):  # ShareGPT's other place for it
        system = _message({"content": fields["system"]}, 0, max_chars)[1]
    unweighted = any(0 in (reply.get("weight"), reply.get("loss")) for reply in listed[first + 1 :: 2])
    unread = any(message.get("tool_calls") for message in listed) or fields.get("system") not in (
        None,
        "",
        system,
    )
    exchanges = list(zip(texts[::2], texts[1::2], strict=False))
    reasonings = tuple(_reasoning(reply, max_chars) for reply in listed[first + 1 :: 2])
    return Conversation(place, system, exchanges, len(texts) % 2 == 1, unweighted, unread, reasonings)


def _reasoning(reply: dict[str, Any], max_chars: int) -> str:
    text = next(filter(None, map(reply.get, REASONING_FIELDS)), "")
    if not isinstance(text, str) or len(text) > max_chars:
        raise ValueError(f"a reply's reasoning must be text of at most {max_chars:,} characters")
    return text


def _message(message: Any, number: int, max_chars: int) -> tuple[Any, str]:
    fields = message if isinstance(message, dict) else {}
    role, text = fields.get("role", fields.get("from")), fields.get("content", fields.get("value"))
    if isinstance(text, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in text):
        text = "".join(part["text"] for part in text)
    if not isinstance(text, str):
        raise ValueError(f'message {number} needs a "role" and a "content" that is text')
    if len(text) > max_chars:
        raise ValueError(
            f"message {number} has {len(text):,} characters, over data.max_observation_chars={max_chars}"
        )
    return _ROLES.get(role, role) if isinstance(role, str) else role, text
