"""The grammar of a template's calls, read from how it spells some."""

import json
from collections.abc import Sequence
from typing import Any

from datamodules.chat.calls import CallForm, spoken
from datamodules.grammar.arguments import PROBE, ArgumentGrammar, Punctuation
from datamodules.grammar.lark import Grammar, literal, optional
from datamodules.grammar.matching import Unenforceable
from datamodules.token_ids import shared_prefix

_NAME = "probed_function"
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


class CallGrammar:
    """`marker` is text that only a call may hold. It is the `opener`, unless a call is bare JSON."""

    def __init__(self, grammar: Grammar, form: CallForm) -> None:
        self._grammar, self._form = grammar, form
        whole = self._spelled(PROBE)
        self._start, _, self._rest = whole.partition(_NAME)
        shortest = next(end for end in range(len(whole) + 1) if form.syntax.start_in(whole[:end]) is not None)
        is_bare = shortest > len(self._start)
        self.opener = "" if is_bare else whole[:shortest]
        self.marker = whole[:shortest].split()[-1] if is_bare else self.opener
        self._between = self._end = ""
        if form.allows_several:  # one list may hold them all
            first = self._spelled(PROBE, PROBE).split(_NAME)[1]
            shared = shared_prefix(first, self._rest)
            self._rest, self._between, self._end = first[:shared], first[shared:], self._rest[shared:]
        self._tail = form.target("", "", [spoken(_NAME, PROBE, "c00000000")]).partition(whole)[2]

    def after_opener(self, functions: Sequence[dict[str, Any]], several: bool) -> str:
        call = self._grammar.rule(*map(self._call, functions))
        more = f"({literal(self._between)} {call})*" if several and self._between else ""
        start = literal(self._start.removeprefix(self.opener))
        return f"{start} {call} {more} {literal(self._end)} {optional(literal(self._tail))}"

    def _call(self, function: dict[str, Any]) -> str:
        """From its name on. The arguments of a tool that is not strict need only be readable."""
        name, is_strict = function["name"], bool(function.get("strict"))
        given = function.get("parameters")
        schema = {"type": "object"} | (given if given and isinstance(given, dict) else _NO_PARAMETERS)
        for separators in ((", ", ": "), (",", ":")):
            before, found, after = self._rest.partition(json.dumps(PROBE, separators=separators))
            if found:
                arguments = self._grammar.json(schema if is_strict else {"type": "object"})
                return f"{literal(name + before)} {arguments} {literal(after)}"
        try:
            spelling = ArgumentGrammar(self._grammar, self._after_name, self.marker, schema, is_strict)
            return spelling.fields(schema, Punctuation.of(self._after_name), name)
        except (
            ValueError,
            TypeError,
            LookupError,
            AttributeError,
            RecursionError,
        ) as error:  # any JSON may come
            raise Unenforceable(
                f"this chat template does not write arguments as JSON, and for the tool {name!r} {error}. "
                "Simplify its schema, or leave out `strict`."
            ) from error

    def _after_name(self, arguments: dict[str, Any]) -> str:
        return self._spelled(arguments).partition(_NAME)[2].removesuffix(self._end)

    def _spelled(self, *calls: dict[str, Any]) -> str:
        return self._form.spelled([spoken(_NAME, arguments, "c00000000") for arguments in calls])
