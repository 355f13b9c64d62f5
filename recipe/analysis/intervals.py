"""95% confidence intervals, and pass@k. The unit is a task: plays of one task are not independent."""

import math
import statistics
from collections.abc import Mapping, Sequence

from scipy.special import ndtri, stdtrit

Interval = tuple[float, float]


def mean_interval(mean: float, standard_error: float, tasks: float) -> Interval | None:
    """Student's t."""
    if tasks < 2:
        return None
    half = float(stdtrit(tasks - 1, 0.975)) * standard_error
    return mean - half, mean + half


def interval_of_sample(values: Sequence[float]) -> tuple[float, Interval | None]:
    """The mean of independent figures, such as one for each seed, and its interval."""
    mean, count = statistics.fmean(values), len(values)
    return mean, mean_interval(mean, statistics.stdev(values) / math.sqrt(count) if count > 1 else 0, count)


def rate_interval(rate: float, tasks: float) -> Interval:
    """Wilson's, which stays honest at 0% and 100%. With several plays a task it errs on the wide side."""
    spread = float(ndtri(0.975)) ** 2 / tasks
    half = math.sqrt(spread * rate * (1 - rate) + spread**2 / 4)
    return max(0, (rate + spread / 2 - half) / (1 + spread)), min(
        1, (rate + spread / 2 + half) / (1 + spread)
    )


def interval_of(row: Mapping[str, float], metric: str) -> Interval | None:
    """For a row's `…/return`, `…/success` or `…/win_rate`. Older runs logged too little for one."""
    prefix, _, name = metric.rpartition("/")
    if not (tasks := row.get(f"{prefix}/tasks_played")):
        return None
    clusters = row.get(f"{prefix}/clusters_played", tasks)
    if name == "win_rate":
        ends = (
            mean_interval(row[metric], row.get(f"{metric}_se", 0), clusters)
            if f"{metric}_se" in row
            else None
        )
        if row[metric] in (0, 1):  # which has no spread to go by
            return rate_interval(row[metric], clusters)
        return ends and (max(0, ends[0]), min(1, ends[1]))
    if name != "success":
        return mean_interval(row[metric], row[f"{prefix}/return_se"], clusters)
    if clusters < tasks:  # as many independent tasks as would give that error (Korn and Graubard, 1998)
        rate, error = row[metric], row[f"{prefix}/success_se"]
        widening = (float(stdtrit(max(1, clusters - 1), 0.975)) / float(ndtri(0.975))) ** 2
        tasks = min(tasks, rate * (1 - rate) / error**2 / widening) if error else clusters
    return rate_interval(row[metric], tasks)


def pass_at(k: int, plays: Sequence[bool]) -> float:
    """The chance that k of a task's plays, drawn without replacement, hold a success."""
    return 1 - math.comb(len(plays) - sum(plays), k) / math.comb(len(plays), k)
