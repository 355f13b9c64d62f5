"""What the masks allow, against jsonschema, a regular expression and the templates' own spelling."""

import json
import random
import zlib

import jsonschema
import numpy as np
import pytest
import regex

from datamodules.chat.transcript import Transcript
from datamodules.grammar.matching import Matcher, Unenforceable
from datamodules.playing.dialects import Dialect
from datamodules.playing.exchange import Exchange
from datamodules.sampling import Sample
from envs.messages import Observation, calls_of, tool_call
from tests.datamodules.test_calls import USER, chat_for
from tests.support.play import make_rules
from tests.support.runs import slow
from tests.support.templates import EVERY_TEMPLATE

QUICK = ("qwen3", "qwen3_5_think", "llama3_2")
GUARDS = ("smollm2", "gemma4", "glm4_7", "lfm2_2_5")
TEMPLATES = [
    name if name in QUICK else pytest.param(name, marks=pytest.mark.guard) if name in GUARDS else slow(name)
    for name in EVERY_TEMPLATE
]


def strict(**properties):
    required = [name for name in properties if not name.startswith("maybe")]
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


# Gemma's template sorts keys, and a grammar follows the schema's order.
SCHEMA = strict(
    count={"type": "integer", "minimum": 1, "maximum": 40},
    flag={"type": "boolean"},
    maybe_kind={"type": "string", "enum": ["a", "b c"]},
    place={"$ref": "#/$defs/Place"},
    size={"anyOf": [{"type": "integer", "minimum": 0, "maximum": 9}, {"type": "null"}]},
    text={"type": "string"},
) | {"$defs": {"Place": strict(rooms={"type": "array", "items": {"type": "string"}, "maxItems": 2})}}
VALUES = [
    {"count": 7, "flag": True, "place": {"rooms": ["left", "门"]}, "size": None, "text": "a {b} <c>"},
    {"count": 40, "flag": False, "maybe_kind": "b c", "place": {"rooms": []}, "size": 3, "text": "007"},
]
SCHEMAS = {"find": SCHEMA, "find_all": strict()}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Any.", "parameters": one, "strict": True}}
    for name, one in SCHEMAS.items()
]


def asked(chat, **request):
    return Exchange(Transcript(), Dialect(make_rules(chat)), Observation([USER], **request))


def allowed(matcher):
    return np.unpackbits(np.frombuffer(zlib.decompress(matcher.mask), np.uint8), bitorder="little").nonzero()[
        0
    ]


def accepts(exchange, ids):
    matcher = Matcher(exchange.constraint)
    for token in ids[:-1]:
        if token not in allowed(matcher):
            return False
        matcher.add(token)
    return ids[-1] in allowed(matcher)


def wandered(chat, exchange, seed):
    """The message of a model that is drawn to markup, and now and then types out a way to end a value."""
    rng, matcher, ids, plan = random.Random(seed), Matcher(exchange.constraint), [], []
    markup = {*chat.tokenizer.added_tokens_decoder, *chat.literal('"'), *chat.literal("'")}
    tags = regex.findall(r"\n?<[^<>]+>", chat.calls.spelled([{"id": "c00000000", "function": CALL}]))
    tags += [chat.form.after_reasoning, "</think>"]
    while not ids or ids[-1] not in chat.stop_token_ids:
        choices = allowed(matcher).tolist()
        if len(choices) > 200 and not plan and rng.random() < 0.3:
            plan = chat._encoding.continuing(rng.choice(tags))
        plan = plan if plan and plan[0] in choices else []
        liked = [one for one in choices if one in markup] if rng.random() < 0.5 else []
        ids.append(plan.pop(0) if plan else rng.choice(liked or choices))
        assert len(ids) < 5000
        if ids[-1] not in chat.stop_token_ids:
            matcher.add(ids[-1])
    return exchange.answer(Sample(ids, []))[1].message


CALL = {"name": "f", "arguments": {"a": "b"}}


@pytest.mark.parametrize("template", TEMPLATES)
def test_whatever_is_drawn_fits_the_schema_or_is_a_call_that_fits_its_tool(template):
    chat, called = chat_for(template), set()
    requests = [
        {"schema": SCHEMA},
        {"schema": SCHEMA, "tools": TOOLS},
        {"tools": TOOLS},
        {"tools": TOOLS, "tool_choice": "required"},
        {"tools": TOOLS, "tool_choice": "required", "tool_name": "find", "parallel_calls": False},
    ]
    for seed, request in enumerate(4 * requests):
        message = wandered(chat, asked(chat, **request), seed)
        for call in (calls := calls_of(message)):
            called.add(call["name"])
            jsonschema.validate(call["arguments"], SCHEMAS[call["name"]])
        if "schema" in request and not calls:
            jsonschema.validate(json.loads(message["content"]), SCHEMA)
        assert calls or "tool_choice" not in request
        assert [call["name"] for call in calls] == ["find"] or "tool_name" not in request
    assert "find" in called


@pytest.mark.parametrize("kind", ["byte-level", "sentencepiece"])
@pytest.mark.parametrize("template", TEMPLATES)
def test_what_sft_would_teach_is_allowed_and_a_wrong_value_is_not(template, kind):
    chat = chat_for(template, kind)
    thought = {"reasoning_content": "A {plan}." * chat.form.reasons_in_a_field}

    def calling(*pairs, text=""):
        calls = [tool_call(*pair, "c00000000") for pair in pairs[: None if chat.calls.allows_several else 1]]
        return chat.message_ids({"content": text * chat.calls.keeps_text, "tool_calls": calls, **thought})

    free, formal = asked(chat, tools=TOOLS), asked(chat, tools=TOOLS, schema=SCHEMA)
    for value in VALUES:
        assert accepts(free, calling(("find", value), ("find_all", {}), text="Let me look."))
        assert accepts(formal, calling(("find_all", {}), ("find", value)))
        assert accepts(
            formal, chat.message_ids({"content": json.dumps(value, ensure_ascii=False), **thought})
        )
    assert accepts(free, chat.reply_ids("It is {left}.")) and not accepts(formal, chat.reply_ids("It is."))
    for wrong in ({"count": 41}, {"flag": 3}, {"other": 1}, {"place": {"rooms": ["a"] * 3}}):
        assert not accepts(free, calling(("find", VALUES[0] | wrong)))
    assert not accepts(free, calling(("lose", {})))
    loose = [{"function": one["function"] | {"strict": False}} for one in TOOLS]
    assert accepts(asked(chat, tools=loose, schema=SCHEMA), calling(("find", VALUES[0])))
    assert (
        asked(chat, tools=loose).constraint is asked(chat, tools=TOOLS, tool_choice="none").constraint is None
    )


def test_a_mask_is_just_the_tokens_after_which_a_regular_expression_can_still_match():
    chat, rng = chat_for("smollm2"), random.Random(0)
    schema = strict(left={"enum": ["wait", "door"]}, n={"type": "integer", "minimum": 0, "maximum": 99})
    pattern = regex.compile(r'[ \n]{0,3}\{"left": ?"(wait|door)", ?"n": ?[1-9]?[0-9]\}')
    texts = [chat.decode([token]) for token in range(len(chat.tokenizer))]
    for _ in range(3):
        matcher, text = Matcher(asked(chat, schema=schema).constraint), ""
        while not pattern.fullmatch(text):
            expected = [
                token for token, one in enumerate(texts) if pattern.fullmatch(text + one, partial=True)
            ]
            assert allowed(matcher).tolist() == expected
            matcher.add(token := rng.choice(expected))
            text += texts[token]
        assert set(allowed(matcher)) == chat.stop_token_ids


def test_a_string_may_spell_a_call_but_not_the_end_of_reasoning():
    chat, schema = chat_for("qwen3"), strict(a={"type": "string"})
    exchange, text = asked(chat, schema=schema, tools=TOOLS), '{"a": "<tool_call>"}'
    ids = [*chat.tokenizer.encode(text, add_special_tokens=False), chat.end_of_turn]
    assert accepts(exchange, ids) and exchange.answer(Sample(ids, []))[1].message["content"] == text
    assert not accepts(exchange, [*chat.literal('{"a": "</think>"}'), chat.end_of_turn])


def test_what_a_form_of_calls_cannot_enforce_is_refused():
    function = {"name": "f", "strict": True, "parameters": strict(a={"type": "string", "pattern": "^a$"})}
    assert asked(chat_for("qwen3"), tools=[{"function": function}]).constraint
    with pytest.raises(Unenforceable, match="'f' 'pattern' is not supported"):
        _ = asked(chat_for("qwen3_5_think"), tools=[{"function": function}]).constraint


def test_a_named_call_is_begun_with_room_for_its_arguments():
    chat = chat_for("glm4_7")
    assert chat.decode(chat.call_opening("find")).endswith("<tool_call>find")
