"""A headless browser, and run folders that are written by hand for the report to show."""

import json
import shutil
from collections import defaultdict

import pytest
import yaml
from playwright.sync_api import sync_playwright

from datamodules import Episode, Turn
from modules.training.metrics import EpochMetrics
from recipe.report import write_report
from recipe.runs.folder import StoredRun

MARKUP = '</script><script>window.ran = 1</script><img src=x onerror="window.ran = 1"><!-- {{ 1 }} &amp;'


# Not for the session: while Playwright is open, no other test could start an event loop.
@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or pytest.skip("needs chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path)
        yield browser
        browser.close()


class Tab:
    """Whatever a test does, the page must log no error, ask for nothing, and run no one else's script."""

    def __init__(self, browser):
        self.page, self.faults = page, faults = browser.new_page(), []
        page.on("console", lambda line: line.type in ("error", "warning") and faults.append(line.text))
        page.on("pageerror", faults.append)
        page.on("request", lambda request: request.is_navigation_request() or faults.append(request.url))

    def check(self):
        faults, self.faults[:] = list(self.faults), []
        assert not faults and self.page.evaluate("window.ran") is None


@pytest.fixture
def visit(browser):
    tab = Tab(browser)

    def visit(path):
        tab.page.goto(path.as_uri())
        return tab.page

    yield visit
    tab.check()
    tab.page.close()


def listed(page, what="task"):
    return page.locator("#list button").evaluate_all(f"all => all.map(one => one.dataset.{what})")


def plotted(page, title):
    plot = page.locator("figure", has_text=title).locator(".plot")
    return plot.evaluate("plot => [plot.data, plot.layout.shapes]")


def turn(observation, reply="go", **more):
    return {"observation": observation, "reply": reply, "action": reply, "reward": 0.0} | more


def episode(task, turns, group=0, success=False, **more):
    usual = {"format": 1, "phase": "rl", "end": "terminated", "return": float(success)}
    return usual | {"task": task, "group": group, "success": success, "turns": turns} | more


def written_run(folder, files, config=None, figures=None, credit=None):
    """`files` are lists of episodes by name. The metrics are the trainer's own of them. Returns the page."""
    run, rows = StoredRun(folder), defaultdict(dict)
    run.episodes.mkdir(parents=True)
    for name, episodes in files.items():
        split, _, number = name.partition("-")
        epoch = -1 if number == "start" else int(number)
        lines = (json.dumps(one | {"epoch": epoch}) + "\n" for one in episodes)
        (run.episodes / f"{name}.jsonl").write_text("".join(lines))
        if split == "train" and episodes[0]["phase"] == "sft":
            rows[epoch]["sft/loss"] = 1.0
            continue
        (metrics := EpochMetrics()).episodes(split, list(map(_as_played, episodes)))
        rows[epoch] |= metrics.compute() | ({"policy/loss": 0.0} if split == "train" else {})
    run.write_rows([{"epoch": epoch, **rows[epoch], **(figures or {})} for epoch in sorted(rows)])
    run.config_file.write_text(yaml.safe_dump(config or {}))
    if credit:
        run.credit.write_text(json.dumps(credit))
    write_report([folder], run.report)
    return run.report


def _as_played(row):
    turns = [Turn("", "", "", row["return"], [], [])]
    return Episode(
        row["task"], row["group"], turns, row["end"], row["success"], metrics=row.get("metrics", {})
    )
