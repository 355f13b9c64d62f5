"""The speed benchmark's two trainers, at a size that takes seconds. Nothing is timed."""

from dataclasses import replace

import pytest
import torch

from benchmarks.shapes import config_of, tokenizer_for_workloads
from benchmarks.speed import limits, ours, peer
from benchmarks.speed.agreement import GRADIENT_TOLERANCE, gradient_gap
from benchmarks.workloads import Workload
from modules.model.random_model import save_random_model


@pytest.fixture(scope="module")
def setup(tmp_path_factory):
    folder = tmp_path_factory.mktemp("speed")
    config = config_of("small-shape", num_hidden_layers=2, initializer_range=0.1)
    save_random_model(folder / "model", config, tokenizer_for_workloads())
    # KL's weight is far above any real one, so that its share of the gradient shows.
    model = str(folder / "model")
    return ours.Setup(model, torch.float32, Workload(turns=5), 1, 4096, folder / "adapters", kl_coef=30.0)


@pytest.fixture(scope="module")
def grpo(setup):
    return ours.run(setup, critic_layers=0)


def test_the_workload_has_the_stated_lengths(grpo):
    assert len({episode.total_reward for episode in grpo.episodes}) == 16
    for episode in grpo.episodes:
        assert [len(turn.context_ids) for turn in episode.turns] == [200, 268, 336, 404, 472]
        assert episode.reply_tokens == 40


@pytest.mark.guard
def test_trls_grpo_gradient_is_ours(setup, grpo):
    assert all(gradient.any() for gradient in grpo.gradient.values())
    assert gradient_gap(grpo, peer.run(setup, grpo.episodes, batch_size=4)) < GRADIENT_TOLERANCE
    without_kl = peer.run(replace(setup, kl_coef=1e-9), grpo.episodes, batch_size=4)
    assert gradient_gap(grpo, without_kl) > GRADIENT_TOLERANCE


@pytest.mark.parametrize("turns", [5, 15])
@pytest.mark.guard
def test_no_pass_handles_a_tenth_more_than_the_distinct_tokens(setup, turns):
    cost = ours.run(replace(setup, workload=Workload(turns)), critic_layers=1)
    assert len(cost.tokens) >= 5
    for (_, adapter), tokens in cost.tokens.items():
        assert 1 <= tokens / limits.distinct_tokens(cost.episodes, adapter) <= 1.1
