"""Every value that an environment returns, checked and made plain, in a worker and in process alike."""

import math
import re
import reprlib
from collections.abc import Collection, Mapping
from operator import methodcaller
from typing import Any

from pydantic_core import to_json

from envs.errors import EnvFault
from envs.messages import Observation

MAX_REWARD = 1e15  # its square, which a variance or a critic's loss takes, must fit float32
NAMES = ("task", "env", "cluster")
TEXTS = ("state", "privileged")
UNSCORED = "unscored_at_limit"  # a limit ended the episode, and whatever pays it gave no verdict
# Anything else in `info` is not read, so it may be large or impossible to pickle.
READ_INFO = (*NAMES, *TEXTS, "success", "actions", "metrics", UNSCORED)


def checked_reset(result: Any) -> tuple[str | Observation, dict[str, Any]]:
    observation, info = _parts(result, "reset", ("observation", "info"))
    return _observation(observation), _info(info)


def checked_step(result: Any) -> tuple[str | Observation, float, bool, bool, dict[str, Any]]:
    names = ("observation", "reward", "terminated", "truncated", "info")
    observation, reward, terminated, truncated, info = _parts(result, "step", names)
    terminated, truncated = checked_flag(terminated, "terminated"), checked_flag(truncated, "truncated")
    if terminated and not isinstance(observation, str | Observation):
        observation = ""  # no model reads it
    return _observation(observation), checked_reward(reward), terminated, truncated, _info(info)


def as_number(value: Any) -> float:
    """One number of any library, alone or as an array's only item; else NaN."""
    try:
        value = value.item() if hasattr(value, "item") else value
        return math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return math.nan


def checked_reward(value: Any) -> float:
    if not abs(reward := as_number(value)) <= MAX_REWARD:
        too_large = f", beyond ±{MAX_REWARD:g}" * math.isfinite(reward)
        raise EnvFault(f"The reward is {reprlib.repr(value)}{too_large}")
    return reward


def checked_flag(value: Any, name: str, only_0_or_1: bool = False) -> bool:
    """Python would take "False", NaN, [False] and a method that was never called for true."""
    if value is None or isinstance(value, re.Match):
        return bool(value)
    number = as_number(value)
    if math.isnan(number) or (only_0_or_1 and number not in (0, 1)):
        raise EnvFault(f"{name} is {reprlib.repr(value)}, which is neither true nor false")
    return bool(number)


def _parts(result: Any, method: str, names: tuple[str, ...]) -> Any:
    if (
        not isinstance(result, tuple | list)
        or len(result) != len(names)
        or not isinstance(result[-1], Mapping)
    ):
        shape = ", ".join(names)
        raise EnvFault(f"{method}() must return ({shape}), where info is a dict, not {reprlib.repr(result)}")
    return result


def _observation(observation: Any) -> str | Observation:
    if not isinstance(observation, str | Observation):
        raise EnvFault(f"The observation must be a string, not {type(observation).__name__}")
    return observation


def _info(given: Mapping[str, Any]) -> dict[str, Any]:
    """None counts as left out."""
    info = {key: value for key, value in given.items() if value is not None or key not in READ_INFO}
    info |= {name: str(info[name]) for name in NAMES if name in info}
    texts = {name: _as_text(info.pop(name)) for name in TEXTS if name in info}
    info |= {name: text for name, text in texts.items() if text is not None}
    if "success" in given:
        info["success"] = checked_flag(given["success"], "info['success']", only_0_or_1=True)
    if isinstance(actions := info.pop("actions", None), Collection) and not isinstance(actions, str):
        info["actions"] = list(map(str, actions))
    if "metrics" in info:
        info["metrics"] = _metrics(info["metrics"])
    return info


def _as_text(value: Any) -> str | None:
    """Data as JSON. Any other object counts as left out, since its text may be the same in every state."""
    try:
        if isinstance(value, str):
            return value
        return to_json(value, bytes_mode="hex", fallback=methodcaller("tolist")).decode()
    except (AttributeError, ValueError):
        return None


def _metrics(given: Any) -> dict[str, float]:
    if not isinstance(given, Mapping):
        raise EnvFault(f"info['metrics'] must be a dict of numbers, not {reprlib.repr(given)}")
    for name, value in given.items():
        if not math.isfinite(as_number(value)):
            raise EnvFault(f"The metric {name!r} is {reprlib.repr(value)}")
    return {str(name): as_number(value) for name, value in given.items()}
