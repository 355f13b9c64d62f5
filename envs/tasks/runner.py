"""One thread in which a user's program is imported and then run, so that its connections stay usable."""

import asyncio
import ctypes
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import SimpleQueue
from typing import Any


class Abandoned(BaseException):
    """Not an `Exception`, which a program that retries for ever would catch."""


class Runner:
    """A daemon, unlike an executor's threads, so a program that hangs cannot keep its process alive."""

    def __init__(self) -> None:
        self._work: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="recipe-program", daemon=True)
        self._thread.start()

    def submit(self, work: Callable[[], Any]) -> Future[Any]:
        self._work.put((work, future := Future[Any]()))
        return future

    def retire(self, interrupt: bool = False) -> None:
        self._work.put(None)
        if interrupt and self._thread.is_alive():
            thread = ctypes.c_ulong(self._thread.ident or 0)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(Abandoned))

    def _serve(self) -> None:
        # A loop of its own, since an async program may well block in a client that is not.
        with suppress(Abandoned), asyncio.Runner() as loop:
            while job := self._work.get():
                work, future = job
                try:
                    result = work()
                    future.set_result(loop.run(result) if inspect.iscoroutine(result) else result)
                except BaseException as error:  # sys.exit() too costs only the episode
                    future.set_exception(error)
