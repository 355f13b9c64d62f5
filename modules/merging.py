"""The policy as one plain model."""

from pathlib import Path

import bitsandbytes as bnb
import torch
from peft import PeftModel
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from modules.agent import Agent
from modules.model import loading
from modules.model.backbone import POLICY


@torch.no_grad()
def merged_policy(agent: Agent, adapter: Path) -> PreTrainedModel:
    """In float32, on the CPU. `adapter` is the agent's saved policy.

    It was trained on the 4-bit base. Merged into the original weights it would be another model, and
    rounded into 4 bits it would be lost. So it goes into the dequantised ones.
    """
    model = loading.load_base(
        agent.options.base_model, "none", torch.float32, torch.device("cpu"), agent.options.trust_remote_code
    )
    for name, layer in agent.backbone.causal_lm.named_modules():
        if isinstance(layer, bnb.nn.Linear4bit):
            plain = model.get_submodule(name.removesuffix(".base_layer"))
            weight = bnb.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)  # type: ignore[attr-defined]
            plain.weight.copy_(weight.T if isinstance(plain, Conv1D) else weight)  # type: ignore[operator]
    return PeftModel.from_pretrained(model, adapter, torch_device="cpu").merge_and_unload()


@torch.no_grad()
def largest_logit_gap(agent: Agent, model: PreTrainedModel, token_ids: list[int]) -> float:
    ids, backbone = torch.tensor(token_ids), agent.backbone
    trained = backbone.logits(backbone.hidden_states(POLICY, ids.to(backbone.device))).cpu()
    return (model(ids[None]).logits[0].float() - trained).abs().max().item()
