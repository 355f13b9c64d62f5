import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from modules.algorithm.objectives import (
    clipped_surrogate,
    clipped_value_losses,
    importance_weights,
    k3,
    reinforce,
    sum_by_turn,
    value_losses,
)


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "gradient", "clipped"),
    [
        (1.1, 2.0, -2.2, -2.2, False),
        (1.5, 2.0, -2.4, 0.0, True),  # far enough in the right direction
        (0.5, 2.0, -1.0, -1.0, True),  # in the wrong direction, so still pulled back
        (0.5, -2.0, 1.6, 0.0, True),
        (1.5, -2.0, 3.0, 3.0, True),
    ],
)
def test_clipped_loss_by_hand(ratio, advantage, loss, gradient, clipped):
    log_ratio = torch.tensor([math.log(ratio)], requires_grad=True)
    losses, outside = clipped_surrogate(log_ratio, torch.tensor([advantage]), clip=0.2)
    losses.backward()
    assert losses.item() == pytest.approx(loss)
    assert log_ratio.grad.item() == pytest.approx(gradient)
    assert outside.item() == clipped


def test_a_turn_is_clipped_though_none_of_its_tokens_would_be():
    log_ratios = torch.tensor([1.1, 1.1, 1.1, 0.9]).log()
    losses, _ = clipped_surrogate(sum_by_turn(log_ratios, [3, 1]), torch.ones(2), clip=0.2)
    assert losses.tolist() == pytest.approx([-1.2, -0.9])


def test_value_loss_by_hand():
    assert value_losses(torch.tensor([1.0, -1.0]), torch.tensor([0.5, 2.0])).tolist() == [0.125, 4.5]


@pytest.mark.parametrize(
    ("value", "loss", "gradient"),
    [(0.1, 0.405, -0.9), (0.5, 0.32, 0.0), (-1.0, 2.0, -2.0), (3.0, 2.0, 2.0)],
    ids=["within", "far enough", "the wrong way", "overshot"],
)
def test_clipped_value_loss_by_hand(value, loss, gradient):
    value = torch.tensor([value], requires_grad=True)
    losses = clipped_value_losses(value, old_values=torch.zeros(1), targets=torch.ones(1), clip=0.2)
    losses.backward()
    assert (losses.item(), value.grad.item()) == pytest.approx((loss, gradient))


@given(st.lists(st.tuples(st.floats(-50, 0), st.floats(-5, 5)), min_size=1, max_size=8), st.floats(0.01, 1))
def test_ppos_first_gradient_is_reinforces(units, clip):
    logprobs, advantages = torch.tensor(units).T
    logprobs.requires_grad_()
    losses, _ = clipped_surrogate(logprobs - logprobs.detach(), advantages, clip)
    [ppo] = torch.autograd.grad(losses.sum(), logprobs)
    [plain] = torch.autograd.grad(reinforce(logprobs, advantages).sum(), logprobs)
    assert ppo.tolist() == pytest.approx(plain.tolist())


@given(st.lists(st.tuples(st.floats(-3, 3), st.floats(-3, 3)), min_size=2, max_size=6))
def test_each_placement_has_its_documented_value_and_gradient(logit_pairs):
    logits, reference_logits = torch.tensor(logit_pairs, dtype=torch.float64).T
    logits.requires_grad_()
    policy = torch.distributions.Categorical(logits=logits)
    reference = torch.distributions.Categorical(logits=reference_logits)
    from_policy = torch.distributions.kl_divergence(policy, reference)
    from_reference = torch.distributions.kl_divergence(reference, policy)

    def expected(per_token):
        return (policy.probs.detach() * per_token).sum()

    def gradient(loss):
        return torch.autograd.grad(loss, logits, retain_graph=True)[0].tolist()

    in_loss = expected(k3(reference.logits - policy.logits))
    assert in_loss.item() == pytest.approx(from_policy.item(), abs=1e-9)
    assert gradient(in_loss) == pytest.approx(gradient(from_reference), abs=1e-9)
    in_reward = expected(reinforce(policy.logits, (reference.logits - policy.logits).detach()))
    assert gradient(in_reward) == pytest.approx(gradient(from_policy), abs=1e-9)


@given(st.lists(st.tuples(*[st.floats(-3, 3)] * 3), min_size=2, max_size=6))
def test_uncapped_importance_weights_turn_the_samplers_mean_into_the_trainers(outcomes):
    trainer, sampler, payoffs = torch.tensor(outcomes, dtype=torch.float64).T
    trainer, sampler = trainer.log_softmax(0), sampler.log_softmax(0)
    weights = importance_weights(trainer - sampler, cap=1e9)
    torch.testing.assert_close((sampler.exp() * weights) @ payoffs, trainer.exp() @ payoffs)
    assert importance_weights(1e3 * (trainer - sampler), cap=2.0).max() <= 2 + 1e-12
