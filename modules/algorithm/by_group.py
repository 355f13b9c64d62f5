"""The shipped estimators, as `advantages.estimator` calls any: with a group's episodes."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from datamodules.episode import Episode, turns_of
from modules.algorithm import estimators
from modules.algorithm.graph import Graph, Keys, compare_actions, merged_gae, with_cuts_paying_on
from modules.algorithm.states import known_states, observed_states

Each = Sequence[Tensor]  # one for each episode of a group

STATE_WEIGHT = 5.0  # of the comparison within a state, beside GRPO's between episodes: the graph's paper's


class Estimate(NamedTuple):
    advantages: Each
    value_errors: Each  # a step's value target, less its value
    standardised: Each  # more advantages, which have no scale of their own


def _gae(rewards: Each, values: Each, final_values: Sequence[float], gamma: float, lam: float) -> Each:
    episodes = zip(rewards, values, final_values, strict=True)
    return [estimators.gae(earned, expected, gamma, lam, final) for earned, expected, final in episodes]


def _monte_carlo(rewards: Each, values: Each, final_values: Sequence[float], gamma: float) -> Each:
    episodes = zip(rewards, values, final_values, strict=True)
    return [estimators.monte_carlo(earned, expected, gamma, final) for earned, expected, final in episodes]


def _grpo(rewards: Each, penalties: Each, divide_by_std: bool) -> Tensor:
    return estimators.grpo(estimators.totals(rewards), divide_by_std, estimators.totals(penalties))


def _rloo(rewards: Each) -> Tensor:
    return estimators.rloo(estimators.totals(rewards))


def _none(rewards: Each) -> Tensor:
    return torch.zeros(len(rewards))


def _gigpo(
    rewards: Each,
    penalties: Each,
    episodes: list[Episode],
    gamma: float,
    step_weight: float,
    divide_by_std: bool,
) -> Each:
    observations = [[turn.observation for turn in episode.turns] for episode in episodes]
    return estimators.gigpo(rewards, observations, gamma, step_weight, divide_by_std, penalties)


def _graph(
    rewards: Each,
    penalties: Each,
    episodes: list[Episode],
    gamma: float,
    step_weight: float,
    divide_by_std: bool,
) -> Each:
    by_state = _within_states(_graph_of(episodes, observed_states(episodes)), episodes, gamma)
    pairs = zip(_grpo(rewards, penalties, divide_by_std), by_state, strict=True)
    return [whole + step_weight * each for whole, each in pairs]


def graph_gae(
    rewards: Each,
    values: Each,
    final_values: Sequence[float],
    episodes: list[Episode],
    gamma: float,
    lam: float,
) -> Estimate:
    """The critic's advantages on the group's graph, and the graph's own.

    A flat group has none of the latter, which would make a step saved count as much as a task solved.
    """
    graph = _graph_of(episodes, known_states(episodes))
    by_episode = estimators.grpo(torch.tensor([one.total_reward for one in episodes], dtype=torch.float64))
    pairs = zip(by_episode, _within_states(graph, episodes, gamma), strict=True)
    by_graph = [(whole + each) * by_episode.any() for whole, each in pairs]
    if list(map(len, rewards)) != graph.lengths:  # the steps are tokens, which have no states to merge
        advantages = _gae(rewards, values, final_values, gamma, lam)
        tokens = [torch.tensor([len(turn.reply_ids) for turn in one.turns]) for one in episodes]
        return Estimate(advantages, advantages, list(map(torch.repeat_interleave, by_graph, tokens)))
    errors = torch.cat(list(_gae(rewards, values, final_values, gamma, 0.0))).numpy()
    merged, value_errors = merged_gae(graph, torch.cat(list(rewards)).numpy(), errors, gamma, lam)
    return Estimate(graph.split(merged), graph.split(value_errors), by_graph)


def _within_states(graph: Graph, episodes: list[Episode], gamma: float) -> Each:
    """Without the KL penalties, which a state's spread would magnify."""
    earned = np.array([turn.reward for turn in turns_of(episodes)], dtype=float)
    was_cut = [episode.end != "terminated" or episode.failed for episode in episodes]
    earned = with_cuts_paying_on(graph, earned, was_cut, gamma)
    return graph.split(STATE_WEIGHT * compare_actions(graph, earned, gamma))


def _graph_of(episodes: list[Episode], states: Keys) -> Graph:
    return Graph(states, [[turn.action for turn in episode.turns] for episode in episodes])


ESTIMATORS: dict[str, Callable[..., Any]] = {
    "gae": _gae,
    "monte_carlo": _monte_carlo,
    "grpo": _grpo,
    "rloo": _rloo,
    "gigpo": _gigpo,
    "graph": _graph,
    "graph_gae": graph_gae,
    "none": _none,
}
