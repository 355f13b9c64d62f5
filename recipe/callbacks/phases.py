"""Switches between SFT, DAgger, critic warm-up and RL, and decides when to validate."""

import warnings
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Timer
from lightning.pytorch.utilities import rank_zero_warn

from datamodules.checks import require_positive
from datamodules.fixed import FixedOptions
from datamodules.schedule import Schedule
from envs.errors import UserError
from recipe.analysis.results import SFT_STEPS_LEFT
from recipe.callbacks.wiring import connected
from recipe.runs.resume import SFT_STEPS_DONE, is_inside_sft_epoch


class Phases(FixedOptions, Callback):
    """Runs the schedule. It takes the `phases` options."""

    section = "phases"
    options: Schedule

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.options = Schedule(*args, **kwargs)
        self._steps_done = 0  # of the present epoch

    def check(self, trainer: Trainer, anneal_lr: bool) -> None:
        """The Trainer's options, as far as they concern the phases."""
        require_positive("trainer", check_val_every_n_epoch=trainer.check_val_every_n_epoch)
        if trainer.val_check_interval != 1.0 or isinstance(trainer.val_check_interval, int):
            raise UserError("Use trainer.check_val_every_n_epoch in place of trainer.val_check_interval.")
        schedule, last = self.options, trainer.max_epochs
        if schedule.last_phase(last) != "rl" and last not in (schedule.sft_epochs, schedule.imitation_epochs):
            rank_zero_warn(
                f"trainer.max_epochs={trainer.max_epochs} ends the run before any RL: it counts the "
                f"{schedule.first_rl_epoch} epochs of SFT, DAgger and critic warm-up too."
            )
        if anneal_lr:
            _last_epoch(trainer)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._agent, self._data = connected(trainer, self.options)
        if stage == "fit":
            self.check(trainer, self._agent.options.anneal_lr)
            self._validation_interval = trainer.check_val_every_n_epoch
        self._data.begin(stage)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if trainer.state.fn == "fit":
            trainer.num_sanity_val_steps = 0  # the validation before training is in the past
            self._reenter_sft_epoch(trainer, checkpoint)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self._agent.phase == "sft" and self._steps_done < trainer.num_training_batches:
            checkpoint[SFT_STEPS_DONE] = self._steps_done, self._data.sft_steps

    def _reenter_sft_epoch(self, trainer: Trainer, checkpoint: dict[str, Any]) -> None:
        """Lightning counts an epoch that a limit has cut short as finished."""
        data, epoch = self._data, checkpoint["epoch"]
        if not is_inside_sft_epoch(checkpoint, self.options):
            return
        taken, planned = checkpoint[SFT_STEPS_DONE]
        done = taken * data.sft_steps // planned  # a resume may change the size of a step
        data.steps_taken, loop = (epoch, done), checkpoint["loops"]["fit_loop"]
        epochs = {"ready": epoch + 1, "started": epoch + 1, "processed": epoch, "completed": epoch}
        loop["epoch_progress"] = {"total": epochs, "current": epochs}
        batches = loop["epoch_loop.batch_progress"]
        total = dict.fromkeys(epochs, batches["total"]["completed"])
        batches.update(total=total, current=dict.fromkeys(epochs, done), is_last_batch=False)
        warnings.filterwarnings("ignore", message="You're resuming from a checkpoint that ended before")

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        timers = [callback for callback in trainer.callbacks if isinstance(callback, Timer)]  # type: ignore[attr-defined]
        if trainer.ckpt_path and any((timer.time_remaining() or 1) <= 0 for timer in timers):
            rank_zero_warn("trainer.max_time is spent already. To go on, raise it or set it to null.")

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._agent.enter_phase(self.options.phase_at(trainer.current_epoch))
        self._steps_done = self._data.steps_before(trainer.current_epoch)
        # Lightning validates at an interval only, so shorten the interval for these epochs.
        ends = self.options.sft_epochs, self.options.imitation_epochs, trainer.max_epochs
        due = trainer.current_epoch + 1 in ends
        trainer.check_val_every_n_epoch = 1 if due else self._validation_interval or trainer.current_epoch + 2

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        agent, now = self._agent, trainer.current_epoch + batch_idx / trainer.num_training_batches
        if agent.phase == "sft":
            agent.set_learning_rates(agent.options.sft_lr * (1 - now / self.options.sft_epochs))
        elif agent.phase == "dagger":
            left = (self.options.imitation_epochs - now) / self.options.dagger_epochs
            own = agent.options.dagger_lr
            agent.set_learning_rates((agent.options.sft_lr if own is None else own) * left)
        elif agent.phase == "rl" and agent.options.anneal_lr:
            first, end = self.options.first_rl_epoch, _last_epoch(trainer)
            agent.set_learning_rates(agent.options.lr * (end - now) / (end - first))
        else:
            agent.set_learning_rates(agent.options.lr)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._steps_done = batch_idx + 1

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        steps = (self.options.sft_epochs - trainer.current_epoch) * trainer.num_training_batches
        if steps > self._steps_done:
            self._agent.metrics.add(SFT_STEPS_LEFT, steps - self._steps_done)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trainer.check_val_every_n_epoch = self._validation_interval


def _last_epoch(trainer: Trainer) -> int:
    if trainer.max_epochs is None or trainer.max_epochs < 0:
        raise UserError("model.anneal_lr needs a run of known length. Set trainer.max_epochs.")
    return trainer.max_epochs
