"""How well two sets of figures agree, how sure that is, and how well they could."""

import math
from collections.abc import Hashable, Iterable, Sequence
from statistics import fmean

import numpy as np
from numpy.typing import ArrayLike

from recipe.analysis.intervals import Interval, mean_interval

MIN_CLUSTERS = 5
# Figures that differ by less are equal but for rounding, which in a critic is float32's.
ROUNDING, RELATIVE_ROUNDING = 1e-9, 1e-6


def rounding_of(figures: ArrayLike) -> float:
    return float(ROUNDING + RELATIVE_ROUNDING * np.abs(figures).max())


def varies(figures: ArrayLike) -> bool:
    return bool(np.ptp(figures) > rounding_of(figures))


def correlation(first: ArrayLike, second: ArrayLike) -> float | None:
    """Pearson's. None if a side is constant."""
    return float(np.corrcoef(np.array([first, second]))[0, 1]) if varies(first) and varies(second) else None


def without_one(first: ArrayLike, second: ArrayLike) -> float:
    """The correlation without the pair that changes it most. A side that is then constant makes it 0."""
    pairs = np.array([first, second])
    whole = correlation(*pairs) or 0.0
    others = (correlation(*np.delete(pairs, place, 1)) or 0.0 for place in range(pairs.shape[1]))
    return max(others, key=lambda other: abs(other - whole))


def correlation_interval(
    first: ArrayLike, second: ArrayLike, clusters: Sequence[Hashable]
) -> Interval | None:
    """The jackknife over whole clusters, on Fisher's scale, with Student's t.

    None with too few clusters, or if one of them holds all of a side's variation.
    """
    numbers = {cluster: number for number, cluster in enumerate(dict.fromkeys(clusters))}
    if (count := len(numbers)) < MIN_CLUSTERS:
        return None
    pairs, owners = np.array([first, second]), np.array([numbers[cluster] for cluster in clusters])
    found = [correlation(*pairs[:, owners != left_out]) for left_out in range(-1, count)]  # -1 is none
    if None in found:
        return None
    whole, *parts = np.arctanh(np.clip(np.array(found), ROUNDING - 1, 1 - ROUNDING))
    ends = mean_interval(whole, math.sqrt((count - 1) * np.var(parts)), count)
    return ends and (math.tanh(ends[0]), math.tanh(ends[1]))


def ceiling(halves: Iterable[tuple[ArrayLike, ArrayLike]], noise_ratio: float) -> float:
    """The correlation that the truth itself would have with a noisy measure of it.

    `halves` are that measure from two halves of its samples, split in several ways, and a half's noise has
    `noise_ratio` times the variance of the whole's. Spearman and Brown's formula gives the share of the
    whole's variance that is not noise.
    """
    shared = max(0.0, fmean(correlation(*pair) or 0.0 for pair in halves))
    return math.sqrt(noise_ratio * shared / (1 + (noise_ratio - 1) * shared))
