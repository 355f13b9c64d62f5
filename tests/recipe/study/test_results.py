"""A study's figures, from run folders written here, against scipy and numbers worked on paper."""

import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from recipe.analysis.intervals import interval_of_sample
from recipe.study.outcomes import Outcome, choose, has_collapsed, results_csv, score_side_by_side
from recipe.study.page import mean_curve
from recipe.study.summary import differences, means, verdict
from tests.support.studies import cell, validations


@given(st.lists(st.integers(-50, 50), min_size=2, max_size=8, unique=True))
def test_the_interval_is_scipys(values):
    assert interval_of_sample(values)[1] == pytest.approx(stats.ttest_1samp(values, 0).confidence_interval())


@pytest.mark.parametrize(
    ("returns", "error", "collapsed"),
    [
        ([0, 6, 10, 4.9], 0.1, True),
        ([0, 6, 10, 5.1], 0.1, False),
        ([0, 6, 10, 4.9], 2.0, False),  # noise could have done it
        ([0, 10, 0, 9], 0.1, False),  # it recovered
        ([5, 4], 0.1, True),  # it never rose
        ([-9, -8, -8.4], 0.01, False),
        ([0, 0, 0], 0.0, False),
    ],
)
def test_collapse(returns, error, collapsed):
    assert has_collapsed(validations(returns, error)) is collapsed


def test_pairing_by_seed_shows_a_difference_that_the_means_hide(tmp_path):
    first, second = [1.0, 5.0, 9.0], [2.0, 6.1, 9.9]
    cells = [cell(tmp_path, "a", first), cell(tmp_path, "b", second), cell(tmp_path, "c", [2.5, 5, 9])]
    assert means(cells, {})[1][5] == "5.000 ± 9.937"  # 4.303 × 4 / √3
    low, high = stats.ttest_rel(second, first).confidence_interval()
    assert differences(cells, {}, since_sft=False)[1][:2] == ["b less a", f"+1.000 ± {(high - low) / 2:.3f}"]
    assert verdict(cells) == "Best on validation: b. Not clearly behind it: c."


def test_differences_follow_the_last_axis(tmp_path):
    rows = {"a": ("easy", 1), "b": ("easy", 3), "c": ("hard", 10), "d": ("hard", 15)}
    cells = [cell(tmp_path, name, [last], within=[("task", task)]) for name, (task, last) in rows.items()]
    assert [line[:2] for line in differences(cells, {}, since_sft=False)[1:]] == [
        ["easy, b less easy, a", "+2.000"],
        ["hard, d less hard, c", "+5.000"],
    ]


def test_a_setting_cannot_win_by_losing_its_bad_seeds(tmp_path):
    steady, risky = cell(tmp_path, "steady", [1, 1, 1]), cell(tmp_path, "risky", [9, None, 9])
    assert choose(risky.outcomes + steady.outcomes) == steady.outcomes[0].setting
    assert means([risky], {})[1][1:3] == ["2 of 3", "1"]


def test_rows_in_different_environments_have_no_best(tmp_path):
    cells = [cell(tmp_path, "a", [1, 2]), cell(tmp_path, "b", [3, 4], env="easier")]
    assert "none is named the best" in verdict(cells)


def test_with_no_reward_the_win_rate_decides_among_runs_with_one_opponent(tmp_path):
    cells = [cell(tmp_path, "a", [-0.1]), cell(tmp_path, "b", [-0.2])]
    outcomes = [one.outcomes[0] for one in cells]
    for outcome, rate in zip(outcomes, (0.6, 0.7), strict=True):
        outcome.run.config["model"] = {}
        outcome.scored_rows["val", ""] |= {"val/judge_only": 1, "val/win_rate": rate}
    assert verdict(cells).startswith("Best on validation: b.") and means(cells, {})[2][-1] == "70.0%"
    assert [row["val/win_rate"] for row in csv.DictReader(io.StringIO(results_csv(outcomes, set())))] == [
        "0.6",
        "0.7",
    ]
    outcomes[0].run.config["model"] = {"base_model": "weaker"}
    assert "none is named the best" in verdict(cells)


def test_a_mean_curve_has_only_the_epochs_that_every_seed_reached():
    curve = mean_curve([validations([1, 2, 3]), validations([3, 2])], "val/return", 100)
    assert curve == [[-1, 2, -10.706, 14.706], [0, 2]]


def test_a_label_stays_text_in_the_csv(tmp_path):
    cells = [cell(tmp_path, label, [-1.5]) for label in ('=HYPERLINK("x"),\n', "-0.5")]
    rows = list(csv.DictReader(io.StringIO(results_csv([one.outcomes[0] for one in cells], set()))))
    assert [(row["axis"], row["val/return"]) for row in rows] == [
        ('\'=HYPERLINK("x"),\n', "-1.5"),
        ("-0.5", "-1.5"),
    ]


def test_a_run_that_only_fails_does_not_beat_one_that_answers_wrongly():
    def outcome(**figures):
        made = Outcome(None, 0, None, None, {})
        row = {"return_se": 0, "success": 0, "episodes_played": 8, "tasks_played": 8} | figures
        made.scored_rows["val", ""] = {f"val/{name}": value for name, value in row.items()}
        return made

    wrong = outcome(**{"return": -1, "failure_return": -1, "episodes_failed": 0})
    failing = outcome(**{"return": 0, "failure_return": 0, "episodes_failed": 8})
    for _ in range(2):  # a search applies it first within a cell
        score_side_by_side([wrong, failing])
        assert wrong.scores["val/return"] == failing.scores["val/return"] == -1
