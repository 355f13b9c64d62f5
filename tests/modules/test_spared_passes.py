"""Work that an epoch leaves out, because it would change nothing."""

import pytest
import torch
from lightning.pytorch import Callback

from datamodules.episode import turns_of
from datamodules.hooks import RolloutCallback
from datamodules.sampling import SamplingSettings
from modules import Agent
from modules.model.backbone import POLICY
from modules.scoring.scorer import Scorer
from tests.modules.test_learner import scored_rollout
from tests.modules.test_samplers import converse
from tests.recipe.test_epoch import ON_FORKS
from tests.support.models import assert_same_gradient, make_agent, take_gradients, tokens_run
from tests.support.runs import slow, small_run


@pytest.mark.parametrize(
    ("options", "kl_coef", "spares"), [({}, 0, True), ({}, 0.1, False), ({"entropy_coef": 0.1}, 0, False)]
)
@pytest.mark.parametrize("idle", [3, 5])
def test_episodes_with_no_advantage_are_left_out_where_that_is_exact(
    tiny_model, monkeypatch, options, kl_coef, spares, idle
):
    agent = make_agent(tiny_model, **options)
    rollout, run = scored_rollout(agent, drift=0.05), tokens_run(agent)
    for turn in turns_of(rollout.episodes[:idle]):
        turn.loss_advantages = 0.0
    results = []
    for _ in range(2):
        run.clear()
        agent.learner.improve_policy(rollout.episodes, rollout, kl_coef)
        results.append((sum(run), take_gradients(agent, POLICY)))
        monkeypatch.setattr(type(agent.algorithm.loss), "needs_advantages", False)
    (tokens, gradient), (all_tokens, expected) = results
    assert (tokens < all_tokens) == spares
    if spares and idle == 5:
        assert not gradient.any() and not expected.any()
    else:
        assert_same_gradient(gradient, expected)


class SecondRollout(Callback):
    def on_train_batch_end(self, trainer, agent, outputs, batch, batch_idx):
        self.rollout = batch.rollout


class ReadsScores(RolloutCallback):
    def on_rollout_scored(self, trainer, rollout):
        pass


class SetsAdvantages(RolloutCallback):
    def on_rewards_final(self, trainer, rollout):
        pass


@pytest.mark.parametrize(
    ("coef", "readers", "compared"),
    [
        *((0, [], 2), (0.1, [], 16), (0, [ReadsScores], 16)),
        pytest.param(0, [SetsAdvantages], 16, marks=pytest.mark.guard),
    ],
)
@pytest.mark.guard
def test_the_reference_scores_a_sample_unless_its_scores_are_used(
    tiny_model, tmp_path, coef, readers, compared
):
    callbacks = ", ".join(f"{__name__}.{kind.__name__}" for kind in (SecondRollout, *readers))
    options = {"kl.coef": coef, "data.episodes_per_epoch": 16, "trainer.callbacks+": f"[{callbacks}]"}
    run = small_run(tiny_model, tmp_path, ON_FORKS | options | {"data.val_episodes": 0})
    episodes = run.callback(SecondRollout).rollout.episodes
    turns = turns_of(sample := [one for one in episodes if len(one.turns[0].scores.reference_logprobs)])
    kl = sum((turn.scores.logprobs - turn.scores.reference_logprobs).sum() for turn in turns) / len(turns)
    assert len(sample) == compared
    assert kl and run.metric("kl/reference")[1] == pytest.approx(kl.item(), rel=1e-3)


@pytest.mark.guard
def test_in_16_bits_the_local_sampler_spares_the_pass_for_old_logprobs(tiny_model, tmp_path, monkeypatch):
    versions, logprobs = set(), Scorer.logprobs

    def noted(self, adapter, *args):
        versions.update([self.backbone.policy_version] * (adapter == POLICY))
        return logprobs(self, adapter, *args)

    monkeypatch.setattr(Scorer, "logprobs", noted)
    run = small_run(tiny_model, tmp_path, ON_FORKS | {"model.dtype": "bfloat16", "data.val_episodes": 0})
    assert versions == {0} and run.metric("policy/steps")[1] == 2
    assert run.metric("kl/reference")[0] == 0 and run.metric("policy/sampler_gap")[1] > 0


@pytest.mark.parametrize("model", [None, slow("HuggingFaceTB/SmolLM2-135M-Instruct")])
def test_after_a_step_the_samplers_logprobs_give_as_true_a_ratio_as_the_trainers(tiny_model, model):
    agents = [Agent(model or tiny_model, dtype=dtype, critic_layers=1) for dtype in ("bfloat16", "float32")]
    for agent in agents:
        torch.manual_seed(0)
        agent.load_weights(torch.device("cpu"), 256, 40)
    rough, exact = agents
    turns = converse(rough, SamplingSettings(1.0, 12, frozenset()), turns=2, rows=40)

    @torch.no_grad()
    def after_step(agent, size, seed):
        """Adam's first step moves each weight by the rate."""
        signs = torch.Generator().manual_seed(seed)
        for weight in agent.backbone.adapter_parameters(POLICY).values():
            weight += size * torch.randn(weight.shape, generator=signs).sign()
        found = agent.learner.scorer.logprobs(POLICY, turns, 1.0)
        return torch.stack([found[turn].sum() for turn in turns])

    old, new, exact_old, exact_new = (
        after_step(agent, size, 1) for agent in (rough, exact) for size in (0, 5e-5 if model else 1e-3)
    )
    sampled = torch.stack([turn.sampled_logprobs.sum() for turn in turns])
    trainers, samplers = ((new - one - (exact_new - exact_old)).abs().mean() for one in (old, sampled))
    print(f"Error of a log-ratio: {trainers:.3f} with the trainer's, {samplers:.3f} with the sampler's")
    assert 0 < samplers < 1.3 * trainers
