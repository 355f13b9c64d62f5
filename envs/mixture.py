"""Several environments as one."""

import inspect
import random
import re
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from math import inf
from pkgutil import resolve_name
from typing import Any

from envs.awaiting import awaited
from envs.base import FIRST_TEST_SEED, Env, Info, ResetResult, Split, StepResult, split_of, traits_of
from envs.checking import checked_reset
from envs.errors import UserError, as_fault
from envs.messages import Action

GOLDEN_FRACTION = (5**0.5 - 1) / 2


class Mixture(Env):
    """Each episode is played in one member, and each member gets metrics of its own.

    Args:
        members: By name, `{class_path: ..., init_args: {...}}`; in Python, also a function that makes one.
        weights: By name, a member's share of training tasks; 1 for one that is left out. Held-out tasks are
            always shared equally.
    """

    def __init__(self, members: dict[str, Any], weights: dict[str, float] | None = None) -> None:
        weights = weights or {}
        if not members:
            raise UserError("A Mixture needs at least one member.")
        if unknown := sorted(weights.keys() - members.keys()):
            raise UserError(f"Mixture's weights name {unknown}, but its members are {sorted(members)}.")
        self._weights = {name: weights.get(name, 1.0) for name in sorted(members)}
        if not all(0 <= weight < inf for weight in self._weights.values()) or not any(self._weights.values()):
            raise UserError(f"Mixture's weights must be 0 or more, and not all 0: {self._weights}.")
        self._members: dict[str, Any] = {}
        self._name = min(members)
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            for name in self._weights:
                self._members[name] = _make(name, members[name])
            self._traits = traits = {name: traits_of(member) for name, member in self._members.items()}
            on_failure.pop_all()
        self.in_process = all(member.in_process for member in traits.values())
        prompts = {member.system_prompt for name, member in traits.items() if self._weights[name]}
        self.system_prompt = prompts.pop() if len(prompts) == 1 else ""  # for a file of demonstrations
        offered = [member.tools for name, member in traits.items() if self._weights[name]]
        self._tools = offered[0] if offered.count(offered[0]) == len(offered) else ()  # likewise
        self._notices = tuple(f"{name}: {text}" for name in traits for text in traits[name].notices)
        self._without_expert = [name for name in traits if self._weights[name] and not traits[name].expert]

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> ResetResult:
        seed = random.SystemRandom().getrandbits(31) if seed is None else seed
        self._name, seed = _choose(self._weights, split_of(options), seed)
        member = self._members[self._name]
        try:
            observation, info = checked_reset(awaited(member.reset(seed=seed, options=options)))
        except UserError:
            raise
        except Exception as error:
            raise as_fault(error, f"{self._name}: ", self._name) from error
        self.system_prompt = getattr(member, "system_prompt", "")
        task = info.get("task", f"{split_of(options)}-{seed}")
        if info.get("cluster") is not None:
            info = {**info, "cluster": f"{self._name}/{info['cluster']}"}
        return observation, {**info, "env": self._name, "task": f"{self._name}/{task}"}

    def step(self, action: Action) -> StepResult:
        return awaited(self._members[self._name].step(action))

    def expert(self) -> str | None:
        if self._without_expert:
            raise UserError(
                f"The Mixture's members {self._without_expert} have no expert() to play demonstrations. "
                "Give data.demos a file, or set phases.sft_epochs=0."
            )
        return awaited(self._members[self._name].expert())

    def close(self) -> None:
        with ExitStack() as closing:
            for member in self._members.values():
                closing.callback(lambda close: awaited(close()), getattr(member, "close", lambda: None))

    def _more_traits(self) -> dict[str, Any]:
        choose = partial(_choose, self._weights)
        return {
            "notices": self._notices,
            "tools": self._tools,
            "members": self._traits,
            "choose": choose,
            "without_expert": tuple(self._without_expert),
        }


def _choose(weights: dict[str, float], split: Split, seed: int) -> tuple[str, int]:
    """A member, and the seed that it gets."""
    if split == "train":
        return _by_weight(weights, seed), seed
    # Each member gets consecutive seeds: the very tasks that it has when validated alone.
    first = FIRST_TEST_SEED if seed >= FIRST_TEST_SEED else 0
    place, index = divmod(seed - first, len(weights))
    return list(weights)[index], first + place


def _by_weight(weights: dict[str, float], seed: int) -> str:
    """Steps of the golden ratio keep any run of seeds close to the weights, unlike random draws."""
    point = seed % 2**32 * GOLDEN_FRACTION % 1 * sum(weights.values())
    for name, weight in weights.items():
        point -= weight
        if point < 0:
            return name
    return max(weights, key=weights.__getitem__)  # only rounding leads here


def _make(name: str, member: Mapping[str, Any] | Callable[[], Any]) -> Any:
    if not re.fullmatch(r"\w[\w.-]*", str(name)):
        raise UserError(f"A Mixture's member names go into metric names, so {name!r} must be a plain word.")
    if callable(member):
        return member()
    if not isinstance(member, Mapping) or {"class_path"} != member.keys() - {"init_args"}:
        raise UserError(f"Mixture's member {name!r} needs a class_path, may have init_args, and no more.")
    arguments = member.get("init_args") or {}
    try:
        env_class = resolve_name(member["class_path"])
        inspect.signature(env_class).bind(**arguments)
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise UserError(f"Mixture's member {name!r}, {member['class_path']}: {error}") from error
    return env_class(**arguments)
