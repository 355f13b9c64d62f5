"""Lightning's own callbacks, which know nothing of phases: each is made to fit them, or refused."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from types import MethodType
from typing import Any, cast

import torch
from lightning.pytorch import Callback, LightningModule, Trainer, callbacks
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, Timer
from lightning.pytorch.utilities import rank_zero_warn

from datamodules.hooks import RolloutCallback
from envs.errors import UserError
from modules import Agent
from recipe.analysis.results import Row
from recipe.config.typed import Config
from recipe.runs.folder import StoredRun

_AVERAGING = "it copies the whole model, and episodes must be played by the very weights that are trained"
REFUSED: dict[type[Callback], str] = {
    callbacks.WeightAveraging: _AVERAGING,
    callbacks.StochasticWeightAveraging: _AVERAGING,
    callbacks.GradientAccumulationScheduler: "data.minibatch_size sets how many episodes make a step",
    callbacks.BatchSizeFinder: "model.micro_batch_tokens=auto finds what fits",
    callbacks.LearningRateFinder: "an RL loss does not show a good rate. Compare rates with `sweep`",
    callbacks.BaseFinetuning: "the base stays frozen, and model.lora_targets chooses what is trained",
    callbacks.ModelPruning: "the three adapters share one base, which must not change",
    callbacks.SpikeDetection: "a step has two losses, and neither shows progress. See model.stop_kl",
    callbacks.ThroughputMonitor: "it would not count the rollouts. metrics.csv times each part of an epoch",
}


class StandardCallbacks(RolloutCallback):
    """Lets `EarlyStopping` and `ModelCheckpoint` judge only figures of the epoch that has just ended."""

    def __init__(self, own: Sequence[Callback], agent: Agent, config: Config) -> None:
        for callback in own:
            for kind in (kind for kind in REFUSED if isinstance(callback, kind)):
                raise UserError(
                    f"trainer.callbacks: {type(callback).__name__} cannot work here: {REFUSED[kind]}."
                )
        self.own, self._agent, self._validates = own, agent, bool(config.data.val_episodes)
        self._last_phase = config.phases.last_phase(config.max_epochs)
        self._monitors = [one for one in own if isinstance(one, EarlyStopping | ModelCheckpoint)]
        self._row: Row = {}
        self._seen: set[str] = set()
        self._judged: list[EarlyStopping] = []  # in this epoch
        self._savers: list[ModelCheckpoint] = []
        for monitor in self._monitors:
            if isinstance(monitor, ModelCheckpoint):
                self._fit_saver(monitor)
            else:
                monitor._check_on_train_epoch_end = True
                monitor.load_state_dict = partial(_load_keeping_patience, monitor)  # type: ignore[method-assign]
            if str(monitor.monitor).endswith(("/return", "/success")) and monitor.mode == "min":
                rank_zero_warn(
                    f"{type(monitor).__name__} takes the lowest {monitor.monitor} for the best. Set mode=max."
                )
            hook = MethodType(type(monitor).on_train_epoch_end, monitor)  # unwrapped, if it served before
            monitor.on_train_epoch_end = partial(self._if_due, monitor, hook)  # type: ignore[method-assign]

    def save_in(self, run: StoredRun) -> None:
        for saver in self._savers:
            saver.dirpath = str(run.checkpoints.resolve())

    def forget_validations(self) -> None:
        """After a resume that changes what they measure. A saver's earlier files stay."""
        for monitor in (one for one in self._monitors if str(one.monitor).startswith("val/")):
            worst = torch.tensor(torch.inf if monitor.mode == "min" else -torch.inf)
            if isinstance(monitor, EarlyStopping):
                monitor.best_score, monitor.wait_count = worst, 0
            else:
                monitor.best_k_models, monitor.kth_value = {}, worst

    def why_stopped(self, trainer: Trainer) -> str:
        """For a run that ended before its last epoch."""
        if 0 <= trainer.max_steps <= trainer.global_step:
            return f"trainer.max_steps={trainer.max_steps} is reached."
        for one in self.own:
            if isinstance(one, Timer) and (one.time_remaining() or 1) <= 0:
                return "trainer.max_time is spent."
            stopped = isinstance(one, EarlyStopping) and one.stopped_epoch == trainer.current_epoch - 1
            if stopped and (message := cast(EarlyStopping, one).stopping_reason_message):
                return f"EarlyStopping. {message.removesuffix(' Signaling Trainer to stop.')}"
        return "a callback set trainer.should_stop."

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        for monitor in self._monitors if stage == "fit" else ():
            name, metric = type(monitor).__name__, str(monitor.monitor)
            if metric.startswith("val/") and not self._validates:
                raise UserError(f"{name} watches {metric}, and data.val_episodes=0 turns validation off.")
            uncounted = ("dagger/",) if self._last_phase == "sft" else ("sft/", "dagger/")
            if isinstance(monitor, EarlyStopping) and metric.startswith(uncounted):
                raise UserError(f"{name} counts only RL epochs, and they have no {metric}.")

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        """Training's figures are judged at the last step, so that a stop comes before the validation."""
        agent, stoppers = self._agent, [one for one in self._monitors if isinstance(one, EarlyStopping)]
        is_due = stoppers and agent.phase == "rl" and batch_idx + 1 == trainer.num_training_batches
        figures = agent.metrics.compute() if is_due else {}
        self._judged = [stopper for stopper in stoppers if stopper.monitor in figures]
        for stopper in self._judged:
            trainer.callback_metrics[stopper.monitor] = torch.tensor(figures[stopper.monitor])
            stopper._run_early_stopping_check(trainer)

    def on_metrics(self, trainer: Trainer, row: Row) -> None:
        self._row = row
        self._seen |= row.keys()

    def _fit_saver(self, saver: ModelCheckpoint) -> None:
        if saver._every_n_train_steps or saver._train_time_interval:
            raise UserError(
                f"trainer.callbacks: {type(saver).__name__} can save only between epochs here, since a run "
                "cannot resume amid an epoch's episodes. Use every_n_epochs."
            )
        saver._save_on_train_epoch_end = True  # or it would wait for a validation
        if saver.dirpath is not None and not getattr(saver, "saves_in_run", False):
            return
        run = StoredRun(Path())
        if saver.filename in {path.stem for path in (run.last, run.best, run.previous, run.sft, run.dagger)}:
            raise UserError(
                f"The run writes {saver.filename}.ckpt itself. Give ModelCheckpoint another filename."
            )
        vars(saver).update(saves_in_run=True, dirpath=None, save_last=False)
        if saver.monitor is None and saver.save_top_k == 1:
            saver.save_top_k = -1  # the latest alone is last.ckpt already
        self._savers.append(saver)

    def _if_due(
        self,
        monitor: EarlyStopping | ModelCheckpoint,
        hook: Callable[[Trainer, LightningModule], None],
        trainer: Trainer,
        pl_module: LightningModule,
    ) -> None:
        """Lightning keeps a figure until it is logged again, and would count it in every epoch between."""
        metric, in_last_phase = monitor.monitor, self._agent.phase in ("rl", self._last_phase)
        if isinstance(monitor, ModelCheckpoint):
            monitor._last_global_step_saved = -1  # a critic that remembers warms up without a step
        elif monitor in self._judged or not (self._agent.phase == "rl" or str(metric).startswith("sft/")):
            return
        users_own = {"step", *trainer.callback_metrics} - self._seen
        if metric is None or metric in self._row or metric in users_own:
            hook(trainer, pl_module)
        elif in_last_phase and "val/return" in self._row and getattr(monitor, "strict", True):
            self._require_logged(type(monitor).__name__, metric)

    def _require_logged(self, watcher: str, metric: str) -> None:
        if metric not in self._seen and not metric.startswith(("sft/", "dagger/")):  # a resume may come later
            raise UserError(f"{watcher} watches {metric}, which is not among {', '.join(self._row)}.")


def _load_keeping_patience(stopper: EarlyStopping, state: dict[str, Any]) -> None:
    """A resume's options win, and Lightning would take this one from the checkpoint."""
    type(stopper).load_state_dict(stopper, state | {"patience": stopper.patience})
