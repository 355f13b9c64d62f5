"""Whether to trust the credit: how often it orders two turns as the forks do, and that in a sentence.

A correlation cannot decide it, since one outlying turn can make all of a correlation.
"""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from statistics import mode
from typing import Any, TypedDict

import numpy as np
from numpy.typing import ArrayLike, NDArray

from recipe.analysis.agreement import MIN_CLUSTERS, rounding_of, varies
from recipe.analysis.intervals import Interval, mean_interval

CHANCE, TRUSTED = 0.5, 0.65  # for the interval's lower end
OUTLYING = 5  # how many of the turns that lie furthest out are treated with suspicion
MOST_CLUSTERS = 64  # more are merged, since the jackknife ranks all turns again for each

Figures = NDArray[np.float64]


class Ranking(TypedDict):
    share: float
    interval: Interval | None


def ranking(given: ArrayLike, forked: ArrayLike, clusters: Sequence[Hashable]) -> Ranking | None:
    """The share of pairs of turns that `given` puts in the forks' order. A tie in `given` counts as half.

    A pair is weighted by its forked difference, since small ones are mostly the forks' noise. This is Gini's
    correlation, on a scale from 0 to 1. The interval also covers the intervals without the turn that raises
    the share most, and without the one that lowers it most.
    """
    if not varies(forked):
        return None
    numbers = {cluster: number % MOST_CLUSTERS for number, cluster in enumerate(dict.fromkeys(clusters))}
    turns = np.array([given, forked, [numbers[cluster] for cluster in clusters]], dtype=float)
    capped = _capped(turns[1])
    gini = _gini(turns[0], capped)
    pulls = capped * (_ranks(turns[0]) - gini * _ranks(capped))
    found = Ranking(share=(1 + gini) / 2, interval=None)
    ends: list[float] = []
    for kept in (turns, np.delete(turns, pulls.argmax(), 1), np.delete(turns, pulls.argmin(), 1)):
        if not (interval := _interval(*kept)):
            return found
        ends += [min(1.0, max(0.0, (1 + end) / 2)) for end in interval]
    found["interval"] = min(ends), max(ends)
    return found


def _ranks(figures: Figures) -> Figures:
    """How many are lower, less how many are higher."""
    ordered, rounding = np.sort(figures), rounding_of(figures)
    lower = np.searchsorted(ordered, figures - rounding)
    return (lower + np.searchsorted(ordered, figures + rounding, "right") - len(figures)).astype(float)


def _capped(figures: Figures) -> Figures:
    """Centred on their mean, after those furthest from the median have been cut to one distance."""
    distances = figures - np.median(figures)
    sizes = np.sort(np.abs(distances))
    most = sizes[sizes > rounding_of(figures) / 2][-OUTLYING:][0]
    capped = np.clip(distances, -most, most)
    return capped - capped.mean()


def _gini(given: Figures, forked: Figures) -> float:
    return float(forked @ _ranks(given) / (forked @ _ranks(forked)))


def _interval(given: Figures, forked: Figures, owners: Figures) -> Interval | None:
    """The jackknife over clusters, with Student's t, and never narrower than shuffling the turns gives."""
    if (telling := _telling_clusters(given, forked, owners)) < MIN_CLUSTERS:
        return None
    capped, ranks = _capped(forked), _ranks(given)
    parts = [_gini(given[owners != owner], capped[owners != owner]) for owner in set(owners)]
    shuffled = math.sqrt((capped @ capped) * (ranks @ ranks) / (len(ranks) - 1)) / (capped @ _ranks(capped))
    error = max(math.sqrt((len(parts) - 1) * np.var(parts)), float(shuffled))
    return mean_interval(_gini(given, capped), error, telling)


def _telling_clusters(given: Figures, forked: Figures, owners: Figures) -> int:
    """Where most turns tie, only the clusters that hold one of the others say anything."""
    return min(len(set(owners[ranks != mode(ranks)])) for ranks in (_ranks(given), _ranks(forked)))


def verdict(turns: Sequence[Mapping[str, Any]], clusters: Sequence[Hashable]) -> dict[str, Any]:
    """What `credit.json` holds of it. It is of the advantages, which are what the policy learns from."""
    given, forked = ([turn[name] for turn in turns] for name in ("advantage", "forked_advantage"))
    found = ranking(given, forked, clusters)
    is_steady = _beats_chance(found) and all(
        map(_beats_chance, _without_each_outlier(given, forked, clusters))
    )
    return {"verdict": _in_words(found, varies(given), is_steady), "ranking": found}


def _beats_chance(found: Ranking | None) -> bool:
    return bool(found and found["interval"] and found["interval"][0] > CHANCE)


def _without_each_outlier(
    given: list[float], forked: list[float], clusters: Sequence[Hashable]
) -> Iterator[Ranking | None]:
    furthest = (np.abs(side - np.median(side)).argsort()[-OUTLYING:] for side in np.array([given, forked]))
    for place in set(np.concatenate(list(furthest))):
        others = [*clusters[:place], *clusters[place + 1 :]]
        yield ranking(np.delete(given, place), np.delete(forked, place), others)


def _in_words(found: Ranking | None, tells_turns_apart: bool, is_steady: bool) -> str:
    if found is None:
        return "The forks found no turn better or worse than another, so there is no credit to check."
    if not tells_turns_apart:
        return "The estimator gave every turn the same credit, so it cannot tell which turn helped."
    if found["interval"] is None:
        return "Too few tasks had a turn that stood out, so the credit cannot be judged: raise --episodes."
    low, high = found["interval"]
    if low >= TRUSTED and is_steady:
        answer = "The credit can be trusted on the whole"
    elif low > CHANCE:
        answer = "The credit is better than chance, but do not rely on it for a single turn"
    elif high < CHANCE:
        answer = "The credit is worse than chance"
    else:
        answer = "There is not enough evidence to trust the credit"
    return (
        f"{answer}: of two turns, it picks the one that helped more {found['share']:.0%} of the time "
        f"(95% interval {low:.0%} to {high:.0%}), where guessing scores {CHANCE:.0%} "
        "and larger differences count more."
    )
