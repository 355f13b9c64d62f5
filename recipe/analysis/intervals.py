"""95% confidence intervals. The unit is a task, or a cluster: plays of one task are not independent."""

import math
import statistics
from collections.abc import Hashable, Mapping, Sequence

from scipy.special import ndtri, stdtrit

from envs.clusters import differing, standard_error

Interval = tuple[float, float]

Z = float(ndtri(0.975))
ROUNDING = 1e-6  # metrics are summed in float32
ENOUGH_DIFFERING = 5  # the usual rule for when a count is near enough to normal
LEAST_SPREAD = 0.25  # as a share of the standard error that one task at the further bound would give


def mean_interval(mean: float, standard_error: float, tasks: float) -> Interval | None:
    """Student's t."""
    if tasks < 2:
        return None
    half = float(stdtrit(tasks - 1, 0.975)) * standard_error
    return mean - half, mean + half


def interval_of_sample(values: Sequence[float]) -> tuple[float, Interval | None]:
    """The mean of independent figures, such as one for each seed. Equal ones give no interval."""
    mean = statistics.fmean(values)
    if max(values) - min(values) < ROUNDING:
        return mean, None
    return mean, mean_interval(mean, statistics.stdev(values) / math.sqrt(len(values)), len(values))


def rate_interval(rate: float, tasks: float) -> Interval:
    """Wilson's, which stays honest at 0% and 100%. With several plays a task it errs on the wide side."""
    spread = Z**2 / tasks
    half = math.sqrt(spread * rate * (1 - rate) + spread**2 / 4)
    return max(0, (rate + spread / 2 - half) / (1 + spread)), min(
        1, (rate + spread / 2 + half) / (1 + spread)
    )


def unseen_share(tasks: float) -> float:
    """The largest share of all tasks that a sample of this size may have missed altogether."""
    return rate_interval(0, tasks)[1]


def _with_unseen(mean: float, error: float, tasks: float, bounds: Interval) -> Interval | None:
    """Student's t, widened to allow that some tasks which were not played score at either bound."""
    ends = mean_interval(mean, error, tasks)
    low, high = (mean + _shift_towards(bound - mean, error**2 * (tasks - 1), tasks) for bound in bounds)
    return ends and (min(ends[0], low), max(ends[1], high))


def _shift_towards(distance: float, variance: float, tasks: float) -> float:
    """How far the mean moves, as scores at this distance are mixed in, before a score test tells the sample
    from the mixture. For scores of 0 and 1 that gives Wilson's interval.
    """
    if abs(distance) < ROUNDING:
        return 0.0
    ratio = variance / distance**2
    middle = Z**2 * (1 - ratio) / 2
    return distance * (middle + math.sqrt(middle**2 + (tasks + Z**2) * Z**2 * ratio)) / (tasks + Z**2)


def _score_interval(
    mean: float, error: float, tasks: float, differ: float, bounds: Interval
) -> Interval | None:
    """Where nearly all tasks tie, their spread says too little about those that were not played.

    The same holds where only something small tells them apart, such as a penalty for length.
    """
    is_narrow = error < LEAST_SPREAD * max(abs(bound - mean) for bound in bounds) / tasks
    if is_narrow or differ < min(ENOUGH_DIFFERING, tasks / 2):
        return _with_unseen(mean, error, tasks, bounds)
    return mean_interval(mean, error, tasks)


def _bounds(*scores: float) -> Interval:
    return min(0, *scores), max(1, *scores)


def paired_interval(
    first: Sequence[float], second: Sequence[float], clusters: Sequence[Hashable]
) -> Interval | None:
    """Of the second's mean less the first's."""
    gains = [other - one for one, other in zip(first, second, strict=True)]
    least, most = _bounds(*first, *second)
    return _score_interval(
        statistics.fmean(gains),
        standard_error(gains, clusters),
        len(set(clusters)),
        differing(gains, clusters),
        (least - most, most - least),
    )


def interval_of(row: Mapping[str, float], metric: str) -> Interval | None:
    """For a row's `…/return`, `…/success`, `…/pass@k` or `…/win_rate`. Older runs may give none."""
    prefix, _, name = metric.rpartition("/")
    if not (tasks := row.get(f"{prefix}/tasks_played")):
        return None
    mean, error = row[metric], row.get(f"{metric}_se", 0.0)
    clusters = row.get(f"{prefix}/clusters_played", tasks)
    if name == "win_rate":
        ends = _with_unseen(mean, error, clusters, (0, 1)) if f"{metric}_se" in row else None
        return ends and (max(0, ends[0]), min(1, ends[1]))
    if name == "return":
        differ = row.get(f"{prefix}/tasks_differing", clusters)
        bounds = _bounds(*(row.get(f"{metric}_{end}", mean) for end in ("min", "max")))
        return _score_interval(mean, error, clusters, differ, bounds)
    if clusters < tasks:  # as many independent tasks as would give that error (Korn and Graubard, 1998)
        widening = (float(stdtrit(max(1, clusters - 1), 0.975)) / Z) ** 2
        tasks = min(tasks, mean * (1 - mean) / error**2 / widening) if error > ROUNDING else clusters
    return rate_interval(mean, tasks)
