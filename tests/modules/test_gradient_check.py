"""The check before training, against backward passes that are planted wrong."""

import warnings

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.models.llama import modeling_llama

from envs import UserError
from modules import Agent
from modules.checks.gradient import TOLERANCES, check_gradient
from recipe.cli import main
from tests.support.architectures import ARCHITECTURES, save_architecture
from tests.support.models import make_agent, save_tiny_model
from tests.support.operators import QuickHalfProducts
from tests.support.runs import slow, small_run_args

DTYPES = pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])


def with_identity_backward(result, source):
    return result.detach() + (source - source.detach())


def plant_in_rope(monkeypatch):
    rotate = modeling_llama.apply_rotary_pos_emb

    def planted(query, key, *args):
        return tuple(map(with_identity_backward, rotate(query, key, *args), (query, key)))

    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", planted)


def plant_in_norm(monkeypatch):
    norm = modeling_llama.LlamaRMSNorm.forward
    monkeypatch.setattr(
        modeling_llama.LlamaRMSNorm, "forward", lambda self, x: with_identity_backward(norm(self, x), x)
    )


def plant_in_activation(monkeypatch):
    silu = torch.nn.functional.silu
    monkeypatch.setattr(torch.nn.functional, "silu", lambda x, **_: with_identity_backward(silu(x), x))


def cut_the_base(monkeypatch):
    """As bitsandbytes does once it has repacked a layer."""
    from bitsandbytes.nn import Linear4bit

    forward = Linear4bit.forward
    monkeypatch.setattr(Linear4bit, "forward", lambda self, x: forward(self, x.detach()))


def new_agent(source, dtype):
    agent = Agent(source, dtype=dtype, lora_rank=4, dequantized_gib=0)
    agent.load_weights(torch.device("cpu"))
    return agent


@DTYPES
@pytest.mark.parametrize("is_new", [True, False])
def test_a_right_gradient_passes_and_nothing_changes(tiny_model, dtype, is_new):
    options = {"quantization": "nf4", "dtype": dtype, "activation_checkpointing": True}
    agent = new_agent(tiny_model, dtype) if is_new else make_agent(tiny_model, **options)
    before = {name: weight.clone() for name, weight in agent.state_dict().items()}, torch.get_rng_state()
    assert 0 < check_gradient(agent.learner.scorer, agent.tokenizer) < TOLERANCES[agent.backbone.dtype]
    torch.testing.assert_close((agent.state_dict(), torch.get_rng_state()), before, atol=0, rtol=0)
    assert all(weight.grad is None for weight in agent.parameters())


@DTYPES
@pytest.mark.parametrize("plant", [plant_in_rope, plant_in_norm, plant_in_activation, cut_the_base])
@pytest.mark.guard
def test_a_planted_backward_pass_is_caught(tiny_model, monkeypatch, dtype, plant):
    plant(monkeypatch)
    agent = new_agent(tiny_model, dtype)
    with pytest.raises(UserError, match=f"The gradient is wrong on cpu in {dtype}"):
        check_gradient(agent.learner.scorer, agent.tokenizer)


@pytest.mark.parametrize("dtype", ["float32", slow("bfloat16")])
@pytest.mark.parametrize(
    "model_type", ["qwen3_moe", *map(slow, sorted(ARCHITECTURES.keys() - {"qwen3_moe"}))]
)
def test_no_architecture_raises_a_false_alarm(tmp_path, model_type, dtype):
    agent = new_agent(save_architecture(tmp_path, model_type), dtype)
    with warnings.catch_warnings(action="error"):
        assert check_gradient(agent.learner.scorer, agent.tokenizer) > 0


def test_a_loss_too_curved_for_its_steps_gives_a_warning_and_no_verdict(tmp_path, monkeypatch):
    monkeypatch.setattr("modules.checks.gradient.STEP_SIZES", (1.0, 2.5))
    monkeypatch.setattr("modules.checks.gradient.FINEST_STEP", 0.8)
    agent = new_agent(save_architecture(tmp_path, "gemma2"), "bfloat16")  # its scores are capped at 0.1
    with pytest.warns(UserWarning, match="could not be confirmed"):
        check_gradient(agent.learner.scorer, agent.tokenizer)


@pytest.mark.parametrize(("part", "factor"), [("lm_head", 0.02), ("embed_tokens", 100)])
@pytest.mark.guard
def test_a_base_whose_blocks_add_nothing_raises_no_false_alarm(tmp_path, part, factor):
    """Its log-probs cannot move as far as a step aims, or move faster the longer the step."""
    save_tiny_model(tmp_path, initializer_range=0.02)
    weights = load_file(file := tmp_path / "model.safetensors")
    for name, weight in weights.items():
        weight *= 0 if "o_proj" in name or "down_proj" in name else factor if part in name else 1
    save_file(weights, file)
    torch.manual_seed(0)
    agent = Agent(str(tmp_path), lora_rank=8, quantization="none")
    agent.load_weights(torch.device("cpu"))
    with warnings.catch_warnings(action="error"):
        assert 0 < check_gradient(agent.learner.scorer, agent.tokenizer) < TOLERANCES[torch.float32]


def test_it_stops_the_run_before_any_update(tiny_model, tmp_path, monkeypatch, capsys):
    plant_in_rope(monkeypatch)
    with pytest.raises(SystemExit, match="2"):
        main(small_run_args(tiny_model, tmp_path))
    assert "error: The gradient is wrong" in capsys.readouterr().err
    assert not list(tmp_path.glob("*/checkpoints/*"))


@pytest.fixture
def quick_products():
    with QuickHalfProducts():
        yield


@pytest.mark.slow
@DTYPES
def test_on_a_pretrained_model(monkeypatch, dtype, quick_products):
    agent = Agent("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=dtype, critic_layers=1)
    agent.load_weights(torch.device("cpu"))
    assert agent.backbone.path == "trees"
    print(dtype, check_gradient(agent.learner.scorer, agent.tokenizer))
    plant_in_rope(monkeypatch)
    with pytest.raises(UserError, match="The gradient is wrong") as caught:
        check_gradient(agent.learner.scorer, agent.tokenizer)
    print(caught.value)
