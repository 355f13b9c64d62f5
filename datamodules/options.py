"""The `data` options, and the parts that they make."""

import datetime
import math
from dataclasses import dataclass
from typing import Any, Literal

from transformers import PreTrainedTokenizerBase

from datamodules.chat import Chat
from datamodules.chat.replies import ReplyFormat
from datamodules.checks import require_fraction, require_non_negative, require_positive
from datamodules.playing.collector import Pacing
from datamodules.playing.rules import MAX_OBSERVATION_CHARS, RewardDensity, Rules
from datamodules.schedule import Schedule
from datamodules.tasks.strategy import Strategy
from datamodules.workers.pool import EnvFactory, EnvPool
from envs.base import Split
from envs.errors import UserError
from envs.hosted import Hosted
from envs.judge import Judge

USUAL_GROUP_SIZE, JUDGED_GROUP_SIZE = 4, 8


@dataclass(frozen=True)
class DataOptions:
    """Which episodes are played, and how.

    Args:
        env: Makes one instance of the environment. A run of SFT alone, on a file, needs none.
        val_env: Makes the environment for held-out tasks, if that is a different one.
        episodes_per_epoch: Episodes played in each epoch after SFT.
        group_size: Episodes that play the same task; null is 4, or 8 with a judge, and is halved until it
            divides the epoch's.
        minibatch_size: Episodes in one optimiser step.
        passes: Times that each epoch's episodes are trained on in RL and the critic's warm-up.
        sft_minibatch_size: Episodes in one optimiser step of SFT or DAgger; null is `minibatch_size`.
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
        format_penalty: Subtracted from a turn's reward when a reply holds no action.
        context_penalty: Subtracted from the last turn's reward when the context limit ends an episode.
        reward_density: What training episodes are paid. `per_turn`: the environment's rewards as they come.
            `final`: their sum, on the last turn. `success`: only 1 on the last turn of a success.
        history_turns: Earlier turns kept in the context; null is all.
        chat_template_kwargs: Variables for the chat template, such as `{enable_thinking: false}`.
        demos: How many demonstrations the environment's expert plays, or a file of them.
        save_token_ids: Adds each turn's token ids to the episode files.
        env_workers: Resets and steps that run at one time, each in its episode's own process. 0 keeps the
            environment in this process, with no deadlines. Null is 16, or 0 if it sets `in_process`.
        env_timeout: Seconds after which a worker's reset or step has failed; null is no limit.
        env_lifetime: Episodes after which a worker is replaced, to free what it has leaked; null is never.
        outage_timeout: Seconds for which an episode is played again through an `envs.Outage`, before the run
            stops.
        overlap_steps: Generates for one half of the episodes in play while the other half steps.
        max_failure_rate: The run stops when a larger share of one rollout's episodes fails.
        max_observation_chars: A longer observation ends its episode, as the context limit would, without
            being tokenised. A longer message in a file of demonstrations is refused.
        val_group_size: Times that each held-out task is played. Above 1, `validate` and `test` give pass@k.
        strategy: How an epoch's episodes are chosen and played: a subclass of `datamodules.Strategy`.
        date: The day that a chat template takes for today, such as 2026-01-31. Null is the day on which the
            run began.
        teacher: Who labels the policy's turns in DAgger: the environment's `expert`, or an `envs.Hosted`.
        max_labels: The most questions that a hosted teacher is asked in the whole run.
        dagger_replays: For each step of DAgger on new episodes, it takes this many on draws from all its
            episodes so far and the demonstrations.
        judge: Scores each group's episodes side by side: an `envs.Judge`, or the import path of
            `judge(task, conversations)`. Unless you choose an estimator, it makes that `grpo`.
    """

    env: EnvFactory | None = None
    val_env: EnvFactory | None = None
    episodes_per_epoch: int = 64
    group_size: int | None = None
    minibatch_size: int = 16
    passes: int = 1
    sft_minibatch_size: int | None = None
    val_episodes: int = 64
    parallel_episodes: int = 64
    max_turns: int = 10
    max_reply_tokens: int = 64
    max_context_tokens: int = 4096
    temperature: float = 1.0
    val_temperature: float | None = None
    stop_strings: list[str] | None = None
    system_prompt: str | None = None
    reply_format: Literal["plain", "tagged"] = "plain"
    action_tag: str = "action"
    format_penalty: float = 0.1
    context_penalty: float = 1.0
    reward_density: RewardDensity = "per_turn"
    history_turns: int | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    demos: int | str = 64
    save_token_ids: bool = False
    env_workers: int | None = None
    env_timeout: float | None = 120.0
    env_lifetime: int | None = 50
    overlap_steps: bool = False
    max_failure_rate: float = 0.5
    max_observation_chars: int = MAX_OBSERVATION_CHARS
    val_group_size: int = 1
    strategy: Strategy | None = None
    date: str | None = None
    outage_timeout: float = 60.0
    teacher: Literal["expert"] | Hosted = "expert"
    max_labels: int = 2000
    dagger_replays: int = 3
    judge: Judge | str | None = None

    def __post_init__(self) -> None:
        if self.env is None and self.val_env is None:
            object.__setattr__(self, "val_episodes", 0)
        require_positive(
            "data",
            episodes_per_epoch=self.episodes_per_epoch,
            group_size=self.group_size,
            val_group_size=self.val_group_size,
            minibatch_size=self.minibatch_size,
            passes=self.passes,
            sft_minibatch_size=self.sft_minibatch_size,
            parallel_episodes=self.parallel_episodes,
            max_turns=self.max_turns,
            max_reply_tokens=self.max_reply_tokens,
            temperature=self.temperature,
            env_timeout=self.env_timeout,
            env_lifetime=self.env_lifetime,
            max_observation_chars=self.max_observation_chars,
            max_labels=self.max_labels,
        )
        require_non_negative(
            "data",
            val_episodes=self.val_episodes,
            val_temperature=self.val_temperature,
            format_penalty=self.format_penalty,
            context_penalty=self.context_penalty,
            dagger_replays=self.dagger_replays,
            history_turns=self.history_turns,
            env_workers=self.env_workers,
            outage_timeout=self.outage_timeout,
        )
        require_fraction("data", max_failure_rate=self.max_failure_rate)
        if self.episodes_per_epoch % self.episodes_a_task:
            raise UserError(
                f"data.episodes_per_epoch={self.episodes_per_epoch} must be a multiple of "
                f"data.group_size={self.group_size}."
            )
        if self.judge and self.episodes_a_task < 2:
            raise UserError(
                "data.judge compares episodes of one task, so data.group_size must be at least 2, and divide "
                "data.episodes_per_epoch. A score for one episode alone is the environment's reward."
            )
        if self.val_episodes % self.val_group_size:
            raise UserError(
                f"data.val_episodes={self.val_episodes} counts every play, so it must be a multiple of "
                f"data.val_group_size={self.val_group_size}."
            )
        if self.max_context_tokens <= self.max_reply_tokens:
            raise UserError(
                f"data.max_context_tokens={self.max_context_tokens} counts the prompt and the reply, so it "
                f"must be above data.max_reply_tokens={self.max_reply_tokens}."
            )
        if "" in (self.stop_strings or []):
            raise UserError("data.stop_strings holds an empty string, which would end every reply at once.")
        self.today()

    @property
    def episodes_a_task(self) -> int:
        usual = JUDGED_GROUP_SIZE if self.judge else USUAL_GROUP_SIZE
        return self.group_size or math.gcd(self.episodes_per_epoch, usual)

    @property
    def demos_a_step(self) -> int:
        return self.sft_minibatch_size or self.minibatch_size

    @property
    def val_tasks(self) -> int:
        return self.val_episodes // self.val_group_size

    @property
    def episodes_in_play(self) -> int:
        return min(self.parallel_episodes, max(self.episodes_per_epoch, self.val_episodes))

    def temperature_in(self, split: Split) -> float:
        return self.temperature if split == "train" or self.val_temperature is None else self.val_temperature

    def require_an_environment(self, schedule: Schedule, max_epochs: int | None) -> None:
        """Only SFT on a file goes without one."""
        is_only_sft = 0 < (max_epochs or 0) <= schedule.sft_epochs
        if self.env is None and (isinstance(self.demos, int) or not is_only_sft):
            raise UserError(
                "data.env is required. Only a run of SFT alone goes without it: give data.demos a file, and "
                "make phases.sft_epochs and trainer.max_epochs equal."
            )

    def today(self) -> datetime.date:
        try:
            return datetime.date.fromisoformat(self.date) if self.date else datetime.date.today()
        except ValueError as error:
            raise UserError(f"data.date must look like 2026-01-31, not {self.date}.") from error

    def pool(self, env: EnvFactory) -> EnvPool:
        return EnvPool(env, self.env_workers, self.env_timeout, self.env_lifetime, self.outage_timeout)

    def pacing(self) -> Pacing:
        return Pacing(self.parallel_episodes, self.overlap_steps, self.max_failure_rate)

    def rules(self, tokenizer: PreTrainedTokenizerBase, today: datetime.date | None = None) -> Rules:
        chat = Chat(tokenizer, self.history_turns, self.chat_template_kwargs, today or self.today())
        for stop in (stop for stop in self.stop_strings or () if stop in chat.form.head):
            raise UserError(
                f"data.stop_strings has {stop!r}, and this chat template begins a reply with "
                f"{chat.form.head!r}, so every reply would stop before its action. Remove it, or turn "
                "thinking off in data.chat_template_kwargs."
            )
        return Rules(
            chat,
            ReplyFormat(self.reply_format, self.action_tag),
            self.max_turns,
            self.max_reply_tokens,
            self.max_context_tokens,
            self.system_prompt,
            self.format_penalty,
            self.context_penalty,
            self.reward_density,
            self.max_observation_chars,
        )
