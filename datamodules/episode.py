"""The data model that every layer speaks: turns, episodes and an epoch's rollout."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from datamodules.grammar.masks import Mask
from datamodules.token_ids import StoredAsExtension
from envs.base import Split
from envs.checking import MAX_REWARD, as_number
from envs.errors import UserError
from envs.messages import Message

Phase = Literal["sft", "dagger", "critic_warmup", "rl"]
IMITATION = ("sft", "dagger")  # the phases that learn from replies, and not from rewards
End = Literal["terminated", "truncated", "error"]


def _none() -> Tensor:
    return torch.empty(0)


@dataclass(frozen=True, eq=False)
class Scores:
    """What the models make of a turn, on the CPU. What the algorithm has no use for is empty.

    A *unit* is the whole reply at turn level, and one reply token at token level.
    """

    # One entry for each reply token.
    logprobs: Tensor  # under the policy that played, by the trainer's arithmetic
    reference_logprobs: Tensor
    kl_penalties: Tensor
    # One entry for each unit.
    values: Tensor
    importance_weights: Tensor  # only for a sampler that is not the trainer
    teacher_logprobs: Tensor = field(default_factory=_none)  # one for each reply token, in distillation


@dataclass(frozen=True, eq=False)
class TurnCredit:
    """What a turn teaches, with one entry for each unit."""

    advantages: Tensor
    loss_advantages: Tensor  # whitened, if that is asked for
    value_targets: Tensor  # empty without a critic


_OF_A_STAGE = {one.name for stage in (Scores, TurnCredit) for one in fields(stage)} - {"loss_advantages"}


@dataclass(eq=False)
class Turn:
    """One reply, with the exact token ids that the model saw and sampled.

    In training it gains `scores`, and then `credit`.
    """

    observation: str
    reply: str
    action: str
    reward: float
    context_ids: list[int] = StoredAsExtension()  # type: ignore[assignment]  # noqa: RUF009
    reply_ids: list[int]  # type: ignore[misc]
    malformed: bool = False
    sampled_logprobs: Tensor = field(default_factory=_none)  # a demonstration has none
    cut_in_reasoning: bool = False  # one kind of malformed
    tool_calls: list[dict[str, Any]] = field(default_factory=list)  # each with a name and arguments
    sees_results: bool = False  # its observation is what tools returned
    state: str | None = None  # as the environment names the one that it answered
    privileged_ids: list[int] = field(default_factory=list)  # the critic alone reads them, after the prompt
    lesson: "Turn | None" = None  # in DAgger, the teacher's reply to the same prompt
    masks: list[Mask] = field(default_factory=list)  # under a schema, what each of its tokens was drawn from

    if TYPE_CHECKING:  # until its stage, reading one raises AttributeError
        scores: Scores = field(init=False)
        credit: TurnCredit = field(init=False)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _OF_A_STAGE:  # it would succeed, and change nothing
            raise UserError(f"A turn's {name} are in its `scores` or its `credit`, which are replaced whole.")
        super().__setattr__(name, value)

    def take_lesson(self, lesson: "Turn") -> None:
        vars(lesson)["_extension"] = vars(lesson)["_extension"].after(vars(self)["_extension"])
        self.lesson = lesson

    @property
    def loss_advantages(self) -> Tensor:
        """Empty for a turn that is not trained on, or has no credit yet."""
        return self.credit.loss_advantages if hasattr(self, "credit") else _none()

    @loss_advantages.setter
    def loss_advantages(self, advantages: Tensor) -> None:
        if not hasattr(self, "credit"):
            if hasattr(self, "scores"):
                raise UserError("The advantages would overwrite loss_advantages. Set it in on_rewards_final.")
            return  # so that a callback may go through all of a rollout's episodes
        own = self.credit.loss_advantages
        given = torch.as_tensor(advantages).detach().to(own)
        if given.shape not in (own.shape, (), (1,)):
            raise UserError(f"This turn has {len(own)} loss_advantages, and was given {tuple(given.shape)}.")
        self.credit = replace(self.credit, loss_advantages=given.expand_as(own).clone())


@dataclass(frozen=True)
class Verdict:
    """What the judge made of an episode."""

    score: float | None = None  # in training, where it is in the last turn's reward too
    win: float | None = None  # on a held-out task, from 0 to 1
    orders: tuple[float, ...] = ()  # the same when it was shown first, and second, if the judge was asked
    reasons: tuple[str, ...] = ()
    cut: bool = False  # it was too long for the judge to see whole
    fault: str = ""  # why the judge gave none
    penalties: float = 0.0  # what its format and context penalties came to


@dataclass(eq=False)
class Episode:
    """One attempt at one task. Episodes of a rollout with the same `group` played the same task."""

    task: str
    group: int
    turns: list[Turn] = field(default_factory=list)
    end: End = "terminated"
    success: bool = False
    error: str | None = None
    hit_context_limit: bool = False
    env: str | None = None  # the member of a mixture that was played
    metrics: dict[str, float] = field(default_factory=dict)  # the environment's own figures
    # The state in which a time limit stopped the episode, and its value if that is bootstrapped.
    final_context_ids: list[int] | None = None
    final_value: float = 0.0
    policy_version: int | None = None  # optimiser steps that the policy which played had taken
    cluster: str | None = None  # tasks of one cluster are alike, so intervals count clusters
    final_observation: str = ""  # what the last turn brought, which no turn answered
    unscored: bool = False  # a limit ended it, and whatever pays it gave no verdict
    spoilt: bool = False  # by a fault that was not the policy's, so that it teaches nothing
    replayed: bool = False  # after a fault, in a fresh instance
    held_out_draws: int = 0  # tasks that its seed gave first, which training may not play
    forfeit: float = 0.0  # the return of a failure that has no turn to bear it
    row: dict[str, Any] | None = None  # the task's, as its file has it
    messages: list[Message] = field(default_factory=list)  # what a reward would get, once it has been played
    verdict: Verdict | None = None  # where the run has a judge

    def add(self, turn: Turn) -> None:
        """Its prompt is stored as what it adds to the turn before, so memory follows distinct tokens."""
        if self.turns:
            vars(turn)["_extension"] = vars(turn)["_extension"].after(vars(self.turns[-1])["_extension"])
        self.turns.append(turn)

    @property
    def total_reward(self) -> float:
        return sum((turn.reward for turn in self.turns), self.forfeit)

    @property
    def reply_tokens(self) -> int:
        return sum(len(turn.reply_ids) for turn in self.turns)

    @property
    def trainable(self) -> bool:
        return bool(self.turns) and not self.spoilt

    @property
    def failed(self) -> bool:
        return self.end == "error" or self.unscored


def failure_return(episodes: Iterable[Episode]) -> float:
    """The most that a failure beside these may earn, or breaking a task would pay better than losing it."""
    return min([0.0, *(episode.total_reward for episode in episodes if not episode.failed)])


def score_failures(episodes: list[Episode]) -> None:
    most = failure_return(episodes)
    for episode in (episode for episode in episodes if episode.failed):
        episode.success = False
        if not episode.turns:
            episode.forfeit = min(episode.forfeit, most)
        while (excess := episode.total_reward - most) > 0:  # again, if rounding has left some
            last = episode.turns[-1]
            last.reward -= max(excess, math.ulp(last.reward))


def turns_of(episodes: list[Episode]) -> list[Turn]:
    return [turn for episode in episodes for turn in episode.turns]


def lessons_of(episodes: list[Episode]) -> list[Episode]:
    """The teacher's turns, as demonstrations."""
    taught = (replace(one, turns=[turn.lesson for turn in one.turns if turn.lesson]) for one in episodes)
    return [episode for episode in taught if episode.turns]


@dataclass(eq=False)
class Rollout:
    """Everything played in one epoch, or in one validation."""

    episodes: list[Episode]
    phase: Phase = "rl"
    temperature: float = 1.0
    seconds: float = 0.0
    # Fixed before scoring, so that scoring and updates run on the same packs.
    minibatches: list[list[Episode]] = field(default_factory=list)
    split: Split = "train"
    skipped: set[Episode] = field(default_factory=set)  # by the policy's update, and not by the critic's
    played: list[Episode] | None = None  # all that a strategy played, whatever it returned
    dropped: set[Episode] = field(default_factory=set)  # those of them that it did not return

    @property
    def counted(self) -> list[Episode]:
        """In the figures. Only a callback can take an episode out of them, and never a failure."""
        staying = {*self.episodes, *self.dropped}
        return [one for one in self.played or self.episodes if one in staying or one.failed]

    @property
    def trainable(self) -> list[Episode]:
        return [episode for episode in self.episodes if episode.trainable]

    def for_policy(self, episodes: list[Episode]) -> list[Episode]:
        return [episode for episode in episodes if episode not in self.skipped]

    def fail_unpaid_episodes(self) -> bool:
        """A callback's reward is held to the same rule as an environment's. Returns whether any broke it."""
        found, every = False, list(dict.fromkeys([*self.episodes, *self.counted]))
        for episode in every:
            for turn in episode.turns:
                if not abs(reward := as_number(turn.reward)) <= MAX_REWARD:
                    episode.end, found = "error", True
                    episode.error, reward = f"A callback made a reward {turn.reward!r}", 0.0
                turn.reward = reward
        score_failures(every)
        return found


@dataclass(eq=False)
class Minibatch:
    """The episodes of one optimiser step."""

    episodes: list[Episode]
    rollout: Rollout
