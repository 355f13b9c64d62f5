"""One episode against another of the same task, in both orders, so that a judge's favourite place cancels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from datamodules.episode import Episode, Verdict
from datamodules.judging.panel import Case, Panel
from envs.judge import Ranking
from envs.messages import Message


@dataclass(frozen=True)
class Entrant:
    """As much of an episode as a match needs."""

    task: str
    messages: list[Message]
    failed: bool
    spoilt: bool


def task_of(episode: Episode) -> dict[str, Any]:
    return {"task": episode.task} if episode.row is None else episode.row


def play_matches(
    panel: Panel,
    matches: Sequence[tuple[dict[str, Any], Entrant, Entrant]],
    progress: Callable[[float, int], None] = lambda done, total: None,
) -> list[Verdict]:
    """Each match is a task and two entrants, and its verdict is on the first.

    A failure loses. Where the judge failed, or either met a fault that was not its policy's, they tie.
    """
    cases = [
        Case(task, [one.messages for one in order])
        for task, own, other in matches
        if _needs_the_judge(own, other)
        for order in ((own, other), (other, own))
    ]
    rankings = iter(panel.rank(cases, progress))
    return [
        _verdict(next(rankings), next(rankings))
        if _needs_the_judge(own, other)
        else Verdict(win=0.5 if own.spoilt or other.spoilt else _share(other.failed, own.failed))
        for _, own, other in matches
    ]


def _needs_the_judge(own: Entrant, other: Entrant) -> bool:
    return not (own.failed or other.failed) and own.messages != other.messages


def _verdict(ahead: Ranking | str, behind: Ranking | str) -> Verdict:
    if isinstance(ahead, str) or isinstance(behind, str):
        return Verdict(win=0.5, fault=ahead if isinstance(ahead, str) else str(behind))
    first, second = _share(*ahead.scores), _share(*reversed(behind.scores))
    return Verdict(
        win=(first + second) / 2,
        orders=(first, second),
        reasons=tuple(filter(None, (ahead.reasons[0], behind.reasons[1]))),
        cut=ahead.cuts[0],
    )


def _share(own: float, other: float) -> float:
    return 0.5 if own == other else float(own > other)
