"""Keeps released names working, after the code behind them has moved."""

import inspect
import sys
from collections.abc import Callable
from dataclasses import fields
from importlib import import_module
from operator import attrgetter
from typing import Any, TypeVar

Class = TypeVar("Class", bound=type)


def keep_old_paths(package: str, **folders: str) -> None:
    """Each folder's named modules stay importable from the package itself, as the very same modules."""
    for folder, names in folders.items():
        for name in names.split():
            module = sys.modules[f"{package}.{name}"] = import_module(f"{package}.{folder}.{name}")
            setattr(sys.modules[package], name, module)


def forwarded(path: str) -> Any:
    """An attribute that is read from, and written to, its owner at a dotted path."""
    owner, _, name = path.rpartition(".")
    return property(attrgetter(path), lambda self, value: setattr(attrgetter(owner)(self), name, value))


def takes(options: Any, held_as: str = "options") -> Callable[[Class], Class]:
    """For a class whose constructor hands its arguments to the dataclass `options`.

    The class gets that signature and those docs, which the command line reads, and an attribute for each.
    """

    def decorate(kind: Any) -> Any:
        kind.__init__.__signature__ = inspect.signature(options.__init__)
        arguments = inspect.cleandoc(options.__doc__).partition("Args:")[2]
        kind.__doc__ = f"{inspect.cleandoc(kind.__doc__)}\n\nArgs:{arguments}"
        for field in fields(options):
            if not hasattr(kind, field.name):
                setattr(kind, field.name, forwarded(f"{held_as}.{field.name}"))
        return kind

    return decorate
