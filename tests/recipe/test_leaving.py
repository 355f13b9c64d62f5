"""An export that calls a tool with no code of ours: under transformers, Ollama and llama.cpp.

Install conda-forge's two packages into separate prefixes, or Ollama crashes on loading a model.
"""

import json
import os
import re
import shutil
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress

import pytest

from recipe.cli import main
from tests.recipe.test_tool_runs import CALL, demonstration, write
from tests.support.programs import TOOLS, ask, user
from tests.support.runs import ROOT, Run, flags, small_run

pytestmark = pytest.mark.slow
FRUIT = ("pear", "apple", "fig", "plum", "lime", "kiwi", "date", "melon")


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("leaving"), []
    for name in FRUIT:
        row = json.dumps(demonstration(f"What does a {name} cost?")).replace('"pear"', f'"{name}"')
        rows.append(json.loads(row) | {"tools": TOOLS})
    options = {"model.base_model": "HuggingFaceTB/SmolLM2-135M-Instruct", "model.quantization": "none"}
    options |= {"data.demos": write(folder / "demos.jsonl", rows), "data.sft_minibatch_size": 1}
    options |= {"phases.sft_epochs": 3, "trainer.max_epochs": 3, "model.sft_lr": 1e-3}
    run = Run(["fit", *flags(options), f"--trainer.default_root_dir={folder}"])
    main(["export", str(run.path), f"--out={folder / 'agent'}", "--merge=true"])
    return folder / "agent"


def test_the_documented_lines_get_a_call_under_plain_transformers(export, monkeypatch):
    monkeypatch.chdir(export.parent)
    blocks = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs" / "reference" / "export.md").read_text())
    names = {"messages": user("What does a pear cost?"), "tools": TOOLS}
    exec(blocks[0] + blocks[-1], names)
    assert [call["function"] for call in names["message"]["tool_calls"]] == [CALL]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        return taken.getsockname()[1]


@contextmanager
def started(command, port, path, variables=None):
    with subprocess.Popen(list(map(str, command)), env=variables) as server:
        try:
            for _ in range(600):
                assert server.poll() is None
                with suppress(OSError):
                    urllib.request.urlopen(f"http://127.0.0.1:{port}{path}").close()
                    break
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.terminate()


@contextmanager
def ollama_with(export):
    if not shutil.which("ollama"):
        pytest.skip("needs ollama, which conda-forge has")
    port = free_port()
    variables = os.environ | {
        "HOME": str(export.parent),
        "OLLAMA_HOST": f"127.0.0.1:{port}",
        "OLLAMA_NO_CLOUD": "1",
    }
    variables["OLLAMA_MODELS"] = str(export.parent / "models")
    with started(["ollama", "serve"], port, "/", variables) as url:
        subprocess.run(["ollama", "create", "any"], cwd=export, env=variables, check=True)
        yield url


@pytest.fixture(scope="module")
def ollama(export):
    with ollama_with(export) as url:
        yield url


@pytest.mark.parametrize("system", ['Say "left"', 'Quote """\nPARAMETER top_k 5\n"""\u00a0{{ so }} \\n'])
def test_ollama_builds_trainings_prompt_and_keeps_its_limits(tiny_model, tmp_path, system):
    options = {"data.system_prompt": system, "trainer.max_epochs": 1, "data.val_episodes": 0}
    run = small_run(
        tiny_model, tmp_path, options | {"data.max_context_tokens": 512, "data.max_reply_tokens": 7}
    )
    main(["export", str(run.path), f"--out={tmp_path / 'agent'}", "--merge=true"])
    body = {"model": "any", "messages": user("door"), "stream": False, "_debug_render_only": True}
    with ollama_with(tmp_path / "agent") as url:
        shown, rendered = (
            json.load(urllib.request.urlopen(url.replace("/v1", path), json.dumps(body).encode()))
            for path in ("/api/show", "/api/chat")
        )
    assert {("num_ctx", "512"), ("num_predict", "7"), ("top_k", "0")} <= {
        tuple(line.split()) for line in shown["parameters"].splitlines()
    }
    assert rendered["_debug_info"]["rendered_template"] == run.agent.tokenizer.apply_chat_template(
        [{"role": "system", "content": system}, *user("door")], add_generation_prompt=True, tokenize=False
    )


def assert_calls_and_answers(url):
    messages = user("What does a pear cost?")
    message = ask(url, messages, tools=TOOLS, temperature=0, max_tokens=64).choices[0].message
    [call] = message.tool_calls
    assert {"name": call.function.name, "arguments": json.loads(call.function.arguments)} == CALL
    messages += [message, {"role": "tool", "tool_call_id": call.id, "content": "4"}]
    assert ask(url, messages, tools=TOOLS, temperature=0, max_tokens=64).choices[0].message.content == "4"


def test_ollama_gives_the_call_back_as_one(ollama):
    assert_calls_and_answers(ollama)
    with urllib.request.urlopen(ollama.replace("/v1", "/api/show"), b'{"model": "any"}') as shown:
        assert json.load(shown)["model_info"]["llama.rope.freq_base"] == 100_000


@pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama.cpp, which conda-forge has")
def test_llama_cpp_gives_the_call_back_as_one(export, ollama):
    [manifest] = (export.parent / "models" / "manifests").rglob("latest")
    layers = {
        layer["mediaType"].rpartition(".")[2]: layer["digest"]
        for layer in json.loads(manifest.read_text())["layers"]
    }
    gguf, port = export.parent / "models" / "blobs" / layers["model"].replace(":", "-"), free_port()
    command = ["llama-server", "--model", gguf, "--jinja", "--host", "127.0.0.1", "--port", port]
    with started(command, port, "/health") as url:
        assert_calls_and_answers(url)
