"""The epoch's `kl` step: how far the policy has moved from the reference, and what it pays for that."""

from typing import Any

import torch
from lightning.pytorch import Callback
from lightning.pytorch.utilities import rank_zero_warn

from datamodules.episode import Rollout, turns_of
from datamodules.fixed import FixedOptions
from modules.algorithm.kl import KLOptions, KLWeights
from modules.training.metrics import EpochMetrics

MAX_COEF_CHANGE = 0.2  # an epoch


class KL(FixedOptions, Callback):
    """It takes the `kl` options. `coef` is the coefficient of the next rollout that is scored."""

    section, adjustable = "kl", ("coef",)
    options: KLOptions

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.options = KLOptions(*args, **kwargs)
        self.coef = self.options.coef

    def weights(self) -> KLWeights:
        return self.options.weights(self.coef)

    def observe(self, rollout: Rollout, epoch: int, metrics: EpochMetrics) -> None:
        """Log a scored rollout's KL, and move the coefficient towards the target."""
        options = self.options
        turns = [turn for turn in turns_of(rollout.trainable) if len(turn.scores.reference_logprobs)]
        if not turns:
            return
        kl = torch.cat([turn.scores.logprobs - turn.scores.reference_logprobs for turn in turns]).sum().item()
        kl /= len(turns)
        metrics.mean("kl/reference", kl)
        metrics.mean("kl/coef", self.coef)
        if kl > options.warn_above:
            rank_zero_warn(
                f"KL is running away: {kl:.3g} nats a turn in epoch {epoch}, above "
                f"kl.warn_above={options.warn_above:g}. Lower model.lr, raise kl.coef or set kl.target."
            )
        # A policy that takes no step cannot respond, and the coefficient would wind up.
        if options.target is not None and rollout.for_policy(rollout.trainable):
            self.coef *= 1 + min(max(kl / options.target - 1, -MAX_COEF_CHANGE), MAX_COEF_CHANGE)

    def state_dict(self) -> dict[str, Any]:
        return {"coef": self.coef, "first_coef": self.options.coef}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # Options win: a fixed coefficient, and a first value that has been changed.
        first = self.options.coef
        if self.options.target is not None and state_dict.get("first_coef", first) == first:
            self.coef = state_dict["coef"] or self.coef
