"""Two CPU ranks over gloo, against one rank."""

import csv
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from datamodules.ranks import Ranks
from tests.support.runs import ROOT, overlay, small_run_args
from tests.support.two_ranks import outcome
from tests.support.vllm.server import Server

pytestmark = pytest.mark.guard

LOOPBACK = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
UNEVEN = {"data.env": "tests.support.two_ranks.Uneven"}
COMPARED = {
    "turn_ppo": {"kl.target": 0.01, "data.max_turns": 3, "advantages.bootstrap_truncated": True},
    "grpo": {
        **overlay("grpo"),
        "data.group_size": 4,
        "data.episodes_per_epoch": 12,
        "data.minibatch_size": 6,
    },
    "dagger": {
        "data.env": "tests.support.two_ranks.NotedWalk",
        "phases.dagger_epochs": 2,
        "trainer.max_epochs": 3,
    },
    # With no first validation, the reference has to play.
    "judged": {
        "data.judge": "tests.support.judges.by_merit",
        "data.group_size": 4,
        "data.minibatch_size": 8,
        "phases.sft_epochs": 0,
        "trainer.max_epochs": 1,
        "trainer.num_sanity_val_steps": 0,
    },
    # One rank has nothing to play, validate or update.
    "lonely": {
        "data.demos": 1,
        "data.episodes_per_epoch": 1,
        "data.val_episodes": 1,
        "advantages.whiten": False,
    },
}


def arguments(model, root, options, command="fit"):
    return small_run_args(model, root, {**UNEVEN, **options}, command)


@pytest.fixture(scope="module")
def by_rank(tiny_model, tmp_path_factory):
    root = tmp_path_factory.mktemp("ranks")
    with Server(tiny_model) as server:
        runs = {
            **COMPARED,
            "stopped": {**COMPARED["turn_ppo"], "trainer.max_epochs": 3},
            "resumed": {**COMPARED["turn_ppo"], "ckpt_path": "<stopped>/checkpoints/last.ckpt"},
            "float16": {**COMPARED["lonely"], "model.dtype": "float16"},
            "failing": {"data.env.fails_on_rank": 1},
            "served": {"model.sampler": "modules.VLLMServerSampler", "model.sampler.url": server.url},
        }
        args = {
            name: arguments(tiny_model, root / name, {**runs[name], "trainer.devices": 2}) for name in runs
        }
        tested = {
            "ckpt_path": "<turn_ppo>/checkpoints/last.ckpt",
            "data.val_episodes": 5,
            "trainer.devices": 2,
        }
        args["tested"] = arguments(tiny_model, root / "tested", tested, "test")
        (root / "runs.json").write_text(json.dumps(args))
        torchrun = "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2"
        command = [sys.executable, *torchrun.split(), "-m", "tests.support.two_ranks", root / "runs.json"]
        subprocess.run(command, cwd=ROOT, env=LOOPBACK, check=True, timeout=400)
        assert not server.engine.adapters and len(server.engine.ever_loaded) == 9  # as many as one rank loads
    return [torch.load(root / f"rank-{rank}.pt") for rank in range(2)]


def metrics(seen):
    with (Path(seen["path"]) / "metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    return [
        {name: float(value) for name, value in row.items() if value and "time/" not in name} for row in rows
    ]


def episodes(seen):
    files = sorted((Path(seen["path"]) / "episodes").iterdir())
    return {file.stem: [json.loads(line) for line in file.read_text().splitlines()] for file in files}


def flat(weights):
    return torch.cat([weight.flatten().float() for weight in weights.values()])


@pytest.mark.parametrize("name", COMPARED)
def test_two_ranks_make_the_updates_of_one(by_rank, tiny_model, tmp_path, name):
    alone, (first, second) = (
        outcome(arguments(tiny_model, tmp_path, COMPARED[name])),
        (r[name] for r in by_rank),
    )
    assert torch.equal(flat(first["weights"]), flat(second["weights"]))
    assert (flat(first["weights"]) - flat(alone["weights"])).norm() <= 1e-5 * flat(alone["weights"]).norm()
    for ours, expected in zip(first["gradients"], alone["gradients"], strict=True):
        assert expected.norm() > 1e-3
        torch.testing.assert_close(ours, expected, atol=1e-5, rtol=0)
    for ours, expected in zip(metrics(first), metrics(alone), strict=True):
        assert ours == pytest.approx(expected, rel=1e-3, abs=1e-4)

    def story(seen):
        return {
            file: [(row["task"], row["group"], [turn["reply"] for turn in row["turns"]]) for row in rows]
            for file, rows in episodes(seen).items()
        }

    assert story(first) == story(alone)
    assert sorted(first["played"] + second["played"]) == alone["played"]  # so no group is on both
    assert bool(second["played"]) == (name != "lonely")
    assert list(Path(first["path"]).parent.iterdir()) == [Path(second["path"])]


def test_they_finish_when_all_of_one_ranks_episodes_fail(by_rank):
    first, second = (rank["failing"] for rank in by_rank)
    assert torch.equal(flat(first["weights"]), flat(second["weights"]))
    last = metrics(first)[-1]
    assert (last["epoch"], last["train/errors"], last["val/errors"]) == (3, 4, 2)
    assert last["policy/grad_norm"] > 0
    assert [row["end"] for row in episodes(first)["train-0003"]] == ["terminated", "error"] * 4


def test_a_rank_with_no_share_follows_the_loss_scale(by_rank):
    first, second = (rank["float16"] for rank in by_rank)
    assert first["gradients"] and torch.equal(flat(first["weights"]), flat(second["weights"]))


def test_they_resume_exactly(by_rank):
    for rank in by_rank:
        assert torch.equal(flat(rank["resumed"]["weights"]), flat(rank["turn_ppo"]["weights"]))
        assert not torch.equal(flat(rank["resumed"]["weights"]), flat(rank["stopped"]["weights"]))


def test_they_share_a_server(by_rank):
    assert 0 < metrics(by_rank[0]["served"])[-1]["policy/sampler_gap"] < 1e-4


def test_each_held_out_task_is_played_once(by_rank):
    played = episodes(by_rank[0]["tested"])["test"]
    assert len({row["task"] for row in played}) == len(played) == 5
    (row,) = metrics(by_rank[0]["tested"])
    assert row["test/return"] == pytest.approx(sum(episode["return"] for episode in played) / 5)


def recipe(args, **variables):
    command = [sys.executable, "-m", "recipe", *args]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, cwd=ROOT, env=LOOPBACK | variables, **pipes)


@pytest.mark.slow
def test_one_ranks_mistake_ends_them_all_with_one_message(tiny_model, tmp_path):
    options = {"trainer.devices": 2, "phases.sft_epochs": 0, "data.env.refuses_on_rank": 1}
    run = recipe(arguments(tiny_model, tmp_path, {**options, "data.env.notes": str(tmp_path)}))
    out, err = run.communicate(timeout=200)  # which waits for the other rank too, since it holds the pipes
    assert (run.returncode, out.count("Run folder"), err.count("no licence")) == (2, 1, 1), err
    assert "error: On rank 1: no licence on this rank" in err and "Traceback" not in err
    assert len(list(tmp_path.glob("closed-*"))) == 4 and err.count("To resume") == 1


@pytest.mark.slow
def test_two_nodes_as_slurm_starts_them(by_rank, tiny_model, tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    job = {"SLURM_NTASKS": "2", "SLURM_JOB_NAME": "run", "SLURM_LOCALID": "0", "SLURM_NNODES": "2"}
    job |= {"SLURM_NTASKS_PER_NODE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    args = arguments(tiny_model, tmp_path, {**COMPARED["turn_ppo"], "trainer.num_nodes": 2})
    nodes = [recipe(args, **job, SLURM_PROCID=node, SLURM_NODEID=node) for node in "01"]
    printed = [node.communicate(timeout=200) for node in nodes]
    assert [node.returncode for node in nodes] == [0, 0], printed
    (folder,) = tmp_path.iterdir()
    saved = torch.load(folder / "checkpoints" / "last.ckpt")["state_dict"]
    assert torch.equal(flat(saved), flat(by_rank[0]["turn_ppo"]["weights"]))


@given(st.lists(st.integers(1, 100), max_size=20), st.integers(1, 5))
def test_shares_are_even_stretches_that_cover_everything_once(costs, count):
    shares = [Ranks(index, count).share(costs, lambda cost: cost) for index in range(count)]
    assert [cost for share in shares for cost in share] == costs
    assert max(map(sum, shares)) <= sum(costs) / count + max(costs, default=0)
