"""The form of tool calls, read from the template by writing some and parsing them back."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from transformers import PreTrainedTokenizerBase

from datamodules.chat.call_syntax import Call, Syntax
from datamodules.chat.call_types import Parameters
from datamodules.chat.form import ReplyForm
from datamodules.chat.known_syntaxes import HERMES, SYNTAXES
from datamodules.chat.replies import THINK_END, THINK_START
from datamodules.chat.template import (
    ANSWERED,
    ASKED,
    ASKED_AGAIN,
    BARE,
    CLOSE,
    OPEN,
    Message,
    Template,
    message,
)

_DESCRIBED = f"{OPEN}described{CLOSE}"
_PROPERTIES = {
    "text": {"type": "string", "description": "Any."},
    "count": {"type": "integer", "description": "Any."},
    "names": {"type": "array", "items": {"type": "string"}, "description": "Any."},
}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": ["text"]}
_TOOLS = [
    {"type": "function", "function": {"name": "f", "description": _DESCRIBED, "parameters": _PARAMETERS}}
]
_ARGUMENTS = {"count": 2, "names": ["a"], "text": 'say "7"'}

Spoken = dict[str, Any]  # a call as templates take it, with its arguments as an object


def spoken(name: str, arguments: dict[str, Any], call_id: str) -> Spoken:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


_PROBE = spoken("f", _ARGUMENTS, "c00000000")


class CallForm:
    """A template whose own calls cannot be parsed back is given our form, and `is_own` is then False."""

    def __init__(self, template: Template, form: ReplyForm, tokenizer: PreTrainedTokenizerBase) -> None:
        self._template, self._form = template, form
        self._tokens = form.ending_tokens
        declared = (getattr(tokenizer, "response_template", None) or {}).get("fields", {}).get("tool_calls")
        self.knows_tools = _DESCRIBED in template.try_to_render([message("user", ASKED)], tools=_TOOLS)
        candidates = (*SYNTAXES, *([Syntax(declared)] if declared else [])) if self.knows_tools else ()
        self.is_own = any(map(self._adopt, candidates))
        if not self.is_own:
            template.use_our_tool_form()
        self.works = self.is_own or self._adopt(HERMES)
        twice = self._calling("", [_PROBE, _PROBE | {"id": "c00000001"}])
        self.keeps_text = (
            self.works and ANSWERED in self._calling(ANSWERED, [_PROBE]).partition(self.spelled([_PROBE]))[0]
        )
        self.allows_several = self.works and len(self.syntax.calls_in(twice, _TOOLS)) == 2
        if self.works:
            form.without_calls = self.syntax.blanked

    def split(self, answer: str, tools: Sequence[dict[str, Any]]) -> tuple[str, list[Call]]:
        """The text before any call, and the calls."""
        start = self.syntax.start_in(answer)
        if start is None:
            return answer, []
        writes_python = not self.syntax.has_quotes and self._writes_python
        calls = self.syntax.calls_in(answer, tools)
        return answer[:start].rstrip(), [self._typed(call, tools, writes_python) for call in calls]

    def as_made(self, calls: Sequence[dict[str, Any]], tools: Sequence[dict[str, Any]]) -> list[Call]:
        """Another model's, which this form might not give back. One with no name could not be read."""
        typed = ((one, Parameters(one["name"], tools).from_quoted) for one in calls)
        return [
            Call(one["name"], {key: fitted(key, value) for key, value in one["arguments"].items()})
            if one["name"]
            else Call("", {}, "it needs a name, and arguments that are a JSON object")
            for one, fitted in typed
        ]

    def writable(self, value: Any) -> Any:
        """An argument. LFM's first templates escape no text, and give a list escapes that nothing reads."""
        if not (quote := self._careless_quote):
            return value
        if isinstance(value, str):
            return re.sub(rf"[\\{quote}]", r"\\\g<0>", value).replace("\n", "\\n").replace("\r", "\\r")
        if isinstance(value, list) and re.search(r"\\[xU]", repr(value)):
            return BARE + json.dumps(value, ensure_ascii=False) + BARE
        return value

    @cached_property
    def result_tags(self) -> list[str]:
        """Those that the template writes around a result, whether or not they are tokens."""
        talk = [
            message("user", ASKED),
            message("assistant", "") | {"tool_calls": [_PROBE]},
            {"role": "tool", "tool_call_id": _PROBE["id"], "name": "f", "content": ASKED_AGAIN},
        ]
        after_call = self._template.render(talk, False, _TOOLS).partition(ASKED)[2]
        after_call = after_call[self.syntax.end_in(after_call) :]
        return re.findall(r"<[^<>\s]+>|\[/?[A-Z_]+\]", after_call)

    def spelled(self, calls: list[Spoken]) -> str:
        """As the template writes them, and no more."""
        written = self._calling("", calls)
        text = self._without_ending(written[self.syntax.start_in(written) :])
        return text[: self.syntax.end_in(text)] if self.syntax.has_closer else text.rstrip()

    def target(self, text: str, reasoning: str, calls: list[Spoken]) -> str:
        """What a model should sample for a demonstrated message with calls, up to the token that ends it."""
        answer, spelled = text.rpartition(THINK_END)[2], self.spelled(calls)
        lead = (
            self._calling(ANSWERED + answer.lstrip(), calls).partition(spelled)[0] if answer.strip() else ""
        )
        # Llama leaves out any text beside a call, and Gemma 4 writes it after the results.
        kept = text.removesuffix(answer.lstrip()) + lead.partition(ANSWERED)[2]
        return self._form.target(kept + spelled, reasoning).removesuffix(self._form.tail) + self._tail

    def response_template(self, stops: list[str]) -> dict[str, Any]:
        """For transformers' `parse_response`."""
        fields = {"content": {"close": stops}, "tool_calls": self.syntax.field}
        fields["reasoning_content"] = {"open": THINK_START, "close": THINK_END}
        anchor = self._form.cue.partition(THINK_START)[0].strip()
        return {"defaults": {"role": "assistant"}, "start_anchor": anchor or "\0", "fields": fields}

    def _typed(self, call: Call, tools: Sequence[dict[str, Any]], writes_python: bool = False) -> Call:
        parameters = Parameters(call.name, tools)
        arguments = {
            key: parameters.from_bare(key, value, writes_python)
            if isinstance(value, str) and not self.syntax.has_quotes
            else parameters.from_quoted(key, value)
            for key, value in call.arguments.items()
        }
        return replace(call, arguments=arguments)

    @cached_property
    def _writes_python(self) -> bool:
        return "None" in self.spelled([spoken("f", {"text": None}, "c00000000")])

    @cached_property
    def _careless_quote(self) -> str:
        """What the template puts around text, if it escapes nothing inside."""
        if self.syntax.field.get("content") != "python-call-list":
            return ""
        found = re.search(r"""(['"])\\\1\)""", self.spelled([spoken("f", {"text": "\\"}, "c00000000")]))
        return found[1] if found else ""

    def _calling(self, text: str, calls: list[Spoken]) -> str:
        talk = [message("user", ASKED), message("assistant", text) | {"tool_calls": calls}]
        return self._template.try_to_render(talk, False, _TOOLS).partition(ASKED)[2]

    def _without_ending(self, text: str) -> str:
        found = text.find(self._ending, self.syntax.end_in(text))
        return text if found < 0 else text[:found]

    def _adopt(self, syntax: Syntax) -> bool:
        result = {"role": "tool", "tool_call_id": _PROBE["id"], "name": "f", "content": ASKED_AGAIN}
        talk: list[Message] = [
            message("user", ASKED),
            message("assistant", "") | {"tool_calls": [_PROBE]},
            result,
        ]
        whole = self._template.try_to_render(talk, tools=_TOOLS)
        between = whole.partition(ASKED)[2].partition(ASKED_AGAIN)[0]
        if whole.count(ASKED_AGAIN) != 1 or syntax.start_in(between) is None:
            return False
        # Gemma 4 and GLM end a call with the token that opens its result.
        rest = between[syntax.end_in(between) :]
        ends = [
            (rest.find(token, rest.find("}") + 1 if not syntax.has_closer else 0), index)
            for index, token in self._tokens.items()
        ]
        self.syntax = syntax
        self.end_of_call = min((end for end in ends if end[0] >= 0), default=(0, self._form.end_of_turn))[1]
        written = self._calling("", [_PROBE])
        if syntax.start_in(written) is None:
            return False
        spelled = self._without_ending(written[syntax.start_in(written) :])
        self._tail = (
            spelled.removeprefix(self.spelled([_PROBE])) if written.count(spelled + self._ending) else ""
        )
        read = [self._typed(call, _TOOLS) for call in syntax.calls_in(spelled, _TOOLS)]
        return read == [Call("f", _ARGUMENTS)]

    @property
    def _ending(self) -> str:
        return self._tokens.get(self.end_of_call, ASKED)
