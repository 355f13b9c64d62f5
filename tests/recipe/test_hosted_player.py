"""`play` with a hosted model that wants its replies back, and does not always give a whole one."""

import json

import pytest

from envs.messages import tool_call
from recipe.cli import main
from tests.recipe.test_own_agent import CALL, on_program, on_tasks
from tests.support.agents import Price
from tests.support.runs import small_run_args
from tests.support.services import completion, service


def played(answer, tiny_model, tmp_path, options):
    """The requests, and the conversations that were saved."""
    file = tmp_path / "taught.jsonl"
    with service(answer) as server:
        player = {"player": server.url, "player_model": "m", "save": str(file)}
        main(small_run_args(tiny_model, tmp_path, options | player, "play"))
    return server.requests, [json.loads(line)["messages"] for line in file.read_text().splitlines()]


@pytest.mark.guard
@pytest.mark.parametrize("history_turns", [None, 1])
def test_each_episodes_replies_go_back_as_they_came(tiny_model, tmp_path, history_turns):
    given = {}

    def answer(body):
        last = body["messages"][-1].get("tool_call_id", "")
        if len(last) > 5:
            return completion(content="4")
        number, step = len(given), len(last) and len(last) - 3
        name = f"{number:03d}" + "-" * (step + 1)
        call = tool_call(CALL["name"], CALL["arguments"], name) | {"extra_content": {"signature": name}}
        said = completion("tool_calls", content=None, tool_calls=[call], reasoning_content=f" {name}\n")
        given[name] = said["choices"][0]["message"]
        return said

    options = {"episodes": 2, "at_once": 1, "data.max_turns": 4, "data.history_turns": history_turns}
    options |= {"player_extra_body": {"reasoning_effort": "none"}}
    bodies, saved = played(answer, tiny_model, tmp_path, on_tasks(tmp_path) | options)
    assert len(bodies) == 8 and len(saved) == 2 and "signature" not in json.dumps(saved)
    for body in bodies:
        assert set(body) == {"model", "messages", "tools", "reasoning_effort"}
        replies, results = body["messages"][1::2], body["messages"][2::2]
        assert replies == [given[result["tool_call_id"]] for result in results]
    assert len(bodies[-1]["messages"]) == 1 + 2 * (history_turns or 3)


@pytest.mark.guard
@pytest.mark.usefixtures("task_cache")
def test_a_programs_schema_reaches_the_teacher_and_the_demonstration(tiny_model, tmp_path):
    options = on_program(tmp_path) | {"data.max_context_tokens": 1000}
    options["data.env"]["init_args"]["run"] = "tests.support.agents.priced"
    said = json.dumps({"is_cheap": True, "price": 3})
    (first, second), saved = played(lambda body: completion(content=said), tiny_model, tmp_path, options)
    schema = first["response_format"]["json_schema"]["schema"]
    assert schema["properties"] == Price.model_json_schema()["properties"] and "response_format" not in second
    assert json.dumps(schema) in first["messages"][0]["content"]
    assert saved[0] == [*first["messages"], {"role": "assistant", "content": said}]


@pytest.mark.guard
def test_an_episode_with_a_reply_that_is_not_whole_counts_and_is_not_saved(tiny_model, tmp_path, capsys):
    firsts = iter(
        [
            completion("length", content="le"),
            completion("content_filter", content="left"),
            completion(content=None, refusal="No."),
            completion("length", content="left; then I", reasoning_content="first"),
        ]
    )

    def answer(body):
        has_spoken = any(one["role"] == "assistant" for one in body["messages"])
        return completion(content="left") if has_spoken else next(firsts)

    options = {"data.env": "tests.support.broken.Sound", "data.stop_strings": [";"], "episodes": 4}
    bodies, [saved] = played(answer, tiny_model, tmp_path, options | {"at_once": 1})
    assert [one["content"] for one in saved if one["role"] == "assistant"] == ["left;", "left"]
    assert bodies[-1]["messages"][-2]["reasoning_content"] == "first" and "stop" not in bodies[-1]
    out = capsys.readouterr().out
    assert out.count("not saved. A reply was") == 3 and "Saved 1 of 4" in out
