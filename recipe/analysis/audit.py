"""The audit of credit: what playing on from each turn really earns, beside the credit that it was given."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from tqdm import tqdm

from datamodules import RolloutDataModule
from datamodules.episode import Episode, Rollout
from datamodules.playing.collector import collect
from datamodules.playing.forks import fork
from datamodules.tasks.held_out import distinct_tasks, held_out_task
from envs.errors import UserError
from modules import Agent
from modules.algorithm.choices import Algorithm
from modules.algorithm.credit import Credit, units_of
from modules.algorithm.objectives import Level
from recipe.analysis.agreement import ceiling, correlation, correlation_interval, varies
from recipe.analysis.trust import verdict

KINDS = ("value", "advantage")
SPLITS = 20  # of the forks into halves; the ceiling from a single one is noisy itself
Figures = NDArray[np.float64]


@dataclass(frozen=True)
class Aim:
    """The return that an estimator aims at, which the forks must therefore measure."""

    credit: Credit
    step: Level  # the discount is applied once for each

    @classmethod
    def of(cls, algorithm: Algorithm) -> "Aim":
        credit = algorithm.credit
        if algorithm.has_critic:
            return cls(credit, algorithm.loss.level)
        return cls(credit if "gamma" in credit.function.wants else replace(credit, gamma=1.0), "turn")

    def to_go(self, episode: Episode, first: int = 0) -> Figures:
        """From the start of each turn, from the `first` on."""
        rest = replace(episode, turns=episode.turns[first:])
        units = torch.tensor(units_of(rest.turns, self.step))
        return self.credit.returns_to_go([rest], self.step)[units.cumsum(0) - units].numpy()

    def discounts(self, episode: Episode) -> Figures:
        """Over each turn."""
        return self.credit.gamma ** np.array(units_of(episode.turns, self.step), dtype=float)


@dataclass(frozen=True)
class Forked:
    """An episode with its credit. The other fields have an entry for each of its turns."""

    episode: Episode
    to_go: Figures
    discounts: Figures
    earned: list[Figures]  # by each of the turn's forks

    @property
    def cluster(self) -> Hashable:
        return self.episode.group if self.episode.cluster is None else self.episode.cluster

    def figures(self, earned: Sequence[Figures]) -> dict[str, Figures]:
        """A turn's forked advantage is its reward and the next forked value, discounted, less its own."""
        values = np.array([own.mean() for own in earned])
        worth = self.to_go + self.discounts * np.append((values - self.to_go)[1:], 0.0)
        return {"value": values, "advantage": worth - values}

    def halves(self, draws: np.random.Generator) -> list[dict[str, Figures]]:
        """The figures of two halves that share no fork, so that their noise is independent."""
        dealt = [draws.permutation(own)[: len(own) // 2 * 2] for own in self.earned]
        return [self.figures([own[half::2] for own in dealt]) for half in (0, 1)]


def audit(agent: Agent, data: RolloutDataModule, count: int, forks: int) -> dict[str, Any]:
    """What `credit.json` holds of it."""
    aim = Aim.of(agent.algorithm)
    forked = _play_and_fork(agent, data, aim, count, forks)
    turns = [row for one in forked for row in _rows(one, agent.has_critic)]
    clusters = [one.cluster for one in forked for _ in one.earned]
    pairs = {
        kind: ([turn[kind] for turn in turns], [turn[f"forked_{kind}"] for turn in turns])
        for kind in KINDS
        if turns[0][kind] is not None
    }
    return {
        **verdict(turns, clusters),
        "estimator": aim.credit.estimator,
        "gamma": aim.credit.gamma,
        "gamma_per": aim.step,
        "episodes": len(forked),
        "clusters": len(set(clusters)),
        "forks": forks,
        "correlations": dict.fromkeys(KINDS) | {kind: correlation(*pair) for kind, pair in pairs.items()},
        "intervals": dict.fromkeys(KINDS)
        | {kind: correlation_interval(*pair, clusters) for kind, pair in pairs.items()},
        "ceilings": ceilings(forked),
        "turns": turns,
    }


def ceilings(forked: Sequence[Forked]) -> dict[str, float | None]:
    """The correlations that true values and advantages would have with these forks' figures."""
    found: dict[str, float | None] = dict.fromkeys(KINDS)
    counts, draws = np.array([len(own) for one in forked for own in one.earned]), np.random.default_rng(0)
    if counts.min() < 2:
        return found
    noise_ratio = float((1 / (counts // 2)).sum() / (1 / counts).sum())  # 2, if all counts are even
    splits = [list(zip(*(one.halves(draws) for one in forked), strict=True)) for _ in range(SPLITS)]
    whole = [one.figures(one.earned) for one in forked]
    for kind in KINDS:
        if varies(_joined(whole, kind)):
            halves = [(_joined(first, kind), _joined(second, kind)) for first, second in splits]
            found[kind] = ceiling(halves, noise_ratio)
    return found


def _joined(episodes: Sequence[dict[str, Figures]], kind: str) -> Figures:
    return np.concatenate([figures[kind] for figures in episodes])


def _play_and_fork(agent: Agent, data: RolloutDataModule, aim: Aim, count: int, forks: int) -> list[Forked]:
    """In training's groups, at its temperature and with its rewards. One episode of each group is forked."""
    playground, options = data.playground, data.options
    rules = replace(playground.rules, pays_held_out_alike=True)
    indices = distinct_tasks("val", count, playground.val_pool, rules, playground.pacing.parallel_episodes)
    tasks = [
        held_out_task("val", index, data.seed, member)
        for index in indices
        for member in range(options.episodes_a_task)
    ]
    how = playground.val_pool, rules, playground.player(options.temperature), playground.pacing
    played = [pair for pair in zip(tasks, collect(tasks, *how), strict=True) if pair[1].trainable]
    groups = [own for index in indices if (own := [pair for pair in played if pair[0].group == index])]
    at_once = options.episodes_per_epoch // options.episodes_a_task
    for first in range(0, len(groups), at_once):
        _give_credit(agent, [episode for group in groups[first : first + at_once] for _, episode in group])
    chosen = [group[0] for group in groups]
    with tqdm(desc="forking", bar_format="{l_bar}{bar}| {elapsed}, {remaining} left", disable=None) as bar:

        def progress(done: float, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        by_turn = iter(fork(chosen, forks, *how, progress))
    forked = []
    for _, episode in chosen:
        earned = [
            np.array([aim.to_go(one, turn)[0] for one in next(by_turn)]) for turn in range(len(episode.turns))
        ]
        if min(map(len, earned)) >= min(2, forks):
            forked.append(Forked(episode, aim.to_go(episode), aim.discounts(episode), earned))
    if not forked:
        raise UserError("In every episode, the continuations from some turn failed.")
    return forked


def _give_credit(agent: Agent, episodes: list[Episode]) -> None:
    """As to one epoch's rollout, but with no KL penalty, which the forks do not pay."""
    agent.learner.score(episodes, Rollout(episodes, "critic_warmup"), trust_sampler=True)
    agent.learner.revise_values(episodes)
    agent.algorithm.credit.assign(episodes, agent.algorithm.loss.level)


def _rows(forked: Forked, has_critic: bool) -> Iterator[dict[str, Any]]:
    figures = forked.figures(forked.earned)
    for number, turn in enumerate(forked.episode.turns):
        yield {
            "task": forked.episode.task,
            "turn": number + 1,
            "value": turn.scores.values[0].item() if has_critic else None,
            "advantage": turn.credit.advantages[0].item(),
            **{f"forked_{kind}": figures[kind][number].item() for kind in KINDS},
        }
