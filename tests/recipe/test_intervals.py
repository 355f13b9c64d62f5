"""Intervals where nearly all tasks agree, against exact coverage and SciPy's."""

import itertools
from functools import cache
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from datamodules.episode import Episode, Turn
from modules.training.spread import spread_figures
from recipe.analysis.breakdown import breakdown_table
from recipe.analysis.intervals import interval_of, interval_of_sample, paired_interval
from recipe.analysis.pairing import gain_cells, paired, win_rate_of
from recipe.analysis.results import figures, pass_rates
from recipe.study.summary import figure

TASKS = 20
MISSED = stats.binomtest(0, TASKS).proportion_ci(method="wilson").high


def row_of(returns, plays=1, cluster=lambda task: None):
    episodes = [
        Episode("", n // plays, [Turn("", "", "", r, [], [])], success=r >= 1, cluster=cluster(n // plays))
        for n, r in enumerate(returns)
    ]
    row = spread_figures(episodes) | {"return": fmean(returns), "success": fmean(r >= 1 for r in returns)}
    return {f"val/{name}": value for name, value in row.items()}


def played(returns):
    return [
        {"task": n, "group": n, "end": "terminated", "return": r, "success": r >= 1, "row": {"kind": "a"}}
        for n, r in enumerate(returns)
    ]


def test_twenty_tasks_that_agree_leave_room_for_those_that_were_not_played():
    assert interval_of(row_of([0.0] * TASKS), "val/return") == pytest.approx((0, MISSED))
    assert interval_of(row_of([1.0] * TASKS), "val/return") == pytest.approx((1 - MISSED, 1))
    of_an_earlier_release = {"val/return": 1.0, "val/return_se": 0.0, "val/tasks_played": TASKS}
    assert interval_of(of_an_earlier_release, "val/return") == pytest.approx((1 - MISSED, 1))
    same = played([1.0] * TASKS)
    assert breakdown_table(same, "test", "kind").split()[-8:-4] == ["1.000", "0.839", "to", "1.000"]
    result = paired(same, same) | {"win_rate": win_rate_of([0.5] * TASKS, list(zip(same, same, strict=True)))}
    assert gain_cells(result, "return") == ["+0.000", "-0.161 to +0.161"]
    assert (
        gain_cells(result, "success") == gain_cells(result, "win_rate") == ["+0.0 points", "-16.1 to +16.1"]
    )


@pytest.mark.parametrize("wins", [1, 4])
def test_with_a_rare_prize_the_far_end_is_wilsons(wins):
    expected = 10 * stats.binomtest(wins, TASKS).proportion_ci(method="wilson").high
    assert interval_of(row_of([10.0] * wins + [0.0] * (TASKS - wins)), "val/return")[1] == pytest.approx(
        expected
    )


@given(st.lists(st.sampled_from([-0.1, 0.0, 0.3, 1.0, 10.0]), min_size=2, max_size=12), st.floats(-3, 3))
def test_no_interval_is_empty_or_narrower_than_students(returns, shift):
    shifted = [value + shift for value in returns]
    low, high = paired_interval(returns, shifted, range(len(returns)))
    assert low < shift + 1e-9 and shift - 1e-9 < high and high - low > 0.1
    low, high = interval_of(row_of(returns), "val/return")
    assert high - low > 0.01
    if len(set(returns)) > 1:
        student = stats.ttest_1samp(returns, 0).confidence_interval()
        assert low <= student.low + 1e-9 and student.high - 1e-9 <= high


@pytest.mark.parametrize("prize", [1.0, 0.5])
def test_a_returns_interval_covers_the_truth_however_rare_success_is(prize):
    """Student's alone covers a rate of 5% in 64% of samples."""
    wins = range(TASKS + 1)
    intervals = [interval_of(row_of([prize] * n + [0.0] * (TASKS - n)), "val/return") for n in wins]
    for rate in (percent / 100 for percent in range(1, 100)):
        covers = [low <= prize * rate <= high for low, high in intervals]
        assert stats.binom.pmf(wins, TASKS, rate) @ covers > 0.9, rate


def test_a_small_penalty_that_tells_tasks_apart_does_not_narrow_the_interval():
    returns = [1 - 0.002 * n for n in range(TASKS)]
    assert interval_of(row_of(returns), "val/return")[0] == pytest.approx(1 - MISSED, abs=0.02)
    assert paired_interval(returns, returns[::-1], range(TASKS)) == pytest.approx((-MISSED, MISSED), abs=0.01)


def test_a_paired_interval_covers_the_truth_however_few_tasks_change():
    counts = [(up, down, TASKS - up - down) for up in range(TASKS + 1) for down in range(TASKS + 1 - up)]

    @cache
    def interval(up, down, same):
        return paired_interval(
            [0] * up + [1] * down + [0] * same, [1] * up + [0] * (down + same), range(TASKS)
        )

    for up, down in itertools.product((0.01, 0.05, 0.1, 0.2, 0.4), repeat=2):
        covers = [low <= up - down <= high for low, high in itertools.starmap(interval, counts)]
        assert stats.multinomial.pmf(counts, TASKS, [up, down, 1 - up - down]) @ covers > 0.9, (up, down)


def test_pass_at_k_counts_clusters_as_success_does():
    returns = [1.0, 0.0] * 10 + [0.0, 0.0] * 10
    apart = pass_rates(row_of(returns, plays=2), "val")
    alike = pass_rates(row_of(returns, plays=2, cluster=lambda task: str(task // 5)), "val")
    assert [line[:2] for line in apart] == [["pass@1", "25.0%"], ["pass@2", "50.0%"]]
    assert apart[1][2] == "29.9% to 70.1%" and float(alike[1][2].partition("%")[0]) < 10
    assert pass_rates(row_of(returns), "val") == []
    rounded_up = {"val/pass@16": 1.0, "val/pass@16_se": 1e-9, "val/clusters_played": TASKS}
    assert interval_of(rounded_up | {"val/tasks_played": 99}, "val/pass@16") == pytest.approx((1 - MISSED, 1))


def test_pass_at_1_reads_as_the_success_does():
    row = row_of([1.0] * 29 + [0.0] * 51, plays=4) | {"val/pass@1": 0.9}  # a metric of the user's own
    assert pass_rates(row, "val")[0][1:] == figures(row, "val")[2:]


def test_seeds_that_agree_get_no_interval_and_a_studys_differences_are_in_points():
    assert interval_of_sample([0.30000001192 - 0.20000000298, 0.10000000149])[1] is None  # float32's
    assert figure([0.5, 0.5], "val/success") == "50.0%"
    assert figure([0.1, 0.2, 0.3], "val/success", "+") == "+20.0 ± 24.8 points"
