from types import SimpleNamespace

import pytest
import torch

from datamodules import Episode, Rollout, Turn
from envs import UserError
from modules.model.backbone import REFERENCE, Backbone
from modules.training.metrics import EpochMetrics
from recipe.callbacks import KL
from tests.support.runs import small_run


def score(callback, *log_ratios):
    """An RL rollout with one turn for each list of the policy's log-probs minus the reference's."""
    turns = [Turn("", "", "", 0.0, [1], [2] * len(turn)) for turn in log_ratios]
    for turn, log_ratio in zip(turns, log_ratios, strict=True):
        turn.reference_logprobs = torch.full((len(log_ratio),), -30.0)
        turn.old_logprobs = turn.reference_logprobs + torch.tensor(log_ratio)
    rollout, metrics = Rollout([Episode("task", 0, turns)]), EpochMetrics()
    trainer = SimpleNamespace(lightning_module=SimpleNamespace(metrics=metrics), current_epoch=3)
    callback.on_rollout_scored(trainer, rollout)
    return rollout, metrics.compute()


@pytest.mark.parametrize(
    ("placement", "penalties", "loss_coef"), [("reward", [0.3, -0.1], 0.0), ("loss", [0.0, 0.0], 0.1)]
)
def test_the_penalty_goes_to_one_place(placement, penalties, loss_coef):
    rollout, metrics = score(KL(coef=0.1, placement=placement), [1.0, 2.0], [-1.0])
    assert [turn.kl_penalties.sum().item() for turn in rollout.episodes[0].turns] == pytest.approx(penalties)
    assert rollout.kl_loss_coef == loss_coef
    assert metrics["kl/reference"] == pytest.approx(1.0)


@pytest.mark.parametrize(
    ("target", "kl", "coef"),
    [(None, 5.0, 0.1), (1.0, 5.0, 0.12), (1.0, 1.125, 0.1125), (1.0, 1.0, 0.1), (1.0, -2.0, 0.08)],
)
def test_the_coefficient_follows_the_target_by_at_most_a_fifth(target, kl, coef):
    callback = KL(coef=0.1, target=target)
    score(callback, [kl])
    assert callback.coef == pytest.approx(coef)


def test_runaway_kl_gets_a_warning_that_says_what_to_try(recwarn):
    score(KL(warn_above=10), [9.0])
    assert not recwarn
    with pytest.warns(UserWarning, match=r"KL is running away: 11 nats a turn in epoch 3.*model\.lr"):
        score(KL(warn_above=10), [11.0])


@pytest.mark.guard
def test_untracked_kl_saves_the_reference_pass_and_changes_no_update(tiny_model, tmp_path, monkeypatch):
    used, activate = set(), Backbone.activate
    monkeypatch.setattr(Backbone, "activate", lambda self, name: (used.add(name), activate(self, name)))
    untracked = small_run(tiny_model, tmp_path, {"kl.coef": 0, "kl.track": False})
    assert REFERENCE not in used and not untracked.metric("kl/reference")
    tracked = small_run(tiny_model, tmp_path, {"kl.coef": 0})
    assert REFERENCE in used and tracked.metric("kl/reference")
    torch.testing.assert_close(untracked.agent.state_dict(), tracked.agent.state_dict(), atol=0, rtol=0)


def test_a_penalty_needs_tracking():
    with pytest.raises(UserError, match=r"Set kl\.coef=0"):
        KL(coef=0.1, track=False)
