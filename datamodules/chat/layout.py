"""From tidy messages to the template's text for them, with markers in it."""

import re
from collections.abc import Callable, Sequence

from datamodules.chat.arranging import alternating, in_call_order, one_call_each
from datamodules.chat.calls import CallForm, Spoken, spoken
from datamodules.chat.form import ReplyForm
from datamodules.chat.replies import THINK_END, THINK_START
from datamodules.chat.splicing import Marked, Sampled, Splicer, mark
from datamodules.chat.template import ANSWERED, ASKED, ASKED_AGAIN, CLOSE, OPEN, Template, message
from datamodules.token_ids import shared_prefix
from envs.messages import Message, Tool, calls_of, uses_tools

_ANSWER = OPEN + CLOSE
_STAND_IN = {"a": OPEN * 2}  # the arguments of a call whose place the sampled ids will take


class Layout:
    """`calls` is asked only for a conversation with tools."""

    def __init__(
        self, template: Template, form: ReplyForm, splicer: Splicer, calls: Callable[[], CallForm]
    ) -> None:
        self._template, self._form, self._splicer, self._calls = template, form, splicer, calls

    def text(
        self, said: Sequence[tuple[Message, Sampled | None]], tools: Sequence[Tool], marked: Marked
    ) -> str:
        """Up to the next reply. Each message comes with its sampled ids, if it has any."""
        stand_ins: list[tuple[str, str, str]] = []
        has_tools = bool(tools) or uses_tools(one for one, _ in said)
        if has_tools:  # only results move, and none of those was sampled
            replies = iter(reply for one, reply in said if one["role"] != "tool")
            ordered = in_call_order([one for one, _ in said])
            said = [(one, None if one["role"] == "tool" else next(replies)) for one in ordered]
        messages = [
            self._sampled(one, reply, marked, stand_ins)
            if reply
            else self._written(one, marked, has_tools, not index)
            for index, (one, reply) in enumerate(said)
        ]
        if messages and messages[0]["role"] == "system" and not (self._template.has_system_role or has_tools):
            system = messages.pop(0)["content"]
            opening = [messages.pop(0)["content"]] if messages and messages[0]["role"] == "user" else []
            messages.insert(0, message("user", "\n\n".join([system, *opening])))
        if has_tools and not self._calls().allows_several:
            messages = one_call_each(messages)
        text = self._render(messages, self._splicer.hidden_in(list(tools), marked))
        for thought, spelled, marker in stand_ins:
            before, found, after = text.partition(spelled)
            if not found:
                self._template.refuse("it writes an earlier call otherwise than the latest")
            # A template parts text from a call by a line, where the model has written its own.
            has_spare_line = thought.strip() and before.endswith(thought + "\n")
            text = (before[:-1] if has_spare_line else before) + marker + after
        return text

    def _sampled(
        self, given: Message, reply: Sampled, marked: Marked, stand_ins: list[tuple[str, str, str]]
    ) -> Message:
        content, reasoning = self._form.remembered(reply.parsed, _ANSWER)
        before, _, after = content.rpartition(_ANSWER)
        before = before and self._splicer.as_text(before, marked, True)
        reasoning = reasoning and self._splicer.as_text(reasoning, marked)
        if "tool_calls" not in given:
            return message("assistant", before + mark(reply, marked) + after, reasoning)
        # The template lays out a result by its call, so it must see one.
        calls = [
            spoken(plain_name(call["function"]["name"]), _STAND_IN, plain_name(call["id"]))
            for call in given["tool_calls"][: None if self._calls().allows_several else 1]
        ]
        stand_ins.append((before, self._calls().spelled(calls), mark(reply, marked)))
        return message("assistant", before, reasoning) | {"tool_calls": calls}

    def _written(self, given: Message, marked: Marked, has_tools: bool, is_first: bool) -> Message:
        role = given["role"]
        if role == "assistant":
            text = self._splicer.as_text(given["content"], marked, True)
            calls = self.spoken_calls(given, marked)
            reasoning = self._splicer.as_text(given.get("reasoning_content", ""), marked)
            if reasoning and not self._form.reasons_in_a_field and self._form.allows_reasoning:
                text, reasoning = f"{THINK_START}\n{reasoning}\n{THINK_END}\n\n{text}", ""
            return message(role, text, reasoning) | ({"tool_calls": calls} if calls else {})
        if role == "system" and not is_first and not self._template.has_later_system_role:
            role = "user"
        if has_tools and role != "system":
            text = self._splicer.as_result(given["content"], marked, self._calls().result_tags)
        else:
            text = self._splicer.as_text(given["content"], marked)
        written = message(role, text)
        for key in ("name", "tool_call_id"):
            if key in given:
                written[key] = plain_name(given[key])
        return written

    def spoken_calls(self, given: Message, marked: Marked) -> list[Spoken]:
        return [
            spoken(
                plain_name(call["name"]),
                {
                    key: self._calls().writable(value)
                    for key, value in self._splicer.hidden_in(call["arguments"], marked).items()
                },
                plain_name(listed["id"]),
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
                shared = shared_prefix(earlier_cue, self._form.cue)
                return (
                    text.partition(ANSWERED)[0].removesuffix(earlier_cue[shared:]) + self._form.cue[shared:]
                )
        return template.render(alternating(messages), tools=tools)


def plain_name(name: str) -> str:
    """A model may put anything in a name, and a template writes it between its own marks."""
    return re.sub(r"[^\w.: -]", "_", name)[:128] or "unknown"
