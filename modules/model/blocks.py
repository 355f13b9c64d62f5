"""Leaner forward passes for the parts of a Llama-like block, on the same weights.

A part is replaced only if its code is transformers' own and the same as Llama's, as many families' is.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

from modules.model.attention import Layout
from modules.model.projections import Casts, Projection, is_plain_lora
from modules.model.rectangles import Weighing

# For each, the window of one of its layers.
_ROTARY_ATTENTIONS: dict[str, Callable[[Any], int | None]] = {
    "LlamaAttention": lambda layer: None,
    "MistralAttention": lambda layer: layer.config.sliding_window,
    "Qwen2Attention": lambda layer: layer.sliding_window,
    "Qwen3Attention": lambda layer: layer.sliding_window,
}


class GatedMLP:
    """Keeps two of its four wide activations for the backward pass. With `reads`, only those tokens run."""

    def __init__(self, mlp: Any, casts: Casts) -> None:
        self._mlp = mlp
        self._gate_and_up = _together(casts, mlp.gate_proj, mlp.up_proj)
        self._down = Projection(mlp.down_proj, casts=casts) if is_plain_lora(mlp.down_proj) else None
        self.reads: Tensor | None = None

    def __call__(self, hidden: Tensor) -> Tensor:
        if self.reads is None:
            return self._transform(hidden)
        rows = hidden.flatten(0, -2)
        read = self._transform(rows.index_select(0, self.reads))
        return read.new_zeros(rows.shape).index_copy_(0, self.reads, read).view(hidden.shape)

    def _transform(self, hidden: Tensor) -> Tensor:
        gate, up = self._gate_and_up(hidden)
        if self._down is None:
            return self._mlp.down_proj(self._mlp.act_fn(gate) * up)
        return self._down.of_gated(self._mlp.act_fn, gate, up)


class SamplingAttention:
    """In a rollout, where a step's time goes by its number of operators."""

    def __init__(self, layer: Any, casts: Casts) -> None:
        self._layer, self._casts = layer, casts
        self._project = _together(casts, layer.q_proj, layer.k_proj, layer.v_proj)
        self._how = Weighing(_ROTARY_ATTENTIONS[type(layer).__name__](layer))
        half = torch.ones(layer.head_dim // 2, dtype=torch.int8, device=next(layer.parameters()).device)
        layer.register_buffer("rotary_signs", torch.cat([-half, half]), persistent=False)

    def __call__(self, *args: Any, **inputs: Any) -> Any:
        if self._casts.held is None or args or inputs.get("layout") is None:
            return type(self._layer).forward(self._layer, *args, **inputs)
        cos, sin = inputs["position_embeddings"]
        return self._attend(inputs["hidden_states"], cos, sin, inputs["layout"]), None

    def _attend(self, hidden: Tensor, cos: Tensor, sin: Tensor, layout: Layout) -> Tensor:
        layer, width, tokens = self._layer, self._layer.head_dim, len(layout.positions)
        query, key, value = (states.view(tokens, -1, width) for states in self._project(hidden))
        if hasattr(layer, "q_norm"):
            query, key = layer.q_norm(query), layer.k_norm(key)
        cos, sin = cos.view(tokens, 1, width), sin.view(tokens, 1, width) * layer.rotary_signs
        query, key = ((states * cos).addcmul_(states.roll(width // 2, -1), sin) for states in (query, key))
        output = layout.attend(layer, query, key, value, layer.scaling, self._how)
        return layer.o_proj(output.reshape(*hidden.shape[:-1], -1))


def make_lean(decoder: nn.Module, casts: Casts) -> list[nn.Module]:
    """Returns the parts that it changed. Deleting a part's `forward` undoes that."""
    changed = []
    for part in (part for part in decoder.modules() if "forward" not in vars(part)):
        if _same_code(part, LlamaRMSNorm):
            part.forward = partial(_rms_norm, part)
        elif _same_code(part, LlamaMLP):
            part.forward = GatedMLP(part, casts)
        elif type(part).__name__ in _ROTARY_ATTENTIONS and _same_code(part, type(part)):
            part.forward = SamplingAttention(part, casts)
        else:
            continue
        changed.append(part)
    return changed


def _rms_norm(norm: Any, hidden: Tensor) -> Tensor:
    """One fused kernel on a card, which keeps no float32 copy of its input."""
    if hidden.dtype != norm.weight.dtype:
        return type(norm).forward(norm, hidden)
    with torch.autocast(hidden.device.type, enabled=False):
        return nn.functional.rms_norm(hidden, norm.weight.shape, norm.weight, norm.variance_epsilon)


def _together(casts: Casts, *layers: Any) -> Callable[[Tensor], list[Tensor]]:
    if all(map(is_plain_lora, layers)):
        return Projection(*layers, casts=casts).each
    return lambda inputs: [layer(inputs) for layer in layers]


def _same_code(part: nn.Module, model: type[nn.Module]) -> bool:
    forward = type(part).forward
    if not getattr(forward, "__module__", "").startswith("transformers."):
        return False
    own, expected = forward.__code__, model.forward.__code__
    return all(getattr(own, name) == getattr(expected, name) for name in ("co_code", "co_names", "co_consts"))
