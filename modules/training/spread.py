"""How played episodes spread: what their intervals need, and pass@k."""

import math
from collections.abc import Sequence
from statistics import fmean, pstdev

from datamodules.episode import Episode
from envs.clusters import differing, standard_error
from modules.algorithm.credit import groups_of


def spread_figures(episodes: list[Episode]) -> dict[str, float]:
    """An interval's unit is a cluster where the environment names one, and else a task."""
    plays = groups_of(episodes)
    clusters = [own[0].group if own[0].cluster is None else own[0].cluster for own in plays]
    returns = [episode.total_reward for episode in episodes]
    means = [fmean(episode.total_reward for episode in own) for own in plays]
    passes = _passes([[episode.success for episode in own] for own in plays])
    figures = {
        "episodes_played": len(episodes),
        "tasks_played": len(plays),
        "tasks_differing": differing(means, clusters),
        "return_min": min(returns),
        "return_max": max(returns),
        "return_std": pstdev(returns),
        "return_se": standard_error(means, clusters),
        **{name: fmean(rates) for name, rates in passes.items()},
    }
    if any(episode.cluster is not None for episode in episodes):
        rates = passes | {"success": [fmean(episode.success for episode in own) for own in plays]}
        figures["clusters_played"] = len(set(clusters))
        figures |= {f"{name}_se": standard_error(own, clusters) for name, own in rates.items()}
    return figures


def _passes(tasks: list[list[bool]]) -> dict[str, list[float]]:
    """Each task's pass@k, for the powers of two and the group's size. pass@1 is `success`."""
    most = max(map(len, tasks))
    sizes = ({2**power for power in range(most.bit_length())} | {most}) - {1}
    return {f"pass@{k}": [pass_at(k, plays) for plays in tasks] for k in sizes}


def pass_at(k: int, plays: Sequence[bool]) -> float:
    """The chance that k of a task's plays, drawn without replacement, hold a success. Fewer are all drawn."""
    drawn = min(k, len(plays))
    return 1 - math.comb(len(plays) - sum(plays), drawn) / math.comb(len(plays), drawn)
