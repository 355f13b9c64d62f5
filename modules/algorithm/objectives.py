"""Losses, as pure functions of tensors.

They take reply tokens only, end to end, so there is no mask for a NaN to slip through. Each returns
one term per unit; the caller weights them, which is what lets a minibatch be split anywhere.
"""

import math
from typing import Literal

import torch
from torch import Tensor

Level = Literal["turn", "token"]
Objective = Literal["clip", "reinforce"]

MAX_LOG_RATIO = 20.0  # a long reply's ratio would overflow


def sum_by_turn(per_token: Tensor, lengths: list[int]) -> Tensor:
    return torch.stack([turn.sum() for turn in per_token.split(lengths)])


def shared_by_turn(log_ratios: Tensor, lengths: list[int]) -> Tensor:
    """Each token takes its turn's log-ratio, and keeps its own gradient (as in arXiv 2507.18071)."""
    fixed = log_ratios.detach()
    of_turns = [turn.sum().expand(len(turn)) for turn in fixed.split(lengths)]
    return torch.cat(of_turns) + (log_ratios - fixed)


def clipped_surrogate(log_ratios: Tensor, advantages: Tensor, clip: float) -> tuple[Tensor, Tensor]:
    """PPO's loss (Schulman et al., arXiv 1707.06347), and whether each ratio lies outside the clip range.

    A turn's log-ratio is the sum of its tokens'.
    """
    ratios = log_ratios.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()
    losses = -torch.minimum(ratios * advantages, ratios.clamp(1 - clip, 1 + clip) * advantages)
    return losses, (ratios.detach() - 1).abs() > clip


def importance_weights(log_ratios: Tensor, cap: float) -> Tensor:
    """Truncated importance sampling. `log_ratios` is the trainer's log-prob minus the sampler's."""
    return log_ratios.clamp(max=math.log(cap)).exp()


def reinforce(logprobs: Tensor, advantages: Tensor) -> Tensor:
    return -logprobs * advantages


def k3(log_ratios: Tensor) -> Tensor:
    """With x drawn from q and `log_ratios` = log p(x) - log q(x), the mean is KL(q ‖ p).

    The mean of its gradient with respect to q, with x held fixed, is that of KL(p ‖ q).
    """
    log_ratios = log_ratios.clamp(max=MAX_LOG_RATIO)
    return log_ratios.expm1() - log_ratios


def value_losses(values: Tensor, targets: Tensor) -> Tensor:
    return 0.5 * (values - targets).square()


def clipped_value_losses(values: Tensor, old_values: Tensor, targets: Tensor, clip: float) -> Tensor:
    """A value gains nothing by moving further than `clip` from where it was."""
    held = values.clamp(old_values - clip, old_values + clip)
    return torch.maximum(value_losses(values, targets), value_losses(held, targets))
