"""A file of tasks, some tools and a reward, as an environment."""

import copy
import random
from itertools import islice
from typing import Any

from envs.awaiting import awaited
from envs.base import WITHOUT_USER, Env, Info, StepResult, split_of
from envs.errors import UserError
from envs.messages import Action, Message, NoRoom, Observation, as_reply
from envs.simulated_user import SimulatedUser
from envs.tasks.functions import function_of, outcome_of
from envs.tasks.index import TaskIndex
from envs.tasks.questions import opening_of
from envs.tasks.toolbox import Toolbox
from envs.tasks.user import User

ROWS_TRIED = 1000  # for a persona, in each split


class Tasks(Env):
    """The model calls tools until it replies with no call, and then the reward is asked once.

    Args:
        train: JSON Lines, JSON, CSV or Parquet; or a dataset, as `owner/name:config@split`.
        reward: The import path of `score(task, messages)`. It returns a number, or a dict with `reward`.
            With `data.judge` it may be left out.
        prompt: The column that opens an episode: text, or a list of messages. The model sees no other.
        tools: Import paths of functions and classes; and MCP servers: `{command, args}` or `{url, headers}`.
        val: Validation tasks. Without them a tenth of `train` is set aside.
        test: Test tasks. Without them or `val`, another tenth is.
        system_prompt: Opens each episode whose prompt has no system message.
        tool_timeout: Seconds after which a call's result is an error; null is no limit.
        max_result_chars: A longer result is cut.
        user: Answers each reply that has no call, and so keeps the episode going: an `envs.SimulatedUser`, or
            the import path of `customer(task, messages)`, which returns text, or None to end it.
        user_timeout: Seconds that the user has for an answer. Keep it below `data.env_timeout`.
    """

    splits_by_content = True

    def __init__(
        self,
        train: str,
        reward: Any = None,
        prompt: str = "prompt",
        tools: list[Any] | None = None,
        val: str | None = None,
        test: str | None = None,
        system_prompt: str = "",
        tool_timeout: float | None = 30.0,
        max_result_chars: int = 2000,
        user: SimulatedUser | str | None = None,
        user_timeout: float = 90.0,
    ) -> None:
        if max_result_chars < 1 or not (tool_timeout is None or 0 < tool_timeout < 1e9):
            raise UserError("`tool_timeout` and `max_result_chars` must be above 0.")
        if not 0 < user_timeout < 1e9:
            raise UserError("`user_timeout` must be above 0.")
        self._reward = None if reward is None else function_of(reward, "reward", "task", "messages")
        self._user, self._is_alone = None if user is None else User(user, user_timeout), False
        self._toolbox = Toolbox(tools or [], tool_timeout, max_result_chars)
        self._column = prompt
        self._index = TaskIndex({"train": train, "val": val, "test": test}, prompt, is_prompt=True)
        self.system_prompt, self.tools = system_prompt, self._toolbox.schemas
        self._task: dict[str, Any] = {}
        self._messages: list[Message] = []
        self._opening_length = 0

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Observation, Info]:
        seed = random.SystemRandom().getrandbits(31) if seed is None else seed
        identity, self._task = self._index.task(split_of(options), seed)
        self._messages = opening_of(self._task[self._column])
        if self.system_prompt and self._messages[0]["role"] != "system":
            self._messages.insert(0, {"role": "system", "content": self.system_prompt})
        self._opening_length = len(self._messages)
        self._toolbox.open(self._task)
        self._is_alone = bool((options or {}).get(WITHOUT_USER))
        if self._user:
            self._user.open()
        return self._observation(), {"task": identity}

    def step(self, action: Action) -> StepResult:
        if isinstance(action, NoRoom):
            has_replied = len(self._messages) > self._opening_length
            return self._scored("", answered=False) if has_replied else ("", 0.0, False, True, {})
        reply = as_reply(action)
        results = self._toolbox.results(reply)
        self._messages += [reply.message, *results]
        if not results:
            said = (
                self._user.answer(self._task, self._messages) if self._user and not self._is_alone else None
            )
            if said is None:
                return self._scored("", answered=True)
            self._messages.append({"role": "user", "content": said})
        if reply.is_last:
            return self._scored(self._observation(), answered=False)
        return self._observation(), 0.0, False, False, {"metrics": self._metrics()}

    def guesses(self) -> list[str]:
        """The task's other cells, of which one is often its answer."""
        return [str(value) for name, value in self._task.items() if name != self._column]

    def close(self) -> None:
        self._toolbox.close()
        if self._user:
            self._user.close()

    def _more_traits(self) -> dict[str, Any]:
        if hosted := self._user.hosted if self._user else None:
            for row in (
                *islice(self._index.rows("train"), ROWS_TRIED),
                *islice(self._index.rows("val"), ROWS_TRIED),
            ):
                hosted.persona_of(row)
        parts = {"has_reward": bool(self._reward), "has_user": bool(self._user), "hosted_user": hosted}
        return {"tools": tuple(self.tools), **parts, **self._index.traits()}

    def _metrics(self) -> dict[str, float]:
        return {**self._toolbox.counts, **(self._user.metrics if self._user else {})}

    def _observation(self) -> Observation:
        return Observation(list(self._messages), list(self.tools))

    def _scored(self, observation: str | Observation, answered: bool) -> StepResult:
        # Or a tool's result would pass for the answer.
        silence = [] if answered else [{"role": "assistant", "content": ""}]
        try:
            messages = copy.deepcopy(self._messages) + silence
            returned = awaited(self._reward(self._task, messages)) if self._reward else 0.0
        finally:
            self._toolbox.close()
        reward, info = outcome_of(returned, "The reward")
        info["metrics"] = self._metrics() | info["metrics"]
        return observation, reward, answered, not answered, info
