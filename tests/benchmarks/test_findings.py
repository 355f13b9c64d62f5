"""The findings page says what its data says."""

import json
from statistics import mean

import pytest
from scipy.stats import ttest_rel

from benchmarks.findings import league
from benchmarks.findings.change import change
from benchmarks.findings.claims import CLAIMS, judge
from benchmarks.findings.data import FOLDER, rows_of, scores, studies
from tests.support.runs import ROOT


def test_the_page_has_every_claim_as_the_data_judges_it():
    page = FOLDER.with_suffix(".md").read_text(encoding="utf-8").splitlines()
    assert [claim.line() for claim in CLAIMS if claim.line() not in page] == []


def test_the_leagues_table_is_its_datas_and_its_rows_had_about_equal_seconds():
    assert "\n".join(league.table()) in (ROOT / "docs" / "results.md").read_text(encoding="utf-8")
    rows = {row: runs for row, runs in rows_of("league").items() if row != "Sokoban, more SFT"}  # it has less
    seconds = [mean(float(run["seconds"]) for run in runs) for runs in rows.values()]
    assert max(seconds) < 1.35 * min(seconds)


def test_every_shipped_study_is_recorded_with_three_finished_seeds():
    assert studies() == sorted(path.stem for path in (ROOT / "configs" / "studies").glob("*.yaml"))
    for study in studies():
        for row, runs in rows_of(study).items():
            assert len({run["seed"] for run in runs if run["status"] == "finished"}) >= 3, (study, row)


def test_a_claims_interval_is_that_of_a_paired_t_test():
    claim = CLAIMS[0]
    first, second = (sorted(scores(claim.study, row).items()) for row in (claim.first, claim.second))
    low, high = ttest_rel(*([score for _, score in side] for side in (first, second))).confidence_interval()
    assert f"({low:+.1f} to {high:+.1f})" in claim.line().replace("−", "-")


@pytest.mark.parametrize(
    ("kind", "low", "high", "verdict"),
    [
        ("better", 0.1, 1.0, "holds"),
        ("better", -1.0, 1.9, "does not hold"),
        ("better", -0.1, 9.0, "too noisy to say"),
        ("same", -2.9, 2.9, "holds"),
        ("same", 0.5, 2.0, "holds"),
        ("same", -5.0, -0.5, "does not hold"),
        ("same", -1.0, 3.1, "too noisy to say"),
    ],
)
def test_verdicts(kind, low, high, verdict):
    assert judge(kind, low, high).strip("*") == verdict


def episodes(path, plays):
    path.write_text("".join(json.dumps({"task": task, "return": value}) + "\n" for task, value in plays))
    return path


def test_a_change_is_paired_by_task_whatever_the_order(tmp_path):
    before = episodes(tmp_path / "before", [("a", 0), ("b", 5), ("c", 9), ("a", 2)])
    after = episodes(tmp_path / "after", [("c", 10), ("a", 3), ("b", 14)])
    low, high = ttest_rel([3, 14, 10], [1, 5, 9]).confidence_interval()
    assert change(before, after, "return").endswith(f"5.000 → 9.000, +4.000 ({low:+.3f} to {high:+.3f})")
    with pytest.raises(SystemExit, match="the same tasks"):
        change(before, episodes(tmp_path / "other", [("a", 1), ("d", 2), ("c", 0)]), "return")
