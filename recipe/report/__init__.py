"""The report: one offline page of curves and episodes. Python chooses the data, and the scripts draw it."""

import json
import math
import os
from pathlib import Path
from typing import Any

from recipe.analysis.pairing import gains_by_phase
from recipe.analysis.results import (
    change_of_validation,
    end_of_sft,
    figures,
    milestones,
    pass_rates,
    win_rate_cells,
)
from recipe.analysis.trust import verdict
from recipe.report.curves import curves_of
from recipe.report.frame import CURVE_POINTS, phases_of, write_page
from recipe.report.heading import heading
from recipe.report.sample import sample_episodes
from recipe.runs.folder import StoredRun

# Plotly takes nearly half of the page's 10 MB.
EPISODE_BYTES = 3_500_000
CREDIT_POINTS = 2000
JUDGE_ONLY = ("train/judge_only", "val/judge_only", "test/judge_only")
TIMES = ("rollout", "score", "update", "val", "test", "train")


def write_report(folders: list[Path], page: Path) -> None:
    stored = [StoredRun(folder.resolve()) for folder in folders]
    common = Path(os.path.commonpath([run.path.parent for run in stored]))
    runs = [_run(run, str(run.path.relative_to(common)), len(stored)) for run in stored]
    data = [{key: run[key] for key in run if key not in ("results", "passes")} for run in runs]
    write_page(page, "page", data, runs=runs, differences=_differences(stored), passes=_passes(runs))


def _run(run: StoredRun, name: str, count: int) -> dict[str, Any]:
    rows, split = run.rows(), run.evaluated_split or "val"
    config = _config(run)  # first, since reading it is how its secrets become known
    sample = sample_episodes(run, [row["epoch"] for row in milestones(rows).values()], EPISODE_BYTES // count)
    shown = {f"{split} split": rows[-1]} if rows and run.evaluated_split else milestones(rows)
    results = {label: figures(row, split) + win_rate_cells(row, split) for label, row in shown.items()}
    unpaid = [row[name] for row in rows for name in JUDGE_ONLY if name in row]
    return {
        "name": name,
        "results": results,
        "passes": {
            label: {one: cells for one, *cells in pass_rates(row, split) if one != "pass@1"}
            for label, row in shown.items()
        },
        "is_judged": any(cells[-2] for cells in results.values()),
        "has_only_a_judge": bool(unpaid) and all(unpaid),
        "is_held_out": run.evaluated_split != "train",
        "max_turns": config.get("data.max_turns"),
        "heading": heading(run, config, rows),
        "gain": gains_by_phase(run.path, rows) or change_of_validation(rows),
        "end_of_sft": end_of_sft(rows),
        "credit": _credit(run, CREDIT_POINTS // count),
        "phases": phases_of(rows),
        **curves_of(rows, sample["episodes"], CURVE_POINTS // count),
        "seconds": {part: sum(row.get(f"time/{part}", 0) for row in rows) for part in TIMES},
        **sample,
    }


def _passes(runs: list[dict[str, Any]]) -> list[str]:
    """The table's columns of pass@k."""
    names = {name for run in runs for cells in run["passes"].values() for name in cells}
    return sorted(names, key=lambda name: int(name.partition("@")[2]))


def _credit(run: StoredRun, most: int) -> dict[str, Any] | None:
    if not run.credit.is_file():
        return None
    audit = json.loads(run.credit.read_bytes())
    turns = audit["turns"]
    if "verdict" not in audit:  # an earlier release wrote it
        audit |= verdict(turns, [turn["task"] for turn in turns])
    shown = turns[:: math.ceil(len(turns) / max(1, most))]
    kinds = [kind for kind in audit["correlations"] if shown[0][kind] is not None]
    names = [*kinds, *(f"forked_{kind}" for kind in kinds)]
    points = {name: [float(f"{turn[name]:.4g}") for turn in shown] for name in names}
    details = audit.get("summary", "").removeprefix(audit["verdict"]).strip()
    return audit | {"turns": len(turns), "kinds": kinds, "points": points, "details": details}


def _config(run: StoredRun) -> dict[str, Any]:
    return run.options() if run.exists else {}


def _differences(runs: list[StoredRun]) -> dict[str, list[str]]:
    """The options in which the runs differ."""
    configs = list(map(_config, runs)) if len(runs) > 1 else []
    names = sorted({name for config in configs for name in config} - {"trainer.default_root_dir"})
    table = {name: [str(config.get(name, ""))[:80] for config in configs] for name in names}
    return {name: values for name, values in table.items() if len(set(values)) > 1}
