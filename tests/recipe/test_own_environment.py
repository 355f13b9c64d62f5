"""A user's environment: the shipped example, its own metrics, and rewards that are no number."""

import csv
import math
import shutil
import subprocess
import sys
from typing import ClassVar

import pytest

from envs import UserError
from modules.training.metrics import EpochMetrics
from tests.support.envs import Script, going
from tests.support.play import play
from tests.support.runs import ROOT, overlay, small_run


@pytest.mark.slow
def test_the_example_trains_from_a_file_in_the_working_directory(tmp_path):
    folder = shutil.copytree(ROOT / "examples", tmp_path / "my folder")
    options = ["--trainer.max_epochs=3", "--data.env_workers=4", "--data.parallel_episodes=16"]
    command = [sys.executable, "-m", "recipe", "fit", "--config", "vault.yaml", *options]
    subprocess.run(command, cwd=folder, check=True)
    [metrics] = folder.glob("runs/*/metrics.csv")
    first, *_, last = csv.DictReader(metrics.read_text().splitlines())
    assert float(first["val/success"]) < 0.1 and float(last["val/success"]) > 0.5
    assert float(last["val/progress"]) >= float(last["val/success"])
    assert float(last["train/errors"]) == 0 and last["policy/loss"]


def ending(**metrics):
    return "", 0.0, True, False, {"metrics": metrics}


def test_an_environments_metric_is_its_latest_value_averaged_over_the_episodes_that_have_it():
    midway = ("world", 0.0, False, False, {"metrics": {"keys": 9, "coins": 5}})
    metrics = EpochMetrics()
    metrics.episodes("val", play([Script(midway, ending(keys=1)), Script(going(), ending(keys=2))]))
    assert (metrics.compute()["val/keys"], metrics.compute()["val/coins"]) == (1.5, 5)


def test_an_environments_metric_may_not_replace_the_trainers():
    with pytest.raises(UserError, match="'success', which the trainer logs too"):
        EpochMetrics().episodes("val", play([Script(ending(success=1))]))


class SometimesNaN:
    """Every fourth training episode's reward is NaN; the others earn 1, 2, 3 in turn."""

    in_process = True
    pays: ClassVar = {}

    def reset(self, seed=None, options=None):
        self.seed = seed
        return "hello", {"task": "the-task"}

    def step(self, action):
        """Each reply keeps its pay, so that a replay gives the same."""
        pay = self.pays.setdefault((self.seed, action), len(self.pays) + 1)
        return "", pay % 4 or math.nan, True, False, {}


def test_a_nan_reward_is_counted_named_and_loses_to_every_paid_reply(tiny_model, tmp_path):
    options = {
        **overlay("rloo"),
        "data.env": f"{__name__}.SometimesNaN",
        "data.group_size": 4,
        "phases.sft_epochs": 0,
        "kl.coef": 0,
        "trainer.max_epochs": 1,
        "data.val_episodes": 0,
    }
    with pytest.warns(match="2 of 8 episodes failed.*'the-task'.*The reward is nan"):
        run = small_run(tiny_model, tmp_path, options)
    turns = [episode["turns"][0] for episode in run.episodes("train-0000")]
    assert [turn.get("advantage") for turn in turns] == pytest.approx([-2 / 3, 2 / 3, 2, -2] * 2)
    assert (run.metric("train/errors"), run.metric("train/return")) == ({0: 2}, {0: 1.5})
    assert 0 < run.metric("policy/grad_norm")[0] < math.inf
