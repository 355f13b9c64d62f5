"""The user's functions: finding them, giving them a deadline, and reading what a reward returns."""

import inspect
import math
import reprlib
import signal
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pkgutil import resolve_name
from typing import Any

from envs.base import Info
from envs.checking import as_number
from envs.errors import EnvFault, UserError, describe_fault


class Overdue(BaseException):
    """Not an `Exception`, which the function that is overdue might catch."""


def resolved(given: Any, option: str) -> Any:
    """An import path, or from Python the object itself."""
    try:
        return resolve_name(given) if isinstance(given, str) else given
    except Exception as error:  # the user's file may raise anything
        raise UserError(f"`{option}`: cannot import {given}. {describe_fault(error)}") from error


def function_of(given: Any, option: str, *arguments: str) -> Any:
    function = resolved(given, option)
    try:
        inspect.signature(function).bind(*arguments)
    except (TypeError, ValueError) as error:
        raise UserError(
            f"`{option}`, {given}, must be a function of ({', '.join(arguments)}): {error}"
        ) from error
    return function


@contextmanager
def deadline(seconds: float | None) -> Iterator[None]:
    """By a signal, since another thread could not use a connection that the user's module has opened."""

    def stop(*_: object) -> None:
        raise Overdue

    if seconds is None or threading.current_thread() is not threading.main_thread():
        yield
        return
    handler, started = signal.signal(signal.SIGALRM, stop), time.monotonic()
    earlier = signal.setitimer(signal.ITIMER_REAL, seconds)[0]
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)
        if earlier:
            signal.setitimer(signal.ITIMER_REAL, max(1e-3, earlier - (time.monotonic() - started)))


def outcome_of(returned: Any, who: str) -> tuple[float, Info]:
    """The reward, and an `info` with the success and any other figures."""
    figures = dict(returned) if isinstance(returned, Mapping) else {"reward": returned}
    reward = as_number(figures.pop("reward", None))
    if not math.isfinite(reward):
        raise EnvFault(
            f"{who} must return a finite number, or a dict with one as 'reward', not {reprlib.repr(returned)}"
        )
    success = as_number(given := figures.pop("success", reward >= 1))
    if success not in (0, 1):
        raise EnvFault(f"{who} gave the success {reprlib.repr(given)}, which is neither true nor false")
    numbers = {str(name): as_number(value) for name, value in figures.items()}
    metrics = {name: value for name, value in numbers.items() if math.isfinite(value)}
    return reward, {"success": bool(success), "metrics": metrics}
