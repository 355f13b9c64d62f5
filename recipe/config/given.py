"""What the user gave, on the command line or in a Python call, before it is parsed."""

import copy
import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from os import PathLike, fspath
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NoReturn

from envs.errors import UserError
from recipe.config.arguments import SECTIONS, given_options, read_config, typed_options

ENVS = ("data.env", "data.val_env")
_FUNCTIONS = ("advantages.estimator", "model.objective", "data.judge")
_INSTANCES = ("data.strategy", "data.teacher", "model.sampler", "model.critic", "trainer.")


class GivenInPython:
    """Holds an environment's place in the config of a run that was given the object itself."""

    def reset(self) -> NoReturn:
        raise UserError("This environment was an object in Python. Give it to recipe.fit() again.")

    step = reset


@dataclass(frozen=True, repr=False)  # it may hold secrets
class Given:
    """Later options win.

    They are kept in jsonargparse's spelling, the only one in which it appends, or sets one argument of a
    class that an earlier option chose.

    Args:
        args: Files and options.
        objects: What no text can say, by the option's dotted name.
        inherited: What lies beneath them, from the run that `ckpt_path` names.
    """

    args: tuple[str, ...] = ()
    objects: Mapping[str, Any] = field(default_factory=dict)
    inherited: tuple[str, ...] = ()

    @classmethod
    def of(cls, options: Mapping[str, Any], *configs: str | PathLike[str]) -> "Given":
        """From files, and then a Python call's options: sections as dicts, or dotted names."""
        args, objects = [f"--config={fspath(config)}" for config in configs], dict[str, Any]()
        for name, value in _dotted(options):
            if name == "trainer.callbacks" and not value:
                args.append(f"--{name}=null")
            elif name == "trainer.callbacks":
                each = value if isinstance(value, list | tuple) else [value]
                args += [f"--{name}+={text}" for text in map(_as_text, each) if text is not None]
                if own := [_instance(one) for one in each if _as_text(one) is None]:
                    objects[name] = own
            elif (text := _as_text(_as_spec(value) if name in ENVS else value)) is not None:
                args.append(f"--{name}={text}")
            elif name in ENVS:
                args.append(f"--{name}={_import_path(GivenInPython)}")
                is_instance = not isinstance(value, type) and hasattr(value, "reset")
                objects[name] = partial(copy.deepcopy, value) if is_instance else value
            elif name in _FUNCTIONS or name.startswith(_INSTANCES):
                objects[name] = value if name in _FUNCTIONS else _instance(value)
            else:
                raise UserError(f"{name} cannot be a {type(value).__name__}.")
        return cls(tuple(args), objects)

    def __or__(self, later: "Given") -> "Given":
        return Given(self.args + later.args, {**self.objects, **later.objects}, self.inherited)

    def over(self, stored: Path) -> "Given":
        """On top of a run's config. Its own command, given again, appends no callback a second time."""
        saved = read_config(stored)
        emptied = (
            f"--{name[:-1]}=[]"
            for name, value in typed_options(self.args)
            if name.endswith("+") and value.rpartition(".")[2] in str(saved.get(name[:-1]))
        )
        return replace(self, inherited=(f"--config={stored}", *emptied))

    @property
    def every_arg(self) -> list[str]:
        return [*self.inherited, *self.args]

    @property
    def typed(self) -> set[str]:
        """The options that are given one by one, and not in a file."""
        return {name.removesuffix("+") for name, _ in typed_options(self.args)}

    def first_look(self) -> dict[str, Any]:
        """By dotted name, for what must be settled before they can be parsed."""
        return given_options(self.every_arg)


def _dotted(options: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in options.items():
        if name in SECTIONS and isinstance(value, Mapping):
            yield from ((f"{name}.{key}", setting) for key, setting in value.items())
        else:
            yield name, value


def _as_spec(env: Any) -> Any:
    """A partial of an importable class can go into the run's config, if JSON keeps its arguments."""
    if isinstance(env, partial) and not env.args and isinstance(env.func, type) and _import_path(env.func):
        with suppress(TypeError):
            if json.loads(json.dumps(env.keywords)) == env.keywords:
                return {"class_path": _import_path(env.func), "init_args": env.keywords}
    return env if isinstance(env, type) or not callable(env) else object()  # a function is no class_path


def _as_text(value: Any) -> str | None:
    """As the command line would have it, if it can."""
    if isinstance(value, str | PathLike):
        return str(fspath(value))
    try:
        return _import_path(value) or json.dumps(value, default=_plain)
    except TypeError:
        return None


def _plain(value: Any) -> Any:
    if isinstance(value, PathLike):
        return fspath(value)
    if path := _import_path(value):
        return path
    if getattr(value, "shape", None) == ():  # a number of numpy's or torch's
        return value.item()
    raise TypeError


def _import_path(value: Any) -> str | None:
    """None for what another process could not import, such as a class of the script or notebook itself."""
    path = f"{getattr(value, '__module__', '')}.{getattr(value, '__qualname__', '')}"
    try:
        return path if not path.startswith("__main__.") and resolve_name(path) is value else None
    except (ImportError, AttributeError, ValueError):
        return None


def _instance(value: Any) -> Any:
    return value() if isinstance(value, type) else value
