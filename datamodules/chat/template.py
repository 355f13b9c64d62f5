"""A chat template as a function from messages to text, which gives the same text on any day."""

import re
from collections.abc import Sequence
from datetime import date
from pathlib import Path
from typing import Any, NoReturn

from transformers import PreTrainedTokenizerBase

from envs.errors import UserError
from envs.messages import REASONING_FIELDS, Message, Tool, uses_tools

# Private-use characters, which no template treats specially. A marker stands for text that it must not see.
OPEN, CLOSE = "\U000f0000", "\U000f0001"
SYSTEM, ASKED, REASONED, ANSWERED, ASKED_AGAIN = (f"{OPEN}{number}{CLOSE}" for number in range(5))
BARE = f"{OPEN}bare{CLOSE}"  # at both ends of a list that is given as text, and must lose its quotes


def message(role: str, content: str, reasoning: str | None = None) -> Message:
    """Templates differ in which field they read reasoning from, so it goes into all."""
    return {
        "role": role,
        "content": content,
        **dict.fromkeys(REASONING_FIELDS if reasoning else (), reasoning or ""),
    }


class Template:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, variables: dict[str, Any], today: date) -> None:
        if not tokenizer.chat_template:
            raise UserError(
                f"The model {tokenizer.name_or_path!r} has no chat template. Use an instruction-tuned "
                "model, or put a chat_template.jinja in the model's folder."
            )
        if taken := sorted(variables.keys() & {"tokenize", "add_generation_prompt"}):
            raise UserError(
                f"data.chat_template_kwargs cannot set {taken[0]}, which the trainer sets itself."
            )
        self._tokenizer = tokenizer
        self._variables = dict(variables)
        self._named, self._tools = (
            self._variables.pop("chat_template", None),
            self._variables.pop("tools", None),
        )
        self._clock = _clock_stopped_at(today)
        self.tool_form = ""
        self._wants_parts = False
        if not self._shows_both_sides():
            self._wants_parts = True  # a list of parts in place of a string, as vision models' templates do
            if not self._shows_both_sides():
                self._wants_parts = False
                self.render([message("user", "a"), message("assistant", "b"), message("user", "c")])
                self.refuse("it does not show each message's text exactly once")
        self.has_system_role = SYSTEM in self.try_to_render(
            [message("system", SYSTEM), message("user", ASKED)]
        )
        later = [
            message("user", ASKED),
            message("assistant", "a"),
            message("system", SYSTEM),
            message("user", "b"),
        ]
        self.has_later_system_role = SYSTEM in self.try_to_render(later).partition(ASKED)[2]

    def source(self, tools: Sequence[Tool] | None = None) -> str:
        """A tokenizer may have a second template, for conversations with tools."""
        return self._tokenizer.get_chat_template(self._named, list(tools) if tools else None)

    def use_our_tool_form(self) -> None:
        """Jinja that goes before the template and rewrites its messages, so that an export can carry it."""
        text = Path(__file__).with_name("tool_form.jinja").read_text(encoding="utf-8")
        self.tool_form = text.replace("LEAD_ROLE", "system" if self.has_system_role else "user").replace(
            "WANTS_PARTS", str(self._wants_parts)
        )

    def render(self, messages: Sequence[Message], prompt: bool = True, tools: Sequence[Tool] = ()) -> str:
        given: list[Any] = list(messages)
        has_tools = tools or uses_tools(given)
        offered: Any = list(tools) or self._tools
        source = self.tool_form + self.source() if has_tools and self.tool_form else self.source(offered)
        if self._wants_parts:
            given = [one | {"content": [{"type": "text", "text": one["content"]}]} for one in given]
        try:
            text = self._tokenizer.apply_chat_template(
                given,
                offered,
                chat_template=self._clock * ("strftime_now" in source) + source,
                tokenize=False,
                add_generation_prompt=prompt,
                **self._variables,
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise UserError(
                f"The chat template of {self._tokenizer.name_or_path!r} fails: {error}"
            ) from error
        return re.sub(rf"['\"]{BARE}(?=\[)|{BARE}['\"]", "", str(text)) if BARE in text else str(text)

    def try_to_render(
        self, messages: Sequence[Message], prompt: bool = True, tools: Sequence[Tool] = ()
    ) -> str:
        """Empty where the template will not have these messages."""
        try:
            return self.render(messages, prompt, tools)
        except UserError:
            return ""

    def refuse(self, reason: str) -> NoReturn:
        raise UserError(f"The chat template of {self._tokenizer.name_or_path!r} cannot be used: {reason}.")

    def _shows_both_sides(self) -> bool:
        talk = [message("user", ASKED), message("assistant", ANSWERED), message("user", ASKED_AGAIN)]
        text = self.try_to_render(talk)
        return all(text.count(marker) == 1 for marker in (ASKED, ANSWERED, ASKED_AGAIN))


def _clock_stopped_at(today: date) -> str:
    """A macro in place of transformers' `strftime_now`, since a template's variables can hold no function."""
    codes = [f"%{flag}{letter}" for flag in ("-", "") for letter in "aAbBdejmyYDFHIMSpT"]
    filters = "".join(f"|replace({code!r}, {today.strftime(code)!r})" for code in codes)
    return f"{{% macro strftime_now(format) %}}{{{{ format{filters} }}}}{{% endmacro %}}\n"
