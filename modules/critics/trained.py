"""The paper's critic: a linear head, trained with its adapter."""

import torch
from torch import Tensor, nn

from datamodules.episode import Episode, turns_of
from modules.critics.base import Critic


class TrainedCritic(Critic):
    """A float32 linear map from a hidden state to a value."""

    offset: Tensor
    scale: Tensor
    calibrated: Tensor

    def build(self, width: int) -> None:
        self.linear = nn.Linear(width, 1)
        # Values start near 0, but weights of exactly 0 would pass no gradient to the critic adapter.
        nn.init.normal_(self.linear.weight, std=0.02 / width**0.5)
        nn.init.zeros_(self.linear.bias)
        self.register_buffer("offset", torch.tensor(0.0))
        self.register_buffer("scale", torch.tensor(1.0))
        self.register_buffer("calibrated", torch.tensor(False))

    def forward(self, hidden: Tensor) -> Tensor:
        # Models' final states differ in scale by orders of magnitude; one critic_lr should suit them all.
        normalised = nn.functional.layer_norm(hidden.float(), hidden.shape[-1:])
        return self.offset + self.scale * self.linear(normalised).squeeze(-1)

    def observe(self, episodes: list[Episode], returns: Tensor) -> Tensor | None:
        """The first rollout centres the values on its returns, and widens them to their spread.

        Adam moves a weight by about `critic_lr` a step, so reaching returns of 10 would take many epochs.
        """
        if self.calibrated:
            return None
        self.offset.fill_(returns.mean())
        self.scale.fill_(returns.std(correction=0).clamp(min=1.0))  # a first rollout may have no spread
        self.calibrated.fill_(True)
        values = torch.cat([turn.scores.values for turn in turns_of(episodes)])
        return self.offset.item() + self.scale.item() * values
