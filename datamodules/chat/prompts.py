"""From a history of turns to the token ids of the next prompt.

The chat template decides the layout, but never sees an answer: it gets a marker, and the sampled ids take the
marker's place, for as far around it as the template has kept the reply's text.
"""

import re
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from typing import Any
from weakref import WeakKeyDictionary

from lightning.pytorch.utilities import rank_zero_warn
from transformers import PreTrainedTokenizerBase

from datamodules.chat.arranging import alternating, one_call_each, window
from datamodules.chat.calls import CallForm, Spoken, spoken
from datamodules.chat.encoding import Encoding
from datamodules.chat.form import Parsed, ReplyForm
from datamodules.chat.replies import THINK_END, THINK_START
from datamodules.chat.template import ANSWERED, ASKED, ASKED_AGAIN, CLOSE, OPEN, Template, message
from datamodules.episode import Turn
from datamodules.token_ids import shared_prefix
from envs.messages import Message, Tool, calls_of

_MARKER = re.compile(f"{OPEN}([0-9]+){CLOSE}")
_ANSWER = OPEN + CLOSE
_STAND_IN = {"a": OPEN * 2}  # the arguments of a call whose place the sampled ids will take


@dataclass
class _Reply:
    ids: list[int]  # without the token that ended it
    parsed: Parsed
    stretches: dict[tuple[int, int], tuple[list[int], int, int]] = field(default_factory=dict)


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
        added = tokenizer.added_tokens_decoder.values()
        reserved = [*(token.content for token in added if token.special), OPEN, CLOSE]
        markup, source = self._unspecial_markup(), self._template.tool_form + str(tokenizer.chat_template)
        of_calls = [
            t.content for t in added if not t.special and t.content[0] in "<[" and t.content in source
        ]
        self._encoding = Encoding(tokenizer, markup + of_calls)
        self._reserved = _any_of(reserved + markup)
        self._reserved_beside_tools = _any_of(reserved + markup + of_calls)
        self._replies: WeakKeyDictionary[Turn, _Reply] = WeakKeyDictionary()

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

    def template_to_save(self) -> str | None:
        """With our form of tools, where the model has been prompted with it."""
        own = self._template
        return own.tool_form + own.source() if self.has_met_tools and own.tool_form else None

    def response_template(self) -> dict[str, Any] | None:
        """With which transformers' `parse_response` finds the calls, where the model has made any."""
        if not self.has_met_tools or (
            self.calls.is_own and getattr(self.tokenizer, "response_template", None)
        ):
            return None
        stops = [self.decode([token]) for token in sorted(self.stop_token_ids)]
        fields = {"content": {"close": stops}, "tool_calls": self.calls.syntax.field}
        fields["reasoning_content"] = {"open": THINK_START, "close": THINK_END}
        anchor = self.form.cue.partition(THINK_START)[0].strip()
        return {"defaults": {"role": "assistant"}, "start_anchor": anchor or "\0", "fields": fields}

    def tokenizer_changes(self) -> dict[str, Any]:
        """What a saved tokenizer needs beside its own, to prompt and parse as this run did."""
        changes = {"chat_template": self.template_to_save(), "response_template": self.response_template()}
        return {name: value for name, value in changes.items() if value}

    def context_ids(self, system_prompt: str, history: Sequence[Turn], observation: str) -> list[int]:
        """The prompt that asks for a reply to `observation`."""
        if self.history_turns is not None:
            history = history[max(0, len(history) - self.history_turns) :]
        messages, sampled = [message("system", system_prompt)] * bool(system_prompt), {}
        for turn in history:
            sampled[len(messages) + 1] = turn
            messages += [message("user", turn.observation), message("assistant", "")]
        return self.prompt_ids([*messages, message("user", observation)], (), sampled)

    def prompt_ids(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        sampled: Mapping[int, Turn] | None = None,
    ) -> list[int]:
        """The prompt after tidy messages. `sampled` has the turns that wrote some of them, by place."""
        marked: list[str | _Reply] = []
        stand_ins: list[tuple[str, str]] = []
        laid_out: list[Message] = []
        has_tools = bool(tools) or any("tool_calls" in one or one["role"] == "tool" for one in messages)
        for index in window(messages, self.history_turns, has_tools):
            if turn := (sampled or {}).get(index):
                laid_out.append(self._sampled(messages[index], self._reply_of(turn), marked, stand_ins))
            else:
                laid_out.append(self._written(messages[index], marked, has_tools, is_first=not laid_out))
        if (
            laid_out
            and laid_out[0]["role"] == "system"
            and not self._template.has_system_role
            and not has_tools
        ):
            system = laid_out.pop(0)["content"]
            opening = [laid_out.pop(0)["content"]] if laid_out and laid_out[0]["role"] == "user" else []
            laid_out.insert(0, message("user", "\n\n".join([system, *opening])))
        if has_tools and not self.calls.allows_several:
            laid_out = one_call_each(laid_out)
        text = self._render(laid_out, self._hidden_in(list(tools), marked))
        for spelled, marker in stand_ins:
            if spelled not in text:
                self._template.refuse("it writes an earlier call otherwise than the latest")
            text = text.replace(spelled, marker, 1)
        return self._ids_of(text, marked, is_first=True)

    def reply_ids(self, reply: str, reasoning: str = "") -> list[int]:
        """A demonstrated reply as the model should sample it."""
        return self.message_ids({"content": reply, "reasoning_content": reasoning})

    def message_ids(self, reply: Message) -> list[int]:
        """Likewise for a message, which may have calls."""
        marked: list[str | _Reply] = []
        text = self._as_text(reply["content"], marked, True)
        reasoning = self._as_text(reply.get("reasoning_content", ""), marked)
        if calls := self._spoken(reply, marked):
            if self.calls.allows_several:
                text = self.calls.target(text, reasoning, calls)
            else:
                text = "; ".join(
                    [
                        self.calls.target(text, reasoning, calls[:1]),
                        *(self.calls.spelled([call]) for call in calls[1:]),
                    ]
                )
        else:
            text = self.form.target(text, reasoning)
        return [*self._continuation(text, marked), self.calls.end_of_call if calls else self.end_of_turn]

    def call_opening(self, name: str | None) -> list[int]:
        """A reply's first ids, as far as a call's name, and with that name if one is given."""
        spelt = _plain_name(name) if name else "Q"
        text = self.calls.target("", "", [spoken(spelt, {}, "c00000000")])
        probe = self.calls.target("", "", [spoken("\u2603", {}, "c00000000")])
        ids, start = self._continuation(text, []), probe.index("\u2603")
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

    def decode(self, ids: list[int]) -> str:
        return self._encoding.decode(ids)

    def _without_stop(self, reply_ids: list[int]) -> list[int]:
        # The template closes every turn itself, whether the model did or not.
        return reply_ids[:-1] if reply_ids[-1] in self.stop_token_ids else reply_ids

    def _reply_of(self, turn: Turn) -> _Reply:
        ids = self._without_stop(turn.reply_ids)
        if turn not in self._replies or self._replies[turn].ids != ids:
            self._replies[turn] = _Reply(list(ids), self.parse(turn.reply_ids))
        return self._replies[turn]

    def _continuation(self, text: str, marked: list[str | _Reply]) -> list[int]:
        return (
            self._ids_of(text, marked, is_first=False)
            if marked
            else self._encoding.after(self.form.cue, text)
        )

    def _sampled(
        self, given: Message, reply: _Reply, marked: list[str | _Reply], stand_ins: list[tuple[str, str]]
    ) -> Message:
        content, reasoning = self.form.remembered(reply.parsed, _ANSWER)
        before, _, after = content.rpartition(_ANSWER)
        before, reasoning = self._as_text(before, marked, True), self._as_text(reasoning, marked)
        if "tool_calls" not in given:
            return message("assistant", before + _mark(reply, marked) + after, reasoning)
        # The template lays out a result by its call, so it must see one.
        calls = [
            spoken(_plain_name(call["function"]["name"]), _STAND_IN, _plain_name(call["id"]))
            for call in given["tool_calls"][: None if self.calls.allows_several else 1]
        ]
        stand_ins.append((self.calls.spelled(calls), _mark(reply, marked)))
        return message("assistant", before, reasoning) | {"tool_calls": calls}

    def _written(
        self, given: Message, marked: list[str | _Reply], has_tools: bool, is_first: bool
    ) -> Message:
        role = given["role"]
        if role == "assistant":
            text = self._as_text(given["content"], marked, True)
            calls = self._spoken(given, marked)
            reasoning = self._as_text(given.get("reasoning_content", ""), marked)
            if reasoning and not self.form.reasons_in_a_field and self.form.allows_reasoning:
                text, reasoning = f"{THINK_START}\n{reasoning}\n{THINK_END}\n\n{text}", ""
            return message(role, text, reasoning) | ({"tool_calls": calls} if calls else {})
        if role == "system" and not is_first and not self._template.has_later_system_role:
            role = "user"
        hide = self._hidden_in if has_tools and role != "system" else self._as_text
        names = {key: _plain_name(given[key]) for key in ("name", "tool_call_id") if key in given}
        return message(role, hide(given["content"], marked)) | names

    def _spoken(self, given: Message, marked: list[str | _Reply]) -> list[Spoken]:
        return [
            spoken(
                _plain_name(call["name"]),
                self._hidden_in(call["arguments"], marked),
                _plain_name(listed["id"]),
            )
            for call, listed in zip(calls_of(given), given.get("tool_calls", ()), strict=True)
        ]

    def _render(self, messages: list[Message], tools: list[Tool]) -> str:
        template = self._template
        if text := template.try_to_render(messages, tools=tools):
            return text
        if all(one["role"] == "system" for one in messages):  # before a greeting
            greeted = [*messages, message("assistant", ANSWERED), message("user", ASKED)]
            if ANSWERED in (text := template.try_to_render(greeted, tools=tools)):
                talk = [message("user", ASKED), message("assistant", ANSWERED), message("user", ASKED_AGAIN)]
                earlier_cue = template.render(talk).partition(ASKED)[2].partition(ANSWERED)[0]
                shared = shared_prefix(earlier_cue, self.form.cue)
                return text.partition(ANSWERED)[0].removesuffix(earlier_cue[shared:]) + self.form.cue[shared:]
        return template.render(alternating(messages), tools=tools)

    def _as_text(self, text: str, marked: list[str | _Reply], is_reply: bool = False) -> str:
        """A special token that is spelt out must not open or close a turn. A reply's think tags are meant."""

        def hidden(found: re.Match[str]) -> str:
            return found[0] if is_reply and found[0] in (THINK_START, THINK_END) else _mark(found[0], marked)

        return self._reserved.sub(hidden, text)

    def _hidden_in(self, value: Any, marked: list[str | _Reply]) -> Any:
        """Beside tools, no text in a result, an argument or a schema may open a call or a result either."""
        if isinstance(value, dict):
            return {self._hidden_in(key, marked): self._hidden_in(one, marked) for key, one in value.items()}
        if isinstance(value, list):
            return [self._hidden_in(one, marked) for one in value]
        if isinstance(value, str):
            return self._reserved_beside_tools.sub(lambda found: _mark(found[0], marked), value)
        return value

    def _ids_of(self, text: str, marked: list[str | _Reply], is_first: bool) -> list[int]:
        pieces, ids = _MARKER.split(text), list[int]()
        for place in range(1, len(pieces), 2):
            before, meant = pieces[place - 1], marked[int(pieces[place])]
            if isinstance(meant, str):
                spliced = self._encoding.literal(meant)
            else:
                before, spliced, pieces[place + 1] = self._splice(before, meant, pieces[place + 1])
            ids += self._encoding.layout(before, is_first and place == 1) + spliced
        return ids + self._encoding.layout(pieces[-1], is_first and len(pieces) == 1)

    def _splice(self, before: str, reply: _Reply, after: str) -> tuple[str, list[int], str]:
        """The ids for the answer and for what the layout has of the reply around it; and the rest of that."""
        text, start, end = reply.parsed.text, reply.parsed.start, reply.parsed.end
        if (
            (lead := text[:start].rstrip())
            and before.rstrip().endswith(lead)
            and before.endswith(text[len(lead) : start] + "\n")
        ):
            before = before[
                :-1
            ]  # a template parts text from a call by a line that the model has written already
        low = start - shared_prefix(before[: -start - 1 : -1], text[:start][::-1])
        if low:  # the template has rewritten what came before, so only spaces match by more than chance
            low = max(low, len(text[:start].rstrip()))
        high = end + shared_prefix(after, text[end:])
        if (low, high) not in reply.stretches:
            reply.stretches[low, high] = self._tokens_within(reply, low, high)
        ids, first, last = reply.stretches[low, high]
        ids = self._encoding.literal(text[start:first]) + ids if first > start else ids
        ids = ids + self._encoding.literal(text[last:end]) if last < end else ids
        return before[: len(before) - max(0, start - first)], ids, after[max(0, last - end) :]

    def _tokens_within(self, reply: _Reply, low: int, high: int) -> tuple[list[int], int, int]:
        """The most sampled ids whose text lies within `low:high`, and where that text starts and ends."""
        ids, text, decode = reply.ids, reply.parsed.text, self._encoding.decode_continuing
        last = len(text)
        while last > high and ids:
            ids = ids[:-1]
            last = len(kept) if text.startswith(kept := decode(ids)) else len(text) + 1
        if not low:
            return ids, 0, last
        best = list[int](), reply.parsed.end, reply.parsed.end
        for count in range(1, len(ids) + 1):
            tail = decode(ids[-count:])
            if text[:last].endswith(tail):  # or the cut is inside a character
                if last - len(tail) < low:
                    break
                best = ids[-count:], last - len(tail), last
        return best if best[1] <= reply.parsed.end else ([], reply.parsed.end, reply.parsed.end)

    def _unspecial_markup(self) -> list[str]:
        roles = ["system"] * self._template.has_system_role + ["user", "assistant", "user"]
        layout = self._template.render([message(role, "a") for role in roles])
        added = [token.content for token in self.tokenizer.added_tokens_decoder.values() if not token.special]
        return [text for text in added if text in layout and text[0] in "<[" and "think" not in text.lower()]


def _any_of(tokens: list[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))))


def _plain_name(name: str) -> str:
    """A model may put anything in a name, and a template writes it between its own marks."""
    return re.sub(r"[^\w.: -]", "_", name)[:128] or "unknown"


def _mark(meant: str | _Reply, marked: list[str | _Reply]) -> str:
    marked.append(meant)
    return f"{OPEN}{len(marked) - 1}{CLOSE}"
