"""How other trainers' logs spell a message's role, its calls and its weight."""

import json
from typing import Any

from datamodules.chat.replies import THINK_END

WEIGHTS = ("weight", "loss", "train", "training", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask")


def respelt(listed: list[Any]) -> list[dict[str, Any]]:
    """In OpenAI's names. A `function_call` that is no JSON is a reply, and what follows it a user's."""
    messages, is_calling = list[dict[str, Any]](), False
    for given in listed:
        fields = given if isinstance(given, dict) else {}
        message = {name: value for name, value in fields.items() if value is not None}
        role = message.setdefault("role", message.get("from"))
        text = message.setdefault("content", message.get("value"))
        if role == "function_call":
            message |= {"role": "assistant", **_as_calls(text)}
        elif role == "observation":
            message["role"] = "tool" if is_calling else "user"
        is_calling = _calls(message) or (is_calling and message["role"] == "tool")
        messages.append(message)
    return messages


def is_unweighted(reply: dict[str, Any], number: int) -> bool:
    """A part's own mark comes before its message's."""
    whole = _mark(reply, number)
    parts = reply["content"] if isinstance(reply["content"], list) else []
    marks = {whole if (own := _mark(part, number)) is None else own for part in parts} or {whole}
    if 0 in marks and len(marks) > 1:
        raise ValueError(f"message {number} has parts with and without weight, and a reply is trained whole")
    return 0 in marks


def _mark(fields: dict[str, Any], number: int) -> int | None:
    marks = {name: fields[name] for name in (*WEIGHTS, "masked") if fields.get(name) is not None}
    for name, mark in marks.items():
        if mark not in (0, 1):
            raise ValueError(f"message {number} has the {name} {mark!r:.20}, which can be only 0 or 1")
    return min((int(1 - mark if name == "masked" else mark) for name, mark in marks.items()), default=None)


def _calls(message: dict[str, Any]) -> bool:
    parts = message["content"] if isinstance(message["content"], list) else []
    return bool(message.get("tool_calls")) or any(
        isinstance(part, dict) and part.get("type") == "tool_call" for part in parts
    )


def _as_calls(value: Any) -> dict[str, Any]:
    thought, closed, text = (
        value.rpartition(THINK_END) if isinstance(value, str) else ("", "", json.dumps(value))
    )
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    calls = parsed if isinstance(parsed, list) else [parsed]
    are_calls = calls and all(isinstance(call, dict) and "name" in call for call in calls)
    return {"content": thought + closed + "\n\n" * bool(closed), "tool_calls": calls} if are_calls else {}
