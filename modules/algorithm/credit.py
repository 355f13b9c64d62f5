"""From rewards and values to each turn's credit, by whichever estimator is chosen."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from datamodules.checks import require_fraction, require_non_negative, require_positive
from datamodules.episode import Episode, Turn, TurnCredit, turns_of
from envs.errors import UserError
from modules.algorithm import estimators
from modules.algorithm.by_group import ESTIMATORS, Each, Estimate, graph_gae
from modules.algorithm.functions import Chosen, choose
from modules.algorithm.objectives import Level

GRAPH_WEIGHT = 0.4  # of the graph's part in `graph_gae`, where the critic's has a root mean square of 1
_SETTINGS = ("gamma", "lam", "divide_by_std", "step_weight")
_OFFERED = ("rewards", "penalties", "values", "final_values", "episodes", *_SETTINGS)


@dataclass(frozen=True)
class Credit:
    """How rewards become credit.

    Args:
        estimator: `graph_gae` joins a critic with the graph of each group's states. `gae` and `monte_carlo`
            use a critic alone. `grpo`, `rloo`, `gigpo` and `graph` compare the episodes of a group, and build
            no critic. `none` leaves it all to `model.teacher`. Or the import path of your own function.
        gamma: The discount of all but `grpo` and `rloo`, applied once a turn. With a critic at token level it
            is applied once a reply token.
        lam: GAE's λ.
        whiten: Gives the rollout's advantages mean 0 and standard deviation 1 before the loss; null does
            so only with a critic.
        bootstrap_truncated: Values the state in which the turn limit stopped an episode, in place of 0.
        divide_by_std: Whether `grpo`, `gigpo` and `graph` divide by the group's standard deviation.
        step_weight: Scales the comparison that `gigpo` and `graph` make between turns that share a state.
        teacher_weight: With `model.teacher`, each token's advantage gains this times log π_teacher − log π.
    """

    estimator: str = "graph_gae"
    gamma: float = 0.98
    lam: float = 0.7
    whiten: bool | None = None
    bootstrap_truncated: bool = False
    divide_by_std: bool = True
    step_weight: float = 1.0
    teacher_weight: float = 1.0

    def __post_init__(self) -> None:
        require_fraction("advantages", gamma=self.gamma, lam=self.lam)
        require_non_negative("advantages", step_weight=self.step_weight)
        require_positive("advantages", teacher_weight=self.teacher_weight)
        wants, name = self.function.wants, self.function.label.partition("=")[2]
        if not self.divide_by_std and "divide_by_std" not in wants:
            raise UserError(f"advantages.divide_by_std is an option of grpo, gigpo and graph, not of {name}.")
        if self.step_weight != 1 and "step_weight" not in wants:
            raise UserError(f"advantages.step_weight is an option of gigpo and graph, not of {name}.")

    @cached_property
    def function(self) -> Chosen:
        return choose("advantages.estimator", self.estimator, ESTIMATORS, _OFFERED)

    @property
    def needs_critic(self) -> bool:
        return "values" in self.function.wants

    @property
    def joins_graph(self) -> bool:
        return self.function.function is graph_gae

    def assign(self, episodes: list[Episode], level: Level) -> None:
        """Give each turn its `credit`.

        Where the rewards teach nothing, all else is the critic's error, which whitening would magnify. The
        loss then gets only the KL term, at its own scale.
        """
        turns, needs_critic = turns_of(episodes), self.needs_critic
        advantages, value_errors, standardised = self._estimate(episodes, level)
        advantages = advantages + GRAPH_WEIGHT * (advantages.square().mean().sqrt() or 1.0) * standardised
        if self.rewards_teach(episodes, level):
            whitens = needs_critic if self.whiten is None else self.whiten
            for_loss = estimators.standardise(advantages) if whitens else advantages
        else:
            for_loss = self._estimate(episodes, level, only_kl=True)[0] if needs_critic else advantages
        units = units_of(turns, level)
        parts = (figures.split(units) for figures in (advantages, for_loss, value_errors))
        for turn, raw, scaled, error in zip(turns, *parts, strict=True):
            targets = error + turn.scores.values if needs_critic else raw[:0]
            turn.credit = TurnCredit(raw, scaled.clone(), targets)

    def returns_to_go(self, episodes: list[Episode], level: Level) -> Tensor:
        return torch.cat(
            [estimators.discounted_sums(step_rewards(one, level), self.gamma) for one in episodes]
        )

    def rewards_teach(self, episodes: list[Episode], level: Level, final_values: bool = True) -> bool:
        """Whether they tell any episode from another. Bootstrapped `final_values` stand for later rewards."""
        if not self.needs_critic:
            return bool(self._estimate(episodes, level, without_kl=True)[0].any())
        if "episodes" in self.function.wants and not self.joins_graph:
            return True  # it may read more in them than their rewards
        if final_values and len({episode.final_value for episode in episodes}) > 1:
            return True
        earned = [step_rewards(episode, level) + _penalties(episode, level) for episode in episodes]
        if len(episodes) == 1:
            return bool(earned[0].abs().max() > estimators.ROUNDING)
        returns = [estimators.discounted_sums(rewards, self.gamma)[0] for rewards in earned]
        # A small γ hides late rewards from the first turn, so the plain sums count too.
        return not all(map(estimators.all_equal, (torch.stack(returns), estimators.totals(earned))))

    def _estimate(
        self, episodes: list[Episode], level: Level, only_kl: bool = False, without_kl: bool = False
    ) -> Tensor:
        """The rows of an `Estimate`, with an entry for each unit, episode after episode."""
        function, needs_critic, credit = self.function, self.needs_critic, dict[Episode, Tensor]()
        steps: Level = level if needs_critic else "turn"
        for group in groups_of(episodes):
            rewards = [step_rewards(episode, steps) for episode in group]
            penalties = [_penalties(episode, steps) for episode in group]
            values = [torch.cat([turn.scores.values for turn in episode.turns]).double() for episode in group]
            finals = [0.0 if only_kl else episode.final_value for episode in group]
            if only_kl:
                rewards, values = [-paid for paid in penalties], list(map(torch.zeros_like, values))
            if without_kl:
                rewards = [left + paid for left, paid in zip(rewards, penalties, strict=True)]
                penalties = list(map(torch.zeros_like, penalties))
            inputs = {"rewards": rewards, "penalties": penalties, "values": values, "final_values": finals}
            given = function(**inputs, episodes=group, **{name: getattr(self, name) for name in _SETTINGS})
            if not isinstance(given, Estimate):
                plain = _checked(function.label, given, rewards)
                given = Estimate(plain, plain, list(map(torch.zeros_like, plain)))
            credit.update(zip(group, map(torch.stack, zip(*given, strict=True)), strict=True))
        per_step = torch.cat([credit[episode] for episode in episodes], dim=1).float()
        units = torch.tensor(units_of(turns_of(episodes), level))
        return per_step if needs_critic else per_step.repeat_interleave(units, dim=1)


def _checked(label: str, given: Any, rewards: Each) -> list[Tensor]:
    try:
        parts = [torch.as_tensor(part, dtype=torch.float64).detach() for part in given]
    except (TypeError, ValueError) as error:
        raise UserError(f"{label} must return advantages for each episode of the group: {error}") from error
    shapes, lengths = [tuple(part.shape) for part in parts], [len(steps) for steps in rewards]
    if len(parts) != len(rewards) or any(s not in ((), (n,)) for s, n in zip(shapes, lengths, strict=True)):
        raise UserError(
            f"{label} must return, for each episode, one number or one for each step. For episodes of "
            f"{lengths} steps it gave the shapes {shapes}."
        )
    is_own = (
        label.partition("=")[2] not in ESTIMATORS
    )  # ours fail only with their inputs, which a step reports
    if is_own and not all(part.isfinite().all() for part in parts):
        raise UserError(f"{label} gave an advantage that is not finite, for the rewards {list(rewards)}.")
    return [part.expand(length) for part, length in zip(parts, lengths, strict=True)]


def step_rewards(episode: Episode, level: Level) -> Tensor:
    """Rewards less KL penalties. At token level a turn's reward falls on its last token.

    In float64, because a group's standard deviation would magnify float32's rounding.
    """
    steps = -_penalties(episode, level)
    last_steps = torch.tensor(units_of(episode.turns, level)).cumsum(0) - 1
    steps[last_steps] += torch.tensor([turn.reward for turn in episode.turns], dtype=torch.float64)
    return steps


def groups_of(episodes: list[Episode]) -> list[list[Episode]]:
    groups = defaultdict(list)
    for episode in episodes:
        groups[episode.group].append(episode)
    return list(groups.values())


def is_flat(group: list[Episode]) -> bool:
    return estimators.all_equal(torch.tensor([one.total_reward for one in group], dtype=torch.float64))


def in_flat_groups(episodes: list[Episode]) -> set[Episode]:
    """One that a fault has left alone is compared with none, and a critic can still judge it."""
    return {one for group in groups_of(episodes) if len(group) > 1 and is_flat(group) for one in group}


def _penalties(episode: Episode, level: Level) -> Tensor:
    """None for an episode that is not scored, as the forks of `credit` are not."""
    parts = [
        t.scores.kl_penalties if hasattr(t, "scores") else torch.zeros(len(t.reply_ids))
        for t in episode.turns
    ]
    if level == "turn":
        return torch.tensor([part.sum().item() for part in parts], dtype=torch.float64)
    return torch.cat(parts).double()


def units_of(turns: list[Turn], level: Level) -> list[int]:
    """How many values and advantages each turn has."""
    return [1 if level == "turn" else len(turn.reply_ids) for turn in turns]
