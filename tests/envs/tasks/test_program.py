"""`Program` as the collector plays it, with real clients on its URL."""

import json
import threading
import urllib.error
from contextlib import closing
from functools import partial

import openai
import pytest

from datamodules.playing.collector import Pacing, collect
from datamodules.playing.game import Game
from datamodules.playing.policy import PolicyPlayer
from datamodules.playing.task import Task
from datamodules.sampling import Sample
from datamodules.workers.pool import EnvPool
from envs import Program
from tests.envs.tasks.test_tools import CHAT, SETTINGS, call, script
from tests.support import programs
from tests.support.play import ScriptedSampler, make_rules, play
from tests.support.programs import TOOLS, ask, plain_post, user

pytestmark = pytest.mark.usefixtures("task_cache")
ODD_CALL = '<think>\nhm\n</think>\n\n<tool_call>{"arguments":{"name":"pear"},"name":"lookup"}</tool_call>'


@pytest.fixture
def played(tmp_path):
    def played(function, sampler, prompt="Pear?", **limits):
        (tmp_path / "t.jsonl").write_text(json.dumps({"prompt": prompt}))
        with closing(Program(function, str(tmp_path / "t.jsonl"))) as env:
            [episode] = play([env], sampler, make_rules(CHAT, **{"max_context_tokens": 20_000, **limits}))
        return episode

    return played


@pytest.fixture
def seen(played):
    """What a function of the URL returns, and its episode."""

    def seen(function, sampler, **limits):
        found = []
        episode = played(lambda task, url: found.append(function(url)) or 1, sampler, **limits)
        assert episode.error is None
        return found[0], episode

    return seen


@pytest.mark.parametrize(
    "name", ["loop", "async_loop", "streaming_loop", pytest.param("langgraph_agent", marks=pytest.mark.guard)]
)
def test_a_real_clients_calls_are_turns_that_go_on_from_the_sampled_ids(played, name):
    episode = played(getattr(programs, name), script(ODD_CALL, "4"))
    first, second = episode.turns
    assert (episode.end, episode.success, first.reward, second.reward) == ("terminated", True, 0, 1)
    row = first.context_ids + first.reply_ids
    assert second.context_ids[: len(row)] == row and (first.reply, second.observation) == (ODD_CALL, "4")
    assert episode.metrics == {"continued_turns": 1, "own_context_turns": 0}


@pytest.mark.guard
def test_smolagents_requires_each_call_and_only_the_sampled_rest_is_the_reply(played):
    opening = CHAT.decode(CHAT.call_opening(None))
    rests = [
        text.removeprefix(opening) for text in (call("lookup", name="pear"), call("final_answer", answer="4"))
    ]
    replies = [[*CHAT.tokenizer.encode(rest), CHAT.end_of_turn] for rest in rests]
    episode = played(programs.smolagents_agent, ScriptedSampler(*replies))
    assert episode.success and [turn.reply_ids for turn in episode.turns] == replies
    assert all(CHAT.decode(turn.context_ids).endswith(opening) for turn in episode.turns)


def test_an_edited_history_and_a_sub_agent_get_contexts_of_their_own(seen):
    def program(url):
        said = [*user("a"), ask(url, user("a")).choices[0].message]
        ask(url, user("a sub-agent's task"))
        ask(url, [*said, *user("b")])
        ask(url, [*user("a"), {"role": "assistant", "content": "In short."}, *user("b")])

    _, episode = seen(program, script("left"))
    assert episode.metrics == {"continued_turns": 1, "own_context_turns": 2}
    assert ["left" in CHAT.decode(turn.context_ids) for turn in episode.turns] == [False, False, True, False]


@pytest.mark.parametrize(
    ("options", "content", "reason", "kept"),
    [
        ({}, "left right wait", "stop", 4),
        ({"max_tokens": 2}, "left right", "length", 2),
        ({"max_completion_tokens": 1, "max_tokens": 3}, "left", "length", 1),
        ({"stop": ["ig", "wait"]}, "left r", "stop", 2),
    ],
)
def test_a_requests_limits_end_the_turn_where_the_client_sees_it_end(seen, options, content, reason, kept):
    reply, episode = seen(lambda url: ask(url, user("a"), **options), script("left right wait"))
    [turn], [choice] = episode.turns, reply.choices
    assert (choice.message.content, choice.finish_reason) == (content, reason)
    assert len(turn.reply_ids) == len(turn.sampled_logprobs) == reply.usage.completion_tokens == kept
    assert reply.usage.total_tokens == len(turn.context_ids) + kept


def test_tool_choice_none_reads_no_call(seen):
    def program(url):
        return [ask(url, user("a"), tools=TOOLS, tool_choice=how).choices[0] for how in ("auto", "none")]

    (calling, silent), _ = seen(program, script(text := call("lookup", name="pear")))
    assert (calling.finish_reason, calling.message.content) == ("tool_calls", None)
    assert (silent.finish_reason, silent.message.content, silent.message.tool_calls) == ("stop", text, None)


def test_sampling_settings_are_overridden_with_one_warning(seen):
    with pytest.warns(UserWarning) as warned:
        seen(
            lambda url: [ask(url, user("a"), temperature=0, top_p=0.5, presence_penalty=0) for _ in "ab"],
            script("a"),
        )
    assert [str(one.message).partition(", which")[0] for one in warned if one.category is UserWarning] == [
        "The program's requests set temperature, top_p"
    ]


def test_a_bad_request_gets_openais_error_and_is_no_turn(seen):
    image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
    bodies = [b"{", [], {"messages": []}, {"messages": image}, {"messages": [{"role": "robot"}]}]
    for more in ({"n": 2}, {"stop": 3}, {"max_tokens": 0}, {"tool_choice": "required"}, {"tools": [1]}):
        bodies.append({"messages": user("a"), **more})

    def program(url):
        for body in bodies:
            with pytest.raises(urllib.error.HTTPError) as refused:
                plain_post(url, body)
            assert (refused.value.code, json.load(refused.value)["error"]["type"]) == (
                400,
                "invalid_request_error",
            )
        root, secret, _ = url.rsplit("/", 2)
        for other in (f"{root}/v1", f"{root}/{secret[::-1]}/v1"):
            with pytest.raises(openai.NotFoundError):
                ask(other, user("a"))
        ask(url, user("a"))
        return url

    url, episode = seen(program, script("a"))
    assert len(episode.turns) == 1 and url.startswith("http://127.0.0.1:") and len(url.split("/")[3]) >= 32


def test_a_full_context_is_an_error_that_a_program_may_recover_from(seen, played):
    def recovering(url):
        with pytest.raises(openai.BadRequestError, match="maximum context length is 200 tokens") as refused:
            ask(url, user("door " * 200))
        ask(url, user("door"))
        return refused.value.code

    code, episode = seen(recovering, script("a"), max_context_tokens=200)
    assert (code, episode.end, episode.total_reward) == ("context_length_exceeded", "terminated", 1)
    episode = played(
        lambda task, url: [ask(url, user("door " * n)) for n in (1, 200)],
        script("a"),
        max_context_tokens=200,
        context_penalty=0.5,
    )
    assert (episode.end, episode.hit_context_limit, episode.total_reward) == ("truncated", True, -0.5)


class Late(ScriptedSampler):
    """Its first reply comes only after the client has given up on it."""

    def __init__(self, *replies):
        super().__init__(*map(CHAT.reply_ids, replies))
        self.given_up = threading.Event()

    def sample(self, prompts, settings):
        assert self.given_up.wait(30)
        return super().sample(prompts, settings)


@pytest.mark.parametrize("client", ["openai", "plain"])
def test_a_retry_is_no_second_turn_and_a_second_draw_is(seen, client):
    sampler = Late("left", "right")

    def program(url):
        if client == "plain":
            with pytest.raises(TimeoutError):
                plain_post(url, {"messages": user("a")}, timeout=0.3)
            threading.Timer(0.3, sampler.given_up.set).start()
            return [
                plain_post(url, {"messages": user("a")})["choices"][0]["message"]["content"] for _ in "ab"
            ]
        threading.Timer(1, sampler.given_up.set).start()
        return [ask(url, user("a"), 5, timeout=0.3).choices[0].message.content for _ in "ab"]

    texts, episode = seen(program, sampler)
    assert texts == [turn.reply for turn in episode.turns] == ["left", "right"]


def test_calls_at_one_time_are_all_served_and_the_last_is_paid(played):
    episode = played(programs.side_by_side, script("left", "right", "wait"))
    assert [turn.reward for turn in episode.turns] == [0, 0, 3]


FAULTS = {
    "sound": ("terminated", ""),
    "silent": ("error", "without a call"),
    "raise": ("error", "KeyError: 'raise'"),
    "exit": ("error", "SystemExit"),
    "text": ("error", "must return a finite number"),
    "long": ("truncated", ""),
    "endless": ("truncated", ""),
}


@pytest.mark.parametrize("how", FAULTS)
def test_a_fault_costs_only_the_episode_and_a_limit_is_no_way_out_of_the_update(played, how):
    before = set(threading.enumerate())
    episode = (
        played(programs.faulty, script("a"), how, max_turns=2)
        if how != "silent" and FAULTS[how][0] != "error"
        else None
    )
    if episode is None:
        with pytest.raises(ValueError, match=f"None of 1 episodes.*{FAULTS[how][1]}"):
            played(programs.faulty, script("a"), how)
    else:
        assert (episode.end, episode.total_reward) == (FAULTS[how][0], how == "sound")
    for thread in set(threading.enumerate()) - before:
        if thread.name == "recipe-program":
            thread.join(10)
            assert not thread.is_alive()


class Counting(ScriptedSampler):
    def sample(self, prompts, settings):
        self.calls.append(len(prompts))
        return [Sample(CHAT.reply_ids("a"), []) for _ in prompts]


@pytest.mark.slow
def test_workers_batch_their_calls_and_one_that_hangs_costs_only_its_episode(tmp_path):
    kinds = {**FAULTS, "hang": ("error", "longer than data.env_timeout")}
    (path := tmp_path / "t.jsonl").write_text("\n".join(json.dumps({"prompt": how}) for how in kinds))
    (val := tmp_path / "v.jsonl").write_text('{"prompt": "other"}')
    factory, sampler = partial(Program, "tests.support.programs.faulty", str(path), str(val)), Counting()
    with closing(EnvPool(factory, None, timeout=8)) as pool:
        tasks, pacing = [Task("train", n, n) for n in range(8)], Pacing(8, max_failure_rate=1)
        episodes = collect(
            tasks, pool, make_rules(CHAT, max_turns=2), PolicyPlayer(sampler, SETTINGS), pacing
        )
    assert sampler.calls == [7, 2]
    assert sorted(episode.end for episode in episodes) == sorted(end for end, _ in kinds.values())
    assert all(any(cause in (episode.error or "") for episode in episodes) for _, cause in kinds.values())


def test_async_programs_that_block_do_not_wait_for_each_other(tmp_path):
    async def blocking(task, url):
        return len(ask(url, user("a"), 0, timeout=5).choices)

    (tmp_path / "t.jsonl").write_text("{}")
    with closing(EnvPool(partial(Program, blocking, str(tmp_path / "t.jsonl")))) as pool:
        episodes = collect(
            [Task("train", n, n) for n in range(2)],
            pool,
            make_rules(CHAT),
            PolicyPlayer(script("a"), SETTINGS),
            Pacing(2),
        )
    assert [episode.success for episode in episodes] == [True, True]


def test_another_players_reply_is_not_cut_in_this_models_tokens(tmp_path):
    def program(task, url):
        return ask(url, user("a"), max_tokens=3).choices[0].message.content == "1234567"

    (tmp_path / "t.jsonl").write_text("{}")
    with closing(EnvPool(partial(Program, program, str(tmp_path / "t.jsonl")))) as pool:
        game = Game(pool, Task("train", 0, 0), make_rules(CHAT))
        game.settle()
        game.play({"role": "assistant", "content": "1234567"})
        game.settle()
    assert game.episode.success
