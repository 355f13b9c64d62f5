"""All the plays of each validation task, counted, though the page may hold only some of them."""

import zlib
from collections import Counter, defaultdict
from statistics import fmean
from typing import Any, NamedTuple, TypeVar

from recipe.report.shown import clipped, rounded

Key = TypeVar("Key")

TOGETHER = 4  # plays of one task that are drawn at once, so that the page can show how they differ


class Play(NamedTuple):
    group: int
    task: str
    opening: int | None  # a checksum, if it got that far
    success: bool
    earned: float
    win: float | None

    @classmethod
    def of(cls, row: dict[str, Any]) -> "Play":
        turns, win = row["turns"], row.get("judge", {}).get("win")
        opening = zlib.crc32(turns[0]["observation"].encode(errors="replace")) if turns else None
        return cls(row["group"], str(row["task"]), opening, row["success"], row["return"], win)


def batches_of_plays(plays: dict[Key, Play]) -> list[list[tuple[Key, dict[str, Any]]]]:
    """Each has a few plays of one task, and each play has its number and the tally of all that task's."""
    batches = []
    for name, keys in _by_task(plays).items():
        tally = {"task": clipped(name), **_tally([plays[key] for key in keys])}
        numbered = [(key, {"play": number, "tally": tally}) for number, key in enumerate(keys, 1)]
        batches += [numbered[first : first + TOGETHER] for first in range(0, len(keys), TOGETHER)]
    return batches


def _by_task(plays: dict[Key, Play]) -> dict[str, list[Key]]:
    """Some environments name only a kind of task. Then the openings differ, and groups tell them apart."""
    opened = [play for play in reversed(plays.values()) if play.opening is not None]
    names = {play.group: play.task for play in opened}
    openings = {(play.task, play.group): play.opening for play in opened}
    kinds = Counter(task for task, _ in {(task, opening) for (task, _), opening in openings.items()})
    tasks = defaultdict(list)
    for key, play in plays.items():
        # A play that failed before its first turn may never have learnt its task's name.
        task = names.get(play.group, play.task) if play.opening is None else play.task
        tasks[f"{task} #{play.group}" if kinds[task] > 1 or not task else task].append(key)
    return tasks


def _tally(plays: list[Play]) -> dict[str, Any]:
    wins = [play.win for play in plays if play.win is not None]
    return {
        "plays": len(plays),
        "successes": sum(play.success for play in plays),
        "return": rounded(fmean(play.earned for play in plays)),
        **({"win": rounded(fmean(wins))} if wins else {}),
    }
