"""From a conversation to the token ids of its next prompt, and from a message to those of a reply."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from datetime import date
from typing import Any
from weakref import WeakKeyDictionary

from lightning.pytorch.utilities import rank_zero_warn
from transformers import PreTrainedTokenizerBase

from datamodules.chat.arranging import window
from datamodules.chat.calls import CallForm, spoken
from datamodules.chat.form import Parsed, ReplyForm
from datamodules.chat.layout import Layout, plain_name
from datamodules.chat.splicing import Marked, Sampled, Splicer
from datamodules.chat.template import Template, message
from datamodules.episode import Turn
from datamodules.token_ids import shared_prefix
from envs.messages import Message, Tool


class Chat:
    """One model's chat template, with the rule for how much history a prompt keeps."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        history_turns: int | None = None,
        template_kwargs: dict[str, Any] | None = None,
        today: date | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        self.history_turns = history_turns
        self.template_kwargs = template_kwargs or {}
        self.today = today or date.today()
        self._template = Template(tokenizer, self.template_kwargs, self.today)
        self.form = ReplyForm(self._template, tokenizer)
        self._calls = calls = CallForm(self._template, self.form, tokenizer)
        self.has_met_tools = False
        self.end_of_turn = self.form.end_of_turn
        self.stop_token_ids = self.form.stop_token_ids | ({calls.end_of_call} if calls.works else set())
        self._splicer = Splicer(tokenizer, self._template)
        self._encoding = self._splicer.encoding
        self._layout = Layout(self._template, self.form, self._splicer, lambda: self.calls)
        self._replies: WeakKeyDictionary[Turn, Sampled] = WeakKeyDictionary()

    @property
    def calls(self) -> CallForm:
        """For a conversation with tools."""
        if not self._calls.works:
            self._template.refuse("it shows no tool call or result, in its own form or in ours")
        if self._calls.knows_tools and not self._calls.is_own and not self.has_met_tools:
            rank_zero_warn(
                "This chat template's own form of tool calls cannot be parsed, so the model is taught ours. "
                "Its export has a template for that, and a server needs the `hermes` parser."
            )
        self.has_met_tools = True
        return self._calls

    def tokenizer_changes(self) -> dict[str, Any]:
        """What a saved tokenizer needs, to prompt with tools and to parse calls as this run did."""
        changes: dict[str, Any] = {}
        if self.has_met_tools and self._template.tool_form:
            changes["chat_template"] = self._template.tool_form + self._template.source()
        if self.has_met_tools and not (
            self.calls.is_own and getattr(self.tokenizer, "response_template", None)
        ):
            stops = [self.decode([token]) for token in sorted(self.stop_token_ids)]
            changes["response_template"] = self.calls.response_template(stops)
        return changes

    def context_ids(self, system_prompt: str, history: Sequence[Turn], observation: str) -> list[int]:
        """The prompt that asks for a reply to `observation`."""
        messages, sampled = [message("system", system_prompt)] * bool(system_prompt), {}
        for turn in history:
            sampled[len(messages) + 1] = turn
            messages += [message("user", turn.observation), message("assistant", "")]
        return self.prompt_ids([*messages, message("user", observation)], (), sampled.get)

    def prompt_ids(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        sampled: Callable[[int], Turn | None] = lambda place: None,
    ) -> list[int]:
        """The prompt after tidy messages. `sampled` gives the turn that wrote one of them, by its place."""
        kept = window(messages, self.history_turns, bool(tools))
        turns = ((messages[index], sampled(index)) for index in kept)
        marked: Marked = []
        text = self._layout.text(
            [(one, self._reply_of(turn) if turn else None) for one, turn in turns], tools, marked
        )
        return self._splicer.ids_of(text, marked, is_first=True)

    def reply_ids(self, reply: str, reasoning: str = "") -> list[int]:
        """A demonstrated reply as the model should sample it."""
        return self.message_ids({"content": reply, "reasoning_content": reasoning})

    def message_ids(self, reply: Message) -> list[int]:
        """Likewise for a message, which may have calls."""
        marked: Marked = []
        text = self._splicer.as_text(reply["content"], marked, True)
        reasoning = self._splicer.as_text(reply.get("reasoning_content", ""), marked)
        if calls := self._layout.spoken_calls(reply, marked):
            first, rest = (calls, []) if self.calls.allows_several else (calls[:1], calls[1:])
            text = self.calls.target(text, reasoning, first)
            text += "".join(f"; {self.calls.spelled([call])}" for call in rest)  # as Llama writes several
        else:
            text = self.form.target(text, reasoning)
        return [*self._continuation(text, marked), self.calls.end_of_call if calls else self.end_of_turn]

    def call_opening(self, name: str | None) -> list[int]:
        """A reply's first ids, as far as a call's name, and with that name if one is given."""
        spelt = plain_name(name) if name else "Q"
        text = self.calls.target("", "", [spoken(spelt, {}, "c00000000")])
        probe = self.calls.target("", "", [spoken("\u2603", {}, "c00000000")])
        ids, start = self._continuation(text, []), probe.index("\u2603")
        # Where nothing closes a name, the token after it would decide that there are no arguments.
        fuller = self._continuation(self.calls.target("", "", [spoken(spelt, {"a": 1}, "c00000000")]), [])
        ids = ids[: shared_prefix(ids, fuller)]
        ends = [len(self._encoding.decode_continuing(ids[:count])) for count in range(len(ids) + 1)]
        return ids[: bisect_right(ends, start + len(spelt)) if name else bisect_right(ends, start) - 1]

    def typed_ids(self, reply: str) -> list[int]:
        """A reply whose text may spell calls, in the template's own markup."""
        text, calls = self.calls.split(reply, ())
        return (
            [*self._continuation(self.form.target(reply), []), self.calls.end_of_call]
            if calls
            else self.reply_ids(text)
        )

    def reply_text(self, reply_ids: list[int]) -> str:
        return self.decode(self._without_stop(reply_ids))

    def parse(self, reply_ids: list[int]) -> Parsed:
        return self.form.parse(self._encoding.decode_continuing(self._without_stop(reply_ids)))

    def parse_turn(self, turn: Turn) -> Parsed:
        """Once, for it and for the prompts that follow it."""
        return self._reply_of(turn).parsed

    def has_parsed(self, turn: Turn) -> bool:
        return turn in self._replies

    def reply_opening(self, text: str) -> list[int]:
        """The first ids of a reply that begins with this text."""
        marked: Marked = []
        return self._continuation(self.form.head + self._splicer.as_text(text, marked), marked)

    def literal(self, text: str) -> list[int]:
        return self._encoding.literal(text)

    def decode(self, ids: list[int]) -> str:
        return self._encoding.decode(ids)

    def _without_stop(self, reply_ids: list[int]) -> list[int]:
        # The template closes every turn itself, whether the model did or not.
        return reply_ids[:-1] if reply_ids[-1] in self.stop_token_ids else reply_ids

    def _reply_of(self, turn: Turn) -> Sampled:
        ids = self._without_stop(turn.reply_ids)
        if (reply := self._replies.get(turn)) is None or reply.ids != ids:
            reply = self._replies[turn] = Sampled(list(ids), self.parse(turn.reply_ids))
        return reply

    def _continuation(self, text: str, marked: Marked) -> list[int]:
        return (
            self._splicer.ids_of(text, marked, is_first=False)
            if marked
            else self._encoding.after(self.form.cue, text)
        )
