"""`play`: episodes in the terminal, with the critic's value at each turn."""

import json
import textwrap
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Literal

import torch

from datamodules.chat import Chat
from datamodules.checks import require_non_negative, require_positive
from datamodules.demo_file import read_conversations
from datamodules.episode import Episode
from datamodules.playing.collector import derive_seed, next_prompt
from datamodules.playing.game import Game, Task
from datamodules.playing.held_out import held_out_task
from envs.base import FIRST_TRAINING_SEED, Split
from envs.errors import UserError, printable
from envs.messages import Message, spell_call, tool_call, unanswered
from recipe.commands.setup import Setup
from recipe.files import write_text

Player = Literal["model", "expert", "human"]
ACTIONS_SHOWN = 30


def play(
    setup: Setup,
    player: Player = "model",
    episodes: int = 1,
    split: Split | None = None,
    first: int | None = None,
    save: str | None = None,
) -> None:
    """Shows episodes, played by the model, by the expert or by you.

    Args:
        player: Who replies. As `human`, type an action at each turn; Ctrl-D leaves.
        episodes: How many tasks are played.
        split: Where the tasks come from; null is `val`, or `train` when saving.
        first: The number of the first task in its split; null is 0, or the rows that are saved already.
        save: A JSON Lines file for `data.demos`. Each episode is added as soon as it ends.
    """
    require_positive("play", episodes=episodes)
    require_non_negative("play", first=first)
    split = split or ("train" if save else "val")
    if save and split != "train":
        raise UserError(f"Demonstrations from the {split} split would leak into training. Use --split=train.")
    file = Path(save).expanduser() if save else None
    saved_rows = _open_demos(file, setup) if file else 0
    first = saved_rows if first is None else first
    pool = setup.data.train_pool if split == "train" else setup.data.val_pool
    if player == "expert" and not pool.traits().expert:
        raise UserError(f"{pool.traits().name} has no expert(). Use --player=model or --player=human.")
    usual_instructions = setup.rules.instructions(pool.traits().system_prompt)
    if player == "model" or setup.checkpoint:
        setup.load_weights()
    reply, shown = _replier(setup, player, split), ""
    with setup.agent.sampler.session() if player == "model" else nullcontext():
        for number in range(first, first + episodes):
            game = Game(pool, _task(split, number, setup.data.seed), setup.rules)
            game.settle()
            print(printable(f"\n=== Task {number} of {split}: {game.episode.task}"))
            if game.instructions != shown:
                _show("system", shown := game.instructions)
            for tool in getattr(game.observation, "tools", ()) if number == first else ():
                _show("tool", json.dumps(tool["function"], ensure_ascii=False))
            try:
                _play_out(game, setup, reply)
            except EOFError:
                print("\nLeft in mid-episode." + " This episode is not saved." * bool(file))
                return
            pool.give_back(game.env, broken=game.episode.end == "error")
            if file and game.episode.trainable:
                _append(file, game, None if shown == usual_instructions else shown)
                print(f"Saved to {file}")


def _task(split: Split, number: int, seed: int) -> Task:
    if split == "train":
        return Task(split, FIRST_TRAINING_SEED + number, number, derive_seed(seed, number))
    return held_out_task(split, number, seed)  # with the draws of `validate` and `test`


def _replier(setup: Setup, player: Player, split: Split) -> Callable[[Game], None]:
    data, rules = setup.data, setup.rules
    settings = data.sampling_settings(
        rules, data.options.temperature if split == "train" else data.val_temperature
    )

    def sampled(game: Game) -> None:
        [sample] = setup.agent.sampler.sample([next_prompt(game)], settings)
        game.play(sample.token_ids, sample.logprobs)
        _show_reply("model", game)

    def expert(game: Game) -> None:
        with game.failing_alone():
            game.act(game.env.expert())
            _show_reply("expert", game)

    def typed(game: Game) -> None:
        if actions := list(game.env_call.result()[-1].get("actions") or ()):
            more = f" | and {len(actions) - ACTIONS_SHOWN} more" * (len(actions) > ACTIONS_SHOWN)
            _show("actions", " | ".join(map(str, actions[:ACTIONS_SHOWN])) + more)
        if getattr(game.observation, "tools", None) and len(game.episode.turns) == 0:
            example = {"content": "", "tool_calls": [tool_call("NAME", {"ARGUMENT": "VALUE"}, "c00000000")]}
            _show("a call is", rules.chat.parse(rules.chat.message_ids(example)).answer)
        action = ""
        while (line := input("... " if action else "you> ")).endswith("\\"):  # an action of several lines
            action += line[:-1] + "\n"
        game.act(action + line)

    return {"model": sampled, "expert": expert, "human": typed}[player]


def _play_out(game: Game, setup: Setup, reply: Callable[[Game], None]) -> None:
    episode, head = game.episode, getattr(setup.agent, "value_head", None)
    while not game.over:
        title = f"\n--- Turn {len(episode.turns) + 1}"
        if head is not None and head.calibrated:
            with torch.no_grad():
                title += f", value {setup.agent.learner.scorer.state_values(head, [game.context_ids])[0]:.3f}"
        print(title)
        _show_observation(game)
        reply(game)
        game.settle()
        if episode.end != "error":
            _show("reward", f"{episode.turns[-1].reward:g}")
    if episode.end == "error":
        _show("error", str(episode.error))
        return
    if game.talk and episode.end == "truncated" and episode.turns and not game.talk.exchanges[-1].message:
        _show_observation(game)
    if episode.end == "terminated" and (closing := str(game.env_call.result()[0])):
        _show("observation", closing)
    outcome = "Success" if episode.success else "No success"
    limit = " at data.max_context_tokens" * episode.hit_context_limit
    print(f"\n{outcome}: return {episode.total_reward:g}, {episode.end}{limit} in turn {len(episode.turns)}.")


def _show_observation(game: Game) -> None:
    for one in unanswered(game.talk.exchanges[-1].messages) if game.talk else ():
        _show("result" if one["role"] == "tool" else "observation", one["content"])
    if not game.talk:
        _show("observation", game.observation)


def _show_reply(label: str, game: Game) -> None:
    turn = game.episode.turns[-1]
    if not (game.talk and turn.tool_calls and all(call["name"] for call in turn.tool_calls)):
        _show(label, turn.reply)
    elif message := game.talk.exchanges[-1].message:
        for text in filter(None, (message.get("reasoning_content"), message["content"])):
            _show(label, text)
    for call in turn.tool_calls:
        _show("call", spell_call(call))


def _show(label: str, text: str) -> None:
    """Indented, so that no text can pass for one of the labels."""
    indented = textwrap.indent(printable(text), " " * 13, lambda line: True)
    print(f"{label:<13}{indented[13:]}", flush=True)


def _open_demos(file: Path, setup: Setup) -> int:
    """The rows that it holds. A file that cannot take more is refused before anything is played."""
    if not file.exists():
        write_text(file, "")
    if file.is_file() and not file.read_bytes().strip():
        return 0
    rows = read_conversations(file, setup.rules.max_observation_chars)
    if "#" in rows[0].place:
        raise UserError(f"{file} is one JSON array. --save adds to a JSON Lines file.")
    return len(rows)


def _append(file: Path, game: Game, system: str | None) -> None:
    episode = game.episode
    facts = {"task": episode.task, "return": episode.total_reward, "success": episode.success}
    rows = (
        game.talk.demonstrations()
        if game.talk
        else [{"messages": _messages(episode, game.rules.chat, system)}]
    )
    earlier = file.read_text(encoding="utf-8").rstrip()
    write_text(file, "\n".join([earlier, *(json.dumps(facts | row) for row in rows), ""]).lstrip("\n"))


def _messages(episode: Episode, chat: Chat, system: str | None) -> list[Message]:
    messages = [] if system is None else [{"role": "system", "content": system}]
    for turn in episode.turns:
        reply = {"role": "assistant", "content": turn.reply}
        if len(turn.sampled_logprobs):  # the template's own markup is no part of a message
            parsed = chat.parse(turn.reply_ids)
            reply |= {"content": parsed.answer} | (
                {"reasoning_content": parsed.reasoning} if parsed.reasoning else {}
            )
        messages += [{"role": "user", "content": turn.observation}, reply]
    return messages
