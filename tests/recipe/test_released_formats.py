"""Each `tests/fixtures/run-*` is a run folder as a release wrote it. They are never written again."""

import json
import shutil

import pytest
import torch
import yaml
from safetensors.torch import load_file

import recipe
from datamodules.episode_file import EPISODE_FORMAT
from envs import Sokoban, UserError
from modules.training.checkpoints import CHECKPOINT_FORMAT
from recipe.callbacks import KL
from recipe.config.upgrades import CONFIG_FORMAT
from recipe.runs.folder import StoredRun
from tests.support.runs import ROOT, Run, flags, read_rows

FIXTURES = sorted((ROOT / "tests" / "fixtures").glob("run-*"))


@pytest.fixture(params=FIXTURES, ids=lambda path: path.name)
def stored(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(request.param, tmp_path / "stored")


def turns(lines):
    return [turn for line in lines for turn in line["turns"]]


def test_the_current_formats_have_a_fixture():
    stored = {yaml.safe_load((run / "config.yaml").read_text())["format"] for run in FIXTURES}
    assert stored == set(range(1, 1 + max(CHECKPOINT_FORMAT, CONFIG_FORMAT, EPISODE_FORMAT)))


@pytest.mark.parametrize("weights", ["--ckpt_path={}", "--model.adapter={}/adapter"])
def test_its_policy_gives_the_replies_that_it_stored(stored, weights):
    run = Run(["validate", f"--config={stored}/config.yaml", weights.format(stored)])
    then = turns(map(json.loads, (stored / "episodes" / "val-0002.jsonl").read_text().splitlines()))
    for now, expected in zip(turns(run.episodes("val")), then, strict=True):
        assert (now["context_ids"], now["reply_ids"]) == (expected["context_ids"], expected["reply_ids"])
        assert now["logprob"] == pytest.approx(expected["logprob"], abs=1e-4)


def test_its_checkpoint_opens_whole(stored):
    saved = torch.load(stored / "checkpoints" / "last.ckpt", weights_only=True)
    adapter = load_file(stored / "adapter" / "adapter_model.safetensors")
    run = Run(["fit", f"--ckpt_path={stored}"])  # with no epoch left, it only writes the adapter again
    torch.testing.assert_close(run.agent.state_dict(), saved["state_dict"], atol=0, rtol=0)
    for optimizer, state in zip(run.trainer.optimizers, saved["optimizer_states"], strict=True):
        torch.testing.assert_close(optimizer.state_dict()["state"], state["state"], atol=0, rtol=0)
    assert run.callback(KL).coef == saved["callbacks"]["KL"]["coef"]
    torch.testing.assert_close(load_file(stored / "adapter" / "adapter_model.safetensors"), adapter)


def test_it_goes_on_as_one_run(stored):
    rows = read_rows(stored)
    Run(["fit", f"--ckpt_path={stored}", "--trainer.max_epochs=4"])
    assert read_rows(stored)[:-1] == rows and read_rows(stored)[-1]["epoch"] == 3
    assert [epoch for split, epoch, _ in StoredRun(stored).episode_files() if split == "train"] == [
        0,
        1,
        2,
        3,
    ]


def test_its_trained_critic_goes_on_under_the_default_estimator_and_back(tmp_path):
    stored = shutil.copytree(ROOT / "tests/fixtures/run-format-1", tmp_path / "stored")
    for epochs, estimator in ((4, "graph_gae"), (5, "gae")):
        before = torch.load(stored / "checkpoints" / "last.ckpt", weights_only=True)["state_dict"]
        options = {"trainer.max_epochs": epochs, "advantages.estimator": estimator, "model.critic_lr": 0}
        after = Run(["fit", f"--ckpt_path={stored}", *flags(options)]).agent.state_dict()
        assert torch.equal(after["value_head.linear.weight"], before["value_head.linear.weight"])
        assert ("value_head.fit_weights" in after) == (estimator == "graph_gae")


def test_one_that_was_given_its_environment_as_an_object_takes_it_again(tmp_path):
    run = shutil.copytree(FIXTURES[0], tmp_path / "stored")
    config = yaml.safe_load((run / "config.yaml").read_text())
    config["data"]["env"] = {"class_path": "recipe.parser.GivenInPython"}
    (run / "config.yaml").write_text(yaml.safe_dump(config | {"python_objects": ["data.env"]}))
    with pytest.raises(UserError, match="as a Python object"):
        recipe.fit(ckpt_path=run)
    recipe.export(run, tmp_path / "out", data={"env": Sokoban()})
    assert (tmp_path / "out" / "adapter_model.safetensors").is_file()
