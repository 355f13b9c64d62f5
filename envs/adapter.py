"""What environments from other libraries lack: splits, task names and a verdict."""

import math
import operator
import random
from abc import abstractmethod
from typing import Any

from envs.base import Env, Info, StepResult, split_of
from envs.checking import as_number, checked_flag, checked_step
from envs.errors import UserError
from envs.messages import Observation

# Below 2**31, which any library accepts. In blocks, since some generators retry with the next seed.
SEEDS = {"val": range(2**28), "test": range(2**28, 2**29), "train": range(2**29, 2**31)}
SUCCESS_FLAGS = ("success", "is_success", "won", "correct")
ROUNDING = 1e-6  # ten rewards of 0.1 sum to less than 1


class Adapter(Env):
    """A subclass implements `_reset` and `_step` with its library's calls."""

    _usual_success_return = 1.0

    def __init__(self, name: str, success_return: float | None, system_prompt: str) -> None:
        if success_return is not None and not math.isfinite(success_return):
            raise UserError(f"success_return must be a finite number, not {success_return}.")
        self.system_prompt = system_prompt
        self._name, self._success_return = name, success_return
        self._return: float | None = None

    @abstractmethod
    def _reset(self, seed: int) -> tuple[str | Observation, Info]: ...

    @abstractmethod
    def _step(self, action: str) -> tuple[str | Observation, Any, bool, bool, Info]: ...

    def reset(
        self, *, seed: int | None = None, options: Info | None = None
    ) -> tuple[str | Observation, Info]:
        seeds = SEEDS[split_of(options)]
        seed = random.SystemRandom().getrandbits(63) if seed is None else operator.index(seed)
        seed = seeds[seed % len(seeds)]
        observation, info = self._reset(seed)
        self._return = 0.0
        # Not a hash of the opening: tasks with different secrets often open alike.
        task = f"{self._name}#{seed}" if info.get("task") is None else str(info["task"])
        return observation, {**_passed_on(info), "task": task}

    def step(self, action: str) -> StepResult:
        if self._return is None:
            raise UserError(f"Call {type(self).__name__}.reset() before step().")
        observation, reward, terminated, truncated, info = self._step(action)
        if not math.isfinite(as_number(reward)):
            raise ValueError(f"{self._name} gave the reward {reward}")
        checked, reward, terminated, truncated, _ = checked_step(
            (observation, reward, terminated, truncated, {})
        )
        self._return += reward
        success = (terminated or truncated) and self._succeeded(self._return, info)
        info = {**_passed_on(info), "success": success}
        return checked, reward, terminated, truncated, info

    def _succeeded(self, total: float, info: Info) -> bool:
        if self._success_return is not None:
            return total >= self._success_return - ROUNDING
        flags = (
            checked_flag(info[flag], f"info[{flag!r}]", only_0_or_1=True)
            for flag in SUCCESS_FLAGS
            if info.get(flag) is not None
        )
        return next(flags, total >= self._usual_success_return - ROUNDING)


def _passed_on(info: Info) -> Info:
    """Only what the trainer reads, in its form: the rest may be huge, or unable to leave a worker."""
    metrics = info.get("metrics")
    if not isinstance(metrics, dict):
        return {}
    numbers = {name: as_number(value) for name, value in metrics.items()}
    return {"metrics": {name: number for name, number in numbers.items() if math.isfinite(number)}}
