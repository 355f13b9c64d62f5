"""What an environment returns, in this process and in a worker."""

import math
import re
import sys
from decimal import Decimal
from fractions import Fraction
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from envs.checking import MAX_REWARD, checked_step
from envs.errors import EnvFault
from tests.datamodules.test_workers import play
from tests.support.envs import Chosen, Script, won

SOUND = [
    (None, np.array([0.5]), np.True_, np.array([False]), {"success": np.array(1), "metrics": None}),
    ("", Decimal("0.5"), 1, None, {"success": 1.0, "metrics": {"n": Fraction(1, 2)}, "actions": 3}),
    ("", np.float16(0.5), np.array([[2]]), 0, {"success": True, "task": None, "actions": np.array(["a"])}),
]
FAULTS = {
    "info['success'] is 'False'": ("", 1, True, False, {"success": "False"}),
    "info['success'] is 0.1": ("", 1, True, False, {"success": 0.1}),
    "info['success'] is nan": ("", 1, True, False, {"success": math.nan}),
    "info['success'] is [False]": ("", 1, True, False, {"success": [False]}),
    "info['success'] is <built-in": ("", 1, True, False, {"success": any}),
    "truncated is array(": ("", 1, False, np.array([False, True]), {}),
    "terminated is 'no'": ("", 1, "no", False, {}),
    "The reward is 1e+39": ("", 1e39, True, False, {}),
    "The reward is '1'": ("", "1", True, False, {}),
    "The reward is array(": ("", np.ones(2), True, False, {}),
    "info['metrics'] must be a dict": ("", 1, True, False, {"metrics": [1]}),
    "The metric 'n' is 'many'": ("", 1, True, False, {"metrics": {"n": "many"}}),
    "The observation must be a string": (None, 1, False, True, {}),
}


class Leaving(Script):
    def __init__(self, method):
        super().__init__(won())
        self.method = method

    def reset(self, seed=None, options=None):
        self.seed = seed
        self.leave("reset")
        return super().reset(seed, options)

    def step(self, action):
        self.leave("step")
        return won()

    def close(self):
        sys.exit()

    def leave(self, method):
        if (method, self.seed) == (self.method, 1):
            sys.exit()


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.guard)])
def test_each_value_counts_as_its_number_or_is_a_fault_that_names_it(workers):
    steps = [*SOUND, *FAULTS.values()]
    seeds = [*range(len(steps)), *[0] * len(FAULTS)]  # or too many would fail
    episodes = play(partial(Chosen, *steps), seeds, workers=workers)
    for episode in episodes[: len(SOUND)]:
        assert (episode.end, episode.success, episode.total_reward) == ("terminated", True, 0.5)
        assert type(episode.success) is bool
    for episode, message in zip(episodes[len(SOUND) :], FAULTS, strict=False):
        assert (episode.end, episode.success) == ("error", False) and episode.error.startswith(message)


@given(st.floats(width=32), st.sampled_from([float, np.float32, np.atleast_2d, torch.tensor, Decimal]))
def test_a_reward_of_any_library_is_its_number_or_a_fault(number, kind):
    step = "", kind(number), re.match("a", "a"), torch.tensor([False]), {}
    if abs(number) <= MAX_REWARD:
        assert checked_step(step) == ("", number, True, False, {})
    else:
        with pytest.raises(EnvFault, match="The reward is"):
            checked_step(step)


@pytest.mark.parametrize("method", ["reset", "step"])
def test_an_exit_in_this_process_costs_one_episode(method):
    with pytest.warns(match="failed to close"):
        episodes = play(partial(Leaving, method), range(3), workers=0)
    assert [episode.success for episode in episodes] == [True, False, True]
    assert episodes[1].error.startswith("SystemExit")
