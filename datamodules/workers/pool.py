"""Instances of one environment, made on demand and used again, in this process or in workers."""

from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn, TypeVar

from lightning.pytorch.utilities import rank_zero_warn

from datamodules.workers.processes import WorkerEnv, WorkerHost
from envs.awaiting import awaited, started
from envs.base import Traits, traits_of
from envs.errors import Outage, UserError, describe_fault
from envs.hosting import memo

EnvFactory = Callable[[], Any]
Result = TypeVar("Result")

DEFAULT_WORKERS = 16


class EnvPool:
    """Each episode in play holds an instance, so a worker's death can cost no other episode.

    Args:
        factory: Makes one instance.
        workers: Calls that may run at one time, each in its instance's process. 0 keeps the instances in this
            process. None is 0 for an environment that sets `in_process`, else `DEFAULT_WORKERS`.
        timeout: Seconds that a call to a worker may take.
        lifetime: Episodes after which a worker is replaced, which frees whatever it has leaked.
        outage_timeout: Seconds for which an episode waits for an `Outage` to pass.
    """

    def __init__(
        self,
        factory: EnvFactory,
        workers: int | None = 0,
        timeout: float | None = None,
        lifetime: int | None = None,
        outage_timeout: float = 0.0,
    ) -> None:
        declared = factory.func if isinstance(factory, partial) else factory
        self._workers = 0 if workers is None and getattr(declared, "in_process", False) is True else workers
        self._factory, self._timeout, self._lifetime = factory, timeout, lifetime
        self.outage_timeout = outage_timeout
        self.options: dict[str, Any] = {}  # for every reset, beside the split
        self._known: dict[str, Any] = {}  # what the first instance in this process has worked out
        self._traits: Traits | None = None
        self._idle: list[Any] = []
        self._open: dict[int, Any] = {}
        self._episodes: Counter[int] = Counter()
        self._host: WorkerHost | None = None
        self._threads: ThreadPoolExecutor | None = None

    @property
    def in_process(self) -> bool:
        return self._workers == 0

    def traits(self) -> Traits:
        """Makes the first instance, which checks the environment's arguments."""
        if self._traits is None:
            try:
                env = self._make()
            except UserError:
                raise
            except (Exception, SystemExit) as error:
                raise UserError(f"The environment could not be created: {describe_fault(error)}") from error
            self._traits = env.describe() if isinstance(env, WorkerEnv) else traits_of(env)
            self._idle.append(env)
            for notice in self._traits.notices:
                rank_zero_warn(notice)
            if self._workers is None and self._traits.in_process:  # only an instance could tell
                self.close()
                self._workers = 0
        return self._traits

    def take(self, fresh: bool = False) -> Any:
        """An idle instance may share a fault, such as a connection to a server that has restarted."""
        self.traits()
        try:
            return self._idle.pop() if self._idle and not fresh else self._make()
        except (Exception, SystemExit) as error:
            if self._host:
                raise
            unmade = _Unmade(describe_fault(error))
            self._open[id(unmade)] = unmade
            return unmade

    def submit(self, call: Callable[[], Result]) -> Future[Result]:
        """Begin a call to an instance."""
        return self._threads.submit(call) if self._threads else started(call)

    def give_back(self, env: Any, broken: bool = False) -> None:
        self._episodes[id(env)] += 1
        if broken or (self._host and self._episodes[id(env)] == self._lifetime):
            del self._episodes[id(env)]
            _close(self._open.pop(id(env)))
        else:
            self._idle.append(env)

    def close(self) -> None:
        instances, host, threads = list(self._open.values()), self._host, self._threads
        self._idle, self._open, self._episodes, self._host, self._threads = [], {}, Counter(), None, None
        self._known = {}
        if host and threads:
            threads.shutdown(wait=False, cancel_futures=True)
            for env in instances:
                env.dismiss()
            host.close()
            threads.shutdown()
            return
        with ExitStack() as closing:
            for env in instances:
                closing.callback(_close, env)

    def _make(self) -> Any:
        if self._workers != 0 and self._host is None:
            self._host = WorkerHost(self._factory)
            self._threads = ThreadPoolExecutor(self._workers or DEFAULT_WORKERS)
        with memo.remembering(self._known):
            env = WorkerEnv(self._host, self._timeout) if self._host else self._factory()
        self._open[id(env)] = env
        return env


@dataclass
class _Unmade:
    """The first instance proved the arguments, so what stops a later one being made may pass."""

    cause: str

    def reset(self, **_: Any) -> NoReturn:
        raise Outage(self.cause)


def _close(env: Any) -> None:
    try:
        if hasattr(env, "close"):
            awaited(env.close())
    except (Exception, SystemExit) as error:  # a broken environment often cannot close either
        rank_zero_warn(f"An environment failed to close: {describe_fault(error)!r}")
