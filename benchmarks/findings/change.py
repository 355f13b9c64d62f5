"""The change between two evaluations of the same held-out tasks, with its 95% interval over the tasks."""

import argparse
import json
import statistics
from collections import defaultdict
from pathlib import Path

from recipe.analysis.intervals import paired_interval
from recipe.study.outcomes import SCORES


def by_task(episodes: Path, score: str) -> dict[str, float]:
    plays = defaultdict(list)
    with episodes.open(encoding="utf-8") as file:
        for episode in map(json.loads, file):
            plays[episode["task"]].append(float(episode[score]))
    return {task: statistics.fmean(values) for task, values in plays.items()}


def change(before: Path, after: Path, score: str) -> str:
    first, second = by_task(before, score), by_task(after, score)
    if first.keys() != second.keys() or len(first) < 2:
        raise SystemExit(f"{before} and {after} must hold the same tasks, and at least two.")
    low, high = paired_interval(list(first.values()), [second[task] for task in first], list(first))
    start, end = (statistics.fmean(side.values()) for side in (first, second))
    gap = end - start
    return f"{score} on {len(first)} tasks: {start:.3f} → {end:.3f}, {gap:+.3f} ({low:+.3f} to {high:+.3f})"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("episodes", nargs=2, type=Path, help="Two episode files: before and after.")
    files = parser.parse_args().episodes
    print(*(change(*files, score) for score in SCORES), sep="\n")
