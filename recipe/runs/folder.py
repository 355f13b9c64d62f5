"""A run on the disk."""

import csv
import itertools
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from envs.errors import UserError
from recipe.analysis.results import Row, best_row, end_of_dagger, end_of_sft, metrics_csv
from recipe.config.arguments import flatten, read_mapping
from recipe.config.variables import concealed
from recipe.runs.files import copy_file, write_text
from recipe.runs.measured import Digests

CONTENT_FORMAT = 1
# How the name of a folder of `validate` or `test` ends, by the split that was played.
EVALUATIONS = {"val": "-validate", "test": "-test", "train": "-train-split"}
_EVALUATION = re.compile(rf"\d{{8}}-\d{{6}}({'|'.join(EVALUATIONS.values())})(-\d+)?")


@dataclass(frozen=True)
class _Inside:
    name: str

    def __get__(self, run: "StoredRun", owner: type) -> Path:
        return run.path / self.name


class StoredRun:
    """Its paths, and what it holds. It need not exist yet."""

    config_file, metrics_file = _Inside("config.yaml"), _Inside("metrics.csv")
    content_file, planned_file = _Inside("content.json"), _Inside("planned.json")
    checkpoints, episodes, adapter = _Inside("checkpoints"), _Inside("episodes"), _Inside("adapter")
    last, best = _Inside("checkpoints/last.ckpt"), _Inside("checkpoints/best.ckpt")
    previous, sft = _Inside("checkpoints/previous.ckpt"), _Inside("checkpoints/sft.ckpt")
    dagger, answers = _Inside("checkpoints/dagger.ckpt"), _Inside("answers.jsonl")
    diverged, stopped = _Inside("diverged.txt"), _Inside("stopped.txt")
    credit, report = _Inside("credit.json"), _Inside("report.html")

    def __init__(self, path: Path) -> None:
        self.path = path

    @classmethod
    def new(cls, root: Path, suffix: str) -> "StoredRun":
        name = f"{datetime.now():%Y%m%d-%H%M%S}{suffix}"
        try:
            root.mkdir(parents=True, exist_ok=True)
            for attempt in itertools.count(1):
                folder = root / (name if attempt == 1 else f"{name}-{attempt}")
                try:
                    folder.mkdir()
                    break
                except FileExistsError:  # another run started in the same second
                    continue
        except OSError as error:
            raise UserError(f"Cannot make a run folder under trainer.default_root_dir: {error}") from error
        return cls(folder)

    @classmethod
    def holding(cls, checkpoint: Path) -> "StoredRun | None":
        """A `ModelCheckpoint` that names its files for val/return puts them in a subfolder."""
        above = ((cls(folder.parent), folder) for folder in checkpoint.absolute().parents[:3])
        return next((run for run, folder in above if folder == run.checkpoints and run.exists), None)

    @classmethod
    def latest(cls, root: Path, with_checkpoint: bool) -> "StoredRun | None":
        """Of the runs of `fit` under `root`, the one that was written to last."""
        runs = (cls(folder) for folder in root.glob("*") if not _EVALUATION.fullmatch(folder.name))
        return max(
            (run for run in runs if run.exists and (run.last.is_file() or not with_checkpoint)),
            key=lambda run: max(f.stat().st_mtime for f in (run.config_file, run.metrics_file) if f.exists()),
            default=None,
        )

    @property
    def exists(self) -> bool:
        return os.path.isfile(self.config_file)  # noqa: PTH113 - another user's folder may not be readable

    @property
    def evaluated_split(self) -> str | None:
        """For the folder of a `validate` or a `test`."""
        return next((split for split in EVALUATIONS if (self.episodes / f"{split}.jsonl").is_file()), None)

    def config(self) -> dict[str, Any]:
        """With no secret, so that it can be shown."""
        return concealed(read_mapping(self.config_file))

    def options(self) -> dict[str, Any]:
        """By dotted name."""
        return flatten(self.config())

    def rows(self) -> list[Row]:
        if not self.metrics_file.is_file():
            return []
        try:
            with self.metrics_file.open(encoding="utf-8-sig", newline="") as file:
                rows = [
                    {name: float(text) for name, text in row.items() if text} for row in csv.DictReader(file)
                ]
            return [row | {"epoch": int(row["epoch"])} for row in rows]
        except (ValueError, TypeError, KeyError) as error:
            raise UserError(f"{self.metrics_file} is no longer as the run wrote it: {error!r}") from error

    def write_rows(self, rows: list[Row]) -> None:
        write_text(self.metrics_file, metrics_csv(rows))

    def episode_files(self) -> Iterator[tuple[str, int, Path]]:
        """Split, epoch and file. The epoch is -1 before training, and for `validate` and `test`."""
        for path in sorted(self.episodes.glob("*.jsonl")):
            if found := re.fullmatch(r"(train|val|test)(?:-start|-(\d+))?", path.stem):
                yield found[1], int(found[2] or -1), path

    def digests(self, planned: bool = False) -> Digests | None:
        """Those of its content, or those that a study planned it for. A run of release 0.1 has none."""
        file = self.planned_file if planned else self.content_file
        try:
            return dict(json.loads(file.read_bytes())["digests"]) if file.is_file() else None
        except (ValueError, TypeError, KeyError) as error:
            raise UserError(f"{file} is no longer as the run wrote it: {error!r}") from error

    def write_digests(self, digests: Digests, planned: bool = False) -> None:
        text = json.dumps({"format": CONTENT_FORMAT, "digests": digests}, indent=2) + "\n"
        write_text(self.planned_file if planned else self.content_file, text)

    def take_history(self, source: "StoredRun", last_epoch: int) -> None:
        """That of `source`, which may be this very run, up to `last_epoch` and no further."""
        every_row, is_own = source.rows(), source.path == self.path
        rows = [row for row in every_row if row["epoch"] <= last_epoch]
        for _, epoch, file in source.episode_files():
            if is_own and epoch > last_epoch:
                file.unlink()
            elif not is_own and epoch <= last_epoch:
                copy_file(file, self.episodes / file.name)
        if not is_own and source.best.is_file() and best_row(every_row) in rows:
            copy_file(source.best, self.best)
        if not is_own and source.sft.is_file() and (end_of_sft(every_row) or 0) <= last_epoch:
            copy_file(source.sft, self.sft)
        if not is_own and source.dagger.is_file() and (end_of_dagger(every_row) or 0) <= last_epoch:
            copy_file(source.dagger, self.dagger)
        self.write_rows(rows)

    def hold(self) -> FileLock:
        """So that no other process writes here until it is released."""
        lock = FileLock(self.path / ".lock", timeout=0)
        try:
            lock.acquire()
        except Timeout:
            raise UserError(f"The run in {self.path} is still going, in another process.") from None
        except OSError as error:
            raise UserError(f"Cannot write in {self.path}: {error}") from error
        return lock
