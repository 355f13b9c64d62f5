"""The grammars of a whole reply: any reasoning, and then JSON that fits the schema, or text, or calls."""

from collections.abc import Sequence

from datamodules.chat import Chat
from datamodules.chat.replies import THINK_END, THINK_START
from datamodules.grammar.calls import CallGrammar
from datamodules.grammar.lark import ANY, Grammar, literal, optional, without
from datamodules.grammar.matching import Constraint, vocabulary_of
from envs.messages import Observation

_SPACE = r"/[ \n]{0,3}/"


def constraint_of(chat: Chat, observation: Observation, begun: Sequence[int] = ()) -> Constraint | None:
    """None where any reply will do."""
    schema, form = observation.schema, chat.form
    functions = [tool["function"] for tool in observation.tools if observation.tool_choice != "none"]
    functions = [one for one in functions if observation.tool_name in (None, one["name"])]
    if schema is None and not any(one.get("strict") for one in functions):
        return None
    closers = form.after_reasoning.strip(), THINK_END
    head = _head(chat, closers, is_free=schema is None)
    choices, text = [], ""
    if functions:
        calls = CallGrammar(grammar := Grammar(), chat.calls)
        openers = " | ".join(map(literal, [form.before_reasoning.strip() or THINK_START, THINK_START]))
        text = f"({without([calls.marker])} & ~(/\\s*/ ({openers}) {ANY}))"
        lead = text if schema is None and calls.opener else _SPACE
        start = grammar.terminal(f"{head} {lead} {literal(calls.opener)}")
        choices.append(grammar.text(f"{start} {calls.after_opener(functions, observation.parallel_calls)}"))
    if observation.tool_choice != "required" and schema is None:
        choices.append(_matching(f"{head} {text}"))
    elif observation.tool_choice != "required" and schema is not None:
        start = (grammar := Grammar()).terminal(f"{head} {_SPACE}")
        choices.append(grammar.text(f"{start} {grammar.json(schema)} {optional(literal(form.tail))}"))
    # A reply is parsed from where its reasoning last ends, so no string in its answer may spell that end.
    guard = _matching(f"{head} {without(closers)}")
    return Constraint(vocabulary_of(chat.tokenizer, chat.stop_token_ids), choices, guard, begun)


def _head(chat: Chat, closers: tuple[str, str], is_free: bool) -> str:
    """What may stand before an answer. JSON comes at once from a model that has no form for reasoning."""
    form, thought = chat.form, f"{without(closers)} {literal(closers[0])}"
    if form.opens_thinking:
        return thought
    choices = [literal(form.head.rstrip())] * bool(form.head.strip())
    knows_how = form.reasons_in_a_field or closers[0] in str(chat.tokenizer.chat_template)
    if form.allows_reasoning and (is_free or knows_how):
        choices.append(f"{_SPACE} {literal(form.before_reasoning.strip())} {thought}")
    return optional(" | ".join(choices))


def _matching(pattern: str) -> str:
    grammar = Grammar()
    return grammar.text(grammar.terminal(pattern))
