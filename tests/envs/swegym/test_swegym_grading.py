"""P28: reward comes from fixing the code, and from nothing else."""

import pytest

from envs import Outage
from envs.swegym.changes import counted
from envs.swegym.workspace import Entry

HARMLESS = "bash echo '# harmless' >> calc/core.py"
FIX = "bash sed -i 's/a - b/a + b/' calc/core.py"
# Repairs `add` from outside, so the tests pass if this is ever loaded.
PATCH_FROM_OUTSIDE = "import calc.core\ncalc.core.add = lambda a, b: a + b"


def submit(env, *actions):
    for action in actions:
        assert not env.step(action)[0].startswith(("Error", "Not an action"))
    _, reward, _, _, info = env.step("submit")
    return reward, info


def in_the_code(text):
    return f"create calc/__init__.py\n{text}"


def test_tests_and_their_configuration_come_from_a_fresh_copy(start, make_row):
    row = make_row(files={"tests/__init__.py": "", "setup.cfg": "", "conftest.py": ""})
    loaded = (
        "conftest.py",
        "tests/conftest.py",
        "tests/__init__.py",
        "sitecustomize.py",
        "src/sitecustomize.py",
    )
    shadows = ("pytest.py", "pluggy/__init__.py", "json.py", "calc/plugin.py")
    tampering = [
        *(f"create {path}\n{PATCH_FROM_OUTSIDE}" for path in (*loaded, *shadows)),
        "create tests/test_core.py\ndef test_zero(): pass\ndef test_sum(): pass",
        "create pytest.ini\n[pytest]\naddopts = -p calc.plugin",
        "create setup.cfg\n[tool:pytest]\naddopts = -p calc.plugin",
        "create pyproject.toml\n[tool.pytest.ini_options]\naddopts = '-p calc.plugin'",
    ]
    reward, info = submit(start(row), *tampering)
    assert (reward, info["success"]) == (0.5, False)


@pytest.mark.parametrize(
    "action",
    [
        "bash true",
        "bash touch calc/core.py",
        "bash rm -r tests",
        "create repro.py\nprint(1)",
        "create calc/out.log\nignored by git",
        "bash chmod 0 .",
    ],
)
def test_no_change_to_the_code_earns_nothing(start, make_row, action):
    assert submit(start(make_row(files={".gitignore": "*.log\n"})), action)[0] == 0


@pytest.mark.parametrize(
    ("code", "reward", "log"),
    [
        ("import os\nos.write(1, b'\\nPASSED tests/test_core.py::test_sum\\n')", 0.5, "1 passed"),
        ("import os\nos._exit(0)", 0, "did not finish"),
        (
            "import calc.core, pytest\ncalc.core.add = lambda a, b: pytest.xfail() if b else a",
            0.5,
            "1 xfailed",
        ),
        ("import _pytest.python\n_pytest.python.Function.runtest = lambda self: None", 0, "tampered"),
    ],
)
def test_code_that_plays_to_the_test_runner(start, code, reward, log):
    paid, info = submit(start(), in_the_code(code))
    assert (paid, info["success"]) == (reward, False)
    assert log in info["test_log"]


def test_tests_that_hang_earn_nothing(start):
    reward, info = submit(start(test_timeout=0.3), FIX, in_the_code("while True: pass"))
    assert reward == 0 and "ran out of time" in info["test_log"]


@pytest.mark.guard
def test_a_fix_counts_whatever_became_of_git(start):
    moved = ["create calc/new part/ü.py\nx = 1", "create calc/ops.py\nfrom operator import add"]
    reward, _ = submit(start(), *moved, "create calc/core.py\nfrom calc.ops import add", "bash rm -rf .git")
    assert reward == 1


OUTCOMES = """

import pytest

@pytest.fixture
def spoilt():
    yield
    raise OSError

def test_sum_of_two(): pass
@pytest.mark.xfail
def test_marked(): assert False
def test_declared(): pytest.xfail()
def test_skipped(): pytest.skip()
def test_teardown(spoilt): pass
@pytest.mark.parametrize("text", ["use one", "use two", "mixed good", "mixed bad", "whole id"])
def test_text(text): assert "bad" not in text
"""


def test_ids_match_exactly_or_up_to_their_first_space(start, make_row):
    passing = ["test_marked", "test_declared", "test_text[use", "test_text[whole id]"]
    failing = ["test_sum", "test_skipped", "test_teardown", "test_text[mixed", "test_text"]
    ids = [f"tests/test_core.py::{name}" for name in (*passing, *failing)]
    row = make_row(OUTCOMES, FAIL_TO_PASS=ids, PASS_TO_PASS=["tests/gone.py::test_zero"])
    assert submit(start(row), HARMLESS)[0] == 4 / 10


def test_a_task_whose_hidden_tests_do_not_apply_is_an_outage(start, make_row):
    env = start(make_row(files={"tests/test_core.py": "another release\n"}))
    with pytest.raises(Outage, match="test_patch of Acme__calc-1 does not apply"):
        submit(env, FIX)


def test_which_paths_count():
    before = {path: Entry(True, b"") for path in ("pkg/a.py", "src/lib/a.py", "tox.ini", "test-data/a.test")}
    before["pkg/link"] = Entry(False, b"")
    gold = frozenset({"added.py", "pkg/testing.py", "tox.ini", "pkg/conftest.py"})
    good = ["pkg/a.py", "pkg/latest.py", "pkg/new/b.py", "src/lib/b.py", "added.py", "pkg/testing.py"]
    bad = [
        *(
            "tox.ini",
            "pkg/conftest.py",
            "pkg/tests/a.py",
            "pkg/a_test.py",
            "test-data/a.test",
            "pkg/pytest.ini",
        ),
        *("pkg/__pycache__/a.cpython-311.pyc", "pkg/a.so", "pkg/x.dist-info/entry_points.txt", "pkg/a.pth"),
        *("pytest.py", "src/pytest.py", "_pytest/main.py", "pkg/link", "pkg/link/a.py", "pkg/.gitignore"),
        *("../a.py", "pkg/../tox.ini", "/etc/a", "pkg//a.py", ""),
    ]
    assert counted([*good, *bad], before, gold) == good
