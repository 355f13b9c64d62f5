"""A run's curves: the usual ones, each pass@k, and one for each named part of its reward."""

import math
import re
from typing import Any

from envs.tasks.toolbox import COUNTS
from recipe.analysis.intervals import interval_of
from recipe.analysis.results import Row
from recipe.report.frame import CURVES, WITH_INTERVALS, thinned

MAX_PARTS = 24
SPLITS = ("train", "val")
_PASS = re.compile(r"(train|val)/pass@(?!1$)\d+")  # pass@1 is the success


def curves_of(rows: list[Row], episodes: list[dict[str, Any]], points: int) -> dict[str, Any]:
    """The episodes tell which of the rows' columns are the reward's and the environment's own."""
    columns = {name for row in rows for name in row}
    named = {name for episode in episodes for name, _ in episode.get("parts", ())}
    logged = [name for name in named if any(f"{split}/{name}" in columns for split in SPLITS)]
    parts = sorted(logged, key=lambda name: (name in COUNTS, name))[:MAX_PARTS]
    own = [f"{split}/{name}" for name in parts for split in SPLITS]
    ranged = [*WITH_INTERVALS, *sorted(filter(_PASS.fullmatch, columns))]
    metrics = dict.fromkeys([*CURVES, *ranged, *own])
    curves = {metric: _curve(rows, metric, points // len(metrics), metric in ranged) for metric in metrics}
    return {"curves": curves, "parts": parts, "parts_left_out": len(logged) - len(parts)}


def _curve(rows: list[Row], metric: str, most: int, has_interval: bool) -> list[list[float]]:
    """Epoch, value and any interval."""
    rows = [row for row in rows if math.isfinite(row.get(metric, math.nan))]
    points = []
    for row in thinned(rows, most):
        interval = interval_of(row, metric) if has_interval else None
        points.append([row["epoch"], *(float(f"{value:.5g}") for value in (row[metric], *(interval or ())))])
    return points
