"""The default critic: the trained one, as one feature of a linear fit that learns from far fewer episodes."""

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import csr_array, diags_array, eye_array
from scipy.sparse.linalg import LinearOperator, gmres, splu
from torch import Tensor

from datamodules.episode import Episode
from modules.critics.features import SLOTS, features_of
from modules.critics.trained import TrainedCritic

Figures = NDArray[np.float64]

# Chosen on training episodes of tiny BabyAI and Repair, among values that did much alike.
TRACE = 0.7  # LSTD's λ
RIDGE = 0.5
KEPT, EVIDENCE_WEIGHT = 0.9, 0.5  # the share of earlier evidence that outlasts an epoch, and how it counts
SOLVER_STEPS = 60


class FittedCritic(TrainedCritic):
    """Where the adapter's values predict nothing they get no weight, so a poor adapter cannot hurt."""

    fit_weights: Tensor
    fit_evidence: Tensor  # how firmly earlier epochs hold each weight

    def __init__(self, gamma: float) -> None:
        super().__init__()
        self.gamma = gamma

    def build(self, width: int) -> None:
        super().build(width)
        self.register_buffer("fit_weights", torch.zeros(SLOTS))
        self.register_buffer("fit_evidence", torch.zeros(SLOTS))

    def observe(self, episodes: list[Episode], returns: Tensor) -> Tensor:
        """Each half of the episodes is valued by a fit to the other, so no reply moves its own baseline."""
        own = super().observe(episodes, returns)
        if own is None:
            own = torch.cat([turn.scores.values for episode in episodes for turn in episode.turns])
        standard = self._standardised(own.double().numpy())
        if not np.isfinite(standard).all():
            return own  # the step reports it
        features, lengths = features_of(episodes, standard), np.array([len(one.turns) for one in episodes])
        prior, evidence = (kept.double().cpu().numpy() for kept in (self.fit_weights, self.fit_evidence))
        firmness, halves = RIDGE + EVIDENCE_WEIGHT * evidence, np.arange(len(episodes)) % 2
        values, fits = np.zeros(len(returns)), []
        for half in (0, 1):
            rows = np.repeat(halves == half, lengths)
            known = features[rows], returns.double().numpy()[rows], lengths[halves == half]
            weights, seen = lstd(*known, self.gamma, prior, firmness)
            values[~rows], evidence = features[~rows] @ weights, evidence + seen
            fits.append(weights)
        self.fit_weights.copy_(torch.from_numpy(np.mean(fits, axis=0)))
        self.fit_evidence.copy_(torch.from_numpy(KEPT * evidence))
        return torch.from_numpy(values)

    def revised(self, episode: Episode, value: float) -> float:
        standard = self._standardised(np.full(len(episode.turns), value))
        return float((features_of([episode], standard) @ self.fit_weights.double().cpu().numpy())[-1])

    def _standardised(self, values: Figures) -> Figures:
        """The adapter's values, as the fit reads them."""
        return (values - self.offset.item()) / self.scale.item()


def lstd(
    features: csr_array,
    returns: Figures,
    lengths: NDArray[np.int64],
    gamma: float,
    prior: Figures,
    firmness: Figures,
) -> tuple[Figures, Figures]:
    """Least-squares TD(λ) (Boyan, 2002), with each weight drawn to its `prior`; and the evidence for each.

    The rows are the turns of episodes of these `lengths`, end to end, and `returns` are discounted.
    """
    weights, evidence = prior.copy(), np.zeros_like(prior)
    if not len(returns):
        return weights, evidence
    used, goes_on = np.unique(features.indices), np.ones(len(returns))
    goes_on[lengths.cumsum() - 1] = 0
    same, following = eye_array(len(returns)), diags_array(goes_on[:-1], offsets=1, shape=(len(returns),) * 2)
    traces = splu((same - gamma * TRACE * following).tocsc(), permc_spec="NATURAL")
    differences, features = (same - gamma * following).tocsr(), features[:, used]
    changes = differences @ features
    evidence[used] = changes.multiply(features).sum(0)
    scale = 1 / np.sqrt(firmness[used] + evidence[used])  # so that common and rare features converge alike

    def pull(errors: Figures) -> Figures:
        return scale * (features.T @ traces.solve(errors))

    system = LinearOperator(
        (len(used),) * 2, lambda step: pull(changes @ (scale * step)) + scale**2 * firmness[used] * step
    )
    errors = differences @ returns - changes @ prior[used]
    # If the solver stops short, the baseline is only a poorer one.
    weights[used] += scale * gmres(system, pull(errors), rtol=1e-4, restart=SOLVER_STEPS, maxiter=1)[0]
    return weights, evidence
