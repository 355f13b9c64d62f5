"""Environments in worker processes: one instance a process, and a deadline on every call."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from pathlib import Path
from typing import Any

import cloudpickle

import envs
from envs.base import Info, ResetResult, StepResult, Traits
from envs.errors import EnvFault, UserError
from envs.hosting import SECONDS_TO_CLOSE
from envs.messages import Action

WORKER_VARIABLES = {
    "OMP_NUM_THREADS": "1",  # dozens of thread pools would fight the trainer for the cores
    "PYTHONHASHSEED": "0",  # the order of a set of strings must not change a task
    "PYTHONUNBUFFERED": "1",  # a killed worker flushes nothing
}


class WorkerHost:
    """The process that forks the workers of one environment. It ends them all when the trainer ends."""

    def __init__(self, factory: Callable[[], Any]) -> None:
        if sys.platform != "linux":
            raise UserError("Worker processes need Linux or WSL. Set data.env_workers=0.")
        try:
            pickled = cloudpickle.dumps(factory)
        except Exception as error:
            raise UserError(
                f"The environment cannot be sent to a worker process ({error}). Set data.env_workers=0."
            ) from error
        self._lock = threading.Lock()
        self._control, theirs = Pipe()
        search_path = [str(Path(envs.__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "envs.hosting", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env={**os.environ, **WORKER_VARIABLES, "PYTHONPATH": os.pathsep.join(search_path)},
                start_new_session=True,  # Ctrl-C is for the trainer, which then closes each environment
            )
        self._control.send((sys.path, envs.__path__, pickled))

    def ask(self, *request: Any, channel: Connection | None = None) -> Any:
        with self._lock:
            try:
                self._control.send(request)
                if channel:
                    send_handle(self._control, channel.fileno(), self._process.pid)
                return self._control.recv()
            except (EOFError, OSError) as error:
                raise UserError(
                    "The process that starts the environment's workers has died. If memory ran out, lower "
                    "data.parallel_episodes."
                ) from error

    def close(self) -> None:
        with self._lock, self._control, suppress(OSError):
            self._control.send(None)
        self._process.wait()


class WorkerEnv:
    """Stands in for an environment that lives in a worker. Calls block, and only their own thread."""

    def __init__(self, host: WorkerHost, timeout: float | None) -> None:
        self._host, self._timeout = host, timeout
        self._channel, theirs = Pipe()
        with theirs:
            self.pid: int = host.ask("fork", channel=theirs)
        self.system_prompt = ""

    def describe(self) -> Traits:
        """Makes the instance, with no deadline: the first one may have data to download."""
        try:
            traits, modules, known = self._call("describe", timeout=None)
        except EnvFault as fault:
            raise UserError(f"The environment could not be created: {fault}") from fault
        self._host.ask("preload", modules, known)
        return traits

    def reset(self, *, seed: int, options: Info) -> ResetResult:
        observation, info, self.system_prompt = self._call("reset", seed, options, timeout=self._timeout)
        return observation, info

    def step(self, action: Action) -> StepResult:
        return self._call("step", action, timeout=self._timeout)

    def expert(self) -> str | None:
        return self._call("expert", timeout=self._timeout)

    def guesses(self) -> list[str]:
        return self._call("guesses", timeout=self._timeout)

    def dismiss(self) -> None:
        """Ask the worker to close its environment and exit, without waiting for that."""
        with suppress(OSError):
            self._channel.send(None)

    def close(self) -> None:
        if not self._channel.closed:
            self._end()

    def _end(self) -> int:
        self.dismiss()
        self._channel.poll(SECONDS_TO_CLOSE)  # its exit ends the wait
        self._channel.close()
        return self._host.ask("end", self.pid)

    def _call(self, method: str, *arguments: Any, timeout: float | None) -> Any:
        try:
            self._channel.send((method, arguments))
            answered = self._channel.poll(timeout)
            answer = self._channel.recv() if answered else None
        except (EOFError, OSError):
            code = self._end()
            cause = signal.strsignal(-code) if code < 0 else f"exit code {code}"
            raise EnvFault(f"The worker died in {method}(): {cause}") from None
        if not answered:
            os.kill(self.pid, signal.SIGTERM)
            self._end()
            raise EnvFault(f"{method}() took longer than data.env_timeout={timeout:g} s")
        if isinstance(answer, UserError | EnvFault):
            raise answer
        return answer
