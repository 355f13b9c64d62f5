"""An episode in the terminal, and the person there as a player."""

import json
import textwrap
from collections.abc import Callable, Sequence

from datamodules.episode import Episode
from datamodules.playing.game import Game
from datamodules.playing.player import Player
from envs.errors import printable
from envs.messages import spell_call, tool_call, unanswered

ACTIONS_SHOWN = 30


class Person(Player):
    """Ctrl-D raises `EOFError`."""

    def move(self, games: Sequence[Game], resting: Sequence[Game] = ()) -> None:
        for game in games:
            _show_hints(game)
            action = ""
            while (line := input("... " if action else "you> ")).endswith("\\"):  # it has several lines
                action += line[:-1] + "\n"
            game.play(action + line)


def show_tools(game: Game) -> None:
    for tool in game.observation.tools:
        show("tool", json.dumps(tool["function"], ensure_ascii=False))


def play_out(game: Game, player: Player, name: str, value: Callable[[Episode], float] | None) -> None:
    """`value` is the critic's, of an episode's last turn."""
    episode = game.episode
    while not game.over:
        print(
            f"\n--- Turn {len(episode.turns) + 1}"
            + (f", value {value(game.with_open_turn()):.3f}" if value else "")
        )
        _show_observation(game)
        player.move([game])
        if not isinstance(player, Person):
            _show_reply(name, game)
        game.settle()
        if episode.end != "error":
            show("reward", f"{episode.turns[-1].reward:g}")
    if episode.end == "error":
        show("error", str(episode.error))
        return
    if episode.end == "truncated":
        _show_observation(game)
    elif episode.final_observation:
        show("observation", episode.final_observation)
    outcome = "Success" if episode.success else "No success"
    limit = " at data.max_context_tokens" * episode.hit_context_limit
    print(f"\n{outcome}: return {episode.total_reward:g}, {episode.end}{limit} in turn {len(episode.turns)}.")


def show(label: str, text: str) -> None:
    """Indented, so that no text can pass for one of the labels."""
    indented = textwrap.indent(printable(text), " " * 13, lambda line: True)
    print(f"{label:<13}{indented[13:]}", flush=True)


def _show_hints(game: Game) -> None:
    if actions := game.info.get("actions"):
        more = f" | and {len(actions) - ACTIONS_SHOWN} more" * (len(actions) > ACTIONS_SHOWN)
        show("actions", " | ".join(actions[:ACTIONS_SHOWN]) + more)
    if game.observation.tools and not game.episode.turns:
        example = {"content": "", "tool_calls": [tool_call("NAME", {"ARGUMENT": "VALUE"}, "c00000000")]}
        show("a call is", game.rules.chat.parse(game.rules.chat.message_ids(example)).answer)


def _show_observation(game: Game) -> None:
    for one in unanswered(game.conversation.latest.messages):
        text = one["content"][: game.rules.max_observation_chars]
        show("result" if one["role"] == "tool" else "observation", text)


def _show_reply(label: str, game: Game) -> None:
    if not (reply := game.conversation.latest.reply):
        return
    turn = game.episode.turns[-1]
    if turn.tool_calls and all(call["name"] for call in turn.tool_calls):
        for text in filter(None, (reply.message.get("reasoning_content"), reply.message["content"])):
            show(label, text)
    else:
        show(label, turn.reply)
    for call in turn.tool_calls:
        show("call", spell_call(call))
