"""A CSV file with a row for each task, from the rows of an episode file."""

import csv
import io
import re
from statistics import fmean

from envs.errors import printable
from recipe.analysis.breakdown import MEMBER, ROW, Played, by_task, text_of

FIGURES = ("plays", "successes", "return")
_FORMULA = re.compile(r"\s*[=+\-@]")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


def task_csv(episodes: list[Played]) -> str:
    """`return` is the mean of a task's plays."""
    ours = ["task", *[MEMBER] * any(MEMBER in episode for episode in episodes)]
    columns = list(dict.fromkeys(name for episode in episodes for name in episode.get(ROW, {})))
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_inert, [*ours, *_renamed(columns, {*ours, *FIGURES}), *FIGURES]))
    for plays in by_task(episodes):
        named = max(plays, key=lambda play: bool(play["turns"]))  # a reset that fails may name no task
        cells = [*map(named.get, ours), *map(named.get(ROW, {}).get, columns)]
        figures = len(plays), sum(play["success"] for play in plays), fmean(play["return"] for play in plays)
        writer.writerow([*(_inert(text_of(cell)) for cell in cells), *figures])
    return text.getvalue()


def _renamed(columns: list[str], ours: set[str]) -> list[str]:
    def free(name: str) -> str:
        return free(f"{ROW}.{name}") if name in ours or name in columns else name

    return [free(name) if name in ours else name for name in columns]


def _inert(text: str) -> str:
    """A spreadsheet runs no formula in it, and a terminal obeys nothing."""
    text = "\r\n".join(map(printable, text.split("\r\n")))
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
