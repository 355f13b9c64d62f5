import random
import subprocess
import sys
from dataclasses import replace
from functools import partial

import gymnasium
import pytest

from envs import BabyAI, UserError
from envs.babyai.level import level_ids
from tests.support.conformance import Conformance, run
from tests.support.runs import ROOT

TO_THE_BOX = "FFFLPFFFLFRTLDRFFFLF"  # in UnlockPickup's training task 0


class TestBabyAI(Conformance):
    max_turns = 64
    idle_scripts = (*Conformance.idle_scripts, ("L",), ("F", "P", "D", "R"), ("go forward", "toggle"))

    @pytest.fixture(scope="class", params=["words", "compact"])
    @classmethod
    def make_env(cls, request):
        return partial(BabyAI, "UnlockPickup", request.param)


def after(actions, **arguments):
    env = BabyAI(layout="compact", **arguments)
    env.reset(seed=0)
    return env, [env.step(action) for action in actions]


def wander(env, seed, steps):
    """Random actions, with the expert's among them so that later stages are reached. Yields each result."""
    rng = random.Random(seed)
    _, info = env.reset(seed=seed)
    for _ in range(steps):
        action = env.expert() if rng.random() < 0.1 else rng.choices(info["actions"], [2, 2, 4, 3, 1, 1])[0]
        *result, info = env.step(action)
        yield *result, info
        if not info["actions"]:
            return


def expert_wins_after(env, seed, steps):
    """None if the random actions ended the episode."""
    if any(result[2] for result in wander(env, seed, steps)):
        return None
    info = {"actions": True}
    while info["actions"]:
        info = env.step(env.expert())[-1]
    return info["success"]


def test_only_success_pays_and_only_once():
    _, steps = after(TO_THE_BOX + "PP")
    assert [step[1] for step in steps] == [0] * len(TO_THE_BOX) + [1, 0]
    assert steps[-2][2:4] == (True, False) and steps[-2][4]["success"]


def test_destroying_the_missions_box_ends_the_episode_as_a_failure():
    env, steps = after(TO_THE_BOX + "T")
    assert steps[-1][1:4] == (0, True, False) and not steps[-1][4]["success"]
    assert env.expert() == "L"


@pytest.mark.parametrize(("max_steps", "limit"), [(3, 3), (None, 72), (100, 100)])
@pytest.mark.parametrize("action", ["L", "no such action"])
def test_the_step_limit_is_the_levels_own_unless_it_is_given(max_steps, limit, action):
    _, steps = after([action] * limit, max_steps=max_steps)
    assert [step[3] for step in steps] == [False] * (limit - 1) + [True]


def test_a_short_name_keeps_its_level_when_minigrid_adds_a_version(monkeypatch):
    BabyAI()
    first = gymnasium.registry["BabyAI-UnlockPickup-v0"]
    later = replace(first, id="BabyAI-UnlockPickup-v7", kwargs={"max_steps": 2})
    monkeypatch.setitem(gymnasium.registry, later.id, later)
    for level, is_cut in {"UnlockPickup": False, first.id: False, later.id: True}.items():
        (env := BabyAI(level)).reset(seed=0)
        assert [env.step("L")[3] for _ in range(2)] == [False, is_cut]


def test_a_win_long_after_the_levels_own_limit_pays_in_full():
    _, steps = after("L" * 100 + TO_THE_BOX + "P", max_steps=200)
    assert steps[-1][1:3] == (1, True)


def test_the_two_layouts_show_one_task():
    (compact, first), (words, second) = (BabyAI(layout=one).reset(seed=0) for one in ("compact", "words"))
    assert first["task"] == second["task"]
    assert compact == "?abB;4$mG1&oI1!pL__"
    assert words.splitlines() == [
        "Mission: pick up the purple box.",
        "You see a red key 3 steps ahead and 1 step left.",  # the door is 4 to the left, and out of view
        "You see a wall 4 steps ahead.",
        "You see a wall 1 step right.",
        "You carry nothing.",
    ]


def test_compact_text_and_state_tell_the_same_moments_apart():
    env = BabyAI(layout="compact")
    for seed in range(5):
        pairs = [(step[0], step[4]["state"]) for step in wander(env, seed, 72)]
        texts, states = map(set, zip(*pairs, strict=True))
        assert len(texts) == len(states) == len(set(pairs)) < len(pairs)
        assert {len(text) for text in texts} == {19}


def test_the_state_shows_what_the_words_do_not():
    env = BabyAI("OneRoomS20")
    pairs = {(step[0], step[4]["state"]) for step in wander(env, 0, 100)}
    assert len({text for text, _ in pairs}) < len({state for _, state in pairs}) == len(pairs)


def test_a_level_with_few_tasks_keeps_its_splits_apart():
    env = BabyAI("GoToObjS4", "compact")
    train, val = (
        {env.reset(seed=seed, options={"split": split})[0] for seed in range(count)}
        for split, count in (("train", 400), ("val", 30))
    )
    assert not train & val


def test_a_room_too_full_for_the_agent_is_drawn_again():
    assert expert_wins_after(BabyAI("SynthS5R2", "compact"), 458, 0)


def test_in_words_the_expert_acts_only_on_what_has_been_seen():
    env, advice = BabyAI("GoToRedBallNoDists"), {}
    for seed in range(150):
        text, _ = env.reset(seed=seed)
        if "You see a red ball" not in text and text.count("a wall") == 2:  # the walls fix where it stands
            advice.setdefault(text, []).append(env.expert())
    assert max(map(len, advice.values())) > 1
    assert all(len(set(actions)) == 1 for actions in advice.values())


@pytest.mark.parametrize("layout", ["words", "compact"])
@pytest.mark.parametrize("level", ["UnlockPickup", "BlockedUnlockPickup", "KeyInBox", "PutNextS5N2Carrying"])
def test_the_expert_wins_after_random_actions(level, layout):
    env = BabyAI(level, layout, max_steps=200)
    assert {expert_wins_after(env, seed, 25 * seed) for seed in range(5)} - {None} == {True}


@pytest.mark.parametrize("layout", ["words", "compact"])
def test_the_expert_wins_after_its_advice_was_ignored(layout):
    env = BabyAI("UnlockPickup", layout, max_steps=200)
    actions = env.reset(seed=0)[1]["actions"]

    def policy(turn):
        advice = env.expert()
        return actions[turn % 5] if turn < 20 and turn % 3 else advice

    assert all(run(env, seed, policy, 200)[2]["success"] for seed in range(3))


def test_the_expert_puts_a_thing_on_a_free_side_of_the_other():
    env = BabyAI("MoveTwoAcrossS8N9", "compact")
    assert run(env, 3, lambda turn: env.expert(), 100, split="test")[2]["success"]


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["words", "compact"])
def test_the_expert_wins_every_level_after_random_actions(layout):
    outcomes = {}
    for level in level_ids():
        env = BabyAI(level, layout, max_steps=1000)
        outcomes |= {
            (level, seed): expert_wins_after(env, seed, (0, 30, 300)[seed % 3]) for seed in range(15)
        }
    assert [episode for episode, won in outcomes.items() if won is False] == []


def test_a_level_has_two_names():
    assert BabyAI("GoToObjS6").reset(seed=1) == BabyAI("BabyAI-GoToObjS6-v1").reset(seed=1)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"level": "UnlokPickup"}, "no level 'UnlokPickup'.*UnlockPickup"),
        ({"level": "MiniGrid-Empty-5x5-v0"}, "no level"),
        ({"layout": "grid"}, "layout"),
        ({"max_steps": 0}, "max_steps"),
    ],
)
def test_a_bad_argument_is_named(arguments, cause):
    with pytest.raises(UserError, match=cause):
        BabyAI(**arguments)


@pytest.mark.guard
def test_it_prints_nothing():
    script = "import envs; env = envs.BabyAI('PutNextLocal'); [env.reset(seed=seed) for seed in range(30)]"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT) == b""
