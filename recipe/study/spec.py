"""A study's file, checked, and the settings that its grid gives."""

import difflib
import itertools
import json
import math
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ValidationError

from envs.errors import UserError
from recipe.config.arguments import flatten, read_config, read_mapping
from recipe.config.variables import concealed

STUDY_FORMAT = 1
MAX_RUNS = 10_000
DEMOS = "data.demos"

Options = dict[str, Any]
Name = Annotated[str, BeforeValidator(str)]  # YAML reads some as numbers
Axis = dict[str, Options]  # what each value sets, by its label

_COLUMNS = {"seed", "seconds", "episodes", "status", "collapsed", "chosen", "run", "error"}
_SET_BY_SWEEP = {
    **dict.fromkeys(("seed_everything", "seed"), "Give seeds: instead."),
    "trainer.default_root_dir": "Give out: instead.",
    "ckpt_path": "To start every run from a trained policy, use model.adapter.",
}
_WANTED = {
    "int_type": "a whole number",
    "float_type": "a number",
    "string_type": "text",
    "list_type": "a list",
    **dict.fromkeys(("dict_type", "model_type"), "a mapping of names to values"),
}


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


class Budget(BaseModel, strict=True, extra="forbid"):
    """`total` episodes, of which each demonstration costs `demo_price`. RL gets the rest."""

    total: int
    demo_price: float
    demos: Annotated[list[int], BeforeValidator(_listed)] = []

    def model_post_init(self, _: Any) -> None:
        total, price = self.total, self.demo_price
        if not 0 < price <= total:
            raise UserError(
                f"budget.demo_price must be above 0 and at most budget.total={total}, not {price:g}."
            )
        for count in self.demos:
            if count < 0 or self.episodes_left(count) < 0:
                raise UserError(
                    f"budget.total={total} buys 0 to {int(total / price)} demonstrations, not {count}."
                )

    def splits(self) -> list[int]:
        return self.demos or sorted({int(self.total * fifth / 5 / self.demo_price) for fifth in range(6)})

    def episodes_left(self, demos: int) -> int:
        return math.floor(round(self.total - demos * self.demo_price, 6))


@dataclass(frozen=True)
class Setting:
    """One point of the grid and of the search. A run is a setting with a seed."""

    cell: tuple[tuple[str, str], ...]  # each axis of the grid, with its value's label
    candidate: tuple[tuple[str, str], ...]  # likewise for the search
    args: tuple[str, ...]
    whole_paths: bool = False  # overlays in two folders have one name

    @property
    def name(self) -> str:
        return describe(self.cell + self.candidate, self.whole_paths)


class Study(BaseModel, strict=True, extra="forbid"):
    """The keys of a study's file. docs/reference/studies.md explains each."""

    configs: Annotated[list[str], BeforeValidator(_listed)] = []
    options: Options = {}
    grid: dict[Name, Any] = {}
    rows: dict[Name, Options] = {}
    seeds: list[int] = [0, 1, 2]
    out: str = ""
    search: dict[Name, Any] = {}
    search_seeds: list[int] = []
    budget: Budget | None = None
    tests: dict[Name, Annotated[Options, BeforeValidator(lambda options: options or {})]] = {}
    store: str = ""
    jobs: int | None = None
    gpus: list[int] = []
    format: int = STUDY_FORMAT

    def model_post_init(self, _: Any) -> None:
        self.search_seeds = self.search_seeds or self.seeds
        self._grid, self._search = _axes(self.grid, "grid"), _axes(self.search, "search")
        if self.budget:
            if DEMOS in self._grid:
                raise UserError(f"budget varies {DEMOS} itself. List the splits as budget.demos.")
            self._grid |= _axes({DEMOS: self.budget.splits()}, "budget")
        self._check()

    def settings(self) -> list[Setting]:
        """Later options win: `configs`, `options`, the axes' overlay files, their other options, `rows`."""
        axes, settings, count = self._grid | self._search, [], len(self._grid)
        files = axes.get("config", {})
        whole_paths = len({Path(label).stem for label in files}) < len(files)
        for labels in itertools.product(*axes.values()):
            point = tuple(zip(axes, labels, strict=True))
            chosen = [axes[axis][label] for axis, label in point]
            chosen.append(self.rows.get(describe(point[:count]), {}))
            overlays = [name for options in chosen for name in _listed(options.get("config"))]
            args = [
                *flags({"config": self.configs}),
                *flags(self.options),
                *flags({"config": overlays}),
                *(flag for options in chosen for flag in flags(options | {"config": None})),
            ]
            settings.append(Setting(point[:count], point[count:], tuple(args), whole_paths))
        return settings

    def _check(self) -> None:
        if not self.seeds:
            raise UserError("seeds is empty.")
        for name in ("seeds", "search_seeds"):
            seeds = getattr(self, name)
            if len(set(seeds)) < len(seeds) or not all(0 <= seed < 2**32 for seed in seeds):
                raise UserError(f"{name} must be distinct, and from 0 to {2**32 - 1}, not {seeds}.")
        if self.jobs is not None and self.jobs < 1:
            raise UserError(f"jobs must be at least 1, not {self.jobs}.")
        if both := self._grid.keys() & self._search.keys():
            raise UserError(f"{both.pop()} is in both grid and search.")
        axes = (self._grid | self._search).values()
        if (count := math.prod(map(len, axes)) * len(self.seeds)) > MAX_RUNS:
            raise UserError(f"This study has {count:,} runs, and the limit is {MAX_RUNS:,}.")
        if taken := self.tests.keys() & {"val", "train"}:
            raise UserError(f"A test cannot be named {taken.pop()}: its columns would read as that split's.")
        cells = itertools.product(*self._grid.values())
        names = [describe(zip(self._grid, labels, strict=True)) for labels in cells]
        for name in self.rows.keys() - set(names):
            raise UserError(f"rows names {name!r}, which is no row of the grid. One is {names[0]!r}.")
        varied = [*(options for axis in axes for options in axis.values()), *self.rows.values()]
        for options in ({"config": self.configs}, self.options, *varied, *self.tests.values()):
            for name in flatten(options).keys() & _SET_BY_SWEEP.keys():
                raise UserError(f"A study cannot set {name}. {_SET_BY_SWEEP[name]}")
            for name in _listed(options.get("config")):
                if not Path(str(name)).expanduser().is_file():
                    raise UserError(f"There is no config {name}. Paths start from the working directory.")
        if taken := (self._grid | self._search).keys() & _COLUMNS:
            raise UserError(f"An axis cannot be named {taken.pop()}: results.csv has such a column.")
        fixed = flatten(concealed(self.options))
        for overlay in dict.fromkeys(str(n) for options in varied for n in _listed(options.get("config"))):
            for name, value in read_config(Path(overlay).expanduser()).items():
                if fixed.get(name, value) != value:
                    warnings.warn(f"{overlay} sets {name}={value}, over the study's options.", stacklevel=1)


def read_study(path: Path, overrides: Options) -> Study:
    given = {key: value for key, value in (read_mapping(path) | overrides).items() if value is not None}
    concealed(given)  # so that no message about a mistake shows a secret
    if isinstance(given.get("format"), int) and given["format"] > STUDY_FORMAT:
        raise UserError(f"{path} has format {given['format']}; this release reads up to {STUDY_FORMAT}.")
    try:
        return Study.model_validate({"out": f"runs/{path.stem}", **given})
    except ValidationError as error:
        # A misspelt key explains the one that is missing.
        mistake = min(error.errors(), key=lambda one: one["type"] == "missing")
        raise UserError(_in_words(mistake, path)) from None


def flags(options: Options) -> list[str]:
    """As the command line takes them. `config` is a file, or a list of them."""
    overlays = [f"--config={Path(str(name)).expanduser()}" for name in _listed(options.get("config"))]
    return overlays + [f"--{name}={_text(value)}" for name, value in options.items() if name != "config"]


def with_overlays_read(options: Options) -> Options:
    overlays = [read_config(Path(str(name)).expanduser()) for name in _listed(options.get("config"))]
    return options | {"config": overlays} if overlays else options


def describe(point: Iterable[tuple[str, str]], whole_paths: bool = False) -> str:
    """A short name for a cell or a candidate."""
    names = [
        label if axis == "config" else f"{axis.rpartition('.')[2]}={label}" if "." in axis else label
        for axis, label in point
    ]
    files = () if whole_paths else (".yaml", ".yml")
    return ", ".join(Path(name).stem if name.endswith(files) else name for name in names)


def _axes(grid: dict[str, Any], section: str) -> dict[str, Axis]:
    axes = {}
    for name, values in grid.items():
        if isinstance(values, dict) and all(isinstance(v, dict | None) for v in values.values()):
            axis = {str(label): options or {} for label, options in values.items()}
        elif isinstance(values, list):
            distinct = {_text(value): {name: value} for value in values}.values()
            labels = [_text(concealed(options)[name]) for options in distinct]
            axis = {
                f"{label} ({place + 1})" if labels.count(label) > 1 else label: options
                for place, (label, options) in enumerate(zip(labels, distinct, strict=True))
            }
        else:
            raise UserError(
                f"{section}.{name} must be a list of values, or names that hold options, not {values!r}. "
                "Write an option's whole name, such as advantages.lam: [0.5, 0.9]."
            )
        if not axis or len(axis) < len(values):
            raise UserError(f"{section}.{name} must hold one value or more, each once.")
        axes[name] = axis
    return axes


def _in_words(mistake: Any, path: Path) -> str:
    kind, (*section, key), value = mistake["type"], mistake["loc"] or [""], mistake["input"]
    where = ".".join(map(str, section))
    if kind in ("extra_forbidden", "invalid_key"):
        known = list((Budget if section else Study).model_fields)
        close = difflib.get_close_matches(str(key), known, n=1)
        hint = f"Did you mean {close[0]}?" if close else f"It may have {', '.join(known)}."
        return f"{where or path} has a key '{key}', which is no part of a study. {hint}"
    if kind == "missing":
        return f"{where} needs {key}."
    if kind not in _WANTED:
        return mistake["msg"].removeprefix("Value error, ")
    name = f"Each of {where}" if isinstance(key, int) else f"{where}.{key}".lstrip(".")
    name = f"Each key of {section[0]}" if key == "[key]" else name
    return f"{name} must be {_WANTED[kind]}, not {value!r}."


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
