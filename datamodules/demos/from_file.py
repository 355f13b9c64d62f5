"""Demonstrations for SFT, from a file."""

from collections.abc import Collection, Sequence
from pathlib import Path

from lightning.pytorch.utilities import rank_zero_warn

from datamodules.chat.arranging import one_call_each
from datamodules.chat.markers import SPELT, WRAPPED, Markers
from datamodules.chat.replies import THINK_END
from datamodules.demos.files import Conversation, read_conversations
from datamodules.demos.losses import warn_of_each
from datamodules.episode import Episode, Turn
from datamodules.playing.failures import require_some_play
from datamodules.playing.guard import Guard
from datamodules.playing.rules import Rules
from envs.base import Traits
from envs.errors import UserError
from envs.messages import Message, Tool, calls_of, ends_in_results, unanswered
from envs.tasks.questions import asked_in, loosely


def read_demos(
    path: Path, instructions: str, rules: Rules, tools: Sequence[Tool] = (), traits: Traits | None = None
) -> list[Episode]:
    """Rows without a system message get `instructions`, and those that name no tools get `tools`."""
    rows = read_conversations(path, rules.max_observation_chars, tools)
    markers = Markers(rules.chat)
    for row in rows:
        if markers.wrap(row.messages):
            raise UserError(f"{path}, {row.where}: a prompt {WRAPPED}")
    if rules.guard:
        rows = _without_held_out(path, rows, rules.guard, traits)
    episodes = [Episode(task=f"{path.name}:{row.place}", group=group) for group, row in enumerate(rows)]
    for episode, row in zip(episodes, rows, strict=True):
        system = instructions if row.system is None else row.system
        try:
            _add_turns(episode, system, row.messages, tools if row.tools is None else row.tools, rules)
        except UserError as error:
            raise UserError(f"{path}, {row.where}: {error}") from error
    weighted = [[one for one in row.messages if _is_trained(one)] for row in rows]
    if not any(weighted):
        raise UserError(f"Every reply in {path} is marked as not for training.")
    require_some_play(episodes, rules)
    faults = {
        "end with a message that has no reply, which is left out": [row.unanswered for row in rows],
        'have a "system" beside their messages, which is left out': [row.unread for row in rows],
        SPELT: [markers.are_in(row.messages) for row in rows],
        "have reasoning, which is left out, because this template's prompt closes the think block. Set "
        "data.chat_template_kwargs={enable_thinking: true} to train on it": [
            not rules.chat.form.allows_reasoning
            and any("reasoning_content" in one or THINK_END in one["content"] for one in replies)
            for replies in weighted
        ],
        "have an empty reply, which teaches the model to say nothing": [
            any(not _answer(one) and "tool_calls" not in one for one in replies) for replies in weighted
        ],
        "have text beside a call, which this template leaves out of the reply": [
            any("tool_calls" in one and _answer(one) and not rules.chat.calls.keeps_text for one in replies)
            for replies in weighted
        ],
        'have a call that this template writes just like another, such as one with 7 for "7"': [
            any(
                _reads_otherwise(turn, tools if row.tools is None else row.tools, rules) for turn in one.turns
            )
            for one, row in zip(episodes, rows, strict=True)
        ],
    }
    warn_of_each(episodes, faults)
    return episodes


def _without_held_out(
    path: Path, rows: list[Conversation], guard: Guard, training: Traits | None
) -> list[Conversation]:
    def holds_one(row: Conversation, allowed: Collection[str] = ()) -> bool:
        asking = [
            loosely(row.system or ""),
            *asked_in([one for one in row.messages if one["role"] == "user"]),
        ]
        return guard.is_quoted_in((text for text in asking if text not in allowed), asked_in(row.messages))

    suspects = list(filter(holds_one, rows))
    # A training task may quote a held-out one, as "sort 3 1 2 5" does "sort 3 1 2".
    indexes = [own.rows for _, own in training.leaves() if own.rows] if training and suspects else []
    own = {asked for index in indexes for _, asked in index.questions("train")} - guard.questions
    allowed = {text for asked in own if len(asked) == 1 for text in asked}
    barred = [row.place for row in suspects if holds_one(row, allowed)]
    if len(barred) == len(rows):
        raise UserError(
            f"Every demonstration in {path} holds a held-out task. Make them from training tasks."
        )
    if barred:
        rank_zero_warn(
            f"{len(barred)} of {len(rows)} demonstrations hold held-out tasks, and are not trained on. The "
            f"first is {f'{path.name}:{barred[0]}'!r}."
        )
    places = set(barred)
    return [row for row in rows if row.place not in places]


def _add_turns(
    episode: Episode, system: str, said: list[Message], tools: Sequence[Tool], rules: Rules
) -> None:
    chat, messages = rules.chat, [{"role": "system", "content": system}] * bool(system) + said
    calls_tools = bool(tools) or any("tool_calls" in one for one in messages)
    if calls_tools and not chat.calls.allows_several:
        messages = one_call_each(messages)
    sampled: dict[int, Turn] = {}
    for index, reply in enumerate(messages):
        if not _is_trained(reply):
            continue
        context_ids = chat.prompt_ids(messages[:index], tools, sampled.get)
        reply_ids = chat.message_ids(reply)
        if len(context_ids) + len(reply_ids) > rules.max_context_tokens:
            episode.end, episode.hit_context_limit = "truncated", True
            return
        heard, calls = unanswered(messages[:index]), calls_of(reply)
        text = chat.reply_text(reply_ids) if calls else reply["content"]
        action = text.rpartition(THINK_END)[2].strip() if calls_tools else rules.reply_format.parse(text)
        turn = Turn(
            "\n".join(one["content"] for one in heard), text, action or "", 0.0, context_ids, reply_ids
        )
        turn.malformed, turn.tool_calls = action is None, calls
        turn.sees_results = ends_in_results(heard)
        episode.add(turn)
        if not calls:  # a message with calls stays the template's to write, wherever it puts their text
            sampled[index] = turn


def _reads_otherwise(turn: Turn, tools: Sequence[Tool], rules: Rules) -> bool:
    if not (tools and turn.tool_calls) or rules.chat.calls.syntax.has_quotes:
        return False
    calls = rules.chat.calls.split(rules.chat.parse(turn.reply_ids).answer, tools)[1]
    return [call.arguments for call in calls] != [call["arguments"] for call in turn.tool_calls]


def _is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and "weight" not in message


def _answer(reply: Message) -> str:
    return reply["content"].rpartition(THINK_END)[2].strip()
