"""Attention on one rectangle of rows, in the form that the device runs well.

All tensors are (rows, heads, tokens, width), and several query heads may share a key head.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention.bias import causal_lower_right
from torch.utils.checkpoint import checkpoint

SCORES_PER_CHUNK = 2**24


@dataclass(frozen=True)
class Weighing:
    """What a layer's attention does beyond a plain softmax over all earlier tokens."""

    window: int | None = None  # keys that a query sees, its own included
    cap: float | None = None  # scores are squashed to within this
    sinks: Tensor | None = None  # for each head, the score of a key that has no value

    @property
    def needs_scores(self) -> bool:
        return self.cap is not None or self.sinks is not None

    def weights(self, scores: Tensor, mask: Tensor) -> Tensor:
        """The softmax of (rows, heads, queries, keys) scores. The mask is added to them."""
        if self.cap is not None:
            scores = (scores / self.cap).tanh() * self.cap
        scores = scores + mask
        if self.sinks is None:
            return scores.softmax(-1)
        sinks = self.sinks.to(scores.dtype)[:, None, None].expand(*scores.shape[:-1], 1)
        return torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]


PLAIN_SOFTMAX = Weighing()


def causal(queries: Tensor, keys: Tensor, values: Tensor, scale: float | None) -> Tensor:
    """The queries belong to the last keys. With no mask tensor, a card can use its flash kernel."""
    grouped = queries.shape[1] != keys.shape[1]
    if grouped and queries.is_cuda and not flash_serves(queries, keys, values):
        keys, values, grouped = _for_each_head(keys, queries), _for_each_head(values, queries), False
    attend = nn.functional.scaled_dot_product_attention
    if queries.shape[2] == keys.shape[2]:
        return attend(queries, keys, values, is_causal=True, scale=scale, enable_gqa=grouped)
    bias = causal_lower_right(queries.shape[2], keys.shape[2])
    return attend(queries, keys, values, bias, scale=scale, enable_gqa=grouped)


def masked(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float | None) -> Tensor:
    """The mask is (rows, 1, queries, keys)."""
    if queries.is_cpu and queries.dtype == torch.bfloat16:
        return _ByProducts.apply(queries, keys, values, mask, scale or queries.shape[-1] ** -0.5)
    grouped = queries.shape[1] != keys.shape[1]
    if grouped and queries.is_cuda:  # the kernel that takes a mask takes no grouped heads
        keys, values, grouped = _for_each_head(keys, queries), _for_each_head(values, queries), False
    return nn.functional.scaled_dot_product_attention(
        queries, keys, values, mask, scale=scale, enable_gqa=grouped
    )


class _ByProducts(torch.autograd.Function):
    """In bfloat16, a CPU's plain products are twice as fast as its fused kernel. No weights are kept."""

    @staticmethod
    def forward(
        ctx: Any, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float
    ) -> Tensor:
        ctx.scale, ctx.shape = scale, queries.shape
        queries = (queries * scale).reshape(*keys.shape[:2], -1, keys.shape[-1])
        # A softmax ignores what all keys share, which in Qwen2 is large enough to round the rest away.
        keys, values = (keys - keys[:, :, :1]).contiguous(), values.contiguous()
        ctx.save_for_backward(queries, keys, values, mask)
        return (_weights(queries, keys, mask) @ values).view(*ctx.shape[:-1], -1)

    @staticmethod
    def backward(ctx: Any, of_output: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        queries, keys, values, mask = ctx.saved_tensors
        weights, of_output = _weights(queries, keys, mask), of_output.reshape(*queries.shape[:-1], -1)
        of_scores = torch.ops.aten._softmax_backward_data(of_output @ values.mT, weights, -1, weights.dtype)
        of_queries = (of_scores @ keys).mul_(ctx.scale).view(ctx.shape)
        return of_queries, (queries.mT @ of_scores).mT, (of_output.mT @ weights).mT, None, None


def _weights(queries: Tensor, keys: Tensor, mask: Tensor) -> Tensor:
    """The queries of one key head are end to end."""
    scores = queries @ keys.mT
    scores.unflatten(2, (-1, mask.shape[2])).add_(mask[:, :, None])
    return scores.softmax(-1)


def by_scores(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float | None, weighing: Weighing
) -> Tensor:
    """For what no fused kernel does. Only one chunk's scores exist at a time, in the backward pass too."""

    def attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
        scores = queries * (scale or queries.shape[-1] ** -0.5) @ _for_each_head(keys, queries).mT
        return weighing.weights(scores.float(), mask).to(values.dtype) @ _for_each_head(values, queries)

    rows, heads = queries.shape[:2]
    size = max(1, SCORES_PER_CHUNK // (rows * heads * keys.shape[2]))
    chunks = [
        checkpoint(attend, part, keys, values, own_mask, use_reentrant=False, preserve_rng_state=False)
        for part, own_mask in zip(queries.split(size, 2), mask.split(size, 2), strict=True)
    ]
    return torch.cat(chunks, 2)


def flash_serves(queries: Tensor, keys: Tensor, values: Tensor) -> bool:
    call = torch.backends.cuda.SDPAParams(queries, keys, values, None, 0.0, False, True)
    return torch.backends.cuda.can_use_flash_attention(call)


def _for_each_head(states: Tensor, queries: Tensor) -> Tensor:
    sharing = queries.shape[1] // states.shape[1]
    return states[:, :, None].expand(-1, -1, sharing, -1, -1).flatten(1, 2)
