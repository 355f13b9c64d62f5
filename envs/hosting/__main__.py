"""The host: imports an environment once, forks its workers, and lets none outlive the trainer.

multiprocessing's own fork server would import the user's script, and so torch, in every worker.
"""

import os
import pickle
import shutil
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from pathlib import Path
from typing import Any, NoReturn

import envs
from envs.hosting import SECONDS_TO_CLOSE, memo
from envs.hosting.worker import Worker


class Host:
    def __init__(self, trainer: Connection) -> None:
        self._trainer = trainer
        sys.path[:], envs.__path__[:], pickled = trainer.recv()
        self._factory: Callable[[], Any] = lambda: pickle.loads(pickled)()
        self._folders: dict[int, str] = {}
        memo.known = {}

    def serve(self) -> None:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
        try:
            with suppress(EOFError, ConnectionError):
                while request := self._trainer.recv():
                    self._trainer.send(getattr(self, request[0])(*request[1:]))
        finally:
            self._end_all()

    def preload(self, modules: list[str], known: dict[str, Any] | None = None) -> None:
        """Import what the first worker needed, so that the others start at once and share the memory."""
        memo.known = known or {}
        modules = [module for module in modules if module not in sys.modules]
        if modules and _safe_to_fork_after(modules):
            _import_all(modules)

    def fork(self) -> int:
        channel = Connection(recv_handle(self._trainer))
        os.set_inheritable(channel.fileno(), False)
        folder = tempfile.mkdtemp(prefix="recipe-env-")
        pid = os.fork()
        if not pid:
            self._work(channel, folder)
        os.setpgid(pid, pid)  # a group of its own, so that whatever it starts can be killed with it
        channel.close()
        self._folders[pid] = folder
        return pid

    def end(self, pid: int) -> int:
        """Kill a worker's group and remove its temporary files; return its exit code."""
        os.killpg(pid, signal.SIGKILL)
        status = os.waitpid(pid, 0)[1]
        shutil.rmtree(self._folders.pop(pid), ignore_errors=True)
        return os.waitstatus_to_exitcode(status)

    def _work(self, channel: Connection, folder: str) -> NoReturn:
        code: Any = 0
        try:
            self._trainer.close()
            os.register_at_fork(after_in_child=channel.close)  # or a child would hide this worker's death
            os.environ["TMPDIR"] = tempfile.tempdir = folder
            Worker(self._factory).serve(channel)
        except SystemExit as stop:
            code = stop.code
        except BaseException:
            traceback.print_exc()
            code = 1
        finally:
            os._exit(code if isinstance(code, int) else 1)  # never back into the host's own loop

    def _end_all(self) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        for pid in self._folders:
            os.kill(pid, signal.SIGTERM)
        deadline = time.monotonic() + SECONDS_TO_CLOSE
        for pid in list(self._folders):
            while time.monotonic() < deadline and not _has_exited(pid):
                time.sleep(0.005)
            self.end(pid)


def _import_all(modules: list[str]) -> None:
    for module in modules:
        with suppress(Exception):  # some entries of sys.modules cannot be imported by name
            import_module(module)


def _safe_to_fork_after(modules: list[str]) -> bool:
    """Tried in a child. Forks would lose a thread that an import starts, and share a file that it opens."""

    def held() -> tuple[int, int]:
        return threading.active_count(), len(list(Path("/proc/self/fd").iterdir()))

    if pid := os.fork():
        return os.waitpid(pid, 0)[1] == 0
    safe = False
    try:
        before = held()
        _import_all(modules)
        safe = held() == before
    finally:
        os._exit(not safe)


def _has_exited(pid: int) -> bool:
    return os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None


if __name__ == "__main__":
    Host(Connection(int(sys.argv[1]))).serve()
