"""An environment that an OpenEnv server runs."""

import json
import math
import sys
from typing import Any

from envs.adapter import Adapter
from envs.base import Info
from envs.errors import UserError
from envs.hosting.memo import once
from envs.messages import Action, NoRoom, Observation, Tool, as_reply
from envs.openenv_client import Client, Message, ServerError
from envs.openenv_tools import ServerTools, listed_tools, takes_calls
from envs.tasks.toolbox import Toolbox

NOT_CONTENT = ("metadata", "reward", "done")  # in every schema


class Remote(Adapter):
    """A session on an OpenEnv server, kept from the first reset until `close`.

    Args:
        url: The server's address, such as `http://localhost:8000`.
        action_field: The action's field that gets the reply; null is its only text field, or the only
            required one. An environment of tools needs none.
        observation_fields: The observation's fields that the model sees; null is its only text field.
            `metadata.NAME` is an entry of its metadata. With tools, they open the episode.
        action_args: Constant values for the action's other fields.
        reset_args: Sent with the seed at every reset.
        success_return: An episode that ends with at least this return is a success. With null, the
            observation's own flag decides, or else a return of 1.
        missing_reward: What a null reward on the last step counts as; null makes that episode an error.
        invalid_penalty: What a turn costs when the server rejects the reply as a value of `action_field`.
        timeout: Seconds to wait for a connection, a reset or a step.
        session_wait: Seconds to wait for a free session when the server is full.
        system_prompt: The rules of the task, if the first observation does not give them.
    """

    def __init__(
        self,
        url: str,
        action_field: str | None = None,
        observation_fields: list[str] | None = None,
        action_args: dict[str, Any] | None = None,
        reset_args: dict[str, Any] | None = None,
        success_return: float | None = None,
        missing_reward: float | None = None,
        invalid_penalty: float = 0.1,
        timeout: float = 60.0,
        session_wait: float = 10.0,
        system_prompt: str = "",
    ) -> None:
        if not 0 < timeout < math.inf:
            raise UserError(f"Remote's timeout must be a positive number of seconds, not {timeout}.")
        for name, value in {"session_wait": session_wait, "invalid_penalty": invalid_penalty}.items():
            if not 0 <= value < math.inf:
                raise UserError(f"Remote's {name} must be a number of at least 0, not {value}.")
        self._action_args, self._reset_args = action_args or {}, reset_args or {}
        if "seed" in self._reset_args:
            raise UserError("Remote's reset_args cannot hold a seed: each episode has its own.")
        self._missing_reward, self._invalid_penalty = missing_reward, invalid_penalty
        self._client = Client(url, timeout, session_wait)
        super().__init__(self._client.url, success_return, system_prompt)
        action, opening, observation = self._client.schema()
        self.tools: list[Tool] = []
        if action_field is None and takes_calls(action):
            self.tools, first = once(f"tools of {self._name}", self._first_look)
            self._opening_fields = _task_fields(first, observation_fields, system_prompt)
            is_own = {"tool_name", "arguments"} <= _fields(action).keys() and "type" not in _fields(action)
            kind = {} if is_own else {"type": "call_tool"}
            self._server = ServerTools(self._client, self.tools, kind | self._action_args)
            self._toolbox = Toolbox([self._server], None, sys.maxsize)
            self._messages: list[Message] = []
        else:
            self._action_field = _action_field(action, action_field, self._action_args)
            self._opening_fields, self._step_fields = _shown_fields(opening, observation, observation_fields)

    def _reset(self, seed: int) -> tuple[str | Observation, Info]:
        fields = self._client.reset({**self._reset_args, "seed": seed})["observation"]
        text = self._text(fields, self._opening_fields)
        if not self.tools:
            return text, fields
        self._toolbox.open({})
        self._messages = [{"role": "user", "content": text}]
        return Observation(list(self._messages), self.tools), fields

    def _step(self, action: Action) -> tuple[str | Observation, Any, bool, bool, Info]:
        return self._call_tools(action) if self.tools else self._send_text(str(action))

    def _call_tools(self, action: Action) -> tuple[str | Observation, Any, bool, bool, Info]:
        if isinstance(action, NoRoom):
            return "", 0.0, False, True, {}
        reply, taken = as_reply(action), len(self._server.steps)
        results = self._toolbox.results(reply)
        self._messages += [reply.message, *results]
        steps = self._server.steps[taken:]
        info = {**(steps[-1]["observation"] if steps else {}), "metrics": dict(self._toolbox.counts)}
        if not results:  # the server has no action for an answer
            return "", self._missing_reward or 0.0, True, False, info
        done = any(step["done"] for step in steps)
        unsent = 0 if done else len(results) - len(steps)  # or they would be free, where a step has a cost
        reward = sum(map(self._reward, steps)) - self._invalid_penalty * unsent
        return Observation(list(self._messages), self.tools), reward, done, False, info

    def _send_text(self, action: str) -> tuple[str, Any, bool, bool, Info]:
        action = action.encode(errors="replace").decode()  # a lone surrogate would end the session
        try:
            result = self._client.step({**self._action_args, self._action_field: action})
        except ServerError as error:
            if not error.problems or not all(self._is_about(action, problem) for problem in error.problems):
                raise
            reasons = "; ".join(problem["msg"] for problem in error.problems)
            return f"Invalid action: {reasons}", -self._invalid_penalty, False, False, {}
        fields = result["observation"]
        return self._text(fields, self._step_fields), self._reward(result), result["done"], False, fields

    def _reward(self, result: Message) -> Any:
        if (reward := result["reward"]) is None:  # the server sends NaN and infinity as null too
            reward = self._missing_reward if result["done"] else 0.0
        if reward is None:
            raise ValueError(
                f"{self._name} ended an episode with a null reward. If that is meant, set missing_reward."
            )
        return reward

    def close(self) -> None:
        self._client.close()

    def _more_traits(self) -> dict[str, Any]:
        return {"tools": tuple(self.tools)}

    def _first_look(self) -> tuple[list[Tool], Message]:
        """Its tools, and an opening observation, which no schema describes."""
        try:
            first = self._client.reset({**self._reset_args, "seed": 0})["observation"]
            return listed_tools(self._client), first
        finally:
            self._client.close()

    def _is_about(self, action: str, problem: Message) -> bool:
        return problem["loc"][:1] == [self._action_field] and problem.get("input") == action

    def _text(self, fields: Message, names: list[str]) -> str:
        fields = _with_metadata(fields)
        if missing := [name for name in names if name not in fields]:
            raise KeyError(f"an observation from {self._name} has only {list(fields)}, and not {missing}")
        values = (fields[name] for name in names if fields[name] not in (None, ""))
        return "\n".join(v if isinstance(v, str) else json.dumps(v, ensure_ascii=False) for v in values)


def _action_field(schema: Message, chosen: str | None, constants: Message) -> str:
    required = [name for name in schema.get("required", []) if name not in constants]
    if chosen is None:
        texts = [name for name in _text_fields(schema) if name not in constants]
        chosen = _only([name for name in texts if name in required] or texts, schema, "action_field")
    _check_known([chosen], schema, "action_field")
    _check_known([name for name in constants if name != "metadata"], schema, "action_args")
    if unset := [name for name in required if name != chosen]:
        raise UserError(f"The server's actions also need {', '.join(unset)}. Give values in action_args.")
    return chosen


def _shown_fields(opening: Message, later: Message, chosen: list[str] | None) -> tuple[list[str], list[str]]:
    """Of a reset's observation and of a step's, which may be of two classes."""
    both = later | {"properties": _fields(opening) | _fields(later)}
    _check_known(
        [name for name in chosen or () if not name.startswith("metadata.")], both, "observation_fields"
    )

    def of(schema: Message) -> list[str]:
        own = [name for name in chosen or () if name in _fields(schema) or name not in _fields(both)]
        # Only a sole text field is taken for granted: a second one might hold the answer.
        return own or [_only(_text_fields(schema), schema, "observation_fields")]

    return of(opening), of(later)


def _task_fields(first: Message, chosen: list[str] | None, system_prompt: str) -> list[str]:
    """Those that open an episode with tools."""
    fields = {name: value for name, value in _with_metadata(first).items() if name != "tool_name"}
    schema = {"properties": fields}
    texts = [name for name, value in fields.items() if isinstance(value, str) and value]
    if chosen:
        _check_known(chosen, schema, "observation_fields")
        return chosen
    if not (texts or system_prompt):
        raise UserError(
            "The server's reset gives no text, so the model would get no task. Set Remote's system_prompt "
            "or observation_fields. openenv-core does not send an observation's metadata, and openenv does."
        )
    return [_only(texts, schema, "observation_fields")] if texts else []


def _with_metadata(fields: Message) -> Message:
    return fields | {f"metadata.{name}": value for name, value in (fields.get("metadata") or {}).items()}


def _fields(schema: Message) -> Message:
    return {name: field for name, field in schema.get("properties", {}).items() if name not in NOT_CONTENT}


def _text_fields(schema: Message) -> list[str]:
    return [
        name
        for name, field in _fields(schema).items()
        if any(kind.get("type") == "string" and "const" not in kind for kind in field.get("anyOf", [field]))
    ]


def _only(candidates: list[str], schema: Message, argument: str) -> str:
    if len(candidates) != 1:
        raise UserError(f"Set Remote's {argument}. The server's fields are: {', '.join(_fields(schema))}.")
    return candidates[0]


def _check_known(names: list[str], schema: Message, argument: str) -> None:
    for name in names:
        if name not in _fields(schema) and not schema.get("additionalProperties"):
            known = ", ".join(_fields(schema))
            raise UserError(f"Remote's {argument} names {name!r}, but the server's fields are: {known}.")
