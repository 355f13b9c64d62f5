"""The `kl` options."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from datamodules.checks import require_non_negative, require_positive
from envs.errors import UserError

TRACKED_ONE_IN = 8  # episodes, where KL carries no penalty


class KLWeights(NamedTuple):
    """Of one epoch's penalty, in each place."""

    in_reward: float = 0.0
    in_loss: float = 0.0


@dataclass(frozen=True)
class KLOptions:
    """KL is in nats a turn: the mean, over turns, of the reply's log-prob minus the reference's.

    Args:
        coef: The penalty's coefficient; with a target, its first value.
        target: The coefficient rises while KL is above this and falls while it is below; null fixes it.
        placement: `reward` takes the penalty from each turn's reward. `loss` adds k3 to the loss.
        warn_above: KL that counts as running away.
        track: With `coef=0`, KL is measured on one episode in eight; false leaves it unmeasured.
    """

    coef: float = 0.01
    target: float | None = None
    placement: Literal["reward", "loss"] = "reward"
    warn_above: float = 10.0
    track: bool = True

    def __post_init__(self) -> None:
        require_positive("kl", target=self.target, warn_above=self.warn_above)
        if self.target is not None and self.coef == 0:
            raise UserError("kl.target scales kl.coef, so kl.coef must start above 0.")
        self.weights(self.coef)

    def weights(self, coef: float) -> KLWeights:
        require_non_negative("kl", coef=coef)
        if coef and not self.track:
            raise UserError(f"kl.track=false leaves nothing for kl.coef={coef:g} to weigh. Set kl.coef=0.")
        return KLWeights(in_reward=coef) if self.placement == "reward" else KLWeights(in_loss=coef)
