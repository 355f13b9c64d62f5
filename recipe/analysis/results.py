"""A run's metrics as a CSV file, and its held-out results as tables."""

import csv
import io
import math
import sys
from collections.abc import Iterable, Sequence
from functools import reduce

from rich.console import Console
from rich.table import Table
from rich.text import Text

from envs.errors import printable
from recipe.analysis.intervals import Interval, interval_of

Row = dict[str, float]

BEST_BY = "val/return"
WIN_RATE = "val/win_rate"
JUDGE_ONLY = "val/judge_only"  # a judge is all that the run has: no held-out episode earned a reward
SFT_STEPS_LEFT = "sft/steps_left"
VALIDATION_CHANGED = "val/changed_after"  # on the last epoch whose figures are of the earlier validation
NOT_HELD_OUT = "These are training tasks, so the figures are no held-out result."
_FIGURES = ("return", "95% interval", "success", "95% interval", "win rate", "95% interval")

# Always present, so that a script can rely on them whichever phases ran.
COLUMNS = [
    "epoch",
    "train/return",
    "train/success",
    "val/return",
    "val/success",
    "sft/loss",
    "policy/loss",
    "policy/clip_fraction",
    "policy/entropy",
    "kl/reference",
    "critic/loss",
    "critic/explained_variance",
    "time/rollout",
    "time/score",
    "time/update",
]


def metrics_csv(rows: list[Row]) -> str:
    others = sorted({name for row in rows for name in row} - set(COLUMNS))
    text = io.StringIO()
    writer = csv.DictWriter(text, COLUMNS + others, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def milestones(rows: list[Row]) -> dict[str, Row]:
    """The validations before training, after SFT, after DAgger and at the end."""
    validated = {int(row["epoch"]): row for row in side_by_side([row for row in rows if "val/return" in row])}
    last = max(validated, default=-1)
    ends = {end_of_sft(rows): "after SFT", end_of_dagger(rows): "after DAgger"}
    labels = {last: f"after epoch {last}", **ends, -1: "before training"}
    return {labels[epoch]: row for epoch, row in sorted(validated.items()) if epoch in labels}


def end_of_sft(rows: list[Row]) -> int | None:
    """Its last epoch, unless the run has no SFT or is still inside it."""
    epochs = [int(row["epoch"]) for row in rows if "sft/loss" in row]
    return None if not epochs or SFT_STEPS_LEFT in rows[-1] else epochs[-1]


def end_of_dagger(rows: list[Row]) -> int | None:
    """Its latest epoch, if the run has any."""
    return max((int(row["epoch"]) for row in rows if "dagger/labels" in row), default=None)


def comparable(rows: list[Row]) -> list[Row]:
    """Those since a resume last changed what validation measures."""
    return rows[max((place + 1 for place, row in enumerate(rows) if VALIDATION_CHANGED in row), default=0) :]


def side_by_side(rows: Sequence[Row], prefix: str = "val") -> list[Row]:
    """With each row's failures paid no more than any episode that finished in another."""
    least = min((row.get(f"{prefix}/failure_return", 0.0) for row in rows), default=0.0)
    return [_with_failures_at(least, row, prefix) for row in rows]


def _with_failures_at(least: float, row: Row, prefix: str) -> Row:
    if not (failed := row.get(f"{prefix}/episodes_failed")):
        return row
    share, drop = failed / row[f"{prefix}/episodes_played"], row[f"{prefix}/failure_return"] - least
    units = row.get(f"{prefix}/clusters_played", row[f"{prefix}/tasks_played"])
    # A sum's standard error is at most the sum of its parts', so the interval errs on the wide side.
    error = row[f"{prefix}/return_se"] + drop * math.sqrt(share * (1 - share) / max(1, units - 1))
    changed = {"return": row[f"{prefix}/return"] - share * drop, "return_se": error, "failure_return": least}
    changed["return_min"] = min(least, row.get(f"{prefix}/return_min", least))
    return row | {f"{prefix}/{name}": value for name, value in changed.items()}


def better_validation(earlier: Row, later: Row) -> Row:
    """With no reward the win rate decides. Imitation has none to go by, so there the later is better."""
    if earlier.get(JUDGE_ONLY) and later.get(JUDGE_ONLY):
        is_imitation = "sft/loss" in later or "dagger/labels" in later
        return later if is_imitation or later.get(WIN_RATE, 0) > earlier.get(WIN_RATE, 0.5) else earlier
    first, second = side_by_side([earlier, later])
    return later if second["val/return"] > first["val/return"] else earlier


def best_row(rows: list[Row]) -> Row | None:
    """The earliest of the best validations after training began."""
    validated = [row for row in comparable(rows) if row["epoch"] >= 0 and BEST_BY in row]
    return reduce(better_validation, validated) if validated else None


def change_of_validation(rows: list[Row]) -> str | None:
    epochs = [row["epoch"] for row in rows if VALIDATION_CHANGED in row]
    if not epochs:
        return None
    return (
        f"Validation changed after epoch {epochs[-1]:.0f}, so figures from before and after do not compare."
    )


def figures(row: Row, prefix: str) -> list[str]:
    """Return and success, each followed by its interval."""
    cells = []
    for name, style in ((f"{prefix}/return", ".3f"), (f"{prefix}/success", ".1%")):
        cells += [format(row[name], style), _range(interval_of(row, name), style)]
    return cells


def win_rate_cells(row: Row, prefix: str) -> list[str]:
    """The win rate and its interval. Both are empty without a judge, and before the start of RL."""
    if f"{prefix}/judge_only" not in row or (name := f"{prefix}/win_rate") not in row:
        return ["", ""]
    return [f"{row[name]:.1%}", _range(interval_of(row, name), ".1%")]


def pass_rates(row: Row, prefix: str) -> list[list[str]]:
    """Each pass@k with its rate and interval. There are none where each task was played once."""
    sizes = (name.removeprefix(f"{prefix}/pass@") for name in row if name.startswith(f"{prefix}/pass@"))
    larger = sorted({int(k) for k in sizes if k.isdecimal()} - {1})
    metrics = {1: f"{prefix}/success"} | {k: f"{prefix}/pass@{k}" for k in larger} if larger else {}
    return [
        [f"pass@{k}", f"{row[metric]:.1%}", _range(interval_of(row, metric), ".1%")]
        for k, metric in metrics.items()
    ]


def change_cells(difference: float, interval: Interval | None, is_rate: bool) -> list[str]:
    """A difference and its interval. One between rates is in points, since a percentage reads as relative."""
    scale, style, unit = (100, "+z.1f", " points") if is_rate else (1, "+z.3f", "")
    ends = interval and (scale * interval[0], scale * interval[1])
    return [f"{scale * difference:{style}}{unit}", _range(ends, style)]


def _judged_table(lines: list[list[str]]) -> str:
    """Whose last two columns are `win_rate_cells`."""
    return text_table(lines if any(line[-2] for line in lines[1:]) else [line[:-2] for line in lines])


def validation_summary(rows: list[Row]) -> str:
    shown = milestones(rows)
    lines = [[label, *figures(row, "val"), *win_rate_cells(row, "val")] for label, row in shown.items()]
    if not lines:
        return "No validation ran."
    table = _judged_table([["Validation", *_FIGURES], *lines])
    failures = (
        f"\n{failed:.0f} of {row['val/episodes_played']:.0f} episodes failed {label}."
        for label, row in shown.items()
        if (failed := row.get("val/episodes_failed"))
    )
    return table + "".join(failures) + _lack_of_rewards(shown.values(), "val")


def _lack_of_rewards(rows: Iterable[Row], prefix: str) -> str:
    is_unpaid = all(row.get(f"{prefix}/judge_only") for row in rows)
    return "\nNo episode earned a reward, so only the win rate measures the policy." * is_unpaid


def lack_of_signal(rows: list[Row]) -> str | None:
    epochs = [row for row in rows if "policy/nothing_to_learn" in row]
    idle = sum(row["policy/nothing_to_learn"] > 0 for row in epochs)
    if 2 * idle <= len(epochs):
        return None
    return (
        f"RL had nothing to learn from in {idle} of its {len(epochs)} epochs: the episodes that it compared "
        "all earned the same. If all fail, add SFT, denser rewards or easier tasks. If all succeed, use "
        "harder ones."
    )


def evaluation_table(row: Row, split: str) -> str:
    header = ["", "episodes", "tasks", "errors", *_FIGURES]
    counts = ("episodes_played", "tasks_played", "errors")
    lines = [
        [
            prefix,
            *(f"{row[f'{prefix}/{name}']:.0f}" for name in counts),
            *figures(row, prefix),
            *win_rate_cells(row, prefix),
        ]
        for prefix in sorted(name.removesuffix("/return_se") for name in row if name.endswith("/return_se"))
    ]
    table = _judged_table([header, *lines]) + _lack_of_rewards([row], split)
    if not (rates := pass_rates(row, split)):
        return table
    tasks = f"{row[f'{split}/tasks_played']:.0f}"
    passes = [[split, "tasks", "rate", "95% interval"], *([name, tasks, *cells] for name, *cells in rates)]
    return f"{table}\n\n{text_table(passes)}"


def _range(interval: Interval | None, style: str) -> str:
    return f"{interval[0]:{style}} to {interval[1]:{style}}" if interval else ""


def text_table(lines: Sequence[Sequence[str]]) -> str:
    """Labels to the left and figures to the right, in plain text and one line a row, however wide."""
    table = Table.grid(padding=(0, 3, 0, 0))
    for place in range(len(lines[0])):
        table.add_column(justify="right" if place else "left")
    for line in lines:
        table.add_row(*(Text(printable(cell).replace("\n", "\\n").replace("\t", "\\t")) for cell in line))
    console = Console(file=io.StringIO(), width=sys.maxsize, force_terminal=False)
    return "".join(segment.text for segment in console.render(table)).removesuffix("\n")
