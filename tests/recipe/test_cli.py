"""The command line as a user meets it."""

import json
import os
import shutil
import subprocess
import sys
import warnings

import pytest
import torch
import yaml

from envs import UserError
from recipe.cli import main
from tests.support.envs import Doors
from tests.support.runs import ALGORITHMS, ROOT, Run, overlay, slow, small_run, small_run_args

without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="is about machines without a GPU")


def refusal(capsys, args):
    with pytest.raises(SystemExit) as stop:
        main(args)
    message = capsys.readouterr().err
    assert stop.value.code == 2
    assert message.startswith("error: ")
    assert message.count("\n") == 1
    return message


def printed_config(capsys, *args):
    with pytest.raises(SystemExit) as stop:
        main(["fit", *args, "--print_config"])
    assert stop.value.code == 0
    printed = capsys.readouterr().out
    return printed.partition("# lightning")[0], yaml.safe_load(printed)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"model.lora_rnak": 8}, "Did you mean model.lora_rank?"),
        ({"data.env.dealy": 1}, "dealy"),
        ({"model.base_model": "./no/such/model"}, "Cannot load model.base_model=./no/such/model"),
        ({"model.adapter": "./no/such/adapter"}, "Cannot load model.adapter=./no/such/adapter"),
        ({"model.lora_targets": ["no_such_layer"]}, "model.lora_targets"),
        ({"data.demos": "missing.jsonl"}, "Cannot read data.demos, missing.jsonl"),
        ({"data.env": "envs.WebShop", "data.env.catalogue": "no/shop"}, "no/shop"),
        ({"data.env": "json.JSONDecoder"}, "has no reset() and step()"),
        ({"data.group_size": 3}, "multiple of data.group_size=3"),
        ({"model.level": "word"}, "model.level"),
        ({"model.critic_layers": 3}, "only 2 blocks"),
        ({"advantages.gamma": 1.5}, "advantages.gamma must be from 0 to 1"),
        ({"ckpt_path": "missing.ckpt"}, "missing.ckpt is not a file"),
        ({"ckpt_path": "last"}, "holds no run"),
        ({"ckpt_path": str(ROOT / "docs")}, "is not a run folder"),
        ({"ckpt_path": str(ROOT / "README.md")}, "is not a checkpoint"),
        ({"ckpt_path": str(ROOT / "tests/fixtures/run-format-1/adapter")}, "use model.adapter"),
        ({"trainer.default_root_dir": str(ROOT / "README.md" / "runs")}, "README.md is no writable folder"),
        ({"data.demos": str(ROOT / "README.md")}, "README.md, line 1"),
        ({"data.demos": 0}, "data.demos must be above 0"),
        ({"data.env": "tests.support.envs.Forks"}, "has no expert()"),
        ({"data.env": "no_such_package.Env"}, "no_such_package"),
        ({"data.max_context_tokens": 8}, "Raise data.max_context_tokens"),
        ({"data.temperature": 0}, "data.temperature must be above 0"),
        ({"model.lr": "1e-5x"}, "model.lr"),
        ({"model.lr": -1}, "model.lr must be 0 or more"),
        ({"model.quantization": "4bit"}, "nf4"),
        (
            {"model.sampler": "modules.VLLMServerSampler", "model.sampler.url": "localhost:8000"},
            "must look like",
        ),
        ({"trainer.precision": "64"}, "Set only model.dtype"),
        ({"trainer.accumulate_grad_batches": 4}, "data.minibatch_size"),
        ({"config": str(ROOT / "Makefile")}, "Makefile is not valid YAML: line"),
        ({"config": "missing.yaml"}, "missing.yaml"),
        ({"format": 2}, "format 2"),
        ({"trainer.strategy": "dpp"}, "dpp"),
        ({"trainer.val_check_interval": 5}, "Use trainer.check_val_every_n_epoch"),
        ({"seed_everything": -1}, "seed_everything must be from 0"),
        ({"data.chat_template_kwargs": {"tokenize": True}}, "cannot set tokenize"),
        ({"model.lora_targets": ["1.mlp.up_proj"], "model.critic_layers": 1}, "names no layer in the first"),
        ({"trainer.devices": 2, "trainer.strategy": "ddp_spawn"}, "must be auto or ddp"),
        pytest.param({"trainer.accelerator": "gpu"}, "no CUDA GPU", marks=without_gpu),
    ],
)
def test_a_mistake_is_one_message_before_the_weights_load(
    capsys, monkeypatch, tiny_model, tmp_path, options, cause
):
    if cause != "names no layer in the first":  # only the adapters, once built, can tell
        monkeypatch.delattr("modules.model.loading.load_base")
    assert cause in refusal(capsys, small_run_args(tiny_model, tmp_path, options))
    assert not list(tmp_path.iterdir())


def test_a_misspelt_option_in_a_file_is_named(capsys, tiny_model, tmp_path):
    (tmp_path / "mine.yaml").write_text("data:\n  max_truns: 3\n")
    args = small_run_args(tiny_model, tmp_path, {"config": str(tmp_path / "mine.yaml")})
    assert "Did you mean data.max_turns?" in refusal(capsys, args)


@pytest.mark.guard
def test_a_config_as_people_type_and_save_it(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    shutil.copytree(tiny_model, tmp_path / "my model")
    messages = [{"from": "human", "value": "门"}, {"from": "gpt", "value": "left"}]
    (tmp_path / "我的 demos.json").write_text(json.dumps([{"conversations": messages}]))
    text = (
        "kl: {coef: 0.5}\n# étape\nmodel:\n  base_model: ~/my model\n  lr: 1e-5\n  sft_lr: 2E-3\n\n"
        "data:\n  demos: ~/我的 demos.json\ntrainer:\n  default_root_dir: ~/my runs\nkl: {target: 1}\n"
    )
    (tmp_path / "my config.yaml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    with pytest.warns(UserWarning, match="line 12: a second 'kl' discards the first"):
        run = small_run("unused", "unused", {"config": "~/my config.yaml", "trainer.max_epochs": 1})
    assert (run.agent.options.lr, run.agent.options.sft_lr, run.path.parent) == (
        1e-5,
        2e-3,
        tmp_path / "my runs",
    )
    resumed = Run(["fit", f"--ckpt_path=~/my runs/{run.path.name}", "--trainer.max_epochs=3"])
    assert (resumed.path, resumed.agent.options.lr, max(resumed.metric("epoch"))) == (run.path, 1e-5, 2)


class Shouting(Doors):
    def reset(self, seed=None, options=None):
        if seed == 1:
            raise ValueError("\x1b]0;title\x07")
        self.is_training = options["split"] == "train"
        return super().reset(seed, options)

    def step(self, action):
        if self.is_training:
            raise UserError("\x1b[2J\x9b31m\rgone")
        return super().step(action)


def test_an_environments_escapes_do_not_reach_the_terminal(tiny_model, tmp_path, capsys):
    with warnings.catch_warnings(), pytest.raises(SystemExit):
        warnings.simplefilter("always")
        warnings.showwarning = lambda *shown: print(warnings.formatwarning(*shown[:4]), file=sys.stderr)
        main(
            small_run_args(tiny_model, tmp_path, {"data.env": f"{__name__}.Shouting", "phases.sft_epochs": 0})
        )
    printed = "".join(capsys.readouterr())
    assert r"\x1b]0;title\x07" in printed and r"\x1b[2J\x9b31m\rgone" in printed
    assert printed.replace("\n", "").isprintable()


def test_a_models_own_code_runs_only_when_asked(capsys, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    model = shutil.copytree(tiny_model, tmp_path / "model")
    (model / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()\nraise SystemExit(7)\n")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(
        json.dumps(config | {"model_type": "own", "auto_map": {"AutoConfig": "own.Own"}})
    )
    args = small_run_args(str(model), tmp_path)
    assert "model.trust_remote_code=true" in refusal(capsys, args) and not (tmp_path / "ran").exists()
    with pytest.raises(SystemExit, match="7"):
        main([*args, "--model.trust_remote_code=true"])


@pytest.mark.parametrize("args", [[], ["fit"], ["test", f"--config={ROOT}/configs/webshop.yaml"]])
def test_help_needs_no_download(capsys, monkeypatch, args):
    monkeypatch.delattr("socket.socket")
    monkeypatch.delattr("modules.model.loading.load_config")
    with pytest.raises(SystemExit, match="0"):
        main([*args, "--help"])
    assert "usage: python -m recipe" in capsys.readouterr().out


def test_an_error_in_importing_a_users_file_is_placed(capsys, monkeypatch, tiny_model, tmp_path):
    (tmp_path / "keyed.py").write_text("import os\nKEY = os.environ['NO_SUCH_KEY']\n")
    monkeypatch.syspath_prepend(tmp_path)
    message = refusal(capsys, small_run_args(tiny_model, tmp_path, {"data.env": "keyed.Env"}))
    assert "keyed.py fails at line 2: KeyError('NO_SUCH_KEY')" in message


def test_a_model_without_a_chat_template_is_refused(capsys, tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model", ignore=shutil.ignore_patterns("*.jinja"))
    assert "has no chat template" in refusal(capsys, small_run_args(str(model), tmp_path))


def test_a_users_folder_that_shadows_ours_is_named(tmp_path):
    (tmp_path / "envs").mkdir()
    (tmp_path / "envs" / "__init__.py").touch()
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-m", "recipe", "fit"]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 2
    assert "envs shadows this project's package 'envs'" in result.stderr


@without_gpu
def test_the_cpu_overlay_applies_says_so_and_yields_to_later_options(capsys):
    notice, config = printed_config(capsys, f"--config={ROOT}/configs/webshop.yaml", "--data.max_turns=3")
    assert "model.base_model: Qwen/Qwen3-1.7B -> HuggingFaceTB/SmolLM2-135M-Instruct" in notice
    assert config["data"]["env"]["init_args"]["catalogue"] == "builtin"
    assert config["data"]["max_turns"] == 3


def test_with_a_gpu_the_recipe_stands_as_written(capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    notice, config = printed_config(capsys, "--config", f"{ROOT}/configs/webshop.yaml")
    assert (notice, config["model"]["base_model"]) == ("", "Qwen/Qwen3-1.7B")


@pytest.mark.guard
def test_a_run_from_a_demonstration_file_shows_progress_and_ends_with_a_summary(capsys, tiny_model, tmp_path):
    messages = [{"role": "user", "content": "sign says left"}, {"role": "assistant", "content": "left"}]
    (tmp_path / "demos.jsonl").write_text(json.dumps({"messages": messages}))
    options = {"data.demos": str(tmp_path / "demos.jsonl"), "trainer.enable_progress_bar": True}
    main(small_run_args(tiny_model, tmp_path / "runs", options))
    [folder] = (tmp_path / "runs").iterdir()
    lines = capsys.readouterr().out.splitlines()
    starts = [
        "start:",
        "epoch 0 sft:",
        "epoch 1 critic_warmup:",
        "epoch 3 rl:",
        "before training",
        "after SFT",
    ]
    assert all(any(line.startswith(start) for line in lines) for start in starts)
    assert any("left" in line for line in lines if line.startswith("epoch 2 rl:"))
    assert lines[-1] == f"Adapter: {folder / 'adapter'}"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({**overlay("grpo"), "data.group_size": 1}, "data.group_size must be at least 2"),
        ({**overlay("rloo"), "data.group_size": 1}, "data.group_size must be at least 2"),
        ({**overlay("gigpo"), "phases.critic_warmup_epochs": 1}, "Set phases.critic_warmup_epochs=0"),
        ({**overlay("grpo"), "model.value_clip": 0.2}, "has no critic"),
        ({**overlay("rloo"), "advantages.bootstrap_truncated": True}, "has no critic"),
        ({**overlay("reinforce"), "data.passes": 2}, "no ratio"),
        ({"advantages.divide_by_std": False}, "not of graph_gae"),
        ({**overlay("grpo"), "advantages.step_weight": 2}, "not of grpo"),
        ({"kl.coef": 0, "kl.target": 1}, "must start above 0"),
    ],
)
def test_a_senseless_combination_is_refused_before_the_model_loads(capsys, tmp_path, options, cause):
    assert cause in refusal(capsys, small_run_args("./no/such/model", tmp_path, options))


@pytest.mark.parametrize(
    ("gpu", "config", "algorithm"),
    [
        # CI takes a third of them, in which each config meets both machines, and so does each algorithm.
        (slow if (gpu + row + column) % 3 else pytest.param)(gpu, config, algorithm)
        for gpu in (False, True)
        for row, config in enumerate(sorted(path.name for path in (ROOT / "configs").glob("*.yaml")))
        for column, algorithm in enumerate(ALGORITHMS)
    ],
)
@pytest.mark.guard
def test_every_task_goes_with_every_algorithm(capsys, monkeypatch, gpu, config, algorithm):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpu)
    options = ["--model.base_model=./no/such/model", "--trainer.accelerator=cpu"]
    options += ["--data.env=tests.support.envs.Doors"]  # the real ones have downloads, and tests of their own
    args = ["fit", f"--config={ROOT}/configs/{config}", f"--config={overlay(algorithm)['config']}", *options]
    assert "Cannot load model.base_model" in refusal(capsys, args)  # the last thing to be checked
