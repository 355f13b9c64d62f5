"""What is sent to a hosted model and what is read from it, with the ways in which services differ."""

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from envs.messages import Message, Observation

ADDED = ("finish_reason", "usage")  # to a message, from the rest of its completion
WHOLE = ("stop", "tool_calls", "function_call", "eos", "eos_token", "stop_sequence", "end_turn", "tool_use")
BROKEN_OFF = ("error", "abort", "insufficient_system_resource")  # by the service, so a retry may help


def _signed(reply: Message) -> Message:
    """With the value that Gemini's manual gives for a call that another model made."""
    signature = {"extra_content": {"google": {"thought_signature": "skip_thought_signature_validator"}}}
    calls = reply.get("tool_calls")
    return reply | {"tool_calls": [signature | calls[0], *calls[1:]]} if calls else reply


PLACEHOLDERS: dict[str, Callable[[Message], Message]] = {
    "thought_signature": _signed,
    "reasoning_content": lambda reply: {"reasoning_content": " "} | reply,  # DeepSeek refuses an empty one
}
"""Fields that a service may demand of every earlier reply, even the policy's. Others would refuse them."""


def request_for(
    observation: Observation, own: Mapping[int, Message], demanded: Collection[str]
) -> dict[str, Any]:
    named = {"type": "function", "function": {"name": observation.tool_name}}
    messages = _with_own(observation.messages, own)
    for name in demanded:
        messages = [PLACEHOLDERS[name](one) if one["role"] == "assistant" else one for one in messages]
    body = {
        "tools": observation.tools,
        "tool_choice": named if observation.tool_name else observation.tool_choice.replace("auto", ""),
        "max_completion_tokens": observation.max_tokens,
        "response_format": _response_format(observation.schema),
    }
    one_call = {"parallel_tool_calls": False} if observation.tools and not observation.parallel_calls else {}
    return {"messages": messages} | {name: value for name, value in body.items() if value} | one_call


def _response_format(schema: dict[str, Any] | None) -> dict[str, Any] | None:
    if schema == {"type": "object"}:  # more services know this form
        return {"type": "json_object"}
    return schema and {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}


def status_in(body: bytes) -> int:
    """The status that a completion deserves. A router sends 200 before it knows."""
    completion = _object(body)
    choice = _choice(completion)
    error = completion.get("error") or choice.get("error")
    if not (error or choice.get("finish_reason") in BROKEN_OFF):
        return 200
    code = str(error.get("code")) if isinstance(error, dict) else ""
    return int(code) if code.isdecimal() and 400 <= int(code) < 600 else 502


def answer_in(body: bytes) -> Message | None:
    completion = _object(body)
    choice = _choice(completion)
    if not (choice.get("message") or choice.get("finish_reason")):  # a filter may leave no message
        return None
    message = {name: value for name, value in _fields(choice.get("message")).items() if value is not None}
    counts = _fields(completion.get("usage"))
    prompt, written, total = (counts.get(f"{part}_tokens") or 0 for part in ("prompt", "completion", "total"))
    # Some services count reasoning in the total alone.
    usage = {"prompt_tokens": prompt, "completion_tokens": max(written, total - prompt)}
    return message | {"role": "assistant", "finish_reason": choice.get("finish_reason"), "usage": usage}


def flaw_in(answer: Mapping[str, Any]) -> str:
    """Why a reply is nothing to learn from. Empty if it is whole."""
    if answer.get("refusal"):
        return "was a refusal"
    if (reason := answer.get("finish_reason")) and str(reason).lower() not in WHOLE:
        return f"was filtered or cut short, with the finish_reason {reason!r:.60}"
    has_call = answer.get("tool_calls") or answer.get("function_call")
    return "" if has_call or str(answer.get("content") or "").strip() else "was empty"


def cut_at(answer: Message, stops: Sequence[str], keeps_stop: bool = False) -> Message:
    """As if it had ended at the first stop after its reasoning, and so before any call."""
    if not isinstance(content := answer.get("content"), str):
        return answer
    start = len(content) - len(content.rpartition("</think>")[2].lstrip())
    ends = [at + len(stop) * keeps_stop for stop in stops if (at := content.find(stop, start)) >= 0]
    if not ends:
        return answer
    reason = "stop" if answer["finish_reason"] == "length" else answer["finish_reason"]
    return _without(answer, "tool_calls") | {"content": content[: min(ends)], "finish_reason": reason}


def _with_own(messages: Sequence[Message], own: Mapping[int, Message]) -> list[Message]:
    """A result then names its call by the service's id."""
    sent, ids = [], dict[str, str]()
    for place, ours in enumerate(messages):
        message = _without(ours, "reasoning_content", "name")
        if place in own:
            theirs = {name: value for name, value in _without(own[place], *ADDED).items() if value != []}
            calls, their_calls = ours.get("tool_calls", []), theirs.get("tool_calls", [])
            if len(calls) == len(their_calls) and all(_fields(call).get("id") for call in their_calls):
                ids |= {one["id"]: other["id"] for one, other in zip(calls, their_calls, strict=True)}
                message = {"content": None if calls else ""} | theirs
            else:  # its text spelt a call, say, and the results answer what we read
                message = _without(theirs, "tool_calls", "function_call") | message
        elif message.get("tool_call_id") in ids:
            message["tool_call_id"] = ids[message["tool_call_id"]]
        sent.append(message)
    return sent


def _object(body: bytes) -> dict[str, Any]:
    try:
        return _fields(json.loads(body))
    except ValueError:
        return {}


def _choice(completion: dict[str, Any]) -> dict[str, Any]:
    choices = completion.get("choices")
    return _fields(choices[0]) if isinstance(choices, list) and choices else {}


def _fields(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _without(message: Message, *names: str) -> Message:
    return {name: value for name, value in message.items() if name not in names}
