"""A conversation in OpenAI's format: what an environment shows of it, and what it gets back."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from envs.parts import spread

Message = dict[str, Any]
Tool = dict[str, Any]

REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_ROLES = {
    **{role: role for role in ("system", "user", "assistant", "tool")},
    **{"developer": "system", "human": "user", "gpt": "assistant", "model": "assistant"},
    **{"function": "tool", "ipython": "tool"},
}


@dataclass(frozen=True)
class Observation:
    """The whole conversation so far. Its text is what has been said since the assistant last spoke."""

    messages: list[Message]
    tools: list[Tool] = field(default_factory=list)
    max_tokens: int | None = None
    stop: Sequence[str] = ()
    tool_choice: str = "auto"  # or `none` or `required`
    tool_name: str | None = None  # of the one that is required
    settings: Mapping[str, Any] = field(default_factory=dict)  # of sampling, which a client has asked for
    schema: dict[str, Any] | None = None  # JSON's, which a reply with no call must fit
    parallel_calls: bool = True  # without it, only a reply's first call counts
    prefill: str = ""  # text that the reply must begin with
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)  # in place of the run's

    def __str__(self) -> str:
        return "\n".join(message["content"] for message in unanswered(self.messages))

    def stop_in(self, text: str) -> int | None:
        return min((text.index(stop) for stop in self.stop if stop in text), default=None)


@dataclass(frozen=True)
class Reply:
    """The action of an environment that gives an `Observation`."""

    text: str  # what was written after any reasoning
    message: Message
    faults: Sequence[str] = ()  # for each of its calls, why it could not be read; empty if it could
    is_cut: bool = False  # by a limit on its tokens
    is_last: bool = False  # the turn limit allows no other
    usage: tuple[int, int] = (0, 0)  # the tokens of the prompt, and its own
    stop: str | None = None  # the one of the observation's that ended it

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class NoRoom:
    """The action in a reply's place, when an `Observation` does not fit the context."""

    text: str


Action = str | Reply | NoRoom


def as_observation(given: str | Observation) -> Observation:
    """Plain text is a message of the user's."""
    return given if isinstance(given, Observation) else Observation([{"role": "user", "content": given}])


def as_reply(action: str | Reply) -> Reply:
    """Plain text is an answer with no call."""
    return action if isinstance(action, Reply) else Reply(action, {"role": "assistant", "content": action})


def unanswered(messages: Sequence[Message]) -> list[Message]:
    latest = takewhile(lambda one: one["role"] != "assistant", reversed(messages))
    return [one for one in latest if one["role"] != "system"][::-1]


def ends_in_results(messages: Sequence[Message]) -> bool:
    return {one["role"] for one in unanswered(messages)} == {"tool"}


def uses_tools(messages: Iterable[Message]) -> bool:
    return any("tool_calls" in one or one["role"] == "tool" for one in messages)


def tool_call(name: str, arguments: Mapping[str, Any], call_id: str) -> dict[str, Any]:
    function = {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)}
    return {"id": call_id, "type": "function", "function": function}


def calls_of(message: Message) -> list[dict[str, Any]]:
    """Each call's name, and its arguments as an object."""
    functions = (call["function"] for call in message.get("tool_calls", ()))
    return [{"name": one["name"], "arguments": json.loads(one["arguments"])} for one in functions]


def spell_call(call: Mapping[str, Any]) -> str:
    """For a person to read."""
    pairs = (f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in call["arguments"].items())
    return f"{call['name']}({', '.join(pairs)})" if call["name"] else "(malformed)"


def tidy_messages(listed: Iterable[Any]) -> list[Message]:
    """From any of OpenAI's spellings to one. Content is text, and each result names its call.

    A mistake raises `ValueError`.
    """
    messages: list[Message] = []
    awaited: list[dict[str, Any]] = []
    for number, given in enumerate(listed, start=1):
        try:
            message = _tidy(given, number)
        except ValueError as error:
            raise ValueError(f"message {number} {error}") from error
        if message["role"] == "assistant":
            goes_on = messages and messages[-1]["role"] == "assistant"  # some logs give each call a message
            awaited = [*(awaited if goes_on else ()), *message.get("tool_calls", ())]
        elif message["role"] == "tool" and awaited:
            by_id = [one for one in awaited if one["id"] == message.get("tool_call_id")]
            by_name = [one for one in awaited if one["function"]["name"] == message.get("name")]
            call = (by_id or by_name or awaited)[0]
            awaited.remove(call)
            message |= {"tool_call_id": call["id"], "name": call["function"]["name"]}
        messages.append(message)
    return messages


def tidy_tools(listed: Any) -> list[Tool]:
    """A list, or one as JSON text, of schemas with or without OpenAI's wrapper."""
    listed = _from_json(listed or "[]", '"tools"')
    if not isinstance(listed, list):
        raise ValueError('"tools" must be a list')
    functions = [one.get("function", one) if isinstance(one, dict) else None for one in listed]
    if not all(isinstance(one, dict) and isinstance(one.get("name"), str) for one in functions):
        raise ValueError('each of "tools" must be a function with a "name"')
    return [
        one if "function" in one else {"type": "function", "function": _without(one, "type")}
        for one in listed
    ]


def _tidy(given: Any, number: int) -> Message:
    fields = given if isinstance(given, Mapping) else {}
    role = _ROLES.get(str(fields.get("role")))
    if role is None:
        raise ValueError(f"has the role {fields.get('role')!r:.40}, not system, user, assistant or tool")
    fields = spread(fields, role)
    message: Message = {"role": role, "content": _text(fields.get("content"), role)}
    if role == "tool":
        return message | {key: str(fields[key]) for key in ("tool_call_id", "name") if fields.get(key)}
    if role != "assistant":
        return message
    if reasoning := next(filter(None, map(fields.get, REASONING_FIELDS)), None):
        if not isinstance(reasoning, str):
            raise ValueError("has reasoning that is not text")
        message["reasoning_content"] = reasoning
    calls = fields.get("tool_calls") or ([fields["function_call"]] if fields.get("function_call") else [])
    calls = _from_json(calls, 'has "tool_calls" that')
    if not isinstance(calls, list):
        raise ValueError('has "tool_calls" that are no list')
    if calls:
        message["tool_calls"] = [_call(call, f"c{number:05d}{place:03d}") for place, call in enumerate(calls)]
    elif fields.get("content") is None and not reasoning:
        raise ValueError('needs a "content" that is text, or "tool_calls"')
    return message


def _text(content: Any, role: str) -> str:
    if isinstance(content, str) or (content is None and role in ("assistant", "tool")):
        return content or ""
    if role == "tool":
        return json.dumps(content, ensure_ascii=False)
    raise ValueError('needs a "content" that is text')


def _call(given: Any, spare_id: str) -> dict[str, Any]:
    given = _from_json(given, "has a call that")
    function = given.get("function", given) if isinstance(given, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise ValueError('has a call with no "name"')
    arguments = _from_json(function.get("arguments") or {}, "has a call whose arguments")
    if not isinstance(arguments, Mapping):
        raise ValueError("has a call whose arguments are no JSON object")
    return tool_call(function["name"], arguments, str(given.get("id") or spare_id))


def _from_json(value: Any, subject: str) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{subject} cannot be read as JSON: {error}") from error


def _without(fields: Mapping[str, Any], key: str) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name != key}
