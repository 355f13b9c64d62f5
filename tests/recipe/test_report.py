"""The report of real runs, in headless Chromium."""

# ruff: noqa: F811 - fixtures are imported

import json
import re
import shutil
from urllib.parse import unquote

import pytest

from recipe.analysis.results import metrics_csv
from recipe.cli import main
from recipe.report.sample import sample_episodes
from recipe.runs.folder import StoredRun
from recipe.study.page import write_study_report
from tests.recipe.test_cli import refusal
from tests.support.envs import Doors
from tests.support.pages import MARKUP, Tab, browser, listed, plotted, visit  # noqa: F401
from tests.support.runs import ROOT, read_rows, slow, small_run
from tests.support.studies import cell

pytestmark = pytest.mark.guard


class Hostile(Doors):
    def reset(self, seed=None, options=None):
        observation, info = super().reset(seed, options)
        if seed % 8 == 7 and options["split"] == "train":
            raise ValueError(MARKUP)
        return f"{observation} {MARKUP}", {"task": f"<b>{info['task']}</b>"}

    def step(self, action):
        observation, _, over, *_ = super().step(action)
        won = over and len(action) % 2 == 0
        return observation or "the hall", float(won), over, False, {"success": won}


@pytest.fixture(scope="module")
def run(tiny_model, tmp_path_factory):
    return small_run(tiny_model, tmp_path_factory.mktemp("runs"), {"data.env": f"{__name__}.Hostile"})


@pytest.fixture(scope="module")
def tab(browser):
    return Tab(browser)


@pytest.fixture
def page(run, tab):
    """The run's own. It is slow to load, so it is loaded once, and only its address is set back."""
    tab.page.goto(f"{(run.path / 'report.html').as_uri()}#at=episodes")
    tab.page.wait_for_function("() => location.hash.includes('episode=')")
    yield tab.page
    tab.check()


def test_an_episode_is_shown_as_its_file_has_it_and_as_text(run, page):
    episodes = [episode for episode in run.episodes("train-0003") if episode["turns"]]
    colours = set()
    for episode in episodes:
        page.locator("#list .title").nth(listed(page).index(episode["task"])).click()
        credit = [turn["advantage"] for turn in episode["turns"]]
        for rank, own, is_true in (
            ("credit", max(credit), max(credit) > 0),
            ("blame", min(credit), min(credit) < 0),
        ):
            cards = page.locator("#episode .turn", has_text=f"most {rank}")
            assert (
                cards.evaluate_all("all => all.map(one => one.dataset.turn - 1)")
                == [credit.index(own)] * is_true
            )
        assert page.locator("#episode .ending pre").text_content() == "the hall"
        assert page.text_content("#episode .task") == episode["task"]
        for turn, card in zip(episode["turns"], page.locator("#episode .turn").all(), strict=True):
            assert card.locator(".observation").text_content() == turn["observation"]
            assert card.locator(".reply").text_content() == turn["reply"]
            shown = dict(
                re.findall(r"(reward|value|advantage) ([-+\d.]+)", card.locator(".numbers").text_content())
            )
            assert {name: float(shown[name]) for name in shown} == pytest.approx(
                {name: turn[name] for name in ("reward", "value", "advantage")}, abs=2e-3
            )
            colour = card.locator(".answer").evaluate("answer => getComputedStyle(answer).backgroundColor")
            red, _, blue = map(int, re.findall(r"\d+", colour)[:3])
            colours.add((turn["advantage"] > 0, blue > red))
    assert colours == {(True, True), (False, False)} and MARKUP in episodes[0]["turns"][0]["observation"]


def test_the_filters(run, page):
    rows = run.episodes("train-0002")
    assert page.locator("#count").text_content() == "60 of 60 episodes"
    page.select_option("#split", "train")
    assert len(listed(page)) == 16 + 3 * 8
    page.select_option("#epoch", "2")
    assert listed(page) == [row["task"] for row in rows]
    page.select_option("#outcome", "success")
    assert listed(page) == [row["task"] for row in rows if row["success"]] != []
    page.select_option("#outcome", "error")
    assert len(listed(page)) == 1 and MARKUP in page.locator("#episode").text_content()
    page.select_option("#outcome", "all")
    page.fill("#search", rows[3]["task"].upper())
    assert listed(page) == [rows[3]["task"]]
    page.select_option("#split", "val")
    assert listed(page) == [] and "No episode matches" in page.locator("#episode").text_content()


def test_a_task_before_and_after(run, page):
    page.select_option("#pair-task", "<b>val-2</b>")
    for side, file in (("before", "val-0000"), ("after", "val-0003")):
        replies = [turn["reply"] for turn in run.episodes(file)[2]["turns"]]
        assert page.locator(f"#{side} .reply").all_text_contents() == replies
    tops = (
        [card.bounding_box()["y"] for card in page.locator(f"#{side} .turn").all()]
        for side in ("before", "after")
    )
    assert next(tops) == next(tops)
    page.select_option("#pair-before", "2")
    assert page.locator("#pair-after option").all_text_contents() == ["3, RL"]
    assert "3, RL" not in page.locator("#pair-before option").all_text_contents()


def test_it_opens_with_what_was_run_and_what_came_of_it(page, tiny_model):
    facts = ["Hostile", tiny_model, "SFT, then Turn-PPO with the graph", "Finished, after 4 epochs."]
    assert page.locator(".heading dd").all_text_contents() == facts
    assert "Gain over SFT, paired on 4 validation tasks" in page.text_content(".heading .gain")


def test_search_finds_what_was_seen_or_done_in_any_split_and_marks_it(run, page):
    rows = [row for file in (run.path / "episodes").iterdir() for row in run.episodes(file.stem)]
    texts = [[turn[part] for turn in row["turns"] for part in ("observation", "reply")] for row in rows]
    for typed, holds, mark in [
        ("HALL corridor", bool, {"hall", "corridor"}),
        ('"says left"', lambda own: "says left" in own[0], {"says left"}),
        ("/^wait$/", lambda own: "wait" in own, {"wait"}),
        ('corridor -"says left"', lambda own: "says left" not in own[0], {"corridor"}),
        ("<script>window.ran sign", bool, {"<script>window.ran", "sign"}),
    ]:
        page.fill("#search", typed)
        assert len(listed(page)) == sum(bool(own) and holds(own) for own in texts) > 0
        assert set(page.locator("#episode mark").all_text_contents()) == mark
    page.fill("#search", "/(/")
    assert listed(page) == [] and "regular expression" in page.text_content("#count")


@pytest.mark.parametrize("leaves", [False, slow(True)])
def test_a_link_a_reload_and_the_history_all_show_what_was_chosen(page, leaves):
    def view():
        controls = page.locator("select, input").evaluate_all("all => all.map(one => one.value)")
        chosen = page.get_attribute("#list [aria-pressed=true]", "data-task")
        assert chosen == page.text_content("#episode .task")
        return controls, chosen, page.text_content("#episode"), page.text_content("#sides")

    page.select_option("#split", "val")
    page.fill("#search", "sign says")
    page.select_option("#pair-task", "<b>val-1</b>")
    earlier = view()
    page.locator("#list .title").nth(6).click()
    page.click("nav >> text=Curves")
    chosen, link = view(), page.url
    assert chosen != earlier
    for move, expected in [(page.reload, chosen), (page.go_back, earlier), (page.go_forward, chosen)]:
        move()
        assert view() == expected
    if leaves:
        page.goto("about:blank")
        page.go_back()
        assert view() == chosen
    page.goto(re.sub("episode=[^&]*", "episode=val.99.1", link))
    assert "not in this page" in page.text_content("#episode")


def test_curves_have_their_bands_and_phases(run, page):
    (band, line), shapes = plotted(page, "Training return")
    assert dict(zip(line["x"], line["y"], strict=True)) == pytest.approx(run.metric("train/return"), abs=1e-4)
    assert all(band["y"][n] <= mean <= band["y"][-1 - n] for n, mean in enumerate(line["y"]))
    assert [(shape["x0"], shape["x1"]) for shape in shapes] == [(-0.5, 0.5), (0.5, 1.5), (1.5, 3.5)]


def test_several_runs_overlay_an_old_and_an_unfinished_one_among_them(run, visit, tmp_path):
    other = shutil.copytree(run.path, tmp_path / "<img src=x onerror=ran=1>") / "config.yaml"
    other.write_text(other.read_text().replace("estimator: graph_gae", "estimator: grpo"))
    (tmp_path / "begun").mkdir()
    shutil.copy(run.path / "config.yaml", tmp_path / "begun")
    runs = [run.path, other.parent, ROOT / "tests" / "fixtures" / "run-format-1", tmp_path / "begun"]
    main(["report", *map(str, runs), "--out", str(tmp_path / "all.html")])
    page = visit(tmp_path / "all.html")
    assert [len(trace["x"]) for trace in plotted(page, "Validation return")[0] if "name" in trace] == [
        5,
        5,
        3,
        0,
    ]
    assert "grpo" in page.locator("#differences tr", has_text="advantages.estimator").text_content()
    for index, count in enumerate([60, 60, 14, 0]):
        page.select_option("#run", str(index))
        assert len(listed(page)) == count
    assert page.locator(".heading dd").last.text_content() == "Not finished: 0 of 4 epochs are done."
    assert page.is_visible("#no-pair") and not page.locator("#sides .turn").count()


def test_a_run_of_100_000_episodes_gives_a_small_page_that_says_how_it_sampled(run, visit, tmp_path):
    row, episode = read_rows(run.path)[-1], next(e for e in run.episodes("train-0003") if e["turns"])
    (tmp_path / "episodes").mkdir()
    (tmp_path / "metrics.csv").write_text(metrics_csv([row | {"epoch": epoch} for epoch in range(1000)]))
    lines = [json.dumps(episode | {"task": f"task {number}"}) + "\n" for number in range(100)]
    lines[0] = lines[0].replace("corridor", "<" * 100_000)
    for name in ("train-0000", "train-0001", "val-0000", "val-0999"):
        (tmp_path / "episodes" / f"{name}.jsonl").write_text("".join(lines))
    for epoch in range(2, 1000):
        (tmp_path / "episodes" / f"train-{epoch:04d}.jsonl").hardlink_to(
            tmp_path / "episodes" / "train-0001.jsonl"
        )
    main(["report", str(tmp_path)])
    assert (tmp_path / "report.html").stat().st_size < 10_000_000
    page = visit(tmp_path / "report.html")
    assert re.search(
        r"A sample of .* in \d\d of the run's 1,002 episode files", page.locator("#sampling").text_content()
    )
    assert {"0, RL", "999, RL"} < set(page.locator("#epoch option").all_text_contents())
    assert page.locator("#pair-task option").count() > 20
    page.select_option("#split", "train")
    count = int(re.fullmatch(r"([\d,]+) of a sample of .*", page.text_content("#count"))[1].replace(",", ""))
    reached = len(listed(page))
    while page.is_enabled("#next"):
        page.click("#next")
        reached += len(listed(page))
    assert reached == count > 400


def test_very_long_episodes_leave_room_for_the_latest_credit_and_a_pair(run, tmp_path):
    episode = next(e for e in run.episodes("train-0003") if e["turns"])
    line = json.dumps(episode | {"turns": [episode["turns"][0] | {"observation": "x" * 3000}] * 30}) + "\n"
    (tmp_path / "episodes").mkdir()
    for name in (f"{split}-{epoch:04d}" for split in ("train", "val") for epoch in range(30)):
        (tmp_path / "episodes" / f"{name}.jsonl").write_text(2 * line)
    shown = sample_episodes(StoredRun(tmp_path), [0, 29], 500_000)["episodes"]
    assert {(e["split"], e["epoch"]) for e in shown} == {("train", 0), ("train", 29), ("val", 0), ("val", 29)}


def test_what_is_no_run_or_is_damaged_is_named(run, tmp_path, capsys):
    assert f"give {run.path.parent}/*" in refusal(capsys, ["report", str(run.path.parent)])
    copy = shutil.copytree(run.path, tmp_path / "copy")
    (copy / "episodes" / "val-0001.jsonl").write_text('\n{"format": 2}\n')
    assert "val-0001.jsonl, line 2, is not an episode: it has format 2" in refusal(
        capsys, ["report", str(copy)]
    )


def test_a_studys_page_has_its_table_and_intervals_over_seeds(tmp_path, visit):
    cells = [cell(tmp_path, MARKUP, [1, 2, 3]), cell(tmp_path, "other", [4, None, 6])]
    reports = [outcome.run.folder / "report.html" for outcome in cells[0].outcomes]
    for report in reports:
        report.touch()
    write_study_report(cells, {}, tmp_path / "report.html")
    page = visit(tmp_path / "report.html")
    links = page.locator(".figures tr").nth(1).locator("a").evaluate_all("all => all.map(a => a.href)")
    assert [unquote(link) for link in links] == [f"file://{report}" for report in reports]
    first, second = (page.locator(".figures tr").nth(n).locator("th, td").all_text_contents() for n in (1, 2))
    assert (first[0], first[5], second[1:3]) == (MARKUP, "2.000 ± 2.484", ["2 of 3", "1"])
    (line, other), _ = plotted(page, "Validation return")
    assert (line["y"], other["y"]) == ([-5, 2], [-5, 5])
    assert line["error_y"]["array"] == [None, pytest.approx(2.484, abs=1e-3)]  # equal seeds give no interval
    assert page.locator("#runs td").all_text_contents().count("diverged") == 1
    page.get_by_role("button", name="other").click()
    traces, _ = plotted(page, "Validation return")
    assert [trace.get("visible", True) for trace in traces] == [True, False]
