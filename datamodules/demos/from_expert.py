"""Demonstrations for SFT, from the environment's expert."""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from datamodules.episode import Episode
from datamodules.playing.collector import Pacing, Progress, collect
from datamodules.playing.game import Game
from datamodules.playing.player import Player
from datamodules.playing.rules import Rules
from datamodules.playing.task import Task
from datamodules.ranks import ALONE, Ranks
from datamodules.workers.pool import EnvPool
from envs.errors import EnvFault, UserError


class Expert(Player):
    """It knows more than the observation, so it lives in the episode's own instance."""

    def ask(self, game: Game) -> Future[str]:
        return game.pool.submit(game.env.expert)

    def _checked(self, answer: Any) -> str:
        if answer is None:
            raise EnvFault("expert() gave None: it knows no way to succeed from here")
        if not isinstance(answer, str):
            raise EnvFault(f"An action must be a string, not {type(answer).__name__}")
        return answer


def play_expert(
    tasks: Sequence[Task],
    pool: EnvPool,
    rules: Rules,
    pacing: Pacing,
    progress: Progress,
    ranks: Ranks = ALONE,
) -> list[Episode]:
    if not pool.traits().expert:
        raise UserError(
            f"{pool.traits().name} has no expert() to play demonstrations. "
            "Give data.demos a file, or set phases.sft_epochs=0."
        )
    episodes = collect(tasks, pool, rules, Expert(), pacing, progress, ranks)
    for episode in episodes:
        episode.spoilt |= episode.failed  # it is nothing to imitate
    return episodes
