"""A worker process: one instance of an environment, answering calls one at a time."""

import random
import signal
import site
import sys
import sysconfig
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any

from envs.awaiting import awaited
from envs.base import Info, StepResult, Traits, traits_of
from envs.checking import READ_INFO, checked_reset, checked_step
from envs.errors import Outage, UserError, as_fault, describe_fault
from envs.hosting import memo
from envs.messages import Action, Observation

SENT_INFO = READ_INFO


class Dismissed(SystemExit):
    """Unlike a tool's own `sys.exit`, it must end the worker."""


class Worker:
    def __init__(self, factory: Callable[[], Any]) -> None:
        self._factory = factory
        self._env: Any = None
        self._busy = False

    def serve(self, trainer: Connection) -> None:
        """Answer each `(method, arguments)` with a result or an error, until `None` or the trainer's end."""
        signal.signal(signal.SIGTERM, self._abandon_call)
        try:
            with suppress(EOFError, ConnectionError):
                while call := trainer.recv():
                    trainer.send_bytes(self._answer(*call))
        finally:
            try:
                awaited(getattr(self._env, "close", lambda: None)())
            except Exception as error:
                print(f"warning: An environment failed to close: {describe_fault(error)!r}", file=sys.stderr)

    def describe(self) -> tuple[Traits, list[str], dict[str, Any] | None]:
        modules = [name for name in _library_modules() if name not in memo.needed_once]
        return traits_of(self._env), modules, memo.known

    def reset(self, seed: int, options: Info) -> tuple[str | Observation, Info, str]:
        # Forks start with equal global generators, and some environments draw from those.
        random.seed(seed)
        if numpy := sys.modules.get("numpy"):
            numpy.random.seed(seed % 2**32)
        observation, info = checked_reset(awaited(self._env.reset(seed=seed, options=options)))
        return observation, _sent(info), getattr(self._env, "system_prompt", "")

    def step(self, action: Action) -> StepResult:
        observation, reward, terminated, truncated, info = checked_step(awaited(self._env.step(action)))
        return observation, reward, terminated, truncated, _sent(info)

    def expert(self) -> str | None:
        return awaited(self._env.expert())

    def guesses(self) -> list[str]:
        return self._env.guesses()

    def _answer(self, method: str, arguments: tuple[Any, ...]) -> memoryview:
        self._busy = True
        try:
            if self._env is None:
                self._env = self._factory()
            return ForkingPickler.dumps(getattr(self, method)(*arguments))
        except (Exception, SystemExit) as error:
            if isinstance(error, SystemExit) and not isinstance(error.code, str):
                raise
            if self._env is None and method != "describe":  # the first instance proved the arguments
                return ForkingPickler.dumps(Outage(describe_fault(error)))
            is_mistake = isinstance(error, UserError)
            return ForkingPickler.dumps(UserError(str(error)) if is_mistake else as_fault(error))
        finally:
            self._busy = False

    def _abandon_call(self, *_: object) -> None:
        """Lets a hung environment close. An idle one is closing already, and must not be interrupted."""
        if self._busy:
            raise Dismissed(1)


def _library_modules() -> list[str]:
    """Those that may be imported once for all workers. The user's own files run afresh in each."""
    homes = (sysconfig.get_path("stdlib"), *site.getsitepackages(), str(Path(__file__).parents[1]))
    homes = tuple(f"{home}/" for home in homes)
    files = {
        name: getattr(module, "__dict__", {}).get("__file__") for name, module in sys.modules.copy().items()
    }
    return [name for name, file in files.items() if file and file.startswith(homes)]


def _sent(info: Info) -> Info:
    return {key: info[key] for key in SENT_INFO if key in info}
