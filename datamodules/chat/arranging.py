"""Which of a conversation's messages a prompt keeps, and an order of roles that any template takes."""

from collections.abc import Sequence
from itertools import groupby

from datamodules.chat.template import Message, message


def window(messages: Sequence[Message], turns: int | None, has_tools: bool) -> list[int]:
    """The places of the messages that stay. A result makes no sense without its call and the task."""
    replies = [index for index, one in enumerate(messages) if one["role"] == "assistant"]
    if turns is None or len(replies) <= turns:
        return list(range(len(messages)))
    if has_tools or any(one["role"] == "tool" for one in messages):
        return [*range(replies[0]), *range(replies[-max(1, turns)], len(messages))]
    return [*[0] * (messages[0]["role"] == "system"), *range(replies[-turns - 1] + 1, len(messages))]


def alternating(messages: Sequence[Message]) -> list[Message]:
    """Two messages of the user's become one, and an empty one goes where the assistant speaks unasked."""
    arranged: list[Message] = []
    for one in [*messages, message("assistant", "")]:
        previous = arranged[-1]["role"] if arranged else "system"
        if one["role"] == previous == "user":
            arranged[-1] = message("user", f"{arranged[-1]['content']}\n\n{one['content']}")
            continue
        if one["role"] == "assistant" and previous in ("system", "assistant"):
            arranged.append(message("user", ""))
        elif one["role"] == "user" and previous == "tool":
            arranged.append(message("assistant", " "))
        arranged.append(one)
    return arranged[:-1]


def in_call_order(messages: Sequence[Message]) -> list[Message]:
    """Few templates show ids, so only its place ties a result to its call. A gap gets an empty result."""
    arranged = list(messages)
    calls: list[Message] = []
    for is_reply, run in groupby(enumerate(messages), key=lambda pair: pair[1]["role"] == "assistant"):
        if is_reply:
            calls = [call for _, one in run for call in one.get("tool_calls", ())]
        elif len(calls) > 1 and (places := [place for place, one in run if one["role"] == "tool"]):
            shift = len(arranged) - len(messages)
            ordered = _ordered([messages[place] for place in places], calls)
            for place, result in zip(places, ordered, strict=False):
                arranged[place + shift] = result
            after = places[-1] + shift + 1
            arranged[after:after] = ordered[len(places) :]
    return arranged


def _ordered(results: list[Message], calls: list[Message]) -> list[Message]:
    """As they came, if one of them answers none of the calls."""
    left, ordered = list(results), []
    for call in calls:
        if result := next((one for one in left if one.get("tool_call_id") == call["id"]), None):
            left.remove(result)
            ordered.append(result)
        elif left:
            ordered.append(
                message("tool", "") | {"tool_call_id": call["id"], "name": call["function"]["name"]}
            )
    return results if left else ordered


def one_call_each(messages: Sequence[Message]) -> list[Message]:
    """For a template that takes no more: each call is a message of its own, followed by its result."""
    arranged: list[Message] = []
    later: dict[str, Message] = {}
    for one in in_call_order(messages):
        calls = one.get("tool_calls", ())
        if len(calls) > 1:
            later = {call["id"]: one | {"content": "", "tool_calls": [call]} for call in calls[1:]}
            later = {
                key: {k: v for k, v in rest.items() if k != "reasoning_content"}
                for key, rest in later.items()
            }
            one = one | {"tool_calls": calls[:1]}
        elif one.get("tool_call_id") in later:
            arranged.append(later.pop(one["tool_call_id"]))
        elif one["role"] != "tool":
            arranged += later.values()
            later = {}
        arranged.append(one)
    return arranged + list(later.values())
