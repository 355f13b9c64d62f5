"""One observation, from its prompt to its reply."""

import copy
from bisect import bisect_left
from dataclasses import replace
from functools import cached_property

import torch

from datamodules.chat.transcript import Transcript, digest
from datamodules.episode import Turn
from datamodules.playing.dialects import Dialect
from datamodules.sampling import Sample
from envs.messages import Message, Observation, Reply, calls_of, ends_in_results, tool_call

Answer = Sample | Message | str
"""The policy's tokens, another model's tidy message, or an action."""


class Exchange:
    def __init__(self, transcript: Transcript, dialect: Dialect, observation: Observation) -> None:
        self._transcript, self._dialect, self._chat = transcript, dialect, dialect.rules.chat
        self.observation = dialect.instructed(observation)
        self.messages = self.observation.messages  # with the reply, once it has one
        self.keys = transcript.keys(self.messages)
        self.reply: Reply | None = None

    @cached_property
    def context_ids(self) -> list[int]:
        """Empty if it is too long even to tokenise."""
        observation = self.observation
        if self._dialect.size(observation) > self._dialect.rules.max_observation_chars:
            return []
        ids = self._chat.prompt_ids(
            observation.messages, observation.tools, lambda place: self._transcript.turn_of(self.keys[place])
        )
        return ids + self._forced

    def goes_on(self) -> bool:
        """Whether its messages are an earlier observation and its reply, unchanged, and no other reply."""
        pairs = zip(reversed(self.messages), reversed(self.keys), strict=True)
        latest = next((key for one, key in pairs if one["role"] == "assistant"), None)
        return latest is not None and self._transcript.is_unchanged(latest)

    def answer(self, answer: Answer, is_last: bool = False) -> tuple[Turn, Reply]:
        if isinstance(answer, Sample):
            turn = self._sampled(answer)
            whole = replace(turn, reply_ids=self._forced + turn.reply_ids) if self._forced else turn
        else:
            turn = whole = self._written(answer)
        turn.cut_in_reasoning = self._chat.parse_turn(whole).is_cut
        reply = self._reply(whole, is_last, usage=(len(self.context_ids), len(turn.reply_ids)))
        self.reply = reply = self._dialect.read(reply, turn, isinstance(answer, Sample))
        turn.tool_calls, turn.sees_results = calls_of(reply.message), ends_in_results(self.messages)
        self.messages = [*self.messages, reply.message]
        self.keys = self._transcript.keys(self.messages)
        self._transcript.remember(self.keys[-1], whole)
        return turn, reply

    def otherwise(self, answer: Message | str) -> Turn:
        """The turn that another reply to the same prompt would have made. The conversation never hears it."""
        other = copy.copy(self)
        other._transcript, other.messages = Transcript(), self.observation.messages
        return other.answer(answer)[0]

    @cached_property
    def _forced(self) -> list[int]:
        """A call that is required is begun in the prompt, with no loss."""
        is_free = self.observation.tool_choice in ("auto", "none")
        return [] if is_free else self._chat.call_opening(self.observation.tool_name)

    def _sampled(self, sample: Sample) -> Turn:
        """As far as the observation's own limits allow. A sample's beginning is a sample too."""
        observation, chat = self.observation, self._chat
        ids = sample.token_ids[: observation.max_tokens]

        def has_stopped(last: int) -> bool:
            return observation.stop_in(chat.parse(self._forced + ids[: last + 1]).answer) is not None

        if observation.stop:
            ids = ids[: bisect_left(range(len(ids)), True, key=has_stopped) + 1]
        return self._turn(chat.reply_text(ids), ids, sample.logprobs[: len(ids)])

    def _written(self, answer: Message | str) -> Turn:
        """It begins its call itself, and is not cut: its writer counts other tokens."""
        chat, tools = self._chat, self.observation.tools
        self.context_ids = self.context_ids[: len(self.context_ids) - len(self._forced)]
        if isinstance(answer, str):
            text = self._dialect.spelt(answer)
            return self._turn(text, chat.typed_ids(text) if tools else chat.reply_ids(text), [])
        ids = chat.message_ids(answer)
        return self._turn(chat.reply_text(ids) if tools else answer["content"], ids, [])

    def _turn(self, text: str, ids: list[int], logprobs: list[float]) -> Turn:
        heard = str(self.observation)
        return Turn(heard, text, "", 0.0, self.context_ids, ids, sampled_logprobs=torch.tensor(logprobs))

    def _reply(self, turn: Turn, is_last: bool, usage: tuple[int, int]) -> Reply:
        """The turn as the message that a client gets."""
        observation, chat = self.observation, self._chat
        parsed = chat.parse_turn(turn)
        text = parsed.answer[: (stop := observation.stop_in(parsed.answer))]
        reads_calls = observation.tools and observation.tool_choice != "none"
        content, calls = chat.calls.split(text, observation.tools) if reads_calls else (text, [])
        message: Message = {"role": "assistant", "content": content}
        if parsed.reasoning.strip():
            message["reasoning_content"] = parsed.reasoning.strip()
        if calls:
            message["tool_calls"] = [
                tool_call(
                    call.name, call.arguments, digest(self.context_ids, turn.reply_ids, place).hex()[:9]
                )
                for place, call in enumerate(calls)
            ]
        is_cut = stop is None and turn.reply_ids[-1] not in chat.stop_token_ids
        return Reply(text, message, [call.fault for call in calls], is_cut, is_last, usage)
