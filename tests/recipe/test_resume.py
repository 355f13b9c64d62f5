"""A run that is stopped and resumed, against one that never was."""

import errno
import shlex
import shutil
import signal
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
import yaml
from filelock import FileLock
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from envs.errors import UserError
from modules import Agent, LocalSampler
from modules.model.backbone import Backbone
from recipe.callbacks import KL
from recipe.cli import main
from recipe.runs.changes import changes_since
from recipe.runs.folder import StoredRun
from tests.support.faulty import noted, running
from tests.support.models import save_tiny_model
from tests.support.runs import Run, flags, overlay, read_rows, small_run, small_run_args
from tests.support.stopping import at_call, forked, sending

# Epochs 0 and 1 are SFT, of four steps; 2 warms the critic up, in two; 3 to 5 are RL, of four.
OPTIONS = {
    "trainer.max_epochs": 6,
    "phases.sft_epochs": 2,
    "data.env": "tests.support.stopping.Restless",
    "model.anneal_lr": True,
    "model.weight_decay": 0.01,
    "kl.target": 0.01,
}
KILL = sending(signal.SIGKILL)


def half_written(path, data):
    with path.open("wb") as file:
        file.write(data[: len(data) // 2])
    KILL()


def is_last(path, data):
    return "last.ckpt" in path.name


MOMENTS = {
    "in the first epoch of SFT": partial(at_call, Agent, "_step", 3, KILL),
    "later in SFT": partial(at_call, Agent, "_step", 6, KILL),
    "at the phase change": partial(at_call, Backbone, "snapshot_policy", 2, KILL),
    "in a rollout": partial(at_call, LocalSampler, "sample", 23, KILL),
    "in an update": partial(at_call, Agent, "_step", 16, KILL),
    "in the first save": partial(at_call, Path, "write_bytes", 1, half_written, is_last),
    "in a later save": partial(at_call, Path, "write_bytes", 5, half_written, is_last),
    "before the adapter is saved": partial(at_call, Agent, "save_adapter", 1, KILL),
}


@pytest.fixture(scope="module")
def unbroken(tiny_model, tmp_path_factory):
    return small_run(tiny_model, tmp_path_factory.mktemp("unbroken"), OPTIONS)


@pytest.fixture
def finished(unbroken, tmp_path):
    return shutil.copytree(unbroken.path, tmp_path / "runs" / "finished")


def state(folder, name="last"):
    saved = torch.load(folder / "checkpoints" / f"{name}.ckpt", weights_only=True)
    optimizers = [optimizer["state"] for optimizer in saved["optimizer_states"]]
    return saved["epoch"], saved["state_dict"], optimizers, saved["callbacks"]["KL"], saved["torch_rng"]


def assert_same_run(folder, expected):
    for name in ("last", "best"):
        torch.testing.assert_close(state(folder, name), state(expected, name), atol=0, rtol=0)

    def record(run):
        rows = [{name: row[name] for name in row if "time/" not in name} for row in read_rows(run)]
        files = [*(run / "episodes").iterdir(), run / "adapter" / "adapter_model.safetensors"]
        return rows, {file.name: file.read_bytes() for file in files}

    assert record(folder) == record(expected)
    assert not list(folder.rglob("*.partial"))


@pytest.mark.parametrize("moment", MOMENTS)
@pytest.mark.guard
def test_killed_and_resumed_it_is_the_unbroken_run_bit_for_bit(unbroken, tiny_model, tmp_path, moment):
    status, _ = forked(
        small_run_args(tiny_model, tmp_path / "runs", OPTIONS), MOMENTS[moment], tmp_path / "log"
    )
    [folder] = (tmp_path / "runs").iterdir()
    assert status == -signal.SIGKILL and not (folder / "adapter").exists()
    resumed = Run(["fit", "--ckpt_path=last", f"--trainer.default_root_dir={tmp_path / 'runs'}"])
    assert resumed.path == folder
    assert_same_run(folder, unbroken.path)


@pytest.mark.guard
def test_a_checkpoint_file_goes_on_in_a_new_folder_that_holds_the_whole_run(unbroken, tiny_model, tmp_path):
    forked(small_run_args(tiny_model, tmp_path / "runs", OPTIONS), MOMENTS["in an update"], tmp_path / "log")
    [stopped] = (tmp_path / "runs").iterdir()
    before = {file: file.read_bytes() for file in stopped.rglob("*") if file.is_file()}
    resumed = Run(["fit", "--ckpt_path", str(stopped / "checkpoints" / "last.ckpt")])
    assert resumed.path != stopped and all(file.read_bytes() == data for file, data in before.items())
    assert_same_run(resumed.path, unbroken.path)


def is_play(sampler, prompts, settings):
    return bool(settings.stop_token_ids)  # the check on loading has none


def fill_the_disk(path, data):
    path.symlink_to("/dev/full")


@pytest.mark.parametrize(
    ("prepare", "status", "message"),
    [
        (
            partial(at_call, LocalSampler, "sample", 15, sending(signal.SIGINT), is_play),
            130,
            "Stopped by SIGINT",
        ),
        (
            partial(at_call, LocalSampler, "sample", 15, sending(signal.SIGTERM), is_play),
            143,
            "Stopped by SIGTERM",
        ),
        (partial(at_call, Path, "write_bytes", 4, sending(signal.SIGHUP), is_last), 129, "Stopped by SIGHUP"),
        (partial(at_call, Path, "write_bytes", 4, fill_the_disk, is_last), 2, "No space left on device"),
    ],
)
@pytest.mark.guard
def test_a_stop_leaves_a_whole_checkpoint_no_process_and_the_command(
    tiny_model, tmp_path, prepare, status, message
):
    options = {
        "data.env": "tests.support.faulty.Noted",
        "data.env.notes": str(tmp_path),
        "data.env.child": True,
    }
    options |= {"phases.sft_epochs": 0, "trainer.max_epochs": 5}
    ended, printed = forked(
        small_run_args(tiny_model, tmp_path / "my runs", options), prepare, tmp_path / "log"
    )
    assert ended == status and message in printed and "Traceback" not in printed
    started = noted(tmp_path, "opened") + noted(tmp_path, "children")
    assert started and not any(map(running, started))
    [folder] = (tmp_path / "my runs").iterdir()
    assert state(folder)[0] == 2 and not list(folder.rglob("*.partial"))
    command = shlex.split(printed.splitlines()[-1].removeprefix("To resume: "))
    assert command[:3] == ["python", "-m", "recipe"]
    main(command[3:])
    assert [row["epoch"] for row in read_rows(folder)] == [-1, 0, 1, 2, 3, 4]


@pytest.mark.parametrize("stops", [[3, 3, 7], [4]])
@pytest.mark.guard
def test_an_sft_that_a_limit_cut_short_is_finished_as_if_unbroken(tiny_model, tmp_path, capsys, stops):
    options = OPTIONS | {
        "data.env": "tests.support.envs.Doors"
    }  # a stop's validation would draw from Restless
    unbroken = small_run(tiny_model, tmp_path, options)
    capsys.readouterr()
    folder = small_run(tiny_model, tmp_path, {**options, "trainer.max_steps": stops[0]}).path
    for steps in stops[1:]:
        Run(["fit", f"--ckpt_path={folder}", f"--trainer.max_steps={steps}"])
        assert f"{8 - steps} steps of SFT left" in (folder / "stopped.txt").read_text()
    said = capsys.readouterr().out
    assert f"with {8 - stops[-1]} steps of SFT left: trainer.max_steps" in said and "after SFT" not in said
    assert not (folder / "checkpoints" / "sft.ckpt").exists()
    Run(["fit", f"--ckpt_path={folder}", "--trainer.max_steps=-1"])
    for name in ("sft", "last"):
        torch.testing.assert_close(state(folder, name), state(unbroken.path, name), atol=0, rtol=0)
    assert [row["epoch"] for row in read_rows(folder)] == list(range(-1, 6))
    assert not (folder / "stopped.txt").exists()


@pytest.mark.guard
def test_a_resume_that_is_refused_leaves_the_run_as_it_was(finished):
    def files():
        return {file: file.read_bytes() for file in finished.rglob("[!.]*") if file.is_file()}

    before = files()
    with pytest.raises(UserError, match="leaves no room for a reply"):
        Run(["fit", f"--ckpt_path={finished}", "--trainer.max_epochs=7", "--data.max_context_tokens=5"])
    assert files() == before


@pytest.mark.guard
def test_another_validation_chooses_the_best_afresh_and_keeps_the_old(finished, capsys):
    best = (finished / "checkpoints" / "best.ckpt").read_bytes()
    harder = ["--data.val_env=tests.support.envs.Doors", "--data.val_env.delay=99"]  # it never pays
    Run(["fit", f"--ckpt_path={finished}", "--trainer.max_epochs=7", *harder])
    said = capsys.readouterr().out
    assert "data.val_env: None -> tests" in said and "chosen afresh" in said and "Gain over SFT" not in said
    Run(["fit", f"--ckpt_path={finished}", "--trainer.max_epochs=8"])
    assert state(finished, "best")[0] == 6
    assert (finished / "checkpoints" / "best-before-0006.ckpt").read_bytes() == best


@pytest.mark.guard
def test_a_run_that_a_limit_stopped_in_mid_epoch_goes_on(tiny_model, tmp_path):
    stopped = small_run(tiny_model, tmp_path, {**OPTIONS, "trainer.max_steps": 11})
    assert max(stopped.metric("epoch")) < 5
    resumed = Run(["fit", f"--ckpt_path={stopped.path}", "--trainer.max_steps=-1"])
    assert [row["epoch"] for row in read_rows(resumed.path)] == list(range(-1, 6))
    assert min(resumed.metric("critic/loss")) == 2
    assert resumed.metric("policy/steps")[4] == resumed.metric("policy/steps")[5] == 2


@pytest.mark.guard
def test_options_on_the_command_line_win_and_are_recorded(finished, capsys):
    options = {"trainer.max_epochs": 7, "model.lr": 0.5, "model.anneal_lr": False, "model.weight_decay": 0.2}
    options |= {"kl.coef": 0.3, "data.episodes_per_epoch": 4}
    run = Run(["fit", f"--ckpt_path={finished}", *flags(options)])
    group = run.trainer.optimizers[0].param_groups[0]
    assert (group["lr"], group["weight_decay"]) == (0.5, 0.2)
    assert run.metric("kl/coef")[6] == pytest.approx(0.3)
    tasks = [episode["task"] for epoch in range(1, 7) for episode in run.episodes(f"train-{epoch:04d}")]
    assert len(set(tasks)) == len(tasks) == 16 + 4 * 8 + 4
    assert "model.lr: 0.001 -> 0.5" in capsys.readouterr().out
    assert "lr: 0.001" in (finished / "config-before-0006.yaml").read_text()
    again = Run(["fit", f"--ckpt_path={finished}"])
    assert again.agent.options.lr == 0.5 and again.callback(KL).coef == run.callback(KL).coef != 0.3


@pytest.mark.guard
def test_the_best_checkpoint_is_that_of_the_best_validation(finished):
    rows = read_rows(finished)
    Run(["fit", f"--ckpt_path={finished}", "--trainer.max_epochs=7", "--model.lr=9"])  # it earns less
    assert read_rows(finished)[:-1] == rows
    returns = {row["epoch"]: row["val/return"] for row in read_rows(finished)[1:]}
    best = max(returns, key=returns.get)
    assert state(finished, "best")[0] == best < 6
    run = Run(["validate", "--ckpt_path=best", f"--trainer.default_root_dir={finished.parent}"])
    torch.testing.assert_close(run.agent.state_dict(), state(finished, "best")[1], atol=0, rtol=0)


@pytest.mark.guard
def test_a_checkpoint_is_the_size_of_its_adapters_and_optimiser_state(tiny_model, tmp_path):
    run = small_run(tiny_model, tmp_path, {"model.lora_rank": 64})
    adapter = (run.path / "adapter" / "adapter_model.safetensors").stat().st_size
    size = Path(run.checkpoint).stat().st_size - 2 * run.agent.critic.fit_weights.nbytes
    assert size < 1.05 * adapter * (3 + 2 * 2)  # two moments for two of three


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model.lora_rank": 8}, "model.lora_rank=4, and this run has 8"),
        ({"model.lora_alpha": 1}, "model.lora_alpha=8, and this run has 1"),
        ({"model.lora_targets": ["q_proj"]}, "model.lora_targets=all-linear"),
        ({"model.critic_layers": 1}, "model.critic_layers=2"),
        ({"model.optimizer": "adamw_8bit"}, "model.optimizer=adamw"),
        (overlay("grpo"), "a critic"),
        ({"model.base_model": "builtin-tiny"}, "builtin-tiny has other weights"),
        ({"phases.sft_epochs": 7}, "has left SFT"),
        ({"trainer.max_epochs": 5}, "has finished 6 epochs"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused_before_the_weights_load(
    finished, monkeypatch, options, message
):
    monkeypatch.delattr("modules.model.loading.load_base")
    with pytest.raises(UserError, match=message):
        Run(["fit", f"--ckpt_path={finished}", *flags(options)])


def test_a_base_is_known_by_its_weights_and_not_by_its_name(finished, tmp_path, tiny_model):
    moved = Path(save_tiny_model(tmp_path / "moved"))
    args = ["validate", f"--ckpt_path={finished}", f"--model.base_model={moved}"]
    assert len(Run([*args, "--model.dtype=bfloat16", "--model.quantization=nf4"]).episodes("val")) == 4
    weights = load_file(moved / "model.safetensors")
    save_file({k: w + 1e-3 * torch.randn_like(w) for k, w in weights.items()}, moved / "model.safetensors")
    with pytest.raises(UserError, match=f"trained on {tiny_model}, and model.base_model={moved} has other"):
        Run(args)


def test_a_checkpoint_that_is_replaced_while_the_model_loads_is_not_mixed_with_the_older_history(
    finished, monkeypatch
):
    load, folder = Agent.load_weights, finished / "checkpoints"

    def replacing(*args, **options):
        shutil.copy(folder / "previous.ckpt", folder / "last.ckpt")
        load(*args, **options)

    monkeypatch.setattr(Agent, "load_weights", replacing)
    with pytest.raises(UserError, match="since this command began"):
        Run(["fit", f"--ckpt_path={finished}", "--trainer.max_epochs=7"])


def test_a_run_that_is_still_going_or_has_no_checkpoint_is_left_alone(finished):
    with FileLock(finished / ".lock"), pytest.raises(UserError, match="still going"):
        Run(["fit", f"--ckpt_path={finished}"])
    shutil.rmtree(finished / "checkpoints")
    with pytest.raises(UserError, match="has saved no checkpoint"):
        Run(["fit", f"--ckpt_path={finished}"])


@pytest.mark.guard
def test_last_takes_the_same_command_again_but_not_another_experiment(tiny_model, tmp_path):
    args = [*small_run_args(tiny_model, tmp_path), "--trainer.callbacks+=EarlyStopping"]
    args += ["--trainer.callbacks.monitor=val/return", "--trainer.callbacks.patience=99"]
    folder = Run(args).path.rename(tmp_path / "lr-test")
    again = Run([*args, "--ckpt_path=last", "--trainer.max_epochs=5"])
    assert again.path == folder and len(again.trainer.early_stopping_callbacks) == 1
    for option in ("--seed_everything=5", "--model.lr=0.1"):
        with pytest.raises(UserError, match="give its folder"):
            Run([*args, "--ckpt_path=last", option])


@pytest.mark.guard
def test_weights_that_diverged_leave_a_checkpoint_that_trains(finished):
    wild = ["--model.lr=1e30", "--model.anneal_lr=false", "--data.minibatch_size=8"]
    with pytest.raises(UserError, match="not finite") as stop:
        Run(
            [
                "fit",
                f"--ckpt_path={finished}",
                "--trainer.max_epochs=9",
                "--trainer.limit_val_batches=0",
                *wild,
            ]
        )
    assert state(finished)[0] == 6
    command = shlex.split(stop.value.__notes__[0].removeprefix("To resume: "))
    assert max(Run([*command[3:], "--model.lr=1e-3"]).metric("policy/grad_norm")) == 8


def test_after_sft_it_needs_no_demonstrations_and_takes_a_config_of_the_whole_command(finished, tmp_path):
    config = yaml.safe_load((finished / "config.yaml").read_text())
    (tmp_path / "whole.yaml").write_text(yaml.safe_dump({"fit": config}))
    options = ["--trainer.max_epochs=7", "--data.demos=gone.jsonl", f"--trainer.default_root_dir={tmp_path}"]
    last = finished / "checkpoints" / "last.ckpt"
    run = Run(["--config", str(tmp_path / "whole.yaml"), "fit", "--ckpt_path", str(last), *options])
    assert list(run.metric("epoch")) == list(range(-1, 7))


@pytest.mark.parametrize(
    ("writer", "error"),
    [
        ("modules.Agent.save_adapter", SafetensorError("No space left on device")),
        ("lightning.pytorch.loggers.CSVLogger.save", OSError(errno.ENOSPC, "No space left on device")),
    ],
)
def test_a_full_disk_is_one_message_whoever_meets_it(finished, tmp_path, monkeypatch, capsys, writer, error):
    monkeypatch.setattr(writer, Mock(side_effect=error))
    logger = ["--trainer.logger=CSVLogger", f"--trainer.logger.save_dir={tmp_path}"]
    with pytest.raises(SystemExit, match="2"):
        main(["fit", f"--ckpt_path={finished}", "--trainer.max_epochs=7", *logger])
    assert "No space left on device" in capsys.readouterr().err and (finished / "adapter").is_dir()


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_checkpoint_cannot_run_code_and_a_damaged_one_is_named(finished, tmp_path):
    last = finished / "checkpoints" / "last.ckpt"
    whole = last.read_bytes()
    torch.save({**torch.load(last), "extra": Trap(tmp_path / "sprung")}, last)
    weights = max(torch.load(last.with_name("best.ckpt"))["state_dict"].values(), key=torch.numel)
    best = last.with_name("best.ckpt").read_bytes()
    zeroed = best.replace(weights.numpy().tobytes()[:64], bytes(64))
    for data in (last.read_bytes(), zeroed, whole[:1000], b"", b"hello"):
        last.write_bytes(data)
        with pytest.raises(UserError, match=r"is damaged, or is not a checkpoint.*previous\.ckpt"):
            Run(["fit", f"--ckpt_path={finished}"])
    assert not (tmp_path / "sprung").exists()


@pytest.mark.guard
def test_a_resume_with_nothing_to_train_takes_up_no_untried_option(finished):
    before = (finished / "config.yaml").read_text()
    with pytest.warns(match="does not take up data.max_context_tokens"):
        Run(["fit", f"--ckpt_path={finished}", "--data.max_context_tokens=5"])
    assert (finished / "config.yaml").read_text() == before and (finished / "checkpoints/best.ckpt").exists()


@pytest.mark.guard
def test_a_cut_sft_goes_on_with_larger_steps(tiny_model, tmp_path):
    stopped = small_run(tiny_model, tmp_path, {"trainer.max_steps": 3, "trainer.max_epochs": 1})
    Run(["fit", f"--ckpt_path={stopped.path}", "--trainer.max_steps=-1", "--data.sft_minibatch_size=8"])
    assert torch.load(stopped.path / "checkpoints/sft.ckpt")["policy_version"] == 3 + 1


def test_a_mixtures_members_are_a_change_and_a_newer_option_is_none(tmp_path):
    def config(member, **more):
        arguments = {"members": {member: {"class_path": "envs.Sokoban"}}, **more}
        return {"data": {"env": {"class_path": "envs.Mixture", "init_args": arguments}, **more}}

    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config("easy")))
    (tmp_path / "metrics.csv").write_text("epoch,val/return\n0,1\n")
    assert changes_since(StoredRun(tmp_path), 0, config("hard"), None).of_validation
    assert not changes_since(StoredRun(tmp_path), 0, config("easy", newer=1), None).options
