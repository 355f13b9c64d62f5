"""`validate` and `test`: which tasks are played, and the table's statistics against SciPy's."""

import itertools
import random
import re
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from datamodules.tasks.held_out import distinct_tasks
from datamodules.workers.pool import EnvPool
from envs import Mixture
from modules.training.spread import pass_at
from recipe.analysis.intervals import rate_interval
from tests.support.play import make_rules
from tests.support.runs import read_rows, small_run


class Lottery:
    """Many seeds give each task. Any reply wins about half of the time."""

    in_process = True

    def __init__(self, tasks):
        self.tasks = tasks

    def reset(self, seed=None, options=None):
        self.number = random.Random(seed).randrange(self.tasks)
        return "hello", {"task": f"{options['split']}-{self.number}"}

    def step(self, action):
        won = sum(map(ord, action)) % 2 == 0
        return "", won + self.number / 10, True, False, {"success": won}


def lottery(model, root, tasks, options, command):
    usual = {"data.env": f"{__name__}.Lottery", "data.env.tasks": tasks, "phases.sft_epochs": 0}
    return small_run(model, root, {**usual, "data.parallel_episodes": 5, **options}, command)


def test_each_task_is_played_as_often_as_asked_and_the_table_follows(tiny_model, tmp_path, capsys):
    run = lottery(tiny_model, tmp_path, 15, {"data.val_episodes": 36, "data.val_group_size": 3}, "test")
    episodes, out = run.episodes("test"), capsys.readouterr().out
    assert list(Counter(episode["task"] for episode in episodes).values()) == [3] * 12
    groups = [list(group) for _, group in itertools.groupby(episodes, lambda episode: episode["group"])]
    assert [group[0]["group"] for group in groups] == list(range(12))
    assert all(len({episode["turns"][0]["reply"] for episode in group}) == 3 for group in groups)
    means = [sum(episode["return"] for episode in group) / 3 for group in groups]
    low, high = stats.ttest_1samp(means, 0).confidence_interval()
    assert re.search(rf"test +36 +12 +0 +{sum(means) / 12:.3f} +{low:.3f} to {high:.3f} ", out), out
    solved = sum(any(episode["success"] for episode in group) for group in groups)
    low, high = stats.binomtest(solved, 12).proportion_ci(method="wilson")
    assert re.search(rf"pass@3 +12 +{solved / 12:.1%} +{low:.1%} to {high:.1%}", out), out
    [row] = read_rows(run.path)
    assert row["test/pass@3"] == pytest.approx(solved / 12)
    assert re.search(rf"pass@1 +12 +{row['test/success']:.1%}", out), out


@pytest.mark.guard
def test_a_small_split_is_played_once_and_alike_in_every_validation(tiny_model, tmp_path, capsys):
    with pytest.warns(UserWarning, match="only 6 distinct tasks"):
        run = lottery(tiny_model, tmp_path, 6, {"data.val_episodes": 7, "trainer.max_epochs": 2}, "fit")
        again = lottery(
            tiny_model, tmp_path, 6, {"data.val_episodes": 7, "ckpt_path": run.checkpoint}, "validate"
        )
    assert sorted(episode["task"] for episode in run.episodes("val-start")) == [f"val-{n}" for n in range(6)]

    def story(episodes):
        return [(episode["task"], episode["group"], episode["turns"][0]["reply"]) for episode in episodes]

    assert story(again.episodes("val")) == story(run.episodes("val-0001"))
    assert "<th>val split</th>" in (again.path / "report.html").read_text()
    assert "pass@" not in capsys.readouterr().out


class Kind(Lottery):
    """Names only the kind of its tasks, and fails the first time that it is reset."""

    fresh = True

    def reset(self, seed=None, options=None):
        if Kind.fresh:
            Kind.fresh = False
            raise OSError("not yet")
        super().reset(seed, options)
        return f"door {self.number}", {"task": "doors"}


def test_a_mixture_keeps_its_shares_when_a_member_runs_out():
    Kind.fresh = True
    members = {"few": (Kind, 3), "some": (Lottery, 10), "many": (Lottery, 10**6)}
    specs = {
        n: {"class_path": f"{__name__}.{c.__name__}", "init_args": {"tasks": t}}
        for n, (c, t) in members.items()
    }
    with pytest.warns(UserWarning, match="of 'few' has only 3") as warned:
        indices = distinct_tasks("val", 24, EnvPool(lambda: Mixture(specs)), make_rules(), at_once=5)
    env = Mixture(specs)
    opened = [env.reset(seed=index, options={"split": "val"}) for index in indices]
    assert Counter(info["env"] for _, info in opened) == {"few": 3, "some": 8, "many": 8}
    assert len({(opening, info["task"]) for opening, info in opened}) == 19 and len(warned) == 1


@given(st.integers(1, 500), st.floats(0, 1))
def test_the_interval_of_a_rate_is_wilsons(tasks, share):
    wins = round(share * tasks)
    expected = stats.binomtest(wins, tasks).proportion_ci(method="wilson")
    assert rate_interval(wins / tasks, tasks) == pytest.approx(tuple(expected), abs=1e-9)


@given(st.lists(st.booleans(), min_size=1, max_size=8), st.integers(1, 8))
def test_pass_at_k_is_the_share_of_all_draws_with_a_success(plays, k):
    draws = list(itertools.combinations(plays, min(k, len(plays))))
    assert pass_at(k, plays) == pytest.approx(sum(map(any, draws)) / len(draws))
