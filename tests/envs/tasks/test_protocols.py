"""The three protocols on a program's URL, through their makers' own clients and types."""

import json
import urllib.error
import urllib.request
from contextlib import closing, suppress
from copy import deepcopy
from functools import partial

import openai
import pytest
from pydantic import TypeAdapter

from datamodules.grammar.matching import Matcher
from envs import Program, UserError
from envs.endpoint.protocol import Refusal
from envs.endpoint.server import PROTOCOLS, Endpoint
from envs.messages import as_reply
from tests.datamodules.test_calls import chat_for
from tests.datamodules.test_grammar import allowed
from tests.support import agents
from tests.support.agents import Price
from tests.support.play import ScriptedSampler, make_rules, play
from tests.support.programs import PARAMETERS, TOOLS, ask, user

pytestmark = [
    pytest.mark.usefixtures("task_cache"),
    pytest.mark.filterwarnings("ignore:The program's requests"),
]
CALL = '<tool_call>\n{"name": "lookup", "arguments": {"name":"pear"}}\n</tool_call>'
THOUGHT = "<think>\nhm\n</think>\n\n"
PRICE = '{"is_cheap":true,"price":4}'
FINAL = f'<tool_call>\n{{"name": "final_result", "arguments": {PRICE}}}\n</tool_call>'
FUNCTION = {"type": "function", **TOOLS[0]["function"]}


class Spelling(ScriptedSampler):
    """Its ids are not those that the text would get again. It finishes a reply that the prompt has begun."""

    def __init__(self, chat, *texts):
        super().__init__([])
        self.chat, self.texts, self.constrained = chat, texts, []

    def sample(self, prompts, settings):
        [prompt], [sample], chat = prompts, super().sample(prompts, settings), self.chat
        text = self.texts[min(len(self.calls), len(self.texts)) - 1]
        if begun := chat.decode(prompt.context_ids).rpartition(chat.form.cue)[2].rpartition("</think>\n\n"):
            text = text.removeprefix(THOUGHT * bool(begun[1])).removeprefix(begun[2])
        sample.token_ids.extend(
            [*(token for letter in text for token in chat.literal(letter)), chat.end_of_turn]
        )
        sample.logprobs.extend([-1.0] * len(sample.token_ids))
        self.constrained.append(bool(prompt.constraint))
        matcher = prompt.constraint and Matcher(prompt.constraint)
        for token in sample.token_ids if matcher else ():
            assert token in allowed(matcher)
            sample.masks.append(matcher.mask)
            if token != chat.end_of_turn:
                matcher.add(token)
        return [sample]


@pytest.fixture
def seen(tmp_path):
    """What a function of the URL returns, the prompts that it brought about, and its episode."""

    def seen(function, *texts, chat=None, sampler=None):
        chat, found = chat or chat_for("qwen3"), []
        (tmp_path / "t.jsonl").write_text("{}")
        with closing(
            Program(lambda task, url: found.append(function(url)) or 1, str(tmp_path / "t.jsonl"))
        ) as env:
            rules = make_rules(chat, max_context_tokens=4000, max_turns=20)
            [episode] = play([env], sampler or Spelling(chat, *texts), rules)
        assert episode.error is None
        return found[0], [chat.decode(turn.context_ids) for turn in episode.turns], episode

    return seen


def post(url, path, **body):
    """The status, and the answer or its events."""
    try:
        with urllib.request.urlopen(f"{url}/{path}", json.dumps(body).encode(), timeout=30) as response:
            text = response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, json.load(error)
    events = [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: ")]
    return 200, events or json.loads(text)


def responding(url):
    return partial(openai.OpenAI(base_url=url, api_key="unused").responses.create, model="any")


def keeps_ids(first, second):
    """Those of the first's answer, after any reasoning."""
    return str(first.reply_ids[-20:-1])[1:-1] in str(second.context_ids)


AGENTS = {
    "agents": (partial(agents.on_agents_sdk, output_type=Price), PRICE),
    "agents, streamed": (partial(agents.on_agents_sdk, stream=True), "4"),
    "agents, by id": (partial(agents.on_agents_sdk, auto_previous_response_id=True), "4"),
    "anthropic": (agents.on_anthropic, "4"),
    "anthropic, streamed": (partial(agents.on_anthropic, stream=True, thinking={"type": "adaptive"}), "4"),
    **{
        f"pydantic-ai, {protocol}, {how}": (
            partial(agents.on_pydantic_ai, protocol=protocol, native=text == PRICE),
            text,
        )
        for protocol in ("chat", "responses", "messages")
        for how, text in (("native", PRICE), ("tool", FINAL))
    },
}


@pytest.mark.guard
@pytest.mark.parametrize("name", AGENTS)
def test_a_frameworks_agent_runs_unchanged_and_its_replies_come_back_as_their_ids(seen, name):
    agent, answer = AGENTS[name]
    found, prompts, episode = seen(lambda url: agent(url, "Pear?"), THOUGHT + CALL, answer)
    assert found == ("4" if answer == "4" else Price(is_cheap=True, price=4))
    first, second = episode.turns
    assert keeps_ids(first, second) and second.observation == "4" and second.sees_results
    assert episode.metrics == {"continued_turns": 1, "own_context_turns": 0}
    assert ("fits this schema" in prompts[0]) == (answer == PRICE)
    assert answer != PRICE or len(second.masks) == len(second.reply_ids)


def test_one_conversation_has_the_same_prompts_in_each_protocol(seen):
    def program(url):
        said = [{"role": "system", "content": "Be brief."}, *user("Pear?")]
        reply = ask(url, said, tools=TOOLS).choices[0].message
        ask(url, [*said, reply, {"role": "tool", "content": "4"}, *user("Sure?")], tools=TOOLS)
        respond = partial(responding(url), instructions="Be brief.", tools=[FUNCTION])
        first = respond(input="Pear?")
        result = [
            {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "4"},
            *user("Sure?"),
        ]
        respond(input=result, previous_response_id=first.id)
        respond(input=[*user("Pear?"), *first.output, *result])
        respond(
            input=[
                *user("Pear?"),
                *({"type": "item_reference", "id": one.id} for one in first.output),
                *result,
            ]
        )
        tools = [{"name": "lookup", "description": "A price.", "input_schema": PARAMETERS}]
        send = partial(post, url, "v1/messages", max_tokens=999, system="Be brief.", tools=tools)
        blocks = send(messages=user("Pear?"))[1]["content"]
        result = [
            {"type": "tool_result", "tool_use_id": blocks[-1]["id"], "content": "4"},
            {"type": "text", "text": "Sure?"},
        ]
        send(messages=[*user("Pear?"), {"role": "assistant", "content": blocks}, *user(result)])
        return [one.type for one in first.output], [one["type"] for one in blocks]

    kinds, _, episode = seen(program, f"{THOUGHT}Wait.\n{CALL}")
    assert kinds == (["reasoning", "message", "function_call"], ["text", "tool_use"])
    first, second = (turn.context_ids for turn in episode.turns[:2])
    assert [turn.context_ids for turn in episode.turns[2:]] == [first, second, second, second, first, second]
    assert keeps_ids(*episode.turns[:2])


def test_a_previous_response_brings_its_ids_and_not_its_instructions(seen):
    def program(url):
        respond = responding(url)
        first = respond(input="a", instructions="Be brief.")
        respond(input="b", previous_response_id=first.id)
        for lost in (respond(input="a", store=False).id, "resp_1"):
            with pytest.raises(openai.BadRequestError, match="not found") as refused:
                respond(input="b", previous_response_id=lost)
            assert refused.value.code == "previous_response_not_found"

    _, prompts, episode = seen(program, "the door says hello world")
    assert "Be brief." in prompts[0] and "Be brief." not in prompts[1] and keeps_ids(*episode.turns[:2])


@pytest.mark.guard
@pytest.mark.parametrize("limit", [999, 30])
def test_answers_and_events_are_valid_by_each_clients_own_types(seen, limit):
    import anthropic

    def program(url):
        more = {
            "input": "a",
            "tools": [FUNCTION],
            "reasoning": {"summary": "auto"},
            "max_output_tokens": limit,
        }
        whole = openai.types.responses.Response.model_validate(post(url, "responses", **more)[1])
        events = post(url, "responses", stream=True, **more)[1]
        TypeAdapter(list[openai.types.responses.ResponseStreamEvent]).validate_python(events)
        deltas = [event["delta"] for event in events if "delta" in event]
        assert deltas[:2] == ["hm", "hm"] and deltas[2] == whole.output_text
        assert [event["sequence_number"] for event in events] == list(range(len(events)))
        more = {
            "messages": user("a"),
            "max_tokens": limit,
            "thinking": {"type": "enabled", "budget_tokens": 9},
        }
        more["tools"] = [{"name": "lookup", "input_schema": PARAMETERS}]
        message = anthropic.types.Message.model_validate(post(url, "messages", **more)[1])
        TypeAdapter(list[anthropic.types.RawMessageStreamEvent]).validate_python(
            post(url, "messages", stream=True, **more)[1]
        )
        client = anthropic.Anthropic(base_url=url, api_key="unused")
        assert [one.id for one in client.models.list()] == ["policy"]
        with pytest.raises(anthropic.BadRequestError, match="prompt is too long") as refused:
            client.messages.create(model="any", max_tokens=1, messages=user("门" * 2000))
        anthropic.types.ErrorResponse.model_validate(refused.value.body)
        return whole.status, events[-1]["type"], message.stop_reason, message.content[0].thinking

    found, _, _ = seen(program, f"{THOUGHT}Wait for the door.\n{CALL}")
    status, reason = ("completed", "tool_use") if limit > 30 else ("incomplete", "max_tokens")
    assert found == (status, f"response.{status}", reason, "hm")


def test_a_message_is_continued_and_comes_back_whole(seen):
    def program(url):
        said = [*user("a"), {"role": "assistant", "content": "The door"}]
        more = {"continue_final_message": True, "add_generation_prompt": False}
        rest = ask(url, said, extra_body=more).choices[0].message.content
        reply = post(url, "messages", messages=said, max_tokens=99, stop_sequences=["?", "!"])[1]
        ask(url, [*user("a"), {"role": "assistant", "content": "The door" + rest}, *user("b")])
        return rest, reply["content"][0]["text"], reply["stop_reason"], reply["stop_sequence"]

    found, prompts, episode = seen(program, "The door says hello to the world! Wait.")
    assert found == (" says hello to the world! Wait.", " says hello to the world", "stop_sequence", "!")
    begun = [*user("a"), {"role": "assistant", "content": "The door"}]
    expected = chat_for("qwen3").tokenizer.apply_chat_template(
        begun, tokenize=False, continue_final_message=True
    )
    assert prompts[:2] == [expected] * 2 and keeps_ids(episode.turns[0], episode.turns[2])


def test_template_variables_and_reasoning_settings_reach_the_template_unless_the_run_has_set_them(seen):
    def program(url):
        ask(url, user("a"), extra_body={"chat_template_kwargs": {"enable_thinking": False, "unread": 1}})
        responding(url)(input="a", reasoning={"effort": "none"})
        post(url, "messages", messages=user("a"), max_tokens=9, thinking={"type": "disabled"})
        ask(url, user("a"))

    usual = chat_for("qwen3")
    render = partial(
        usual.tokenizer.apply_chat_template, user("a"), tokenize=False, add_generation_prompt=True
    )
    off, on = render(enable_thinking=False), render()
    assert seen(program, "a")[1] == [off, off, off, on] and off != on
    with pytest.warns(UserWarning, match="set enable_thinking, which is overridden"):
        chat = type(usual)(usual.tokenizer, template_kwargs={"enable_thinking": True})
        assert seen(program, "a", chat=chat)[1] == [off, on, on, on]


def test_without_parallel_calls_only_the_first_is_made_or_remembered(seen):
    def program(url):
        reply = ask(url, user("a"), tools=TOOLS, parallel_tool_calls=False).choices[0].message
        ask(url, [*user("a"), reply, {"role": "tool", "content": "4"}], tools=TOOLS)
        return len(reply.tool_calls)

    count, prompts, episode = seen(program, f"{CALL}\n{CALL.replace('pear', 'plum')}")
    assert (
        count == len(episode.turns[0].tool_calls) == 1 and "pear" in prompts[1] and "plum" not in prompts[1]
    )


def test_what_cannot_be_honoured_is_refused_by_name_and_is_no_turn(seen):
    image, unique = {"type": "image", "source": {}}, {"type": "array", "uniqueItems": True}
    cases = {
        "chat/completions": [
            ("guided_regex", {"guided_regex": "a"}),
            ("think", {"think": False}),
            ("min_tokens", {"min_tokens": 5}),
            ("modalities", {"modalities": ["text", "audio"]}),
            ("add_generation_prompt", {"add_generation_prompt": False}),
            ("to continue", {"continue_final_message": True}),
            ("chat_template", {"chat_template_kwargs": {"chat_template": "a"}}),
            ("response_format.type", {"response_format": {"type": "grammar"}}),
            ("uniqueItems", {"response_format": {"type": "json_schema", "json_schema": {"schema": unique}}}),
        ],
        "responses": [
            ("background", {"background": True}),
            ("conversation", {"conversation": "a"}),
            ("reasoning.mode", {"reasoning": {"mode": "pro"}}),
            ("web_search", {"tools": [{"type": "web_search"}]}),
            ("Only text", {"input": user([{"type": "input_image"}])}),
            ("computer_call", {"input": [{"type": "computer_call"}]}),
            ("uniqueItems", {"tools": [FUNCTION | {"strict": True, "parameters": unique}]}),
        ],
        "messages": [
            ("max_tokens", {"max_tokens": None}),
            ("mcp_servers", {"mcp_servers": [{"name": "a"}]}),
            ("image", {"messages": user([image])}),
            ("bash_20250124", {"tools": [{"type": "bash_20250124", "name": "bash"}]}),
            ("tool_choice", {"tool_choice": {"type": "any"}}),
        ],
    }

    def program(url):
        for path, listed in cases.items():
            usual = {"input": "a"} if path == "responses" else {"messages": user("a"), "max_tokens": 9}
            for cause, fields in listed:
                status, answer = post(url, path, **usual | fields)
                assert status == 400 and cause in answer["error"]["message"]
                assert (answer.get("type") == "error") == (path == "messages")
            assert post(url, path, **usual, metadata={"a": "b"}, unknown=None)[0] == 200

    assert len(seen(program, "a")[1]) == len(cases)


def test_a_sampler_that_ignores_a_schema_stops_the_run(seen):
    sampler = ScriptedSampler(chat_for("qwen3").reply_ids("{}"))
    with pytest.raises(UserError, match="sampler cannot constrain"):
        seen(lambda url: ask(url, user("a"), response_format={"type": "json_object"}), sampler=sampler)


def test_serves_url_takes_the_path_that_anthropics_client_makes_of_it():
    with closing(Endpoint()) as endpoint:
        url = endpoint.open(lambda call: call.answer.set_result(as_reply("4")))
        for path in ("messages", "v1/messages"):
            assert post(url, path, messages=user("a"), max_tokens=1)[1]["content"][0]["text"] == "4"


def places_in(value):
    """Each holder in it, with each of its keys."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places_in(value[key])


@pytest.mark.parametrize("path", PROTOCOLS)
def test_any_value_in_any_place_of_a_body_is_read_or_refused(path):
    form, parts = {"type": "json_schema", "schema": PARAMETERS}, [{"type": "text", "text": "a"}]
    call = {"type": "function_call", "call_id": "1", "name": "lookup", "arguments": "{}"}
    use = {"type": "tool_use", "id": "1", "name": "lookup", "input": {}}
    body = {
        "chat/completions": {
            "messages": user(parts),
            "tools": [{"type": "function", "function": FUNCTION | {"strict": True}}],
            "tool_choice": {"function": {"name": "lookup"}},
            "response_format": {"type": "json_schema", "json_schema": {"schema": PARAMETERS}},
        },
        "responses": {
            "input": [*user(parts), {"type": "reasoning", "summary": parts}, call],
            "tools": [FUNCTION],
            "text": {"format": form},
            "previous_response_id": None,
        },
        "messages": {
            "messages": [
                {"role": "assistant", "content": [{"type": "thinking", "thinking": "a"}, use]},
                *user([{"type": "tool_result", "tool_use_id": "1", "content": parts}]),
            ],
            "system": parts,
            "max_tokens": 1,
            "tool_choice": {"type": "auto"},
            "output_config": {"format": form},
        },
    }[path]
    protocol, body = PROTOCOLS[path](), deepcopy(body)
    assert protocol.read(body).schema == PARAMETERS
    for holder, key in list(places_in(body)):
        usual = holder[key]
        for holder[key] in (None, 1.5, "a", [[]], {"a": []}):
            with suppress(Refusal):
                assert all(isinstance(one["content"], str) for one in protocol.read(body).messages)
        holder[key] = usual
