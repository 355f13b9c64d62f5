"""`--split`, `--by` and `--out`, and what an episode keeps of its task."""

import copy
import csv
import json
import re
from datetime import date
from functools import partial
from pathlib import Path

import pytest
import yaml
from scipy import stats

import envs
import recipe
from datamodules import RolloutCallback
from datamodules.episode_file import episode_line
from datamodules.playing.collector import Pacing, collect
from datamodules.playing.player import Player
from datamodules.playing.task import Task
from datamodules.workers.pool import EnvPool
from envs import UserError
from recipe.analysis.breakdown import breakdown_table
from recipe.analysis.pairing import paired
from recipe.analysis.task_table import task_csv
from recipe.cli import main
from recipe.config.scrubbing import never_show
from tests.recipe.test_cli import refusal
from tests.recipe.test_compare import command  # noqa: F401
from tests.support import tools
from tests.support.envs import Doors
from tests.support.play import make_rules
from tests.support.runs import small_run_args
from tests.support.scripted import episodes, jsonl, scripted

pytestmark = pytest.mark.usefixtures("task_cache")
CALL = {"tool_calls": [{"name": "lookup", "arguments": {"name": "pear"}}]}


class Fragile:
    def __init__(self, task):
        task["kind"] = "changed by a tool"
        if task["answer"] == "crash":
            raise OSError("no such shelf")

    def look(self) -> str:
        """Look around."""
        return "nothing"


class Seen(RolloutCallback):
    def on_episodes_played(self, trainer, rollout):
        self.paid_as, self.temperature = rollout.split, rollout.temperature

    def on_rollout_evaluated(self, trainer, rollout):
        self.split = rollout.split


def graded(task, messages):
    return task["pay"] * tools.score(task, messages)


def questions(first, count):
    kinds = [("easy", "left"), ("easy", "left"), ("hard", "right"), ("broken", "crash")]
    return [
        {"prompt": f"door {n}", "kind": kinds[n % 4][0], "answer": kinds[n % 4][1], "pay": 1 + n / 8}
        for n in range(first, first + count)
    ]


def on_file(folder, name="train", rows=None, **files):
    train = jsonl(folder / f"{name}.jsonl", rows or questions(0, 8))
    files = {split: jsonl(folder / f"{name}-{split}.jsonl", own) for split, own in files.items()}
    return partial(
        envs.Tasks, train=train, reward=f"{__name__}.graded", tools=[f"{__name__}.Fragile"], **files
    )


def table(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def played(group, value=0.0, **more):
    facts = {"task": f"t{group}", "group": group, "end": "terminated", "turns": [{}]}
    return facts | {"return": value, "success": value >= 1} | more


def test_training_tasks_by_kind_with_those_that_crash(tiny_model, tmp_path, capsys):
    env, seen, out = (
        on_file(tmp_path, rows=questions(0, 14), val=questions(50, 4)),
        Seen(),
        tmp_path / "a/f.csv",
    )
    held_out = on_file(tmp_path, "other", questions(90, 4), val=questions(12, 4))  # two are training's
    options = {"data.val_env": held_out, "data.val_episodes": 40, "data.val_group_size": 2}
    options |= {"data.reward_density": "success", "data.val_temperature": 0.25, "trainer.callbacks": [seen]}
    with pytest.warns(UserWarning) as warned:
        run = scripted("test", tiny_model, tmp_path, env, split="train", by="kind", out=out, **options)
    assert "The train split has only 12 distinct" in str([str(one.message) for one in warned])
    assert (seen.paid_as, seen.temperature, seen.split) == ("val", 0.25, "train")

    rows, printed = table(out), capsys.readouterr().out
    assert list(rows[0]) == ["task", "prompt", "kind", "answer", "pay", "plays", "successes", "return"]
    assert sorted(
        (one["prompt"], one["kind"], one["plays"], one["successes"], float(one["return"])) for one in rows
    ) == sorted(
        (one["prompt"], one["kind"], "2", str(2 * (won := one["kind"] == "easy")), one["pay"] * won)
        for one in questions(0, 12)
    )
    pays = [one["pay"] for one in questions(0, 12) if one["kind"] == "easy"]
    low, high = stats.ttest_1samp(pays, 0).confidence_interval()
    least = stats.binomtest(6, 6).proportion_ci(method="wilson").low
    assert re.search(
        rf"easy +12 +6 +0 +{sum(pays) / 6:.3f} +{low:.3f} to {high:.3f} +100.0% +{least:.1%}", printed
    )
    assert re.search(r"broken +6 +3 +6 +0.000", printed) and re.search(r"\ntrain +24 +12 +6 ", printed)
    assert {one["task"]: one["row"]["prompt"] for one in episodes(run, "train")} == {
        one["task"]: one["prompt"] for one in rows
    }

    page = (run.folder / "report.html").read_text()
    assert (
        "no held-out result" in printed and "<th>train split</th>" in page and "Held-out results" not in page
    )
    assert run.folder.name.endswith("-train-split")
    assert {name.split("/")[0] for name in run.metrics[0]} == {"epoch", "train", "time"}
    assert not {"split", "by", "out"} & yaml.safe_load((run.folder / "config.yaml").read_text()).keys()
    with pytest.raises(UserError, match="results on the train split"):
        recipe.fit(ckpt_path=run.folder)
    with pytest.raises(UserError, match="holds no run"):
        recipe.fit(ckpt_path="last", trainer={"default_root_dir": run.folder.parent})


@pytest.mark.guard
def test_a_mixture_by_member_with_a_game_that_has_no_file(tiny_model, tmp_path, capsys):
    members = {"file": on_file(tmp_path, val=questions(50, 4)), "game": Doors}
    options = {"data.val_episodes": 8, "by": "env", "out": tmp_path / "f.csv"}
    with pytest.warns(UserWarning, match="1 of 8 episodes failed"):
        scripted("validate", tiny_model, tmp_path, partial(envs.Mixture, members), **options)
    kinds = sorted((one["env"], one["kind"]) for one in table(tmp_path / "f.csv"))
    assert kinds == [("file", kind) for kind in ("broken", "easy", "easy", "hard")] + [("game", "")] * 4
    assert re.search(r"val, by env.*\nfile +4 +4 +1 .*\ngame +4 +4 +0 ", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"by": "knid"}, "no such column. They have 'prompt', 'kind', 'answer', 'pay'."),
        pytest.param({"out": "train.jsonl/f.csv"}, "f.csv: Not a directory", marks=pytest.mark.guard),
        pytest.param({"out": "test.csv"}, "would overwrite", marks=pytest.mark.guard),
        pytest.param({"out": "f.json"}, "must end in .csv", marks=pytest.mark.guard),
        pytest.param({"split": "dev"}, "'train', 'val', 'test'", marks=pytest.mark.guard),
        pytest.param(
            {"by": "env", "data.val_env": "envs.Sokoban"}, "Sokoban has no columns", marks=pytest.mark.guard
        ),
    ],
)
def test_a_mistake_is_refused_before_the_weights_load(
    tiny_model, tmp_path, monkeypatch, capsys, options, cause
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr("modules.model.loading.load_base")
    Path("test.csv").write_text("prompt,kind,answer,pay\nhello,easy,left,1\n")
    env = {"class_path": "envs.Tasks", "init_args": on_file(tmp_path).keywords | {"test": "test.csv"}}
    options = {"data.env": env, "data.env_workers": 0} | options
    assert cause in refusal(capsys, small_run_args(tiny_model, tmp_path, options, "test"))


def test_cells_are_safe_in_a_spreadsheet_and_in_a_terminal(tmp_path):
    row = {"task": "=1+1", "row.task": " @SUM(A1)", "return": -2.5, "=x": "-3", "meta": {"b": [1], "a": "é"}}
    other = {"task": "\x1b[2J\ud800\r", "late": "one\r\ntwo"}
    rows = [played(0, 1.0, row=row), played(0, -2.0, row=row), played(1, row=other)]
    (file := tmp_path / "f.csv").write_text(task_csv(rows), encoding="utf-8", newline="")
    first, second = table(file)
    assert first == {
        **{
            "task": "t0",
            "row.row.task": "'=1+1",
            "row.task": "' @SUM(A1)",
            "row.return": "-2.5",
            "'=x": "-3",
        },
        **{"meta": '{"a": "é", "b": [1]}', "late": "", "plays": "2", "successes": "1", "return": "-0.5"},
    }
    assert (second["row.row.task"], second["late"]) == (r"\x1b[2J\ud800\r", "one\r\ntwo")
    assert r"\x1b[2J\ud800\r " in breakdown_table(rows, "test", "task")


def test_values_are_in_order_and_hundreds_of_them_still_add_up():
    cells = [
        {"level": 10},
        {"level": "2"},
        {"level": 2.0},
        {"level": None},
        {"level": ""},
        {},
        {"level": "a"},
    ]
    lines = breakdown_table(
        [played(n, row={"meta": one}) for n, one in enumerate(cells)], "test", "meta.level"
    )
    counts = [re.split(" {2,}", line)[:2] for line in lines.splitlines()[1:]]
    assert counts == [["2", "2"], ["10", "1"], ["a", "1"], ["(no value)", "3"]]
    lines = breakdown_table([played(n, -n, row={"id": n}) for n in range(500)], "test", "id").splitlines()
    assert len(lines) == 33 and lines[1].startswith("499 ")
    assert re.match(r"\(470 others\) +470 +470 +0 +-234.500", lines[31])


def test_each_values_difference_is_paired_and_a_failure_is_paid_as_in_the_whole():
    kinds, before, after = "aaabbc", [0, 0.5, 1, 1, 1, -3], [1, 0.75, 1, 0, 0, 0]
    a, b = ([played(n, own[n], row={"kind": kinds[n]}) for n in range(6)] for own in (before, after))
    b[4]["end"] = "error"
    first, second, lone = paired(a, b, by="kind")["values"]
    interval = stats.ttest_rel(after[:3], before[:3]).confidence_interval()
    assert (first["return"]["low"], first["return"]["high"]) == pytest.approx(tuple(interval))
    assert (second["value"], second["errors"], second["return"]["b"]) == ("b", 1, -1.5)
    assert lone["return"] == {"a": -3, "b": 0, "difference": 3, "low": None, "high": None}


@pytest.mark.guard
def test_compare_by_a_column_that_holds_a_secret(command, capsys, monkeypatch):  # noqa: F811
    monkeypatch.setattr("recipe.config.scrubbing._references", {})
    never_show(secret := "sk-" + "a1b2" * 12, "KEY")
    args = [*command({}, {}), "--episodes=4"]
    jsonl(Path("tasks.jsonl"), ({"prompt": f"pear {n}", "owner": secret} for n in range(80)))
    assert "They have 'prompt', 'owner'" in refusal(capsys, [*args, "--by=kind"])
    main([*args, "--by=owner"])
    result = json.loads(Path("out.json").read_text())
    assert [(one["value"], one["return"]) for one in result["values"]] == [("${KEY}", result["return"])]
    assert re.search(r"\n\$\{KEY\} +4 +0.250 +0.250 +\+0.000", capsys.readouterr().out)
    main(["test", "--ckpt_path=a", "--split=val", "--out=f.csv", "--trainer.default_root_dir=runs"])
    assert {one["owner"] for one in table("f.csv")} == {"${KEY}"} and list(Path().glob("runs/*/*/val.jsonl"))


class Says(Player):
    def __init__(self, *replies):
        self.replies = list(replies)

    def answer(self, observation):
        return self.replies.pop(0) if len(self.replies) > 1 else self.replies[0]


def play(env, player, workers=0, count=1, **rules):
    pool, tasks = EnvPool(env, workers), [Task("val", seed, seed) for seed in range(count)]
    try:
        return collect(tasks, pool, make_rules(**rules), player, Pacing(1))
    finally:
        pool.close()


@pytest.mark.parametrize(
    ("replies", "rules", "end"),
    [([CALL, "4"], {}, "4"), ([CALL], {"max_turns": 2}, ""), ([CALL], {"max_turns": 99}, "")],
)
def test_an_episodes_messages_are_what_its_reward_got(tmp_path, replies, rules, end):
    got = []
    reward = lambda task, messages: got.append(copy.deepcopy(messages)) or 0  # noqa: E731
    env = partial(on_file(tmp_path), tools=[tools.lookup], reward=reward, system_prompt="Own.")
    [episode] = play(env, Says(*replies), system_prompt="The run's.", **rules)
    assert [episode.messages] == got and episode.messages[-1] == {"role": "assistant", "content": end}
    assert episode.hit_context_limit == (rules.get("max_turns") == 99)


def test_a_text_game_has_messages_too():
    [episode] = play(Doors, Says("left"))
    said = [(one["role"], one["content"]) for one in episode.messages if one["role"] != "system"]
    turns = ((("user", turn.observation), ("assistant", "left")) for turn in episode.turns)
    assert said == [one for turn in turns for one in turn] and episode.row is None


@pytest.mark.guard
def test_a_program_in_a_mixture_in_workers_has_its_row_and_messages(tmp_path):
    rows = questions(50, 2)
    files = {
        split: jsonl(tmp_path / f"{split}.jsonl", own)
        for split, own in (("train", questions(0, 4)), ("val", rows))
    }
    members = {"own": partial(envs.Program, run="tests.support.programs.loop", **files)}
    found = play(partial(envs.Mixture, members), Says(CALL, "4"), workers=1, count=2)
    assert sorted((one.row for one in found), key=str) == rows
    assert [one["role"] for one in found[0].messages] == ["user", "assistant", "tool", "assistant"]
    assert all(one.messages[0]["content"] == one.row["prompt"] for one in found)


def test_cells_that_json_lacks_are_kept_in_the_row_and_spelt_in_the_file(tmp_path):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    row = {
        "prompt": "hello",
        "day": date(2026, 1, 31),
        "image": b"\xff\x00",
        "odd": [float("nan"), float("inf")],
    }
    parquet.write_table(arrow.Table.from_pylist([row]), tmp_path / "val.parquet")
    [episode] = play(
        partial(on_file(tmp_path), val=tmp_path / "val.parquet", tools=[], reward=tools.nothing), Says("4")
    )
    assert (episode.row["day"], episode.row["image"]) == (row["day"], row["image"])
    assert episode.turns[0].observation == "hello"
    stored = json.loads(episode_line(episode, 0, "rl", False), parse_constant=pytest.fail)["row"]
    assert stored == {"prompt": "hello", "day": "2026-01-31", "image": "ff00", "odd": [None, "Infinity"]}
