"""A run's judge: it pays training's groups, and sets held-out episodes against those from the start of RL."""

import json
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from itertools import islice
from typing import Any

from datamodules.episode import Episode, Verdict, score_failures
from datamodules.judging.matches import Entrant, play_matches, task_of
from datamodules.judging.panel import Case, Panel
from datamodules.options import DataOptions
from datamodules.playing.collector import Progress
from datamodules.playing.task import Task
from datamodules.ranks import Ranks
from envs.base import Traits
from envs.errors import UserError

ROWS_TRIED = 1000  # of each split, before a run


class Judging:
    """The first rank asks, and all take its verdicts."""

    def __init__(self, options: DataOptions) -> None:
        self.panel = Panel(options.judge, options.max_failure_rate, options.outage_timeout)
        self._penalties = options.format_penalty, options.context_penalty
        self.fixed: list[Entrant] = []  # one for each held-out episode
        self.keeps_fixed = True  # a checkpoint's; not where a resume changes what validation measures
        self.without_secrets: Callable[[str], str] = lambda line: line  # of JSON

    def check(self, environments: Iterable[Traits]) -> None:
        """Before SFT, so that a wrong URL, key or column costs no hours."""
        if not (hosted := self.panel.hosted):
            return
        for own in environments:
            for split in ("train", "val"):
                for row in islice(own.rows.rows(split), ROWS_TRIED) if own.rows else [{"task": ""}]:
                    hosted.rubric_for(row)
        hosted.connect()

    def pay(
        self, episodes: list[Episode], seed: str, has_critic: bool, ranks: Ranks, progress: Progress
    ) -> None:
        """Adds each score to its episode's last reward. The judge sees no failure, which earns the least."""
        groups = defaultdict(list)
        for episode in (one for one in episodes if one.turns and not one.failed):
            groups[episode.group].append(episode)
        for number, group in groups.items():
            random.Random(f"{seed} {number}").shuffle(group)
        cases = (
            Case(task_of(group[0]), [self.entrant(one).messages for one in group])
            for group in groups.values()
        )
        rankings = ranks.exchange([] if ranks.index else self.panel.rank(list(cases), progress))[0]
        for group, ranking in zip(groups.values(), rankings, strict=True):
            for place, episode in enumerate(group):
                if isinstance(ranking, str):
                    episode.verdict = Verdict(fault=ranking)
                    episode.spoilt |= has_critic  # which would take the missing score for a low one
                    continue
                score, reasons = ranking.scores[place], tuple(filter(None, [ranking.reasons[place]]))
                episode.verdict = Verdict(score, reasons=reasons, cut=ranking.cuts[place])
                episode.turns[-1].reward += score
                episode.final_context_ids = None  # a bootstrap from there would pay a score again
        score_failures(episodes)
        self._note_penalties(episodes)

    def begin_with(self, episodes: list[Episode], is_start_of_rl: bool) -> None:
        """For a policy that has had no RL. Against themselves, all tie."""
        self.fixed = list(map(self.entrant, episodes)) if is_start_of_rl else []
        for episode in episodes:
            episode.verdict = Verdict(win=0.5 if is_start_of_rl else None)
        self._note_penalties(episodes)

    def match(
        self,
        episodes: list[Episode],
        play_start: Callable[[], list[Episode]],
        ranks: Ranks,
        progress: Progress,
    ) -> None:
        """`play_start` has the policy from the start of RL play these tasks, if its episodes are not here."""
        if not self._has_fixed_for(episodes):
            self.fixed = list(map(self.entrant, play_start()))
            if not self._has_fixed_for(episodes):
                raise UserError("One seed gave two held-out tasks, so the judge has no episodes to pair.")
        pairs = zip(episodes, self.fixed, strict=True)
        matches = [(task_of(episode), self.entrant(episode), fixed) for episode, fixed in pairs]
        # An opponent that met a mishap would tie with every epoch, which says nothing.
        real = [match for match in matches if not match[2].spoilt]
        verdicts = iter(ranks.exchange([] if ranks.index else play_matches(self.panel, real, progress))[0])
        for episode, fixed in zip(episodes, self.fixed, strict=True):
            episode.verdict = Verdict() if fixed.spoilt else next(verdicts)
        self._note_penalties(episodes)

    def entrant(self, episode: Episode) -> Entrant:
        messages = json.loads(self.without_secrets(json.dumps(episode.messages)))
        return Entrant(episode.task, messages, episode.failed or episode.spoilt, episode.spoilt)

    def state_dict(self) -> dict[str, Any]:
        return {
            "fixed": json.dumps(list(map(asdict, self.fixed))),
            "ledger": self.panel.ledger.state_dict(),
            "was_working": self.panel.was_working,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.fixed = [Entrant(**one) for one in json.loads(state["fixed"]) if self.keeps_fixed]
        self.panel.ledger.load_state_dict(state["ledger"])
        self.panel.was_working = state["was_working"]

    def _has_fixed_for(self, episodes: list[Episode]) -> bool:
        """An episode whose reset failed may never have learnt its task's name."""
        return len(episodes) == len(self.fixed) and all(
            one.task == other.task or not (one.messages and other.messages)
            for one, other in zip(episodes, self.fixed, strict=True)
        )

    def _note_penalties(self, episodes: list[Episode]) -> None:
        for episode in episodes:
            if episode.verdict:
                malformed = sum(turn.malformed for turn in episode.turns)
                penalties = self._penalties[0] * malformed + self._penalties[1] * episode.hit_context_limit
                episode.verdict = replace(episode.verdict, penalties=penalties)


def require_whole_groups(tasks: Sequence[Task], earlier: Iterable[Episode]) -> None:
    """Of a strategy, since scores that the judge gave apart do not compare."""
    sizes = Counter(task.group for task in tasks)
    if 1 in sizes.values() or any(episode.group in sizes for episode in earlier):
        raise UserError(
            "data.judge compares the episodes of a group, so data.strategy must play each group in one call, "
            "with at least two episodes."
        )
