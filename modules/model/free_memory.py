"""The card's memory that is left for a rollout's cache, and for an update's activations."""

import math
import platform
from functools import cache

import torch

GIB = 2**30
USABLE_SHARE = 0.9  # the rest is for the allocator's gaps, kernels that load later, and CUDA graphs
ALLOCATOR_SHARE = 0.95  # where it is capped; the rest is for what CUDA itself takes later
STEP_GIB = 0.25  # so that a few megabytes more or less make no other run


def free_gib_on(device: torch.device, promised_bytes: int) -> float | None:
    """Less `promised_bytes`, which are not allocated yet. None on a CPU, whose memory others share."""
    if device.type != "cuda":
        return None
    torch.cuda.empty_cache()
    free = (torch.cuda.mem_get_info(device)[0] - promised_bytes) * USABLE_SHARE / GIB
    return max(1, math.floor(free / STEP_GIB)) * STEP_GIB


def forbid_spilling(device: torch.device) -> None:
    """Windows' driver, which WSL uses too, goes on in host memory when the card is full, and crawls.

    Only a refusal makes the allocator give back what it merely keeps, and makes a run shrink its passes.
    """
    under_windows = platform.system() == "Windows" or "microsoft" in platform.release().lower()
    if device.type == "cuda" and under_windows:
        free, total = torch.cuda.mem_get_info(device)
        share = (torch.cuda.memory_reserved(device) + ALLOCATOR_SHARE * free) / total
        torch.cuda.set_per_process_memory_fraction(min(share, _users_share(device.index)), device.index)


@cache
def _users_share(index: int | None) -> float:
    """The cap from before any of ours."""
    return torch.cuda.get_per_process_memory_fraction(index)
