"""Which 4-bit weights a rollout also holds in 16 bits, so that its steps need not dequantise them."""

from collections.abc import Sequence
from typing import Any

import torch

from modules.model.backbone import Backbone
from modules.model.projections import uncopied_layers

# Free on a card of 24 GB. On the smaller ones bitsandbytes multiplies most weights as they are.
SMALLEST_FREE_BYTES = 16 * 2**30


def room_for_copies(free_bytes: int | None, spare_bytes: int) -> int:
    """`spare_bytes` is what the cache leaves, which comes first."""
    return max(0, spare_bytes) if (free_bytes or 0) >= SMALLEST_FREE_BYTES else 0


def plan_copies(backbone: Backbone, batches: Sequence[int], room: int) -> dict[Any, int]:
    """As many layers as fit, each with the smallest of `batches` for which bitsandbytes dequantises it.

    Below that its 4-bit kernel is faster than a copy, and from there a copy gives the very same product.
    """
    plan, smallest = {}, dict[tuple[int, int], int | None]()
    for layer in uncopied_layers(backbone):
        shape = layer.in_features, layer.out_features
        if (size := shape[0] * shape[1] * backbone.dtype.itemsize) > room:
            continue
        if shape not in smallest:
            smallest[shape] = next((n for n in batches if _bytes_made(backbone, layer, n) >= size), None)
        if rows := smallest[shape]:
            plan[layer], room = rows, room - size
    return plan


@torch.no_grad()
def _bytes_made(backbone: Backbone, layer: Any, rows: int) -> int:
    """bitsandbytes' rule is private, and differs by card, shape and release, so it is watched."""

    def so_far() -> int:
        return torch.cuda.memory_stats(backbone.device)["allocated_bytes.all.allocated"]

    inputs = torch.zeros(rows, layer.in_features, device=backbone.device, dtype=backbone.dtype)
    before = so_far()
    layer(inputs)
    return so_far() - before
