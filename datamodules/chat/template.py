"""A chat template as a function from messages to text, which gives the same text on any day."""

from collections.abc import Sequence
from datetime import date
from typing import Any, NoReturn

from transformers import PreTrainedTokenizerBase

from envs.errors import UserError

Message = dict[str, str]

# Private-use characters, which no template treats specially. A marker stands for text that it must not see.
OPEN, CLOSE = "\U000f0000", "\U000f0001"
SYSTEM, ASKED, REASONED, ANSWERED, ASKED_AGAIN = (f"{OPEN}{number}{CLOSE}" for number in range(5))
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")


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
        source = tokenizer.get_chat_template(variables.get("chat_template"), variables.get("tools"))
        if "strftime_now" in source:
            self._variables["chat_template"] = _clock_stopped_at(today) + source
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

    def render(self, messages: Sequence[Message], prompt: bool = True) -> str:
        given: list[Any] = list(messages)
        if self._wants_parts:
            given = [one | {"content": [{"type": "text", "text": one["content"]}]} for one in given]
        try:
            text = self._tokenizer.apply_chat_template(
                given, tokenize=False, add_generation_prompt=prompt, **self._variables
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise UserError(
                f"The chat template of {self._tokenizer.name_or_path!r} fails: {error}"
            ) from error
        return str(text)

    def try_to_render(self, messages: Sequence[Message], prompt: bool = True) -> str:
        """Empty where the template will not have these messages."""
        try:
            return self.render(messages, prompt)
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
