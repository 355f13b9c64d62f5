"""Credit from a group's graph, in which the turns that were taken in one state are merged."""

from collections.abc import Hashable, Iterable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import csc_array, eye_array
from scipy.sparse.linalg import spsolve
from torch import Tensor

from modules.algorithm.estimators import ROUNDING

Figures = NDArray[np.float64]
Keys = Sequence[Sequence[Hashable]]  # for each episode, one for each step

# A state's spread counts as at least this share of the group's largest Q, so that rounding is not magnified.
LEAST_SPREAD = 0.003
LONGEST_HORIZON = 1000  # in turns, for γ near 1


class Graph:
    """Its figures have one entry for each step of a group's episodes, end to end."""

    def __init__(self, states: Keys, actions: Keys) -> None:
        self.lengths = [len(episode) for episode in states]
        self.ends = np.cumsum(self.lengths) - 1
        self._states = _numbered(state for episode in states for state in episode)
        self._moves = _numbered(zip(self._states.tolist(), (a for own in actions for a in own), strict=True))
        self.visits = np.bincount(self._states)[self._states]

    def following(self, figures: Figures) -> Figures:
        """Those of each step's next, and 0 after an episode's last."""
        shifted = np.append(figures[1:], 0.0)
        shifted[self.ends] = 0.0
        return shifted

    def by_state(self, figures: Figures) -> Figures:
        return _means(self._states, figures)

    def by_move(self, figures: Figures) -> Figures:
        """The mean over the steps that took the same action in the same state."""
        return _means(self._moves, figures)

    def values(self, rewards: Figures, gamma: float, trust: Figures | float = 1.0) -> Figures:
        """Solves V = trust × the state's mean of (reward + γ·V of the next state).

        Every state lies on an episode that ends, so there is one solution even at γ = 1.
        """
        states, shares, count = self._states, trust / self.visits, self._states.max() + 1
        going_on = np.delete(np.arange(len(states)), self.ends)
        steps = csc_array((shares[going_on], (states[going_on], states[going_on + 1])), shape=(count, count))
        solved = spsolve(
            eye_array(count, format="csc") - gamma * steps, np.bincount(states, shares * rewards)
        )
        return np.atleast_1d(solved)[states]

    def split(self, figures: Figures) -> list[Tensor]:
        return list(torch.from_numpy(figures).split(self.lengths))


def with_cuts_paying_on(graph: Graph, earned: Figures, was_cut: Sequence[bool], gamma: float) -> Figures:
    """Where the usual step has a cost, an episode that was cut goes on paying that for ever.

    A state does not say how much time is left, so whatever led to a cut would look like a way out of the
    costs. But this must not reorder episodes, and is left out if a cut one earned more than one that ended.
    """
    cut, returns = np.array(was_cut), np.add.reduceat(earned, graph.ends + 1 - graph.lengths)
    if returns[cut].max(initial=-np.inf) > returns[~cut].min(initial=np.inf):
        return earned
    earned, cost = earned.copy(), min(0.0, float(np.median(earned)))
    earned[graph.ends[cut]] += gamma * cost / max(1 - gamma, 1 / LONGEST_HORIZON)
    return earned


def compare_actions(graph: Graph, earned: Figures, gamma: float) -> Figures:
    """(Q − V) over the state's spread of Q (CRBC, arXiv 2609.35082); 0 where one action alone was tried."""
    values = graph.values(earned, gamma)
    worth = graph.by_move(earned + gamma * graph.following(values))
    largest = abs(worth).max()
    gaps = np.where(abs(worth - values) > ROUNDING * max(1.0, largest), worth - values, 0.0)
    return gaps / np.sqrt(graph.by_state(gaps**2)).clip(min=LEAST_SPREAD * largest + ROUNDING)


def merged_gae(
    graph: Graph, rewards: Figures, errors: Figures, gamma: float, lam: float
) -> tuple[Figures, Figures]:
    """GAE in which a step goes on as all did that reached its next state; and how far its value is off.

    `errors` are the critic's, r + γ·V′ − V. So the critic is the prior, which each visit to a state corrects
    a little more. One visit has the weight λ, and where nothing merges both results are plain GAE.
    """

    def trust(visits: NDArray[np.int64]) -> Figures:
        return visits * lam / np.maximum(visits * lam + 1 - lam, ROUNDING)

    visits = graph.visits
    own = errors + gamma * graph.following(graph.values(errors, gamma, trust(visits)))
    of_state = graph.by_state(own)
    of_others = (visits * of_state - own) / np.maximum(visits - 1, 1)
    # Replies with one action may differ in their reasoning, and so in what they pay for length or KL.
    return rewards + graph.by_move(own - rewards) - trust(visits - 1) * of_others, of_state


def _numbered(keys: Iterable[Hashable]) -> NDArray[np.int64]:
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys])


def _means(numbers: NDArray[np.int64], figures: Figures) -> Figures:
    return (np.bincount(numbers, figures) / np.bincount(numbers))[numbers]
