"""From a history of turns to the token ids of the next prompt.

The chat template decides the layout, but never sees an answer: it gets a marker, and the sampled ids take the
marker's place, for as far around it as the template has kept the reply's text.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import date
from typing import Any
from weakref import WeakKeyDictionary

from transformers import PreTrainedTokenizerBase

from datamodules.chat.encoding import Encoding
from datamodules.chat.form import Parsed, ReplyForm
from datamodules.chat.replies import THINK_END, THINK_START
from datamodules.chat.template import CLOSE, OPEN, Template, message
from datamodules.episode import Turn
from datamodules.token_ids import shared_prefix

_MARKER = re.compile(f"{OPEN}([0-9]+){CLOSE}")
_ANSWER = OPEN + CLOSE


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
        self.end_of_turn, self.stop_token_ids = self.form.end_of_turn, self.form.stop_token_ids
        markup = self._unspecial_markup()
        self._encoding = Encoding(tokenizer, markup)
        special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        reserved = sorted([*special, *markup, OPEN, CLOSE], key=len, reverse=True)
        self._reserved = re.compile("|".join(map(re.escape, reserved)))
        self._replies: WeakKeyDictionary[Turn, _Reply] = WeakKeyDictionary()

    def context_ids(self, system_prompt: str, history: Sequence[Turn], observation: str) -> list[int]:
        """The prompt that asks for a reply to `observation`."""
        if self.history_turns is not None:
            history = history[max(0, len(history) - self.history_turns) :]
        marked: list[str | _Reply] = []
        messages = []
        for turn in history:
            reply = self._reply_of(turn)
            content, reasoning = self.form.remembered(reply.parsed, _ANSWER)
            before, _, after = content.rpartition(_ANSWER)
            content = self._as_text(before, marked, True) + _mark(reply, marked) + after
            messages.append(message("user", self._as_text(turn.observation, marked)))
            messages.append(message("assistant", content, self._as_text(reasoning, marked)))
        messages.append(message("user", self._as_text(observation, marked)))
        if system_prompt and self._template.has_system_role:
            messages.insert(0, message("system", self._as_text(system_prompt, marked)))
        elif system_prompt:
            messages[0]["content"] = f"{self._as_text(system_prompt, marked)}\n\n{messages[0]['content']}"
        return self._ids_of(self._template.render(messages), marked, is_first=True)

    def reply_ids(self, reply: str, reasoning: str = "") -> list[int]:
        """A demonstrated reply as the model should sample it."""
        marked: list[str | _Reply] = []
        text = self.form.target(self._as_text(reply, marked, True), self._as_text(reasoning, marked))
        ids = (
            self._ids_of(text, marked, is_first=False)
            if marked
            else self._encoding.after(self.form.cue, text)
        )
        return [*ids, self.end_of_turn]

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

    def _as_text(self, text: str, marked: list[str | _Reply], is_reply: bool = False) -> str:
        """A special token that is spelt out must not open or close a turn. A reply's think tags are meant."""

        def hidden(found: re.Match[str]) -> str:
            return found[0] if is_reply and found[0] in (THINK_START, THINK_END) else _mark(found[0], marked)

        return self._reserved.sub(hidden, text)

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


def _mark(meant: str | _Reply, marked: list[str | _Reply]) -> str:
    marked.append(meant)
    return f"{OPEN}{len(marked) - 1}{CLOSE}"
