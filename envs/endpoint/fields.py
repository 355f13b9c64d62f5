"""Reads a request's fields. One that nothing reads is refused, since it might have changed the reply."""

import math
from collections.abc import Iterable
from typing import Any

from llguidance import LLMatcher

from envs.endpoint.protocol import Json, Refusal
from envs.messages import Message, Observation, Tool, tidy_messages, tidy_tools

MAX_MESSAGES = 10_000
# The run's own sampling overrides these. Each has the value at which it does nothing.
_SAMPLING: Json = {
    **{"temperature": None, "seed": None, "top_p": 1, "top_k": 0, "min_p": 0, "logit_bias": {}},
    **{"frequency_penalty": 0, "presence_penalty": 0, "repetition_penalty": 1},
    **{"logprobs": False, "top_logprobs": 0},
}
# These concern billing, caching, storage or transport.
_NO_EFFECT = (
    *("model", "stream", "stream_options", "metadata", "user", "safety_identifier", "service_tier", "store"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "cache_control", "cache_salt"),
    *("prediction", "storage_routing", "inference_geo", "speed"),
)
_NO_VARIABLES = {"chat_template", "messages", "tools", "tokenize", "add_generation_prompt"}
_KINDS = {str: "a string", bool: "true or false", dict: "an object", list: "a list"}


class Fields:
    """Null counts as left out."""

    def __init__(self, given: Json, path: str = "") -> None:
        self._left = {name: value for name, value in given.items() if value is not None}
        self._path, self._parts = path, list[Fields]()

    def take(self, name: str, kind: type = object, default: Any = None) -> Any:
        if name in self._left and not isinstance(self._left[name], kind):
            raise self.refusal(name, f"must be {_KINDS[kind]}")
        return self._left.pop(name, default)

    def part(self, name: str) -> "Fields":
        self._parts.append(Fields(self.take(name, dict, {}), f"{self._path}{name}."))
        return self._parts[-1]

    def one_of(self, name: str, *values: Any) -> Any:
        """The first is the default."""
        if (value := self.take(name, default=values[0])) not in values:
            raise self.refusal(name, f"cannot be {value!r:.80} here")
        return value

    def count(self, name: str) -> int | None:
        if (value := self.take(name)) is not None and not (type(value) is int and value >= 1):
            raise self.refusal(name, "must be a whole number from 1 up")
        return value

    def strings(self, name: str) -> list[str]:
        listed = [given] if isinstance(given := self.take(name, default=[]), str) else given
        if not isinstance(listed, list) or not all(isinstance(one, str) for one in listed):
            raise self.refusal(name, "must be a string or a list of strings")
        return list(filter(None, listed))

    def objects(self, name: str) -> list[Json]:
        listed = self.take(name, list, [])
        if not all(isinstance(one, dict) for one in listed):
            raise self.refusal(name, "must be a list of objects")
        return listed

    def ignore(self, *names: str) -> None:
        for name in names:
            self.take(name)

    def finish(self) -> None:
        for name in (name for name, value in self._left.items() if value not in ("", [], {})):
            raise self.refusal(name, "is not supported, and might change the reply. Leave it out")
        for part in self._parts:
            part.finish()

    def refusal(self, name: str, reason: str) -> Refusal:
        return Refusal(f"{self._path}{name:.80} {reason}.", param=f"{self._path}{name:.80}")


def observation(
    fields: Fields,
    messages: list[Any],
    tools: Any,
    choice: Any,
    *,
    continues: bool = False,
    settings: Json,
    **more: Any,
) -> Observation:
    """Takes the fields that all protocols share. The arguments are as in a chat completion."""
    if not 0 < len(messages) <= MAX_MESSAGES:
        raise Refusal(f"A request must have 1 to {MAX_MESSAGES:,} messages.", param="messages")
    try:
        messages, tools = tidy_messages(map(_with_content, messages)), tidy_tools(tools)
    except ValueError as error:
        raise Refusal(f"The request cannot be read: {error}.", param="messages") from error
    for function in (tool["function"] for tool in tools if tool["function"].get("strict")):
        checked_schema(function.get("parameters") or {}, "tools")
    more |= _tool_choice(choice or "auto", tools)
    if continues:
        more["prefill"] = _prefill(messages)
        if more.get("schema") is not None or more["tool_choice"] == "required":
            raise Refusal(
                "A message cannot be continued under a schema or a required call.", param="messages"
            )
    variables = fields.take("chat_template_kwargs", dict, {})
    if taken := variables.keys() & _NO_VARIABLES:
        raise fields.refusal("chat_template_kwargs", f"cannot set {min(taken)}")
    settings = {name: value for name, value in settings.items() if value is not None} | _sampling(fields)
    fields.ignore(*_NO_EFFECT)
    fields.finish()
    return Observation(messages, tools, settings=settings, template_kwargs=variables, **more)


def effort_settings(effort: str | None) -> Json:
    """By the names that chat templates use."""
    if effort in (None, "none"):
        return {"enable_thinking": None if effort is None else False}
    return {"enable_thinking": True, "reasoning_effort": effort}


def openai_schema(form: Fields, details: Fields) -> Json | None:
    """A schema is enforced whether it is called strict or not."""
    kind = form.one_of("type", "text", "json_object", "json_schema")
    if kind != "json_schema":
        return None if kind == "text" else {"type": "object"}
    details.ignore("name", "strict")
    schema = checked_schema(details.take("schema", dict, {"type": "object"}), "schema")
    described = details.take("description", str)
    return {"description": described} | schema if described else schema


def checked_schema(schema: Any, param: str) -> Json:
    if not isinstance(schema, dict):
        raise Refusal("A JSON schema must be an object.", param=param)
    try:
        fault = LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(schema | {"x-guidance": {}}))
    except (ValueError, RecursionError) as error:
        fault = str(error)
    if fault:
        raise Refusal(f"This JSON schema cannot be enforced: {fault:.300}", "invalid_json_schema", param)
    return schema


def function_tool(given: Json, parameters: str, kinds: Iterable[str | None]) -> Tool:
    """From a tool whose fields are not under `function`."""
    if given.get("type") not in kinds:
        raise Refusal(f"Only functions can be tools here, not {given.get('type')!r:.80}.", param="tools")
    names = {"name": "name", "description": "description", parameters: "parameters", "strict": "strict"}
    names |= {"input_examples": "examples"}
    function = {ours: given[theirs] for theirs, ours in names.items() if given.get(theirs) is not None}
    return {"type": "function", "function": function}


def _sampling(fields: Fields) -> Json:
    given = {name: fields.take(name) for name in _SAMPLING}
    heat = given["temperature"]
    if heat is not None and not (isinstance(heat, int | float) and 0 <= heat < math.inf):
        raise fields.refusal("temperature", "must be a number from 0 up")
    return {name: value for name, value in given.items() if value not in (None, _SAMPLING[name])}


def _with_content(message: Any) -> Any:
    """A client may send an empty reply back as null."""
    is_empty = isinstance(message, dict) and message.get("role") == "assistant" and not message.get("content")
    return message | {"content": ""} if is_empty else message


def _prefill(messages: list[Message]) -> str:
    """Takes the last of them off."""
    last = messages.pop()
    is_text = last.keys() == {"role", "content"} and "think>" not in last["content"]
    if not (messages and last["role"] == "assistant" and is_text):
        raise Refusal(
            "The message to continue must be the assistant's, follow another, and hold no call or reasoning.",
            param="messages",
        )
    return last["content"]


def _tool_choice(choice: Any, tools: list[Tool]) -> Json:
    names = [tool["function"]["name"] for tool in tools]
    function = choice.get("function") if isinstance(choice, dict) else None
    if isinstance(function, dict) and function.get("name") in names:
        return {"tool_choice": "required", "tool_name": function["name"]}
    if choice in ("auto", "none") or (choice == "required" and names):
        return {"tool_choice": choice}
    raise Refusal(
        "tool_choice must leave the choice free, forbid a call, or require one among tools.",
        param="tool_choice",
    )
