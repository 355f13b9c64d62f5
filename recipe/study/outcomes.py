"""What runs came to: one row a run, whether it collapsed, and which candidate of a search is chosen."""

import csv
import io
import re
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from recipe.analysis.intervals import interval_of
from recipe.analysis.results import BEST_BY, JUDGE_ONLY, WIN_RATE, Row, side_by_side
from recipe.study.spec import Options, Setting
from recipe.study.store import Run

SCORES = ("return", "success")
AFTER_SFT = "_after_sft"


@dataclass(eq=False)
class Outcome:
    """A run as it stands on the disk now."""

    setting: Setting
    seed: int
    run: Run | None  # a refused setting has none
    error: str | None
    tests: dict[str, Options]

    @cached_property
    def rows(self) -> list[Row]:
        return self.run.stored.rows() if self.run else []

    @cached_property
    def status(self) -> str:
        if self.run and self.run.finished:
            return "finished"
        if self.run and any(run and run.diverged for run in (self.run, self.run.sft)):
            return "diverged"
        return "failed" if self.error else "unfinished"

    @property
    def collapsed(self) -> bool:
        return self.status == "diverged" or (self.status == "finished" and has_collapsed(self.rows))

    @property
    def scores(self) -> dict[str, float]:
        return {
            f"{name}/{score}{suffix}": row[f"{_split_of(name)}/{score}"]
            for (name, suffix), row in self.scored_rows.items()
            for score in (*SCORES, "win_rate")
            if score in SCORES or {f"{_split_of(name)}/{one}" for one in (score, "judge_only")} <= row.keys()
        }

    @cached_property
    def scored_rows(self) -> dict[tuple[str, str], Row]:
        """At the run's end, never at its best epoch; and at the end of SFT."""
        if not self.run or self.status != "finished":
            return {}
        found: dict[tuple[str, str], Row | None] = {}
        for suffix, run in (("", self.run), (AFTER_SFT, self.run.sft)):
            if run:
                validated = [row for row in run.stored.rows() if BEST_BY in row]
                found["val", suffix] = validated[-1] if validated else None
                found |= {(name, suffix): run.test_row(own) for name, own in self.tests.items()}
        return {key: row for key, row in found.items() if row}

    @property
    def episodes(self) -> int:
        """Played for RL and the critic's warm-up."""
        return round(sum(row.get("train/episodes_played", 0) for row in self.rows))

    @property
    def seconds(self) -> float:
        return round(sum(value for row in self.rows for name, value in row.items() if name[:5] == "time/"), 1)


def _split_of(name: str) -> str:
    return "val" if name == "val" else "test"


def score_side_by_side(outcomes: Sequence[Outcome]) -> None:
    """In no run may a failure earn more than an episode that finished in another, in the same environment."""
    alike = defaultdict(list)
    for outcome in outcomes:
        data = outcome.run.config["data"] if outcome.run else {}
        for key in outcome.scored_rows:
            alike[key[0], str(data.get("val_env") or data.get("env"))].append((outcome.scored_rows, key))
    for (name, _), places in alike.items():
        paid = side_by_side([rows[key] for rows, key in places], _split_of(name))
        for (rows, key), row in zip(places, paid, strict=True):
            rows[key] = row


def has_collapsed(rows: list[Row]) -> bool:
    """The last validation has lost over half of the rise to the best one, and lies clearly below it."""
    metric = _metric_of([row for row in rows if BEST_BY in row])
    validated = [row for row in rows if metric in row]
    if not validated:
        return False
    returns = [row[metric] for row in validated]
    peak = returns.index(max(returns))
    best, last = (interval_of(validated[index], metric) for index in (peak, -1))
    apart = bool(best and last and last[1] < best[0])
    return apart and returns[-1] < (returns[peak] + min(returns[: peak + 1])) / 2


def chosen_by(outcomes: Sequence[Outcome]) -> str:
    return _metric_of([row for outcome in outcomes if (row := outcome.scored_rows.get(("val", "")))])


def _metric_of(validations: list[Row]) -> str:
    return WIN_RATE if validations and all(row.get(JUDGE_ONLY) for row in validations) else BEST_BY


def choose(outcomes: Sequence[Outcome]) -> Setting:
    """The setting with the highest mean on validation, of those with the most runs finished."""
    metric = chosen_by(outcomes)
    returns: dict[Setting, list[float]] = {outcome.setting: [] for outcome in outcomes}
    for outcome in outcomes:
        returns[outcome.setting] += [outcome.scores[metric]] if metric in outcome.scores else []
    return max(
        returns, key=lambda setting: (len(returns[setting]), statistics.fmean(returns[setting] or [0]))
    )


def score_columns(tests: dict[str, Options], outcomes: Sequence[Outcome], suffix: str = "") -> list[str]:
    scores = (*SCORES, *["win_rate"] * any(WIN_RATE in outcome.scores for outcome in outcomes))
    return [f"{name}/{score}{suffix}" for name in ("val", *tests) for score in scores]


def results_csv(outcomes: Sequence[Outcome], chosen: set[Setting]) -> str:
    rows: list[dict[str, Any]] = []
    for outcome in outcomes:
        setting, scores = outcome.setting, outcome.scores
        rows.append(
            {
                **dict(setting.cell + setting.candidate),
                "seed": outcome.seed,
                **{name: scores.get(name) for name in score_columns(outcome.tests, outcomes)},
                "seconds": outcome.seconds,
                "episodes": outcome.episodes,
                "status": outcome.status,
                "collapsed": int(outcome.collapsed),
                **({"chosen": int(setting in chosen)} if setting.candidate else {}),
                **{name: scores.get(name) for name in score_columns(outcome.tests, outcomes, AFTER_SFT)},
                "run": outcome.run and outcome.run.folder.name,
                "error": outcome.error,
            }
        )
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(
        map(_as_text, line) for line in (rows[0], *(row.values() for row in rows))
    )
    return text.getvalue()


def _as_text(cell: Any) -> Any:
    """A spreadsheet would run text that starts as a formula does."""
    is_formula = (
        isinstance(cell, str) and re.match(r"\s*[=+@-]", cell) and not re.fullmatch(r"-[\d.e-]+", cell)
    )
    return f"'{cell}" if is_formula else cell
