"""`play`: episodes in the terminal, with the critic's value at each turn."""

import re
from pathlib import Path
from typing import Any

from datamodules.checks import require_non_negative, require_positive
from datamodules.demos.from_expert import Expert
from datamodules.episode import Episode
from datamodules.playing.game import Game
from datamodules.playing.player import Player
from datamodules.playing.task import Task, derive_seed
from datamodules.tasks.held_out import distinct_tasks, held_out_task
from envs.base import FIRST_TRAINING_SEED, Split
from envs.errors import UserError, printable
from recipe.build import Setup
from recipe.commands.saving import DemoFile
from recipe.commands.showing import Person, play_out, show, show_tools
from recipe.commands.teaching import hosted_player, let_play, own_player

SHOWN_PLAYERS = ("model", "expert", "human")


def play(
    setup: Setup,
    player: str = "model",
    episodes: int = 1,
    split: Split | None = None,
    first: int | None = None,
    save: str | None = None,
    player_model: str | None = None,
    only_successes: bool = False,
    at_once: int = 8,
    player_extra_body: dict[str, Any] | None = None,
) -> None:
    """Shows episodes, played by the model, by the expert, by you, by a hosted model or by a class of yours.

    Args:
        player: `model`, `expert`, `human`, the import path of a `datamodules.Player`, or the URL of an
            OpenAI-compatible server, whose key is read from OPENAI_API_KEY. As `human`, type an action at
            each turn; Ctrl-D leaves.
        episodes: How many tasks are played.
        split: Where the tasks come from; null is `val`, or `train` when saving.
        first: The number of the first task in its split; null is 0, or the next after those that are saved.
        save: A JSON Lines file for `data.demos`. Each episode is added as soon as it ends.
        player_model: The hosted model's name; null is the server's only one.
        only_successes: Saves no other episode.
        at_once: Episodes that a hosted model or your class plays at one time.
        player_extra_body: More fields for each request to the hosted model, such as `{temperature: 0}`.
    """
    require_positive("play", episodes=episodes, at_once=at_once)
    require_non_negative("play", first=first)
    is_hosted = player.startswith(("http://", "https://"))
    if not (is_hosted or player in SHOWN_PLAYERS or re.fullmatch(r"\w+([.:]\w+)+", player)):
        raise UserError(
            "--player must be model, expert, human, a URL that starts with http or a class's import path, "
            f"not {player}."
        )
    if (player_model or player_extra_body) and not is_hosted:
        raise UserError(f"--player_{'model' if player_model else 'extra_body'} needs --player=URL.")
    if only_successes and not save:
        raise UserError("--only_successes needs --save.")
    split = split or ("train" if save else "val")
    if save and split != "train":
        raise UserError(f"Demonstrations from the {split} split would leak into training. Use --split=train.")
    pool, rules, file = setup.data.playground.pool(split), setup.rules, None
    if save:
        setup.data.playground.guard_held_out_tasks(has_sft=False)
        usual = rules.instructions(pool.traits().system_prompt)
        file = DemoFile(Path(save).expanduser(), rules.max_observation_chars, usual, only_successes)
    first = (file.next_task if file else 0) if first is None else first
    if player in SHOWN_PLAYERS:
        _show_episodes(setup, player, split, range(first, first + episodes), file)
        return
    numbers = (
        range(first + episodes)
        if split == "train"
        else distinct_tasks(split, first + episodes, pool, rules, at_once)
    )
    if not (tasks := [_task(split, number, setup.data.seed) for number in numbers[first:]]):
        raise UserError(f"--first={first} is past the {split} split's last task.")
    playground = setup.data.playground
    guest = (
        hosted_player(player, player_model, player_extra_body, playground)
        if is_hosted
        else own_player(player)
    )
    let_play(guest, tasks, playground, at_once, file)


def _task(split: Split, number: int, seed: int) -> Task:
    if split == "train":
        return Task(split, FIRST_TRAINING_SEED + number, number, derive_seed(seed, number))
    return held_out_task(split, number, seed)  # with the draws of `validate` and `test`


def _show_episodes(setup: Setup, name: str, split: Split, numbers: range, file: DemoFile | None) -> None:
    playground, agent = setup.data.playground, setup.agent
    pool, instructions = playground.pool(split), ""
    if name == "expert" and not pool.traits().expert:
        raise UserError(f"{pool.traits().name} has no expert(). Use --player=model or --player=human.")
    if name == "model" or setup.config.checkpoint:
        setup.load_weights()
    player: Player = Expert() if name == "expert" else Person()
    if name == "model":
        player = playground.player(playground.options.temperature_in(split))

    def value(episode: Episode) -> float:
        assert agent.critic is not None
        turn = episode.turns[-1]
        [own] = agent.learner.state_values([turn.context_ids + turn.privileged_ids])
        return agent.critic.revised(episode, own)

    with player.session():
        for number in numbers:
            game = Game(pool, _task(split, number, setup.data.seed), playground.rules)
            game.settle()
            print(printable(f"\n=== Task {number} of {split}: {game.episode.task}"))
            if game.conversation.instructions != instructions:
                show("system", instructions := game.conversation.instructions)
            if number == numbers[0]:
                show_tools(game)
            try:
                play_out(game, player, name, value if agent.critic_has_learnt else None)
            except EOFError:
                print("\nLeft in mid-episode." + " This episode is not saved." * bool(file))
                return
            game.leave()
            if file and file.add(game):
                print(f"Saved to {file.path}")
            elif file and game.flaw:
                print(printable(f"Not saved. A reply {game.flaw}."))
