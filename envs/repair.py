"""A long task in which no observation comes twice, as in most real agents' work."""

import hashlib
import operator
import random
import string
import zlib
from collections import deque

from envs.base import Env, Info, StepResult, split_of
from envs.errors import UserError

FAULTS, FIXES = string.ascii_letters + string.punctuation, "uvwxyz"
# A few faults are common and most are rare, so that some demonstrations teach a part of the task.
_DRAWN = [fault for rank, fault in enumerate(FAULTS) for _ in range(200 // (rank + 4))]
MOST_TURNS = 99
_SPLITS = ("train",) * 8 + ("val", "test")


def fix_for(fault: str) -> str:
    """It is the same in every task, and follows no rule: an agent has to learn each one."""
    return FIXES[hashlib.sha256(fault.encode()).digest()[0] % len(FIXES)]


class Repair(Env):
    """Make every test of a program pass before the time is up. Only that is paid, with 1.

    Each turn shows one failing test. The right fix mends it, and any other reply breaks one more.

    Args:
        failing: The fewest and the most tests that fail at the start.
        turns: The time limit.
        shows_count: Whether the agent is told how many tests fail. If not, only the critic is.
    """

    splits_by_content = True
    in_process = True
    system_prompt = (
        "Make every test pass. You see a log id, the turns left, how many tests fail, and one test's fault. "
        f"Reply with its fix, one of {', '.join(FIXES)}. A wrong fix breaks another test."
    )

    def __init__(self, failing: tuple[int, int] = (8, 36), turns: int = 48, shows_count: bool = True) -> None:
        if not 4 <= failing[0] <= failing[1] <= turns <= MOST_TURNS:
            raise UserError(
                f"Repair needs 4 <= the fewest failing <= the most <= turns <= {MOST_TURNS}, and has "
                f"failing={list(failing)} and turns={turns}."
            )
        self._failing, self._turns, self._shows_count = failing, turns, shows_count
        self._queue, self._left, self._log = deque[str](), 0, 0

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[str, Info]:
        draws, split = random.Random(None if seed is None else operator.index(seed)), split_of(options)
        while True:
            faults = draws.choices(_DRAWN, k=draws.randint(*self._failing))
            self._log = zlib.crc32((task := "".join(faults)).encode())
            if _SPLITS[self._log % len(_SPLITS)] == split:
                break
        self._queue, self._left = deque(faults), self._turns
        return self._observation(), {"task": task, **self._info()}

    def step(self, action: str) -> StepResult:
        reward = 0.0
        if self._queue and self._left:
            fault, fix = self._queue.popleft(), action.strip().lower()
            # All that follows depends on the whole history, so episodes that have parted never meet again.
            self._log = zlib.crc32(ascii(fix).encode(), self._log)
            if fix != fix_for(fault):
                self._queue += [fault, _DRAWN[self._log // 1000 % len(_DRAWN)]]
            self._left, reward = self._left - 1, float(not self._queue)
        is_over = not self._queue or not self._left
        return self._observation(), reward, is_over, False, {"success": not self._queue, **self._info()}

    def expert(self) -> str:
        return fix_for(self._queue[0]) if self._queue else FIXES[0]

    def _observation(self) -> str:
        count = f"{len(self._queue):02d}" if self._shows_count else "??"
        return f"{self._log % 1000:03d} {self._left:02d} {count} {self._queue[0] if self._queue else ' '}"

    def _info(self) -> Info:
        hidden = {} if self._shows_count else {"privileged": f"{len(self._queue):02d}"}
        return {"actions": list(FIXES), **hidden}
