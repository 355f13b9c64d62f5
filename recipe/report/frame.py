"""What the pages of a run and of a study share: the offline frame, and the curves that curves.js draws."""

import json
import math
from importlib.resources import files
from pathlib import Path
from typing import Any, TypeVar

from jinja2 import Environment, PackageLoader

from recipe.analysis.results import Row
from recipe.runs.files import write_text

Point = TypeVar("Point")

CURVE_POINTS = 15_000
SCRIPTS = {
    "page": ("curves", "search", "titles", "address", "episode", "pair", "viewer", "page"),
    "study": ("curves", "study"),
}

WITH_INTERVALS = ("train/return", "val/return", "train/success", "val/success", "val/win_rate")
CURVES = (
    *WITH_INTERVALS,
    *("kl/reference", "policy/entropy", "policy/clip_fraction", "critic/explained_variance"),
    *("critic/explained_return", "sft/loss", "dagger/loss", "dagger/agreement", "kl/teacher", "train/turns"),
    *("val/judge_order_disagreement", "train/judge_length_correlation", "train/judge_agreement"),
)


def write_page(page: Path, name: str, data: object, **content: Any) -> None:
    """From NAME.html and its scripts, which read `data`."""
    own = files("recipe.report")
    template = Environment(loader=PackageLoader("recipe.report", ""), autoescape=True).get_template(
        f"{name}.html"
    )
    html = template.render(
        **content,
        data=_as_script(data),
        style=own.joinpath("page.css").read_text(encoding="utf-8"),
        scripts=[own.joinpath(f"{script}.js").read_text(encoding="utf-8") for script in SCRIPTS[name]],
        plotly=files("plotly").joinpath("package_data", "plotly.min.js").read_text(encoding="utf-8"),
    )
    write_text(page, html)


def thinned(points: list[Point], most: int) -> list[Point]:
    """Every nth point, counting back from the last."""
    return points[:: -max(1, math.ceil(len(points) / max(2, most)))][::-1]


def phases_of(rows: list[Row]) -> list[list[Any]]:
    """Each stretch's name, first epoch and last epoch."""
    stretches: list[list[Any]] = []
    for row in (row for row in rows if row["epoch"] >= 0):
        in_rl = "policy/loss" in row or "policy/steps" in row
        name = (
            "SFT"
            if "sft/loss" in row
            else "DAgger"
            if "dagger/labels" in row
            else "RL"
            if in_rl
            else "warm-up"
        )
        if not stretches or stretches[-1][0] != name:
            stretches.append([name, row["epoch"], 0])
        stretches[-1][2] = row["epoch"]
    return stretches


def _as_script(data: object) -> str:
    """JSON that cannot end the element which holds it."""
    return json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
