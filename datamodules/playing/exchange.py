"""One observation, from its prompt to its reply."""

import copy
from bisect import bisect_left
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from datamodules.chat.transcript import Transcript, digest
from datamodules.chat.variants import chat_for, overridden
from datamodules.episode import Turn
from datamodules.grammar.matching import Constraint
from datamodules.grammar.replies import constraint_of
from datamodules.playing.dialects import Dialect
from datamodules.sampling import Prompt, Sample
from envs.messages import Message, Observation, Reply, calls_of, ends_in_results, tool_call

Answer = Sample | Message | str
"""The policy's tokens, another model's tidy message, or an action."""


class Exchange:
    def __init__(self, transcript: Transcript, dialect: Dialect, observation: Observation) -> None:
        self._transcript, self._dialect = transcript, dialect
        self._chat = chat_for(dialect.rules.chat, observation)
        self.overridden = overridden(self._chat, observation.settings)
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
        return self._chat.prompt_ids(observation.messages, observation.tools, self._turn_at) + self._forced

    @cached_property
    def constraint(self) -> Constraint | None:
        return constraint_of(self._chat, self.observation, self._forced)

    def prompt(self, seed: int) -> Prompt:
        return Prompt(self.context_ids, seed, self.constraint)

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
        reply = replace(self._reply(whole, answer), is_last=is_last)
        reply = replace(reply, usage=(len(self.context_ids), len(turn.reply_ids)))
        if has_spare_calls := len(reply.faults) > 1 and not self.observation.parallel_calls:
            first = reply.message | {"tool_calls": reply.message["tool_calls"][:1]}
            reply = replace(reply, message=first, faults=reply.faults[:1])
        self.reply = reply = self._dialect.read(reply, turn, isinstance(answer, Sample))
        turn.tool_calls, turn.sees_results = calls_of(reply.message), ends_in_results(self.messages)
        self.messages = [*self.messages, reply.message]
        self.keys = self._transcript.keys(self.messages)
        if not has_spare_calls:  # or later prompts would show calls that were never made
            self._transcript.remember(self.keys[-1], whole)
        return turn, reply

    def otherwise(self, answer: Message | str) -> Turn:
        """The turn that another reply to the same prompt would have made. The conversation never hears it."""
        other = copy.copy(self)
        other._transcript, other.messages = Transcript(), self.observation.messages
        return other.answer(answer)[0]

    def calls_spelt_by(self, turn: Turn) -> list[dict[str, Any]]:
        """Those that would run if the policy sampled its ids."""
        calls = calls_of(self._reply(turn, turn.reply).message)
        return calls if self.observation.parallel_calls else calls[:1]

    @cached_property
    def _forced(self) -> list[int]:
        """A call that is required, or a message to continue, is begun in the prompt, with no loss."""
        if self.observation.prefill:
            return self._chat.reply_opening(self.observation.prefill)
        is_free = self.observation.tool_choice in ("auto", "none")
        return [] if is_free else self._chat.call_opening(self.observation.tool_name)

    def _turn_at(self, place: int) -> Turn | None:
        """Under other variables of the template, its ids might parse as another reply."""
        turn = self._transcript.turn_of(self.keys[place])
        return turn if turn and self._chat.has_parsed(turn) else None

    def _sampled(self, sample: Sample) -> Turn:
        """As far as the observation's own limits allow. A sample's beginning is a sample too."""
        observation, chat = self.observation, self._chat
        ids = sample.token_ids[: observation.max_tokens]

        def has_stopped(last: int) -> bool:
            return observation.stop_in(chat.parse(self._forced + ids[: last + 1]).answer) is not None

        if observation.stop:
            ids = ids[: bisect_left(range(len(ids)), True, key=has_stopped) + 1]
        turn = self._turn(chat.reply_text(ids), ids, sample.logprobs[: len(ids)])
        turn.masks = sample.masks[: len(ids)]
        return turn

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

    def _reply(self, turn: Turn, answer: Answer) -> Reply:
        """The turn as the message that a client gets."""
        observation, chat = self.observation, self._chat
        parsed = chat.parse_turn(turn)
        text = parsed.answer[: (stop := observation.stop_in(parsed.answer))]
        reads_calls = observation.tools and observation.tool_choice != "none"
        content, calls = chat.calls.split(text, observation.tools) if reads_calls else (text, [])
        if content and isinstance(answer, Sample) and observation.schema is not None:
            content, calls = text, []  # a string in its JSON spells a call
        elif reads_calls and stop is None and isinstance(answer, dict) and "tool_calls" in answer:
            calls = chat.calls.as_made(calls_of(answer), observation.tools)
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
        ending = next((one for one in observation.stop if parsed.answer.startswith(one, len(text))), None)
        return Reply(text, message, [call.fault for call in calls], is_cut, stop=ending)
