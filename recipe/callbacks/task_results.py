"""`--by` and `--out` of `validate` and `test`."""

import json
from pathlib import Path

from lightning.pytorch import LightningModule, Trainer

from datamodules import RolloutDataModule
from datamodules.episode import Rollout
from datamodules.episode_file import episode_line
from datamodules.hooks import RolloutCallback
from envs.errors import UserError, printable
from recipe.analysis.breakdown import MEMBER, ROW, Played, breakdown_table, columns_of
from recipe.analysis.task_table import task_csv
from recipe.config.scrubbing import scrubbed, scrubbed_json
from recipe.runs.files import require_writable, write_text
from recipe.runs.folder import StoredRun

MOST_COLUMNS_NAMED = 50


class TaskResults(RolloutCallback):
    """It refuses a mistake in either before the weights load."""

    def __init__(self, data: RolloutDataModule, by: str | None, out: str | None) -> None:
        self._data, self._by, self._out = data, by, None if out is None else Path(out).expanduser()
        self._played: tuple[list[Played], str] | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        require_column(self._by, self._data, stage)
        if self._out and trainer.is_global_zero:
            if self._out.suffix.lower() != ".csv":
                raise UserError(f"--out={self._out} gets a table, so its name must end in .csv.")
            require_writable(self._out)
            if self._out.resolve() in self._needed_files(self._out):
                raise UserError(f"--out={self._out} would overwrite a file that a run needs. Name another.")

    def on_validation_final(self, trainer: Trainer, rollout: Rollout) -> None:
        if trainer.is_global_zero and trainer.state.fn != "fit":
            self._played = stored_episodes(rollout), rollout.split

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """After the run folder has the episodes, and the figures of the whole are printed."""
        if not self._played:
            return
        (episodes, split), self._played = self._played, None
        if self._by is not None:
            print(f"\n{breakdown_table(episodes, split, self._by)}")
        if self._out:
            write_text(self._out, scrubbed(task_csv(episodes)))
            print(printable(f"\nEach {split} task: {self._out}"))

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.on_validation_end(trainer, pl_module)

    def _needed_files(self, out: Path) -> set[Path]:
        playground, run = self._data.playground, StoredRun(out.parent)
        leaves = (
            own for pool in (playground.train_pool, playground.val_pool) for _, own in pool.traits().leaves()
        )
        names = [name for own in leaves if own.rows for name in own.rows.sources.values()]
        names += [str(self._data.options.demos), *[str(run.metrics_file)] * run.exists]
        paths = [Path(name).expanduser() for name in names]
        return {file.resolve() for path in paths for file in (path, *path.rglob("*.csv"))}


def stored_episodes(rollout: Rollout) -> list[Played]:
    """As an episode file would have them, so with no secret."""
    lines = (episode_line(episode, -1, rollout.phase, False) for episode in rollout.episodes)
    return [json.loads(scrubbed_json(line)) for line in lines]


def require_column(by: str | None, data: RolloutDataModule, stage: str) -> None:
    """Some task of the split that is to be played must have it."""
    if by is None:
        return
    split = data.test_split if stage == "test" else "val"
    traits = data.playground.pool(split).traits()
    names = dict.fromkeys([MEMBER] * bool(traits.members))
    if by in names:
        return
    for rows in (own.rows for _, own in traits.leaves() if own.rows and own.rows.count(split)):
        for row in rows.rows(split):
            if by in (columns := columns_of(row)):
                return
            names |= dict.fromkeys(name for name in (*row, *columns) if not name.startswith(f"{ROW}."))
    if not names:
        raise UserError(f"--by={by} needs a task file or a mixture, and {traits.name} has no columns.")
    listed = ", ".join(map(repr, list(names)[:MOST_COLUMNS_NAMED])) + ", …" * (
        len(names) > MOST_COLUMNS_NAMED
    )
    raise UserError(f"--by={by}: the {split} tasks have no such column. They have {listed}.")
