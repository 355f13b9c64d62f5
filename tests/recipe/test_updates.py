"""Which optimiser steps an epoch takes, watched in real runs."""

import copy
import itertools

import bitsandbytes as bnb
import pytest
import torch
from lightning.pytorch import Callback

from datamodules.hooks import RolloutCallback
from tests.support.runs import overlay, small_run

ONLY_RL = {"phases.sft_epochs": 0, "phases.critic_warmup_epochs": 0, "trainer.max_epochs": 2}
ONLY_RL["data.env"] = "tests.support.stopping.Restless"  # its rewards differ, even for an untrained model


class Minibatches(Callback):
    def __init__(self):
        self.tasks = []

    def on_train_batch_end(self, trainer, agent, outputs, batch, batch_idx):
        self.tasks.append(tuple(episode.task for episode in batch.episodes))


def steps_taken(run):
    return [{int(state["step"]) for state in each.state.values()} for each in run.trainer.optimizers]


def test_each_pass_takes_every_minibatch_of_one_rollout(tiny_model, tmp_path):
    options = {**ONLY_RL, "data.passes": 3, "trainer.callbacks+": f"{__name__}.Minibatches"}
    run = small_run(tiny_model, tmp_path, options)
    served = run.callback(Minibatches).tasks
    first, second = ({*served[start : start + 2]} for start in (0, 6))
    assert [{*served[start : start + 2]} for start in range(0, 12, 2)] == [first] * 3 + [second] * 3
    assert {task for minibatch in first for task in minibatch} == {
        e["task"] for e in run.episodes("train-0000")
    }
    assert len(first | second) == 4
    assert steps_taken(run) == [{12}, {12}]


@pytest.mark.parametrize(("limit", "policy_steps"), [(1e-7, 1), (100.0, 6)])
def test_the_kl_limit_stops_the_policy_until_the_next_epoch_but_not_the_critic(
    tiny_model, tmp_path, limit, policy_steps
):
    run = small_run(tiny_model, tmp_path, {**ONLY_RL, "data.passes": 3, "model.stop_kl": limit})
    assert run.metric("policy/steps") == {0: policy_steps, 1: policy_steps}
    assert steps_taken(run) == [{2 * policy_steps}, {12}]


class SpoilOneGradient(Callback):
    """The loss stays finite; only the gradient of the run's second minibatch is not."""

    def __init__(self):
        self.states = []

    def on_train_batch_start(self, trainer, agent, batch, batch_idx):
        weights = {name: weight.clone() for name, weight in agent.state_dict().items()}
        self.states.append(
            (weights, copy.deepcopy([each.state_dict()["state"] for each in trainer.optimizers]))
        )
        if len(self.states) == 2:
            for optimizer in trainer.optimizers:
                weight = optimizer.param_groups[0]["params"][0]
                weight.grad = torch.full_like(weight, torch.nan)


def test_a_non_finite_gradient_changes_nothing_and_is_reported(tiny_model, tmp_path):
    with pytest.warns(UserWarning, match="gradient was not finite"):
        run = small_run(
            tiny_model, tmp_path, {**ONLY_RL, "trainer.callbacks+": f"{__name__}.SpoilOneGradient"}
        )
    _, before, after, _ = run.callback(SpoilOneGradient).states
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert run.metric("policy/skipped_steps") == run.metric("critic/skipped_steps") == {0: 1, 1: 0}
    assert steps_taken(run) == [{3}, {3}]


@pytest.mark.guard
def test_groups_with_equal_returns_are_counted_and_teach_nothing(tiny_model, tmp_path):
    options = {**overlay("grpo"), **ONLY_RL, "data.group_size": 2, "data.episodes_per_epoch": 64}
    run = small_run(tiny_model, tmp_path, {**options, "data.env": "tests.support.envs.Forks"})
    episodes = run.episodes("train-0000")
    flat = [
        one["return"] == other["return"] for one, other in zip(episodes[::2], episodes[1::2], strict=True)
    ]
    assert 0 < sum(flat) < len(flat)
    assert run.metric("train/flat_groups")[0] == pytest.approx(sum(flat) / len(flat))
    assert [episode["turns"][0]["advantage"] == 0 for episode in episodes[::2]] == flat


def test_held_out_episodes_earn_the_environments_own_rewards_at_any_density(tiny_model, tmp_path):
    options = {**ONLY_RL, "data.env": "tests.support.envs.Forks", "data.reward_density": "final"}
    run = small_run(tiny_model, tmp_path, {**options, "data.val_episodes": 16})

    def early_rewards(name):
        return any(turn["reward"] for episode in run.episodes(name) for turn in episode["turns"][:-1])

    assert (early_rewards("train-0001"), early_rewards("val-0001")) == (False, True)


class AppliedNorms(Callback):
    def __init__(self):
        self.norms = []

    def on_before_optimizer_step(self, trainer, agent, optimizer):
        gradients = [weight.grad for weight in optimizer.param_groups[0]["params"]]
        self.norms.append(torch.nn.utils.get_total_norm(gradients).item())


def test_each_optimisers_gradient_is_clipped_and_its_norm_logged_before_that(tiny_model, tmp_path):
    options = {**ONLY_RL, "model.max_grad_norm": 1e-3, "trainer.callbacks+": f"{__name__}.AppliedNorms"}
    run = small_run(tiny_model, tmp_path, options)
    assert run.callback(AppliedNorms).norms == pytest.approx([1e-3] * 8, rel=0.01)
    assert run.metric("policy/grad_norm")[0] > 0.01


@pytest.mark.guard
def test_float16_gradients_are_unscaled(tiny_model, tmp_path):
    options = {"trainer.max_epochs": 1, "model.sft_lr": 0, "data.val_episodes": 0}
    half, full = (
        small_run(tiny_model, tmp_path, {**options, "model.dtype": dtype}) for dtype in ("float16", "float32")
    )
    assert half.agent.stepper.scaler.get_scale() > 100
    assert half.metric("sft/grad_norm") == pytest.approx(full.metric("sft/grad_norm"), rel=0.05)


def test_the_8_bit_optimiser_is_bitsandbytes_own(tiny_model, tmp_path):
    run = small_run(tiny_model, tmp_path, {**ONLY_RL, "model.optimizer": "adamw_8bit"})
    assert [type(optimizer) for optimizer in run.trainer.optimizers] == [bnb.optim.AdamW8bit] * 2
    assert steps_taken(run) == [{4}, {4}]


@pytest.mark.parametrize("limit", [{"trainer.max_steps": 5}, {"trainer.max_time": "00:00:00:00"}])
@pytest.mark.guard
def test_a_run_that_stops_early_still_ends_with_a_validation(tiny_model, tmp_path, monkeypatch, limit):
    ticks = itertools.count(-4)  # the time is up within the first epochs
    monkeypatch.setattr("lightning.pytorch.callbacks.Timer.time_elapsed", lambda *_: next(ticks))
    options = {**ONLY_RL, "trainer.max_epochs": 50, "trainer.check_val_every_n_epoch": 20, **limit}
    run = small_run(tiny_model, tmp_path, options)
    assert 0 < max(run.metric("train/return")) == max(run.metric("val/return")) < 5


class Reports(RolloutCallback):
    def __init__(self):
        self.playing = []

    def on_progress(self, trainer, activity, done, total):
        if activity == "playing":
            self.playing.append(done / total)


def test_progress_is_reported_turn_by_turn_while_episodes_are_played(tiny_model, tmp_path):
    options = {**ONLY_RL, "trainer.max_epochs": 1, "trainer.callbacks+": f"{__name__}.Reports"}
    shares = small_run(tiny_model, tmp_path, options).callback(Reports).playing
    assert shares == sorted(shares) and (shares[0], shares[-1]) == (0, 1)
    assert len(set(shares)) >= 4


def test_a_run_too_short_for_rl_and_cut_demonstrations_are_warned_of(tiny_model, tmp_path):
    with pytest.warns() as caught:
        small_run(tiny_model, tmp_path, {"trainer.max_epochs": 2, "data.max_turns": 2})
    said = " ".join(str(warning.message) for warning in caught)
    assert "ends the run before any RL" in said
    assert "No demonstration ended with info['success']" in said
    assert "16 of 16 demonstrations were cut at the turn limit" in said
