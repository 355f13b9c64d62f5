"""`model.skip_flat_groups`, against runs that update on every episode."""

import pytest
import torch

from datamodules.episode import Episode
from envs import UserError
from modules.algorithm.credit import in_flat_groups
from modules.training.learner import Learner
from recipe.callbacks.kl import KL
from recipe.report.frame import phases_of
from tests.support.runs import overlay, read_rows, small_run

ONE_STEP_AN_EPOCH = {
    "data.env": f"{__name__}.HalfDeaf",
    "data.group_size": 4,
    "data.episodes_per_epoch": 16,
    "data.minibatch_size": 16,
    "data.val_episodes": 0,
    "phases.sft_epochs": 0,
    "phases.critic_warmup_epochs": 0,
    "trainer.max_epochs": 2,
    "kl.coef": 0,
}
SKIPPING = ONE_STEP_AN_EPOCH | {"model.skip_flat_groups": True}


class HalfDeaf:
    """On every second task, the pay does not depend on the reply."""

    in_process = True

    def reset(self, seed=None, options=None):
        self.hears = seed % 2
        return f"sign says {['left', 'right'][self.hears]}", {"task": seed}

    def step(self, action):
        return "", self.hears * sum(action.encode()) % 97 / 97, True, False, {}


@pytest.fixture
def turns_in_updates(monkeypatch):
    """The observations that the policy's loss has seen."""
    seen, turn_losses = [], Learner._turn_losses

    def watched(self, scored, *args):
        seen.extend(turn.observation for turn in scored.turns)
        return turn_losses(self, scored, *args)

    monkeypatch.setattr(Learner, "_turn_losses", watched)
    return seen


def test_grpo_takes_the_same_steps_on_half_the_turns(tiny_model, tmp_path, turns_in_updates, monkeypatch):
    sparing = small_run(tiny_model, tmp_path, overlay("grpo") | ONE_STEP_AN_EPOCH)
    monkeypatch.setattr("modules.algorithm.choices.LossSettings.needs_advantages", False)
    skipping = small_run(tiny_model, tmp_path, overlay("grpo") | SKIPPING)
    assert turns_in_updates == ["sign says right"] * 32  # 16 in each
    turns_in_updates.clear()
    whole = small_run(tiny_model, tmp_path, overlay("grpo") | ONE_STEP_AN_EPOCH)
    assert len(turns_in_updates) == 32 and min(whole.metric("policy/grad_norm").values()) > 0
    for run in (sparing, skipping):
        assert run.metric("policy/grad_norm") == pytest.approx(whole.metric("policy/grad_norm"), rel=1e-3)
        torch.testing.assert_close(run.agent.state_dict(), whole.agent.state_dict(), atol=2e-5, rtol=0)


@pytest.mark.guard
def test_with_only_flat_groups_the_critic_learns_and_the_policy_rests(tiny_model, tmp_path, turns_in_updates):
    options = {"data.env": "tests.modules.test_critic_memory.Moody", "trainer.max_epochs": 1}
    options |= {"data.format_penalty": 0}
    run = small_run(tiny_model, tmp_path, SKIPPING | options | {"kl.coef": 0.1, "kl.target": 1.0})
    assert run.metric("policy/nothing_to_learn") == {0: 1} and run.callback(KL).coef == 0.1
    assert phases_of(read_rows(run.path)) == [["RL", 0, 0]]
    assert (run.metric("policy/steps"), turns_in_updates) == ({0: 0}, [])
    whole = small_run(tiny_model, tmp_path, ONE_STEP_AN_EPOCH | options)
    assert {0: 0} != run.metric("critic/grad_norm") == pytest.approx(whole.metric("critic/grad_norm"))


@pytest.mark.guard
def test_in_16_bits_the_ratio_is_1_until_the_policy_moves(tiny_model, tmp_path):
    run = small_run(tiny_model, tmp_path, SKIPPING | {"model.dtype": "bfloat16"})
    assert run.metric("policy/approx_kl") == {0: 0, 1: 0}


def test_an_episode_that_is_left_alone_in_its_group_is_kept():
    episodes = [Episode("a", 0), Episode("a", 0), Episode("b", 1)]
    assert in_flat_groups(episodes) == set(episodes[:2])


def test_it_is_refused_without_groups(tiny_model, tmp_path):
    with pytest.raises(UserError, match="group_size to 2"):
        small_run(tiny_model, tmp_path, SKIPPING | {"data.group_size": 1})
