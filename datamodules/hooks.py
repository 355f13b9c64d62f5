"""The hooks of an epoch that Lightning does not have."""

from collections.abc import Iterator
from typing import Any, Literal

from lightning.pytorch import Callback, Trainer

from datamodules.episode import Rollout
from envs.errors import UserError

StepName = Literal["phases", "kl", "advantages"]

_STEP_CALLBACKS = {"phases": "Phases()", "kl": "KL()", "advantages": "Advantages()"}
# `Agent.prepare` calls these hooks of these steps itself.
_STEP_OF_HOOK: dict[str, StepName] = {"on_rollout_scored": "kl", "on_rewards_final": "advantages"}


class RolloutCallback(Callback):
    """A callback that takes part in a rollout. Its hooks are in the order in which an epoch calls them."""

    def on_progress(self, trainer: Trainer, activity: str, done: float, total: int) -> None:
        """Episodes are being played or scored."""

    def on_episodes_played(self, trainer: Trainer, rollout: Rollout) -> None:
        """Change rewards or drop episodes here, in training and on held-out tasks, before any figure.

        `rollout.split` says which. It runs on the first rank only, whose result the others take.
        """

    def on_rollout_scored(self, trainer: Trainer, rollout: Rollout) -> None:
        """Log-probs, values and KL penalties are known, and advantages not yet. Not called in SFT."""

    def on_rewards_final(self, trainer: Trainer, rollout: Rollout) -> None:
        """The advantages are set, and may be changed. Not called in SFT."""

    def on_rollout_ready(self, trainer: Trainer, rollout: Rollout) -> None:
        """The rollout is complete, and the updates are about to start."""

    def on_rollout_evaluated(self, trainer: Trainer, rollout: Rollout) -> None:
        """Held-out tasks have been played."""

    def on_metrics(self, trainer: Trainer, row: dict[str, float]) -> None:
        """An epoch's metrics have gone to the loggers."""


def rollout_callbacks(trainer: Trainer) -> Iterator[RolloutCallback]:
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    return (callback for callback in callbacks if isinstance(callback, RolloutCallback))


def listeners(trainer: Trainer, hook: str) -> list[RolloutCallback]:
    """The callbacks that have this hook, apart from the epoch's own steps."""
    own = epoch_step(trainer, _STEP_OF_HOOK[hook], required=False) if hook in _STEP_OF_HOOK else None
    others = (callback for callback in rollout_callbacks(trainer) if callback is not own)
    inherited = getattr(RolloutCallback, hook)
    return [one for one in others if getattr(getattr(one, hook), "__func__", None) is not inherited]


def notify(trainer: Trainer, hook: str, *args: Any) -> None:
    for callback in rollout_callbacks(trainer):
        getattr(callback, hook)(trainer, *args)


def epoch_step(trainer: Trainer, name: StepName, required: bool = True) -> Any:
    """The callback that owns this step of an epoch. A second of its kind runs later, as any other does."""
    owners = [one for one in trainer.callbacks if getattr(one, "epoch_step", None) == name]  # type: ignore[attr-defined]
    if required and not owners:
        raise UserError(
            f"The Trainer lacks the callback {_STEP_CALLBACKS[name]}. Training needs Phases(), KL() and "
            "Advantages() from recipe.callbacks; KL(coef=0) is no penalty. recipe.fit() builds all of it."
        )
    return owners[0] if owners else None


def report_progress(trainer: Trainer, activity: str, done: float, total: int) -> None:
    notify(trainer, "on_progress", activity, done, total)
