"""Demonstrations for SFT, from the environment's expert or from a file."""

from collections.abc import Sequence
from pathlib import Path

from lightning.pytorch.utilities import rank_zero_warn

from datamodules.chat.replies import THINK_END
from datamodules.demo_file import Conversation, read_conversations
from datamodules.episode import Episode, Turn
from datamodules.playing.collector import Pacing, Progress, play_tasks, require_some_play
from datamodules.playing.game import Game, Rules, Task
from datamodules.playing.pool import EnvPool
from datamodules.ranks import ALONE, Ranks
from envs.errors import UserError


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

    def respond(games: list[Game], resting: list[Game]) -> None:
        for game, action in [(game, pool.start(game.env.expert)) for game in games]:
            with game.failing_alone():
                game.act(action())

    return play_tasks(tasks, pool, rules, respond, pacing, progress, ranks)


def read_demos(path: Path, instructions: str, rules: Rules) -> list[Episode]:
    """Rows without a system message get `instructions`."""
    rows = read_conversations(path, rules.max_observation_chars)
    episodes = [Episode(task=f"{path.name}:{row.place}", group=group) for group, row in enumerate(rows)]
    for episode, row in zip(episodes, rows, strict=True):
        _add_turns(episode, instructions if row.system is None else row.system, row, rules)
    require_some_play(episodes, rules)
    faults = {
        "end with a message that has no reply, which is left out": [row.unanswered for row in rows],
        'have "tool_calls" or a "system" outside their messages\' text, which is left out': [
            row.unread for row in rows
        ],
        "have reasoning, which is left out, because this template's prompt closes the think block. Set "
        "data.chat_template_kwargs={enable_thinking: true} to train on it": [
            not rules.chat.form.allows_reasoning
            and (any(row.reasonings) or any(THINK_END in reply for _, reply in row.exchanges))
            for row in rows
        ],
        "mark a reply as not for training, which is trained on all the same": [
            row.unweighted for row in rows
        ],
    }
    _warn(episodes, faults)
    return episodes


def warn_of_losses(episodes: list[Episode], rules: Rules) -> None:
    """Count the demonstrations that are dropped or cut, or that teach what no rollout could do."""
    faults = {
        "were dropped: not one turn fits data.max_context_tokens": [
            e.hit_context_limit and not e.turns for e in episodes
        ],
        "were cut at data.max_context_tokens": [e.hit_context_limit and bool(e.turns) for e in episodes],
        "were cut at the turn limit": [e.end == "truncated" and not e.hit_context_limit for e in episodes],
        "have a reply with no tagged action": [any(t.malformed for t in e.turns) for e in episodes],
        "have a reply longer than data.max_reply_tokens": [
            any(len(t.reply_ids) > rules.max_reply_tokens for t in e.turns) for e in episodes
        ],
    }
    _warn(episodes, faults)


def _warn(episodes: list[Episode], faults: dict[str, list[bool]]) -> None:
    for fault, found in faults.items():
        if any(found):
            first = episodes[found.index(True)].task
            rank_zero_warn(f"{sum(found)} of {len(episodes)} demonstrations {fault}. The first is {first!r}.")


def _add_turns(episode: Episode, system: str, row: Conversation, rules: Rules) -> None:
    for (observation, reply), reasoning in zip(row.exchanges, row.reasonings, strict=True):
        context_ids = rules.chat.context_ids(system, episode.turns, observation)
        reply_ids = rules.chat.reply_ids(reply, reasoning)
        if len(context_ids) + len(reply_ids) > rules.max_context_tokens:
            episode.end, episode.hit_context_limit = "truncated", True
            return
        action = rules.reply_format.parse(reply)
        episode.add(
            Turn(observation, reply, action or "", 0.0, context_ids, reply_ids, malformed=action is None)
        )
