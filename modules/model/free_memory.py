"""The card's memory that is left for a rollout's cache, and for an update's activations."""

import math

import torch

GIB = 2**30
USABLE_SHARE = 0.9  # the rest is for the allocator's gaps, kernels that load later, and CUDA graphs
STEP_GIB = 0.25  # so that a few megabytes more or less make no other run


def free_gib_on(device: torch.device, promised_bytes: int) -> float | None:
    """Less `promised_bytes`, which are not allocated yet. None on a CPU, whose memory others share."""
    if device.type != "cuda":
        return None
    torch.cuda.empty_cache()
    free = (torch.cuda.mem_get_info(device)[0] - promised_bytes) * USABLE_SHARE / GIB
    return max(1, math.floor(free / STEP_GIB)) * STEP_GIB
