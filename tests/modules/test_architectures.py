"""Each architecture's training and sampling against transformers' own forward pass."""

import copy

import pytest
import torch
from peft import PeftModel

from datamodules import Turn
from datamodules.sampling import Prompt, SamplingSettings
from modules import LocalSampler
from modules.model import loading
from modules.model.architecture import STATE_MODEL_TYPES, TREE_MODEL_TYPES
from modules.model.backbone import POLICY
from modules.scoring import trunks
from tests.modules.test_samplers import STOPS, assert_logprobs_match, converse, distinct_tokens
from tests.modules.test_scoring import assert_gradient_matches, assert_scores_match, split_attention
from tests.recipe.test_epoch import ON_FORKS
from tests.support import plain
from tests.support.architectures import ARCHITECTURES, WITH_VISION, save_architecture, save_with_vision
from tests.support.models import make_agent, save_tiny_model, tokens_run
from tests.support.runs import slow, small_run

QUICK = ("qwen2", "gpt2", "gemma2", "gemma4_text", "gpt_oss", "qwen3_moe", "lfm2", "qwen3_5_text", "bloom")
EVERY = [name if name in QUICK else slow(name) for name in ARCHITECTURES]


def test_every_type_that_the_docs_name_is_tested():
    assert {ARCHITECTURES[name][0] for name in TREE_MODEL_TYPES} == {"trees"}
    assert {ARCHITECTURES[name][0] for name in STATE_MODEL_TYPES} == {"states"}


@pytest.mark.parametrize("model_type", EVERY)
def test_it_trains_and_samples_as_its_plain_forward_pass_does(tmp_path, monkeypatch, model_type):
    source = save_architecture(tmp_path, model_type)
    agent = make_agent(source, activation_checkpointing=True, micro_batch_tokens=50)
    assert agent.backbone.path == ARCHITECTURES[model_type][0], agent.backbone.why_plain
    split_attention(monkeypatch)
    monkeypatch.setattr(trunks, "MIN_SAVED_TOKENS", 1)
    assert_scores_match(agent)
    assert_gradient_matches(agent)
    assert_logprobs_match(agent, 1e-4)
    if agent.backbone.path != "plain":
        run = tokens_run(agent)
        turns = converse(agent, SamplingSettings(1.0, 6, STOPS), turns=4)
        assert sum(run) <= 1.1 * distinct_tokens(turns)
        assert run.count(5) >= 4  # the five ragged rows decode together, in each turn


@pytest.mark.parametrize("model_type", ["lfm2", slow("qwen3_5_text")])
def test_a_recurrent_model_keeps_its_history_though_the_template_rewrites_each_turns_end(
    tmp_path, model_type
):
    agent = make_agent(save_architecture(tmp_path, model_type))
    run, think, turns = tokens_run(agent), [41, 42], []
    histories = [[50 + row] * (30 + row) for row in range(3)]
    with agent.sampler.session():
        for turn in range(6):
            run.clear()
            prompts = [Prompt(history + think, 10 * turn + row) for row, history in enumerate(histories)]
            samples = agent.sampler.sample(prompts, SamplingSettings(1.0, 3, frozenset()))
            for history, prompt, sample in zip(histories, prompts, samples, strict=True):
                logprobs = torch.tensor(sample.logprobs)
                turns.append(
                    Turn("", "", "", 0, prompt.context_ids, sample.token_ids, sampled_logprobs=logprobs)
                )
                history += [60, *sample.token_ids[1:], *[70 + turn] * 20]
    assert sum(run) == 3 * (23 + 2 + 2)  # the new text, the opening of the think block, and the reply
    for turn in turns:
        torch.testing.assert_close(
            turn.sampled_logprobs, plain.logprobs(agent, POLICY, turn), atol=1e-4, rtol=0
        )


@pytest.mark.filterwarnings("ignore:The sampler's cache of")
@pytest.mark.parametrize(("cache_tokens", "prefill_tokens"), [(60, 2048), (90, 7)])
def test_small_budgets_change_no_recurrent_reply(tmp_path, cache_tokens, prefill_tokens):
    sampler = LocalSampler(cache_tokens, prefill_tokens)
    assert_logprobs_match(make_agent(save_architecture(tmp_path, "lfm2"), sampler=sampler), 1e-4)


def test_a_model_that_the_fast_path_gets_wrong_takes_the_plain_one(tiny_model, monkeypatch):
    monkeypatch.setattr(
        "modules.samplers.local.in_place.StepLayout._attend_by_bags", lambda _, query, *rest: query
    )
    agent = make_agent(tiny_model)
    assert agent.backbone.path == "plain" and "because the fast path's log-probs were" in agent.describe()
    assert_logprobs_match(agent)


def test_rope_that_depends_on_the_batch_gets_plain_rows(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}
    assert "dynamic RoPE" in make_agent(save_tiny_model(tmp_path, rope_parameters=rope)).describe()


@pytest.mark.parametrize("model_type", ["gemma3", *map(slow, sorted(WITH_VISION.keys() - {"gemma3"}))])
@pytest.mark.guard
def test_a_text_model_inside_a_vision_checkpoint_trains_with_no_adapter_on_the_tower(tmp_path, model_type):
    source = save_with_vision(tmp_path / "base", model_type)
    agent = make_agent(source)
    assert agent.backbone.path != "plain", agent.backbone.why_plain
    assert not [
        name for name in agent.state_dict() if "vision" in name or "visual" in name or "modal" in name
    ]
    assert_logprobs_match(agent, 1e-4)
    assert_gradient_matches(agent)
    assert_plain_peft_agrees(agent, source, tmp_path)
    assert small_run(source, tmp_path / "runs", ON_FORKS).metric("policy/grad_norm")[1] > 0


def assert_plain_peft_agrees(agent, source, folder):
    agent.save_adapter(folder / "adapter")
    base = loading.load_base(source, "none", torch.float32, torch.device("cpu"))
    loaded, ids = PeftModel.from_pretrained(base, folder / "adapter"), list(range(30, 50))
    torch.testing.assert_close(loaded(torch.tensor([ids])).logits[0], plain.logits(agent, POLICY, ids))


@pytest.mark.parametrize(
    "model_type", ["qwen3_moe", slow("qwen2_moe"), slow("gemma4_text"), slow("qwen3_5_text")]
)
@pytest.mark.guard
def test_fit_says_which_path_runs_and_what_stayed_unquantised(tmp_path, capsys, model_type):
    source = save_architecture(tmp_path / "base", model_type)
    options = {"model.quantization": "nf4", "model.critic_layers": 1, "trainer.max_epochs": 3}
    run = small_run(source, tmp_path / "runs", options)
    sizes = {True: 0, False: 0}
    for name, weight in run.agent.backbone.causal_lm.named_parameters():
        state = getattr(weight, "quant_state", None)
        sizes[state is None] += 0 if "lora_" in name else state.shape.numel() if state else weight.numel()
    printed = capsys.readouterr().out
    assert "ragged batches with a cache across turns" in printed
    assert f"{sizes[True] / sum(sizes.values()):.0%} of its weights stay unquantised" in printed
    weights = dict(loading.skeleton(loading.load_config(source)).named_parameters())
    experts = sum(weight.numel() for name, weight in weights.items() if ".experts." in name)
    said = f"Its experts, which are {experts / sum(sizes.values()):.0%} of its weights, get no adapter"
    assert said in printed if model_type.endswith("moe") else "experts" not in printed
    assert_plain_peft_agrees(make_agent(source), source, tmp_path)


@pytest.mark.guard
def test_a_checkpoint_with_adapters_on_the_vision_tower_goes_on_without_them(tmp_path, monkeypatch):
    source = save_with_vision(tmp_path / "base", "gemma3")
    with monkeypatch.context() as as_released:
        as_released.setattr("modules.model.backbone.for_text_layers", lambda lora, base: copy.deepcopy(lora))
        old = small_run(source, tmp_path / "old", {"trainer.max_epochs": 3})
        expected = small_run(source, tmp_path / "old", {"ckpt_path": old.checkpoint}).agent.state_dict()
    assert any("vision_tower" in name for name in expected)
    resumed = small_run(source, tmp_path / "new", {"ckpt_path": old.checkpoint}).agent.state_dict()
    assert resumed.keys() == {name for name in expected if "vision_tower" not in name}
    torch.testing.assert_close(resumed, {name: expected[name] for name in resumed})
