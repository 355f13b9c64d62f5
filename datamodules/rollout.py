"""The LightningDataModule: fresh episodes every epoch, demonstrations in SFT, fixed held-out tasks."""

import math
import random
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from enum import IntEnum
from functools import partial
from pathlib import Path
from typing import Any, Generic, Literal, Protocol, TypeVar, cast

import torch
from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn
from transformers import PreTrainedTokenizerBase

from datamodules.chat import Chat
from datamodules.checks import require_fraction, require_non_negative, require_positive
from datamodules.collector import Pacing, Progress, collect, derive_seed, describe_failure
from datamodules.demos import play_expert, read_demos, warn_of_losses
from datamodules.episode import Episode, Minibatch, Phase, Rollout
from datamodules.game import MAX_OBSERVATION_CHARS, RewardDensity, Rules, Task
from datamodules.held_out import HELD_OUT_STREAM, distinct_tasks, held_out_task
from datamodules.hooks import report_progress
from datamodules.pool import EnvFactory, EnvPool
from datamodules.ranks import ranks_of
from datamodules.replies import ReplyFormat
from datamodules.sampling import Sampler, SamplingSettings
from datamodules.schedule import Schedule
from envs.base import FIRST_TRAINING_SEED, Split
from envs.errors import UserError

Batch = TypeVar("Batch")


class Policy(Protocol):
    """What the DataModule needs from the LightningModule."""

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase: ...

    @property
    def sampler(self) -> Sampler: ...


class _Stream(IntEnum):
    TASKS = 0
    REPLIES = 1
    SHUFFLE = 2
    HELD_OUT = HELD_OUT_STREAM


class LazyLoader(Generic[Batch]):
    """Plays nothing until its first batch is asked for. Lightning would read ahead without the length."""

    def __init__(self, length: int, batches: Callable[[], Iterator[Batch]]) -> None:
        self._length, self._batches = length, batches

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Batch]:
        yield from self._batches()


class RolloutDataModule(LightningDataModule):
    """Plays the episodes that the agent learns from.

    Args:
        env: Makes one instance of the environment.
        val_env: Makes the environment for held-out tasks, if that is a different one.
        episodes_per_epoch: Episodes played in each epoch after SFT.
        group_size: Episodes that play the same task.
        minibatch_size: Episodes in one optimiser step.
        passes: Times that each epoch's episodes are trained on, after SFT.
        sft_minibatch_size: Demonstrations in one optimiser step; null is `minibatch_size`.
        val_episodes: Held-out episodes, on distinct tasks unless `val_group_size` is above 1; 0 turns
            validation off.
        parallel_episodes: Episodes in play at one time, on each rank.
        max_turns: Turns after which an episode is cut.
        max_reply_tokens: Tokens after which a reply is cut.
        max_context_tokens: Limit on a prompt plus its reply. An episode ends when a full reply cannot fit.
        temperature: Sampling temperature in training.
        val_temperature: Sampling temperature on held-out tasks; 0 is greedy and null is `temperature`.
        stop_strings: Text that ends a reply, besides the end-of-turn token.
        system_prompt: Replaces the environment's own instructions.
        reply_format: `plain`: the reply is the action. `tagged`: reasoning, then the action in tags.
        action_tag: The tag's name in the tagged format.
        format_penalty: Subtracted from a turn's reward when a tagged reply holds no action.
        context_penalty: Subtracted from the last turn's reward when the context limit ends an episode.
        reward_density: What training episodes are paid. `per_turn`: the environment's rewards as they come.
            `final`: their sum, on the last turn. `success`: only 1 on the last turn of a success.
        history_turns: Earlier turns kept in the context; null is all.
        chat_template_kwargs: Variables for the chat template, such as `{enable_thinking: false}`.
        demos: How many demonstrations the environment's expert plays, or a JSON or JSON Lines file of them.
        save_token_ids: Adds each turn's token ids to the episode files.
        env_workers: Resets and steps that run at one time, each in its episode's own process. 0 keeps the
            environment in this process, with no deadlines. Null is 16, or 0 if it sets `in_process`.
        env_timeout: Seconds after which a worker's reset or step costs its episode; null is no limit.
        env_lifetime: Episodes after which a worker is replaced, to free what it has leaked; null is never.
        overlap_steps: Generates for one half of the episodes in play while the other half steps.
        max_failure_rate: The run stops when a larger share of one rollout's episodes fails.
        max_observation_chars: A longer observation ends its episode, as the context limit would, without
            being tokenised. A longer message in a file of demonstrations is refused.
        val_group_size: Times that each held-out task is played. Above 1, `validate` and `test` give pass@k.
    """

    def __init__(
        self,
        env: EnvFactory,
        val_env: EnvFactory | None = None,
        episodes_per_epoch: int = 64,
        group_size: int = 1,
        minibatch_size: int = 16,
        passes: int = 1,
        sft_minibatch_size: int | None = None,
        val_episodes: int = 64,
        parallel_episodes: int = 64,
        max_turns: int = 10,
        max_reply_tokens: int = 64,
        max_context_tokens: int = 4096,
        temperature: float = 1.0,
        val_temperature: float | None = None,
        stop_strings: list[str] | None = None,
        system_prompt: str | None = None,
        reply_format: Literal["plain", "tagged"] = "plain",
        action_tag: str = "action",
        format_penalty: float = 0.1,
        context_penalty: float = 1.0,
        reward_density: RewardDensity = "per_turn",
        history_turns: int | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        demos: int | str = 64,
        save_token_ids: bool = False,
        env_workers: int | None = None,
        env_timeout: float | None = 120.0,
        env_lifetime: int | None = 50,
        overlap_steps: bool = False,
        max_failure_rate: float = 0.5,
        max_observation_chars: int = MAX_OBSERVATION_CHARS,
        val_group_size: int = 1,
    ) -> None:
        super().__init__()
        require_positive(
            "data",
            episodes_per_epoch=episodes_per_epoch,
            group_size=group_size,
            val_group_size=val_group_size,
            minibatch_size=minibatch_size,
            passes=passes,
            sft_minibatch_size=sft_minibatch_size,
            parallel_episodes=parallel_episodes,
            max_turns=max_turns,
            max_reply_tokens=max_reply_tokens,
            temperature=temperature,
            env_timeout=env_timeout,
            env_lifetime=env_lifetime,
            max_observation_chars=max_observation_chars,
        )
        require_non_negative(
            "data",
            val_episodes=val_episodes,
            val_temperature=val_temperature,
            format_penalty=format_penalty,
            context_penalty=context_penalty,
            history_turns=history_turns,
            env_workers=env_workers,
        )
        require_fraction("data", max_failure_rate=max_failure_rate)
        if episodes_per_epoch % group_size:
            raise UserError(
                f"data.episodes_per_epoch={episodes_per_epoch} must be a multiple of "
                f"data.group_size={group_size}."
            )
        if val_episodes % val_group_size:
            raise UserError(
                f"data.val_episodes={val_episodes} counts every play, so it must be a multiple of "
                f"data.val_group_size={val_group_size}."
            )
        if max_context_tokens <= max_reply_tokens:
            raise UserError(
                f"data.max_context_tokens={max_context_tokens} counts the prompt and the reply, so it "
                f"must be above data.max_reply_tokens={max_reply_tokens}."
            )
        if "" in (stop_strings or []):
            raise UserError("data.stop_strings holds an empty string, which would end every reply at once.")
        make_pool = partial(EnvPool, workers=env_workers, timeout=env_timeout, lifetime=env_lifetime)
        self.train_pool = make_pool(env)
        self.val_pool = make_pool(val_env) if val_env else self.train_pool
        self.episodes_per_epoch = episodes_per_epoch
        self.group_size = group_size
        self.minibatch_size = minibatch_size
        self.passes = passes
        self.sft_minibatch_size = sft_minibatch_size or minibatch_size
        self.val_episodes = val_episodes
        self.val_group_size = val_group_size
        self.pacing = Pacing(parallel_episodes, overlap_steps, max_failure_rate)
        self.max_context_tokens = max_context_tokens
        self.temperature = temperature
        self.val_temperature = temperature if val_temperature is None else val_temperature
        self.stop_strings = tuple(stop_strings or ())
        self.demos = demos
        self.save_token_ids = save_token_ids
        self._make_chat = partial(Chat, history_turns=history_turns, template_kwargs=chat_template_kwargs)
        self._make_rules = partial(
            Rules,
            reply_format=ReplyFormat(reply_format, action_tag),
            max_turns=max_turns,
            max_reply_tokens=max_reply_tokens,
            max_context_tokens=max_context_tokens,
            system_prompt=system_prompt,
            format_penalty=format_penalty,
            context_penalty=context_penalty,
            reward_density=reward_density,
            max_observation_chars=max_observation_chars,
        )
        # Every task, sample and shuffle is a function of this seed and the epoch.
        self.seed = torch.initial_seed()
        self.seed_overrules_checkpoint = False
        self.needs_demonstrations = True  # not in a run that is resumed after SFT
        self._next_task: tuple[int, int] | None = None  # an epoch, and the first task that is left for it
        self.schedule = Schedule()
        self._demonstrations: list[Episode] = []

    def setup(self, stage: str) -> None:
        self.seed = ranks_of(self._trainer).exchange(self.seed)[0]
        self.train_pool.traits()
        self.val_pool.traits()
        self.rules = self.rules_for(self._policy.tokenizer)
        self._held_out_indices: dict[Split, list[int]] = {}

    @property
    def episodes_in_play(self) -> int:
        return min(self.pacing.parallel_episodes, max(self.episodes_per_epoch, self.val_episodes))

    def rules_for(self, tokenizer: PreTrainedTokenizerBase) -> Rules:
        return self._make_rules(self._make_chat(tokenizer))

    def sampling_settings(self, rules: Rules, temperature: float) -> SamplingSettings:
        return SamplingSettings(
            temperature, rules.max_reply_tokens, rules.chat.stop_token_ids, self.stop_strings
        )

    def follow(self, schedule: Schedule) -> None:
        """Adopt the run's phases. Demonstrations load now, so that a bad file fails before the weights do."""
        self.schedule = schedule
        if schedule.sft_epochs and self.needs_demonstrations:
            self._demonstrations = self._load_demonstrations()

    def train_dataloader(self) -> LazyLoader[Minibatch]:
        epoch = self._trainer.current_epoch
        phase = self.schedule.phase_at(epoch)
        if phase == "sft":
            count, size, passes = len(self._demonstrations), self.sft_minibatch_size, 1
        else:
            count, size, passes = self.episodes_per_epoch, self.minibatch_size, self.passes
        return LazyLoader(
            passes * math.ceil(count / size), partial(self._minibatches, epoch, phase, size, passes)
        )

    def val_dataloader(self) -> LazyLoader[Rollout]:
        return LazyLoader(min(1, self.val_episodes), partial(self._held_out, "val"))

    def test_dataloader(self) -> LazyLoader[Rollout]:
        return LazyLoader(min(1, self.val_episodes), partial(self._held_out, "test"))

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        return batch  # episodes stay on the CPU; only packs go to the device

    def state_dict(self) -> dict[str, Any]:
        return {"seed": self.seed, "next_task": self._next_task}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._trainer.state.fn != "fit":
            return
        self._next_task = state_dict.get("next_task")
        if state_dict["seed"] != self.seed and not self.seed_overrules_checkpoint:
            self.seed = state_dict["seed"]
            self.follow(self.schedule)

    def teardown(self, stage: str) -> None:
        self.train_pool.close()
        self.val_pool.close()

    def on_exception(self, exception: BaseException) -> None:
        # Lightning skips teardown after an exception, and gives its modules no hook for one.
        self.teardown("exception")
        self._trainer.lightning_module.teardown("exception")

    @property
    def _trainer(self) -> Trainer:
        return cast(Trainer, self.trainer)

    @property
    def _policy(self) -> Policy:
        return cast(Policy, self._trainer.lightning_module)

    def _progress(self, activity: str) -> Progress:
        return partial(report_progress, self._trainer, activity)

    def _training_tasks(self, first: int, count: int, group_size: int) -> list[Task]:
        """The run's tasks have consecutive seeds, so none is drawn twice by chance."""
        start = FIRST_TRAINING_SEED + derive_seed(self.seed, _Stream.TASKS) // 2 + first
        return [
            Task(
                "train", start + group, group, derive_seed(self.seed, _Stream.REPLIES, start + group, member)
            )
            for group in range(count)
            for member in range(group_size)
        ]

    def _load_demonstrations(self) -> list[Episode]:
        if isinstance(self.demos, int):
            require_positive("data", demos=self.demos)
            tasks = self._training_tasks(0, self.demos, 1)
            progress, ranks = self._progress("demonstrating"), ranks_of(self._trainer)
            episodes = play_expert(tasks, self.train_pool, self.rules, self.pacing, progress, ranks)
            _warn_of_failures(episodes)
            if not any(episode.success for episode in episodes):
                rank_zero_warn(
                    "No demonstration ended with info['success']. Check the environment's expert()."
                )
        else:
            instructions = self.rules.instructions(self.train_pool.traits().system_prompt)
            episodes = read_demos(Path(self.demos).expanduser(), instructions, self.rules)
        warn_of_losses(episodes, self.rules)
        return episodes

    def _play(self, tasks: list[Task], pool: EnvPool, temperature: float, activity: str) -> Rollout:
        started = time.perf_counter()
        rules = self.rules
        settings = self.sampling_settings(rules, temperature)
        sampler, progress = self._policy.sampler, self._progress(activity)
        episodes = collect(
            tasks, pool, rules, sampler, settings, self.pacing, progress, ranks_of(self._trainer)
        )
        _warn_of_failures(episodes)
        return Rollout(episodes, temperature=temperature, seconds=time.perf_counter() - started)

    def _minibatches(self, epoch: int, phase: Phase, size: int, passes: int) -> Iterator[Minibatch]:
        if phase == "sft":
            rollout = Rollout(self._demonstrations, phase)
            self._next_task = epoch + 1, len(self._demonstrations)
        else:
            count = self.episodes_per_epoch // self.group_size
            first = len(self._demonstrations) + (epoch - self.schedule.sft_epochs) * count
            if self._next_task and self._next_task[0] == epoch:  # a resumed run may have other counts
                first = self._next_task[1]
            self._next_task = epoch + 1, first + count
            tasks = self._training_tasks(first, count, self.group_size)
            rollout = replace(self._play(tasks, self.train_pool, self.temperature, "playing"), phase=phase)
        # Whole groups are shuffled, so that episodes with a common opening share a pack.
        places = list(range(rollout.episodes[-1].group + 1))
        rng = random.Random(derive_seed(self.seed, _Stream.SHUFFLE, epoch))
        rng.shuffle(places)
        shuffled = sorted(rollout.episodes, key=lambda episode: places[episode.group])
        rollout.minibatches = [
            [episode for episode in shuffled[start : start + size] if episode.trainable]
            for start in range(0, len(shuffled), size)
        ]
        order = list(rollout.minibatches)
        for _ in range(passes):
            yield from (Minibatch(episodes, rollout) for episodes in order)
            rng.shuffle(order)  # their members stay, so that each pass runs on the packs that were scored

    def _held_out(self, split: Split) -> Iterator[Rollout]:
        size, ranks = self.val_group_size, ranks_of(self._trainer)
        if split not in self._held_out_indices:
            count, at_once = self.val_episodes // size, self.pacing.parallel_episodes
            own = [] if ranks.index else distinct_tasks(split, count, self.val_pool, self.rules, at_once)
            self._held_out_indices[split] = ranks.exchange(own)[0]
        tasks = [
            replace(held_out_task(split, index, self.seed, member), group=group)
            for group, index in enumerate(self._held_out_indices[split])
            for member in range(size)
        ]
        rollout = self._play(tasks, self.val_pool, self.val_temperature, "validating")
        yield replace(rollout, phase=self.schedule.phase_at(self._trainer.current_epoch))


def _warn_of_failures(episodes: list[Episode]) -> None:
    if failed := [episode for episode in episodes if episode.end == "error"]:
        cause = describe_failure(failed[0])
        rank_zero_warn(f"{len(failed)} of {len(episodes)} episodes failed and are left out. {cause}")
