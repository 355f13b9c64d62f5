"""A leaner forward pass for peft's LoRA layers, on the same weights."""

from typing import Any

import bitsandbytes as bnb
import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn


class Projection:
    """peft copies, scales and adds the output in three passes over it. One `addmm` does all that."""

    def __init__(self, layer: LoraLayer) -> None:
        self._layer = layer
        self._base: Any = layer.get_base_layer()

    def dequantize(self, dtype: torch.dtype) -> None:
        packed = self._base.weight
        weight = bnb.functional.dequantize_4bit(packed.data, packed.quant_state).to(dtype)
        self._base.register_buffer("dequantized", weight, persistent=False)

    def __call__(self, inputs: Tensor, **options: Any) -> Tensor:
        layer: Any = self._layer
        if options or layer.merged or layer.disable_adapters:
            return type(layer).forward(layer, inputs, **options)
        base, rows = self._base, inputs.reshape(-1, inputs.shape[-1])
        weight = getattr(base, "dequantized", None)
        outputs = base(rows) if weight is None else nn.functional.linear(rows, weight, base.bias)
        for adapter in layer.active_adapters:
            if adapter in layer.lora_A:
                down, up = (side[adapter].weight.to(rows.dtype) for side in (layer.lora_A, layer.lora_B))
                outputs = torch.addmm(outputs, rows @ down.T * layer.scaling[adapter], up.T)
        return outputs.unflatten(0, inputs.shape[:-1])


def streamline(model: nn.Module, dtype: torch.dtype, dequantized_bytes: int) -> None:
    """Give each plain LoRA layer a `Projection`, and as many as fit a dequantised copy of their weights."""
    for layer in model.modules():
        if not isinstance(layer, LoraLayer) or layer.lora_variant or any(layer.lora_bias.values()):
            continue
        if not isinstance(base := layer.get_base_layer(), nn.Linear):
            continue
        layer.forward = projection = Projection(layer)
        size = base.in_features * base.out_features * dtype.itemsize
        if isinstance(base, bnb.nn.Linear4bit) and size <= dequantized_bytes:
            projection.dequantize(dtype)
            dequantized_bytes -= size
