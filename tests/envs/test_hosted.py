"""`envs.Hosted` against stand-ins that are as strict as the services' manuals say."""

from contextlib import closing

import pytest

from envs import Hosted
from envs.awaiting import awaited
from envs.errors import EnvFault, UserError
from envs.hosted_wire import flaw_in
from envs.messages import Observation, tool_call
from tests.support.services import bad_request, completion, service

USER = {"role": "user", "content": "Hi"}
CALLED = [
    USER,
    {"role": "assistant", "content": "", "tool_calls": [tool_call("f", {}, "a"), tool_call("f", {}, "b")]},
    *({"role": "tool", "content": "1", "tool_call_id": one, "name": "f"} for one in "ab"),
]


def asked(answer, *observations, **options):
    """The last answer, and the requests."""
    with service(answer) as server, closing(Hosted(server.url, "m", **options)) as hosted:
        answers = [awaited(hosted.answer(one)) for one in observations or [Observation([USER])]]
    return answers[-1], server.requests


def test_only_what_the_user_set_is_sent_and_a_programs_stop_cuts_the_reply_here():
    said = completion("length", content="<think>a END</think>b END c")
    limited = Observation([USER], stop=["END"], max_tokens=9)
    answer, [body] = asked(lambda body: said, limited)
    assert body == {"model": "m", "messages": [USER], "max_completion_tokens": 9}
    assert (answer["content"], flaw_in(answer)) == ("<think>a END</think>b ", "")
    more = {"reasoning_effort": "none", "max_completion_tokens": None}
    _, [body] = asked(lambda body: said, limited, temperature=0, stop=["x"], extra_body=more)
    assert body == {"model": "m", "messages": [USER], "temperature": 0, "stop": ["x"]} | {
        "reasoning_effort": "none"
    }


def test_a_reply_that_a_program_has_begun_is_refused_and_not_answered_afresh():
    with pytest.raises(UserError, match="has begun"):
        asked(lambda body: completion(content="a"), Observation([USER], prefill="{"))


def test_added_fields_make_another_teacher_and_cannot_replace_ours():
    identities = [Hosted("http://u", "m", extra_body=one).identity for one in (None, {}, {"seed": 1})]
    assert identities[0] == identities[1] == ["Hosted", "http://u", "m", {}] != identities[2]
    with pytest.raises(UserError, match="cannot set `stream`"):
        Hosted("http://u", extra_body={"stream": True})
    with pytest.raises(EnvFault, match=r"set reasoning_effort to 'none'.*extra_body"):
        asked(lambda body: bad_request("To use function tools, set reasoning_effort to 'none'."))


@pytest.mark.parametrize(
    ("has_it", "field"),
    [
        (lambda reply: reply.get("reasoning_content"), "reasoning_content"),
        (lambda reply: "google" in reply["tool_calls"][0].get("extra_content", ()), "thought_signature"),
    ],
)
def test_the_policys_replies_get_a_placeholder_only_where_the_service_demands_it(has_it, field):
    def strict(body):
        refused = 400, [{"error": {"message": f"Missing {field}"}}]
        return completion(content="ok") if has_it(body["messages"][1]) else refused

    answer, bodies = asked(strict, Observation(CALLED), Observation(CALLED))
    assert answer["content"] == "ok" and len(bodies) == 3 and bodies[0]["messages"][1] == CALLED[1]
    with pytest.raises(EnvFault, match=field):
        asked(lambda body: bad_request(f"Missing {field}"), Observation(CALLED))


@pytest.mark.parametrize(
    "failure",
    [
        {"error": {"code": 429, "message": "Busy"}},
        {"error": "Busy"},
        {"choices": [completion("error", content="Hal")["choices"][0] | {"error": {"message": "Busy"}}]},
    ],
)
def test_an_error_with_status_200_is_retried_and_then_named(failure):
    answers = iter([failure, completion(content="ok")])
    assert asked(lambda body: next(answers))[0]["content"] == "ok"
    with pytest.raises(EnvFault, match="Busy"):
        asked(lambda body: failure)


def test_a_lack_of_credit_stops_the_run():
    with pytest.raises(UserError, match="No credit"):
        asked(lambda body: {"error": {"code": 402, "message": "No credit"}})


@pytest.mark.parametrize(
    ("body", "flaw"),
    [
        (completion(content="a", refusal=None), ""),
        (completion("tool_calls", content=None, tool_calls=[tool_call("f", {}, "a")]), ""),
        (completion(content=None, refusal="No."), "refusal"),
        (completion("length", content="a"), "length"),
        (completion("model_length", content="a"), "model_length"),
        ({"choices": [{"finish_reason": "content_filter: PROHIBITED_CONTENT"}]}, "PROHIBITED"),
        (completion(content=" ", reasoning_content="hm"), "empty"),
    ],
)
def test_a_reply_that_is_not_whole_is_known(body, flaw):
    found = flaw_in(asked(lambda _: body)[0])
    assert flaw in found and bool(flaw) == bool(found)


@pytest.mark.parametrize(
    ("usage", "counts"),
    [
        (None, (0, 0)),
        ({"prompt_tokens": 7, "completion_tokens": 2}, (7, 2)),
        ({"prompt_tokens": 7, "completion_tokens": 2, "total_tokens": 39}, (7, 32)),
    ],
)
def test_an_answer_has_the_services_counts_with_hidden_reasoning(usage, counts):
    answer, _ = asked(lambda body: completion(content="a") | {"usage": usage})
    assert answer["usage"] == dict(zip(("prompt_tokens", "completion_tokens"), counts, strict=True))
