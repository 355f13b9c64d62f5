"""An environment of GEM, the package `gem-llm`."""

import logging
import random
from collections.abc import Callable
from contextlib import suppress
from difflib import get_close_matches
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np

from envs.adapter import Adapter
from envs.base import Info
from envs.errors import UserError
from envs.extras import import_extra

# In reasoning-gym 0.1.23, which gem-llm pins, these graders give the answer to eval(), or to SymPy's.
EVALUATE_THE_ANSWER = (
    "rg:binary_matrix",
    "rg:countdown",
    "rg:intermediate_integration",
    "rg:n_queens",
    "rg:polynomial_multiplication",
    "rg:puzzle24",
    "rg:simple_integration",
    "rg:spiral_matrix",
    "rg:string_insertion",
)


class GEM(Adapter):
    """An environment from GEM's registry. It gets the whole reply, and finds the answer in it itself.

    Args:
        id: A registered id, such as `game:GuessTheNumber-v0-easy`.
        env_args: Arguments for `gem.make`, such as a game's `max_turns`.
        module: A module to import first, which registers the id.
        success_return: An episode that ends with at least this return is a success. With null, the
            environment's own flag decides, or else a return of 1.
        system_prompt: Shown before the first observation, in which GEM's games give their rules.
        allow_unsandboxed: Accept an environment that is known to run the model's reply as Python.
    """

    def __init__(
        self,
        id: str,
        env_args: dict[str, Any] | None = None,
        module: str | None = None,
        success_return: float | None = None,
        system_prompt: str = "",
        allow_unsandboxed: bool = False,
    ) -> None:
        super().__init__(id, success_return, system_prompt)
        # Apart, so that asking an expert that draws leaves the episode as it is.
        self._randomness, self._experts_randomness = _OwnRandomness(), _OwnRandomness()
        gem = _import_gem()
        try:
            if module:
                import_module(module)
            self.env = self._randomness.call(gem.make, id, **(env_args or {}))
        except Exception as error:
            similar = get_close_matches(id, gem.envs.registration.ENV_REGISTRY)
            hint = f" Similar ids: {', '.join(similar)}." if similar and id not in similar else ""
            raise UserError(f"GEM cannot make {id!r}: {type(error).__name__}: {error}{hint}") from error
        bare_code = getattr(self.env, "sandbox_type", None) == "none"
        if (bare_code or id in EVALUATE_THE_ANSWER) and not allow_unsandboxed:
            self.close()
            remedy = "Set env_args to {sandbox_type: bwrap}. Or, if" if bare_code else "If"
            raise UserError(
                f"{id} runs the model's reply as Python, with no sandbox. {remedy} the whole run is in a "
                "container that you can afford to lose, set allow_unsandboxed to true."
            )
        if hasattr(self.env, "expert"):
            self.expert = partial(self._experts_randomness.call, self.env.expert)

    def _reset(self, seed: int) -> tuple[str, Info]:
        self._randomness.seed(seed)
        self._experts_randomness.seed(seed + 2**31)  # no task has that seed
        if self._name.startswith("rg:"):
            self.env.idx = 0  # it counts resets to replace its questions, which would change a seed's task
        observation, info = self._randomness.call(self.env.reset, seed=seed)
        return self._text(observation, info), info

    def _step(self, action: str) -> tuple[str, Any, bool, bool, Info]:
        observation, reward, terminated, truncated, info = self._randomness.call(self.env.step, action)
        return self._text(observation, info), reward, terminated, truncated, info

    def close(self) -> None:
        # GEM's base class has no close(), and MathEnv's raises without its process pool.
        with suppress(AttributeError):
            self.env.close()

    def _text(self, observation: object, info: Info) -> str:
        """Most games show the board only in the suffix."""
        if not isinstance(observation, str):
            kind = type(observation).__name__
            raise UserError(f"{self._name} is not a text environment: its observation is a {kind}.")
        parts = (info.get("prefix"), observation, info.get("suffix"))
        return "\n".join(part.rstrip("\n") for part in parts if part)


class _OwnRandomness:
    """GEM seeds and draws from the global generators, so each instance swaps in a state of its own."""

    def __init__(self) -> None:
        self.seed(0)

    def seed(self, seed: int) -> None:
        self._python, self._numpy = random.Random(seed).getstate(), np.random.RandomState(seed).get_state()

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._swap()
        try:
            return function(*args, **kwargs)
        finally:
            self._swap()

    def _swap(self) -> None:
        current = random.getstate(), np.random.get_state()
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        self._python, self._numpy = current


def _import_gem() -> ModuleType:
    """The import would turn on every library's INFO messages, unless the root logger has a handler."""
    placeholder = logging.NullHandler()
    logging.root.addHandler(placeholder)
    try:
        return import_extra("gem", "gem")
    finally:
        logging.root.removeHandler(placeholder)
