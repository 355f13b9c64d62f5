import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from modules.algorithm.estimators import gae, gigpo, grpo, monte_carlo, rloo, standardise

numbers = st.floats(-5, 5, width=32)
fractions = st.floats(0, 1)
steps = st.lists(st.tuples(numbers, numbers), min_size=1, max_size=12)


def test_gae_by_hand():
    # δ = (0 + 0.9·0.4 - 0.5, 1 + 0.9·0.8 - 0.4, 2 - 0.8) = (-0.14, 1.32, 1.2), and γλ = 0.45.
    advantages = gae(torch.tensor([0.0, 1.0, 2.0]), torch.tensor([0.5, 0.4, 0.8]), gamma=0.9, lam=0.5)
    assert advantages.tolist() == pytest.approx([0.697, 1.86, 1.2])


def test_gae_by_hand_with_a_value_after_the_last_step():
    # The last δ gains 0.9·2.
    advantages = gae(torch.tensor([0.0, 1.0, 2.0]), torch.tensor([0.5, 0.4, 0.8]), 0.9, 0.5, final_value=2.0)
    assert advantages.tolist() == pytest.approx([1.0615, 2.67, 3.0])


@given(steps, fractions, fractions)
def test_gae_is_the_weighted_mean_of_n_step_advantages(steps, gamma, lam):
    rewards, values = zip(*steps, strict=True)
    after = [*values, 0.0]

    def n_step(start, n):
        earned = sum(gamma**k * rewards[start + k] for k in range(n))
        return earned + gamma**n * after[start + n] - values[start]

    expected = []
    for start in range(len(steps)):
        left = len(steps) - start
        short = sum((1 - lam) * lam ** (n - 1) * n_step(start, n) for n in range(1, left))
        expected.append(short + lam ** (left - 1) * n_step(start, left))
    assert gae(torch.tensor(rewards), torch.tensor(values), gamma, lam).tolist() == pytest.approx(
        expected, abs=1e-4
    )


def test_standardise_uses_the_sample_deviation():
    assert standardise(torch.tensor([1.0, 2.0, 3.0])).tolist() == pytest.approx([-1, 0, 1], abs=1e-5)


def test_monte_carlo_by_hand():
    # Returns to go: 1 + 0.5·4 = 3, then 2 + 0.5·4 = 4 with the final value.
    advantages = monte_carlo(torch.tensor([1.0, 2.0]), torch.tensor([0.5, 1.0]), gamma=0.5, final_value=4.0)
    assert advantages.tolist() == [2.5, 3.0]


def test_grpo_by_hand():
    returns = torch.tensor([0.0, 0.0, 0.0, 4.0])  # mean 1, sample deviation 2
    assert grpo(returns).tolist() == pytest.approx([-0.5, -0.5, -0.5, 1.5], abs=1e-5)
    assert grpo(returns, divide_by_std=False).tolist() == [-1, -1, -1, 3]


@given(st.lists(numbers, min_size=2, max_size=16))
def test_rloo_subtracts_the_mean_of_the_others(returns):
    others = [(sum(returns) - own) / (len(returns) - 1) for own in returns]
    expected = [own - mean for own, mean in zip(returns, others, strict=True)]
    assert rloo(torch.tensor(returns, dtype=torch.float64)).tolist() == pytest.approx(expected, abs=1e-8)


def test_gigpo_by_hand():
    rewards = [torch.tensor([0.0, 0.0, 4.0]), torch.tensor([0.0, 0.0])]
    # Returns are 4 and 0, so ±2. To go: (1, 2, 4) and (0, 0). "a" has 1, 2 and 0; "b" and "c" are alone.
    states = [["a", "a", "b"], ["a", "c"]]
    advantages = gigpo(rewards, states, gamma=0.5, step_weight=0.5, divide_by_std=False)
    assert [episode.tolist() for episode in advantages] == [[2.0, 2.5, 2.0], [-2.5, -2.0]]
    # Their sample deviations are √8 and 1.
    whole, advantages = 0.5**0.5, torch.cat(gigpo(rewards, states, gamma=0.5))
    assert advantages.tolist() == pytest.approx([whole, whole + 1, whole, -whole - 1, -whole], abs=1e-5)


@pytest.mark.parametrize("estimator", [grpo, rloo, standardise])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("count", [1, 8])
def test_equal_returns_give_exactly_zero(estimator, dtype, count):
    assert estimator(torch.full((count,), 0.35, dtype=dtype)).tolist() == [0.0] * count


def test_sums_that_differ_only_by_rounding_are_equal():
    assert 0.1 + 0.2 + 0.3 != 0.3 + 0.2 + 0.1
    assert grpo(torch.tensor([0.1 + 0.2 + 0.3, 0.3 + 0.2 + 0.1], dtype=torch.float64)).tolist() == [0, 0]


@given(st.floats(-1e6, 1e6, width=32))
def test_one_outlier_among_eight_stays_bounded(other):
    assert grpo(torch.tensor([0.35] * 7 + [other])).abs().max() <= 7 / 8**0.5 + 1e-5
