"""`check`, on sound environments and on broken ones. It never loads weights."""

import json
import re
import shutil

import pytest
import torch

from modules.memory.estimate import estimate_memory
from recipe.cli import main
from tests.support.models import make_agent
from tests.support.runs import ROOT, mixture, slow, small_run, small_run_args


@pytest.fixture
def check(tiny_model, tmp_path, capsys, monkeypatch):
    def check(env, options=None):
        options = {
            "data.env": f"tests.support.broken.{env}",
            "data.max_context_tokens": 500,
            **(options or {}),
        }
        with monkeypatch.context() as patch:
            patch.delattr("modules.model.loading.load_base")
            patch.setattr("recipe.analysis.probe.SECONDS_A_PART", 0.1 if env == "Hanging" else 60)
            try:
                status = main(small_run_args(tiny_model, tmp_path, options, "check")) or 0
            except SystemExit as stop:
                status = stop.code
        assert not list(tmp_path.glob("*/"))
        return status, *capsys.readouterr()

    return check


def test_a_sound_environment_has_no_finding(check):
    status, out, err = check("Sound")
    assert (status, err) == (0, "") and "warning" not in out
    assert "Rewards run from 0 to 1, and returns from 0 to 2" in out and "GiB at the peak" in out


@pytest.mark.parametrize(
    ("env", "options", "fault"),
    [
        ("OldGym", {}, r"step\(\) must return \(observation, reward, terminated, truncated, info\)"),
        ("NoInfo", {}, r"reset\(\) must return \(observation, info\)"),
        ("NoSeed", {}, "unexpected keyword argument 'seed'"),
        ("NotText", {}, "must be a string, not list"),
        ("NoTask", {}, r"no info\['task'\]"),
        ("NoSuccess", {}, r"no info\['success'\]"),
        ("NoSuccessOrExpert", {"phases.sft_epochs": 0}, r"no info\['success'\]"),
        ("NaNReward", {}, "The reward is nan"),
        ("Fragile", {}, r"step\(''\), as a model may send it, .*IndexError.*broken.py, line"),
        ("Hanging", {"data.env_timeout": 0.5}, "took longer than data.env_timeout"),
        ("Unseeded", {}, "not deterministic"),
        ("OneSplit", {}, "train and val splits overlap"),
        ("NoValidation", {}, "fails in the val split"),
        ("LosingExpert", {}, "expert succeeds in 0 of 20"),
        ("NumericExpert", {}, "action must be a string, not int"),
        ("NoExpert", {}, "SFT has no demonstrations"),
        ("PaysIdlers", {}, "Doing nothing earns 2 an episode and the expert 0"),
        ("Wordy", {}, "20 of 20 episodes do not fit data.max_context_tokens=500"),
        ("Wordy", {"data.max_context_tokens": 9000}, "made for 1024 tokens"),
        ("Sound", {"data.max_turns": 1}, r"data.max_turns=1\) cuts 20"),
        ("Sound", {"data.demos": str(ROOT / "Makefile")}, "Makefile, line 1"),
        ("Sound", {"data.val_env": "tests.support.broken.OldGym"}, r"step\(\) must return"),
    ],
)
def test_a_fault_is_named(check, env, options, fault):
    status, _, err = check(env, options)
    assert status == 2 and re.search(fault, err), err


@pytest.mark.parametrize(
    ("env", "options", "warning"),
    [
        ("Moody", {}, "same actions from seed .* went two ways"),
        ("NamedBySeed", {}, "open just as a training task does"),
        ("NoTestSplit", {}, "no test split"),
        ("Sound", {**mixture(a="broken.Sound", b="broken.NoExpert"), "phases.sft_epochs": 0}, "expert"),
        ("HugeRewards", {}, "from 0 to 2000"),
        ("Sound", {"data.max_reply_tokens": 1}, "longest reply has 2 tokens"),
    ],
)
def test_what_may_be_meant_is_a_warning(check, env, options, warning):
    status, out, _ = check(env, options)
    assert status == 0 and re.search(f"warning .*{warning}", out)


@pytest.mark.parametrize(("history", "marks"), [(None, 2), (0, 1)])
def test_the_prompt_and_its_marks_are_what_training_uses(check, tiny_model, tmp_path, history, marks):
    options = {"data.history_turns": history, "data.reply_format": "tagged", "data.max_reply_tokens": 30}
    _, out, _ = check("Sound", options)
    options |= {
        "data.env": "tests.support.broken.Sound",
        "data.save_token_ids": True,
        "trainer.max_epochs": 1,
    }
    run = small_run(tiny_model, tmp_path, options)
    turn, decode = run.episodes("train-0000")[0]["turns"][1], run.agent.tokenizer.decode
    assert re.findall("⟦([^…]*?)⟧", out) == [decode(turn["reply_ids"])] * marks
    trained = re.sub(r"\d+", "N", decode(turn["context_ids"] + turn["reply_ids"]))
    assert f"\n\n{trained}\n\n" in re.sub(r"\d+", "N", re.sub("[⟦⟧]", "", out))


def test_it_estimates_the_adapter_that_fit_would_start_from(tiny_model, tmp_path):
    make_agent(tiny_model, lora_rank=2, lora_targets=["q_proj"]).save_adapter(tmp_path)
    agent = make_agent(tiny_model, adapter=str(tmp_path), lora_rank=64)
    estimate = estimate_memory(
        agent.blueprint.config, agent.options, agent.has_critic, 64, 1, torch.device("cpu")
    )
    weights = sum(weight.nbytes for name, weight in agent.state_dict().items() if ".lora_" in name)
    assert estimate.adapters == weights + 2 * (weights * 2 // 3)  # two moments for the policy and the critic


def test_it_runs_a_models_own_code_when_fit_would(check, tiny_model, tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("remote")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(folder / "modules"))
    monkeypatch.syspath_prepend(folder / "modules")
    model = shutil.copytree(tiny_model, folder / "model")
    (model / "own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class OwnConfig(LlamaConfig):\n    model_type = 'own'\n"
        "class Own(LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    own = {
        "model_type": "own",
        "auto_map": {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.Own"},
    }
    (model / "config.json").write_text(json.dumps(json.loads((model / "config.json").read_text()) | own))
    status, out, _ = check("Sound", {"model.base_model": str(model), "model.trust_remote_code": True})
    assert status == 0 and "This own model gets prefix trees" in out and "GiB at the peak" in out


@pytest.mark.parametrize(
    "options", [{"trainer.accumulate_grad_batches": 4}, {"trainer.val_check_interval": 5}]
)
def test_it_refuses_the_trainer_options_that_fit_would(check, options):
    status, _, err = check("Sound", options)
    assert status == 2 and next(iter(options)) in err


DAGGER = {"phases.dagger_epochs": 1}


@pytest.mark.parametrize(
    ("env", "flaw"),
    [
        ("PlansByTurn", "after an idle move it fails in 4 of 4"),
        pytest.param("RaisesOffItsPath", "after an idle move, .*IndexError", marks=pytest.mark.guard),
        pytest.param("SharesItsDraws", r"asking expert\(\) changes the episode", marks=pytest.mark.guard),
        slow("AssumesItIsObeyed", "not from a fixed plan"),
    ],
)
def test_an_expert_that_fails_off_its_path_is_a_fault_in_dagger(check, env, flaw):
    status, out, err = check(env, DAGGER)
    assert status == 2 and re.search(f"cannot teach DAgger: .*{flaw}", err) and "warning" not in out


@pytest.mark.guard
@pytest.mark.parametrize(
    ("env", "options", "line"),
    [
        ("Locks", DAGGER, "ok .*goes on to win 12 of 12"),
        (
            "SilentOffItsPath",
            DAGGER | {"data.env_workers": 1},
            "warning .*None where a win is still possible",
        ),
        ("PlansByTurn", {}, "ok .*would not do for DAgger"),
        ("Sound", DAGGER | {"data.env": "examples.vault.Vault", "data.env_workers": 0}, "No way to win the"),
        (
            "Sound",
            DAGGER | {"data.env": "envs.Sokoban", "data.max_context_tokens": 1024},
            "ok .*goes on to win",
        ),
    ],
)
def test_an_expert_is_not_blamed_for_more_than_it_spoils(check, env, options, line):
    status, out, _ = check(env, options)
    assert status == 0 and re.search(line, out) and "repeats the whole history" not in out


@pytest.mark.guard
def test_dagger_needs_a_teacher(check):
    status, _, err = check("NoExpert", DAGGER | {"phases.sft_epochs": 0})
    assert status == 2 and "no expert() to teach DAgger" in err


@pytest.mark.parametrize(
    ("env", "history", "warns"), [("Retells", None, True), ("Retells", 0, False), ("HasAHeader", None, False)]
)
def test_observations_that_repeat_the_history_are_noticed(check, env, history, warns):
    status, out, _ = check(env, {"data.history_turns": history, "data.max_context_tokens": 1000})
    assert status == 0 and bool(re.search("warning .*whole history.*data.history_turns=0", out)) == warns


@pytest.mark.guard
def test_a_models_teacher_is_checked_and_counted(check, tiny_model):
    status, out, _ = check("Sound", {"model.teacher": tiny_model})
    assert status == 0 and re.search(r"GiB at the peak.*teacher \d", out)
    status, _, err = check("Sound", {"model.teacher": "builtin-tiny"})
    assert status == 2 and "another tokenizer" in err
