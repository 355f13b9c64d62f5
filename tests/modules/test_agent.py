import pytest
import torch
from bitsandbytes.functional import dequantize_4bit
from bitsandbytes.nn import Linear4bit
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, LlamaConfig

from datamodules.episode import turns_of
from envs import UserError
from modules import Agent
from modules.model.backbone import CRITIC, POLICY, REFERENCE
from modules.model.loading import compute_dtype
from tests.support import plain
from tests.support.models import (
    assert_same_gradient,
    make_agent,
    random_episodes,
    save_tiny_model,
    take_gradients,
)
from tests.support.runs import small_run

TOKENS = list(range(30, 50))


@pytest.mark.parametrize("quantization", ["none", "nf4"])
def test_plain_peft_gives_the_same_logits_from_the_saved_adapter(tiny_model, tmp_path, quantization):
    agent = make_agent(tiny_model, quantization=quantization)
    agent.backbone.activate(CRITIC)
    agent.save_adapter(tmp_path)
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    options = {"quantization_config": nf4, "device_map": "cpu"} if quantization == "nf4" else {}
    loaded = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny_model, **options), tmp_path)
    loaded.train()  # in eval mode, bitsandbytes switches to bfloat16 on some CPUs
    logits = loaded(torch.tensor([TOKENS])).logits[0]
    torch.testing.assert_close(logits, plain.logits(agent, POLICY, TOKENS))
    assert (logits - plain.logits(agent, REFERENCE, TOKENS)).abs().max() > 0.1
    assert len(load_file(tmp_path / "adapter_model.safetensors")) == len(
        agent.backbone.adapter_parameters(POLICY)
    )
    assert not any(path.is_dir() for path in tmp_path.iterdir())
    assert AutoTokenizer.from_pretrained(tmp_path).chat_template == agent.tokenizer.chat_template


def test_a_starting_adapter_is_both_policy_and_reference(tiny_model, tmp_path):
    first = make_agent(tiny_model, lora_rank=2, lora_targets=["q_proj", "up_proj"])
    first.save_adapter(tmp_path)
    agent = Agent(tiny_model, quantization="none", adapter=str(tmp_path))
    agent.load_weights(torch.device("cpu"))
    for adapter in (POLICY, REFERENCE):
        assert torch.equal(plain.logits(agent, adapter, TOKENS), plain.logits(first, POLICY, TOKENS))


@pytest.mark.parametrize("shape", [{"hidden_size": 32}, {"num_hidden_layers": 3}, {"num_hidden_layers": 1}])
def test_an_adapter_of_another_model_is_refused(tiny_model, tmp_path, shape):
    other = make_agent(save_tiny_model(tmp_path / "other", **shape), lora_targets=["q_proj"])
    other.save_adapter(tmp_path / "adapter")
    with pytest.raises(UserError, match=r"model\.adapter="):
        make_agent(tiny_model, adapter=str(tmp_path / "adapter"))


def test_the_base_is_nf4_and_what_trains_is_float32(tiny_model):
    agent = make_agent(tiny_model, quantization="nf4", dtype="bfloat16")
    layers = [layer for layer in agent.modules() if isinstance(layer, Linear4bit)]
    assert len(layers) == 14
    assert {(layer.weight.quant_type, layer.weight.quant_state.nested) for layer in layers} == {("nf4", True)}
    assert agent.backbone.causal_lm.lm_head.weight.dtype == torch.bfloat16
    trained = [weight for one in agent.configure_optimizers() for weight in one.param_groups[0]["params"]]
    assert {weight.dtype for weight in trained} == {torch.float32}


@pytest.mark.parametrize(("native", "dtype"), [(True, torch.bfloat16), (False, torch.float16)])
def test_bfloat16_is_chosen_only_on_a_card_that_really_has_it(monkeypatch, native, dtype):
    monkeypatch.setattr(
        torch.cuda, "is_bf16_supported", lambda including_emulation=True: native or including_emulation
    )
    assert compute_dtype("auto", torch.device("cuda"), LlamaConfig()) == dtype


@pytest.mark.parametrize(
    ("native", "width", "dtype"),
    [(True, 576, torch.bfloat16), (False, 576, torch.float32), (True, 128, torch.float32)],
)
def test_a_cpu_gets_bfloat16_only_where_that_is_faster(monkeypatch, native, width, dtype):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": native})
    assert compute_dtype("auto", torch.device("cpu"), LlamaConfig(hidden_size=width)) == dtype


def test_saved_weights_give_the_same_values_and_a_missing_head_is_an_error(tiny_model):
    saved, turn = make_agent(tiny_model), random_episodes()[0].turns[0]
    agent = Agent(tiny_model, quantization="none", lora_rank=4)
    agent.load_weights(torch.device("cpu"))
    headless = {name: weight for name, weight in saved.state_dict().items() if "value_head" not in name}
    with pytest.raises(UserError, match="lacks value_head"):
        agent.load_state_dict(headless)
    assert not torch.equal(plain.values(agent, turn), plain.values(saved, turn))
    agent.load_state_dict(saved.state_dict())
    assert torch.equal(plain.values(agent, turn), plain.values(saved, turn))


def test_after_a_validation_the_gradient_is_that_of_the_dequantised_model(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)  # other CPUs hide the trap
    quantised = make_agent(tiny_model, quantization="nf4")
    exact, episodes = make_agent(tiny_model), random_episodes()
    for name, layer in quantised.backbone.named_modules():
        if isinstance(layer, Linear4bit):
            weight = dequantize_4bit(layer.weight.data, layer.weight.quant_state)
            exact.backbone.get_submodule(name).weight.data.copy_(weight)
    agent = small_run(tiny_model, tmp_path, {"model.quantization": "nf4"}, "validate").agent
    agent.load_state_dict(exact.state_dict())
    agent.learner.imitate(episodes)
    (-torch.cat([plain.logprobs(exact, POLICY, turn) for turn in turns_of(episodes)]).mean()).backward()
    assert_same_gradient(take_gradients(agent, POLICY), take_gradients(exact, POLICY))
