"""The class that `model.critic` takes."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

from torch import Tensor, nn

from datamodules.episode import Episode, Turn
from datamodules.ranks import ALONE, Ranks
from modules.algorithm.choices import Algorithm
from modules.algorithm.objectives import Level
from modules.scoring.scorer import Scorer


class Critic(nn.Module, ABC):
    """Turns the critic adapter's hidden states into values. Its weights and buffers go into checkpoints.

    One that has parameters is trained towards the value targets, with that adapter, at `model.critic_lr`.
    A constructor's arguments need type hints, and become options such as `--model.critic.size=4`. Keep each
    in an attribute of its own name, so that a resume notices a change.
    """

    ranks: Ranks = ALONE

    @abstractmethod
    def build(self, width: int) -> None:
        """Make the weights and buffers, for hidden states of this width."""

    @abstractmethod
    def forward(self, hidden: Tensor) -> Tensor:
        """One value for each row of `hidden`, which is in float32."""

    def observe(self, episodes: list[Episode], returns: Tensor) -> Tensor | None:
        """A rollout's rewards are final. `returns` has each unit's discounted return, end to end.

        It may give values in that shape, which replace those that the rollout was scored with. They must not
        depend on their own episode's replies, or the advantages are biased.
        """
        return None

    def revised(self, episode: Episode, value: float) -> float:
        """The last turn's value in an episode that is still in play, where `forward` gave it `value`."""
        return value

    def values(
        self, scorer: Scorer, turns: Sequence[Turn], level: Level
    ) -> Iterator[tuple[list[Turn], Tensor]]:
        """Some turns at a time, with their units' values end to end. A rank is given its share."""
        return scorer.values(lambda hidden: self(hidden.float()), turns, level)

    def check(self, algorithm: Algorithm, most_turns: int) -> None:
        """Raise `UserError` for an algorithm, or an epoch of that many turns, that it cannot serve."""

    def describe(self) -> str:
        """Its class, with those of its arguments that it keeps under their own names."""
        names = inspect.signature(type(self).__init__).parameters
        kept = {name: value for name, value in vars(self).items() if name in names}
        plain = (f"{name}={value!r}" for name, value in kept.items() if isinstance(value, int | float | str))
        return f"{type(self).__name__}({', '.join(plain)})"

    @property
    def takes_steps(self) -> bool:
        return any(True for _ in self.parameters())
