"""The Docker backend against a stand-in for the `docker` command. No engine is ever called."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from envs import Outage, SWEGym, UserError

IMAGE = "xingyaoww/sweb.eval.x86_64.acme_s_calc-1:latest"
REAL_CLIENT = shutil.which("docker")
HISTORY = """
git init; git config user.name a; git config user.email a@localhost; git add -A; git commit -m old; git tag v1
echo later > fix; git add -A; git commit -m later; git tag v2; git reset --hard v1
"""


@pytest.fixture
def row(tmp_path, monkeypatch, make_row, unpack):
    """A task, with its image in the stand-in, which keeps its state in `tmp_path`."""
    image = tmp_path / "images" / IMAGE
    row = unpack(make_row(), image / "testbed")
    subprocess.run(["bash", "-ec", HISTORY], cwd=image / "testbed", check=True, capture_output=True)
    for folder in (image / "opt/miniconda3/bin", image / "tmp", tmp_path / "bin", tmp_path / "containers"):
        folder.mkdir(parents=True)
    (image / "opt/miniconda3/bin/activate").write_text(
        f"[ $1 = testbed ] && export PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 PATH='{sys.prefix}/bin':$PATH"
    )
    program = tmp_path / "bin" / "docker"
    program.write_text(
        f"#!/bin/sh\nexec '{sys.executable}' -S '{Path(__file__).parent}/docker_stand_in.py' \"$@\""
    )
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(program.parent), prepend=os.pathsep)
    monkeypatch.setenv("STAND_IN", str(tmp_path))
    monkeypatch.setenv("STAND_IN_PYTHON", sys.prefix)
    return row


def calls(tmp_path, verb):
    return [
        call for call in map(json.loads, (tmp_path / "calls").read_text().splitlines()) if call[0] == verb
    ]


def containers(tmp_path):
    return list((tmp_path / "containers").iterdir())


@pytest.mark.guard
def test_an_episode_is_graded_in_a_second_container(row, start, play_expert, tmp_path):
    env = start(row, sandbox="docker", variables={"GIVEN": "a b"})
    seen = env.step("bash echo $GIVEN; git log --all --reflog --format=%s; git tag")[0]
    assert seen == "a b\nStart\nv1"
    assert play_expert(env)[2]["success"]
    assert len(calls(tmp_path, "run")) == 2 and not containers(tmp_path)
    for call in calls(tmp_path, "run"):
        assert IMAGE in call and call[call.index("--network") + 1] == "none"


@pytest.mark.guard
def test_the_deadline_and_background_jobs_are_handled_inside(row, start, tmp_path):
    env = start(row, sandbox="docker", command_timeout=2)
    # A `sleep` that lived on would hold the output open, and the lock.
    assert env.step("bash flock lock sleep 999")[0] == "[stopped after 2 s]"
    assert env.step("bash exec 9>lock; flock 9; sleep 999 & echo started")[0] == "started"
    assert env.step("bash flock lock echo free; exit 137")[0] == "free\n[exit status 137]"
    env.reset(seed=0)
    assert len(containers(tmp_path)) == 1


def test_no_container_outlives_a_killed_worker(row, save, tmp_path, eventually):
    """P23."""
    program = (
        f"import envs; env = envs.SWEGym({save(row)!r}, 'docker'); env.reset(); print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], process_group=0, **pipes) as worker:
        worker.stdout.readline()
        assert containers(tmp_path)
        os.killpg(worker.pid, signal.SIGKILL)
    eventually(lambda: not containers(tmp_path))
    assert not calls(tmp_path, "rm")


def test_a_container_that_the_agent_wrecked_earns_nothing(row, start, tmp_path):
    env = start(row, sandbox="docker")
    shutil.rmtree(containers(tmp_path)[0])
    assert env.step("submit")[1:3] == (0, True)


@pytest.mark.guard
def test_an_engine_that_dies_is_an_outage_whatever_the_action(row, start, tmp_path):
    env = start(row, sandbox="docker")
    assert "exit status 1" in env.step("bash echo Cannot connect to the Docker daemon; exit 1")[0]
    (tmp_path / "engine-is-down").touch()
    for action in ("bash ls", "view calc/core.py", "submit"):
        with pytest.raises(Outage, match="lost its Docker engine"):
            env.step(action)
    (tmp_path / "engine-is-down").unlink()


def test_what_is_missing_is_named(row, start, tmp_path):
    with pytest.raises(Outage, match=r"(?s)acme_s_other-2:latest: .*pull access denied"):
        start({**row, "instance_id": "acme__other-2"}, sandbox="docker")
    with pytest.raises(UserError, match="has no image"):
        SWEGym("builtin", "docker")
    (tmp_path / "engine-is-down").touch()
    with pytest.raises(UserError, match="cannot reach a Docker engine: Cannot connect"):
        start(row, sandbox="docker")


@pytest.mark.skipif(REAL_CLIENT is None, reason="needs Docker's client, for its --help")
def test_every_option_is_in_the_real_clients_help(row, start, tmp_path):
    start(row, sandbox="docker").close()
    for verb in ("run", "exec", "rm"):
        manual = subprocess.run([REAL_CLIENT, verb, "--help"], capture_output=True, text=True, check=True)
        used = {word for call in calls(tmp_path, verb) for word in call if word.startswith("--")}
        assert used and used <= set(re.findall(r"--[a-z-]+", manual.stdout))
