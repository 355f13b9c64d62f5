"""The user's own agent as an environment: its request is the observation, and the response the action."""

import random
from concurrent.futures import Future, wait
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

from envs.base import Env, Info, StepResult, split_of
from envs.checking import UNSCORED
from envs.endpoint.protocol import Refusal, no_room
from envs.errors import EnvFault, UserError, as_fault, outage_in
from envs.messages import Action, NoRoom, Observation, as_reply
from envs.tasks.functions import function_of, outcome_of
from envs.tasks.index import TaskIndex
from envs.tasks.runner import Runner

if TYPE_CHECKING:
    from envs.endpoint.server import Call

CALLS_PAST_THE_LIMIT = 32  # that are refused, before a program counts as calling without end
SECONDS_TO_END = 1.0


class Program(Env):
    """Runs a function once an episode. Each reply that it asks of its URL is a turn.

    Args:
        run: The import path of `solve(task, base_url)`. It returns a number, or a dict with `reward`.
        train: JSON Lines, JSON, CSV or Parquet; or a dataset, as `owner/name:config@split`.
        val: Validation tasks. Without them a tenth of `train` is set aside.
        test: Test tasks. Without them or `val`, another tenth is.
        split_by: A column. Rows that agree in it stay in one split; null takes the one that looks like the
            question.
        reward_at_limit: The most that a program earns if it raises, or calls on, at the limit on turns or on
            the context. It never earns more than 0, or than an episode that finished beside it.
    """

    splits_by_content = True

    def __init__(
        self,
        run: Any,
        train: str,
        val: str | None = None,
        test: str | None = None,
        split_by: str | None = None,
        reward_at_limit: float = 0.0,
    ) -> None:
        from envs.endpoint.server import Endpoint  # slow to import, and most environments have no use for it

        self._given, self._new_endpoint = run, Endpoint
        self._reward_at_limit = reward_at_limit
        self._runner: Runner | None = None
        self._endpoint: Endpoint | None = None
        self._running: Future[Any] | None = None
        self._events: SimpleQueue[Call | None] = SimpleQueue()  # None says that the program has ended
        self._call: Call | None = None
        self._task: dict[str, Any] = {}
        self._index = TaskIndex({"train": train, "val": val, "test": test}, split_by)
        self._run = self._thread().submit(partial(function_of, run, "run", "task", "base_url")).result()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is a new instance, since no thread can be copied."""
        sources = (self._index.sources.get(split) for split in ("train", "val", "test"))
        return type(self), (self._given, *sources, self._index.key, self._reward_at_limit)

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Observation, Info]:
        self._abandon()
        seed = random.SystemRandom().getrandbits(31) if seed is None else seed
        identity, self._task = self._index.task(split_of(options), seed)
        self._endpoint = self._endpoint or self._new_endpoint()
        self._events = SimpleQueue()
        events = self._events
        url = self._endpoint.open(events.put, secret=True)
        self._running = self._thread().submit(partial(self._run, self._task, url))
        self._running.add_done_callback(lambda _: events.put(None))
        if not (call := self._next_call()):
            self._returned()
            raise EnvFault("The program returned without a call to its base_url")
        return call.request, {"task": identity}

    def step(self, action: Action) -> StepResult:
        assert self._call is not None
        answer = no_room(action.text) if isinstance(action, NoRoom) else as_reply(action)
        request, is_refused = self._call.request, isinstance(answer, Refusal)
        is_last = not isinstance(answer, Refusal) and answer.is_last
        self._call.answer.set_result(answer)
        call, past_the_limit = self._next_call(), 0
        while call and is_last and past_the_limit < CALLS_PAST_THE_LIMIT:
            request, is_refused, past_the_limit = call.request, True, past_the_limit + 1
            call.answer.set_result(Refusal("This episode has used all of data.max_turns.", "turn_limit"))
            call = self._next_call()
        if call and not is_last:
            return call.request, 0.0, False, False, {}
        assert self._running is not None
        error = self._running.exception() if is_refused and not call else None
        if call or (error and not isinstance(error, UserError) and not outage_in(error)):
            self._abandon()
            return request, self._reward_at_limit, False, True, {"success": False, UNSCORED: True}
        reward, info = outcome_of(self._returned(), "The program")
        return request if is_refused else "", reward, not is_refused, is_refused, info

    def guesses(self) -> list[str]:
        return list(map(str, self._task.values()))

    def close(self) -> None:
        self._abandon()
        runner, endpoint, self._runner, self._endpoint = self._runner, self._endpoint, None, None
        if runner:
            runner.retire()
        if endpoint:
            endpoint.close()

    def _more_traits(self) -> dict[str, Any]:
        return self._index.traits()

    def _thread(self) -> Runner:
        self._runner = self._runner or Runner()
        return self._runner

    def _next_call(self) -> "Call | None":
        """In the order of their arrival. One that the program has ended without awaiting is no turn."""
        assert self._running is not None
        self._call = self._events.get()
        return None if self._running.done() else self._call

    def _returned(self) -> Any:
        assert self._running is not None
        error, running = self._running.exception(), self._running
        self._abandon()
        if isinstance(error, UserError):
            raise error
        if error:
            raise as_fault(error, "The program raised ") from error
        return running.result()

    def _abandon(self) -> None:
        running, self._running = self._running, None
        if not (running and self._endpoint):
            return
        self._endpoint.shut()
        waiting = [self._call, *(self._events.get() for _ in range(self._events.qsize()))]
        for call in filter(None, waiting):
            if not call.answer.done():
                call.answer.set_result(Refusal("This episode is over.", "episode_over"))
        if wait([running], SECONDS_TO_END).not_done and self._runner:
            self._runner.retire(interrupt=True)
            self._runner = None
