"""The paired difference between two sets of episodes on the same tasks."""

import json
from itertools import pairwise
from operator import sub
from pathlib import Path
from statistics import fmean
from typing import Any

from envs.clusters import standard_error
from envs.errors import UserError
from recipe.analysis.breakdown import Played, grouped, value_of
from recipe.analysis.intervals import interval_of, paired_interval
from recipe.analysis.results import JUDGE_ONLY, Row, change_cells, comparable, end_of_dagger, end_of_sft

COMPARISON_FORMAT = 1
STYLES = {"return": ".3f", "success": ".1%"}


def read_episodes(file: Path) -> list[dict[str, Any]]:
    with file.open(encoding="utf-8") as lines:
        return list(map(json.loads, lines))


def paired(first: list[Played], second: list[Played], *, by: str | None = None) -> dict[str, Any]:
    """From the rows of two episode files. The interval is over clusters or else over tasks.

    With `by`, it has the same figures for each value of that column too.
    """
    pairs = list(zip(first, second, strict=False))
    # An episode that failed before its first turn may never have learnt its task's name.
    named = (pair for pair in pairs if all(row["end"] != "error" or row.get("turns") for row in pair))
    if len(first) != len(second) or any(one["task"] != other["task"] for one, other in named):
        raise UserError("The two runs' environments give different tasks, so no episodes can be paired.")
    if len(set(_clusters(pairs))) < 2:
        raise UserError("Both played under two independent tasks, too few for an interval.")
    most = min([0.0, *(row["return"] for row in (*first, *second) if not _failed(row))])
    pairs = [(_as_scored(one, most), _as_scored(other, most)) for one, other in pairs]
    result = {"format": COMPARISON_FORMAT, **_differences(pairs)}
    if by is None:
        return result
    parts = grouped(pairs, lambda pair: value_of(pair[0] | pair[1], by))
    return result | {"by": by, "values": [{"value": value, **_differences(parts[value])} for value in parts]}


def _clusters(pairs: list[tuple[Played, Played]]) -> list[Any]:
    return [other.get("cluster", one.get("cluster", other["group"])) for one, other in pairs]


def _differences(pairs: list[tuple[Played, Played]]) -> dict[str, Any]:
    count = len(set(clusters := _clusters(pairs)))
    result: dict[str, Any] = {
        "tasks": len({row["group"] for _, row in pairs}),
        "clusters": count,
        "errors": sum("error" in (one["end"], other["end"]) for one, other in pairs),
    }
    for name in STYLES:
        first, second = ([float(row[name]) for row in side] for side in zip(*pairs, strict=True))
        low, high = paired_interval(first, second, clusters) or (None, None)
        if name == "success" and low is not None and high is not None:
            low, high = max(-1.0, low), min(1.0, high)
        figures = fmean(first), fmean(second), fmean(map(sub, second, first)), low, high
        result[name] = dict(zip(("a", "b", "difference", "low", "high"), figures, strict=True))
    return result


def _failed(row: dict[str, Any]) -> bool:
    return row["end"] == "error" or row.get("unscored", False)


def _as_scored(row: dict[str, Any], most: float) -> dict[str, Any]:
    """A failure earns no more than any episode that finished, on either side."""
    return row | {"return": min(row["return"], most), "success": False} if _failed(row) else row


def win_rate_of(wins: list[float], pairs: list[tuple[Played, Played]]) -> dict[str, Any]:
    """In the form of the other figures, from the second side's share of each match."""
    clusters, rate = _clusters(pairs), fmean(wins)
    row = {
        "win_rate": rate,
        "win_rate_se": standard_error(wins, clusters),
        "tasks_played": len(set(clusters)),
    }
    ends = interval_of({f"/{name}": value for name, value in row.items()}, "/win_rate")
    low, high = (2 * end - 1 for end in ends) if ends else (None, None)
    return {"a": 1 - rate, "b": rate, "difference": 2 * rate - 1, "low": low, "high": high}


def gain_cells(result: dict[str, Any], name: str) -> list[str]:
    """One figure's difference and its interval, as text."""
    own = result[name]
    interval = None if own["low"] is None else (own["low"], own["high"])
    return change_cells(own["difference"], interval, is_rate=name != "return")


def counted(result: dict[str, Any], split: str) -> str:
    in_clusters = f" in {result['clusters']} clusters" * (result["clusters"] < result["tasks"])
    return f"{result['tasks']} {split} tasks{in_clusters}"


def gains_by_phase(folder: Path, rows: list[Row]) -> str | None:
    """A sentence for each phase that was validated at its start and at its end."""
    epochs = [int(row["epoch"]) for row in comparable(rows) if "val/return" in row]
    if all(row.get(JUDGE_ONLY) for row in comparable(rows) if "val/return" in row):
        return None  # its gain is the win rate
    ends = {"SFT": end_of_sft(rows), "DAgger": end_of_dagger(rows), "RL": max(epochs, default=-1)}
    validated = [(phase, epoch) for phase, epoch in ends.items() if epoch in epochs]
    gains = (
        _gain(
            folder,
            f"{later}'s gain over {earlier}" if "DAgger" in (earlier, later) else "Gain over SFT",
            start,
            end,
        )
        for (earlier, start), (later, end) in pairwise(validated)
        if start != end
    )
    return "\n".join(filter(None, gains)) or None


def _gain(folder: Path, title: str, *epochs: int | None) -> str | None:
    try:
        files = (folder / "episodes" / f"val-{epoch:04d}.jsonl" for epoch in epochs)
        result = paired(*map(read_episodes, files))
    except (OSError, ValueError, LookupError):  # a resume changed the tasks, or the files are gone
        return None
    gains = ("{} {} ({})".format(name, *gain_cells(result, name)) for name in STYLES)
    return f"{title}, paired on {counted(result, 'validation')}, with 95% intervals: {', '.join(gains)}."
