"""A user's environment: the shipped example, its own metrics, and rewards that are no number."""

import csv
import math
import shutil
import subprocess
import sys

import pytest

from envs import UserError
from modules.training.metrics import EpochMetrics
from tests.support.envs import Script, going
from tests.support.play import play
from tests.support.runs import ROOT, overlay, small_run


@pytest.mark.guard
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
    played = 0

    def reset(self, seed=None, options=None):
        self.training = options["split"] == "train"
        return "hello", {"task": "the-task"}

    def step(self, action):
        SometimesNaN.played += self.training
        return "", (SometimesNaN.played % 4 or math.nan) if self.training else 0, True, False, {}


def test_a_nan_reward_is_counted_named_and_left_out_of_the_baseline(tiny_model, tmp_path):
    options = {
        **overlay("rloo"),
        "data.env": f"{__name__}.SometimesNaN",
        "data.group_size": 4,
        "phases.sft_epochs": 0,
        "kl.coef": 0,
        "trainer.max_epochs": 1,
    }
    with pytest.warns(match="2 of 8 episodes failed.*'the-task'.*The reward is nan"):
        run = small_run(tiny_model, tmp_path, options)
    turns = [episode["turns"][0] for episode in run.episodes("train-0000")]
    assert [turn.get("advantage") for turn in turns] == [-1.5, 0, 1.5, None] * 2
    assert (run.metric("train/errors"), run.metric("train/return")) == ({0: 2}, {0: 2})
    assert 0 < run.metric("policy/grad_norm")[0] < math.inf
