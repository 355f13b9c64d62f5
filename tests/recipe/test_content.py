"""A figure belongs to the tasks and to whatever pays them, in a resume and in a study."""

import json
import os
import runpy
import shutil
import sys
from pathlib import Path

import pytest

import recipe
from recipe.analysis.results import metrics_csv
from recipe.cli import main
from recipe.runs.code_digests import is_installed
from recipe.runs.content import Content
from recipe.study.store import scoring_of
from tests.recipe.study.test_sweep import bench  # noqa: F401
from tests.recipe.test_cli import refusal
from tests.support.runs import SMALL_RUN, read_rows

FILES = {
    "my_shop.py": "def score(task, messages):\n    from my_lib import rules\n\n    return rules.PAY\n",
    "my_lib/__init__.py": "",
    "my_lib/rules.py": "from .rates import PAY\n",
    "my_lib/rates.py": "PAY = 1.0\n",
    "my_tools.py": 'def now() -> int:\n    """Tell the time."""\n    return 1\n',
    "my_server.py": "import my_tools\n",
    "my_judge.py": (
        "from datamodules import RolloutCallback\n\nclass Judge(RolloutCallback):\n"
        "    def on_episodes_played(self, trainer, rollout):\n        pass\n"
    ),
    "my_watcher.py": "from datamodules import RolloutCallback\n\nclass Watcher(RolloutCallback):\n    pass\n",
    "games/a/one.txt": "north",
}
TASKS = {"train": "train.jsonl", "val": "val.jsonl", "reward": "my_shop.score"}
QUICK = {"trainer.max_epochs": 1, "phases.sft_epochs": 0, "phases.critic_warmup_epochs": 0}
QUICK |= {"data.episodes_per_epoch": 2, "data.val_episodes": 2, "data.env_workers": 0}
QUICK |= {"model.check_gradient": False, "data.env": {"class_path": "envs.Tasks", "init_args": TASKS}}


def write_tasks(name, first):
    Path(name).write_text("".join(json.dumps({"prompt": f"pear {first + n}"}) + "\n" for n in range(4)))


def edit(name, more="\nEDITED = 1\n"):
    """As `cp -p` would leave it."""
    before = Path(name).stat()
    write_tasks(name, 90) if name.endswith(".jsonl") else Path(name).write_text(Path(name).read_text() + more)
    os.utime(name, ns=(before.st_atime_ns, before.st_mtime_ns))


def forget_modules():
    for name in [name for name in sys.modules if name.startswith("my_")]:
        del sys.modules[name]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch, task_cache):
    for name, text in FILES.items():
        (file := tmp_path / "project" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.syspath_prepend(Path.cwd())
    for name, first in (("train", 10), ("val", 20), ("test", 30)):
        write_tasks(f"{name}.jsonl", first)
    yield Path.cwd()
    forget_modules()


def scoring(callbacks=("my_watcher.Watcher", "my_judge.Judge"), objects=None, **more):
    tools = ["my_tools.now", {"command": sys.executable, "args": ["my_server.py", "."]}]
    arguments = (
        TASKS | {"test": "test.jsonl", "tools": tools, "games": "games", "log_file": "calls.txt"} | more
    )
    member = {"class_path": "envs.Tasks", "init_args": arguments}
    data = {"env": {"class_path": "envs.Mixture", "init_args": {"members": {"shop": member}}}}
    config = {"data": data | {"format_penalty": 0, "context_penalty": 0}, "model": {}, "advantages": {}}
    config["trainer"] = {"callbacks": [{"class_path": name} for name in callbacks]}
    return scoring_of(config, Content(config, objects).digests)


@pytest.mark.parametrize("name", ["val.jsonl", *(name for name in FILES if "watcher" not in name)])
def test_an_edit_of_the_tasks_or_of_what_pays_them_counts(name):
    before = scoring()
    edit(name)
    assert scoring() != before


def test_nothing_else_counts(project, tmp_path, monkeypatch):
    before, carved = scoring(), scoring(val=None)
    for name in ("train.jsonl", "test.jsonl", "my_watcher.py"):
        edit(name)
    edit("my_shop.py", "# A comment.\r\n")
    for name in ("calls.txt", "games/__pycache__/x.pyc", "games/run/config.yaml", "games/run/metrics.csv"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("written by a run")
    assert scoring() == scoring(["my_judge.Judge"]) == before != scoring([])
    assert scoring(val=None) != carved
    checkout = shutil.copytree(project, tmp_path / "checkout", copy_function=shutil.copyfile)
    shutil.rmtree(project)
    forget_modules()
    monkeypatch.chdir(checkout)
    monkeypatch.syspath_prepend(checkout)
    assert scoring(val=str(checkout / "val.jsonl")) == before


def test_a_variable_counts_by_its_value_unless_it_is_a_secret(monkeypatch):
    def with_values(level, key):
        for name, value in {"LEVEL": level, "SHOP": key, "HERE": str(Path.cwd())}.items():
            monkeypatch.setenv(name, value)
        return scoring(
            level="${LEVEL}", api_key="${SHOP}", url="http://me:${SHOP}@x", val="${HERE}/val.jsonl"
        )

    before = with_values("easy", "one")
    assert with_values("easy", "two") == before != with_values("hard", "one")
    edit("val.jsonl")
    assert with_values("easy", "one") != before


SCRIPT = """
from functools import partial
import envs, my_shop
PRICES, EPOCHS = {"pear": 4}, 1
def price(name: str) -> int:
    '''Find a price.

    Args:
        name: The product.
    '''
    return PRICES[name]
def score(task, messages):
    return my_shop.score(task, messages) * 2
env = partial(envs.Tasks, "train.jsonl", score, val="val.jsonl", tools=[price])
"""


@pytest.mark.parametrize("made", [False, True], ids=["partial", "instance"])
def test_a_scripts_objects_count_with_what_they_use(made):
    def of(script):
        Path("script.py").write_text(script)
        env = runpy.run_path("script.py", run_name="__main__")["env"]
        return scoring(objects={"data.env": env() if made else env}, val=None, train=None, test=None)

    before = of(SCRIPT)
    edit("train.jsonl")
    assert of("\n" + SCRIPT.replace("}, 1", "}, 9")) == before
    seen = {before, of(SCRIPT.replace('"pear": 4', '"pear": 5')), of(SCRIPT.replace("* 2", "* 3"))}
    write_tasks("val.jsonl", 50)
    seen.add(of(SCRIPT))
    edit("my_lib/rates.py")
    assert len({*seen, of(SCRIPT)}) == 5


def start(model, **more):
    return recipe.fit(**SMALL_RUN | QUICK | {"model.base_model": model} | more).folder


def resumes_afresh(run):
    """Whether one more epoch sets the earlier figures and their best.ckpt aside."""
    last = read_rows(run)[-1]["epoch"]
    forget_modules()
    recipe.fit(ckpt_path=run, trainer={"max_epochs": last + 2})
    is_marked = "val/changed_after" in read_rows(run)[-2]
    assert (run / f"checkpoints/best-before-{last + 1:04d}.ckpt").is_file() == is_marked
    return is_marked


@pytest.mark.guard
def test_a_resume_chooses_its_best_afresh_only_after_validation_has_changed(tiny_model, capsys):
    run = start(tiny_model)
    write_tasks("train.jsonl", 60)
    assert not resumes_afresh(run)
    edit("val.jsonl")
    assert resumes_afresh(run) and "data.env.val: its content has changed" in capsys.readouterr().out


@pytest.mark.slow
def test_a_new_reward_does_not_compete_with_the_old_ones_best(tiny_model):
    watch = {"monitor": "val/return", "mode": "max"}
    callbacks = [
        {"class_path": "EarlyStopping", "init_args": watch | {"patience": 1}},
        {"class_path": "ModelCheckpoint", "init_args": watch | {"filename": "top-{epoch}"}},
    ]
    run = start(tiny_model, **{"trainer.callbacks": callbacks})
    edit("my_lib/rates.py", "PAY = 0.25\n")
    assert resumes_afresh(run) and read_rows(run)[-1]["val/return"] == 0.25
    assert (run / "checkpoints/top-epoch=1.ckpt").is_file() and not (run / "stopped.txt").exists()
    assert (run / "checkpoints/best.ckpt").is_file()


def as_released(run, errors=0, truncated=0):
    for name in ("content.json", "planned.json"):
        (run / name).unlink(missing_ok=True)
    (run / "metrics.csv").write_text(
        metrics_csv([row | {"val/errors": errors, "val/truncated": truncated} for row in read_rows(run)])
    )
    return run


@pytest.mark.slow
def test_a_run_without_digests_keeps_only_the_figures_that_it_has_evidence_for(tiny_model):
    run = start(tiny_model)
    assert not resumes_afresh(as_released(run))
    edit("val.jsonl")
    assert resumes_afresh(as_released(run))
    assert resumes_afresh(as_released(run, errors=1))
    assert resumes_afresh(as_released(run, truncated=0.5))
    Path("my_lib/rates.py").write_text("PAY = 0.5\n")
    assert resumes_afresh(as_released(run))


@pytest.mark.guard
def test_a_study_reuses_only_what_was_made_of_the_same_content(bench, capsys):  # noqa: F811
    demo = {"messages": [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "4"}]}
    Path("demos.json").write_text(json.dumps(demo))
    options = QUICK | {"phases.sft_epochs": 1, "trainer.max_epochs": 2, "data.demos": "demos.json"}

    def launched():
        [row] = bench.sweep(options, tests={"test": {"data.env.test": "test.jsonl"}})
        return [command for command, _ in bench.launched], row

    commands, row = launched()
    assert commands == ["fit", "fit", "test", "test"]
    Path("val.jsonl").touch()
    assert launched() == ([], row)
    edit("test.jsonl")
    assert launched()[0] == ["test", "test"]
    for name in ("val.jsonl", "train.jsonl", "demos.json", "my_lib/rates.py"):
        write_tasks(name, 70) if name == "val.jsonl" else Path(name).write_text(Path(name).read_text() * 2)
        main([*bench.file(options), "--dry_run=true"])
        assert "Runs: 1 unfinished" in capsys.readouterr().out.splitlines()[-1]
        assert "since a study planned" in refusal(capsys, ["fit", f"--ckpt_path={bench.run(row)}"])
        text = Path(name).read_text()
        write_tasks(name, 20) if name == "val.jsonl" else Path(name).write_text(text[: len(text) // 2])
    assert launched()[0] == []


@pytest.mark.slow
def test_a_study_reuses_a_released_run_unless_it_left_crashes_out(bench, capsys):  # noqa: F811
    options = QUICK | {"data.env": "envs.Sokoban", "data.max_turns": 1, "model.base_model": "builtin-tiny"}
    [row] = bench.sweep(options)
    as_released(bench.run(row))
    assert bench.sweep(options) == [row] and not bench.launched
    as_released(bench.run(row), errors=1)
    [again] = bench.sweep(options)
    assert again["run"] != row["run"] and "1 runs of an earlier release" in capsys.readouterr().out
    assert bench.sweep(options) == [again] and not bench.launched


def test_a_library_that_pip_put_on_the_search_path_is_not_the_users_code(tmp_path, monkeypatch):
    (tmp_path / "library-1.dist-info").mkdir()
    (tmp_path / "library-1.dist-info" / "RECORD").write_text("library/__init__.py,,\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert is_installed(tmp_path / "library" / "__init__.py") and not is_installed(tmp_path / "mine.py")
