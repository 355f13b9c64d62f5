"""Advantages, as pure functions of tensors.

A *step* is a turn at turn level and a reply token at token level. Observations are never steps.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

ROUNDING = 1e-9  # sums of the same rewards in another order differ by less


def gae(rewards: Tensor, values: Tensor, gamma: float, lam: float, final_value: float = 0.0) -> Tensor:
    """Generalised advantage estimation (Schulman et al., arXiv 1506.02438) over one episode.

    `rewards` and `values` are (steps,). `final_value` is the value after the last step.
    """
    next_values = torch.cat([values[1:], values.new_tensor([final_value])])
    return discounted_sums(rewards + gamma * next_values - values, gamma * lam)


def monte_carlo(rewards: Tensor, values: Tensor, gamma: float, final_value: float = 0.0) -> Tensor:
    """Each step's return-to-go, less its value."""
    return discounted_sums(rewards, gamma, final_value) - values


def grpo(returns: Tensor, divide_by_std: bool = True, penalties: Tensor | None = None) -> Tensor:
    """One advantage for each of a group's episodes (Shao et al., arXiv 2402.03300).

    `penalties` is the KL that `returns` have paid. Where it varies more than what was earned, dividing would
    magnify it to about ±1, so it stays at its own scale.
    """
    if not divide_by_std:
        return centre(returns)
    if penalties is not None and len(returns) > 1 and penalties.std() > (returns + penalties).std():
        return standardise(returns + penalties) - centre(penalties)
    return standardise(returns)


def rloo(returns: Tensor) -> Tensor:
    """Each return less the mean of the group's others (Ahmadian et al., arXiv 2402.14740)."""
    return centre(returns) * len(returns) / max(len(returns) - 1, 1)


def gigpo(
    rewards: Sequence[Tensor],
    states: Sequence[Sequence[Hashable]],
    gamma: float,
    step_weight: float = 1.0,
    divide_by_std: bool = True,
    penalties: Sequence[Tensor] | None = None,
) -> list[Tensor]:
    """One advantage for each turn of a group's episodes (Feng et al., arXiv 2505.10978).

    To GRPO's it adds the same comparison among the turns that were taken in the same state.
    """
    penalties = penalties or [torch.zeros_like(episode) for episode in rewards]
    to_go, to_pay = (
        torch.cat([discounted_sums(one, gamma) for one in each]) for each in (rewards, penalties)
    )
    visits = defaultdict(list)
    for index, state in enumerate(state for episode in states for state in episode):
        visits[state].append(index)
    by_state = torch.zeros_like(to_go)
    for indices in visits.values():
        by_state[indices] = grpo(to_go[indices], divide_by_std, to_pay[indices])
    by_episode = grpo(totals(rewards), divide_by_std, totals(penalties))
    turns = by_state.split([len(episode) for episode in rewards])
    return [whole + step_weight * each for whole, each in zip(by_episode, turns, strict=True)]


def totals(steps: Sequence[Tensor]) -> Tensor:
    return torch.stack([episode.sum() for episode in steps])


def discounted_sums(rewards: Tensor, gamma: float, final_value: float = 0.0) -> Tensor:
    """Each step's return-to-go, (steps,)."""
    sums, total = [], final_value
    for reward in reversed(rewards.tolist()):
        total = reward + gamma * total
        sums.append(total)
    return rewards.new_tensor(sums[::-1])


def all_equal(scores: Tensor) -> bool:
    return bool(scores.max() - scores.min() <= ROUNDING)


def centre(scores: Tensor) -> Tensor:
    """Score - mean. Equal scores, or a single one, give exactly 0."""
    return torch.zeros_like(scores) if all_equal(scores) else scores - scores.mean()


def standardise(scores: Tensor) -> Tensor:
    """(score - mean) / (sample std + 1e-6). Equal scores, or a single one, give exactly 0."""
    if all_equal(scores):
        return torch.zeros_like(scores)
    wide = scores.double()
    return ((wide - wide.mean()) / (wide.std() + 1e-6)).to(scores.dtype)
