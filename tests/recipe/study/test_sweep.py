"""`sweep`, on real runs of the tiny model. Most fork their processes, which saves the imports."""

import csv
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
import yaml
from filelock import FileLock

from modules import Agent
from recipe.cli import main
from recipe.commands import sweep as command
from recipe.study import processes
from recipe.study.store import AFTER_SFT
from tests.recipe.test_cli import refusal
from tests.support.envs import Doors
from tests.support.runs import ROOT, SMALL_RUN, Run, overlay, read_rows, small_run
from tests.support.stopping import at_call, sending

pytestmark = pytest.mark.guard


class Broken(Doors):
    def __init__(self):
        raise ValueError("no doors \x1b[2J today")


class Silent(Doors):
    def step(self, action):
        return *super().step(action)[:4], {}


class Forked:
    """As much of Popen as the sweep uses."""

    def __init__(self, args, log, prepare, environment):
        def child():
            with log.open("a", buffering=1) as sys.stdout:
                sys.stderr = sys.stdout
                os.environ.update(environment)
                prepare(args)
                try:
                    main(args)
                except SystemExit as stop:
                    os._exit(stop.code)
            os._exit(0)  # a fork from a pool's thread would wait for that pool

        self.process = multiprocessing.get_context("fork").Process(target=child)
        self.process.start()

    def wait(self):
        self.process.join(100)
        return self.process.exitcode


class Bench:
    def __init__(self, folder, model):
        self.folder, self.out, self.launched = folder, folder / "out", []
        self.options = {**SMALL_RUN, "model.base_model": model, "trainer.max_epochs": 3}
        self.prepare = lambda args: None

    def file(self, options=None, **study):
        path = self.folder / "study.yaml"
        study = {"options": self.options | (options or {}), "seeds": [0], "out": str(self.out), **study}
        path.write_text(yaml.safe_dump(study, sort_keys=False))
        return ["sweep", f"--config={path}"]

    def sweep(self, options=None, status=0, **study):
        self.launched.clear()
        try:
            main(self.file(options, **study))
        except SystemExit as stop:
            assert stop.code == status
        else:
            assert status == 0
        return self.results()

    def results(self):
        with (self.out / "results.csv").open() as file:
            return list(csv.DictReader(file))

    def run(self, row):
        return self.out / "runs" / row["run"]

    def launch(self, args, log, environment):
        self.launched.append((args[0], log.parent.name))
        return Forked(args, log, self.prepare, environment)


@pytest.fixture
def bench(tmp_path, tiny_model, monkeypatch):
    bench = Bench(tmp_path, tiny_model)
    monkeypatch.setattr(processes, "launch", bench.launch)
    monkeypatch.setattr(command, "plan_apart", command.plan)
    return bench


def weights(folder):
    return torch.load(folder / "checkpoints" / "last.ckpt", weights_only=True)["state_dict"]


def untimed(folder):
    return [{name: row[name] for name in row if "time/" not in name} for row in read_rows(folder)]


def test_runs_that_share_their_sft_equal_runs_made_alone(bench, tiny_model, tmp_path):
    """The SFT has the first variant's options. The others differ in all that it is said not to need."""
    with_critic = {
        "model.level": "token",
        "model.clip": 0.01,
        "model.clip_level": "turn",
        "model.value_clip": 0.01,
        "model.entropy_coef": 0.1,
        "model.stop_kl": 5.0,
        "model.lr": 0.02,
        "model.anneal_lr": True,
        "model.importance_cap": 1.5,
        "model.critic_lr": 0.01,
        "model.critic_layers": 1,
        "model.critic": "modules.critics.TrainedCritic",
        "data.episodes_per_epoch": 6,
        "data.passes": 2,
        "data.strategy": "datamodules.Strategy",
        "data.reward_density": "success",
        "data.minibatch_size": 3,
        "data.temperature": 0.8,
        "kl.target": 0.01,
        "trainer.max_epochs": 4,
    }
    memory = {"model.critic_memory": 100, "model.skip_flat_groups": True, "data.group_size": 2}
    taught = {
        "phases.dagger_epochs": 1,
        "data.teacher": "expert",
        "data.max_labels": 50,
        "data.dagger_replays": 1,
        "model.dagger_lr": 0.003,
        "model.teacher": str(tiny_model),
    }
    variants = {"usual": {}, "other critic": with_critic, "memory": memory, "none": overlay("rloo")}
    variants["taught"] = taught
    rloo = {"advantages", "kl", "model.objective", "model.loss_divisor", "data.group_size"}
    assert set(AFTER_SFT) <= {*with_critic, *memory, *rloo, *taught, "phases.critic_warmup_epochs"}
    common = {"data.sft_minibatch_size": 4, "data.val_temperature": 1.0}
    with pytest.warns(UserWarning, match="rloo.yaml sets phases.critic_warmup_epochs=0, over"):
        command.read_study(Path(bench.file(grid={"variant": variants})[1].partition("=")[2]), {})
    rows = bench.sweep(common, grid={"variant": variants}, seeds=[5])
    assert [name.partition("-")[0] for _, name in bench.launched] == [
        "sft",
        "usual",
        "other",
        "memory",
        "none",
        "taught",
    ]
    for row, options in zip(rows, variants.values(), strict=True):
        alone = small_run(tiny_model, tmp_path, {**bench.options, **common, "seed_everything": 5, **options})
        torch.testing.assert_close(weights(bench.run(row)), weights(alone.path), atol=0, rtol=0)
        assert untimed(bench.run(row)) == untimed(alone.path)
        assert float(row["val/return"]) == read_rows(alone.path)[-1]["val/return"]
    assert [row["episodes"] for row in rows] == ["16", "18", "16", "16", "16"]


def test_a_killed_run_stops_no_other_and_the_same_command_resumes_it(bench, capsys):
    def kill_one(args):
        if "lam-0.5" in args[1]:
            at_call(Agent, "_step", 4, sending(signal.SIGKILL))

    grid = {"advantages.lam": [0.5, 2, 1.0]}
    bench.prepare = kill_one
    rows = bench.sweep(grid=grid, status=2)
    assert [row["status"] for row in rows] == ["failed", "failed", "finished"]
    assert "signal 9" in rows[0]["error"] and "advantages.lam" in rows[1]["error"]
    assert "lam=2 will not run" in capsys.readouterr().err
    bench.prepare = lambda args: None
    again = bench.sweep(grid={"advantages.lam": [1.0, "5e-1"]})
    assert bench.launched == [("fit", rows[0]["run"])]
    assert "Resuming after epoch 1" in (bench.run(rows[0]) / "log.txt").read_text()
    assert [row["run"] for row in again] == [rows[2]["run"], rows[0]["run"]]
    assert [row["epoch"] for row in read_rows(bench.run(rows[0]))] == [-1, 0, 1, 2]


def test_a_failed_sft_fails_only_its_own_runs(bench, capsys):
    grid = {"data.env": [f"{__name__}.Broken", "tests.support.envs.Doors"]}
    broken, sound = bench.sweep({"trainer.max_epochs": 1}, grid=grid, status=1)
    assert "Its SFT failed" in broken["error"] and "no doors" in broken["error"]
    assert sound["status"] == "finished" and sound["val/return"] == sound["val/return_after_sft"]
    assert "\x1b" not in capsys.readouterr().out


def test_a_setting_that_fails_only_in_rl_leaves_the_shared_sft_sound(bench):
    options = {"data.env": f"{__name__}.Silent", "trainer.max_epochs": 2}
    rows = bench.sweep(options, grid={"data.reward_density": ["per_turn", "success"]}, status=1)
    assert [row["status"] for row in rows] == ["finished", "failed"]
    [checkpoint] = bench.out.glob("runs/sft-*/checkpoints/last.ckpt")
    checkpoint.unlink()
    rows = bench.sweep(options, grid={"data.reward_density": ["per_turn", "final"]}, status=1)
    assert rows[0]["status"] == "finished" and "has lost its checkpoint" in rows[1]["error"]


def test_a_run_that_another_study_is_making_is_waited_for(bench, capsys):
    options = {"phases.sft_epochs": 0, "trainer.max_epochs": 1}
    [row] = bench.sweep(options)
    key, aside = row["run"].rpartition("-")[2], bench.run(row).rename(bench.folder / "aside")
    lock = FileLock(bench.out / "runs" / ".locks" / key, thread_local=False)
    lock.acquire()

    def finish():
        while "Waiting for" not in capsys.readouterr().out:
            time.sleep(0.05)
        aside.rename(bench.out / "runs" / f"theirs-{key}")
        lock.release()

    threading.Thread(target=finish, daemon=True).start()
    with pytest.warns(UserWarning, match="'a' and 'b' come to the same options"):
        main(bench.file(options, grid={"name": {"a": {}, "b": {}}}))
    assert [row["run"] for row in bench.results()] == [f"theirs-{key}"] * 2 and len(bench.launched) == 1


def test_a_run_that_diverges_counts_as_collapsed_and_is_not_tried_again(bench):
    options = {"model.lr": 1e30, "model.max_skipped_steps": 1, "phases.sft_epochs": 0}
    options["data.env"] = "tests.support.envs.Forks"  # with no reward there would be no step to diverge by
    [row] = bench.sweep(options)
    assert (row["status"], row["collapsed"], row["val/return"]) == ("diverged", "1", "")
    assert bench.sweep(options)[0]["status"] == "diverged" and not bench.launched
    Run(["fit", f"--ckpt_path={bench.run(row)}", "--model.lr=0"])
    assert not (bench.run(row) / "diverged.txt").exists()


@pytest.mark.slow
def test_a_search_chooses_on_validation_and_only_its_choice_is_tested(bench):
    tests = {"test": {"data.val_episodes": 6}}
    options = {"trainer.max_epochs": 1, "data.demos": 64, "data.val_episodes": 16}
    options |= {"data.env.demonstrated_accuracy": 1.0, "data.val_temperature": 0}
    search = {"model.sft_lr": [0.0, 0.03]}
    poor, good, later = bench.sweep(options, search=search, search_seeds=[0], seeds=[0, 1], tests=tests)
    assert float(poor["val/return"]) < float(good["val/return"])
    assert [(row["model.sft_lr"], row["seed"], row["chosen"]) for row in (poor, good, later)] == [
        ("0.0", "0", "0"),
        ("0.03", "0", "1"),
        ("0.03", "1", "1"),
    ]
    assert not poor["test/return"] and later["test/return"]
    [file] = bench.run(good).glob("tests/*/*/episodes/test.jsonl")
    played = [json.loads(line) for line in file.read_text().splitlines()]
    assert [episode["task"][:4] for episode in played] == ["test"] * 6
    assert float(good["test/return"]) == pytest.approx(sum(episode["return"] for episode in played) / 6)


def test_a_budget_is_spent_and_never_exceeded(bench, capsys):
    rows = bench.sweep(budget={"total": 20, "demo_price": 2.5, "demos": [0, 4, 8]})
    spent = []
    for row in rows:
        files = sorted((bench.run(row) / "episodes").glob("train-*"))
        phases = [json.loads(line)["phase"] for file in files for line in file.read_text().splitlines()]
        spent.append((phases.count("sft"), len(phases) - phases.count("sft")))
    assert spent == [(0, 16), (4, 8), (8, 0)] == [(int(r["data.demos"]), int(r["episodes"])) for r in rows]
    best = max(rows, key=lambda row: float(row["val/return"]))
    assert f"Best on validation: demos={best['data.demos']}." in capsys.readouterr().out


@pytest.mark.parametrize(
    ("study", "message"),
    [
        ({"grid": {"advantages.lamb": [0.5, 1]}}, "Did you mean advantages.lam?"),
        ({"tests": {"hard": {"data.max_trns": 3}}}, "tests.hard: "),
        ({"options": {"data.val_episodes": 0}}, "nothing to compare"),
        (
            {"options": {"phases.sft_epochs": 0}, "budget": {"total": 9, "demo_price": 1, "demos": 1}},
            "at least 1",
        ),
        ({"out": "/proc/none"}, "Cannot write in out=/proc/none"),
        ({"store": "/proc/none"}, "store=/proc/none"),
        ({"gpus": [64]}, "names card 64"),
        ({"options": {"model.critic_layers": 3}}, "only 2 blocks"),
        ({"search": {"data.env.delay": [1, 2]}}, "Move that axis to grid"),
    ],
)
def test_a_mistake_in_every_setting_is_refused_before_any_run(bench, capsys, study, message):
    assert message in refusal(capsys, bench.file(**study))
    assert not bench.launched


def test_jobs_share_the_cores_and_the_cards(tmp_path, monkeypatch):
    seen = []

    def launch(args, log, environment):
        seen.append((environment["CUDA_VISIBLE_DEVICES"], environment["OMP_NUM_THREADS"]))
        return subprocess.Popen(["true"])

    monkeypatch.setattr(processes, "launch", launch)
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3,5")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(13))
    pool = processes.Processes(3, [0, 2])
    assert [pool.run(["fit"], tmp_path / "log") for _ in range(3)] == [None] * 3
    assert seen == [("2", "4"), ("5", "4"), ("2", "4")]


@pytest.mark.slow
def test_the_real_command_runs_two_at_a_time_stops_whole_and_goes_on(tmp_path, tiny_model):
    bench = Bench(tmp_path, tiny_model)
    args = bench.file({"trainer.max_epochs": 12}, grid={"model.lr": [0.001, 0.002]}, jobs=2)
    args = [sys.executable, "-m", "recipe", *args]
    sweep = subprocess.Popen(args, cwd=ROOT, stderr=subprocess.PIPE, text=True, start_new_session=True)
    while len(list(bench.out.glob("runs/lr-*/.lock"))) < 2 and sweep.poll() is None:
        time.sleep(0.05)
    sweep.terminate()
    assert "The same command goes on" in sweep.communicate()[1] and sweep.returncode == 143
    assert not list(bench.out.glob("runs/lr-*/adapter"))
    subprocess.run(args, cwd=ROOT, check=True)
    assert [row["status"] for row in bench.results()] == ["finished"] * 2
    with pytest.raises(ProcessLookupError):
        os.killpg(sweep.pid, 0)


def test_a_run_that_ends_unfinished_with_status_0_fails_the_sweep(bench):
    bench.prepare = lambda args: at_call(Agent, "_step", 1, lambda *_: os._exit(0))
    [row] = bench.sweep({"phases.sft_epochs": 0}, status=1)
    assert row["status"] == "failed" and "status 0 before it had finished" in row["error"]
    bench.prepare = lambda args: None
    for _ in range(2):  # the second time, its SFT has a checkpoint and no step left to take
        [row] = bench.sweep({"trainer.max_steps": 2}, status=1)
        assert "2 steps of SFT left" in row["error"]
