"""Sampler and loss under a schema, against plain transformers masked by a regular expression."""

import warnings
from functools import cache

import pytest
import regex
import torch
from transformers import AutoModelForCausalLM

from datamodules import Turn
from datamodules.chat import Chat
from datamodules.grammar.replies import constraint_of
from datamodules.sampling import Prompt, SamplingSettings
from envs.messages import Observation
from modules.model.backbone import POLICY, REFERENCE
from tests.recipe.test_own_agent import on_program
from tests.support import plain
from tests.support.agents import Price
from tests.support.architectures import save_architecture
from tests.support.models import (
    assert_same_gradient,
    make_agent,
    save_tiny_model,
    take_gradients,
    tiny_tokenizer,
)
from tests.support.operators import RecordedGraph, imitate_a_card
from tests.support.runs import small_run

TEMPERATURE = 0.7
SCHEMA = Price.model_json_schema() | {"additionalProperties": False}
FITTING = regex.compile(r'[ \n]{0,3}\{"is_cheap": ?(true|false), ?"price": ?[0-9]\}<\|im_end\|>')
TEXTS = [tiny_tokenizer().decode([token]) for token in range(len(tiny_tokenizer()))]


@cache
def may_follow(text):
    """The end of a turn is one token, and cannot be spelt out."""
    if text.endswith("}"):
        return torch.tensor([one == "<|im_end|>" for one in TEXTS])
    return torch.tensor([bool(FITTING.fullmatch(text + one, partial=True)) for one in TEXTS])


def distribution(logits, context_ids, reply_ids, is_constrained=True):
    rows = logits[len(context_ids) - 1 : -1] / TEMPERATURE
    if is_constrained:
        texts = ["".join(TEXTS[token] for token in reply_ids[:end]) for end in range(len(reply_ids))]
        rows = rows.masked_fill(~torch.stack(list(map(may_follow, texts))), -torch.inf)
    return torch.distributions.Categorical(logits=rows)


def expected(agent, adapter, turn):
    logits = plain.logits(agent, adapter, turn.context_ids + turn.reply_ids)
    found = distribution(logits, turn.context_ids, turn.reply_ids, bool(turn.masks))
    return found.log_prob(torch.tensor(turn.reply_ids, device=logits.device)), found.entropy()


def sampled(agent):
    """Free replies among constrained ones, and then a batch with none."""
    chat = Chat(agent.tokenizer)
    constraint = constraint_of(chat, Observation([], schema=SCHEMA))
    prompts = [Prompt([50 + row] * 4, row, constraint if row in (1, 2, 4) else None) for row in range(7)]
    settings = SamplingSettings(TEMPERATURE, 40, chat.stop_token_ids | frozenset(range(100, 150)))
    with agent.sampler.session():
        samples = [*agent.sampler.sample(prompts[:5], settings), *agent.sampler.sample(prompts[5:], settings)]
    turns = []
    for prompt, sample in zip(prompts, samples, strict=True):
        assert bool(FITTING.fullmatch(chat.decode(sample.token_ids))) == bool(prompt.constraint)
        turns.append(turn := Turn("", "", "", 0.0, prompt.context_ids, sample.token_ids))
        turn.sampled_logprobs, turn.masks = torch.tensor(sample.logprobs), sample.masks
    return turns


@pytest.mark.parametrize(
    ("model_type", "as_a_card"),
    [
        ("llama", False),
        *(pytest.param(*case, marks=pytest.mark.guard) for case in [("bloom", False), ("lfm2", True)]),
    ],
)
def test_each_way_to_sample_draws_from_the_masked_distribution(tmp_path, monkeypatch, model_type, as_a_card):
    agent = make_agent(save_architecture(tmp_path, model_type))
    if as_a_card:
        agent.sampler._context = 160
        imitate_a_card(monkeypatch)
    with warnings.catch_warnings(action="error", category=UserWarning):
        turns = sampled(agent)
    assert not as_a_card or RecordedGraph.replays > 10
    for turn in turns:
        torch.testing.assert_close(turn.sampled_logprobs, expected(agent, POLICY, turn)[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("entropy_coef", [0, 0.5])
def test_scores_and_their_gradient_are_those_of_the_masked_distribution(
    tiny_model, monkeypatch, entropy_coef
):
    monkeypatch.setattr("modules.scoring.scorer.LOGITS_PER_CHUNK", 7 * len(TEXTS))  # chunks part turns
    agent = make_agent(tiny_model)
    turns, scorer = sampled(agent), agent.learner.scorer
    with torch.no_grad():
        for turn, logprobs in scorer.logprobs(REFERENCE, turns, TEMPERATURE).items():
            torch.testing.assert_close(logprobs, expected(agent, REFERENCE, turn)[0], atol=1e-4, rtol=0)
    total = 0.0
    for scored in scorer.replies(POLICY, turns, TEMPERATURE, bool(entropy_coef)):
        old = torch.cat([turn.sampled_logprobs for turn in scored.turns])
        assert ((scored.logprobs - old).exp() - 1).abs().max() < 1e-4
        (scored.logprobs + entropy_coef * scored.entropies).sum().backward()
        total += scored.entropies.sum().item()
    gradient = take_gradients(agent, POLICY)
    for turn in turns:
        logprobs, entropies = expected(agent, POLICY, turn)
        (logprobs + entropy_coef * entropies).sum().backward()
        total -= entropies.sum().item()
    assert abs(total) < 1e-2
    assert_same_gradient(gradient, take_gradients(agent, POLICY))


@pytest.mark.guard
@pytest.mark.usefixtures("task_cache")
def test_a_run_gives_policy_reference_and_a_wider_teacher_the_samplers_mask(tiny_model, tmp_path):
    policy = AutoModelForCausalLM.from_pretrained(tiny_model)
    teacher = AutoModelForCausalLM.from_pretrained(save_tiny_model(tmp_path / "teacher", hidden_size=32))
    teacher.resize_token_embeddings(len(TEXTS) + 70)
    teacher.save_pretrained(tmp_path / "teacher")
    options = on_program(tmp_path) | {"model.teacher": str(tmp_path / "teacher"), "data.val_episodes": 0}
    options["data.env"]["init_args"]["run"] = "tests.support.agents.priced"
    options |= {"data.max_reply_tokens": 40, "data.temperature": TEMPERATURE, "data.save_token_ids": True}
    options |= {
        "trainer.max_epochs": 1,
        "data.episodes_per_epoch": 4,
        "kl.coef": 1.0,
        "kl.placement": "reward",
    }
    run = small_run(tiny_model, tmp_path, options)
    assert run.metric("policy/grad_norm")[0] > 0 and abs(run.metric("policy/approx_kl")[0]) < 1e-8
    for episode in run.episodes("train-0000"):
        turn = episode["turns"][0]
        ids, reply = turn["context_ids"] + turn["reply_ids"], torch.tensor(turn["reply_ids"])
        for model, name in ((policy, "logprob"), (teacher, "teacher_logprob")):
            logits = model(torch.tensor([ids])).logits[0, :, : len(TEXTS)]
            found = distribution(logits, turn["context_ids"], turn["reply_ids"]).log_prob(reply)
            assert turn[name] == pytest.approx(found.sum().item(), abs=1e-3)
        assert episode["end"] == "terminated" and abs(turn["kl_penalty"]) < 1e-3  # it is its reference still
