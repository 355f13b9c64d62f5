"""The report: one offline page of curves and episodes. Python chooses the data, and the scripts draw it."""

import json
import math
import os
from pathlib import Path
from typing import Any

from recipe.analysis.intervals import interval_of
from recipe.analysis.pairing import gains_by_phase
from recipe.analysis.results import Row, change_of_validation, end_of_sft, figures, milestones, win_rate_cells
from recipe.report.frame import CURVE_POINTS, CURVES, WITH_INTERVALS, phases_of, thinned, write_page
from recipe.report.heading import heading
from recipe.report.sample import sample_episodes
from recipe.runs.folder import StoredRun

# Plotly takes nearly half of the page's 10 MB.
EPISODE_BYTES = 3_500_000
CREDIT_POINTS = 2000
TIMES = ("rollout", "score", "update", "val", "test", "train")


def write_report(folders: list[Path], page: Path) -> None:
    stored = [StoredRun(folder.resolve()) for folder in folders]
    common = Path(os.path.commonpath([run.path.parent for run in stored]))
    runs = [_run(run, str(run.path.relative_to(common)), len(stored)) for run in stored]
    data = [{key: run[key] for key in run if key != "results"} for run in runs]
    write_page(page, "page", data, runs=runs, differences=_differences(stored))


def _run(run: StoredRun, name: str, count: int) -> dict[str, Any]:
    rows = run.rows()
    results = {
        label: figures(row, "val") + win_rate_cells(row, "val") for label, row in milestones(rows).items()
    }
    if rows and (split := run.evaluated_split):
        results = {f"{split} split": figures(rows[-1], split) + win_rate_cells(rows[-1], split)}
    return {
        "name": name,
        "results": results,
        "is_judged": any(cells[-2] for cells in results.values()),
        "is_held_out": run.evaluated_split != "train",
        "heading": heading(run, _config(run), rows),
        "gain": gains_by_phase(run.path, rows) or change_of_validation(rows),
        "end_of_sft": end_of_sft(rows),
        "credit": _credit(run, CREDIT_POINTS // count),
        "phases": phases_of(rows),
        "curves": {metric: _curve(rows, metric, CURVE_POINTS // count // len(CURVES)) for metric in CURVES},
        "seconds": {part: sum(row.get(f"time/{part}", 0) for row in rows) for part in TIMES},
        **sample_episodes(run, [row["epoch"] for row in milestones(rows).values()], EPISODE_BYTES // count),
    }


def _credit(run: StoredRun, most: int) -> dict[str, Any] | None:
    if not run.credit.is_file():
        return None
    audit = json.loads(run.credit.read_bytes())
    shown = audit["turns"][:: math.ceil(len(audit["turns"]) / max(1, most))]
    kinds = [kind for kind in audit["correlations"] if shown[0][kind] is not None]
    names = [*kinds, *(f"forked_{kind}" for kind in kinds)]
    points = {name: [float(f"{turn[name]:.4g}") for turn in shown] for name in names}
    return audit | {"turns": len(audit["turns"]), "kinds": kinds, "points": points}


def _curve(rows: list[Row], metric: str, most: int) -> list[list[float]]:
    """Epoch, value and any interval."""
    rows = [row for row in rows if math.isfinite(row.get(metric, math.nan))]
    points = []
    for row in thinned(rows, most):
        interval = interval_of(row, metric) if metric in WITH_INTERVALS else None
        points.append([row["epoch"], *(float(f"{value:.5g}") for value in (row[metric], *(interval or ())))])
    return points


def _config(run: StoredRun) -> dict[str, Any]:
    return run.options() if run.exists else {}


def _differences(runs: list[StoredRun]) -> dict[str, list[str]]:
    """The options in which the runs differ."""
    configs = list(map(_config, runs))
    names = sorted({name for config in configs for name in config} - {"trainer.default_root_dir"})
    table = {name: [str(config.get(name, ""))[:80] for config in configs] for name in names}
    return {name: values for name, values in table.items() if len(set(values)) > 1}
