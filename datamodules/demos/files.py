"""Files of demonstrations: rows of `messages` or ShareGPT `conversations`."""

import json
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from lightning.pytorch.utilities import rank_zero_warn

from datamodules.demos.spellings import is_unweighted, respelt
from envs.dataset_rows import dataset_rows
from envs.errors import UserError
from envs.messages import Message, Tool, tidy_messages, tidy_tools
from envs.padding import unpadded_calls, unpadded_tools, was_tabled, without_nulls
from envs.tables import Place, file_rows

MAX_FILE_BYTES = 2**31
MAX_MESSAGES = 10_000
SAVED_ROW = b'{"task": "'  # how `play --save` begins each


@dataclass(frozen=True)
class Conversation:
    place: str  # its line, and its number in an array; without lines, its number
    system: str | None
    unanswered: bool  # it closes with an observation, which has nothing to teach
    unread: bool  # it has a system prompt that is not used
    messages: list[Message]  # after the system prompt; a reply may have `weight`
    tools: list[Tool] | None  # None where the row does not say
    where: str  # its place in words, for a message


def read_conversations(path: Path, max_chars: int, usual_tools: Sequence[Tool] = ()) -> list[Conversation]:
    if path.is_file() and path.stat().st_size > MAX_FILE_BYTES:
        raise UserError(f"data.demos, {path}, is over the limit of {MAX_FILE_BYTES / 2**30:g} GiB.")
    conversations, what = [], "data.demos"
    for place, row in dataset_rows(str(path), None, "train", what) if path.is_dir() else _rows(path, what):
        try:
            conversations.append(_conversation(row, place, max_chars, usual_tools))
        except (ValueError, TypeError) as error:  # Arrow has types that JSON lacks
            raise UserError(f"{path}, {place}: {error}") from error
    if not conversations:
        raise UserError(f"{path} holds no demonstrations.")
    return conversations


def cut_row_in(path: Path) -> bytes:
    """The last line, if it is a row that `play --save` was writing when it was killed."""
    with path.open("rb") as file:
        last = b"".join(deque(file, maxlen=1))
    if last.endswith(b"\n") or not last.isascii() or not SAVED_ROW.startswith(last[: len(SAVED_ROW)]):
        return b""
    try:
        json.JSONDecoder().raw_decode(last.decode())
    except (ValueError, RecursionError):
        return last
    return b""


def _rows(path: Path, what: str) -> Iterable[tuple[Place, Any]]:
    rows = file_rows(path, what)
    if not (path.is_file() and cut_row_in(path)):
        return rows
    with path.open("rb") as file:
        whole = sum(bool(line.strip()) for line in file) - 1
    rank_zero_warn(f"The last row of {path} was cut short while it was being saved, and is left out.")
    return islice(rows, whole)


def _decoded(row: Any) -> dict[str, Any]:
    """A table holds a list as JSON text, whole or item by item, and an empty cell for none."""
    fields = {name: one for name, one in row.items() if one is not None} if isinstance(row, dict) else {}
    for name in ("messages", "conversations", "tools", "functions"):
        try:
            if isinstance(value := fields.get(name), str):
                fields[name] = json.loads(value) if value else None
            elif isinstance(value, list):
                fields[name] = [json.loads(one) if isinstance(one, str) else one for one in value]
        except (ValueError, RecursionError) as error:
            raise ValueError(f'"{name}" cannot be read as JSON: {error}') from error
    return fields


def _conversation(row: Any, place: Place, max_chars: int, usual_tools: Sequence[Tool]) -> Conversation:
    fields = _decoded(row)
    listed = fields.get("messages") or fields.get("conversations")
    if not isinstance(listed, list):
        raise ValueError('expected an object with a list of "messages" or "conversations"')
    if len(listed) > MAX_MESSAGES:
        raise ValueError(f"{len(listed):,} messages are over the limit of {MAX_MESSAGES:,}")
    is_tabled, tools = was_tabled(listed), fields.get("tools", fields.get("functions"))
    if tools is not None:
        tools = unpadded_tools(
            tidy_tools(tools), is_tabled and tools in (row.get("tools"), row.get("functions"))
        )
    listed = respelt(listed)
    messages = _tidy(listed, usual_tools if tools is None else tools, is_tabled)
    for number, (message, given) in enumerate(zip(messages, listed, strict=True), start=1):
        _check_length(message, number, max_chars)
        if message["role"] == "assistant" and is_unweighted(given, number):
            message["weight"] = 0
    system = messages.pop(0)["content"] if messages[0]["role"] == "system" else None
    if (
        system is None and fields.get("system") and not fields.get("messages")
    ):  # ShareGPT's other place for it
        [message] = tidy_messages([{"role": "system", "content": fields["system"]}])
        system = _check_length(message, 0, max_chars)["content"]
    if not any(message["role"] == "assistant" for message in messages):
        raise ValueError("there is no assistant message to learn from")
    return Conversation(
        "#".join(str(part) for part in place if part),
        system,
        unanswered=messages[-1]["role"] != "assistant",
        unread=fields.get("system") not in (None, "", system),
        messages=messages,
        tools=tools,
        where=str(place),
    )


def _tidy(listed: list[Message], tools: Sequence[Tool], is_tabled: bool) -> list[Message]:
    """A table pads objects, such as a result, and leaves JSON text alone."""
    if is_tabled:
        listed = [one | {"content": without_nulls(one["content"])} for one in listed]
    calls = [[one.get("tool_calls"), one.get("function_call")] for one in listed]
    return unpadded_calls(tidy_messages(listed), tools, is_tabled and _has_object_arguments(calls))


def _has_object_arguments(value: Any) -> bool:
    if isinstance(value, dict):
        return isinstance(value.get("arguments"), dict) or _has_object_arguments(value.get("function"))
    return isinstance(value, list) and any(map(_has_object_arguments, value))


def _check_length(message: Message, number: int, max_chars: int) -> Message:
    arguments = (call["function"]["arguments"] for call in message.get("tool_calls", ()))
    if (
        longest := max(map(len, (message["content"], message.get("reasoning_content", ""), *arguments)))
    ) > max_chars:
        raise ValueError(
            f"message {number} has {longest:,} characters, over data.max_observation_chars={max_chars}"
        )
    return message
