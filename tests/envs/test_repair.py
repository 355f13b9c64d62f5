import random

import pytest

from envs import Repair, UserError
from tests.support.conformance import Conformance, run


class TestRepair(Conformance):
    max_turns = 48
    idle_scripts = (("",), ("u",), tuple("uvwxyz"))

    @pytest.fixture(scope="class")
    @classmethod
    def make_env(cls):
        return Repair


def test_a_right_fix_mends_one_test_any_other_breaks_one_and_only_success_pays():
    env = Repair(failing=(4, 4), turns=6)
    _, steps, info = run(env, 0, lambda turn: "?" if turn == 1 else env.expert(), 6)
    assert [step[0].split()[1:3] for step in steps] == [
        [f"0{5 - n}", f"0{k}"] for n, k in enumerate([3, 4, 3, 2, 1, 0])
    ]
    assert [step[1] for step in steps] == [0] * 5 + [1] and info["success"]


def test_no_observation_comes_twice_once_two_episodes_have_parted():
    env, seen = Repair(), []
    for member, first in enumerate("uvwxyz"):
        draws = random.Random(member)
        _, steps, _ = run(env, 3, lambda turn, d=draws, f=first: d.choice("uvwxyz") if turn else f, 48)
        seen += [step[0] for step in steps]
    assert len(set(seen)) == len(seen) == 6 * 48


def test_a_hidden_count_goes_to_the_critic_alone():
    (shown, told), (hidden, info) = Repair().reset(seed=1), Repair(shows_count=False).reset(seed=1)
    assert hidden.split()[2] == "??" and info["privileged"] == shown.split()[2] and "privileged" not in told


def test_a_task_that_cannot_be_won_is_refused():
    with pytest.raises(UserError, match="turns=20"):
        Repair(turns=20)
