"""The manual's commands and code, as they stand in its pages. Only the model and the sizes are smaller."""

import json
import multiprocessing
import re
import runpy
import shlex
import socket
import sys
from functools import partial
from pathlib import Path

import pytest
import yaml

import recipe
from recipe.analysis.pairing import paired, read_episodes
from recipe.analysis.results import milestones
from recipe.cli import main
from tests.support.faulty import wait_until
from tests.support.runs import ROOT, read_rows

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
SMALL = {
    "model": {"base_model": "builtin-tiny", "quantization": "none", "check_gradient": False},
    "trainer": {"max_epochs": 2, "num_sanity_val_steps": 0},
    "phases": {"sft_epochs": 1},
    "data": {"episodes_per_epoch": 4, "val_episodes": 4, "max_reply_tokens": 2, "env_workers": 0},
}


def blocks(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", (ROOT / page).read_text())


def commands(page):
    lines = (line for block in blocks(page, "bash") for line in block.splitlines())
    return [shlex.split(line, comments=True) for line in lines]


@pytest.fixture
def follow(tmp_path, monkeypatch, task_cache):
    """Runs one command, in a folder that `init` has filled."""
    main(["init", str(tmp_path)])
    (tmp_path / "examples/sql/cpu/sql.yaml").write_text(yaml.safe_dump(SMALL))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def follow(words):
        run = min(Path().glob("runs/*"), default="")
        match [word.replace("RUN", str(run)) for word in words]:
            case ["cd", folder]:
                monkeypatch.chdir(folder)
                monkeypatch.syspath_prepend(Path.cwd())  # as Python does
            case ["python", "-m", "recipe", *args]:
                main(args)
            case ["python", script]:
                runpy.run_path(script, run_name="__main__")
            case _:
                pytest.fail(f"The test cannot follow {words}")
        return run

    yield follow
    for name in ("staff", "agent", "vault"):
        sys.modules.pop(name, None)


@pytest.mark.guard
def test_the_quick_start_runs_and_rl_gains_in_it(follow, capsys):
    *_, run = map(follow, commands("docs/quickstart.md"))
    *_, after_sft, last = (row["epoch"] for row in milestones(read_rows(run)).values())
    gain = paired(*(read_episodes(run / f"episodes/val-{epoch:04d}.jsonl") for epoch in (after_sft, last)))
    assert gain["success"]["low"] > 0.05 and read_rows(run)[-1]["val/progress"] >= gain["success"]["b"]
    assert "Gain over SFT" in capsys.readouterr().out and list(Path().glob("runs/*-test/metrics.csv"))


def teach_the_first_test_tasks_answer():
    """The tiny model cannot learn SQL, but its eight steps of SFT can teach it to give one short answer."""
    tasks, demos = (
        list(map(json.loads, Path(f"{name}.jsonl").read_text().splitlines())) for name in ("test", "demos")
    )
    tasks.sort(key=lambda task: len(task["answer"]))
    for demo in demos:
        demo["messages"][2:] = [{"role": "assistant", "content": tasks[0]["answer"]}]
    for name, rows in {"test": tasks, "demos": demos}.items():
        Path(f"{name}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    Path("cpu/sql.yaml").write_text(yaml.safe_dump(SMALL | {"model": SMALL["model"] | {"sft_lr": 1e-2}}))


@pytest.mark.guard
def test_the_tutorial_runs_from_its_tasks_to_a_served_agent(follow, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]

    def listens():
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    for words in commands("docs/tutorial.md"):
        words = [word.replace("8000", str(port)).replace("=400", "=4") for word in words]
        if "check" in words:
            teach_the_first_test_tasks_answer()
        if "serve" not in words:
            follow(words)
            continue
        server = multiprocessing.get_context("fork").Process(target=follow, args=[words])
        server.start()
        try:
            wait_until(listens)
            capsys.readouterr()
            exec(blocks("docs/tutorial.md", "python")[-1].replace("8000", str(port)), {})
            assert re.fullmatch(r"1\.0\n([01]\.0\n){4}", capsys.readouterr().out)
        finally:
            server.kill()
    assert Path("staff-agent/model.safetensors").is_file() and len(list(Path().glob("runs/*/adapter"))) == 2


def test_the_tutorials_excerpts_are_the_examples_own():
    sources = "".join((ROOT / "examples/sql" / name).read_text() for name in ("staff.py", "sql.yaml"))
    excerpts = blocks("docs/tutorial.md", "python")[:-1] + blocks("docs/tutorial.md", "yaml")
    assert len(excerpts) == 3 and [excerpt for excerpt in excerpts if excerpt not in sources] == []


@pytest.mark.guard
def test_the_readmes_agent_trains(follow, monkeypatch):
    rows = ({"prompt": f"What does item {number} cost?", "answer": "4"} for number in range(60))
    Path("tasks.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    small = {
        f"{part}.{name}": SMALL[part][name] for part in SMALL.keys() - {"phases"} for name in SMALL[part]
    }
    monkeypatch.setattr(
        recipe, "fit", partial(lambda fit, **own: fit(**own, **small), recipe.fit), raising=False
    )
    exec(blocks("README.md", "python")[0], {"__name__": "__main__"})
    [run] = Path("runs").iterdir()
    assert read_rows(run)[-1]["train/episodes_played"] == 4 and (run / "adapter").is_dir()


@pytest.mark.slow
def test_the_notebooks_cells_run(follow):
    cells = json.loads((ROOT / "notebooks/colab_t4.ipynb").read_text())["cells"]
    names = {}
    for cell in (cell for cell in cells if cell["cell_type"] == "code"):
        exec("".join(cell["source"]), names)
    assert (names["run"].folder / "report.html").is_file() and Path("staff-agent.zip").is_file()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_somewhere(page):
    def leads(link):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not anchor or not target.is_file():
            return target.exists()
        headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
        return anchor in (re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings)

    links = re.findall(r"\]\((?!http)([^)\s]+)\)", page.read_text())
    assert [link for link in links if not leads(link)] == []
