"""Packed passes against one plain row a turn."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from datamodules.episode import turns_of
from modules.model import attention
from modules.model.architecture import TREE_MODEL_TYPES
from modules.model.backbone import CRITIC, POLICY, REFERENCE
from modules.training import scoring
from tests.support import plain
from tests.support.models import (
    assert_same_gradient,
    make_agent,
    random_episodes,
    save_tiny_model,
    take_gradients,
)

PLAIN_ROW_MODELS = {
    "sliding window": ("mistral", {"sliding_window": 4}),
    "some sliding layers, capped logits": ("gemma2", {"sliding_window": 4, "final_logit_softcapping": 2.0}),
    "convolution": ("lfm2", {"layer_types": ["conv", "full_attention"]}),
}
TREE_SHAPES = {"mistral": {"sliding_window": None}, "granite": {"logits_scaling": 4.0}}


def split_attention(monkeypatch):
    """Cuts branches into pieces, and spreads those over several rectangles, as real lengths do."""
    monkeypatch.setattr(attention, "piece_tokens", lambda config: 4)
    monkeypatch.setattr(attention, "MAX_PADDING", 30)


def assert_scores_match(agent, adapter=POLICY, temperature=0.6):
    turns, seen = turns_of(random_episodes()), []
    for scored in agent.learner.scorer.replies(adapter, turns, temperature):
        rows = [plain.distributions(agent, adapter, turn, temperature) for turn in scored.turns]
        expected = [plain.logprobs(agent, adapter, turn, temperature) for turn in scored.turns]
        assert_close(scored.logprobs, torch.cat(expected), atol=2e-5, rtol=0)
        assert_close(scored.entropies, torch.cat([row.entropy() for row in rows]), atol=2e-5, rtol=0)
        seen += scored.turns
    assert sorted(map(id, seen)) == sorted(map(id, turns))
    for level in ("turn", "token"):
        for packed, values in agent.learner.scorer.values(agent.value_head, turns, level):
            expected = [plain.values(agent, turn, level) for turn in packed]
            assert_close(values, torch.cat(expected), atol=2e-5, rtol=0)


@pytest.mark.parametrize("quantization", ["none", "nf4"])
@pytest.mark.parametrize("budget", [1, 40, 1000])
@pytest.mark.parametrize("adapter", [POLICY, REFERENCE])
def test_packed_scores_equal_plain_rows(tiny_model, quantization, budget, adapter):
    assert_scores_match(make_agent(tiny_model, quantization=quantization, micro_batch_tokens=budget), adapter)


def test_single_rows_on_a_card_without_a_flash_kernel(tiny_model, monkeypatch):
    monkeypatch.setattr(scoring, "has_flash_kernel", lambda *_: False)
    split_attention(monkeypatch)
    assert_scores_match(make_agent(tiny_model, micro_batch_tokens=1))


@pytest.mark.parametrize("model_type", TREE_MODEL_TYPES)
def test_every_architecture_that_gets_trees(tmp_path, monkeypatch, model_type):
    agent = make_agent(save_tiny_model(tmp_path, model_type, **TREE_SHAPES.get(model_type, {})))
    assert agent.backbone.serves_trees
    assert_scores_match(agent)
    split_attention(monkeypatch)
    assert_scores_match(agent)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("model_type", ["llama", "qwen2", "gpt2"])
def test_a_pack_gives_the_plain_gradient(tmp_path, monkeypatch, model_type, checkpointing):
    agent = make_agent(save_tiny_model(tmp_path, model_type), activation_checkpointing=checkpointing)
    turns = turns_of(random_episodes())
    split_attention(monkeypatch)
    (scored,) = agent.learner.scorer.replies(POLICY, turns, 0.6)
    scored.logprobs.sum().backward()
    packed = take_gradients(agent, POLICY)
    sum(plain.logprobs(agent, POLICY, turn, 0.6).sum() for turn in turns).backward()
    assert_same_gradient(packed, take_gradients(agent, POLICY))


@pytest.mark.parametrize("kind", PLAIN_ROW_MODELS)
def test_other_architectures_get_plain_rows(tmp_path, kind):
    model_type, shape = PLAIN_ROW_MODELS[kind]
    agent = make_agent(save_tiny_model(tmp_path, model_type, **shape))
    assert not agent.backbone.serves_trees
    assert_scores_match(agent)


@pytest.mark.parametrize("critic_layers", [None, 1])
def test_a_value_cannot_see_the_reply(tiny_model, critic_layers):
    agent = make_agent(tiny_model, critic_layers=critic_layers)
    turn = random_episodes()[0].turns[0]

    def value(turn, level):
        ((_, values),) = agent.learner.scorer.values(agent.value_head, [turn], level)
        return values[0].item()

    for level in ("turn", "token"):
        assert value(replace(turn, reply_ids=[7, 8, 9]), level) == pytest.approx(
            value(turn, "turn"), abs=1e-6
        )
    other_context = replace(turn, context_ids=[*turn.context_ids[:-1], 7])
    assert abs(value(other_context, "turn") - value(turn, "turn")) > 1e-3


def test_a_shallow_critic_equals_a_model_cut_to_its_first_blocks(tiny_model):
    agent, turns = make_agent(tiny_model, critic_layers=1), turns_of(random_episodes())
    assert not any(".layers.1." in name for name in agent.backbone.adapter_parameters(CRITIC))
    ((packed, values),) = agent.learner.scorer.values(agent.value_head, turns, "turn")
    del agent.backbone.causal_lm.model.layers[1]
    assert_close(values, torch.cat([plain.values(agent, turn) for turn in packed]), atol=2e-5, rtol=0)


def test_p21_logits_exist_only_at_replies_and_in_chunks(tiny_model, monkeypatch):
    agent, turns = make_agent(tiny_model), turns_of(random_episodes())
    monkeypatch.setattr(scoring, "LOGITS_PER_CHUNK", 3 * agent.backbone.config.vocab_size)
    rows = []
    agent.backbone.causal_lm.lm_head.register_forward_hook(lambda _, inputs, __: rows.append(len(inputs[0])))

    list(agent.learner.scorer.values(agent.value_head, turns, "token"))
    assert rows == []
    (scored,) = agent.learner.scorer.replies(POLICY, turns, 0.6)
    assert sum(rows) == sum(len(turn.reply_ids) for turn in turns)
    scored.logprobs.sum().backward()
    assert max(rows) == 3

    chunked = take_gradients(agent, POLICY)
    sum(plain.logprobs(agent, POLICY, turn, 0.6).sum() for turn in turns).backward()
    assert_same_gradient(chunked, take_gradients(agent, POLICY))
