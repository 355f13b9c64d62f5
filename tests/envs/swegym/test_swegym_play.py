import tracemalloc
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from envs import SWEGym, UserError
from envs.swegym.actions import Bash, Create, Replace, Submit, View, parse
from envs.swegym.builtin import builtin_rows, diff
from tests.support.conformance import Conformance


@pytest.fixture(scope="class")
def make_env():
    return lambda: SWEGym(max_steps=4)


class TestSWEGym(Conformance):
    seeds = range(2)
    split_seeds = range(4)
    max_turns = 4
    idle_scripts = (("",), ("no such action",), ("submit",), ("bash ls", "bash touch *.py notes.txt"))


def test_builtin_tasks_fail_and_pass_as_they_say():
    def holds(source, assertion):
        scope = {}
        exec(source, scope)
        return eval(assertion, scope)

    for _, row in builtin_rows():
        broken, shown, _ = row["files"].values()
        fixed = f"{broken.splitlines()[0]}\n{row['patch'].splitlines()[-1][1:]}"
        hidden = [
            line.partition("assert ")[2] for line in row["test_patch"].splitlines() if "+    assert" in line
        ]
        assertions = [shown.partition("assert ")[2], *hidden]
        assert [holds(broken, assertion) for assertion in assertions] == [True, False, False], row
        assert all(holds(fixed, assertion) for assertion in assertions)


@pytest.mark.slow
def test_the_expert_resolves_every_builtin_task(play_expert):
    env = SWEGym()
    for _, row in builtin_rows():
        env.reset(options={"instance_id": row["instance_id"]})
        assert play_expert(env)[2]["success"], row["instance_id"]


def test_consecutive_seeds_go_round_the_split():
    env = SWEGym(only=["builtin__s*"])
    count = env.task_count("train")
    assert count == len({env.reset(seed=2**24 + 5 + n)[1]["task"] for n in range(count)}) == 4
    with pytest.raises(UserError, match="None of SWEGym's 4 tasks falls in the val split"):
        env.reset(seed=0, options={"split": "val"})
    env.close()


@pytest.mark.parametrize("path", ["swegym.yaml", "cpu/swegym.yaml"])
def test_the_configs_let_an_episode_reach_its_grading(path):
    data = yaml.safe_load((Path(__file__).parents[3] / "configs" / path).read_text())["data"]
    assert data["max_turns"] >= data["env"]["init_args"]["max_steps"]


words = st.sampled_from(["bash", "view", "replace", "create", "submit", "<old>", "</old>", "<new>", "</new>"])
paths = st.from_regex(r"[a-z./]+( [a-z]+)?", fullmatch=True)
texts = st.text("ab <>/\n\t'é")


@given(st.lists(words | st.sampled_from([" ", "\n", "7", "9" * 5000]) | st.text(max_size=3)).map("".join))
def test_what_parses_is_written_back_as_the_same_action(reply):
    action = parse(reply)
    assert action is None or parse(str(action)) == action


@given(
    st.builds(View, paths, st.integers(1, 999), st.none() | st.integers(1, 999))
    | st.builds(Replace, paths, texts.filter(bool), texts)
    | st.builds(Create, paths, texts.map(lambda text: f"{text}x\n"))
    | st.builds(Bash, texts.map(lambda text: f"x{text}x"))
    | st.just(Submit())
)
def test_every_action_can_be_written(action):
    assert parse(str(action)) == action


@pytest.mark.parametrize("reply", ["ls", "bash", "submit now", "view", "replace a\n<old></old><new>b</new>"])
def test_not_an_action(reply):
    assert parse(reply) is None


def test_the_editor(start):
    env = start(max_output_bytes=20)
    for action, answer in [
        ("create new folder/a b.txt\none\n  two\none", "Written."),
        ("view new folder/a b.txt 2 9", "Lines 2-3 of 3:\n  two\none"),
        ("view new folder/a b.txt 9", "Nothing to show: the file has 3 lines."),
        (
            str(Replace("new folder/a b.txt", "one", "1")),
            "Error: the old text must occur once, and occurs 2 times.",
        ),
        (
            str(Replace("new folder/a b.txt", "six", "6")),
            "Error: the old text must occur once, and occurs 0 times.",
        ),
        (str(Replace("new folder/a b.txt", "one\n  two", "é")), "Replaced."),
        ("bash cat */'a b.txt'", "é\none"),
        (
            r"bash printf 'a\r\nb\r\n\xff' > dos; mkfifo pipe; seq 100 > long; truncate -s 9M big",
            "[no output]",
        ),
        (str(Replace("dos", "a\nb", "c\nd")), "Replaced."),
        (r"bash cmp dos <(printf 'c\r\nd\r\n\xff')", "[no output]"),
        ("view long 5", "Lines 5-12 of 100:\n5\n6\n7\n8\n9\n10\n11\n12"),
        ("view calc", "Error: No such file."),
        ("view pipe", "Error: No such file."),
        ("create pipe\nx", "Error: Not a regular file."),
        ("view big", "Error: The file is over 8 M"),
        ("bash echo out; echo err >&2; cat; exit 3", "out\nerr\n[exit status 3]"),
        (f"bash : {'x' * 200_000}; echo long", "long"),
    ]:
        assert env.step(action) == (answer, 0.0, False, False, {})


def test_long_output_is_cut_in_bounded_memory(start):
    env = start(max_output_bytes=10)
    tracemalloc.start()
    answer = env.step("bash printf start; head -c 50000000 /dev/zero; printf final")[0]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert answer == "start\n[50000000 bytes cut]\nfinal"
    assert peak < 2_000_000


@pytest.mark.parametrize("command", ["sleep 999", "yes", "exec >&- 2>&-; sleep 999"])
def test_a_command_that_never_ends_is_stopped(start, command):
    assert start(command_timeout=0.2).step(f"bash {command}")[0].endswith("[stopped after 0.2 s]")


def test_the_last_step_is_graded_as_if_submitted_and_paid_once(start):
    env = start(max_steps=1)
    _, reward, terminated, truncated, info = env.step("bash sed -i 's/a - b/b + a/' calc/core.py")
    assert (reward, terminated, truncated, info["success"]) == (1.0, True, False, True)
    assert env.step("submit")[1:3] == (0.0, True)


@pytest.mark.parametrize(("kind", "reward"), [("pass_ratio", 0.5), ("resolved", 0.0)])
def test_an_edit_that_fixes_nothing(start, kind, reward):
    env = start(reward=kind)
    assert env.reset(seed=0)[1]["metrics"] == {"resolved": 0.0, "pass_ratio": 0.0}
    env.step("bash echo '# harmless' >> calc/core.py")
    _, paid, _, _, info = env.step("submit")
    assert (paid, info["success"], info["metrics"]) == (reward, False, {"resolved": 0.0, "pass_ratio": 0.5})


@pytest.mark.parametrize(
    ("steps", "verbs"),
    [
        (9, ["view", "replace", "view", "replace", "view", "replace", "create", "submit"]),
        (5, ["replace", "replace", "replace", "create", "submit"]),
        (4, ["bash", "submit"]),
    ],
)
@pytest.mark.guard
def test_the_expert_fits_the_patch_into_its_steps(start, make_row, play_expert, steps, verbs):
    lines = [f"v{n} = {n}\n" if n % 2 else "pass\n" for n in range(60)]
    edited = [*lines[:10], "same = 'twice'\n", *lines[11:41], *lines[42:]]
    check = f"assert open('calc/long.py').read() == {''.join(edited)!r}"
    hidden = f"\n\ndef test_sum():\n    {check}\n    import extra\n"
    row = make_row(hidden, {"calc/long.py": "".join(lines)})
    row["patch"] = (
        diff("calc/long.py", "".join(lines), "".join(edited))
        + row["patch"]
        + "--- /dev/null\n+++ b/extra.py\n@@ -0,0 +1 @@\n+x = 1\n"
    )
    actions, _, info = play_expert(start(row, max_steps=steps))
    assert [action.split()[0] for action in actions] == verbs
    assert info["success"]


BREAK = "create calc/__init__.py\nraise ValueError"


@pytest.mark.parametrize(
    ("moves", "steps", "verbs"),
    [
        (["replace calc/core.py\n<old>a - b</old>\n<new>a * b</new>", BREAK], 9, "bash view replace submit"),
        (["bash sed -i s/-/+/ calc/core.py"], 9, "submit"),
        pytest.param([BREAK, "bash git commit -qam oops"], 4, "bash submit", marks=pytest.mark.slow),
        pytest.param(
            ["bash rm calc/core.py; touch calc/new.py"],
            9,
            "bash view replace submit",
            marks=pytest.mark.slow,
        ),
    ],
)
@pytest.mark.guard
def test_the_expert_goes_on_from_the_agents_own_edits(start, play_expert, moves, steps, verbs):
    env = start(max_steps=steps)
    for move in moves:
        env.expert()
        env.step(move)
    actions, _, info = play_expert(env)
    assert [action.split()[0] for action in actions] == verbs.split() and info["success"]


def test_the_expert_gives_none_where_the_start_is_lost(start):
    env = start()
    env.step("bash rm -rf .git calc/core.py")
    assert env.expert() is None


@pytest.mark.guard
def test_the_expert_applies_a_patch_only_once(start, make_row):
    patch = "--- a/calc/old.py\n+++ /dev/null\n@@ -1 +0,0 @@\n-x = 'it'\n"
    env = start(make_row(files={"calc/old.py": "x = 'it'\n"}, patch=patch))
    env.step(env.expert())
    env.step("bash ls")
    assert env.expert() == "submit"


def test_the_expert_edits_the_right_one_of_two_equal_blocks(start, make_row):
    block = "".join(f"x = {n}\n" for n in range(9))
    fixed = block + block.replace("x = 4", "x = -4")
    env = start(make_row(files={"calc/twice.py": block * 2}, patch=diff("calc/twice.py", block * 2, fixed)))
    assert [env.step(env.expert())[0] for _ in range(2)][1] == "Replaced."
    assert env.step("bash cat calc/twice.py")[0] == fixed.rstrip()


def test_the_expert_can_delete_a_file(start, make_row, play_expert):
    hidden = "\n\ndef test_sum():\n    import os\n    assert not os.path.exists('calc/old.py')\n"
    patch = "--- a/calc/old.py\n+++ /dev/null\n@@ -1 +0,0 @@\n-x = 'it'\n"
    assert play_expert(start(make_row(hidden, {"calc/old.py": "x = 'it'\n"}, patch=patch)))[2]["success"]
