"""Measures how far the policy has moved from the reference, and makes it pay for that."""

from typing import Any, Literal

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_warn

from datamodules.checks import require_non_negative, require_positive
from datamodules.episode import Rollout, turns_of
from datamodules.hooks import RolloutCallback
from envs.errors import UserError
from modules.algorithm.credit import in_flat_groups
from recipe.callbacks.access import agent_of

MAX_COEF_CHANGE = 0.2  # an epoch


class KL(RolloutCallback):
    """KL is in nats a turn: the mean, over turns, of the reply's log-prob minus the reference's.

    Args:
        coef: The penalty's coefficient; with a target, its first value.
        target: The coefficient rises while KL is above this and falls while it is below; null fixes it.
        placement: `reward` takes the penalty from each turn's reward. `loss` adds k3 to the loss.
        warn_above: KL that counts as running away.
        track: With `coef=0`, false saves the reference's pass over each rollout, and KL goes unmeasured.
    """

    epoch_step = "kl"

    def __init__(
        self,
        coef: float = 0.01,
        target: float | None = None,
        placement: Literal["reward", "loss"] = "reward",
        warn_above: float = 10.0,
        track: bool = True,
    ) -> None:
        require_non_negative("kl", coef=coef)
        require_positive("kl", target=target, warn_above=warn_above)
        if target is not None and coef == 0:
            raise UserError("kl.target scales kl.coef, so kl.coef must start above 0.")
        if coef and not track:
            raise UserError(f"kl.track=false leaves nothing for kl.coef={coef:g} to weigh. Set kl.coef=0.")
        self.track = track
        self.coef = self._first_coef = coef
        self.target = target
        self.placement = placement
        self.warn_above = warn_above

    def on_rollout_scored(self, trainer: Trainer, rollout: Rollout) -> None:
        if rollout.phase != "rl" or not self.track or not rollout.trainable:
            return
        turns = turns_of(rollout.trainable)
        log_ratios = [turn.old_logprobs - turn.reference_logprobs for turn in turns]
        if self.placement == "reward":
            for turn, log_ratio in zip(turns, log_ratios, strict=True):
                turn.kl_penalties = self.coef * log_ratio
        else:
            rollout.kl_loss_coef = self.coef
        kl = torch.cat(log_ratios).sum().item() / len(turns)
        metrics = agent_of(trainer).metrics
        metrics.mean("kl/reference", kl)
        metrics.mean("kl/coef", self.coef)
        if kl > self.warn_above:
            rank_zero_warn(
                f"KL is running away: {kl:.3g} nats a turn in epoch {trainer.current_epoch}, above "
                f"kl.warn_above={self.warn_above:g}. Lower model.lr, raise kl.coef or set kl.target."
            )
        all_flat = in_flat_groups(rollout.trainable) == set(rollout.trainable)
        # A policy that takes no step cannot respond, and the coefficient would wind up.
        if self.target is not None and not (all_flat and agent_of(trainer).options.skip_flat_groups):
            self.coef *= 1 + min(max(kl / self.target - 1, -MAX_COEF_CHANGE), MAX_COEF_CHANGE)

    def state_dict(self) -> dict[str, Any]:
        return {"coef": self.coef, "first_coef": self._first_coef}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # Options win: a fixed coefficient, and a first value that has been changed.
        if self.target is not None and state_dict.get("first_coef", self._first_coef) == self._first_coef:
            self.coef = state_dict["coef"] or self.coef
