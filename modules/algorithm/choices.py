"""The algorithm's choices, as one value that is valid as a whole."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from datamodules.episode import Episode, Rollout
from envs.errors import UserError
from modules.algorithm.by_group import ESTIMATORS
from modules.algorithm.credit import Credit, in_flat_groups
from modules.algorithm.functions import Chosen, choose
from modules.algorithm.objectives import Level, clipped_surrogate, reinforce

OBJECTIVES: dict[str, Callable[..., Any]] = {"clip": clipped_surrogate, "reinforce": reinforce}
_OFFERED = ("log_ratios", "logprobs", "advantages", "lengths", "clip")


@dataclass(frozen=True)
class LossSettings:
    level: Level = "turn"
    clip: float = 0.2
    loss_divisor: float | None = None
    objective: str = "clip"
    value_clip: float | None = None
    entropy_coef: float = 0.0
    importance_cap: float | None = None
    skip_flat_groups: bool = False
    clip_level: Level | None = None
    has_teacher: bool = False

    @property
    def ratio_level(self) -> Level:
        return self.clip_level or self.level

    @property
    def needs_advantages(self) -> bool:
        """Whether advantages of 0 make a loss of 0, KL apart."""
        return self.objective in OBJECTIVES and not (self.entropy_coef or self.has_teacher)

    @cached_property
    def function(self) -> Chosen:
        return choose("model.objective", self.objective, OBJECTIVES, _OFFERED)

    def losses(
        self, log_ratios: Tensor, logprobs: Tensor, advantages: Tensor, lengths: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The objective's term for each unit, and whether it was clipped."""
        inputs = {
            "log_ratios": log_ratios,
            "logprobs": logprobs,
            "advantages": advantages,
            "lengths": lengths,
        }
        given = self.function(**inputs, clip=self.clip)
        losses, clipped = given if isinstance(given, tuple) else (given, torch.zeros_like(advantages))
        if not isinstance(losses, Tensor) or losses.shape != advantages.shape:
            raise UserError(
                f"{self.function.label} must return one loss for each of the {len(advantages)} units, and "
                f"gave {getattr(losses, 'shape', type(losses).__name__)}. The trainer does the averaging."
            )
        if logprobs.requires_grad and not losses.requires_grad:
            raise UserError(
                f"{self.function.label} gave losses with no gradient through log_ratios or logprobs."
            )
        return losses, clipped


@dataclass(frozen=True)
class Algorithm:
    loss: LossSettings = field(default_factory=LossSettings)
    credit: Credit = field(default_factory=Credit)
    measures_kl: bool = True
    group_size: int = 1
    passes: int = 1
    critic_warmup_epochs: int = 0

    def __post_init__(self) -> None:
        objective, estimator = self.loss.function, self.credit.function
        if "log_ratios" not in objective.wants and self.passes > 1:
            raise UserError(
                f"{objective.label} has no ratio to correct for data.passes={self.passes} over the same "
                "episodes. Use one pass, or model.objective=clip."
            )
        if self.loss.skip_flat_groups and self.group_size < 2:
            raise UserError(
                "model.skip_flat_groups would skip every episode. Set data.group_size to 2 or more."
            )
        if self.has_critic:
            return
        if self.credit.estimator == "none":
            if not self.loss.has_teacher:
                raise UserError(f"{estimator.label} leaves the learning to a teacher. Set model.teacher.")
        elif self.group_size < 2 and estimator.function in ESTIMATORS.values():
            raise UserError(
                f"{estimator.label} compares episodes of one task, so data.group_size must be at least 2. "
                f"configs/algorithms/{self.credit.estimator}.yaml sets all that it needs."
            )
        for setting, differs in {
            "phases.critic_warmup_epochs=0": self.critic_warmup_epochs,
            "model.value_clip=null": self.loss.value_clip,
            "advantages.bootstrap_truncated=false": self.credit.bootstrap_truncated,
        }.items():
            if differs:
                raise UserError(f"{estimator.label} has no critic. Set {setting}.")

    @property
    def has_critic(self) -> bool:
        return self.credit.needs_critic

    @property
    def fits_values(self) -> bool:
        """Whether a linear fit revises the critic's values. It knows only whole turns' real returns."""
        is_plain = self.loss.level == "turn" and not (self.loss.value_clip or self.credit.bootstrap_truncated)
        return self.credit.joins_graph and is_plain

    def skipped(self, rollout: Rollout) -> set[Episode]:
        """Those that the policy's update leaves out. A teacher has something to say in any group."""
        skips = self.loss.skip_flat_groups and rollout.phase == "rl" and not self.loss.has_teacher
        return in_flat_groups(rollout.trainable) if skips else set()
