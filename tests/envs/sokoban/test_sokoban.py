"""Sokoban against a second, plainer implementation that works on the observation's text."""

import random
import subprocess
import sys
from collections import deque

import pytest
from hypothesis import given
from hypothesis import strategies as st

from envs import Sokoban, UserError

DIRECTIONS = {"Up": (-1, 0), "Down": (1, 0), "Left": (0, -1), "Right": (0, 1)}
seeds = st.integers(0, 2**40)


def grid_of(observation):
    return tuple(observation.splitlines()[:-1])


def moved(grid, move):
    cells, (down, right) = [list(row) for row in grid], DIRECTIONS[move]
    [(row, col)] = [(r, c) for r, line in enumerate(grid) for c, cell in enumerate(line) if cell in "PS"]
    ahead = cells[row + down][col + right]
    if ahead in "X√":
        beyond = cells[row + 2 * down][col + 2 * right]
        if beyond not in "_O":
            return grid
        cells[row + 2 * down][col + 2 * right] = "X" if beyond == "_" else "√"
    elif ahead == "#":
        return grid
    cells[row + down][col + right] = "P" if ahead in "_X" else "S"
    cells[row][col] = "_" if cells[row][col] == "P" else "O"
    return tuple(map("".join, cells))


def count(grid, symbol):
    return "".join(grid).count(symbol)


def fewest_moves(grid):
    distances, frontier = {grid: 0}, deque([grid])
    while count(here := frontier.popleft(), "X"):
        for after in (moved(here, move) for move in DIRECTIONS):
            if after not in distances:
                distances[after] = distances[here] + 1
                frontier.append(after)
        if not frontier:
            return None
    return distances[here]


def run(env, policy):
    """The return, the number of turns and the last step's flags."""
    total, turns, terminated, truncated = 0.0, 0, False, False
    while not (terminated or truncated):
        _, reward, terminated, truncated, info = env.step(policy())
        total, turns = total + reward, turns + 1
    return total, turns, (terminated, truncated, info["success"])


@given(seeds, st.lists(st.sampled_from(list(DIRECTIONS)), max_size=40), st.integers(0, 6))
def test_moves_and_rewards(seed, moves, expert_moves):
    env = Sokoban(size=(6, 7), boxes=2, max_actions=50, max_solution=8, max_actions_per_turn=1)
    grid = grid_of(env.reset(seed=seed)[0])
    for move in [None] * expert_moves + moves:  # the expert brings boxes onto targets
        move = move or env.expert()
        observation, reward, terminated, _, _ = env.step(move)
        before, grid = grid, moved(grid, move)
        assert grid_of(observation) == grid
        assert terminated == (count(grid, "X") == 0)
        assert reward == pytest.approx(-0.1 + count(grid, "√") - count(before, "√") + 10 * terminated)
        if terminated:
            break


@given(seeds, st.sampled_from([(5, 1, 10), (6, 1, 6), (6, 1, 10), (7, 2, 10)]), st.integers(1, 5))
def test_the_expert_takes_a_shortest_path_within_the_limit(seed, level, per_turn):
    size, boxes, max_solution = level
    env = Sokoban(size, boxes, per_turn, max_solution=max_solution)
    grid = grid_of(env.reset(seed=seed)[0])
    moves = fewest_moves(grid)
    total, turns, flags = run(env, env.expert)
    assert count(grid, "X") == boxes
    assert moves <= max_solution
    assert (total, turns) == (pytest.approx(10 + boxes - 0.1 * moves), -(-moves // per_turn))
    assert flags == (True, False, True)


def test_after_ignored_advice_the_expert_takes_a_shortest_path_or_says_that_there_is_none():
    stuck = set()
    for seed in range(40):
        env, draws = Sokoban(5, max_actions_per_turn=2, max_actions=60), random.Random(seed)
        env.reset(seed=seed)
        for move in draws.choices(list(DIRECTIONS), k=12):
            env.expert()
            observation, _, solved, _, _ = env.step(move)
        if not solved:
            stuck.add((moves := fewest_moves(grid_of(observation))) is None)
            if moves is None:
                assert env.expert() is None
            else:
                assert run(env, env.expert)[1:] == (-(-moves // 2), (True, False, True))
    assert stuck == {True, False}


@pytest.mark.parametrize(("size", "boxes"), [((3, 9), 1), (8, 2), (10, 4), (30, 3)])
def test_other_sizes_are_solvable(size, boxes):
    env = Sokoban(size, boxes)
    for seed in range(3):
        env.reset(seed=seed)
        assert run(env, env.expert)[2] == (True, False, True)


@pytest.mark.parametrize(
    ("action", "reward", "moves_left"),
    [
        ("  uP||DOWN ||\n", -0.2, 8),
        ("Up || jump || fly", -0.2, 9),
        (" || ".join(["Up"] * 9), -0.5, 5),
        ("", -0.1, 9),
        ("Up Down", -0.1, 9),
    ],
)
def test_what_a_reply_does(action, reward, moves_left):
    env = Sokoban(size=(3, 9))  # a corridor, in which Up and Down are blocked
    env.reset(seed=0)
    observation, paid, *_ = env.step(action)
    assert (paid, observation.splitlines()[-1]) == (pytest.approx(reward), f"Moves left: {moves_left}")


@given(st.text())
def test_any_text_costs_at_least_one_move(text):
    env = Sokoban(size=(3, 9))
    env.reset(seed=0)
    observation, reward, *_ = env.step(text)
    assert reward <= -0.1
    assert not observation.endswith("10")


@pytest.mark.parametrize("action", ["", "pass", "Up", "Up || Down || Up"])
def test_idling_and_looping_pay_for_every_move_and_nothing_follows_the_end(action):
    env = Sokoban(size=(3, 9))
    env.reset(seed=0)
    total, _, flags = run(env, lambda: action)
    assert (total, flags) == (pytest.approx(-1.0), (False, True, False))
    assert env.step(env.expert())[1:4] == (0.0, False, True)


def test_no_room_with_its_targets_is_in_two_splits():
    env, fixed_parts = Sokoban(size=5), str.maketrans("XP√S", "__OO")
    rooms = [
        {env.reset(seed=seed, options={"split": split})[0].translate(fixed_parts) for seed in range(150)}
        for split in ("train", "val", "test")
    ]
    assert min(map(len, rooms)) > 5
    assert len(set.union(*rooms)) == sum(map(len, rooms))


def test_a_task_id_names_the_board():
    starts = [Sokoban(size=5).reset(seed=seed) for seed in range(300)]
    boards = {board for board, _ in starts}
    assert len({(board, info["task"]) for board, info in starts}) == len(boards) < 300
    assert len({info["task"] for _, info in starts}) == len(boards)


def test_a_seed_gives_the_same_board_in_another_process():
    code = "import envs; print(ascii(envs.Sokoban(8, 2).reset(seed=7, options={'split': 'val'})))"
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert printed.strip() == ascii(Sokoban(8, 2).reset(seed=7, options={"split": "val"}))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"size": 2}, "size"),
        ({"size": 101}, "size"),
        ({"boxes": 9}, "boxes"),
        ({"max_actions_per_turn": 0}, "max_actions_per_turn"),
        ({"max_solution": 11}, "max_solution"),
        ({"size": 4}, "Found no train board"),
    ],
)
def test_impossible_settings_are_refused(arguments, cause):
    with pytest.raises(UserError, match=cause):
        Sokoban(**arguments)
