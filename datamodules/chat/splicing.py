"""Markers that stand in a template's text for what it must not see, and the ids that take their place.

A sampled answer is one: its ids go in for as far around it as the template has kept the reply's text.
"""

import re
from dataclasses import dataclass, field
from typing import Any

from transformers import PreTrainedTokenizerBase

from datamodules.chat.encoding import Encoding
from datamodules.chat.form import Parsed
from datamodules.chat.replies import THINK_END, THINK_START
from datamodules.chat.template import CLOSE, OPEN, Template, message
from datamodules.token_ids import shared_prefix

_MARKER = re.compile(f"{OPEN}([0-9]+){CLOSE}")


@dataclass
class Sampled:
    ids: list[int]  # without the token that ended it
    parsed: Parsed
    stretches: dict[tuple[int, int], tuple[list[int], int, int]] = field(default_factory=dict)


Marked = list[str | list[int] | Sampled]  # what each of a text's markers stands for


class Splicer:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, template: Template) -> None:
        self.tokenizer, self._template = tokenizer, template
        added = tokenizer.added_tokens_decoder.values()
        reserved = [*(token.content for token in added if token.special), OPEN, CLOSE]
        markup, source = self._unspecial_markup(), self._template.tool_form + str(tokenizer.chat_template)
        of_calls = [
            t.content for t in added if not t.special and t.content[0] in "<[" and t.content in source
        ]
        self.encoding = Encoding(tokenizer, markup + of_calls)
        self._reserved = _any_of(reserved + markup)
        # Muse Spark's puts a space into it, which would change a call's argument.
        respelt = ["<|"] * ("a<|a" not in template.render([message("user", "a<|a")]))
        self._reserved_beside_tools = _any_of([*reserved, *markup, *of_calls, *respelt, THINK_END])

    def as_text(self, text: str, marked: Marked, is_reply: bool = False) -> str:
        """A special token that is spelt out must not open or close a turn. A reply's think tags are meant."""

        def hidden(found: re.Match[str]) -> str:
            return found[0] if is_reply and found[0] in (THINK_START, THINK_END) else mark(found[0], marked)

        return self._reserved.sub(hidden, text)

    def hidden_in(self, value: Any, marked: Marked) -> Any:
        """Beside tools, no text in a result, an argument or a schema may open a call or a result either."""
        if isinstance(value, dict):
            return {self.hidden_in(key, marked): self.hidden_in(one, marked) for key, one in value.items()}
        if isinstance(value, list):
            return [self.hidden_in(one, marked) for one in value]
        if isinstance(value, str):
            return self._reserved_beside_tools.sub(lambda found: mark(found[0], marked), value)
        return value

    def as_result(self, text: str, marked: Marked, tags: list[str]) -> str:
        """Nor may it have the tokens of the `tags` around a result, where those are ordinary text."""
        text = self.hidden_in(text, marked)
        return (
            _any_of(tags).sub(lambda found: mark(self.encoding.unlike(found[0]), marked), text)
            if tags
            else text
        )

    def ids_of(self, text: str, marked: Marked, is_first: bool) -> list[int]:
        pieces, ids = _MARKER.split(text), list[int]()
        for place in range(1, len(pieces), 2):
            before, meant = pieces[place - 1], marked[int(pieces[place])]
            if isinstance(meant, str):
                spliced = self.encoding.literal(meant)
            elif isinstance(meant, list):
                spliced = meant
            else:
                before, spliced, pieces[place + 1] = self._splice(before, meant, pieces[place + 1])
            ids += self.encoding.layout(before, is_first and place == 1) + spliced
        return ids + self.encoding.layout(pieces[-1], is_first and len(pieces) == 1)

    def _splice(self, before: str, reply: Sampled, after: str) -> tuple[str, list[int], str]:
        """The ids for the answer and for what the layout has of the reply around it; and the rest of that."""
        text, start, end = reply.parsed.text, reply.parsed.start, reply.parsed.end
        low = start - shared_prefix(before[: -start - 1 : -1], text[:start][::-1])
        if low:  # the template has rewritten what came before, so only spaces match by more than chance
            low = max(low, len(text[:start].rstrip()))
        high = end + shared_prefix(after, text[end:])
        if (low, high) not in reply.stretches:
            reply.stretches[low, high] = self._tokens_within(reply, low, high)
        ids, first, last = reply.stretches[low, high]
        ids = self.encoding.literal(text[start:first]) + ids if first > start else ids
        ids = ids + self.encoding.literal(text[last:end]) if last < end else ids
        return before[: len(before) - max(0, start - first)], ids, after[max(0, last - end) :]

    def _tokens_within(self, reply: Sampled, low: int, high: int) -> tuple[list[int], int, int]:
        """The most sampled ids whose text lies within `low:high`, and where that text starts and ends."""
        ids, text, decode = reply.ids, reply.parsed.text, self.encoding.decode_continuing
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


def mark(meant: str | list[int] | Sampled, marked: Marked) -> str:
    marked.append(meant)
    return f"{OPEN}{len(marked) - 1}{CLOSE}"
