"""An episode's history: all that its environment and its player have said to each other."""

import copy
from dataclasses import dataclass, field, replace
from typing import Any

from datamodules.chat.arranging import window
from datamodules.chat.transcript import Transcript
from datamodules.episode import Turn
from datamodules.playing.dialects import Dialect, TextDialect
from datamodules.playing.exchange import Answer, Exchange
from datamodules.playing.rules import Rules
from envs.messages import Action, Message, Observation, Tool, as_observation


@dataclass
class Line:
    """Messages that go on from each other. A game has one, and a program one for each history it keeps."""

    tools: list[Tool]
    messages: list[Message] = field(default_factory=list)
    replies: set[int] = field(default_factory=set)  # the places of the sound ones that were written here
    end: bytes = b""  # the key of the last

    def leads_to(self, exchange: Exchange) -> bool:
        length = len(self.messages)
        is_within = length < len(exchange.keys) and exchange.keys[length - 1].chain == self.end
        return is_within and self.tools == exchange.observation.tools

    def weighted(self) -> list[Message]:
        return [
            one | {"weight": 0} if one["role"] == "assistant" and index not in self.replies else one
            for index, one in enumerate(self.messages)
        ]


class Conversation:
    def __init__(self, rules: Rules, env_prompt: str, opening: str | Observation) -> None:
        self.dialect: Dialect = TextDialect(rules, env_prompt)
        self._rules, self._transcript = rules, Transcript()
        self._lines: list[Line] = []
        self._went_on: list[bool] = []
        self._open(opening, [], [])

    @property
    def instructions(self) -> str:
        return "".join(one["content"] for one in self.latest.messages[:1] if one["role"] == "system")

    def hear(self, given: str | Observation) -> None:
        self._open(given, self.latest.messages, self.latest.observation.tools)

    def shown(self) -> Observation:
        """The latest observation, with the messages that the policy's prompt keeps."""
        whole = self.latest.observation
        kept = window(whole.messages, self._rules.chat.history_turns, bool(whole.tools))
        return replace(whole, messages=[whole.messages[index] for index in kept])

    def answer(self, answer: Answer, is_last: bool) -> tuple[Turn, Action]:
        exchange, goes_on = self.latest, self.latest.goes_on()
        turn, reply = exchange.answer(answer, is_last)
        self._went_on.append(goes_on)
        self._said.append(reply.message)
        if not (line := next((one for one in self._lines if one.leads_to(exchange)), None)):
            self._lines.append(line := Line(exchange.observation.tools))
        line.messages += exchange.messages[len(line.messages) :]
        line.end = exchange.keys[-1].chain
        if all(call["name"] for call in turn.tool_calls):
            line.replies.add(len(line.messages) - 1)
        return turn, self.dialect.action(reply, turn)

    def messages(self) -> list[Message]:
        """As a reward gets them: the assistant's comes last, and is empty if the end came before it."""
        silence = [] if self.latest.reply else [{"role": "assistant", "content": ""}]
        return copy.deepcopy(self._said) + silence

    def metrics(self) -> dict[str, float]:
        later = self._went_on[1:]
        counts: dict[str, float] = {"continued_turns": sum(later), "own_context_turns": later.count(False)}
        return counts if self.dialect.may_rewrite_history else {}

    def demonstrations(self, usual_instructions: str) -> list[dict[str, Any]]:
        """A row for each line. A reply has weight only after the prompt that it answered."""
        return [
            self.dialect.demonstration(line.weighted(), line.tools, usual_instructions)
            for line in self._lines
        ]

    def _open(self, given: str | Observation, said: list[Message], tools: list[Tool]) -> None:
        if is_whole := isinstance(given, Observation):
            self.dialect = Dialect(self._rules, self.dialect.env_prompt)
        else:  # text goes on with what was said
            given = Observation(said + as_observation(given).messages, tools)
        self.latest = Exchange(self._transcript, self.dialect, given)
        self._rules.warn_of_overriding(self.latest.overridden)
        # An environment that keeps the messages knows nothing of data.system_prompt.
        self._said = list(given.messages if is_whole else self.latest.messages)
        if not is_whole:  # an episode outlives its game, and must not keep a text that is over the limit
            last = self._said[-1]
            self._said[-1] = last | {"content": last["content"][: self._rules.max_observation_chars]}
