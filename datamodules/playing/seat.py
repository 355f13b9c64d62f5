"""An episode's instance of its environment, and whose fault it is when a call to that fails."""

import time
from collections.abc import Generator, Iterator
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from datamodules.workers.pool import EnvPool
from envs.base import ResetResult, Split, StepResult
from envs.checking import checked_reset, checked_step
from envs.errors import EnvFault, Mishap, Outage, UserError, as_fault
from envs.messages import Action

Result = TypeVar("Result")
Calls = Generator[Future[Any], None, Result]
"""Yields each call that it has begun, so that those of other episodes can overlap with it."""

TRIES = 3  # of a call that fails neither by an outage nor twice on one reply
FIRST_WAIT = 0.25


class Crash(EnvFault):
    """The policy's fault: the same replies broke a fresh instance too."""


class Seat:
    """A call that fails is made again in a fresh instance, after the same seed and the same replies.

    No reply is drawn anew, since a second chance would raise the score.
    """

    def __init__(self, pool: EnvPool, split: Split, may_replay: bool = True) -> None:
        self.env = pool.take()
        self.was_replayed = False
        self.has_strayed = False  # a replay showed other things than the policy had seen
        self._pool, self._split, self._may_replay = pool, split, may_replay
        self._seed = 0
        self._answered: list[tuple[Action | None, object]] = []  # None stands for the reset
        self._task: str | None = None

    def reset(self, seed: int) -> Calls[ResetResult]:
        self._seed, self._answered = seed, []
        observation, info = yield from self._insist(None)
        self._task = info.get("task")
        return observation, info

    def step(self, action: Action) -> Calls[StepResult]:
        return self._insist(action)

    def _insist(self, action: Action | None) -> Calls[Any]:
        faults: list[EnvFault] = []
        crashes, waits = 0, _waits(self._pool.outage_timeout)
        while True:
            has_caught_up = False
            try:
                is_same_task = (yield from self._catch_up()) if faults else True
                has_caught_up = True
                result = yield from self._call(action)
                break
            except (UserError, Mishap):
                raise
            except (Exception, SystemExit) as error:
                faults.append(fault := as_fault(error))
            crashes += has_caught_up and action is not None and not isinstance(fault, Outage)
            if crashes == 2:
                raise Crash(str(fault))
            if not self._may_replay or sum(not isinstance(one, Outage) for one in faults) == TRIES:
                raise faults[0]
            self._pool.give_back(self.env, broken=True)
            if isinstance(fault, Outage):
                yield from self._sit_out(fault, next(waits, None))
            self.env, self.was_replayed = self._pool.take(fresh=True), True
        if not is_same_task:
            raise EnvFault(f"{faults[0]}. It cannot be played again: its seed gave another task")
        self._answered.append((action, _gist(result)))
        return result

    def _call(self, action: Action | None) -> Calls[Any]:
        reset = partial(self.env.reset, seed=self._seed, options={"split": self._split, **self._pool.options})
        yield (call := self._pool.submit(reset if action is None else partial(self.env.step, action)))
        return (checked_reset if action is None else checked_step)(call.result())

    def _catch_up(self) -> Calls[bool]:
        """Returns whether the fresh instance is on the same task."""
        is_same_task = True
        for action, gist in self._answered:
            result = yield from self._call(action)
            self.has_strayed |= _gist(result) != gist
            if action is None:
                is_same_task = result[1].get("task") == self._task
            elif result[2] or result[3]:
                raise EnvFault("The same replies ended the episode sooner")
        return is_same_task

    def _sit_out(self, outage: Outage, seconds: float | None) -> Calls[None]:
        if seconds is None:
            raise UserError(
                f"An outage of the environment has outlasted data.outage_timeout="
                f"{self._pool.outage_timeout:g} s: {str(outage)!r}"
            )
        until = time.monotonic() + seconds
        yield self._pool.submit(lambda: None)  # the other episodes begin their waits meanwhile
        time.sleep(max(0, until - time.monotonic()))


def _gist(result: tuple[Any, ...]) -> object:
    """All but the `info`."""
    return hash((str(result[0]), *result[1:-1]))


def _waits(total: float) -> Iterator[float]:
    """None at first, and then each as long as all before it."""
    waited = 0.0
    yield waited
    while waited < total:
        yield (wait := min(max(waited, FIRST_WAIT), total - waited))
        waited += wait
