"""Whoever supplies the replies."""

import copy
import inspect
import reprlib
from collections.abc import Awaitable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from datamodules.playing.game import Game
from envs.awaiting import started
from envs.errors import EnvFault
from envs.hosted_wire import flaw_in
from envs.messages import Message, Observation, tidy_messages


class Player:
    """Define `answer`. The rest is for players that need more than the observation, such as its tokens."""

    def answer(self, observation: Observation) -> str | Message | Awaitable[str | Message]:
        """An action as text, or an assistant's message in OpenAI's format. It may be async."""
        raise NotImplementedError

    def close(self) -> None:
        """Release what the player holds."""

    @property
    def keeps_step(self) -> bool:
        """Whether all episodes move together, which is reproducible. Otherwise each moves when it can."""
        return not inspect.iscoroutinefunction(self.answer)

    @property
    def policy_version(self) -> int | None:
        return None

    def session(self) -> AbstractContextManager[None]:
        """Spans one rollout."""
        return nullcontext()

    def move(self, games: Sequence[Game], resting: Sequence[Game] = ()) -> None:
        """Begin a turn in each of `games`, while those that are `resting` wait for their environments."""
        for game, answer in [(game, self.ask(game)) for game in games]:
            self.take(game, answer)

    def ask(self, game: Game) -> Future[Any]:
        """Begin one answer. It gets a copy, and so cannot change the history."""
        return started(partial(self.answer, copy.deepcopy(game.conversation.shown())))

    def take(self, game: Game, answer: Future[Any]) -> None:
        """A player's fault costs only the episode."""
        with game.failing_alone():
            if isinstance(given := answer.result(), Mapping):
                game.flaw = game.flaw or flaw_in(given)
            game.play(self._checked(given))

    def _checked(self, answer: Any) -> str | Message:
        return checked_answer(answer)


def checked_answer(answer: Any) -> str | Message:
    if isinstance(answer, str):
        return answer
    if not isinstance(answer, Mapping):
        raise EnvFault(f"answer() must return a string or a message as a dict, not {reprlib.repr(answer)}")
    calls = list(map(_readable, answer.get("tool_calls") or ()))
    content = answer.get("content") or ""
    try:
        return tidy_messages([{**answer, "role": "assistant", "content": content, "tool_calls": calls}])[0]
    except ValueError as error:
        raise EnvFault(f"The player's answer cannot be read: {error}") from error


def _readable(call: Any) -> Any:
    """A call that cannot be read becomes one with no name, so that the episode goes on and still counts."""
    try:
        tidy_messages([{"role": "assistant", "tool_calls": [call]}])
    except ValueError:
        return {"name": ""}
    return call
