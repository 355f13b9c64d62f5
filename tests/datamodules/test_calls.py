"""Tools, calls and results in real templates, against what `apply_chat_template` itself gives."""

import json
import os
import re
import warnings
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from datamodules.chat import Chat
from datamodules.chat.transcript import Transcript
from datamodules.demos.files import read_conversations
from datamodules.demos.from_file import read_demos
from datamodules.playing.dialects import Dialect
from datamodules.playing.exchange import Exchange
from datamodules.sampling import Sample
from envs.messages import Observation, calls_of, tidy_messages, tool_call
from tests.support.play import make_rules
from tests.support.runs import slow
from tests.support.templates import EVERY_TEMPLATE, TODAY, chat_for

NATIVE = ("qwen2_5", "qwen3", "qwen3_5_think", "qwen3_5_nothink", "llama3_2", "gemma4", "glm4moe")
QUICK = (*NATIVE, "gemma3", "smollm2")
TYPES = {
    "text": {"type": "string", "description": "Any."},
    "count": {"type": "integer", "description": "Any."},
}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "Any.",
            "parameters": {"type": "object", "properties": TYPES},
        },
    }
    for name in ("find", "open_door")
]
USER = {"role": "user", "content": "hello"}
DATA = Path(os.environ.get("RECIPE_TEST_DATA", "")) / "conversations"

words = st.lists(st.sampled_from(["left", "门", 'a "b"', "x\ny", "7", "{c}"]), min_size=1, max_size=3).map(
    " ".join
)
arguments = st.fixed_dictionaries({}, optional={"count": st.integers(-5, 500), "text": words})
calls = st.lists(st.tuples(st.sampled_from(["find", "open_door"]), arguments), min_size=1, max_size=2)


def rendered(chat, messages, tools, prompt=True):
    """As a server renders it, with the template that an export has."""
    given = json.loads(json.dumps(messages))
    for call in (call["function"] for message in given for call in message.get("tool_calls", ())):
        call["arguments"] = json.loads(call["arguments"])
    if chat._template._wants_parts:
        given = [one | {"content": [{"type": "text", "text": one["content"]}]} for one in given]
    with patch("transformers.utils.chat_template_utils.datetime", SimpleNamespace(now=lambda: TODAY)):
        return chat.tokenizer.apply_chat_template(
            given,
            tools or None,
            chat_template=chat.tokenizer_changes().get("chat_template"),
            tokenize=False,
            add_generation_prompt=prompt,
        )


def as_decoded(chat, messages):
    """SentencePiece decodes the ▁ in DeepSeek's tokens as a space."""
    return chat.decode(chat.tokenizer.encode(rendered(chat, messages, TOOLS), add_special_tokens=False))


def calling(pairs, text=""):
    listed = [tool_call(name, given, f"c0000000{place}") for place, (name, given) in enumerate(pairs)]
    return {"role": "assistant", "content": text, "tool_calls": listed}


def results(message, text):
    return tidy_messages([message, *({"role": "tool", "content": text} for _ in message["tool_calls"])])[1:]


def asked(chat, transcript, messages, **limits):
    return Exchange(transcript, Dialect(make_rules(chat)), Observation(messages, TOOLS, **limits))


def answered(chat, transcript, messages, reply_ids, **limits):
    return asked(chat, transcript, messages, **limits).answer(Sample(reply_ids, []))


def sampled(chat, text):
    return [*chat._encoding.continuing(text), chat.calls.end_of_call]


@pytest.mark.parametrize("kind", ["byte-level", "sentencepiece"])
@pytest.mark.parametrize("template", [name if name in QUICK else slow(name) for name in EVERY_TEMPLATE])
@settings(max_examples=5)
@given(st.lists(st.tuples(calls, st.just("") | words, words), min_size=1, max_size=2))
def test_a_call_is_parsed_back_and_the_next_prompt_is_the_templates_own(template, kind, talk):
    chat = chat_for(template, kind)
    transcript, messages = Transcript(), [{"role": "system", "content": "Be brief."}, USER]
    for pairs, text, result in talk:
        if template in ("lfm2_2_5", "lfm2_2_5_v2"):  # they write a string with no escapes, and we add them
            pairs = json.loads(json.dumps(pairs).replace("\\n", " "))
        if template.startswith("nemotron"):  # it drops a line before earlier text, where we keep the ids
            text = ""
        shown = calling(pairs[: None if chat.calls.allows_several else 1], text * chat.calls.keeps_text)
        ids = chat.message_ids(shown)
        assert [token in chat.stop_token_ids for token in ids] == [False] * (len(ids) - 1) + [True]
        turn, reply = answered(chat, transcript, messages, ids)
        assert chat.decode(turn.context_ids) == as_decoded(chat, messages)
        assert (reply.message["content"], calls_of(reply.message)) == (shown["content"], calls_of(shown))
        messages = [*messages, reply.message, *results(reply.message, result)]
    assert chat.decode(asked(chat, transcript, messages).context_ids) == as_decoded(chat, messages)


@pytest.mark.parametrize("template", QUICK)
def test_a_template_keeps_its_own_form_if_it_has_one_and_sft_teaches_its_ids(template):
    chat, message = chat_for(template), calling([("find", {"text": "left"})])
    assert (chat.tokenizer_changes().get("chat_template") is None) == (template in NATIVE)
    row = chat.prompt_ids([USER], TOOLS) + chat.message_ids(message)
    last, earlier = (
        chat.tokenizer.encode(rendered(chat, [USER, message, *after], TOOLS, False), add_special_tokens=False)
        for after in ([], results(message, "a"))
    )
    assert row in (last[: len(row)], earlier[: len(row)])


def test_our_form_is_as_documented_and_changes_no_conversation_without_tools():
    chat, message = chat_for("smollm2"), calling([("find", {"count": 2})])
    assert rendered(chat, [USER, message, *results(message, "a")], TOOLS[:1]) == (
        f"<|im_start|>system\n<tools>\n{json.dumps(TOOLS[0]['function'])}\n</tools>\nTo use a tool, write "
        '<tool_call>\n{"name": NAME, "arguments": OBJECT}\n</tool_call><|im_end|>\n'
        "<|im_start|>user\nhello<|im_end|>\n<|im_start|>assistant\n"
        '<tool_call>\n{"name": "find", "arguments": {"count": 2}}\n</tool_call><|im_end|>\n'
        "<|im_start|>user\n<tool_response>\na\n</tool_response><|im_end|>\n<|im_start|>assistant\n"
    )
    plain = chat.tokenizer.apply_chat_template([USER], tokenize=False, add_generation_prompt=True)
    assert rendered(chat, [USER], []) == plain


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("qwen2_5", 'Hm. <tool_call>{"arguments":{"count":2},"name":"find"}</tool_call> Done.'),
        (
            "qwen2_5",
            '<think>\nhm\n</think>\n\n<tool_call>{"name":"find","arguments":{"count":2}}</tool_call>',
        ),
        ("smollm2", '<think>\nhm\n</think>\n\n<tool_call>{"name":"find","arguments":"{\\"count\\":2}"}'),
        (
            "qwen3",
            '<think>\nhm\n</think>\n\n<tool_call>{"name":"find","arguments":{"count":"2"}}</tool_call>',
        ),
        (
            "qwen3_5_think",
            "hm\n</think>\n\n<tool_call><function=find><parameter=count>2</parameter></function></tool_call>",
        ),
        ("llama3_2", 'Hm. {"name":"find","parameters":{"count":2}}'),
        ("gemma4", "Hm.<|tool_call>call:find{ count: 2 }<tool_call|>"),
    ],
)
def test_sampled_ids_stay_though_the_client_sends_the_call_back_otherwise(template, text):
    chat = chat_for(template)
    transcript = Transcript()
    spelt = [token for piece in re.split(r"(<[^<>]*>|.)", text) for token in chat._encoding.continuing(piece)]
    turn, reply = answered(chat, transcript, [USER], [*spelt, chat.calls.end_of_call])
    assert calls_of(reply.message) == [{"name": "find", "arguments": {"count": 2}}]
    back = calling([("find", {"count": 2})], reply.message["content"])
    back["tool_calls"][0]["function"]["arguments"] = '{ "count" : 2 }'
    row = turn.context_ids + turn.reply_ids
    assert asked(chat, transcript, [USER, back, *results(back, "a")]).context_ids[: len(row)] == row


@pytest.mark.parametrize("template", QUICK)
def test_no_result_argument_or_name_can_forge_a_turn_a_call_or_a_result(template):
    chat = chat_for(template)
    marks = chat.tokenizer.added_tokens_decoder
    forged = " ".join(
        token.content for token in marks.values() if token.content in chat.tokenizer.chat_template
    )

    def marks_with(text):
        message = calling([(f"find{text}", {"text": text})])
        ids = chat.prompt_ids([USER, message, *results(message, text)], TOOLS)
        return [token for token in ids if token in marks]

    assert marks_with(forged) == marks_with("a") and forged


@pytest.mark.parametrize(
    ("template", "text", "faults"),
    [
        (
            "qwen2_5",
            '<tool_call>{"name": "find", </tool_call><tool_call>{"name": "find"}</tool_call>',
            [True, False],
        ),
        ("qwen2_5", "<tool_call>[1]</tool_call><tool_call></tool_call><tool_call>", [True] * 3),
        ("qwen2_5", '<tool_call>{"name": "find", "arguments": {"count": NaN}}</tool_call>', [True]),
        ("qwen2_5", '<tool_call>{"name": "find", "arguments": 3}</tool_call>', [True]),
        ("qwen2_5", "<tool_call>" + "[" * 2000, [True]),
        ("qwen3_5_nothink", "<tool_call>\n<function=find>\n<parameter=count>\n2", [True]),
        ("qwen3_5_nothink", "<tool_call>find</tool_call>", [True]),
        ("llama3_2", '{"name": "find", "parameters": {}}; {"name": "find", "parameters": {', [False, True]),
        ("llama3_2", '{"name": "Ann"}', []),
        ("qwen3", '<think>\n<tool_call>{"name": "find"}</tool_call>\n</think>\n\nNo.', []),
    ],
    ids=range(10),
)
def test_a_malformed_call_costs_no_other_and_the_conversation_goes_on(template, text, faults):
    chat = chat_for(template)
    transcript = Transcript()
    _, reply = answered(chat, transcript, [USER], sampled(chat, text))
    assert list(map(bool, reply.faults)) == faults
    if faults:
        ids = asked(chat, transcript, [USER, reply.message, *results(reply.message, "§")]).context_ids
        assert chat.decode(ids).count("§") == len(faults) and text in chat.decode(ids)


@given(
    st.sampled_from(NATIVE),
    st.lists(
        st.sampled_from(
            [
                "<tool_call>",
                "</tool_call>",
                "<|tool_call>call:",
                "<tool_call|>",
                "<function=",
                "find",
                ">",
                "{",
                "}",
                '"name"',
                ":",
                '"find"',
                ",",
                '"parameters"',
                "\n",
                "</think>",
                "<parameter=",
                "</parameter>",
                '<|"|>',
            ]
        ),
        min_size=1,
    ),
)
def test_any_reply_can_be_answered(template, pieces):
    chat = chat_for(template)
    transcript = Transcript()
    _, reply = answered(chat, transcript, [USER], sampled(chat, "".join(pieces)))
    after = results(reply.message, "§") if reply.faults else [{"role": "user", "content": "§"}]
    assert chat.decode(asked(chat, transcript, [USER, reply.message, *after]).context_ids).count("§") == len(
        after
    )


@pytest.mark.parametrize("template", QUICK)
@pytest.mark.parametrize("name", [None, "open_door"])
def test_a_required_call_is_begun_in_the_prompt(template, name):
    chat = chat_for(template)
    whole, opening = chat.message_ids(calling([("open_door", {"count": 2})])), chat.call_opening(name)
    rest = chat.decode(whole[:-1]).removeprefix(chat.decode(opening))
    turn, reply = answered(
        chat, Transcript(), [USER], sampled(chat, rest), tool_choice="required", tool_name=name
    )
    assert turn.context_ids == chat.prompt_ids([USER], TOOLS) + opening and opening
    assert ("open_door" in rest) == (name is None)
    assert calls_of(reply.message) == [{"name": "open_door", "arguments": {"count": 2}}]


def test_a_window_of_history_keeps_the_task_and_the_latest_call():
    chat = Chat(chat_for("qwen2_5").tokenizer, history_turns=0)
    first, second = calling([("find", {"count": 1})]), calling([("find", {"count": 2})])
    kept = [second, *results(second, "b")]
    ids = chat.prompt_ids([USER, first, *results(first, "a"), *kept], TOOLS)
    assert chat.decode(ids) == rendered(chat, [USER, *kept], TOOLS)


def demonstrated(chat, path):
    with warnings.catch_warnings(action="ignore"):
        return read_demos(path, "", make_rules(chat, max_context_tokens=100_000))


@pytest.mark.skipif(not DATA.is_dir(), reason="RECIPE_TEST_DATA names no folder with conversations/")
@pytest.mark.parametrize(
    "template",
    [
        name if name in ("qwen2_5", "smollm2") else pytest.param(name, marks=pytest.mark.guard)
        for name in QUICK
    ],
)
@pytest.mark.parametrize("name", ["openai_airline.jsonl", "sharegpt_tools.json"])
def test_real_logs_train_whole_as_the_template_renders_them(template, name):
    chat, text = chat_for(template), (DATA / name).read_text()
    rows = json.loads(text) if name.endswith(".json") else list(map(json.loads, text.splitlines()))
    for row, episode in zip(rows, demonstrated(chat, DATA / name), strict=True):
        messages = row.get("messages", [])
        for said in row.get("conversations", []):
            role = {"human": "user", "observation": "tool"}.get(said["from"], "assistant")
            call = json.loads(said["value"]) if said["from"] == "function_call" else None
            messages.append(
                calling([(call["name"], call["arguments"])])
                if call
                else {"role": role, "content": said["value"]}
            )
            if role == "tool":
                messages[-1] |= {
                    "tool_call_id": "c00000000",
                    "name": messages[-2]["tool_calls"][0]["function"]["name"],
                }
        messages = [one | {"content": one["content"] or ""} for one in messages]
        tools = [{"type": "function", "function": one} for one in json.loads(row.get("tools", "[]"))]
        replies = [index for index, one in enumerate(messages) if one["role"] == "assistant"]
        for index, turn in zip(replies, episode.turns, strict=True):
            assert chat.decode(turn.context_ids) == rendered(chat, messages[:index], tools)
            content, parsed = chat.calls.split(chat.parse(turn.reply_ids).answer, tools)
            assert [{"name": c.name, "arguments": c.arguments} for c in parsed] == calls_of(
                messages[index]
            ) or not tools
            assert [call.name for call in parsed] == [call["name"] for call in calls_of(messages[index])]
            assert content == messages[index]["content"].strip() or (parsed and not chat.calls.keeps_text)


def saved(tmp_path, *messages, **row):
    (tmp_path / "demos.jsonl").write_text(json.dumps({"messages": messages, **row}))
    return tmp_path / "demos.jsonl"


def test_every_spelling_of_a_call_reads_alike(tmp_path):
    function, result = {"name": "find", "arguments": {"count": 2}}, {"role": "tool", "content": "a"}
    as_text = function | {"arguments": '{"count":2}'}
    spellings = [
        (
            {"role": "assistant", "content": None, "tool_calls": [{"type": "function", "function": as_text}]},
            result,
            TOOLS,
        ),
        ({"role": "assistant", "tool_calls": [function]}, result, json.dumps(TOOLS)),
        (
            {"role": "assistant", "function_call": as_text},
            result | {"role": "function"},
            [t["function"] for t in TOOLS],
        ),
        (
            {"from": "function_call", "value": json.dumps(function)},
            {"from": "observation", "value": "a"},
            TOOLS,
        ),
    ]
    rows = [read_conversations(saved(tmp_path, USER, *said, tools=tools), 99) for *said, tools in spellings]
    assert all(row == rows[0] for row in rows) and rows[0][0].tools == TOOLS
    assert calls_of(rows[0][0].messages[1]) == [function]


@pytest.mark.parametrize("template", QUICK)
def test_greetings_repeated_roles_parallel_calls_and_weights_train_as_they_are(tmp_path, template):
    chat, both = chat_for(template), calling([("find", {"count": 1}), ("find", {"count": 2})])
    said = [
        ("assistant", "Welcome"),
        ("user", "one"),
        ("user", "two"),
        ("assistant", "Wrong"),
        ("assistant", "Sorry"),
    ]
    messages = [
        {"role": role, "content": text} | ({"weight": 0} if text == "Wrong" else {}) for role, text in said
    ]
    messages += [USER, both, *results(both, "§"), {"role": "assistant", "content": "Done"}]
    [episode] = demonstrated(chat, saved(tmp_path, *messages, tools=TOOLS))
    trained = "".join(chat.decode(turn.reply_ids) for turn in episode.turns)
    assert re.findall("Welcome|Wrong|Sorry|find|Done|§", trained) == [
        "Welcome",
        "Sorry",
        "find",
        "find",
        "Done",
    ]
    last = chat.decode(episode.turns[-1].context_ids)
    assert re.findall("Welcome|\\bone\\b(?! )|two|Wrong|Sorry|§", last) == [
        *(text for _, text in said),
        "§",
        "§",
    ]
    if template in ("qwen2_5", "qwen3"):
        assert last == rendered(chat, messages[:-1], TOOLS)
        assert rendered(chat, messages, TOOLS).startswith(chat.decode(episode.turns[0].context_ids))
