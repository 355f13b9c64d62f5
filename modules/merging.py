"""The policy as one plain model."""

import tempfile
from pathlib import Path
from typing import Any

import bitsandbytes as bnb
import torch
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from transformers import GenerationConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from envs.errors import UserError
from modules.agent import Agent
from modules.model import loading
from modules.model.backbone import POLICY

ROUNDING = {torch.float32: 1e-3, torch.float16: 0.02, torch.bfloat16: 0.1}  # of the largest logit


@torch.no_grad()
def merged_policy(agent: Agent, adapter: Path) -> PreTrainedModel:
    """In float32, on the CPU. `adapter` is the agent's saved policy.

    It was trained on the 4-bit base. Merged into the original weights it would be another model, and
    rounded into 4 bits it would be lost. So it goes into the dequantised ones.
    """
    model = loading.load_base(
        agent.options.base_model, "none", torch.float32, torch.device("cpu"), agent.options.trust_remote_code
    )
    if stored := getattr(model.config, "quantization_config", None):
        try:
            model = model.dequantize(torch.float32)
        except (NotImplementedError, ValueError) as error:
            raise UserError(
                f"A base that is stored quantised by {stored.quant_method} cannot be merged into. "
                "Export the adapter."
            ) from error
    _untie_if_adapted(model, agent.backbone.causal_lm)
    for name, layer in agent.backbone.causal_lm.named_modules():
        if isinstance(layer, bnb.nn.Linear4bit):
            plain = model.get_submodule(name.removesuffix(".base_layer"))
            weight = bnb.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)  # type: ignore[attr-defined]
            plain.weight.copy_(weight.T if isinstance(plain, Conv1D) else weight)  # type: ignore[operator]
    try:
        return PeftModel.from_pretrained(model, adapter, torch_device="cpu").merge_and_unload()
    except RuntimeError as error:  # such as lora_bias, on a layer with no bias
        raise UserError(f"peft cannot merge this adapter: {error} Export it without --merge.") from error


def save_merged(
    agent: Agent, folder: Path, dtype: torch.dtype, generation: GenerationConfig, token_ids: list[int]
) -> float:
    """Returns the largest gap between the adapter's logits and those of the model as it then loads."""
    with tempfile.TemporaryDirectory() as adapter:
        agent.backbone.save_policy(Path(adapter))
        model = merged_policy(agent, Path(adapter))
    _require_agreement(agent, model, token_ids, torch.float32)
    model.generation_config = generation
    model.to(dtype).save_pretrained(folder)
    agent.tokenizer.save_pretrained(folder)
    del model
    saved = loading.load_base(
        str(folder), "none", torch.float32, torch.device("cpu"), agent.options.trust_remote_code
    )
    return _require_agreement(agent, saved, token_ids, dtype)


@torch.no_grad()
def _require_agreement(
    agent: Agent, model: PreTrainedModel, token_ids: list[int], dtype: torch.dtype
) -> float:
    gap, scale = (
        largest_logit_gap(agent, model, token_ids),
        model(torch.tensor([token_ids])).logits.abs().max().item(),
    )
    if not gap <= ROUNDING[dtype] * scale:
        raise UserError(
            f"In {str(dtype).removeprefix('torch.')} the merged model's logits are {gap:.2g} from the "
            "adapter's, which is more than rounding, so nothing was written. Export it without --merge."
        )
    return gap


def _untie_if_adapted(model: PreTrainedModel, adapted: PreTrainedModel) -> None:
    """Merging into one of two tied matrices would change the other too."""
    head: Any = model.get_output_embeddings()
    embedding = model.get_input_embeddings()
    ends = adapted.get_output_embeddings(), adapted.get_input_embeddings()
    if head.weight is embedding.weight and any(isinstance(end, LoraLayer) for end in ends):
        tied: Any = head.weight
        head.weight = torch.nn.Parameter(tied.detach().clone())
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
        model.all_tied_weights_keys = {}


@torch.no_grad()
def largest_logit_gap(agent: Agent, model: PreTrainedModel, token_ids: list[int]) -> float:
    ids, backbone = torch.tensor(token_ids), agent.backbone
    trained = backbone.logits(backbone.hidden_states(POLICY, ids.to(backbone.device))).cpu()
    return (model(ids[None]).logits[0].float() - trained).abs().max().item()
