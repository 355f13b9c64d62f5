import math
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from envs import Gymnasium, UserError
from tests.support.conformance import Conformance, run
from tests.support.runs import small_run

pytest.importorskip("gymnasium", reason="needs the gymnasium extra")

GAMES = "tests.envs.gymnasium_games"
DOORS = f"{GAMES}:Doors-v0"


class TestGymnasium(Conformance):
    @pytest.fixture(scope="class")
    @classmethod
    def make_env(cls):
        return lambda: Gymnasium(DOORS)


def last_info(env, mistakes=0):
    return run(env, 0, lambda turn: "wrong" if turn < mistakes else env.expert(), 10)[2]


@pytest.mark.guard
def test_it_trains_through_fit_on_the_environments_own_expert(tiny_model, tmp_path):
    options = {"data.env": "envs.Gymnasium", "data.env.id": DOORS, "data.env.env_args": {"prize": 2.0}}
    fit = small_run(tiny_model, tmp_path, {**options, "trainer.max_epochs": 3, "data.demos": 4})
    assert [episode["return"] for episode in fit.episodes("train-0000")] == [2.0] * 4
    played = fit.episodes("train-0002")
    assert len(played) == 8 and all(episode["end"] != "error" for episode in played)
    assert {episode["task"] for episode in fit.episodes("val-0002")} == {f"{DOORS}#{n}" for n in range(4)}
    assert math.isfinite(fit.metric("policy/loss")[2])


@given(st.lists(st.integers(), min_size=3, max_size=3))
def test_any_seeds_of_different_splits_stay_apart_and_fit_in_31_bits(seeds):
    """P29, as far as seeds go."""
    env, used = Gymnasium(DOORS), set()
    for seed, split in zip(seeds, ("train", "val", "test"), strict=True):
        task = env.reset(seed=seed, options={"split": split})[1]["task"]
        assert task == f"{DOORS}#{env.env.np_random_seed}"
        used.add(env.env.np_random_seed)
    assert len(used) == 3 and all(0 <= seed < 2**31 for seed in used)


def test_the_environments_task_name_and_metrics_are_kept_and_the_rest_is_dropped():
    info = {"task": 7, "metrics": {"keys": np.float32(2), "note": "text"}, "frame": lambda: None}
    env = Gymnasium(DOORS, env_args={"opening_info": info})
    assert env.reset(seed=0)[1] == {"task": "7", "metrics": {"keys": 2.0}}


@pytest.mark.parametrize(
    ("id", "arguments", "mistakes", "success"),
    [
        ("Doors-v0", {}, 0, True),
        ("Doors-v0", {}, 1, False),
        ("Doors-v0", {"success_return": 0.9}, 1, True),
        ("Doors-v0", {"success_return": 0.9}, 2, False),
        ("CheapDoors-v0", {}, 2, True),
        ("CheapDoors-v0", {}, 3, False),
        ("Doors-v0", {"env_args": {"ending_info": {"is_success": np.True_}}}, 2, True),
        ("Doors-v0", {"env_args": {"ending_info": {"success": False}}}, 0, False),
        ("Doors-v0", {"env_args": {"ending_info": {"success": False}}, "success_return": 1}, 0, True),
    ],
)
def test_success_is_the_argument_then_the_flag_then_the_usual_return(id, arguments, mistakes, success):
    assert last_info(Gymnasium(f"{GAMES}:{id}", **arguments), mistakes)["success"] is success


def test_an_unfinished_episode_is_no_success_and_a_time_limit_truncates():
    env = Gymnasium(DOORS, env_args={"max_episode_steps": 2}, success_return=0)
    env.reset(seed=0)
    assert env.step(env.expert())[2:] == (False, False, {"success": False})
    assert env.step("wrong")[2:4] == (False, True)


def test_every_reset_gets_the_options():
    env = Gymnasium(DOORS, reset_options={"doors": 1}, system_prompt="Read the sign.")
    assert [len(run(env, seed, lambda turn: env.expert(), 10)[1]) for seed in range(2)] == [1, 1]
    assert env.system_prompt == "Read the sign."


@pytest.mark.parametrize("prize", [None, math.nan, math.inf])
def test_a_reward_that_is_no_number_costs_the_episode_and_not_the_run(prize):
    """P17."""
    with pytest.raises(ValueError, match=f"Doors-v0 gave the reward {prize}") as failure:
        last_info(Gymnasium(DOORS, env_args={"prize": prize}))
    assert not isinstance(failure.value, UserError)


def test_a_space_of_the_environments_own_is_accepted():
    assert last_info(Gymnasium(f"{GAMES}:OwnSpace-v0"))["success"]


def test_closing_reaches_the_environment():
    env = Gymnasium(DOORS)
    env.close()
    assert env.env.unwrapped.closed


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"id": "CartPole-v1"}, "not a text environment: its observation space is Box"),
        ({"id": f"{GAMES}:Numbered-v0"}, "not a text environment: its action space is Discrete"),
        ({"id": f"{GAMES}:Dors-v0"}, "Did you mean: `Doors`"),
        ({"id": "no_such_module:Doors-v0"}, "No module named 'no_such_module'"),
        ({"id": DOORS, "env_args": {"price": 1}}, "unexpected keyword argument 'price'"),
        ({"id": DOORS, "success_return": math.nan}, "success_return must be a finite number"),
    ],
)
def test_mistakes_are_named_by_the_constructor(arguments, message):
    with pytest.raises(UserError, match=message):
        Gymnasium(**arguments)


def test_a_step_before_any_reset_is_refused():
    with pytest.raises(UserError, match=r"Call Gymnasium.reset\(\)"):
        Gymnasium(DOORS).step("left")


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "gymnasium", None)
    with pytest.raises(UserError, match="EXTRAS=gymnasium"):
        Gymnasium(DOORS)
