"""Real runs of the command line, in this process, on the tiny model."""

import csv
import json
from pathlib import Path

import pytest

from recipe import api
from recipe.cli import split_command
from recipe.runs.folder import StoredRun

ROOT = Path(__file__).parents[2]
ALGORITHMS = ("turn_ppo", "token_ppo", "mc_ppo", "reinforce", "grpo", "rloo", "gigpo", "graph")
SMALL_RUN = {
    "trainer.max_epochs": 4,
    "trainer.accelerator": "cpu",
    "trainer.enable_progress_bar": False,
    "model.quantization": "none",
    "model.dequantized_gib": 0,  # as on a GPU; with copies, bitsandbytes' layers would never run
    "model.lora_rank": 4,
    "model.sft_lr": 1e-2,
    "model.lr": 1e-3,
    "model.critic_lr": 1e-3,
    "data.env": "tests.support.envs.Doors",
    "data.demos": 16,
    "data.episodes_per_epoch": 8,
    "data.group_size": 1,  # so that a test can count on a task for each episode
    "data.minibatch_size": 4,
    "data.val_episodes": 4,
    "data.max_reply_tokens": 4,
    "phases.sft_epochs": 1,
    "phases.critic_warmup_epochs": 1,
}


def slow(*values):
    """A case of a parametrised test that only `make test-slow` runs."""
    return pytest.param(*values, marks=pytest.mark.slow)


def flags(options):
    return [
        f"--{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in options.items()
    ]


def small_run_args(base_model, root, options=None, command="fit"):
    """`options` come last and in order, so one of them may be an overlay."""
    places = {"model.base_model": base_model, "trainer.default_root_dir": str(root)}
    options = options or {}
    usual = {key: value for key, value in {**SMALL_RUN, **places}.items() if key not in options}
    return [command, *flags(usual), *flags(options)]


def overlay(algorithm):
    return {"config": str(ROOT / "configs" / "algorithms" / f"{algorithm}.yaml")}


def mixture(**members):
    """Each member is a class in tests.support."""
    specs = {name: {"class_path": f"tests.support.{member}"} for name, member in members.items()}
    return {"data.env": {"class_path": "envs.Mixture", "init_args": {"members": specs}}}


def small_run(base_model, root, options=None, command="fit"):
    return Run(small_run_args(base_model, root, options, command))


def configured(args):
    """With no CPU overlay."""
    return api.configure(*split_command(args))


def read_rows(folder):
    return StoredRun(folder).rows()


class Run:
    def __init__(self, args):
        run = api.run(configured(args))
        self.agent, self.trainer, self.path = run.agent, run.trainer, run.folder
        self.checkpoint = str(self.path / "checkpoints" / "last.ckpt")

    def callback(self, kind):
        return next(callback for callback in self.trainer.callbacks if isinstance(callback, kind))

    def metric(self, name):
        """By epoch, for the epochs that have it."""
        with (self.path / "metrics.csv").open() as file:
            return {int(row["epoch"]): float(row[name]) for row in csv.DictReader(file) if row.get(name)}

    def episodes(self, name):
        return [
            json.loads(line) for line in (self.path / "episodes" / f"{name}.jsonl").read_text().splitlines()
        ]
