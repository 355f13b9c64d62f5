"""The built wheel, away from the checkout, and the loggers that the docs show."""

import os
import subprocess
import sys
from zipfile import ZipFile

import pytest
from hatchling.builders.wheel import WheelBuilder
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from recipe.cli import main
from tests.support.runs import ROOT, small_run


def configs(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.yaml")}


def test_the_wheel_carries_the_configs_and_the_reports_files(tmp_path):
    [wheel] = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
    (tmp_path / "site" / "recipe" / "configs" / "only-here.yaml").touch()
    fixture = ROOT / "tests" / "fixtures" / "run-format-1"
    for args in (["init", "my work"], ["report", fixture, "--out=page.html"]):
        variables = {**os.environ, "PYTHONPATH": str(tmp_path / "site")}
        subprocess.run([sys.executable, "-m", "recipe", *args], cwd=tmp_path, env=variables, check=True)
    (tmp_path / "my work" / "configs" / "only-here.yaml").unlink()
    assert configs(tmp_path / "my work" / "configs") == configs(ROOT / "configs")
    assert (tmp_path / "my work" / "examples" / "sql" / "staff.py").is_file()
    assert (tmp_path / "site" / "datamodules" / "chat" / "tool_form.jinja").is_file()
    assert "function creditColour" in (tmp_path / "page.html").read_text()


def test_init_keeps_a_config_that_was_edited(tmp_path, capsys):
    main(["init", str(tmp_path)])
    (tmp_path / "configs" / "webshop.yaml").write_text("mine")
    main(["init", str(tmp_path)])
    assert (tmp_path / "configs" / "webshop.yaml").read_text() == "mine"
    assert capsys.readouterr().out.count("Kept your own") == 1


@pytest.mark.guard
def test_tensorboard_gets_the_rows(tiny_model, tmp_path):
    options = {"trainer.logger": "TensorBoardLogger", "trainer.logger.save_dir": str(tmp_path / "tb")}
    run = small_run(tiny_model, tmp_path, options)
    events = EventAccumulator(str(tmp_path / "tb" / "lightning_logs" / "version_0")).Reload()
    assert {event.step - 1: event.value for event in events.Scalars("val/reply_tokens")}.keys() == {
        -1,
        0,
        1,
        2,
        3,
    }
    assert events.Scalars("train/turns")[-1].value == run.metric("train/turns")[3]


@pytest.mark.guard
def test_weights_and_biases_gets_the_rows_and_the_options(tiny_model, tmp_path, monkeypatch):
    import wandb

    for name in ("CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    options = {"trainer.logger": "WandbLogger", "trainer.logger.project": "agents"}
    options |= {"trainer.logger.offline": True, "trainer.logger.save_dir": str(tmp_path)}
    try:
        run = small_run(tiny_model, tmp_path, options)
        assert wandb.run.config["model.lora_rank"] == 4
        assert wandb.run.summary["policy/entropy"] == run.metric("policy/entropy")[3]
    finally:
        wandb.teardown()


@pytest.mark.parametrize(
    ("has_torch", "args", "installed"),
    [(False, [], ["torch==2.13.0"]), (True, [], []), (True, ["TORCH=torch==2.12.0"], ["torch==2.12.0"])],
)
def test_make_install_keeps_the_users_own_torch(tmp_path, has_torch, args, installed):
    (pip := tmp_path / ".venv" / "bin" / "pip").parent.mkdir(parents=True)
    pip.write_text(f'#!/bin/sh\n[ "$1" = show ] && exit {int(not has_torch)}\nshift; echo "$@"\n')
    pip.chmod(0o755)
    (tmp_path / "pyproject.toml").touch()
    command = ["make", "--silent", f"--file={ROOT}/Makefile", "install", *args]
    printed = subprocess.check_output(command, cwd=tmp_path, env={"PATH": os.environ["PATH"]}, text=True)
    assert printed.splitlines() == [*installed, "-e ."]
