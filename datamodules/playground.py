"""A run's environments, with the rules for playing them. Commands use it without a Trainer."""

from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import replace
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Protocol

from lightning.pytorch.utilities import rank_zero_warn
from transformers import PreTrainedTokenizerBase

from datamodules.checks import require_positive
from datamodules.demos.from_expert import play_expert
from datamodules.demos.from_file import read_demos
from datamodules.demos.losses import warn_of_losses
from datamodules.demos.teacher import Teacher
from datamodules.episode import Episode, Rollout
from datamodules.options import DataOptions
from datamodules.playing.collector import Progress, collect
from datamodules.playing.failures import describe_failure, judge_failures
from datamodules.playing.game import Game
from datamodules.playing.guard import Guard
from datamodules.playing.policy import PolicyPlayer
from datamodules.playing.rules import Rules
from datamodules.playing.task import Task
from datamodules.ranks import ALONE, Ranks
from datamodules.sampling import Sampler, SamplingSettings
from datamodules.tasks.held_out import distinct_tasks, guard_rows, guard_seeds, held_out_task
from datamodules.tasks.long_prompts import name_long_prompts
from datamodules.tasks.strategy import Epoch
from datamodules.workers.pool import EnvPool
from envs.base import NoEnvironment, Split, Traits
from envs.errors import UserError
from envs.tasks.user import USAGE


class Policy(Protocol):
    """What playing needs from the LightningModule."""

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase: ...

    @property
    def sampler(self) -> Sampler: ...

    @property
    def has_critic(self) -> bool: ...

    @property
    def has_had_rl(self) -> bool: ...

    def as_reference(self) -> AbstractContextManager[None]:
        """The policy from the start of RL plays inside this."""


class Playground:
    def __init__(self, options: DataOptions, policy: Policy) -> None:
        self.options, self.policy = options, policy
        self.train_pool = options.pool(options.env or NoEnvironment)
        self.val_pool = options.pool(options.val_env) if options.val_env else self.train_pool
        self.pacing, self.today = options.pacing(), options.today()
        self.teacher = Teacher(options.teacher, options.max_labels, options.max_failure_rate)
        self.ranks: Ranks = ALONE
        self.user_usage = Counter[str]()  # a simulated user's tokens, since they were last logged
        self._held_out_indices: dict[Split, list[int]] = {}

    @cached_property
    def rules(self) -> Rules:
        return self.options.rules(self.policy.tokenizer, self.today)

    def go_back_to(self, day: date) -> None:
        """For a chat template that shows the date."""
        self.today = day
        self.rules = replace(self.options.rules(self.policy.tokenizer, day), guard=self.rules.guard)

    def pool(self, split: Split) -> EnvPool:
        return self.train_pool if split == "train" else self.val_pool

    def members(self, *splits: Split) -> list[Traits]:
        """The environments of these splits, with a mixture's members in its place."""
        return [own for pool in dict.fromkeys(map(self.pool, splits)) for _, own in pool.traits().leaves()]

    def require_rewards(self, *splits: Split) -> None:
        """Where nothing else pays, or every figure would read 0."""
        if not all(own.has_reward for own in self.members(*splits)):
            raise UserError("envs.Tasks has no `reward`. Give it one, or set data.judge.")

    def connect_users(self, *splits: Split) -> None:
        """A wrong URL or key shows now, at no cost."""
        for user in filter(None, (own.hosted_user for own in self.members(*splits))):
            with closing(user):
                user.connect()

    def sampling_settings(self, temperature: float) -> SamplingSettings:
        rules, stops = self.rules, tuple(self.options.stop_strings or ())
        return SamplingSettings(temperature, rules.max_reply_tokens, rules.chat.stop_token_ids, stops)

    def player(self, temperature: float) -> PolicyPlayer:
        return PolicyPlayer(self.policy.sampler, self.sampling_settings(temperature))

    def name_long_prompts(self) -> None:
        name_long_prompts(self.train_pool.traits(), "train", self.rules, self.pacing.max_failure_rate)
        if self.options.val_episodes:
            name_long_prompts(self.val_pool.traits(), "val", self.rules, self.pacing.max_failure_rate)

    def guard_held_out_tasks(self, has_sft: bool) -> None:
        """From now on, training plays and imitates none of them. It may reset the environments."""
        self.rules = replace(self.rules, guard=None)
        guard = self.ranks.exchange(None if self.ranks.index else self._guard(has_sft))[0]
        self.rules = replace(self.rules, guard=guard)

    def held_out_tasks(self, split: Split, run_seed: int) -> list[Task]:
        """Those that an evaluation plays. `test` may ask for them of the training split too."""
        if split not in self._held_out_indices:
            limits = self.options.val_tasks, self.pool(split), self.rules, self.pacing.parallel_episodes
            own = [] if self.ranks.index else distinct_tasks(split, *limits)
            self._held_out_indices[split] = self.ranks.exchange(own)[0]
        return [
            replace(held_out_task(split, index, run_seed, member), group=group)
            for group, index in enumerate(self._held_out_indices[split])
            for member in range(self.options.val_group_size)
        ]

    def play(self, tasks: Sequence[Task], split: Split, progress: Progress) -> list[Episode]:
        """By the policy, on all ranks. `split` sets the temperature and the pay, for tasks of any split."""
        player, pool = self.player(self.options.temperature_in(split)), self.pool(tasks[0].split)
        rules = self.rules if split == "train" else replace(self.rules, reward_density="per_turn")
        episodes = collect(tasks, pool, rules, player, self.pacing, progress, self.ranks)
        _warn_of_faults(episodes)
        self._count_users_tokens(episodes)
        return episodes

    def play_for_teacher(self, tasks: Sequence[Task], progress: Progress, share: float) -> list[Episode]:
        """The same, with each turn's lesson. `share` is how much of DAgger will then be done."""
        player, games = self.player(self.options.temperature), list[Game]()
        rules = replace(self.rules, teacher=self.teacher.kind)
        episodes = collect(
            tasks, self.train_pool, rules, player, self.pacing, progress, self.ranks, games.append
        )
        _warn_of_faults(episodes)
        self._count_users_tokens(episodes)
        self.teacher.label(episodes, games, self.ranks, share)
        return episodes

    def check_rewards(self, rollout: Rollout) -> None:
        """After a user's code has had the episodes. One that it left unpaid fails."""
        if rollout.fail_unpaid_episodes():
            judge_failures(rollout.counted, self.pacing.max_failure_rate)
            _warn_of_faults(rollout.counted)

    def demonstrations(self, run_seed: int, progress: Progress = lambda done, total: None) -> list[Episode]:
        demos, rules, traits = self.options.demos, self.rules, self.train_pool.traits()
        if isinstance(demos, int):
            require_positive("data", demos=demos)
            tasks = Epoch(0, "sft", demos, 1, run_seed, 0, lambda tasks: []).new_tasks()
            episodes = play_expert(tasks, self.train_pool, rules, self.pacing, progress, self.ranks)
            _warn_of_faults(episodes, "are left out")
            if not any(episode.success for episode in episodes):
                rank_zero_warn(
                    "No demonstration ended with info['success']. Check the environment's expert()."
                )
        else:
            instructions = rules.instructions(traits.system_prompt, with_format=not traits.has_rows)
            episodes = read_demos(Path(demos).expanduser(), instructions, rules, traits.tools, traits)
        warn_of_losses(episodes, rules)
        return episodes

    def close(self) -> None:
        self._held_out_indices = {}
        self.train_pool.close()
        self.val_pool.close()
        self.teacher.close()

    def _count_users_tokens(self, episodes: list[Episode]) -> None:
        for name, metric in USAGE.items():
            self.user_usage += Counter({name: round(sum(one.metrics.get(metric, 0) for one in episodes))})

    def _guard(self, has_sft: bool) -> Guard:
        options, training, held_out = self.options, self.train_pool.traits(), self.val_pool.traits()
        reads_demos = has_sft and isinstance(options.demos, str)
        if training is held_out and training.splits_by_content and not reads_demos:
            return Guard()
        pools = self.train_pool if options.env else None, self.val_pool
        limits = options.val_tasks, self.pacing.parallel_episodes
        return guard_seeds(guard_rows(training, held_out), *pools, self.rules, *limits)


def _warn_of_faults(episodes: list[Episode], fate: str = "count as failures") -> None:
    if failed := [episode for episode in episodes if episode.end == "error"]:
        cause = describe_failure(failed[0])
        rank_zero_warn(f"{len(failed)} of {len(episodes)} episodes failed, and {fate}. {cause}")
    if redrawn := {episode.group for episode in episodes if episode.held_out_draws}:
        rank_zero_warn(
            f"{len(redrawn)} of {len({episode.group for episode in episodes})} training tasks were held-out "
            "tasks too. They are not trained on, and others took their place."
        )
