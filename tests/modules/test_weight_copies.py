"""A rollout's 16-bit copies, with a bitsandbytes that dequantises the MLP's first layers from 8 rows."""

import weakref
from collections import Counter

import pytest
import torch
from bitsandbytes.nn import Linear4bit

from benchmarks.shapes import config_of
from datamodules.sampling import Prompt, SamplingSettings
from modules import Agent, LocalSampler
from modules.memory import estimate_memory
from modules.samplers.local.weight_copies import plan_copies
from tests.support.models import make_agent
from tests.support.operators import imitate_a_card

WIDE_BYTES = 64 * 128 * 4


@pytest.fixture
def products(monkeypatch):
    """Those that bitsandbytes works out, by their rows and their layer's width."""
    forward, counts = Linear4bit.forward, Counter()

    def counting(layer, inputs):
        counts[len(inputs), layer.out_features] += 1
        return forward(layer, inputs)

    def memory_stats(device):
        made = sum(count for (rows, width), count in counts.items() if rows >= 8 and width == 128)
        return {"allocated_bytes.all.allocated": made * WIDE_BYTES}

    imitate_a_card(monkeypatch)
    monkeypatch.setattr(Linear4bit, "forward", counting)
    monkeypatch.setattr(torch.cuda, "memory_stats", memory_stats)
    return counts


def agent_with(source, free_gib):
    return make_agent(source, quantization="nf4", free_gib=free_gib, sampler=LocalSampler(cuda_graphs=False))


def sample(agent, rows):
    prompts = [Prompt([50 + row], row) for row in range(rows)]
    return agent.sampler.sample(prompts, SamplingSettings(1.0, 3, frozenset()))


def test_a_large_card_copies_only_what_would_be_dequantised_and_only_for_the_rollout(tiny_model, products):
    small, large = agent_with(tiny_model, 15), agent_with(tiny_model, 16)
    assert "copies of 4 layers" in large.describe() and "copies" not in small.describe()
    expected = sample(small, 8)
    products.clear()
    with large.sampler.session():
        for actual, plain in zip(sample(large, 8), expected, strict=True):
            assert actual.token_ids == plain.token_ids
            assert actual.logprobs == pytest.approx(plain.logprobs, abs=1e-5)
        sample(large, 4)
        copies = [weakref.ref(weight) for _, weight in large.sampler._copies.values()]
    assert not products[8, 128] and products[8, 64] and products[4, 128]
    assert [copy() for copy in copies] == [None] * 4
    assert len(plan_copies(large.backbone, [8], 3 * WIDE_BYTES)) == 3


def test_the_copies_are_the_first_to_go_when_memory_runs_out(tiny_model, products):
    agent = agent_with(tiny_model, 16)
    capacity = agent.sampler.capacity

    def allocate(*_):
        if agent.sampler.copied_layers:
            raise torch.OutOfMemoryError

    agent.backbone.causal_lm.get_input_embeddings().register_forward_pre_hook(allocate)
    with pytest.warns(UserWarning, match="without 16-bit copies"):
        assert len(sample(agent, 8)) == 8
    assert agent.sampler.capacity == capacity


def test_the_estimate_counts_them_from_24_gb():
    config = config_of("qwen3-1.7b-shape", num_hidden_layers=2)
    options, card = Agent("unread", dtype="bfloat16").options, torch.device("cuda")
    unknown, small, large = (
        estimate_memory(config, options, True, 4096, 32, card, gib).rollout for gib in (None, 16, 24)
    )
    assert unknown == small == large - 2 * 2 * 2048 * (2 * 2048 + 2 * 1024 + 3 * 6144)
