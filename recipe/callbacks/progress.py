"""Shows what the run is doing and how long it has left, while episodes are played too."""

import sys
import time
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from tqdm import tqdm

from datamodules.episode import IMITATION, Phase, Rollout
from datamodules.hooks import RolloutCallback
from datamodules.schedule import Schedule
from recipe.analysis.results import Row

HEADLINE_METRICS = (
    "sft/loss",
    "dagger/loss",
    "dagger/agreement",
    "train/return",
    "train/success",
    "kl/reference",
    "kl/teacher",
    "critic/explained_return",
    "val/return",
    "val/success",
    "val/win_rate",
)
SECONDS_BETWEEN_LOG_UPDATES = 15


class _Lines:
    """A log file gets a line for each state of the bar, in place of carriage returns."""

    def write(self, text: str) -> None:
        if text.strip():
            print(text.strip(), file=sys.stderr, flush=True)

    def flush(self) -> None:
        pass


class Progress(RolloutCallback, ProgressBar):
    """One bar for the current activity, and one line for each finished epoch."""

    def __init__(self, schedule: Schedule) -> None:
        super().__init__()
        self._schedule = schedule
        self._enabled = True
        self._bar: tqdm | None = None
        self._label = ""
        self._epoch_label = ""
        self._epoch_started = time.monotonic()
        self._epoch_seconds: dict[Phase, list[float]] = {}

    def enable(self) -> None:
        self._enabled = True

    def disable(self) -> None:
        self._enabled = False

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        phase = self._schedule.phase_at(trainer.current_epoch)
        self._epoch_label = f"epoch {trainer.current_epoch} {phase}"
        self._epoch_started = time.monotonic()

    def on_progress(self, trainer: Trainer, activity: str, done: float, total: int) -> None:
        if not self._enabled:
            return
        label = f"{self._epoch_label} {activity}".strip()
        if self._bar is None or label != self._label:
            self._close()
            self._label = label
            self._bar = tqdm(
                desc=label,
                total=total,
                leave=False,
                file=None if sys.stderr.isatty() else _Lines(),
                miniters=0,
                smoothing=0,
                mininterval=0.2 if sys.stderr.isatty() else SECONDS_BETWEEN_LOG_UPDATES,
                delay=0 if sys.stderr.isatty() else 1,
                bar_format="{l_bar}{bar:20}| {elapsed}, {remaining} left{postfix}",
            )
        self._bar.set_postfix_str(self._run_time_left(trainer, trainer.current_epoch), refresh=False)
        self._bar.update(done - self._bar.n)
        if done >= total:
            self._close()

    def on_updates_start(self, trainer: Trainer, rollout: Rollout) -> None:
        self.on_progress(trainer, "updating", 0, int(trainer.num_training_batches))

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self.on_progress(trainer, "updating", batch_idx + 1, int(trainer.num_training_batches))

    def on_metrics(self, trainer: Trainer, row: Row) -> None:
        self._close()
        parts = [f"{name} {row[name]:.3f}" for name in HEADLINE_METRICS if name in row]
        if row["epoch"] >= 0:
            seconds = time.monotonic() - self._epoch_started
            phase = self._schedule.phase_at(trainer.current_epoch)
            self._epoch_seconds.setdefault(phase, []).append(seconds)
            self._epoch_started = time.monotonic()
            parts += [f"{seconds:.0f} s", self._run_time_left(trainer, trainer.current_epoch + 1)]
        if self._enabled and (trainer.state.fn == "fit"):
            print(f"{self._epoch_label or 'start'}: {', '.join(filter(None, parts))}", flush=True)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._close()

    def _run_time_left(self, trainer: Trainer, epoch: int) -> str:
        """From the latest phase's epochs. An SFT epoch's length says nothing about the later ones'."""
        last, timed = (trainer.max_epochs or 0) - 1, self._epoch_seconds
        final = self._schedule.last_phase(trainer.max_epochs)
        recent = timed.get(final) or ([] if final in IMITATION else timed.get("critic_warmup", []))
        epochs_left, recent = last + 1 - epoch, recent[-10:]
        if not recent or epochs_left <= 0:
            return ""
        left = epochs_left * sum(recent) / len(recent) - (time.monotonic() - self._epoch_started)
        return f"run: about {tqdm.format_interval(max(0, left))} left"

    def _close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
