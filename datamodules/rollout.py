"""The LightningDataModule: fresh episodes every epoch, demonstrations in SFT, fixed held-out tasks."""

import itertools
import math
import random
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import date
from functools import partial
from typing import Any, cast

import torch
from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn

from datamodules.demos.aggregate import Aggregate
from datamodules.episode import IMITATION, Episode, Minibatch, Phase, Rollout, lessons_of
from datamodules.fixed import FixedOptions
from datamodules.hooks import Hooks
from datamodules.judging.judging import Judging, require_whole_groups
from datamodules.minibatches import LazyLoader, deal, in_passes
from datamodules.options import DataOptions
from datamodules.playground import Playground, Policy
from datamodules.playing.task import Task, derive_seed
from datamodules.ranks import ranks_of
from datamodules.schedule import Schedule
from datamodules.tasks.strategy import Epoch, Strategy
from envs.base import Split
from envs.errors import UserError

SHUFFLE_STREAM = 2


class RolloutDataModule(FixedOptions, LightningDataModule):
    """Plays the episodes that the agent learns from. It takes the `data` options."""

    section = "data"
    options: DataOptions

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        self.options = DataOptions(*args, **kwargs)
        self._strategy, self._hooks = self.options.strategy or Strategy(), Hooks()
        # Every task, sample and shuffle is a function of this seed and the epoch.
        self.seed = torch.initial_seed()
        self.seed_overrules_checkpoint = False
        self.needs_demonstrations = True  # not in a run that is resumed after imitation
        self.needs_teacher = True  # likewise
        self.test_split: Split = "test"  # the one that `test` plays
        self.steps_taken: tuple[int, int] | None = None  # an SFT epoch that is resumed, and its steps so far
        self._next_task: tuple[int, int] | None = None  # an epoch, and the first task that is left for it
        self._demonstrations: list[Episode] = []
        self._aggregate = Aggregate()
        self.judging = Judging(self.options) if self.options.judge else None
        self.is_judged_elsewhere = False  # as by `compare`

    def connect(self, policy: Policy, schedule: Schedule) -> None:
        self.playground, self.schedule = Playground(self.options, policy), schedule

    # An epoch

    def train_dataloader(self) -> LazyLoader[Minibatch]:
        """Play, set aside what will not be trained on, and deal the rest. The agent then scores it."""
        number, options = self._trainer.current_epoch, self.options
        phase = self.schedule.phase_at(number)
        size = options.demos_a_step if phase in IMITATION else options.minibatch_size
        planned = len(self._demonstrations) if phase == "sft" else options.episodes_per_epoch
        passes = {"sft": 1, "dagger": 1 + options.dagger_replays}.get(phase, options.passes)
        steps = math.ceil(planned / size)

        def minibatches() -> Iterator[Minibatch]:
            rollout = self._demonstrate(number) if phase == "sft" else self._follow_strategy(number, phase)
            shuffling = random.Random(derive_seed(self.seed, SHUFFLE_STREAM, number))
            if phase == "dagger":
                return self._lessons(rollout, steps, shuffling)
            self._aggregate.episodes = []  # so that no later checkpoint holds them
            rollout.minibatches = deal(rollout.trainable, planned, size, shuffling)
            return itertools.islice(in_passes(rollout, passes, shuffling), self.steps_before(number), None)

        return LazyLoader(passes * steps, minibatches)

    def val_dataloader(self) -> LazyLoader[Rollout]:
        return LazyLoader(min(1, self.options.val_episodes), partial(self._held_out, "val"))

    def test_dataloader(self) -> LazyLoader[Rollout]:
        return LazyLoader(min(1, self.options.val_episodes), partial(self._held_out, self.test_split))

    def _demonstrate(self, number: int) -> Rollout:
        self._next_task = number + 1, len(self._demonstrations)
        return Rollout(list(self._demonstrations), "sft")

    def _lessons(self, rollout: Rollout, steps: int, shuffling: random.Random) -> Iterator[Minibatch]:
        """The new ones, and then draws from all so far."""
        options, new = self.options, lessons_of(rollout.trainable)
        self._aggregate.episodes += new * bool(options.dagger_replays)
        size, replays = options.demos_a_step, steps * options.dagger_replays
        rollout.minibatches = deal(new, options.episodes_per_epoch, size, shuffling)
        rollout.minibatches += self._aggregate.draws(self._demonstrations, replays, size, shuffling)
        return in_passes(rollout, 1, shuffling)

    def _follow_strategy(self, number: int, phase: Phase) -> Rollout:
        options, started = self.options, time.perf_counter()
        # DAgger compares no episodes, so each has a task of its own.
        strategy, size = (Strategy(), 1) if phase == "dagger" else (self._strategy, options.episodes_a_task)
        groups = options.episodes_per_epoch // size
        used = len(self._demonstrations) + (number - self.schedule.sft_epochs) * groups
        if self._next_task and self._next_task[0] == number:  # a resumed run may have other counts
            used = self._next_task[1]
        played, offered = list[Episode](), set[Episode]()

        def play(tasks: Sequence[Task]) -> list[Episode]:
            if self.judging and phase != "dagger":
                require_whole_groups(tasks, played)
            own = self._play(tasks, "train") if tasks else Rollout([])
            played.extend(own.counted)
            offered.update(own.episodes)
            return own.episodes

        epoch = Epoch(number, phase, groups, size, self.seed, used, play)
        episodes = strategy.play(epoch)
        if not isinstance(episodes, list) or not all(isinstance(episode, Episode) for episode in episodes):
            name = type(strategy).__name__
            raise UserError(f"data.strategy: {name}.play must return a list of episodes.")
        self._next_task = number + 1, epoch.tasks_used
        rollout = Rollout(episodes, phase, options.temperature, time.perf_counter() - started)
        rollout.played, rollout.dropped = played, offered - set(episodes)
        self.playground.check_rewards(rollout)
        return rollout

    def _held_out(self, split: Split) -> Iterator[Rollout]:
        """Training tasks are played and paid as validation's are, by callbacks too, so that they compare."""
        tasks = self.playground.held_out_tasks(split, self.seed)
        rollout = self._play(tasks, "val" if split == "train" else split)
        rollout.episodes, rollout.played, rollout.split = rollout.counted, None, split
        yield rollout

    def _play(self, tasks: Sequence[Task], split: Split) -> Rollout:
        """Every episode of the policy's comes through here, so that callbacks pay all splits alike."""
        ranks, hooks, started = self.playground.ranks, self._hooks, time.perf_counter()
        progress = hooks.progress("playing" if split == "train" else "validating")
        number, schedule = self._trainer.current_epoch, self.schedule
        if (phase := schedule.phase_at(number)) == "dagger" and split == "train":
            share = (number + 1 - schedule.sft_epochs) / schedule.dagger_epochs
            episodes = self.playground.play_for_teacher(tasks, progress, share)
        else:
            episodes = self.playground.play(tasks, split, progress)
            if self.judging and not self.is_judged_elsewhere:
                self._judge(self.judging, tasks, episodes, split)
        rollout = Rollout(list(episodes), phase, self.options.temperature_in(split), split=split)
        if hooks.are_set_for("on_episodes_played"):
            if ranks.index == 0:
                hooks.call("on_episodes_played", rollout)
            rollout.played = list(dict.fromkeys([*episodes, *rollout.episodes]))
            rollout = ranks.exchange(Rollout([]) if ranks.index else rollout)[0]
            self.playground.check_rewards(rollout)
        rollout.seconds = time.perf_counter() - started
        return rollout

    def _judge(self, judging: Judging, tasks: Sequence[Task], episodes: list[Episode], split: Split) -> None:
        playground, trainer, progress = self.playground, self._trainer, self._hooks.progress("judging")
        policy, ranks, is_fit = playground.policy, playground.ranks, trainer.state.fn == "fit"

        def play_start() -> list[Episode]:
            with policy.as_reference():
                return playground.play(tasks, split, self._hooks.progress("playing the start of RL"))

        if split == "train":
            judging.pay(episodes, f"{self.seed} {trainer.current_epoch}", policy.has_critic, ranks, progress)
        elif policy.has_had_rl:
            judging.match(episodes, play_start, ranks, progress)
        else:
            epochs_done = trainer.current_epoch + (not trainer.sanity_checking)
            judging.begin_with(episodes, not is_fit or epochs_done >= self.schedule.imitation_epochs)
            if not is_fit:
                rank_zero_warn("This policy has had no RL, so it ties with itself. `compare` takes any two.")

    @property
    def usage(self) -> dict[str, Counter[str]]:
        """The tokens of hosted models, until whoever logs them clears them."""
        judge = self.judging.panel.usage if self.judging else Counter()
        return {"judge": judge, "user": self.playground.user_usage, "teacher": self.playground.teacher.usage}

    # Before the first epoch, and between runs

    def begin(self, stage: str) -> None:
        """Before the weights load, so that a bad environment or file fails first."""
        trainer, playground = self._trainer, self.playground
        self._hooks, playground.ranks, self.steps_taken = Hooks(trainer), ranks_of(trainer), None
        self.seed = playground.ranks.exchange(self.seed)[0]
        playground.train_pool.traits()
        playground.val_pool.traits()
        _ = playground.rules
        splits: tuple[Split, ...] = ("train", "val") if stage == "fit" else ("val",)
        splits = (self.test_split,) if stage == "test" else splits
        playground.connect_users(*splits)
        if self.judging:
            self.judging.fixed = []
            self.judging.check(playground.members(*splits))
        elif not (self.is_judged_elsewhere or self._hooks.pay):
            playground.require_rewards(*splits)
        if stage == "fit":
            self.options.require_an_environment(self.schedule, trainer.max_epochs)
            # Each epoch has a loader of its own, because the phases' differ in length.
            trainer.reload_dataloaders_every_n_epochs = 1  # type: ignore[attr-defined]
            if self.schedule.dagger_epochs and self.needs_teacher:
                playground.teacher.check(playground.train_pool.traits())
            playground.name_long_prompts()
            playground.guard_held_out_tasks(has_sft=bool(self.schedule.sft_epochs))
            self._load_demonstrations()
        elif stage == "test" and self.test_split == "train":
            if not self.options.env:
                raise UserError("--split=train needs training tasks, and data.env is not set.")
            playground.guard_held_out_tasks(has_sft=False)

    @property
    def sft_steps(self) -> int:
        """In one epoch."""
        return math.ceil(len(self._demonstrations) / self.options.demos_a_step)

    def steps_before(self, epoch: int) -> int:
        """Those that the run took in this epoch before it was stopped and resumed."""
        return self.steps_taken[1] if self.steps_taken and self.steps_taken[0] == epoch else 0

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        return batch  # episodes stay on the CPU; only packs go to the device

    def state_dict(self) -> dict[str, Any]:
        return {
            "seed": self.seed,
            "date": self.playground.today.isoformat(),
            "next_task": self._next_task,
            "has_met_tools": self.playground.rules.chat.has_met_tools,
            "strategy": {type(self._strategy).__qualname__: self._strategy.state_dict()},
            "ledger": self.playground.teacher.ledger.state_dict(),
            "judging": self.judging.state_dict() if self.judging else None,
            "lessons": self._aggregate.state_dict() if self._aggregate.episodes else None,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        playground, before = self.playground, (self.seed, self.playground.today)
        if not self.options.date and state_dict.get("date", today := str(playground.today)) != today:
            playground.go_back_to(date.fromisoformat(state_dict["date"]))
        playground.rules.chat.has_met_tools |= state_dict.get("has_met_tools", False)
        if self._trainer.state.fn != "fit":
            return
        self._next_task = state_dict.get("next_task")
        if ledger := state_dict.get("ledger"):
            playground.teacher.ledger.load_state_dict(ledger)
        if self.judging and (judging := state_dict.get("judging")):
            self.judging.load_state_dict(judging)
        if lessons := state_dict.get("lessons"):
            self._aggregate.load_state_dict(lessons)
        if state := state_dict.get("strategy", {}).get(type(self._strategy).__qualname__):
            self._strategy.load_state_dict(state)
        if not self.seed_overrules_checkpoint:
            self.seed = state_dict["seed"]
        if (self.seed, playground.today) != before:
            self._load_demonstrations()

    def teardown(self, stage: str) -> None:
        if hasattr(self, "playground"):
            self.playground.close()
        if self.judging:
            self.judging.panel.close()

    def on_exception(self, exception: BaseException) -> None:
        # Lightning skips teardown after an exception, and gives its modules no hook for one.
        self.teardown("exception")
        self._trainer.lightning_module.teardown("exception")

    @property
    def _trainer(self) -> Trainer:
        return cast(Trainer, self.trainer)

    def _load_demonstrations(self) -> None:
        if self.schedule.sft_epochs and self.needs_demonstrations:
            self._demonstrations = self.playground.demonstrations(
                self.seed, self._hooks.progress("demonstrating")
            )
