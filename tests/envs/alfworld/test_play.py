"""Play on the real engine. Skipped without the alfworld extra."""

import gc
import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from envs import ALFWorld, UserError
from tests.support.conformance import Conformance, run
from tests.support.runs import ROOT, Run, flags

PLACE, COOL = "pick_and_place_simple", "pick_cool_then_place_in_recep"
SOLUTION = ["go to shelf 1", "take mug 1 from shelf 1", "go to cabinet 1", "open cabinet 1"]
MOVE, PUT = "move mug 1 to cabinet 1", "put mug 1 in/on cabinet 1"


@pytest.fixture(scope="module")
def logic():
    """The package's own domain and grammar."""
    info = pytest.importorskip("alfworld.info")
    grammar = Path(info.ALFRED_TWL2_PATH).read_text().replace("UNKNOWN GOAL", "put a mug in cabinet")
    return {"pddl_domain": Path(info.ALFRED_PDDL_PATH).read_text(), "grammar": grammar}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, write_game, logic):
    root = tmp_path_factory.mktemp("my games")
    for number, name in enumerate(["train", "valid_seen", "valid_unseen"]):
        write_game(root, name, 2 * number, PLACE, **logic)
        write_game(root, name, 2 * number + 1, COOL, **logic)
    return str(root)


@pytest.fixture(scope="module")
def env(folder):
    with closing(ALFWorld(folder, task_types=[PLACE])) as env:
        yield env


@pytest.fixture
def start(env, tmp_path, write_game, logic):
    def start(room=1, **fields):
        return env.reset(options={"game": write_game(tmp_path, "any", room, **{**logic, **fields})})

    return start


@pytest.fixture(scope="module")
def samples(logic):
    folder = Path(os.environ.get("RECIPE_TEST_DATA", ""), "alfworld")
    if not (folder / "json_2.1.1").is_dir():
        pytest.skip("RECIPE_TEST_DATA names no folder with alfworld/json_2.1.1")
    return folder


def finish(env):
    """The expert's commands up to its win."""
    commands = []
    while len(commands) < 20:
        commands.append(env.expert())
        observation, _, won, _, _ = env.step(commands[-1])
        assert observation != "Nothing happens.", commands
        if won:
            return commands
    pytest.fail(f"No win: {commands}")


class TestConformance(Conformance):
    seeds = split_seeds = range(2)
    max_turns = 10
    idle_scripts = (*Conformance.idle_scripts, ("look",), ("go to shelf 1", "go to cabinet 1"))

    @pytest.fixture(scope="class")
    @classmethod
    def make_env(cls, folder):
        return lambda: ALFWorld(folder)


def test_only_the_win_pays_and_is_reported_by_task_type(env):
    observation, info = env.reset(seed=0)
    assert "a cabinet 1" in observation and "Your task is to: put a mug in cabinet" in observation
    assert info["metrics"] == {f"success/{PLACE}": 0.0} and SOLUTION[0] in info["actions"]
    assert [env.step(f" {command}\n")[1:4] for command in SOLUTION] == [(0.0, False, False)] * 4
    won = {"success": True, "actions": [], "metrics": {f"success/{PLACE}": 1.0}}
    assert env.step(MOVE)[1:] == (1.0, True, False, won)
    assert env.step("look")[1:] == (0.0, True, False, won)


def test_a_turn_is_one_exact_command(env):
    actions = env.reset(seed=0)[1]["actions"]
    for action in ("Go to shelf 1", "go to shelf 1\nlook", "go to shelf 1. look", "go to shelf"):
        observation, *_, info = env.step(action)
        assert (observation, info["actions"]) == ("Nothing happens.", actions)


def test_the_grammar_decides_the_command_and_the_rules(env, start, logic):
    legacy = start(grammar=logic["grammar"].replace("move {o} to {r}", "put {o} in/on {r}"))[1]
    assert "put O in/on R" in env.system_prompt and finish(env) == [*SOLUTION, PUT]
    assert start()[1]["task"] == legacy["task"]
    assert "move O to R" in env.system_prompt and finish(env) == [*SOLUTION, MOVE]


def test_invalid_commands_use_up_the_steps_and_a_win_on_the_last_counts(folder):
    with closing(ALFWorld(folder, task_types=[PLACE], max_steps=5)) as env:
        assert [step[3] for step in run(env, 0, lambda turn: "", 9)[1]] == [False] * 4 + [True]
        assert env.step(SOLUTION[0])[:4] == ("The episode is over.", 0.0, False, True)
        assert run(env, 0, lambda turn: env.expert(), 9)[1][4][1:] == (1.0, True, False)


def test_show_actions_lists_them(folder):
    with closing(ALFWorld(folder, show_actions=True)) as env:
        assert "Valid commands: go to cabinet 1, go to fridge 1" in env.reset(seed=0)[0]
        assert "take mug 1 from shelf 1" in env.step(SOLUTION[0])[0]


def test_the_expert_follows_a_stored_walkthrough_while_it_works(env, start):
    start(walkthrough=["go to fridge 1", *SOLUTION, PUT])
    assert finish(env) == ["go to fridge 1", *SOLUTION, MOVE]


def test_the_expert_recovers_when_play_leaves_the_walkthrough(env, start):
    start(walkthrough=[*SOLUTION, MOVE])
    for command in ("go to cabinet 1", "open cabinet 1", "go to shelf 1", "take apple 1 from shelf 1"):
        env.expert()
        env.step(command)
    assert finish(env) == ["move apple 1 to shelf 1", *SOLUTION[1:3], MOVE]


def test_the_expert_gives_none_in_a_game_that_cannot_be_won(env, tmp_path, write_game, logic):
    path = write_game(tmp_path, "any", 1, COOL, **logic)
    path.write_text(
        path.read_text().replace("Cabinet_bar_1) (isCool ?o)", "Cabinet_bar_1) (holds agent1 ?o)")
    )
    env.reset(options={"game": path})
    assert env.expert() is None


@pytest.mark.parametrize("broken", [{"pddl_problem": "(define"}, {"grammar": "?"}], ids=str)
def test_a_broken_game_costs_one_episode(env, start, broken):
    with pytest.raises(RuntimeError, match=r"cannot load .*Cabinet-1"):
        start(**broken)
    start()
    assert finish(env) == [*SOLUTION, MOVE]


def test_paths_may_be_folders_and_start_at_home(env, folder, monkeypatch):
    monkeypatch.setenv("HOME", folder)
    info = env.reset(options={"game": f"~/train/{COOL}-Mug-None-Cabinet-1/trial_1"})[1]
    assert info["metrics"] == {f"success/{COOL}": 0.0}
    with pytest.raises(UserError, match="absent"):
        env.reset(options={"game": "~/absent"})


def test_calls_out_of_order_are_refused(folder):
    env = ALFWorld(folder)
    with pytest.raises(UserError, match="reset"):
        env.step("look")
    env.close()
    env.close()
    with pytest.raises(UserError, match="closed"):
        env.reset()


def test_an_unusable_cache_is_named(folder, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="cache_dir"):
        ALFWorld(folder, cache_dir=str(tmp_path / "file"))


def test_instances_do_not_disturb_each_other_or_the_command_line(env, folder):
    arguments = list(sys.argv)
    env.reset(seed=0)
    env.step(SOLUTION[0])
    with closing(ALFWorld(folder, task_types=[COOL])) as other:
        other.reset(seed=0)
        assert "cool mug 1 with fridge 1" in finish(other)
    assert finish(env) == [*SOLUTION[1:], MOVE]
    assert sys.argv == arguments


def test_new_games_leave_nothing_behind(env, start):
    """P24."""

    def held_after(rooms):
        for room in rooms:
            start(room)
            finish(env)
        gc.collect()
        libraries = Path("/proc/self/maps").read_text().count("libdownward")
        return len(gc.get_objects()), libraries, len(list(Path("/proc/self/fd").iterdir()))

    before, after = held_after(range(2)), held_after(range(2, 8))
    assert after[0] - before[0] < 100 and after[1:] == before[1:]


def test_closed_instances_lend_their_planners_and_the_process_ends_cleanly(folder):
    program = f"""
import envs
for _ in range(2):
    pair = [envs.ALFWorld({folder!r}) for _ in range(2)]
    for env in pair:
        env.reset(seed=0)
        env.expert()
    for env in pair:
        env.close()
    print(open("/proc/self/maps").read().count("libdownward"))
"""
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    first, second = map(int, ran.stdout.split())
    assert first == second > 0


@pytest.mark.slow
def test_the_expert_wins_every_sample_game(env, samples):
    paths = sorted(samples.rglob("game.tw-pddl"))
    assert len(paths) == 30
    for path in paths:
        env.reset(options={"game": path})
        assert 3 <= len(finish(env)) <= 9, path


def test_the_expert_recovers_from_half_a_goal(env, samples):
    """The planner's restart mistakes a part of the goal that holds now for one that always will."""
    env.reset(options={"game": next(samples.glob("*/valid_train/look_*-CreditCard-*/*"))})
    solution = finish(env)
    (lamp,) = (index for index, command in enumerate(solution) if command.startswith("use"))
    env.reset(options={"game": next(samples.glob("*/valid_train/look_*-CreditCard-*/*"))})
    env.step([command for command in solution[:lamp] if command.startswith("go to")][-1])
    assert "turn on" in env.step(solution[lamp])[0]
    assert len(finish(env)) <= 3


@pytest.mark.parametrize("inner", ["", "json_2.1.1"])
def test_the_samples_split_by_folder(samples, inner):
    with closing(ALFWorld(str(samples / inner))) as env:
        assert [env.task_count(split) for split in ("train", "val", "test")] == [12, 6, 6]


def test_the_shipped_config_trains(folder, tiny_model, tmp_path):
    options = {
        "model.base_model": tiny_model,
        "model.critic_layers": 1,
        "trainer.default_root_dir": str(tmp_path),
        "trainer.enable_progress_bar": False,
        "trainer.max_epochs": 3,
        "data.env.games": folder,
        "data.demos": 2,
        "data.episodes_per_epoch": 2,
        "data.val_episodes": 2,
        "data.parallel_episodes": 2,
        "data.max_turns": 7,
        "data.max_reply_tokens": 4,
    }
    configs = [f"--config={ROOT / 'configs' / name}" for name in ("alfworld.yaml", "cpu/alfworld.yaml")]
    fit = Run(["fit", *configs, *flags(options)])
    demonstrations, played = fit.episodes("train-0000"), fit.episodes("train-0002")
    assert [episode["success"] for episode in demonstrations] == [True, True]
    assert [(episode["phase"], episode["end"]) for episode in played] == [("rl", "truncated")] * 2
    assert not {e["task"] for e in played} & {e["task"] for e in fit.episodes("val-0002")}
    assert 2 in fit.metric("policy/loss")
    assert fit.metric(f"val/success/{COOL}")[2] == 0
