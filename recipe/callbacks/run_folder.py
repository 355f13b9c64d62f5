"""Writes the run folder: config, metrics, episodes, checkpoints, adapter and report."""

import os
import shlex
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.utilities import rank_zero_warn

from datamodules import RolloutDataModule
from datamodules.episode import Rollout
from datamodules.episode_file import episode_line
from datamodules.hooks import RolloutCallback
from envs.errors import Diverged, UserError, printable
from modules import Agent
from recipe.analysis import results
from recipe.analysis.pairing import gains_by_phase
from recipe.analysis.results import SFT_STEPS_LEFT, VALIDATION_CHANGED, Row
from recipe.callbacks.checkpoint_io import WholeCheckpointIO
from recipe.callbacks.standard import StandardCallbacks
from recipe.config.arguments import flatten
from recipe.config.scrubbing import scrubbed_json
from recipe.config.typed import Config
from recipe.report import write_report
from recipe.runs.answers import add_answer, read_answers
from recipe.runs.content import Content
from recipe.runs.files import copy_file, keep_as, replacing, write_text
from recipe.runs.folder import EVALUATIONS, StoredRun
from recipe.runs.resume import Resume


class RunFolder(RolloutCallback, Checkpoint):
    """Makes a new folder under `trainer.default_root_dir`, once the model has loaded. Rank 0 writes it.

    As a `Checkpoint` it runs after the other callbacks, and Lightning adds no checkpoints of its own.
    In a run that goes on in place nothing changes until an epoch has ended, so that a resume which is refused
    leaves the run as it was.
    """

    run: StoredRun

    def __init__(
        self,
        config: Config,
        agent: Agent,
        data: RolloutDataModule,
        standard: StandardCallbacks,
        resume: Resume | None,
        content: Content | None,
    ) -> None:
        self._config, self._agent, self._data, self._standard = config, agent, data, standard
        self._resume, self._content = resume, content
        self._saves = config.trainer["enable_checkpointing"] is not False
        self.rows: list[Row] = []
        self._has_validated = False
        self._held_back: list[Callable[[], None]] = []
        self._lock: FileLock | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
            trainer.strategy.checkpoint_io = WholeCheckpointIO()
        if continued := self._continued:
            self._standard.save_in(continued)  # before they take up their state
        if not trainer.is_global_zero:
            return
        if continued:
            self._lock = continued.hold()
            return
        root = Path(trainer.default_root_dir).absolute()
        nearest = next(folder for folder in (root, *root.parents) if folder.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise UserError(
                f"Cannot make a run folder under trainer.default_root_dir: {nearest} is no writable folder."
            )

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        lock, self._lock, self._resume = self._lock, None, None  # a further call of this Trainer is a new run
        if lock:
            lock.release()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        diverged = isinstance(exception, Diverged)
        if diverged or isinstance(exception, KeyboardInterrupt):
            self._catch_up()  # the new options were not at fault, or are the run's
        if self._lock and hasattr(self, "run"):
            if diverged:
                write_text(self.run.diverged, f"{exception}\n")
            if self._saves and not self._config.is_trial:
                start = self.run.previous if diverged and self.run.previous.is_file() else self.run.path
                command = shlex.join(["python", "-m", "recipe", "fit", "--ckpt_path", str(start.absolute())])
                exception.add_note(f"To resume: {command}")
        self.teardown(trainer, pl_module, "exception")

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        planned = self._resume and self._resume.checkpoint
        if planned and any(checkpoint[name] != planned.head[name] for name in ("epoch", "global_step")):
            raise UserError(f"A run has replaced {planned.path} since this command began. Give it again.")

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._create(trainer, "")
        if trainer.is_global_zero:
            print(printable(self._agent.describe()), flush=True)
        for logger in trainer.loggers:
            logger.log_hyperparams(flatten(self._config.stored))

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            self._create(trainer, EVALUATIONS["val"])

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._create(trainer, EVALUATIONS[self._data.test_split])

    def on_updates_start(self, trainer: Trainer, rollout: Rollout) -> None:
        self._write_episodes(trainer, f"train-{trainer.current_epoch:04d}", trainer.current_epoch, rollout)

    def on_validation_final(self, trainer: Trainer, rollout: Rollout) -> None:
        if trainer.sanity_checking:
            self._write_episodes(trainer, "val-start", -1, rollout)
        elif trainer.state.fn == "fit":
            self._compare_tasks(trainer, rollout)
            self._write_episodes(trainer, f"val-{trainer.current_epoch:04d}", trainer.current_epoch, rollout)
        else:
            self._write_episodes(trainer, rollout.split, -1, rollout)
            self._split = rollout.split

    def on_metrics(self, trainer: Trainer, row: Row) -> None:
        self.rows.append(row)
        if trainer.is_global_zero:
            self._write(partial(self.run.write_rows, list(self.rows)))
        if row["epoch"] >= 0:
            self._catch_up()
        if trainer.is_global_zero and trainer.state.fn != "fit":
            write_report([self.run.path], self.run.report)
            print(f"\n{results.evaluation_table(row, self._split)}")
            if self._split == "train":
                print(results.NOT_HELD_OUT)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """`last.ckpt` is an epoch's final write, so all that it has passed is on the disk."""
        if not self._saves:
            return
        run, row = self.run, self.rows[-1]
        is_whole = not row.get(SFT_STEPS_LEFT, 0) % trainer.num_training_batches  # or a resume redoes it
        is_best = trainer.strategy.broadcast(is_whole and results.best_row(self.rows) is row)
        if trainer.is_global_zero and run.last.is_file():
            keep_as(run.last, run.previous)  # only the next epoch shows that this one diverged
        ends_sft = self._agent.phase == "sft" and SFT_STEPS_LEFT not in row
        ends_dagger = (
            self._agent.phase == "dagger" and row["epoch"] + 1 == self._config.phases.imitation_epochs
        )
        for file in [run.sft] * ends_sft + [run.dagger] * ends_dagger + [run.best] * is_best + [run.last]:
            trainer.save_checkpoint(file, weights_only=False)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.is_global_zero:
            return
        run = self.run
        if self._held_back and self._resume:  # no epoch was left to run
            changes = self._resume.changes
            untried = [name for name in changes.options if not name.startswith("trainer.")]
            untried += [name for name in changes.edited if name not in untried]
            if untried:
                rank_zero_warn(
                    f"No epoch was left to train, so the run does not take up {', '.join(untried)}."
                )
            if untried or changes.of_validation or self._data.steps_taken:
                self._held_back, self.rows = [], run.rows()
        self._catch_up()
        if stop := self._early_stop(trainer):
            write_text(run.stopped, f"{stop}\n")
        with replacing(run.adapter) as adapter:
            self._agent.save_adapter(adapter, self._data.playground.rules.chat.tokenizer_changes())
        write_report([run.path], run.report)
        if self._config.is_trial:
            print("\nThe trial ran to its end. trainer.fast_dev_run keeps no run.")
            return
        rows = self.rows
        notes = (
            results.change_of_validation(rows),
            gains_by_phase(run.path, rows),
            results.lack_of_signal(rows),
        )
        for paragraph in filter(None, (results.validation_summary(rows), *notes, stop)):
            print(printable(f"\n{paragraph}"))
        print(f"\nReport:  {run.report}\nAdapter: {run.adapter}")

    @property
    def _continued(self) -> StoredRun | None:
        return self._resume.source if self._resume and self._resume.in_place else None

    def _create(self, trainer: Trainer, suffix: str) -> None:
        self.rows, self._held_back, self._has_validated, path = [], [], False, Path()
        if trainer.is_global_zero:
            run = self._continued or StoredRun.new(Path(trainer.default_root_dir), suffix)
            if not self._config.is_trial:
                print(f"Run folder: {run.path}", flush=True)
            if not suffix:
                self._lock = self._lock or run.hold()
            if self._resume:
                self._take_up(self._resume, run)
            if self._content:  # after the mark of a changed validation, so that a crash cannot lose it
                self._held_back.append(partial(run.write_digests, self._content.digests))
            if not self._continued:
                self._catch_up()
                write_text(run.config_file, self._config.text)  # last, since this makes it a run to resume
            self._keep_answers(run)
            path = run.path
        self.run = StoredRun(trainer.strategy.broadcast(path))
        self._standard.save_in(self.run)
        if trainer.strategy.broadcast(bool(self._resume and self._resume.starts_afresh)):
            self._standard.forget_validations()

    def _keep_answers(self, run: StoredRun) -> None:
        """A hosted model's. Those that the earlier run paid for stand, from whichever epoch they came."""
        if (
            self._resume
            and self._resume.source
            and not self._continued
            and self._resume.source.answers.is_file()
        ):
            copy_file(self._resume.source.answers, run.answers)
        data, stored = self._data, read_answers(run.answers)
        for ledger in (
            data.playground.teacher.ledger,
            *([data.judging.panel.ledger] if data.judging else []),
        ):
            ledger.keep_with(stored, partial(add_answer, run.answers))

    def _take_up(self, resume: Resume, run: StoredRun) -> None:
        if resume.checkpoint:
            file, epoch, steps = resume.checkpoint.path, resume.last_epoch, self._data.steps_taken
            place = f"step {steps[1]} of epoch {epoch + 1}" if steps else f"epoch {epoch}"
            print(f"Resuming after {place}, from {file}", flush=True)
            if not resume.source:
                rank_zero_warn(f"{file} is not in a run's checkpoints/, so the earlier metrics stay behind.")
            if self._saves and not resume.in_place:
                copy_file(file, run.last)
        for line in resume.describe():
            print(printable(line), flush=True)
        self.rows = list(resume.rows)
        self._held_back.append(partial(resume.carry_out, run, self._config.stored))

    def _compare_tasks(self, trainer: Trainer, rollout: Rollout) -> None:
        """A resume's first validation shows the changes that no digest can."""
        resume = self._resume if trainer.is_global_zero and not self._has_validated else None
        self._has_validated = True
        tasks = [None if episode.end == "error" else episode.task for episode in rollout.episodes]
        if not trainer.strategy.broadcast(bool(resume and resume.has_other_tasks(tasks))):
            return
        self._standard.forget_validations()
        if resume:
            self._catch_up()
            self.rows[len(resume.rows) - 1] = resume.rows[-1] | {VALIDATION_CHANGED: 1}
            if self.run.best.is_file():
                print(resume.about_the_best(self.run), flush=True)
            resume.set_the_best_aside(self.run)

    def _early_stop(self, trainer: Trainer) -> str | None:
        last = self.rows[-1] if self.rows else {"epoch": -1}
        if last["epoch"] + 1 == trainer.max_epochs and not trainer.should_stop:
            return None
        in_sft = f", with {last[SFT_STEPS_LEFT]:.0f} steps of SFT left" if SFT_STEPS_LEFT in last else ""
        return f"Stopped in epoch {max(0, last['epoch']):.0f}{in_sft}: {self._standard.why_stopped(trainer)}"

    def _write(self, write: Callable[[], None]) -> None:
        if self._held_back:
            self._held_back.append(write)
        else:
            write()

    def _catch_up(self) -> None:
        writes, self._held_back = self._held_back, []
        for write in writes:
            write()

    def _write_episodes(self, trainer: Trainer, name: str, epoch: int, rollout: Rollout) -> None:
        if not trainer.is_global_zero:
            return
        token_ids = self._config.data.save_token_ids
        lines = (episode_line(episode, epoch, rollout.phase, token_ids) for episode in rollout.episodes)
        self._write(
            partial(write_text, self.run.episodes / f"{name}.jsonl", "".join(map(scrubbed_json, lines)))
        )
