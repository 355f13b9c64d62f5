"""`play` with a hosted model or the user's class: many episodes at a time, and the figures of `test`."""

from contextlib import closing
from dataclasses import replace
from typing import Any

from datamodules.playground import Playground
from datamodules.playing.collector import collect
from datamodules.playing.game import Game
from datamodules.playing.hosted import HostedPlayer
from datamodules.playing.player import Player
from datamodules.playing.task import Task
from envs.errors import UserError, describe_fault, printable
from envs.hosted import Hosted
from envs.tasks.functions import resolved
from modules.training.metrics import EpochMetrics
from recipe.analysis.results import evaluation_table
from recipe.commands.saving import DemoFile


def hosted_player(
    url: str, model: str | None, extra_body: dict[str, Any] | None, playground: Playground
) -> Player:
    return HostedPlayer(Hosted(url, model, extra_body=extra_body), playground.options.stop_strings or ())


def own_player(path: str) -> Player:
    kind = resolved(path, "--player")
    if not (isinstance(kind, type) and issubclass(kind, Player) and kind.answer is not Player.answer):
        raise UserError(f"--player, {path}, must be a subclass of datamodules.Player that defines answer().")
    try:
        return kind()
    except Exception as error:
        raise UserError(f"--player: {path}() failed. {describe_fault(error)}") from error


def let_play(
    player: Player, tasks: list[Task], playground: Playground, at_once: int, file: DemoFile | None
) -> None:
    split = tasks[0].split

    def ended(game: Game) -> None:
        episode = game.episode
        outcome = (
            episode.error
            or f"{'success' if episode.success else 'no success'}, return {episode.total_reward:g}"
        )
        if file and file.add(game):
            outcome += ", saved"
        elif game.flaw:
            outcome += f"{', not saved' * bool(file)}. A reply {game.flaw}"
        print(printable(f"Task {episode.task!r}, in {len(episode.turns)} turns: {outcome}"), flush=True)

    rules = replace(playground.rules, reward_density="per_turn")
    pacing = replace(playground.pacing, parallel_episodes=at_once)
    with closing(player):
        episodes = collect(tasks, playground.pool(split), rules, player, pacing, ended=ended)
    metrics = EpochMetrics()
    metrics.episodes(split, episodes)
    print(f"\n{evaluation_table(metrics.compute(), split)}")
    if file:
        print(printable(f"\nSaved {file.saved} of {len(episodes)} episodes to {file.path}"))
