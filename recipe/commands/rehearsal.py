"""A few of a run's own passes, through `fit`'s own loop, with weights that stay as they are and no files."""

import math
import statistics
from collections import defaultdict
from contextlib import closing, suppress
from dataclasses import replace
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, EarlyStopping, ProgressBar, Timer

from datamodules.episode import Episode, Minibatch, Phase, Rollout
from datamodules.hooks import RolloutCallback
from datamodules.playing.task import Task
from datamodules.schedule import Schedule
from datamodules.token_ids import shared_prefix
from envs.base import FIRST_TRAINING_SEED
from envs.errors import UserError
from recipe.analysis.duration import Course, Pace
from recipe.analysis.results import Row
from recipe.build import Setup, plain_trainer, set_up
from recipe.callbacks import Health
from recipe.config.typed import Config
from recipe.runs.resume import is_inside_sft_epoch

SFT_STEPS = 4


class Rehearsal(RolloutCallback, Checkpoint):
    """Watches, and keeps the time. As a `Checkpoint` it comes last, and Lightning adds none of its own."""

    def __init__(self, setup: Setup, course: Course) -> None:
        self._setup, self._course = setup, course
        self.pace = Pace()
        self.episodes: dict[Phase, list[Episode]] = {}
        self.data_state: dict[str, Any] = {}  # a checkpoint's
        self.row: Row = {}  # the last epoch's, which is of RL
        self._steps: dict[Phase, list[tuple[float, int]]] = defaultdict(list)  # seconds and episodes
        self._demonstrating: list[float] = []
        self._since = perf_counter()

    @property
    def stretch(self) -> float:
        """The demonstrations' length over that of the model's episodes, where SFT is to come."""
        if "sft" not in self.episodes:
            return 1.0
        return _mean_tokens(self.episodes["sft"]) / max(1, _mean_tokens(self.episodes["rl"]))

    def on_progress(self, trainer: Trainer, activity: str, done: float, total: int) -> None:
        if activity == "demonstrating":
            self._demonstrating.append(perf_counter())
            self.pace.demonstrating = (self._demonstrating[-1] - self._demonstrating[0]) / max(1, total)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        with suppress(UserError):  # a first play is slow, and must count only once
            task = Task("train", FIRST_TRAINING_SEED, 0)
            self._setup.data.playground.play([task], "train", lambda done, total: None)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        seconds = self._lap()
        self.pace.start = self.pace.start or seconds
        trainer.check_val_every_n_epoch = trainer.max_epochs
        if state := self.data_state:  # tasks that the model has been trained on would flatter it
            data, first = self._course.data, self._course.first_epoch
            most = first * data.episodes_per_epoch + (data.demos if isinstance(data.demos, int) else 0)
            _, used = state.get("next_task") or (first, most)
            self._setup.data.load_state_dict(state | {"next_task": (trainer.current_epoch, used)})

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Minibatch, batch_idx: int
    ) -> None:
        self._setup.agent.set_learning_rates(0.0)
        each = self._lap() / self._setup.data.options.episodes_per_epoch
        if not batch_idx and batch.rollout.phase == "dagger":
            self.pace.dagger_play = each
        elif not batch_idx:
            self.pace.play = each

    def on_updates_start(self, trainer: Trainer, rollout: Rollout) -> None:
        self.episodes[rollout.phase] = rollout.counted
        self.pace.score = self._lap() / self._setup.data.options.episodes_per_epoch
        if not rollout.for_policy(rollout.trainable):  # a run that learns takes these steps
            rollout.skipped = set()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Minibatch, batch_idx: int
    ) -> None:
        self._steps[batch.rollout.phase].append((self._lap(), len(batch.episodes)))

    def on_validation_final(self, trainer: Trainer, rollout: Rollout) -> None:
        self.pace.validation = self._lap() / self._setup.data.options.val_episodes

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trainer.limit_train_batches = 1.0

    def on_metrics(self, trainer: Trainer, row: Row) -> None:
        self.row = row

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        pace, data, demos = self.pace, self._setup.data.options, self._course.data.demos
        pace.update = sum(seconds for seconds, _ in self._steps["rl"]) / data.episodes_per_epoch
        if steps := self._steps["sft"]:
            count = demos if isinstance(demos, int) else len(self.episodes["sft"])
            pace.sft_epoch = count * _each(steps[1:] or steps)  # the first makes the optimiser's state
        if steps := self._steps["dagger"]:
            new = math.ceil(data.episodes_per_epoch / data.demos_a_step)
            pace.lesson, pace.replay = _each(steps[:new]), _each(steps[new:])
        else:  # a hosted teacher costs money, and is not asked
            pace.dagger_play, pace.lesson = pace.play, pace.update / data.passes
            pace.replay = pace.lesson

    def _lap(self) -> float:
        if self._setup.config.device.type == "cuda":
            torch.cuda.synchronize()
        before, self._since = self._since, perf_counter()
        return self._since - before


def course_of(setup: Setup) -> Course:
    """From the checkpoint on, if there is one."""
    config, trainer, first = setup.config, plain_trainer(setup), 0
    timer = next((one for one in trainer.callbacks if isinstance(one, Timer)), None)  # type: ignore[attr-defined]
    if config.checkpoint:
        head = config.checkpoint.head
        first = head["epoch"] + (not is_inside_sft_epoch(head, config.phases))
        if timer:
            timer.load_state_dict(head.get("callbacks", {}).get(timer.state_key, {}))
    epochs = None if trainer.max_epochs is None or trainer.max_epochs < 0 else max(first, trainer.max_epochs)
    validations = trainer.check_val_every_n_epoch, bool(trainer.num_sanity_val_steps) and not first
    allowed = timer.time_remaining() if timer else None
    return Course(config.data, config.phases, first, epochs, *validations, allowed)


def rehearse(config: Config, course: Course, episodes: int) -> Rehearsal:
    """An epoch of each phase that is to come, and then one of RL on that many episodes."""
    with TemporaryDirectory() as root, closing(set_up(_shrunk(config, course, episodes, root))) as setup:
        trainer = plain_trainer(setup, rehearsal := Rehearsal(setup, course))
        trainer.callbacks = [one for one in trainer.callbacks if not isinstance(one, Health)]  # type: ignore[attr-defined]
        rehearsal.data_state = setup.load_weights(with_teacher=True)
        trainer.fit(setup.agent, datamodule=setup.data)
    return rehearsal


def _shrunk(config: Config, course: Course, episodes: int, root: str) -> Config:
    data, phases = config.data, course.phases
    schedule = Schedule(int("sft" in phases), 0, int("dagger" in phases and data.teacher == "expert"))
    data = replace(
        data,
        episodes_per_epoch=_in_whole_groups(episodes, data.episodes_a_task),
        group_size=data.episodes_a_task,
        val_episodes=min(data.val_episodes, _in_whole_groups(episodes, data.val_group_size)),
        demos=min(data.demos, SFT_STEPS * data.demos_a_step) if isinstance(data.demos, int) else data.demos,
        dagger_replays=min(1, data.dagger_replays),
    )
    unwanted = Checkpoint | EarlyStopping | ProgressBar | Timer
    trainer = {
        **config.trainer,
        **dict.fromkeys(("max_time", "min_epochs", "min_steps", "profiler")),
        "callbacks": [one for one in config.trainer["callbacks"] if not isinstance(one, unwanted)],
        "default_root_dir": root,
        "devices": devices[:1] if isinstance(devices := config.trainer["devices"], list) else 1,
        "num_nodes": 1,
        "strategy": "auto",
        "max_epochs": schedule.imitation_epochs + 1,
        "max_steps": -1,
        "fast_dev_run": False,
        "limit_train_batches": SFT_STEPS if schedule.sft_epochs else None,
        "num_sanity_val_steps": 0,
        "enable_progress_bar": False,
    }
    return replace(config, data=data, phases=schedule, trainer=trainer)


def _in_whole_groups(count: int, size: int) -> int:
    return math.ceil(count / size) * size


def _each(steps: list[tuple[float, int]]) -> float:
    return sum(seconds for seconds, _ in steps) / max(1, sum(episodes for _, episodes in steps))


def _mean_tokens(episodes: list[Episode]) -> float:
    """Those that a pass runs: a prefix that turns share counts once."""

    def tokens(episode: Episode) -> int:
        rows = [turn.context_ids + turn.reply_ids for turn in episode.turns]
        return sum(len(row) - shared_prefix(last, row) for last, row in zip([[], *rows], rows, strict=False))

    return statistics.fmean(map(tokens, episodes))
