"""The optimisers, and one step of either."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import bitsandbytes as bnb
import torch
from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor, nn
from torch.optim import Optimizer

from datamodules.ranks import Ranks
from envs.errors import Diverged
from modules.model.backbone import CRITIC, POLICY, Backbone
from modules.training.metrics import EpochMetrics
from modules.training.parallel import sum_gradients

OptimizerName = Literal["adamw", "adamw_8bit"]
Trained = Literal["sft", "dagger", "policy", "critic"]

_RATE_OPTIONS = {"sft": "sft_lr", "dagger": "dagger_lr", "policy": "lr", "critic": "critic_lr"}


def make_optimizers(
    backbone: Backbone,
    critic: nn.Module | None,
    name: OptimizerName,
    rates: Sequence[float],
    decay: float,
) -> list[Optimizer]:
    """The policy's, then the critic's if there is one."""
    kind = bnb.optim.AdamW8bit if name == "adamw_8bit" else partial(torch.optim.AdamW, fused=True)
    groups = [list(backbone.adapter_parameters(POLICY).values())]
    if critic is not None:
        groups.append([*backbone.adapter_parameters(CRITIC).values(), *critic.parameters()])
    return [kind(weights, lr=lr, weight_decay=decay) for weights, lr in zip(groups, rates, strict=False)]


@dataclass
class Stepper:
    backbone: Backbone
    metrics: EpochMetrics
    ranks: Ranks

    def __post_init__(self) -> None:
        # An epoch has few steps, so the scale starts low enough not to lose the first ones to overflow.
        in_float16 = self.backbone.dtype == torch.float16
        self.scaler = torch.amp.GradScaler(self.backbone.device.type, init_scale=1024.0, enabled=in_float16)
        self._skipped_in_a_row: Counter[str] = Counter()

    def backward(self, loss: Tensor) -> None:
        self.scaler.scale(loss).backward()

    def step(
        self,
        optimizer: LightningOptimizer,
        name: Trained,
        loss: float,
        max_norm: float | None,
        max_skipped: int,
    ) -> None:
        """Clip and apply the gradients. A loss or gradient that is not finite changes nothing."""
        weights = optimizer.param_groups[0]["params"]
        sum_gradients(weights, self.ranks)
        self.scaler.scale(torch.zeros((), device=self.backbone.device))  # this rank may have had no share
        self.scaler.unscale_(optimizer.optimizer)
        norm = nn.utils.clip_grad_norm_(weights, max_norm or torch.inf)
        finite = bool(norm.isfinite()) and math.isfinite(loss)
        if finite:
            optimizer.step()
            self.backbone.policy_version += name != "critic"
            self.metrics.mean(f"{name}/grad_norm", norm)
            self._skipped_in_a_row[name] = 0
        elif self.scaler.get_scale() <= 1:  # until then, overflow is how float16's scale finds its level
            self._note_skipped(name, max_skipped)
        self.metrics.add(f"{name}/skipped_steps", not finite)
        self.scaler.update()
        optimizer.optimizer.zero_grad()

    def _note_skipped(self, name: Trained, limit: int) -> None:
        self._skipped_in_a_row[name] += 1
        if self._skipped_in_a_row[name] >= limit:
            raise Diverged(
                f"The {name} loss or gradient was not finite in model.max_skipped_steps={limit} steps in a "
                f"row. Lower model.{_RATE_OPTIONS[name]}, use bfloat16 in place of float16, or scale the "
                "rewards down."
            )
        rank_zero_warn(
            f"A {name} loss or gradient was not finite after {self.backbone.policy_version} steps of the "
            "policy; its step is skipped."
        )
