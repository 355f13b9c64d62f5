import json
import os
import shutil
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from itertools import product
from pathlib import Path

import pytest

from envs import TextWorld, UserError
from envs.textworld import generator
from envs.textworld.generator import Custom, split_of_solution
from tests.support.conformance import run, total

pytestmark = pytest.mark.guard

SPLITS = ("train", "val", "test")


def solve(env, seed=0, split="train"):
    return run(env, seed, lambda turn: env.expert(), 30, split)


def test_consecutive_seeds_go_round_the_games(make_env):
    env = make_env()
    tasks = [env.reset(seed=2**40 + i)[1]["task"] for i in range(4)]
    assert tasks[0] != tasks[1] and tasks[:2] == tasks[2:]
    assert [env.task_count(split) for split in SPLITS] == [2, 1, 1]


def test_a_games_solution_decides_its_split(make_env, cache):
    """P29."""
    env = make_env()
    for split in SPLITS:
        env.reset(seed=0, options={"split": split})
        data = json.loads(next(cache.glob(f"w2-o3-q4-*/{split}-0/game.json")).read_text())
        assert split_of_solution(data["metadata"]["walkthrough"]) == split


def test_each_split_gets_several_of_tw_simples_36_solutions():
    foods = ["apple", "milk", "half of a bag of chips", "tomato plant", "bell pepper", "lettuce"]
    errands = [
        "open refrigerator/take {0} from refrigerator",
        "go south/take {0} from couch/go north",
        "open screen door/go east/go south/take {0}/go north/go west",
    ]
    escape = "open {1}/take old key from {1}/unlock wooden door with old key/open wooden door/go east"
    counts = Counter(
        split_of_solution(f"{escape}/{errand}/put {{0}} on stove".format(food, holder).split("/"))
        for errand, food, holder in product(errands, foods, ["chest drawer", "antique trunk"])
    )
    assert counts == {"train": 18, "val": 10, "test": 8}


@pytest.mark.parametrize(
    ("rewards", "paid_turns"),
    [
        pytest.param("sparse", {1}, marks=pytest.mark.slow),
        pytest.param("balanced", {3, 4}, marks=pytest.mark.slow),
        ("dense", {7, 8, 10}),
    ],
)
def test_tw_simple_pays_1_in_all_at_its_density(make_env, rewards, paid_turns):
    _, steps, info = solve(make_env(rewards=rewards))
    assert info["success"] and total(steps) == pytest.approx(1)
    assert sum(step[1] > 0 for step in steps) in paid_turns


def test_a_cached_game_is_not_made_again(make_env, monkeypatch):
    first = solve(make_env())
    monkeypatch.delattr(Custom, "draw")
    assert solve(make_env()) == first


def test_processes_that_share_a_cache_make_the_same_game_once(make_env, cache, tmp_path):
    """They hash strings unlike this process, and find what a killed one left."""
    expected = solve(make_env())[:2]
    level = tmp_path / next(cache.glob("w2-o3-q4-*")).name
    (level / "train-0.unfinished").mkdir(parents=True)
    (level / "train-0.unfinished" / "game.z8").write_text("cut short")
    code = "import sys, envs; envs.TextWorld(cache_dir=sys.argv[1]); print('textworld' in sys.modules)"
    children = [
        subprocess.Popen(
            [sys.executable, "-c", code, tmp_path],
            env={**os.environ, "PYTHONHASHSEED": seed},
            cwd=Path(__file__).parents[3],
            stdout=subprocess.PIPE,
            text=True,
        )
        for seed in "12"
    ]
    assert sorted(child.communicate()[0] for child in children) == ["False\n", "True\n"]
    assert [path.name for path in level.iterdir() if path.is_dir()] == ["train-0"]
    assert solve(make_env(cache_dir=str(tmp_path)))[:2] == expected


def test_generate_makes_the_missing_games(make_env, cache, tmp_path):
    expected = solve(make_env(), split="val")
    level = shutil.copytree(source := next(cache.glob("w2-o3-q4-*")), tmp_path / source.name)
    shutil.rmtree(level / "val-0")
    env = make_env(cache_dir=str(tmp_path), train_games=1)
    env.generate(processes=2)
    assert (level / "val-0").is_dir() and (level / "test-0").is_dir()
    assert solve(env, split="val") == expected


def test_a_damaged_cache_is_named(make_env, cache, tmp_path):
    make_env()
    (tmp_path / next(cache.glob("w2-o3-q4-*")).name / "train-0").mkdir(parents=True)
    with pytest.raises(UserError, match=r"Delete .*train-0"):
        make_env(cache_dir=str(tmp_path))


def test_a_cache_that_cannot_be_written_is_named(make_env, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match=r"Cannot generate .*file"):
        make_env(cache_dir=str(tmp_path / "file"))


def test_a_level_without_quests_fails_in_the_constructor(make_env, textworld, monkeypatch):
    def no_quest(options):
        raise textworld.generator.QuestGenerationError

    monkeypatch.setattr(textworld.generator, "make_game", no_quest)
    with pytest.raises(UserError, match="no w1-o3-q9 game"):
        make_env(world_size=1, quest_length=9)


@pytest.mark.parametrize(
    ("walkthrough", "wins"),
    [
        (("take apple", "put apple on table"), True),
        (("take apple",), False),
        (("take apple", "put apple on table", "look"), False),
    ],
)
def test_only_games_that_their_walkthrough_wins_are_kept(larder_story, walkthrough, wins):
    game = replace(generator.read_game(larder_story), walkthrough=walkthrough)
    assert generator._walkthrough_wins(game) == wins


@pytest.mark.slow
@pytest.mark.parametrize("level", [(1, 0, 1), (8, 3, 4), (2, 12, 4), (8, 12, 4), (4, 6, 8)])
def test_other_levels_have_their_sizes_and_are_won(make_env, cache, level):
    rooms, objects, length = level
    _, steps, info = solve(make_env(world_size=rooms, objects=objects, quest_length=length))
    data = json.loads(next(cache.glob(f"{Custom(*level)}-*/train-0/game.json")).read_text())
    kinds = Counter(entity["type"] for _, entity in data["infos"])
    assert kinds["r"] == rooms and sum(kinds[kind] for kind in "ocskf") >= objects
    assert info["success"] and len(steps) == length


@pytest.mark.slow
def test_a_draw_is_the_game_that_tw_make_makes(textworld, tmp_path):
    arguments = "custom --world-size 2 --nb-objects 3 --quest-length 4 --seed 7 --output"
    tw_make = Path(sys.executable).with_name("tw-make")
    subprocess.run([sys.executable, tw_make, *arguments.split(), tmp_path / "game.z8"], check=True)
    options = textworld.GameOptions()
    options.seeds = 7
    source = textworld.generator.generate_inform7_source(Custom(2, 3, 4).draw(options))
    assert source == (tmp_path / "game.ni").read_text()


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"world_size": 0}, "world_size"),
        ({"objects": -1}, "objects"),
        ({"quest_length": 2.5}, "quest_length"),
        ({"train_games": 0}, "train_games"),
        ({"held_out_games": True}, "held_out_games"),
        ({"rewards": "rich"}, "sparse, balanced or dense"),
        ({"rewards": "dense", "world_size": 2}, "only one of"),
        ({"rewards": "dense", "games": "."}, "only one of"),
    ],
)
def test_bad_arguments_are_named(args, message):
    with pytest.raises(UserError, match=message):
        TextWorld(**args)


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "jericho", None)
    with pytest.raises(UserError, match="EXTRAS=textworld"):
        TextWorld()
