"""The hooks of an epoch that Lightning does not have."""

from collections.abc import Callable
from functools import partial
from typing import Any

from lightning.pytorch import Callback, Trainer

from datamodules.episode import Rollout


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
        """The same, after every callback's `on_rewards_final`. Not called in SFT."""

    def on_updates_start(self, trainer: Trainer, rollout: Rollout) -> None:
        """Nothing changes the rollout any more. In SFT it holds the demonstrations."""

    def on_rollout_evaluated(self, trainer: Trainer, rollout: Rollout) -> None:
        """Held-out tasks have been played."""

    def on_validation_final(self, trainer: Trainer, rollout: Rollout) -> None:
        """Nothing changes them any more."""

    def on_metrics(self, trainer: Trainer, row: dict[str, float]) -> None:
        """An epoch's metrics have gone to the loggers."""


class Hooks:
    """Calls a hook of each of a Trainer's `RolloutCallback`s, in their order."""

    def __init__(self, trainer: Trainer | None = None) -> None:
        self._trainer = trainer

    @property
    def pay(self) -> bool:
        """Whether a callback may give rewards."""
        return any(map(self.are_set_for, ("on_episodes_played", "on_rollout_scored")))

    def are_set_for(self, hook: str) -> bool:
        inherited = getattr(RolloutCallback, hook)
        return any(getattr(own, "__func__", None) is not inherited for own in self._methods(hook))

    def call(self, hook: str, *args: Any) -> None:
        for method in self._methods(hook):
            method(self._trainer, *args)

    def progress(self, activity: str) -> Callable[[float, int], None]:
        return partial(self.call, "on_progress", activity)

    def _methods(self, hook: str) -> list[Callable[..., None]]:
        callbacks = getattr(self._trainer, "callbacks", ())
        return [getattr(one, hook) for one in callbacks if isinstance(one, RolloutCallback)]
