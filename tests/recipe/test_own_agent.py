"""A user's program through `fit`, `serve`, and `play` with a hosted model."""

import json
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import openai
import pytest
import torch

from recipe.cli import main
from tests.recipe.test_cli import refusal
from tests.recipe.test_tool_runs import CALL, on_tasks, write
from tests.support import programs
from tests.support.runs import ALGORITHMS, ROOT, Run, overlay, slow, small_run, small_run_args

pytestmark = pytest.mark.usefixtures("task_cache")
KEY = "sk-made-up-for-this-test"


def on_program(folder):
    files = {
        split: write(folder / f"{split}.jsonl", ({"prompt": f"door {first + n}"} for n in range(8)))
        for split, first in (("train", 10), ("val", 30), ("test", 50))
    }
    return {
        "data.env": {
            "class_path": "envs.Program",
            "init_args": {"run": "tests.support.programs.chatting", **files},
        },
        "data.val_temperature": 0,
        "data.env_workers": 0,
        "phases.sft_epochs": 0,
        "phases.critic_warmup_epochs": 0,
        "trainer.max_epochs": 2,
    }


def weights(run):
    return torch.load(run.checkpoint)["state_dict"]


@pytest.mark.guard
@pytest.mark.parametrize(
    "name", [name if name in ("token_ppo", "gigpo") else slow(name) for name in ALGORITHMS]
)
def test_each_algorithm_trains_a_program(tiny_model, tmp_path, name):
    run = small_run(tiny_model, tmp_path, on_program(tmp_path) | overlay(name) | {"data.val_episodes": 0})
    assert (
        run.metric("train/continued_turns") == {0: 1, 1: 1}
        and max(run.metric("policy/grad_norm").values()) > 0
    )
    assert {turn["reward"] for episode in run.episodes("train-0001") for turn in episode["turns"][:-1]} == {0}


@pytest.mark.guard
def test_a_program_trains_to_the_very_weights_of_the_same_agent_as_tasks(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr("envs.tasks.toolbox.Toolbox._error", lambda *_: "Error")
    options = on_tasks(tmp_path, reward="tests.support.tools.by_length") | {"data.val_episodes": 0}
    sft = {
        "phases.sft_epochs": 6,
        "trainer.max_epochs": 6,
        "data.sft_minibatch_size": 1,
        "model.sft_lr": 3e-3,
    }
    sft |= {"model.lora_rank": 32, "model.lora_targets": ["all-linear", "lm_head"]}
    options["model.adapter"] = str(small_run(tiny_model, tmp_path, options | sft).path / "adapter")
    options |= {
        "phases.sft_epochs": 0,
        "trainer.max_epochs": 3,
        "data.episodes_per_epoch": 16,
        "model.lr": 1e-4,
    }
    files = {split: options["data.env"]["init_args"][split] for split in ("train", "val", "test")}
    program = {
        "class_path": "envs.Program",
        "init_args": {"run": "tests.support.programs.as_tasks_would", **files},
    }
    first, second = (small_run(tiny_model, tmp_path, options | env) for env in ({}, {"data.env": program}))
    assert (
        min(first.metric("train/tool_calls").values()) > 0
        and min(first.metric("policy/grad_norm").values()) > 0
    )
    torch.testing.assert_close(weights(second), weights(first), atol=0, rtol=0)


@pytest.fixture(scope="module")
def run(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("program")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(folder))
        return small_run(
            tiny_model, folder, on_program(folder) | {"model.quantization": "nf4", "model.lr": 1e-2}
        )


@pytest.fixture(scope="module")
def served(run):
    command = [sys.executable, "-m", "recipe", "serve", run.path, "--port=0"]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield re.search(r"http://127.0.0.1:\d+/v1", server.stdout.readline())[0]
        finally:
            server.send_signal(signal.SIGTERM)
    assert server.returncode == 143


@pytest.mark.slow
def test_a_run_in_workers_that_is_resumed_equals_an_unbroken_one(run, tiny_model, tmp_path):
    options = on_program(tmp_path) | {"model.quantization": "nf4", "model.lr": 1e-2, "data.env_workers": 4}
    half = small_run(tiny_model, tmp_path, options | {"trainer.max_epochs": 1})
    resumed = Run(["fit", f"--ckpt_path={half.path}", "--trainer.max_epochs=2"])
    torch.testing.assert_close(weights(resumed), weights(run), atol=0, rtol=0)


@pytest.mark.guard
def test_the_trained_function_gets_validations_replies_through_serve(run, served):
    episodes = run.episodes("val-0001")
    tasks = [{"prompt": episode["turns"][0]["observation"], "texts": []} for episode in episodes]
    with ThreadPoolExecutor() as threads:
        rewards = list(threads.map(programs.chatting, tasks, [served] * len(tasks)))
    actions = [[turn["action"] for turn in episode["turns"]] for episode in episodes]
    assert [task["texts"] for task in tasks] == actions and rewards == [one["return"] for one in episodes]
    assert actions != [[turn["action"] for turn in episode["turns"]] for episode in run.episodes("val-start")]
    assert [model.id for model in openai.OpenAI(base_url=served, api_key="a").models.list()] == [
        run.path.name
    ]
    with pytest.raises(openai.BadRequestError, match="maximum context length is 4096"):
        programs.ask(served, programs.user("door " * 5000))


@pytest.mark.guard
def test_a_teacher_behind_serve_ends_with_the_figures_of_test(run, served, tmp_path, capsys):
    main(["test", f"--ckpt_path={run.path}", f"--trainer.default_root_dir={tmp_path}"])
    expected = capsys.readouterr().out.strip().splitlines()[-2:]
    main(
        ["play", f"--config={run.path / 'config.yaml'}", f"--player={served}", "--split=test", "--episodes=4"]
    )
    assert capsys.readouterr().out.strip().splitlines()[-2:] == expected


@contextmanager
def hosted(answer):
    """A server on which `answer(body, key)` gives a status and a message."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            status, message = answer(body, self.headers["authorization"])
            self.send_response(status)
            self.send_header("content-type", "application/json")
            self.send_header("retry-after-ms", "1")
            self.end_headers()
            self.wfile.write(
                json.dumps(
                    {"choices": [{"message": message}]} if status == 200 else {"error": message}
                ).encode()
            )

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield {"player": f"http://127.0.0.1:{server.server_port}/v1", "player_model": "big"}
        finally:
            server.shutdown()


@pytest.mark.guard
def test_a_teacher_plays_at_one_time_is_retried_and_its_successes_become_demonstrations(
    tiny_model, tmp_path, capsys, monkeypatch
):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    refused, together = set(), threading.Barrier(4, timeout=30)

    def answer(body, key):
        assert (key, body["model"], body["tools"][0]["function"]["name"]) == (
            f"Bearer {KEY}",
            "big",
            "lookup",
        )
        prompt = body["messages"][0]["content"]
        if prompt not in refused:
            refused.add(prompt)
            if len(refused) <= 4:
                together.wait()
            return 429, {"message": "Slow down."}
        if len(body["messages"]) == 1:
            function = CALL | {"arguments": json.dumps(CALL["arguments"])}
            return 200, {
                "role": "assistant",
                "tool_calls": [{"id": "1", "type": "function", "function": function}],
            }
        return 200, {"role": "assistant", "content": "4" if int(prompt[-1]) % 2 else "5"}

    options, file = on_tasks(tmp_path), tmp_path / "taught.jsonl"
    with hosted(answer) as player:
        more = {**player, "save": str(file), "only_successes": True}
        for count in (4, 8):  # the second goes on after the last task that was saved
            main(small_run_args(tiny_model, tmp_path, options | more | {"episodes": count}, "play"))
    saved = [json.loads(line)["messages"] for line in file.read_text().splitlines()]
    assert len(refused) >= 8 and sorted(row[0]["content"] for row in saved) == sorted(
        p for p in refused if int(p[-1]) % 2
    )
    assert KEY not in file.read_text() + "".join(capsys.readouterr())
    main(small_run_args(tiny_model, tmp_path, options | {"data.demos": str(file)}, "check"))
    assert f"holds {len(saved)} demonstrations, with {len(saved)} calls" in capsys.readouterr().out


def test_a_teacher_plays_a_text_game_and_a_refused_key_is_never_shown(
    tiny_model, tmp_path, capsys, monkeypatch
):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    options = {"data.env": "tests.support.broken.Sound", "save": str(file := tmp_path / "taught.jsonl")}
    with hosted(
        lambda body, key: (200, {"role": "assistant", "content": "left", "reasoning_content": "hm"})
    ) as player:
        main(small_run_args(tiny_model, tmp_path, options | player, "play"))
    assert json.loads(file.read_text())["messages"][-1] == {
        "role": "assistant",
        "content": "left",
        "reasoning_content": "hm",
    }
    with hosted(lambda body, key: (401, {"message": f"Wrong key: {key}"})) as player:
        message = refusal(capsys, small_run_args(tiny_model, tmp_path, options | player, "play"))
    assert "OPENAI_API_KEY" in message and KEY not in message
