"""Tasks with one `info["cluster"]`, such as the goals of one product, are not independent."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from statistics import fmean, mode


def standard_error(values: Sequence[float], clusters: Sequence[Hashable]) -> float:
    """Of the values' mean (Liang and Zeger, 1986). Where each is its own cluster, it is the usual one."""
    mean, residuals = fmean(values), defaultdict[Hashable, float](float)
    for value, cluster in zip(values, clusters, strict=True):
        residuals[cluster] += value - mean
    if (count := len(residuals)) < 2:
        return 0.0
    return math.sqrt(count / (count - 1) * sum(total**2 for total in residuals.values())) / len(values)


def differing(values: Sequence[float], clusters: Sequence[Hashable]) -> int:
    """How many clusters have a mean other than the commonest one. Only those give the standard error."""
    members = defaultdict(list)
    for value, cluster in zip(values, clusters, strict=True):
        members[cluster].append(value)
    means = [round(fmean(own), 9) for own in members.values()]
    return len(means) - means.count(mode(means))
