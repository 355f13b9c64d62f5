"""The tokens that one step allowed. A turn keeps them, so the loss masks just what the sampler did."""

import zlib
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

Mask = bytes | None
"""A bit for each token, compressed. None allows all."""

BANNED = -1e20  # a logit; with an infinite one an entropy would be NaN


@lru_cache(maxsize=256)  # most steps repeat a few masks, which are then stored once
def compressed(bits: bytes) -> bytes:
    return zlib.compress(bits, 1)


def bits_of(masks: Sequence[Mask], tokens: int, device: torch.device) -> Tensor:
    """A row of bytes for each mask. A model's tokens beyond its tokenizer's are not allowed."""
    bits = np.zeros((len(masks), -(-tokens // 8)), np.uint8)
    for row, mask in zip(bits, masks, strict=True):
        if mask is None:
            row[:] = 255
        else:
            own = np.frombuffer(zlib.decompress(mask), np.uint8)[: len(row)]
            row[: len(own)] = own
    return torch.as_tensor(bits, device=device)


def within(logits: Tensor, bits: Tensor) -> Tensor:
    places = torch.arange(8, dtype=torch.uint8, device=bits.device)
    allowed = ((bits[..., None] >> places) & 1).flatten(1)[:, : logits.shape[-1]]
    return logits.masked_fill(allowed == 0, BANNED)


def masked(logits: Tensor, masks: Sequence[Mask]) -> Tensor:
    """`logits` has a row for each mask."""
    return within(logits, bits_of(masks, logits.shape[-1], logits.device)) if any(masks) else logits
