"""A leaner forward pass for peft's LoRA layers, on the same weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import bitsandbytes as bnb
import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

FEW_ROWS = 32

Factors = tuple[Tensor, list[Tensor]]
"""The down matrices side by side, (inputs, ranks), and each layer's scaled up matrix, (rank, outputs)."""

Copies = dict[nn.Module, tuple[int, Tensor]]
"""For some 4-bit layers, the fewest rows that use a dequantised copy of the weight, and that copy."""


@dataclass
class Casts:
    """While `held` is a dict, the adapter is fixed, and its 16-bit factors are made only once."""

    held: dict["Projection", Factors] | None = None
    copies: Copies = field(default_factory=dict)


class _Gated(torch.autograd.Function):
    """The gated rows, and their product with an adapter's down matrix."""

    @staticmethod
    def forward(activation: Any, gate: Tensor, up: Tensor, down: Tensor) -> tuple[Tensor, Tensor]:
        activated = activation(gate).to(up.dtype)
        rows = activated * up if activated is gate else activated.mul_(up)
        return rows, rows @ down

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.activation = inputs[0]
        ctx.save_for_backward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, of_rows: Tensor, of_low: Tensor) -> tuple[None, Tensor, Tensor, Tensor]:
        gate, up, down = ctx.saved_tensors
        with torch.enable_grad():
            activated = ctx.activation(gate := gate.detach().requires_grad_())
        of_down = (activated * up).T @ of_low
        of_rows = of_rows.addmm(of_low, down.T)
        of_up = of_rows * activated
        [of_gate] = torch.autograd.grad(activated, gate, of_rows.mul_(up))
        return None, of_gate, of_up, of_down


class Projection:
    """LoRA layers that read one input. peft takes three passes over an output where `addmm` takes one."""

    def __init__(self, layer: LoraLayer, *siblings: LoraLayer, casts: Casts | None = None) -> None:
        self._layers: list[Any] = [layer, *siblings]
        self._casts = casts or Casts()

    def dequantize(self, dtype: torch.dtype) -> None:
        for base in (layer.base_layer for layer in self._layers):
            base.register_buffer("dequantized", dequantized(base, dtype), persistent=False)

    def __call__(self, inputs: Tensor, **options: Any) -> Tensor:
        if options:
            return type(self._layers[0]).forward(self._layers[0], inputs, **options)
        return self.each(inputs)[0]

    def each(self, inputs: Tensor) -> list[Tensor]:
        """Every layer's output."""
        if not (factors := self._factors(inputs.dtype)):
            return [type(layer).forward(layer, inputs) for layer in self._layers]
        rows = inputs.reshape(-1, inputs.shape[-1])
        return self._finish(rows, rows @ factors[0], factors[1], inputs.shape[:-1])

    def of_gated(self, activation: Callable[[Tensor], Tensor], gate: Tensor, up: Tensor) -> Tensor:
        """The output for `activation(gate) * up`, which is not kept: the backward pass makes it again."""
        if not (factors := self._factors(gate.dtype)):
            return self(activation(gate) * up)
        inputs = activation, gate.flatten(0, -2), up.flatten(0, -2), factors[0]
        rows, low = _Gated.apply(*inputs) if torch.is_grad_enabled() else _Gated.forward(*inputs)
        return self._finish(rows, low, factors[1], gate.shape[:-1])[0]

    def _factors(self, dtype: torch.dtype) -> Factors | None:
        """None where only peft's own code will do."""
        held = self._casts.held
        if held is not None and self in held:
            return held[self]
        adapter, *others = self._layers[0].active_adapters or [None]
        if others or any(
            layer.merged or layer.disable_adapters or adapter not in layer.lora_A for layer in self._layers
        ):
            return None
        downs = [layer.lora_A[adapter].weight for layer in self._layers]
        ups = [(layer.lora_B[adapter].weight * layer.scaling[adapter]).to(dtype).T for layer in self._layers]
        factors = (torch.cat(downs) if len(downs) > 1 else downs[0]).to(dtype).T, ups
        if held is not None:
            held[self] = factors
        return factors

    def _finish(self, rows: Tensor, low: Tensor, ups: list[Tensor], shape: Sequence[int]) -> list[Tensor]:
        results, parts = [], low.split([len(up) for up in ups], 1) if len(ups) > 1 else [low]
        for layer, part, up in zip(self._layers, parts, ups, strict=True):
            base = layer.base_layer
            weight = getattr(base, "dequantized", None)
            if (copy := self._casts.copies.get(base)) and len(rows) >= copy[0]:
                weight = copy[1]
            outputs = base(rows) if weight is None else linear(rows, weight, base.bias)
            # bitsandbytes may return a view, which autograd forbids changing.
            may_change = weight is not None or not outputs.requires_grad
            add = outputs.addmm_ if may_change and outputs.dtype == part.dtype == up.dtype else outputs.addmm
            results.append(add(part, up).view(*shape, -1))
        return results


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """In float32, a CPU's BLAS multiplies a few rows faster with the weight as its left operand."""
    if not rows.is_cpu or len(rows) > FEW_ROWS or rows.dtype != torch.float32:
        return nn.functional.linear(rows, weight, bias)
    product = (weight @ rows.T).T.clone(memory_format=torch.contiguous_format)
    return product if bias is None else product.add_(bias)


def is_plain_lora(layer: Any) -> bool:
    return (
        isinstance(layer, LoraLayer)
        and not layer.lora_variant
        and not any(layer.lora_bias.values())
        and isinstance(getattr(layer, "base_layer", None), nn.Linear)
    )


def dequantized(base: Any, dtype: torch.dtype) -> Tensor:
    return bnb.functional.dequantize_4bit(base.weight.data, base.weight.quant_state).to(dtype)


def uncopied_layers(model: nn.Module) -> list[Any]:
    """The 4-bit layers that have no dequantised copy, and whose `Projection` would use one."""
    bases = (layer.base_layer for layer in model.modules() if is_plain_lora(layer))
    return [
        base for base in bases if isinstance(base, bnb.nn.Linear4bit) and not hasattr(base, "dequantized")
    ]


def streamline(
    model: nn.Module, dtype: torch.dtype, dequantized_bytes: int, casts: Casts | None = None
) -> None:
    """Give each plain LoRA layer a `Projection`, and as many as fit a dequantised copy of their weights."""
    layer: Any
    for layer in filter(is_plain_lora, model.modules()):
        layer.forward = projection = Projection(layer, casts=casts)
        base = layer.base_layer
        size = base.in_features * base.out_features * dtype.itemsize
        if isinstance(base, bnb.nn.Linear4bit) and size <= dequantized_bytes:
            projection.dequantize(dtype)
            dequantized_bytes -= size
