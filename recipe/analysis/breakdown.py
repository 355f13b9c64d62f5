"""Figures for each value of a task file's column, from the rows of an episode file."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from statistics import fmean
from typing import Any, TypeVar

from envs.clusters import differing, standard_error
from recipe.analysis.results import Row, figures, text_table

Played = dict[str, Any]
Item = TypeVar("Item")

MEMBER = "env"
ROW = "row"  # `row.NAME` is the file's column, where NAME alone means something else
MOST_SHOWN, LONGEST_LABEL = 30, 40


def columns_of(row: Mapping[str, Any]) -> dict[str, Any]:
    """By each name that `--by` takes for it. `a.b` is inside the object in `a`."""

    def inside(node: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
        for name, cell in node.items():
            yield from inside(cell, f"{prefix}{name}.") if isinstance(cell, Mapping) else ()
            yield f"{prefix}{name}", cell

    return {**dict(inside(row, f"{ROW}.")), **dict(inside(row, "")), **row}


def text_of(cell: Any) -> str:
    """The same whichever format the file has: JSON's 2 and 2.0 are CSV's "2"."""
    if cell is None or isinstance(cell, str):
        return cell or ""
    is_whole = isinstance(cell, float) and cell.is_integer() and abs(cell) < 2**53
    return json.dumps(int(cell) if is_whole else cell, ensure_ascii=False, sort_keys=True)


def value_of(episode: Played, by: str) -> str | None:
    """None for a cell that is missing or empty."""
    if by == MEMBER and MEMBER in episode:
        return episode[MEMBER]
    return text_of(columns_of(episode.get(ROW, {})).get(by)) or None


def grouped(items: Iterable[Item], value: Callable[[Item], str | None]) -> dict[str | None, list[Item]]:
    """Numbers come first and in their order, then texts, and then no value."""
    parts = defaultdict(list)
    for item in items:
        parts[value(item)].append(item)
    return {own: parts[own] for own in sorted(parts, key=_order)}


def by_task(episodes: Iterable[Played]) -> list[list[Played]]:
    """By group, since some environments name only a kind of task."""
    plays = defaultdict(list)
    for episode in episodes:
        plays[episode["group"]].append(episode)
    return list(plays.values())


def lowest(items: list[Item], key: Callable[[Item], Any]) -> list[Item]:
    """All as they stand, if a terminal can show them."""
    return items if len(items) <= MOST_SHOWN else sorted(items, key=key)[:MOST_SHOWN]


def label_of(value: str | None) -> str:
    if value is None:
        return "(no value)"
    half = LONGEST_LABEL // 2
    return value if len(value) <= LONGEST_LABEL else f"{value[:half]}…{value[1 - half :]}"


def breakdown_table(episodes: list[Played], split: str, by: str) -> str:
    """Its rows add up to the whole, however many values there are."""
    parts = grouped(episodes, lambda episode: value_of(episode, by))
    shown = lowest(list(parts), lambda own: (fmean(one["return"] for one in parts[own]), -len(parts[own])))
    header = ["episodes", "tasks", "errors", "return", "95% interval", "success", "95% interval"]
    lines = [[f"{split}, by {by}", *header], *([label_of(own), *_cells(parts.pop(own))] for own in shown)]
    if not parts:
        return text_table(lines)
    lines.append([f"({len(parts):,} others)", *_cells([one for own in parts.values() for one in own])])
    note = f"The {MOST_SHOWN} values with the lowest return are named. --out has every task."
    return f"{text_table(lines)}\n{note}"


def _cells(episodes: list[Played]) -> list[str]:
    tasks = by_task(episodes)
    clusters = [plays[0].get("cluster", plays[0]["group"]) for plays in tasks]
    row: Row = {"own/tasks_played": len(tasks), "own/clusters_played": len(set(clusters))}
    names, returns = ("return", "success"), [one["return"] for one in episodes]
    means = {name: [fmean(one[name] for one in plays) for plays in tasks] for name in names}
    for name in names:
        row[f"own/{name}"] = fmean(one[name] for one in episodes)
        row[f"own/{name}_se"] = standard_error(means[name], clusters)
    row["own/return_min"], row["own/return_max"] = min(returns), max(returns)
    row["own/tasks_differing"] = differing(means["return"], clusters)
    counts = len(episodes), len(tasks), sum(one["end"] == "error" for one in episodes)
    return [*map(str, counts), *figures(row, "own")]


def _order(value: str | None) -> tuple[bool, float, str]:
    with suppress(ValueError):
        if math.isfinite(number := float(value or "")):
            return False, number, str(value)
    return value is None, math.inf, str(value)
