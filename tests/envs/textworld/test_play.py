import itertools
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from envs import UserError
from tests.support.conformance import Conformance, run, total

EMPTY_HANDED = "You are carrying nothing."
SEVERAL_AT_ONCE = [
    "take apple. put apple on table",
    "take apple.put apple on table",
    "take apple then put apple on table",
    "take apple, put apple on table",
    "take apple\nput apple on table",
    "take apple and coin",
    "take apple, coin",
    "take all but coin",
    "take everythingelse but coin",
    "take both key",
    "take keys",
    "take two key",
    "take 2 key",
]
OUTSIDE_THE_GAME = [
    *["save", "restore", "restart", "undo", "quit", "q", "script", "script on", "transcriptions", "verify"],
    *["again", "g", "oops apple", "o apple", "score", "superbrief", "notify off", "me, quit", "look then q"],
    *["print_state", "print_staXYZ", "enable print state option", "restrict commands", "tw-trace-actions"],
    *["tw-extra-infos description", "tw-print max_score", "test quest0_0", "purloin apple", "tree"],
]


class TestTextWorld(Conformance):
    seeds = range(2)
    idle_scripts = (*Conformance.idle_scripts, ("look",), ("go north", "go south", "go east", "go west"))


def play(env, *commands):
    return [env.step(command) for command in commands]


def test_observations_hold_the_room_the_feedback_and_the_inventory(larder):
    assert larder.step("take apple")[0] == (
        "-= Larder =-\nYou pick up the apple from the ground.\nYou are carrying: an apple."
    )
    assert (
        larder.step("dance")[0] == "-= Larder =-\nThat's not a verb I recognise.\nYou are carrying: an apple."
    )
    assert larder.step("inventory")[0] == "-= Larder =-\nYou are carrying: an apple."
    assert larder.step("put apple on table")[0] == (
        f"-= Larder =-\nYou put the apple on the table.\n*** The End ***\n{EMPTY_HANDED}"
    )


def test_a_generated_game_opens_with_its_objective_and_shows_no_banner_prompt_or_score(
    make_env, cache, textworld
):
    env = make_env()
    (opening, _), steps, _ = run(env, 0, lambda turn: env.expert(), 4)
    game = textworld.Game.load(next(cache.glob("w2-o3-q4-*/train-0/game.json")))
    assert opening.startswith(f"{game.objective}\n-= ") and opening.endswith(".")
    for text in [opening, *(step[0] for step in steps)]:
        assert text.count("-= ") == 1 and text.count("You are carrying") == 1
        assert not any(noise in text for noise in ("$", ">", "score", "\n\n", "RESTART"))
    assert [step[1] for step in steps] == [0] * (len(steps) - 1) + [1]


def test_a_lost_game_ends_and_is_no_success(larder):
    observation, reward, terminated, _, info = play(larder, "take apple", "eat apple")[-1]
    assert "You lost" in observation and terminated and reward == 0 and not info["success"]


@pytest.mark.parametrize("ending", ["eat apple", "put apple on table"])
def test_nothing_happens_after_the_end(larder, ending):
    observation, _, *rest = play(larder, "take apple", ending)[-1]
    for command in ("undo", "restart", "look"):
        assert larder.step(command) == (observation, 0, *rest)


def test_no_unfinished_episode_outscores_a_win(larder):
    """P28: points for holding the coin come on every turn, and a win needs none of them."""
    farmed = total(play(larder, "take coin", *["wait"] * 20))
    assert 0 < farmed < 1
    assert farmed + total(play(larder, "take apple", "put apple on table")) == pytest.approx(1)
    larder.reset(seed=0)
    assert total(play(larder, "take apple", "put apple on table")) == 1


@pytest.mark.parametrize("reply", SEVERAL_AT_ONCE)
def test_a_reply_of_several_moves_makes_none(larder, reply):
    observation, reward, terminated, _, _ = larder.step(reply)
    assert observation.endswith(EMPTY_HANDED) and not reward and not terminated


@pytest.mark.parametrize("reply", OUTSIDE_THE_GAME)
def test_commands_outside_the_game_do_nothing(larder, reply, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    expected = play(larder, "take apple", "dance", "dance", "put apple on table")
    larder.reset(seed=0)
    played = play(larder, "take apple", reply, "yes", "put apple on table")
    assert (
        played[1][0].replace("Give one short command at a time.", "That's not a verb I recognise.")
        == (expected[1][0])
    )
    assert played[2:] == expected[2:] and not list(tmp_path.iterdir())


def test_a_question_from_the_parser_lets_no_second_move_in(larder):
    assert "Which do you mean" in larder.step("take key")[0]
    assert larder.step("both")[0].endswith(EMPTY_HANDED)
    assert larder.step("take type 2 key")[0].endswith("You are carrying: a type 2 key.")


WORDS = "the a of it from on in with up key red type 2 apple coin table north all and keys"
COMMANDS = st.builds(
    lambda verb, words: " ".join([verb, *words]),
    st.sampled_from(["take", "get", "pick", "drop", "put", "insert", "unlock", "look", "go", "n"]),
    st.lists(st.sampled_from(WORDS.split()), max_size=4),
)


@settings(max_examples=15)
@given(commands=st.lists(COMMANDS, min_size=10, max_size=30))
def test_no_mixture_of_the_games_words_moves_two_things(larder_env, commands):
    def held(observation):
        return {name for name in ("apple", "coin", "red", "type") if name in observation.splitlines()[-1]}

    larder_env.reset(seed=0)
    before = held(play(larder_env, "take red key", "take coin")[-1][0])
    for command in commands:
        after = held(larder_env.step(command)[0])
        assert len(before ^ after) <= 1, command
        before = after


def test_the_expert_waits_out_a_wasted_turn(larder):
    play(larder, "Take apple.", "look")
    assert larder.expert() == "put apple on table"


@pytest.mark.parametrize(
    ("commands", "advice"),
    [
        (["get apple"], "put apple on table"),
        (["take apple", "drop apple"], "take apple"),
        (["take coin", "take apple", "put coin on table"], "put apple on table"),
    ],
)
def test_the_expert_goes_by_the_state_and_not_by_what_was_typed(larder, commands, advice):
    for command in commands:
        larder.expert()
        larder.step(command)
    assert larder.expert() == advice


@pytest.mark.guard
def test_the_expert_finds_the_way_back_from_another_room(make_env):
    env, rooms = make_env(), set()
    for seed, first in itertools.product(range(2), ("go north", "go south", "go east", "go west")):

        def policy(turn, first=first):
            advice = env.expert()
            return advice if turn else first

        _, steps, info = run(env, seed, policy, 7)
        rooms.add((seed, steps[0][0].splitlines()[0]))
        assert info["success"], (seed, first)
    assert len(rooms) == 4


def test_step_needs_a_reset(make_env):
    with pytest.raises(UserError, match="reset"):
        make_env().step("look")


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="reads Linux's /proc")
@pytest.mark.parametrize("episodes", [30, pytest.param(500, marks=pytest.mark.slow)])
def test_resets_leak_nothing(make_env, episodes, tmp_path, monkeypatch):
    """P24. An interpreter that stayed would hold a copy of its library and of the game, 400 kB."""

    def usage():
        own = Path("/proc/self")
        resident = int((own / "statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        return resident, len(list((own / "fd").iterdir())), (own / "maps").read_text().count("libfrotz")

    def play_some(count):
        for seed in range(count):
            run(env, seed, lambda turn: env.expert(), 4)

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    env = make_env()
    play_some(4)
    memory, descriptors, libraries = usage()
    play_some(episodes)
    after = usage()
    assert after[0] - memory < 5_000_000 and after[1] <= descriptors and after[2] <= libraries
    env.close()
    assert usage()[2] < after[2] and not list(tmp_path.iterdir())
