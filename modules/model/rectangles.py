"""Attention on one rectangle of rows, in the form that the device runs well.

All tensors are (rows, heads, tokens, width), and several query heads may share a key head.
"""

from dataclasses import dataclass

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
    grouped = queries.shape[1] != keys.shape[1]
    if grouped and queries.is_cuda:  # the kernel that takes a mask takes no grouped heads
        keys, values, grouped = _for_each_head(keys, queries), _for_each_head(values, queries), False
    return nn.functional.scaled_dot_product_attention(
        queries, keys, values, mask, scale=scale, enable_gqa=grouped
    )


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
