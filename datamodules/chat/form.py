"""The form of a reply, read from the template, the tokenizer and the generation config."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from transformers import PreTrainedTokenizerBase
from transformers.utils import cached_file

from datamodules.chat.replies import THINK_END, THINK_START
from datamodules.chat.template import ANSWERED, ASKED, ASKED_AGAIN, REASONED, Message, Template, message


@dataclass(frozen=True)
class Parsed:
    """A reply's text. Its answer is `text[start:end]`, with no space around it."""

    text: str
    start: int
    end: int
    reasoning: str = ""
    is_cut: bool = False  # it ended in its reasoning, and so has no answer

    @property
    def answer(self) -> str:
        return self.text[self.start : self.end]


class ReplyForm:
    """After the prompt a reply is `head` or reasoning, then the answer, `tail` and the token `end_of_turn`.

    Reasoning stands between `before_reasoning` and `after_reasoning`.
    """

    def __init__(self, template: Template, tokenizer: PreTrainedTokenizerBase) -> None:
        self._template = template
        self.without_calls: Callable[[str], str] = str  # blanks them out, once their form is known
        self._prompt = template.render([message("user", ASKED)])
        self.cue = self._prompt.partition(ASKED)[2]  # all between a question and its reply
        self.opens_thinking = self.cue.rstrip().endswith(THINK_START)
        self._read_reasoning()
        bare = self.written(message("assistant", ANSWERED))
        if bare and (not self.opens_thinking or THINK_END in bare):
            self.head = bare.partition(ANSWERED)[0]
        else:  # the template stores an answer without the block that its prompt opens
            self.head = self.before_reasoning + self.after_reasoning if self.opens_thinking else ""
        self._read_ending(tokenizer)

    def written(self, reply: Message) -> str | None:
        """The reply as the template writes it after its own prompt, if it does."""
        whole = self._template.try_to_render([message("user", ASKED), reply], prompt=False)
        return whole.removeprefix(self._prompt) if whole.startswith(self._prompt) else None

    def target(self, text: str, reasoning: str = "") -> str:
        """What a model should sample for a demonstrated reply, up to the token that ends the turn."""
        answer, forms = text, []
        if THINK_END in text:
            thought, _, answer = text.partition(THINK_END)
            if self._keeps_think_blocks and not reasoning:
                forms.append(message("assistant", text))
            reasoning, answer = (
                reasoning or thought.replace(THINK_START, "", 1).strip("\n"),
                answer.lstrip("\n"),
            )
        reasoning = reasoning if self.allows_reasoning else ""
        if self.reasons_in_a_field or not reasoning:
            forms.append(message("assistant", answer, reasoning))
        elif self._keeps_think_blocks and not self.opens_thinking:
            forms.append(
                message("assistant", self.before_reasoning + reasoning + self.after_reasoning + answer)
            )
        for form in forms:
            written = self.written(form)
            if written and written.endswith(self._closing) and self._is_sound(written, answer, reasoning):
                return written.removesuffix(self._closing) + self.tail
        head = self.before_reasoning + reasoning + self.after_reasoning if reasoning else self.head
        return head + answer + self.tail

    def parse(self, text: str) -> Parsed:
        """`text` is all that was sampled but the token that ended the turn."""
        opener, closer, head = self.before_reasoning.strip(), self._closer, self.head.strip()
        reasoning, start = "", 0
        is_thinking = self.opens_thinking or text.lstrip().startswith((opener or THINK_START, THINK_START))
        # A tag in a call's argument ends no reasoning, unless no other does.
        outside = self.without_calls(text) if closer in text or THINK_END in text else text
        if (found := (outside if closer in outside or not is_thinking else text).rfind(closer)) >= 0:
            exact = text.rfind(self.after_reasoning, 0, found + len(self.after_reasoning))
            is_exact = exact >= 0 and exact <= found < exact + len(self.after_reasoning)
            start = exact + len(self.after_reasoning) if is_exact else found + len(closer)
            reasoning = self._without_opener(text[: exact if is_exact else found])
        elif head and closer not in head and text.lstrip().startswith(head):
            start = text.index(head) + len(head)
        elif is_thinking:
            return Parsed(text, len(text), len(text), self._without_opener(text), is_cut=True)
        if (found := outside.rfind(THINK_END, start)) >= 0:  # thinking in a form that is not the template's
            start = found + len(THINK_END)
        rest = text[start:].removesuffix(self.tail) if self.tail.strip() else text[start:]
        start += len(rest) - len(rest.lstrip())
        return Parsed(text, start, start + len(rest.strip()), reasoning)

    def remembered(self, reply: Parsed, answer: str) -> tuple[str, str]:
        """The content and the reasoning field of the reply's message, with `answer` in its answer's place."""
        before, after = reply.text[: reply.start], reply.text[reply.end :]
        after = after.removesuffix(self.tail) if self.tail.strip() else after
        has_reasoned = self._closer in before
        if self.reasons_in_a_field and (has_reasoned or reply.is_cut):
            layout = self.after_reasoning if self.after_reasoning in before else self._closer
            return (before.rpartition(layout)[2] if has_reasoned else "") + answer + after, reply.reasoning
        if before.startswith(self.head) and self.head:
            before = before.removeprefix(self.head)
        elif self.opens_thinking:
            before = self.cue[self.cue.rindex(THINK_START) :] + before
        return before + answer + after, ""

    def _without_opener(self, text: str) -> str:
        if text.startswith(self.before_reasoning):
            return text.removeprefix(self.before_reasoning)
        return text.lstrip().removeprefix(self.before_reasoning.strip())

    def _is_sound(self, written: str, answer: str, reasoning: str) -> bool:
        if answer.strip() not in written or reasoning.strip() not in written:
            return False
        if self.opens_thinking:
            return THINK_START not in written.replace(answer, "") and THINK_END in written
        return written.count(THINK_START) <= 1 + answer.count(THINK_START)

    def _read_reasoning(self) -> None:
        in_field = message("assistant", ANSWERED, REASONED)
        stored = self._template.try_to_render([message("user", ASKED), in_field], prompt=False)
        self.reasons_in_a_field = REASONED in stored
        own = self.written(in_field) if self.reasons_in_a_field else None
        # A prompt that has closed its think block, as with enable_thinking=false, leaves no place for more.
        self.allows_reasoning = bool(own) or not (self.reasons_in_a_field or THINK_END in self.cue)
        if own:
            self.before_reasoning, _, rest = own.partition(REASONED)
            self.after_reasoning = rest.partition(ANSWERED)[0]
        else:
            self.reasons_in_a_field = False
            opened = "" if self.cue.endswith("\n") else "\n"
            self.before_reasoning = opened if self.opens_thinking else f"{THINK_START}\n"
            self.after_reasoning = f"\n{THINK_END}\n\n"
        inline = self.written(message("assistant", f"{THINK_START}\n{REASONED}\n{THINK_END}\n\n{ANSWERED}"))
        self._keeps_think_blocks = self.allows_reasoning and not own and REASONED in (inline or "")
        self._closer = self.after_reasoning.strip()
        if not self._closer:
            self._template.refuse("nothing in it parts reasoning from the answer")

    def _read_ending(self, tokenizer: PreTrainedTokenizerBase) -> None:
        asked, answered = message("user", ASKED), message("assistant", ANSWERED)
        self._closing = self._template.render([asked, answered], prompt=False).partition(ANSWERED)[2]
        talk = self._template.render([asked, answered, message("user", ASKED_AGAIN)])
        between = talk.partition(ANSWERED)[2].partition(ASKED_AGAIN)[0]
        inside = self.head + self.before_reasoning + self.after_reasoning
        declared = _declared_stops(tokenizer)
        tokens = {
            index: token.content
            for index, token in tokenizer.added_tokens_decoder.items()
            if (token.special or index in declared) and token.content not in inside
        }

        self.ending_tokens = tokens

        def first_in(text: str) -> int | None:
            found = [index for index in tokens if tokens[index] in text]
            return min(
                found, key=lambda index: (text.index(tokens[index]), -len(tokens[index])), default=None
            )

        # GLM closes no turn: the next one's opening ends it. OLMo 3 closes the last one differently.
        ends = [first_in(self._closing), first_in(between), tokenizer.eos_token_id]
        if (end_of_turn := next((end for end in ends if end is not None), None)) is None:
            self._template.refuse("neither it nor the tokenizer has a token that ends a reply")
        self.end_of_turn: int = end_of_turn
        self.tail = self._closing.partition(tokens[end_of_turn])[0] if ends[0] is not None else ""
        stops = {*declared, *(end for end in ends if end is not None)}
        others = (
            stop
            for stop in stops
            if str(tokenizer.convert_ids_to_tokens(stop)) not in inside or stop in tokens
        )
        self.stop_token_ids = frozenset({end_of_turn, *others})


def _declared_stops(tokenizer: PreTrainedTokenizerBase) -> set[int]:
    stops: int | list[int] | None = None
    for name in ("generation_config.json", "config.json") if tokenizer.name_or_path else ():
        with suppress(OSError, ValueError):  # transformers too takes the second where there is no first
            stops = json.loads(Path(str(cached_file(tokenizer.name_or_path, name))).read_bytes()).get(
                "eos_token_id"
            )
            break
    listed = stops if isinstance(stops, list) else [stops]
    return {
        stop for stop in (*listed, tokenizer.eos_token_id) if stop is not None and 0 <= stop < len(tokenizer)
    }
