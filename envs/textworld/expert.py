"""The walkthrough, and a way back to winning once play has left it."""

import warnings
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from envs.extras import import_extra
from envs.textworld.session import Session


class Expert:
    """Off the walkthrough, it advises only a plan that has won in a copy of the game."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._plan: Sequence[str] = session.game.walkthrough
        self._planned_at = self._tracked = 0  # counts of the session's commands

    def advice(self) -> str | None:
        session = self._session
        if session.won or session.lost:
            return "look"
        since = session.commands[self._planned_at :]
        if since != [command.lower() for command in self._plan[: len(since)]]:
            self._plan, self._planned_at, since = self._replan(), len(session.commands), []
        return next(iter(self._plan[len(since) :]), None)

    def _replan(self) -> Sequence[str]:
        wins = self._session.would_win
        plan = next((list(plan) for plan in self._candidates() if wins(plan)), [])
        for place in reversed(range(len(plan))):  # play may have done a later step already
            if wins(shorter := plan[:place] + plan[place + 1 :]):
                plan = shorter
        return plan

    def _candidates(self) -> Iterator[Sequence[str]]:
        walkthrough = self._session.game.walkthrough
        yield from (walkthrough[start:] for start in reversed(range(len(walkthrough))))
        for command in self._session.commands[self._tracked :]:
            self._tracker.step(command)
        self._tracked = len(self._session.commands)
        yield self._tracker.state["policy_commands"]

    @cached_property
    def _tracker(self) -> Any:
        """TextWorld's own, which follows the quest in a second play of the game. It is slow to start."""
        textworld, jericho = (import_extra(name, "textworld") for name in ("textworld", "jericho"))
        with warnings.catch_warnings(action="ignore", category=jericho.UnsupportedGameWarning):
            tracker = textworld.start(str(self._session.game.story), textworld.EnvInfos(policy_commands=True))
            tracker.reset()
        return tracker
