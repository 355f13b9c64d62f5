"""What verdicts add to a row of metrics: the win rate, and the signs that a judge is being gamed."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean

from datamodules.episode import Episode, Verdict
from envs.clusters import standard_error

ROUNDING = 1e-6

Judged = list[tuple[Episode, Verdict]]


def judge_figures(episodes: list[Episode]) -> dict[str, float]:
    """One that the verdicts cannot give is left out."""
    judged = [(episode, episode.verdict) for episode in episodes if episode.verdict]
    if not judged:
        return {}
    is_rewarded = any(
        one.success or abs(_real_reward(one, v)) > ROUNDING for one, v in judged if not one.failed
    )
    return {
        "judge_only": not is_rewarded,
        "judge_cuts": sum(verdict.cut for _, verdict in judged),
        "judge_failures": len({episode.group for episode, verdict in judged if verdict.fault}),
        **dict(_of_scores([pair for pair in judged if pair[1].score is not None])),
        **dict(_of_matches([pair for pair in judged if pair[1].win is not None])),
    }


def _of_scores(scored: Judged) -> Iterator[tuple[str, float]]:
    """Within groups, since a score says nothing beyond its own."""
    if not scored:
        return
    yield "judge_score", fmean(verdict.score or 0 for _, verdict in scored)
    scores, lengths, agreements = list[float](), list[float](), list[float]()
    for group in _groups(scored):
        own = [verdict.score or 0 for _, verdict in group]
        scores += _centred(own)
        lengths += _centred([episode.reply_tokens for episode, _ in group])
        rewards = [_real_reward(*pair) for pair in group]
        for (score, reward), (other, other_reward) in itertools.combinations(
            zip(own, rewards, strict=True), 2
        ):
            if abs(reward - other_reward) > ROUNDING:
                agreements.append(0.5 if score == other else (score > other) == (reward > other_reward))
    if any(scores) and any(lengths):
        yield "judge_length_correlation", statistics.correlation(scores, lengths)
    if agreements:
        yield "judge_agreement", fmean(agreements)


def _of_matches(matched: Judged) -> Iterator[tuple[str, float]]:
    if not matched:
        return
    tasks = _groups(matched)
    rates = [fmean(verdict.win or 0 for _, verdict in plays) for plays in tasks]
    clusters = [first.group if first.cluster is None else first.cluster for (first, _), *_ in tasks]
    yield "win_rate", fmean(verdict.win or 0 for _, verdict in matched)
    yield "win_rate_se", standard_error(rates, clusters)
    if orders := [verdict.orders for _, verdict in matched if verdict.orders]:
        yield "judge_order_disagreement", fmean(first != second for first, second in orders)


def _real_reward(episode: Episode, verdict: Verdict) -> float:
    """From the environment and from callbacks."""
    return episode.total_reward - (verdict.score or 0) + verdict.penalties


def _groups(judged: Judged) -> list[Judged]:
    groups = defaultdict(list)
    for pair in judged:
        groups[pair[0].group].append(pair)
    return list(groups.values())


def _centred(values: list[float]) -> list[float]:
    mean = statistics.mean(values)  # exact, so that equal values give 0
    return [value - mean for value in values]
