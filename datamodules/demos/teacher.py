"""DAgger's labels (Ross and others, arXiv 1011.0686): what a teacher replies in the policy's own states."""

import asyncio
import json
import math
from collections import Counter
from concurrent.futures import as_completed
from dataclasses import dataclass, field
from typing import Any, Literal

from lightning.pytorch.utilities import rank_zero_warn

from datamodules.chat.transcript import digest
from datamodules.episode import Episode, Turn, turns_of
from datamodules.ledger import Ledger
from datamodules.playing.game import Game, Question
from datamodules.playing.player import checked_answer
from datamodules.playing.rules import Rules
from datamodules.ranks import Ranks
from envs.awaiting import begin
from envs.base import Traits
from envs.errors import EnvFault, UserError, describe_fault
from envs.hosted import Hosted
from envs.hosted_wire import flaw_in
from envs.messages import Message, Observation

AT_ONCE = 8  # questions to a hosted teacher

Place = tuple[int, int]  # an episode's group, which in DAgger is its own, and a turn's number


@dataclass
class Teacher:
    source: Literal["expert"] | Hosted
    max_labels: int
    max_failure_rate: float
    ledger: Ledger = field(default_factory=Ledger)
    usage: Counter[str] = field(default_factory=Counter)  # a hosted one's tokens, since they were last logged

    @property
    def kind(self) -> Literal["expert", "hosted"]:
        return "hosted" if isinstance(self.source, Hosted) else "expert"

    def check(self, traits: Traits) -> None:
        """Before SFT, so that a missing teacher costs no hours."""
        if isinstance(self.source, Hosted):
            self.source.connect()
        elif lacking := traits.without_expert or [traits.name] * (not traits.expert):
            raise UserError(
                f"{lacking[0]} has no expert() to teach DAgger. Make data.teacher an envs.Hosted, or set "
                "phases.dagger_epochs=0."
            )

    def close(self) -> None:
        if isinstance(self.source, Hosted):
            self.source.close()

    def label(self, episodes: list[Episode], games: list[Game], ranks: Ranks, share: float) -> None:
        """Give the turns of all ranks' `episodes` their lessons. `games` are this rank's.

        By the end of this epoch, a `share` of `max_labels` may be spent.
        """
        questions = {
            (game.task.group, number): question
            for game in games
            for number, question in enumerate(game.questions)
            if game.episode.trainable
        }
        if isinstance(self.source, Hosted):
            answers = self._of_hosted(self.source, questions, ranks, int(share * self.max_labels))
        else:
            answers = {place: _advice(question) for place, question in questions.items()}
        own = {
            place: _lesson(questions[place], answer, games[0].rules)
            for place, answer in answers.items()
            if answer is not None
        }
        lessons = dict(sorted(pair for part in ranks.exchange(own) for pair in part.items()))
        self._judge([lesson for lesson in lessons.values() if isinstance(lesson, str)], len(lessons))
        for episode in episodes:
            for number, turn in enumerate(episode.turns):
                if isinstance(lesson := lessons.get((episode.group, number)), Turn):
                    turn.take_lesson(lesson)
        if not any(turn.lesson for turn in turns_of(episodes)):
            cause = "expert() gave no advice" if self.kind == "expert" else "data.max_labels left no question"
            raise UserError(
                f"No turn of this DAgger epoch has a label: {next(iter(lessons.values()), cause)}."
            )

    def _of_hosted(
        self, hosted: Hosted, questions: dict[Place, Question], ranks: Ranks, most: int
    ) -> dict[Place, Any]:
        """The first rank asks for all, in the order of the episodes, so no state is asked about twice."""
        parts = ranks.exchange({place: question.shown for place, question in questions.items()})
        shown = dict(sorted(pair for part in parts for pair in part.items()))
        keys = {place: _key(hosted, observation) for place, observation in shown.items()}
        answers: dict[str, Any] = {}
        if ranks.index == 0:
            states = {keys[place]: shown[place] for place in shown}
            unpaid = self.ledger.unpaid(states)
            afforded, known = self.ledger.afford(states, most), self.ledger.answers
            if len(afforded) < len(states):
                rank_zero_warn(
                    f"data.max_labels={self.max_labels} is spread over DAgger's epochs, and leaves some "
                    "turns without a label. Raise it, or lower data.episodes_per_epoch."
                )
            faults = self._ask(hosted, {key: states[key] for key in afforded if key not in known})
            answers = {key: faults.get(key) or known[key] for key in afforded}
            for key in unpaid.intersection(afforded) - faults.keys():
                self.usage.update(known[key].get("usage", {}))  # an earlier release stored none
        answers = ranks.exchange(answers)[0]
        return {place: answers.get(keys[place]) for place in questions}

    def _ask(self, hosted: Hosted, new: dict[str, Observation]) -> dict[str, Any]:
        """Answers go into the ledger. Returns the faults."""
        places, faults = asyncio.Semaphore(AT_ONCE), dict[str, Any]()

        async def ask(observation: Observation) -> Message:
            async with places:
                return await hosted.answer(observation)

        asked = {begin(ask(observation)): key for key, observation in new.items()}
        try:
            for done in as_completed(asked):
                try:
                    self.ledger.add(asked[done], done.result())
                except EnvFault as fault:
                    faults[asked[done]] = EnvFault(str(fault))
                    self._stop_at(list(map(str, faults.values())), len(new))
        finally:
            for future in asked:
                future.cancel()
        return faults

    def _judge(self, faults: list[str], answered: int) -> None:
        self._stop_at(faults, answered)
        if faults:
            rank_zero_warn(
                f"The teacher failed on {len(faults)} of {answered} turns, which are not imitated. The "
                f"first: {faults[0]!r}"
            )

    def _stop_at(self, faults: list[str], total: int) -> None:
        if len(faults) > math.ceil(self.max_failure_rate * total):
            raise UserError(
                f"The teacher failed on {len(faults)} of {total} turns, more than data.max_failure_rate="
                f"{self.max_failure_rate:g} allows. The first: {faults[0]!r}"
            )


def _advice(question: Question) -> str | EnvFault | None:
    """None is the expert's word for a state from which nothing helps."""
    assert question.advice is not None
    if isinstance(error := question.advice.exception(), UserError):
        raise error
    if error:
        return EnvFault(describe_fault(error))
    if (action := question.advice.result()) is None or isinstance(action, str):
        return action
    return EnvFault(f"An action must be a string, not {type(action).__name__}")


def _lesson(question: Question, answer: str | Message | EnvFault, rules: Rules) -> Turn | str:
    """Or why there is none."""
    if isinstance(answer, EnvFault):
        return str(answer)
    if not isinstance(answer, str) and (flaw := flaw_in(answer)):
        return f"Its reply {flaw}"
    try:
        turn = question.exchange.otherwise(checked_answer(answer))
    except EnvFault as fault:
        return str(fault)
    if not (turn.action.strip() or turn.tool_calls or turn.malformed):
        return "Its reply was empty"
    spelt = question.exchange.calls_spelt_by(turn) if turn.tool_calls else []
    if turn.malformed or not all(call["name"] for call in (*turn.tool_calls, *spelt)):
        return f"Its reply holds no action that can be read: {turn.reply:.200}"
    if len(turn.reply_ids) > rules.max_reply_tokens:  # the policy would learn a reply that it cannot finish
        return f"Its reply has {len(turn.reply_ids)} tokens, over data.max_reply_tokens"
    if spelt != turn.tool_calls:
        rank_zero_warn(
            "The teacher made a call that this template writes just like another, such as one with 7 for "
            '"7". The policy learns that other call.'
        )
    return turn


def _key(hosted: Hosted, observation: Observation) -> str:
    """A call's id is left out, since it follows from the sampled tokens and is no part of the state."""
    messages = [
        {name: value for name, value in message.items() if name not in ("tool_call_id", "reasoning_content")}
        | {"tool_calls": [call["function"] for call in message.get("tool_calls", ())]}
        for message in observation.messages
    ]
    asked: list[Any] = [
        hosted.identity,
        messages,
        observation.tools,
        observation.tool_choice,
        observation.tool_name,
    ]
    if observation.stop or observation.max_tokens:
        asked += [list(observation.stop), observation.max_tokens]
    if not observation.parallel_calls:
        asked.append("one call")
    return digest(json.dumps(asked, sort_keys=True)).hex()
