"""An estimator or an objective, chosen by name, by import path or as the function itself."""

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any

from envs.errors import UserError, describe_fault


@dataclass(frozen=True)
class Chosen:
    """It is given those of the offered arguments that its signature names."""

    label: str  # as `option=name`
    function: Callable[..., Any]
    wants: frozenset[str]

    def __call__(self, **offered: Any) -> Any:
        try:
            return self.function(**{name: offered[name] for name in self.wants})
        except (ArithmeticError, AttributeError, LookupError, NameError, TypeError, ValueError) as error:
            raise UserError(f"{self.label} fails: {describe_fault(error)}") from error


def choose(
    option: str, choice: Any, shipped: Mapping[str, Callable[..., Any]], offered: Collection[str]
) -> Chosen:
    label = f"{option}={choice if isinstance(choice, str) else getattr(choice, '__name__', choice)}"
    function = choice
    if isinstance(choice, str):
        function = shipped.get(choice) or _imported(label, choice, shipped)
    if not callable(function):
        raise UserError(f"{label} is not a function.")
    parameters = inspect.signature(function).parameters
    for name, parameter in parameters.items():
        is_named = parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        if is_named and name not in offered and parameter.default is parameter.empty:
            raise UserError(f"{label} takes `{name}`, and can be given only: {', '.join(offered)}.")
    return Chosen(label, function, frozenset(parameters.keys() & set(offered)))


def _imported(label: str, path: str, shipped: Collection[str]) -> Any:
    if "." not in path:
        raise UserError(f"{label} is none of {', '.join(shipped)}, nor an import path such as mine.function.")
    try:
        return resolve_name(path)
    except Exception as error:
        raise UserError(f"{label} cannot be imported: {describe_fault(error)}") from error
