"""Which layers of a base get adapters, and which of its weights stay unquantised."""

import copy
import re
import warnings
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from envs.errors import UserError

# These layers' weights are read directly by their fused kernels, so peft refuses them.
_MAMBA_TYPES, _MAMBA_LAYERS = ("mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h"), ("out_proj",)
# Beside fused experts, peft takes a layer of one of these names to mean the experts too.
_EXPERT_LAYERS = ("gate", "gate_proj", "up_proj", "down_proj", "w1", "w2", "w3")


def text_decoder(model: PreTrainedModel) -> tuple[str, nn.Module]:
    """The name of the part that turns ids into hidden states, and that part. It holds no vision tower."""
    is_composite = model.config.get_text_config() is not model.config
    decoder = model.get_decoder() if is_composite else model.base_model
    decoder = getattr(decoder, "base_model", decoder)
    return next(name for name, module in model.named_modules() if module is decoder), decoder


def for_text_layers(lora: LoraConfig, base: PreTrainedModel) -> LoraConfig:
    """Left to itself, peft also adapts a vision tower, and fused experts, which take only one adapter."""
    lora, prefix = copy.deepcopy(lora), text_decoder(base)[0]
    is_composite = base.config.get_text_config() is not base.config
    is_mamba = base.config.model_type in _MAMBA_TYPES
    listed = {lora.target_modules} if isinstance(lora.target_modules, str) else set(lora.target_modules or ())
    adds_to_all = "all-linear" in listed and not isinstance(lora.target_modules, str)
    if not (
        is_composite or is_mamba or adds_to_all or any("experts" in name for name, _ in base.named_modules())
    ):
        return lora
    head = base.get_output_embeddings()
    has_fused = fused_experts_share(base) > 0
    names = []
    for name, layer in base.named_modules():
        if has_fused and name.rpartition(".")[2] in _EXPERT_LAYERS:
            continue
        wanted = any(f".{name}".endswith(f".{target}") for target in listed)
        if "all-linear" in listed and isinstance(layer, nn.Linear | Conv1D) and layer is not head:
            wanted = wanted or not (is_mamba and name.endswith(_MAMBA_LAYERS))
        if wanted and (name.startswith(f"{prefix}.") or layer is head):
            names.append(re.sub(r"\\\.\d+\\\.", r"\\.\\d+\\.", re.escape(name)))
    if not names:
        raise UserError("model.lora_targets names no layer of this base's text model.")
    lora.target_modules = "|".join(sorted(set(names)))
    return lora


def adapter_size(skeleton: PreTrainedModel, lora: LoraConfig, resolve_targets: bool) -> int:
    """The parameters of one adapter, as peft would build it. It adds that adapter to the weightless model."""
    lora = for_text_layers(lora, skeleton) if resolve_targets else copy.deepcopy(lora)
    lora.init_lora_weights = True  # the others read the base's weights
    try:
        with torch.device("meta"), warnings.catch_warnings(action="ignore"):
            inject_adapter_in_model(lora, skeleton)
    except ValueError as error:
        reason = str(error).partition("\n")[0]
        raise UserError(f"The adapter's targets do not fit this base model: {reason}") from error
    return sum(weight.numel() for name, weight in skeleton.named_parameters() if ".lora_" in name)


def fused_experts_share(model: PreTrainedModel) -> float:
    """Of its parameters. Such a weight holds every expert's matrix, and gets no adapter."""
    fused = (weight for name, weight in model.named_parameters() if "experts" in name and weight.ndim == 3)
    return sum(weight.numel() for weight in fused) / model.num_parameters()


def unquantised_share(skeleton: PreTrainedModel) -> float:
    """Of a base's parameters under NF4, which takes the linear layers but the head, and nothing else."""
    layers: Any = (layer for layer in skeleton.modules() if layer is not skeleton.get_output_embeddings())
    quantised = sum(layer.weight.numel() for layer in layers if type(layer) in (nn.Linear, Conv1D))
    return 1 - quantised / skeleton.num_parameters()
