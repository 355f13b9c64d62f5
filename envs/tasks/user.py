"""Whoever answers the agent's replies in `envs.Tasks`. Nothing that goes wrong here is the policy's fault."""

import reprlib
from collections import Counter
from collections.abc import Mapping
from typing import Any

from envs.awaiting import awaited
from envs.errors import EnvFault, Mishap, UserError, describe_fault, outage_in
from envs.messages import Message
from envs.simulated_user import SimulatedUser, words_in
from envs.tasks.functions import Overdue, deadline, function_of, resolved

TRIES = 3
USAGE = {"prompt_tokens": "user_prompt_tokens", "completion_tokens": "user_completion_tokens"}  # as metrics


class User:
    def __init__(self, user: Any, timeout: float | None) -> None:
        if isinstance(user, Mapping):
            user = _made(user)
        if isinstance(resolved(user, "user"), type):
            raise UserError(f"`user`, {user}, is a class. Give it as class_path, with its init_args.")
        self._user, self._timeout = function_of(user, "user", "task", "messages"), timeout
        self._usage = Counter[str]()

    @property
    def hosted(self) -> SimulatedUser | None:
        return self._user if isinstance(self._user, SimulatedUser) else None

    @property
    def metrics(self) -> dict[str, float]:
        """Of this episode."""
        return {metric: self._usage[name] for name, metric in USAGE.items() if self.hosted}

    def open(self) -> None:
        self._usage.clear()

    def close(self) -> None:
        if self.hosted:
            self.hosted.close()

    def answer(self, task: dict[str, Any], messages: list[Message]) -> str | None:
        """It is tried again here, since in a replay a model would give other answers to the earlier turns."""
        usage = self.hosted.usage if self.hosted else Counter()
        before, causes = usage.copy(), list[str]()
        try:
            with deadline(self._timeout):
                while len(causes) < TRIES:
                    try:
                        return _checked(awaited(self._user(task, words_in(messages))))
                    except UserError:
                        raise
                    except (Exception, SystemExit) as error:
                        if outage_in(error):
                            raise
                        causes.append(describe_fault(error))
        except Overdue:
            causes.append(f"It gave no answer within user_timeout={self._timeout:g} s")
        finally:
            self._usage += usage - before
        raise Mishap(f"The simulated user failed. {causes[0]}")


def _made(spec: Mapping[str, Any]) -> Any:
    kind = resolved(spec.get("class_path"), "user")
    try:
        return kind(**spec.get("init_args") or {})
    except TypeError as error:
        raise UserError(f"`user` needs a class_path and that class's init_args: {error}") from error


def _checked(said: Any) -> str | None:
    if said is None or (isinstance(said, str) and said.strip()):
        return said
    raise EnvFault(f"It must return some text, or None to end the episode, not {reprlib.repr(said)}")
