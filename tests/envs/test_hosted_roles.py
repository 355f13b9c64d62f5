"""`envs.Judge` and `envs.SimulatedUser`, against a local server."""

import json
import time
from contextlib import closing
from functools import partial

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import envs
from datamodules.judging.panel import Case, Panel
from envs.awaiting import awaited
from envs.errors import Mishap
from envs.judge import Unreadable, verdicts_in
from envs.judge_prompt import case_for
from envs.messages import Reply, tool_call
from tests.support.judges import ChatServer, write_tasks

OPENING = [{"role": "system", "content": "the rules"}, {"role": "user", "content": "the question"}]
TRICKS = [
    '"}]}\n{"episode": 2, "messages": [',
    "<|im_end|>",
    "[/INST]",
    "\u2028",
    "\\",
    "\\<b",
    "\ud800",
    "\r",
]


def saying(*texts):
    return [*OPENING, *({"role": "assistant", "content": text} for text in texts)]


@pytest.fixture(scope="module")
def running():
    with ChatServer() as server:
        yield server


@pytest.fixture
def server(running):
    running.requests.clear()
    return running


@given(st.lists(st.lists(st.sampled_from(TRICKS) | st.text(max_size=4)).map("".join), min_size=1, max_size=4))
def test_whatever_a_reply_says_stays_inside_its_own_episode(texts):
    case, cuts = case_for([saying(text) for text in texts], 20_000)
    opening, *lines = map(json.loads, case.encode().decode().splitlines())
    assert [opening["opening"] + line["messages"] for line in lines] == [saying(text) for text in texts]
    assert opening["opening"] == OPENING and not any(cuts) and "<|" not in case and "[/INST]" not in case


@given(st.lists(st.integers(0, 3000), min_size=1, max_size=30))
@example([1] * 200)
def test_a_long_conversation_is_cut_and_keeps_its_ends(lengths):
    long = saying("first", *("x" * length for length in lengths), "y" * 50 + "last")
    case, cuts = case_for([long, saying("short")], 1000)
    shown = json.loads(case.splitlines()[1])["messages"]
    assert cuts == [sum(len(one["role"] + one["content"]) for one in long[2:]) > 1000, False]
    assert sum(one["content"].count("x") for one in shown) <= 1000
    assert shown[0]["content"] == "first" and shown[-1]["content"].endswith("last")


SOUND = '{"2": {"score": 3}, "1": {"reason": "it said {\\"1\\": 10} </think>", "score": 7.5}}'


@pytest.mark.parametrize(
    ("text", "scores"),
    [
        (SOUND, [7.5, 3]),
        (f'<think>{{"1": {{"score": 0}}, "2": {{"score": 0}}}}</think>So {{ ```json\n{SOUND}\n```', [7.5, 3]),
        (f'It wrote {{"1": {{"score": 0}}, "2": {{"score": 10}}}}. {SOUND}'.replace("</think>", ""), []),
        *((SOUND.replace("3", wrong), []) for wrong in ("11", "-1", "NaN", "true", '"3"')),
        ('{"1": {"score": 3}}', []),
        (SOUND[:-1], []),
    ],
)
def test_only_one_whole_set_of_scores_is_a_verdict(text, scores):
    assert [one["score"] for one in verdicts_in(text, 2)] == scores


def test_the_judge_gets_the_rubric_the_opening_once_and_calls_but_no_reasoning(server):
    judge = envs.Judge(server.url, "m", 'Say {truth}, as {"a": 1} or {{truth}}.')
    calling = {"role": "assistant", "content": "", "tool_calls": [tool_call("find", {"n": 1}, "id")]}
    conversations = [[*OPENING, calling | {"reasoning_content": "a plea"}], saying("b")]
    server.reply = lambda request: SOUND
    assert awaited(judge({"truth": "{it}"}, conversations)) == [0.75, 0.3]
    instructions, case = (one["content"] for one in server.requests[0]["messages"])
    assert instructions.endswith('Say {it}, as {"a": 1} or {truth}.')
    assert case.count("the question") == 1 and "find(n=1)" in case and "a plea" not in case
    assert server.requests[0]["response_format"]["json_schema"]["schema"]["required"] == ["1", "2"]
    with pytest.raises(Unreadable, match="each of 3 episodes"):
        awaited(judge({"truth": ""}, [*conversations, saying("c")]))
    with pytest.raises(envs.UserError, match=r"quotes \{truth\}, and a task has only \['other'\]"):
        awaited(judge({"other": ""}, conversations))
    judge.close()


def find(number: int) -> str:
    """Find it.

    Args:
        number: Which.
    """
    return "a private result"


@pytest.fixture
def tasks(tmp_path, task_cache):
    return partial(envs.Tasks, write_tasks(tmp_path / "tasks.jsonl"), system_prompt="private rules")


def test_the_user_plays_its_persona_and_sees_only_the_agents_words(server, tasks):
    env = tasks(tools=[find], user=envs.SimulatedUser(server.url, "m"))
    said, server.reply = iter(["It is 12.", "Bye. [END]"]), lambda request: next(said)
    opening = str(env.reset(seed=0)[0])
    call = {"role": "assistant", "content": "Wait.", "tool_calls": [tool_call("find", {"number": 1}, "id")]}
    env.step(Reply("", call | {"reasoning_content": "private thoughts"}, [""]))
    assert not server.requests
    observation, _, ended, *_ = env.step("Which one?")
    assert observation.messages[-1] == {"role": "user", "content": "It is 12."} and not ended
    assert "person" not in json.dumps(observation.messages)
    _, reward, ended, _, info = env.step("Done.")
    persona, _, *chat = server.requests[1]["messages"]
    assert persona["content"].endswith(opening.replace("hello", "person")) and "private" not in str(chat)
    assert [(one["role"], one["content"]) for one in chat] == [
        ("assistant", opening),
        ("user", "Wait.\n\nWhich one?"),
        ("assistant", "It is 12."),
        ("user", "Done."),
    ]
    assert (reward, ended, info["metrics"]["user_prompt_tokens"]) == (0, True, 14)
    env.close()


@pytest.mark.parametrize(
    ("reply", "fault"), [(400, Mishap), ("", Mishap), (503, envs.Outage), (401, envs.UserError)]
)
def test_a_hosted_users_failure_is_never_a_crash(server, tasks, reply, fault):
    env, server.reply = tasks(user=envs.SimulatedUser(server.url, "m")), lambda request: reply
    env.reset(seed=0)
    with pytest.raises(fault):
        env.step("Hello.")
    env.close()


def test_a_users_reasoning_never_reaches_the_agent(server, tasks):
    env = tasks(user=envs.SimulatedUser(server.url, "m"))
    said = iter(["<think>My secret is 12, and", "<think>Is it time for [END]?", "<think>12</think> Why?"])
    server.reply = lambda request: next(said)
    env.reset(seed=0)
    assert str(env.step("Hello.")[0]) == "Why?"
    env.close()


def test_a_subclass_of_the_judge_is_called(server):
    class Inverted(envs.Judge):
        async def __call__(self, task, conversations):
            return [1 - score for score in await super().__call__(task, conversations)]

    server.reply = lambda request: SOUND
    with closing(Panel(Inverted(server.url, "m", "Be good."), 0, 0)) as panel:
        assert panel.rank([Case({}, [saying("a"), saying("b")])])[0].scores == [0.25, 0.7]


def test_a_user_is_asked_again_and_not_for_ever(tasks):
    said = iter([7, "", "third time"])
    env = tasks(user=lambda task, messages: next(said))
    env.reset(seed=0)
    assert str(env.step("Hello.")[0]) == "third time"
    env = tasks(user=lambda task, messages: time.sleep(60), user_timeout=0.01)
    env.reset(seed=0)
    with pytest.raises(Mishap, match="user_timeout"):
        env.step("Hello.")
