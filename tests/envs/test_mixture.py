"""Training on a mix, and validating on several environments."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from envs import Mixture, Sokoban, UserError
from envs.base import FIRST_TEST_SEED, FIRST_TRAINING_SEED
from tests.support.conformance import Conformance
from tests.support.envs import Doors, Script
from tests.support.faulty import Noted
from tests.support.runs import small_run


def doors(**arguments):
    return {"class_path": "tests.support.envs.Doors", "init_args": arguments}


class TestMixture(Conformance):
    seeds = range(6)

    @pytest.fixture(scope="class")
    @classmethod
    def make_env(cls):
        return lambda: Mixture({"boxes": Sokoban, "vault": {"class_path": "examples.vault.Vault"}})


@given(st.lists(st.integers(0, 9), min_size=3, max_size=3).filter(any), st.integers(0, 2**30))
def test_any_run_of_training_tasks_follows_the_weights(weights, start):
    env = Mixture(dict.fromkeys("abc", Doors), dict(zip("abc", weights, strict=True)))
    seeds = range(FIRST_TRAINING_SEED + start, FIRST_TRAINING_SEED + start + 100)
    played = Counter(env.reset(seed=seed, options={"split": "train"})[1]["env"] for seed in seeds)
    for name, weight in zip("abc", weights, strict=True):
        assert played[name] == pytest.approx(100 * weight / sum(weights), abs=3 if weight else 0)


@pytest.mark.parametrize(("split", "first"), [("val", 0), ("test", FIRST_TEST_SEED)])
def test_each_member_is_held_out_on_the_tasks_it_would_have_alone(split, first):
    env = Mixture(dict.fromkeys("abc", Doors), {"a": 0, "b": 5})
    tasks = {env.reset(seed=first + index, options={"split": split})[1]["task"] for index in range(9)}
    assert tasks == {f"{name}/{split}-{first + index}" for name in "abc" for index in range(3)}


def test_each_episode_has_its_members_instructions():
    env = Mixture({"a": Doors, "b": Sokoban})
    for seed, member in enumerate([Doors(), Sokoban()]):
        env.reset(seed=seed, options={"split": "val"})
        assert env.system_prompt == member.system_prompt


def test_one_slow_member_sends_the_mixture_to_workers_and_all_are_closed():
    slow = Script()
    assert Mixture({"a": Doors, "b": Sokoban}).in_process
    mixed = Mixture({"a": Doors, "b": lambda: slow})
    mixed.close()
    assert (mixed.in_process, slow.closed) == (False, True)
    with pytest.raises(UserError, match=r"\['b'\] have no expert"):
        mixed.expert()


@pytest.mark.parametrize(
    ("members", "weights", "cause"),
    [
        ({}, None, "at least one member"),
        ({"a": Doors}, {"b": 1}, r"weights name \['b'\]"),
        ({"a": Doors}, {"a": 0}, "not all 0"),
        ({"a": Doors, "b": Doors}, {"a": -1}, "0 or more"),
        ({"a/b": Doors}, None, "plain word"),
        ({"a": {"init_args": {}}}, None, "needs a class_path"),
        ({"a": {"class_path": "envs.Nothing"}}, None, "member 'a', envs.Nothing"),
        ({"a": doors(dealy=1)}, None, "member 'a'.*dealy"),
        ({"a": dict}, None, "not an environment"),
    ],
)
def test_mistakes(members, weights, cause):
    with pytest.raises(UserError, match=cause):
        Mixture(members, weights)


@pytest.mark.guard
def test_a_run_trains_on_a_mix_and_reports_on_each_of_several_others(tiny_model, tmp_path):
    trained = {"members": {"near": doors(delay=0), "far": doors(delay=1)}, "weights": {"near": 3}}
    held_out = {"members": {"farther": doors(delay=2), "farthest": doors(delay=3)}}
    options = {
        "data.env": {"class_path": "envs.Mixture", "init_args": trained},
        "data.val_env": {"class_path": "envs.Mixture", "init_args": held_out},
    }
    run = small_run(tiny_model, tmp_path, options)
    names = ("train/near", "train/far", "val/farther", "val/farthest")
    assert [run.metric(f"{name}/turns")[3] for name in names] == [1, 2, 3, 4]
    played = run.episodes("train-0003")
    near = [episode["return"] for episode in played if episode["env"] == "near"]
    assert len(near) > len(played) / 2
    assert run.metric("train/near/return")[3] == pytest.approx(sum(near) / len(near))
    again = small_run(tiny_model, tmp_path, {"config": str(run.path / "config.yaml")})
    assert again.episodes("train-0003") == played


def test_a_member_that_always_fails_stops_the_run_however_small_its_share(tiny_model, tmp_path):
    arguments = {"notes": str(tmp_path), "place": "reset", "bad_seeds": [0, 1, 2, 3]}
    broken = {"class_path": f"{Noted.__module__}.Noted", "init_args": arguments}
    mixture = {
        "class_path": "envs.Mixture",
        "init_args": {"members": {"a": doors(), "b": doors(), "c": broken}},
    }
    with pytest.raises(UserError, match=r"4 of 4 episodes of 'c' failed.*ZeroDivisionError"):
        small_run(tiny_model, tmp_path, {"data.env": mixture, "data.val_episodes": 12}, "validate")
