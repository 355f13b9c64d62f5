import json
import math
import os
import socket
import subprocess
import sys
from contextlib import ExitStack, closing
from importlib.util import find_spec
from pathlib import Path
from urllib.request import urlopen

import pytest
from hypothesis import given
from hypothesis import strategies as st

from envs import Remote, UserError
from envs.errors import EnvFault
from envs.messages import Reply, tool_call
from envs.openenv_client import ServerError, base_url
from tests.support.conformance import Conformance, run
from tests.support.runs import small_run

pytestmark = pytest.mark.skipif(not find_spec("openenv"), reason="needs OpenEnv, to start a server")

NO_TELEMETRY = {
    "GRADIO_ANALYTICS_ENABLED": "False",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "FASTMCP_CHECK_FOR_UPDATES": "off",
    "OTEL_SDK_DISABLED": "true",
}
# The package `openenv` cannot be installed beside mcp 2. This names the Python of a venv that has it.
SERVER_PYTHON = os.environ.get("RECIPE_TEST_OPENENV")
POST = {"action_args": {"to": "Ada"}, "observation_fields": ["text", "error", "words"]}


@pytest.fixture(scope="module")
def server():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        command = [
            SERVER_PYTHON or sys.executable,
            Path(__file__).with_name("openenv_server.py"),
            str(listener.fileno()),
        ]
        process = subprocess.Popen(command, pass_fds=[listener.fileno()], env=os.environ | NO_TELEMETRY)
    try:
        urlopen(f"{url}/doors/health", timeout=600).close()  # queues until the server has started
        yield url
    finally:
        process.kill()
        process.wait()


@pytest.fixture
def remote(server):
    with ExitStack() as stack:
        yield lambda path, **arguments: stack.enter_context(closing(Remote(f"{server}/{path}", **arguments)))


class Reader(Remote):
    """Remembers the last sign, which is all that an expert needs."""

    def _text(self, fields, names):
        self.sign = super()._text(fields, names)
        return self.sign

    def expert(self):
        return self.sign.split()[-1]


class TestRemote(Conformance):
    idle_scripts = (*Conformance.idle_scripts, ("too long " * 10,))

    @pytest.fixture(scope="class")
    @classmethod
    def make_env(cls, server):
        return lambda: Reader(f"{server}/doors")


def fit_options(url, **options):
    usual = {"phases.sft_epochs": 0, "trainer.max_epochs": 2, "data.max_turns": 3}
    return {"data.env": "envs.Remote", "data.env.url": url, **usual, **options}


@pytest.mark.guard
def test_it_trains_through_fit(server, tiny_model, tmp_path):
    demos = tmp_path / "demos.jsonl"
    rows = [
        {
            "messages": [
                {"role": "user", "content": f"sign says {door}"},
                {"role": "assistant", "content": door},
            ]
        }
        for door in ["left", "right"] * 4
    ]
    demos.write_text("\n".join(map(json.dumps, rows)))
    options = {"phases.sft_epochs": 1, "trainer.max_epochs": 3, "data.demos": str(demos)}
    fit = small_run(tiny_model, tmp_path, fit_options(f"{server}/doors", **options))
    played = fit.episodes("train-0002")
    assert len({episode["task"] for episode in played}) == 8
    for episode in played:
        assert episode["end"] != "error" and len(episode["turns"]) == 3
        for turn in episode["turns"]:
            assert (turn["reward"] >= 0) == (turn["observation"] == f"sign says {turn['action']}")
    assert math.isfinite(fit.metric("policy/loss")[2])


@pytest.mark.guard
def test_a_server_with_one_session_needs_one_episode_at_a_time(server, tiny_model, tmp_path):
    options = fit_options(f"{server}/single", **{"data.env.session_wait": 0, "data.episodes_per_epoch": 4})
    with pytest.raises(UserError, match=r"CAPACITY_REACHED.*max_concurrent_envs.*data\.parallel_episodes"):
        small_run(tiny_model, tmp_path, options)
    options |= {"data.env.session_wait": 10, "data.parallel_episodes": 1}
    played = small_run(tiny_model, tmp_path, options).episodes("train-0001")
    assert [episode["end"] for episode in played] == ["truncated"] * 4


def test_null_and_boolean_rewards_become_numbers(server):
    with closing(Reader(f"{server}/doors", reset_args={"doors": 2})) as env:
        _, steps, info = run(env, 0, lambda turn: env.expert(), 5)
    assert [repr(step[1:]) for step in steps] == ["(0.0, False, False)", "(1.0, True, False)"]
    assert info == {"success": True}


@pytest.mark.parametrize("action", ["/end", "/end nan"])
def test_an_ending_with_no_reward_costs_the_episode(remote, action):
    """P17."""
    with pytest.raises(ValueError, match=r"null reward.*missing_reward") as failure:
        run(remote("doors"), 0, lambda turn: action, 1)
    assert not isinstance(failure.value, UserError)
    assert run(remote("doors", missing_reward=-1), 0, lambda turn: action, 1)[1] == [("", -1.0, True, False)]


def test_named_fields_constants_and_the_servers_flag(remote):
    env = remote("post", **POST)
    assert env.reset(seed=0)[0] == "write\n[]"
    assert env.step("dear Zoë") == ('sent to Ada\n["dear", "Zoë"]', 0.0, True, False, {"success": True})


def calling(*calls):
    listed = [tool_call(name, arguments, f"c{place}") for place, (name, arguments) in enumerate(calls)]
    return Reply("", {"role": "assistant", "content": "", "tool_calls": listed})


@pytest.mark.parametrize("path", ["shop", "bare", "own"])
def test_an_environment_of_tools_takes_each_call_as_a_step(remote, path):
    env = remote(path)
    opening, _ = env.reset(seed=4, options={"split": "val"})
    assert opening.messages == [{"role": "user", "content": "What does a pear cost?"}]
    assert {one["function"]["name"]: one["function"]["parameters"]["required"] for one in opening.tools} == {
        "price": ["name"],
        "answer": ["price"],
    }
    calls = ("price", {"name": "pear"}), ("price", {"name": "fig"}), ("price", {}), ("steal", {})
    observation, reward, *ended, info = env.step(calling(*calls))
    found, failed, *_ = (one["content"] for one in observation.messages[2:])
    assert json.loads(found) == {"price": 4} and failed.startswith("Error: ") and "fig" in failed
    assert (reward, ended) == (pytest.approx(-0.85), [False, False])
    assert [info["metrics"][f"tool_{kind}"] for kind in ("exceptions", "bad_arguments", "unknown")] == [1] * 3
    _, reward, *ended, _ = env.step(calling(("answer", {"price": 4}), ("answer", {"price": 5})))
    assert (reward, ended) == (1.75, [True, False])


def test_with_tools_an_answer_in_words_ends_the_episode_and_the_servers_fault_is_no_result(remote):
    env = remote("shop")
    env.reset(seed=0)
    assert env.step("Four.")[1:4] == (0.0, True, False)
    env.reset(seed=0)
    with pytest.raises(EnvFault, match="the till broke"):
        env.step(calling(("price", {"name": "/raise"})))


def test_an_environment_of_tools_with_no_task_needs_a_system_prompt(remote):
    with pytest.raises(UserError, match=r"no task\. Set Remote's system_prompt"):
        remote("shop", reset_args={"opening": "none"})
    assert str(remote("shop", reset_args={"opening": "none"}, system_prompt="Shop.").reset(seed=0)[0]) == ""


@pytest.mark.skipif(
    not SERVER_PYTHON, reason="RECIPE_TEST_OPENENV is unset, and openenv-core sends no metadata"
)
def test_metadata_opens_an_episode_only_by_name_if_it_might_hold_the_answer(remote):
    with pytest.raises(UserError, match=r"Set Remote's observation_fields.*metadata\.answer"):
        remote("shop", reset_args={"opening": "metadata"})
    env = remote("shop", reset_args={"opening": "metadata"}, observation_fields=["metadata.question"])
    assert str(env.reset(seed=0)[0]) == "What does a pear cost?"


@pytest.mark.guard
def test_an_environment_of_tools_trains_through_fit(server, tiny_model, tmp_path):
    said = calling(("price", {"name": "pear"})).message
    demos = tmp_path / "demos.jsonl"
    demos.write_text(json.dumps({"messages": [{"role": "user", "content": "A pear?"}, said]}))
    options = {"phases.sft_epochs": 1, "data.demos": str(demos), "data.max_context_tokens": 1500}
    options |= {"data.episodes_per_epoch": 2, "data.group_size": 2, "trainer.max_epochs": 3}
    fit = small_run(tiny_model, tmp_path, fit_options(f"{server}/shop", **options))
    played = [(one["end"], one["turns"][0]["observation"]) for one in fit.episodes("train-0002")]
    assert played == [("terminated", "What does a pear cost?")] * 2


def test_a_reply_that_the_server_rejects_costs_a_turn(remote):
    env = remote("doors", invalid_penalty=0.5)
    opening = env.reset(seed=0)[0]
    assert env.step("x" * 51)[:3] == ("Invalid action: String should have at most 50 characters", -0.5, False)
    assert env.step("wrong")[0] == opening


def test_an_observation_may_be_megabytes(remote):
    assert len(run(remote("doors"), 0, lambda turn: "/long", 1)[1][0][0]) == 2**21


@pytest.mark.parametrize(
    ("path", "arguments", "action", "message"),
    [
        ("doors", {}, "/raise", r"exception in its environment \(EXECUTION_ERROR\): the hinge broke"),
        ("doors", {}, "/bad", r"\(VALIDATION_ERROR\): sign: Input should be a valid string"),
        ("post", POST, "", r"lost the session \(SESSION_ERROR\)"),  # it cannot serialise a validator's error
    ],
)
def test_a_fault_on_the_server_costs_one_episode(remote, path, arguments, action, message):
    """P23."""
    env = remote(path, **arguments)
    opening = env.reset(seed=0)
    with pytest.raises(ServerError, match=message):
        env.step(action)
    assert env.reset(seed=0) == opening


def test_a_server_that_cannot_create_its_environment_says_so(remote):
    with pytest.raises(ServerError, match=r"could not create its environment \(FACTORY_ERROR\)"):
        remote("broken").reset(seed=0)


@pytest.mark.parametrize(("sent", "code"), [("{", "INVALID_JSON"), ('{"type": "dance"}', "UNKNOWN_TYPE")])
def test_a_server_that_does_not_understand_stops_the_run(remote, monkeypatch, sent, code):
    env = remote("doors")
    env.reset(seed=0)
    send = env._client._socket.send
    monkeypatch.setattr(env._client._socket, "send", lambda _: send(sent))
    with pytest.raises(UserError, match=f"{code}.*current openenv"):
        env.step("left")


def test_after_a_timeout_the_next_episode_waits_for_the_session(remote):
    """P23."""
    env = remote("single", session_wait=60)
    opening = env.reset(seed=0)
    env._client._timeout = 0.2
    with pytest.raises(TimeoutError, match=r"did not answer a step in timeout=0\.2 s"):
        env.step("/sleep")
    env._client._timeout = 60
    assert env.reset(seed=0) == opening


def test_a_session_is_taken_at_the_first_reset_and_is_free_once_closed(remote):
    """P24."""
    envs = [remote("single", session_wait=0) for _ in range(30)]
    for env in envs:
        assert env.reset(seed=0)[0].startswith("sign says")
        env.close()


def test_a_lost_connection_costs_an_episode_only_if_one_is_in_play(remote):
    env = remote("doors")
    opening = env.reset(seed=0)
    env._client._socket.socket.shutdown(socket.SHUT_RDWR)
    assert env.reset(seed=0) == opening
    env._client._socket.socket.shutdown(socket.SHUT_RDWR)
    with pytest.raises(ConnectionError, match="closed the connection in a step"):
        env.step("left")


@pytest.mark.parametrize(
    ("path", "arguments", "message"),
    [
        ("post", {}, "Set Remote's action_field. The server's fields are: kind, text, to, note"),
        ("post", {"action_field": "text"}, "also need to. Give values in action_args"),
        ("post", {"action_args": {"to": "Ada"}}, "Set Remote's observation_fields.*text, error, words"),
        ("doors", {"action_field": "dor"}, "action_field names 'dor'.*are: door"),
        ("doors", {"action_args": {"speed": 1}}, "action_args names 'speed'"),
        ("doors", {"observation_fields": ["metadata"]}, "names 'metadata'.*are: sign, doors_left"),
        ("doors", {"reset_args": {"seed": 1}}, "cannot hold a seed"),
        ("doors", {"timeout": 0}, "timeout must be a positive"),
        ("doors", {"session_wait": -1}, "session_wait must be a number of at least 0"),
        ("elsewhere", {}, "No OpenEnv server answers at .*/elsewhere.*404"),
    ],
)
def test_mistakes_are_named_by_the_constructor(remote, path, arguments, message):
    with pytest.raises(UserError, match=message):
        remote(path, **arguments)


@pytest.mark.parametrize(("listening", "cause"), [(False, "refused"), (True, "timed out")])
def test_a_server_that_is_down_or_silent_is_an_early_error(listening, cause):
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if listening:
            port.listen()
        with pytest.raises(UserError, match=f"No OpenEnv server answers at .*{cause}"):
            Remote(f"http://127.0.0.1:{port.getsockname()[1]}", timeout=0.2)


@pytest.mark.parametrize(
    ("url", "base"),
    [
        (" http://host:8000/\n", "http://host:8000"),
        ("ws://host:8000/ws", "http://host:8000"),
        ("WSS://host/games/ws/", "https://host/games"),
        ("http://ws", "http://ws"),
    ],
)
def test_the_usual_spellings_of_an_address(url, base):
    assert base_url(url) == base


@pytest.mark.parametrize("url", ["", "host:8000", "ftp://host", "http://", "http://[", "http://a:b@host"])
def test_other_addresses_are_refused(url):
    with pytest.raises(UserError, match="url must look like"):
        base_url(url)


@given(st.sampled_from(["", "http://", "wss://"]), st.text())
def test_any_text_is_an_http_address_or_a_clear_error(scheme, rest):
    try:
        assert base_url(scheme + rest).startswith(("http://", "https://"))
    except UserError as error:
        assert "url must look like" in str(error)


def test_a_missing_extra_gives_the_install_command(server, monkeypatch):
    monkeypatch.setitem(sys.modules, "websockets.sync.client", None)
    with pytest.raises(UserError, match="EXTRAS=remote"):
        Remote(f"{server}/doors")
