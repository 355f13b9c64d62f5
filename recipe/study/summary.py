"""A study's table: for each cell of the grid, means over seeds with their 95% intervals."""

from collections.abc import Sequence
from dataclasses import dataclass

from recipe.analysis.intervals import interval_of_sample, unseen_share
from recipe.analysis.results import WIN_RATE
from recipe.runs.measured import JUDGE
from recipe.study.outcomes import AFTER_SFT, Outcome, choose, chosen_by, score_columns
from recipe.study.spec import Options, describe
from recipe.study.store import scoring_of

_START = ("base_model", "adapter")


@dataclass(frozen=True)
class Cell:
    """The runs of a cell's chosen candidate, and all that its search tried."""

    outcomes: list[Outcome]
    tried: list[Outcome]

    @property
    def name(self) -> str:
        setting = self.outcomes[0].setting
        return describe(setting.cell, setting.whole_paths) or "all runs"

    def every_outcome(self) -> list[Outcome]:
        return [*self.tried, *(outcome for outcome in self.outcomes if outcome not in self.tried)]

    def by_seed(self, column: str) -> dict[int, float]:
        return {outcome.seed: outcome.scores[column] for outcome in self.outcomes if column in outcome.scores}


def _every_outcome(cells: list[Cell]) -> list[Outcome]:
    return [outcome for cell in cells for outcome in cell.every_outcome()]


def figure(values: Sequence[float], column: str, sign: str = "") -> str:
    """With a sign it is a difference, and one between rates is in points."""
    if not values:
        return ""
    mean, interval = interval_of_sample(values)
    is_rate = "/success" in column or "/win_rate" in column
    if is_rate and sign:
        scale, style, unit = 100, ".1f", " points"
    else:
        scale, style, unit = 1, ".1%" if is_rate else ".3f", ""
    error = f" ± {scale * (interval[1] - mean):{style}}" if interval else ""
    return f"{scale * mean:{sign}z{style}}{error}{unit}"


def means(cells: list[Cell], tests: dict[str, Options]) -> list[list[str]]:
    searched = [axis for axis, _ in cells[0].outcomes[0].setting.candidate]
    columns = score_columns(tests, _every_outcome(cells))
    table = [["", *searched, "finished", "collapsed", "episodes", "minutes", *columns]]
    for cell in cells:
        runs = cell.outcomes
        table.append(
            [
                cell.name,
                *(label for _, label in runs[0].setting.candidate),
                f"{sum(run.status == 'finished' for run in runs)} of {len(runs)}",
                str(sum(run.collapsed for run in runs)),
                f"{max(run.episodes for run in runs):,}",
                f"{max(run.seconds for run in runs) / 60:.1f}",
                *(figure(list(cell.by_seed(column).values()), column) for column in columns),
            ]
        )
    return table


def differences(cells: list[Cell], tests: dict[str, Options], since_sft: bool) -> list[list[str]]:
    """From each run's own SFT, or from the first value of the grid's last axis, the other axes staying.

    Paired by seed, which cancels the luck of the SFT.
    """
    columns, table = score_columns(tests, _every_outcome(cells)), []
    firsts: dict[object, Cell] = {}
    for cell in cells:
        first = firsts.setdefault(cell.outcomes[0].setting.cell[:-1], cell)
        line = []
        for column in columns if since_sft or first is not cell else ():
            base = cell.by_seed(column + AFTER_SFT) if since_sft else first.by_seed(column)
            gaps = [value - base[seed] for seed, value in cell.by_seed(column).items() if seed in base]
            line.append(figure(gaps, column, "+"))
        table += [[cell.name if since_sft else f"{cell.name} less {first.name}", *line]] if any(line) else []
    return table and [["", *columns], *table]


def search(cells: list[Cell]) -> list[list[str]]:
    candidates = list(dict.fromkeys(outcome.setting.candidate for outcome in cells[0].tried))
    table, metric = [["", *map(describe, candidates)]], chosen_by(_every_outcome(cells))
    for cell in cells:
        scored = [outcome for outcome in cell.tried if metric in outcome.scores]
        returns = ([o.scores[metric] for o in scored if o.setting.candidate == one] for one in candidates)
        table.append([cell.name, *(figure(values, metric) for values in returns)])
    return table if candidates != [()] else []


def tables(cells: list[Cell], tests: dict[str, Options]) -> dict[str, list[list[str]]]:
    every = {
        "Means over seeds, with 95% intervals": means(cells, tests),
        "Differences, seed by seed": differences(cells, tests, since_sft=False),
        "Change since the end of SFT": differences(cells, tests, since_sft=True),
        f"The search: {chosen_by(_every_outcome(cells))}": search(cells),
    }
    return {title: table for title, table in every.items() if table}


def verdict(cells: list[Cell]) -> str:
    """Names the best cell, and those that the seeds cannot tell from it."""
    metric = chosen_by(_every_outcome(cells))
    scored = [cell for cell in cells if cell.by_seed(metric)]
    if len(scored) < 2:
        return ""
    if len({scoring_of(run.config, run.content) for cell in scored if (run := cell.outcomes[0].run)}) > 1:
        return "The rows differ in their validation's environment or penalties, so none is named the best."
    if metric == WIN_RATE and not _have_the_same_opponents(scored):
        return "The rows differ in their judge or in where RL started, so none is named the best."
    winner = choose([outcome for cell in scored for outcome in cell.outcomes])
    best = next(cell for cell in scored if cell.outcomes[0].setting == winner)
    close = [cell.name for cell in scored if cell is not best and not _is_clearly_behind(cell, best, metric)]
    return f"Best on validation: {best.name}." + (
        f" Not clearly behind it: {'; '.join(close)}." * bool(close)
    )


def _is_clearly_behind(cell: Cell, best: Cell, metric: str) -> bool:
    ours = best.by_seed(metric)
    gaps = [ours[seed] - value for seed, value in cell.by_seed(metric).items() if seed in ours]
    if len(gaps) < 2:
        return False
    gap, interval = interval_of_sample(gaps)
    if interval:
        return interval[0] > 0
    # Seeds that agree exactly show no spread, so the gap must be more than a few tasks' worth.
    row = next(one.scored_rows["val", ""] for one in best.outcomes if metric in one.scores)
    return gap > unseen_share(row.get("val/tasks_played", 1))


def _have_the_same_opponents(cells: list[Cell]) -> bool:
    """A win rate is against the run's own start of RL, by its own judge."""
    runs = [(one.seed, one.run) for cell in cells for one in cell.outcomes if one.run]
    starts = {
        (seed, run.content.get(JUDGE), run.sft and run.sft.key, *map(run.config["model"].get, _START))
        for seed, run in runs
    }
    return len(starts) == len({seed for seed, _ in runs})
