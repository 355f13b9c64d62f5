"""A user's mistake stops the run. An environment's fault costs one episode, and an outage only a replay."""

import re
import traceback
from pathlib import Path

_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class UserError(ValueError):
    """A mistake the user can fix. The command line prints it without a traceback and exits with 2."""


class Diverged(UserError):
    """Training has made the weights useless, perhaps those of the latest checkpoint too."""


class EnvFault(RuntimeError):
    """An environment's failure, already put into words. `env` names the member of a mixture."""

    def __init__(self, message: str = "", env: str | None = None) -> None:
        super().__init__(message)
        self.env = env


class Outage(EnvFault):
    """Raise it for what was not the policy's fault, such as a server that is down.

    The episode is played again in a fresh instance, and the run stops if the outage goes on.
    """


class Mishap(EnvFault):
    """Not the policy's fault, and no replay would mend it. The episode fails, and is not trained on."""


def outage_in(error: BaseException) -> Outage | None:
    """A task group wraps what its tasks raise."""
    if isinstance(error, BaseExceptionGroup):
        return next(filter(None, map(outage_in, error.exceptions)), None)
    return error if isinstance(error, Outage) else None


def as_fault(error: BaseException, prefix: str = "", env: str | None = None) -> EnvFault:
    """In words, so that it can leave a worker. An outage stays one."""
    if outage := outage_in(error):
        error = outage
    kind = Outage if outage else Mishap if isinstance(error, Mishap) else EnvFault
    return kind(prefix + describe_fault(error), env or getattr(error, "env", None))


def printable(text: str) -> str:
    """Spells out what a terminal would obey: control characters, and those that reorder a line."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def origin_of(error: BaseException) -> traceback.FrameSummary:
    """Weights & Biases wraps `sys.exit`, and its wrapper is not to blame."""
    frames = traceback.extract_tb(error.__traceback__)
    return next(frame for frame in reversed(frames) if not frame.filename.endswith("exit_hooks.py"))


def describe_fault(error: BaseException) -> str:
    """One line with the place, since no traceback is shown."""
    if isinstance(error, EnvFault | UserError):
        return str(error)
    frame = origin_of(error)
    return f"{type(error).__name__}: {error} ({Path(frame.filename).name}, line {frame.lineno})"
