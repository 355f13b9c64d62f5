"""The leaner LoRA layers against peft's own."""

import pytest
import torch
from torch.testing import assert_close

from datamodules.episode import turns_of
from modules.model.backbone import POLICY
from tests.support import plain
from tests.support.models import assert_same_gradient, make_agent, random_episodes, take_gradients

ALL_WEIGHTS_BYTES = 2 * (2 * 64 * 64 + 2 * 64 * 32 + 3 * 64 * 128) * 4


def copied_bytes(agent):
    return sum(buffer.nbytes for name, buffer in agent.named_buffers() if name.endswith("dequantized"))


@pytest.mark.parametrize("share", [0, 0.5, 1])
def test_dequantised_copies_keep_to_their_budget_and_change_nothing(tiny_model, share):
    budget = share * ALL_WEIGHTS_BYTES
    agent = make_agent(tiny_model, quantization="nf4", dequantized_gib=budget / 2**30)
    assert copied_bytes(agent) == budget
    assert not any("dequantized" in name for name in agent.state_dict())
    (scored,) = agent.learner.scorer.replies(POLICY, turns_of(random_episodes()), 1.0)
    scored.logprobs.sum().backward()
    gradient = take_gradients(agent, POLICY)
    expected = torch.cat([plain.logprobs(agent, POLICY, turn) for turn in scored.turns])
    expected.sum().backward()
    assert_close(scored.logprobs, expected, atol=2e-5, rtol=0)
    assert_same_gradient(gradient, take_gradients(agent, POLICY))


@torch.no_grad()
def test_the_model_still_serves_pefts_and_transformers_own_calls(tiny_model):
    agent = make_agent(tiny_model)
    model, ids = agent.backbone.model, torch.tensor([[5, 6, 7, 8]])
    inputs = {"input_ids": ids, "attention_mask": torch.tensor([[0, 1, 1, 1]])}
    with plain.unpatched(agent):
        adapted = model(**inputs).logits[:, 1:]
        with model.disable_adapter():
            bare = model(**inputs).logits[:, 1:]
    assert (adapted - bare).abs().max() > 0.01
    assert_close(model(**inputs).logits[:, 1:], adapted)
    with model.disable_adapter():
        assert_close(model(**inputs).logits[:, 1:], bare)
    model.merge_adapter([POLICY])
    assert_close(model(**inputs).logits[:, 1:], adapted)
