"""A study's file, and the shipped studies."""

import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from envs.errors import UserError
from recipe.commands.sweep import plan
from recipe.study.spec import Budget, Study, read_study
from recipe.study.store import Resolved, Run, Store
from tests.support.runs import ROOT, slow


def study(tmp_path, text):
    (tmp_path / "mine.yaml").write_bytes(text.encode())
    return read_study(tmp_path / "mine.yaml", {})


def test_later_options_win_and_overlays_come_before_an_axis_values(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("base.yaml", "a b.yaml"):
        (tmp_path / name).touch()
    text = "\ufeffconfigs: base.yaml\r\noptions: {kl.target: null}\r\n"
    read = study(tmp_path, text + "grid: {model.lr: [1e-5], config: [a b.yaml], model.anneal_lr: [no]}\r\n")
    [setting] = read.settings()
    assert setting.args == (
        *("--config=base.yaml", "--kl.target=null", "--config=a b.yaml"),
        *("--model.lr=1e-5", "--model.anneal_lr=false"),
    )
    assert read.out == "runs/mine"


def test_a_rows_own_options_reach_that_row_alone_and_come_last():
    grid = {"task": {"a": {"x.y": 1}, "b": {}}, "model.lr": [1, 2]}
    settings = Study(grid=grid, rows={"a, lr=2": {"x.y": 5}}, search={"s.t": [0]}).settings()
    assert [setting.args[-1] for setting in settings] == ["--s.t=0", "--x.y=5", "--s.t=0", "--s.t=0"]


@given(st.lists(st.sets(st.integers(0, 9), min_size=1, max_size=3), max_size=4))
def test_a_grid_gives_every_combination_once(axes):
    settings = Study(grid={f"a.{index}": sorted(values) for index, values in enumerate(axes)}).settings()
    assert len({setting.args for setting in settings}) == len(settings) == math.prod(map(len, axes))


@given(st.integers(1, 10**6), st.floats(0.01, 1))
def test_no_default_split_overspends(total, share):
    budget = Budget(total=total, demo_price=total * share)
    assert budget.splits()[0] == 0 and budget.episodes_left(budget.splits()[-1]) < budget.demo_price + 1e-6
    for demos in budget.splits():
        assert 0 <= budget.episodes_left(demos) <= total - demos * budget.demo_price + 1e-6


def test_the_default_splits_are_the_guides():
    budget = Budget(total=1000, demo_price=10)
    assert budget.splits() == [0, 20, 40, 60, 80, 100] and budget.episodes_left(60) == 400


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: [1]", "Did you mean seeds?"),
        ("model: {lr: 1}", "no part of a study"),
        ("grid: {model.lr: 0.1}", "must be a list"),
        ("grid: {model: {lr: [1, 2]}}", "whole name"),
        ("grid: {model.lr: []}", "one value or more"),
        ("grid: {model.lr: [1, 1]}", "each once"),
        ("grid: [1]", "grid must be a mapping"),
        ("grid: {seed_everything: [0, 1]}", "Give seeds"),
        ("options: {trainer: {default_root_dir: x}}", "Give out"),
        ("grid: {config: [nowhere.yaml]}", "no config nowhere.yaml"),
        ("{grid: {a.b: [1]}, search: {a.b: [2]}}", "both grid and search"),
        ("grid: {seed: [0, 1]}", "Give seeds"),
        ("grid: {episodes: {few: {}}}", "cannot be named episodes"),
        (
            "{grid: {a.b: [1]}, rows: {b=2: {}}}",
            "rows names 'b=2', which is no row of the grid. One is 'b=1'",
        ),
        ("{grid: {a.b: [1]}, rows: {b=1: {seed: 1}}}", "Give seeds"),
        ("seeds: []", "seeds is empty"),
        ("seeds: 3", "a list"),
        ("seeds: [1, 1]", "distinct"),
        ("seeds: [0.5]", "whole number"),
        ("jobs: 0", "at least 1"),
        ("tests: {val: {}}", "cannot be named val"),
        ("budget: {total: 100}", "demo_price"),
        ("budget: {total: 100, demo_price: 10, demos: [11]}", "buys 0 to 10"),
        ("budget: {total: 100, demo_prise: 10}", "^budget has a key 'demo_prise'.* Did you mean demo_price"),
        ("budget: {total: 100, demo_price: .nan}", "^budget.demo_price must be above 0"),
        ("budget: {total: 9, demo_price: 1, demos: [a]}", "^Each of budget.demos must be a whole number"),
        ("budget: 100", "^budget must be a mapping of names to values, not 100.$"),
        ("tests: {long: 3}", "^tests.long must be a mapping"),
        ("options: {3: 4}", "^Each key of options must be text, not 3.$"),
        ("jobs: yes", "^jobs must be a whole number, not True.$"),
        ("3: 4", "has a key '3'"),
        ("format: 2", "reads up to 1"),
        ("grid: {" + ", ".join(f"a.{n}: [0, 1]" for n in range(40)) + "}", "the limit is 10,000"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        study(tmp_path, text)


def test_a_runs_digest_is_the_one_that_released_stores_have(tmp_path):
    config = {"trainer": {"max_epochs": 3}, "phases": {"sft_epochs": 1}, "advantages": {"estimator": "gae"}}
    chosen = {"trainer.max_epochs": 3, "phases.sft_epochs": 1, "model.lr": 0.001}
    run = Store(tmp_path).run("../A b", Resolved(config, chosen), 7)
    assert (run.folder, run.sft.folder) == (
        tmp_path / "a-b-seed-7-c8ed60a1b78e",
        tmp_path / "sft-seed-7-07188c12998c",
    )


def test_a_stored_run_stands_only_for_the_options_that_were_its_defaults(tmp_path):
    base = {"model.base_model": "builtin-tiny", "data.env": "envs.Sokoban"}
    then = {
        "config": str(ROOT / "configs/algorithms/turn_ppo.yaml"),
        "model.lr": 1e-5,
        "trainer.max_epochs": 10,
    }
    then |= {"advantages.whiten": None}
    (file := tmp_path / "study.yaml").write_text(
        json.dumps({"options": base, "grid": {"as": {"then": then, "now": {}}}})
    )
    as_then, as_now = (one.chosen for one in plan(file, {})[1].values())
    assert not any(name.startswith(("advantages", "trainer", "model.l", "data.group")) for name in as_then)
    assert as_now["advantages.estimator"] == "graph_gae"


def test_overlays_are_known_by_their_contents_and_told_apart_by_name(tmp_path):
    files = [tmp_path / folder / "x.yaml" for folder in "ab"]
    for file in files:
        file.parent.mkdir()
        file.write_text("data: {max_turns: 3}")
    assert len({one.name for one in Study(grid={"config": list(map(str, files))}).settings()}) == 2
    run = Run("run", "key", Store(tmp_path), {})
    assert len({run.test_folder({"config": file}) for file in files}) == 1
    files[0].write_text("data: {max_turns: 4}")
    assert len({run.test_folder({"config": file}) for file in files}) == 2


STUDIES = ("algorithms", "budget", "credit", "discounts", "grpo", "rewards", "transfer")


@pytest.mark.parametrize("name", ["transfer", *(slow(name) for name in STUDIES[:-1])])
@pytest.mark.parametrize("gpu", [False, True])
@pytest.mark.guard
def test_fit_accepts_every_setting_of_a_shipped_study(name, gpu, monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr("recipe.study.resolving.has_gpu", lambda: gpu)
    monkeypatch.setattr("modules.blueprint.Blueprint.check", lambda _: None)  # it would download a config
    read, resolved = plan(ROOT / "configs" / "studies" / f"{name}.yaml", {})
    assert [cause for cause in resolved.values() if isinstance(cause, str)] == []
    assert {"Qwen" in one.config["model"]["base_model"] for one in resolved.values()} == {gpu}
    assert len({str(one.chosen) for one in resolved.values()}) == len(resolved) > 1
    assert len(read.seeds) >= 3 and read.tests
