"""Whether the two trainers compute the same update."""

from dataclasses import replace

import numpy as np
import torch

from benchmarks.speed import ours, peer
from benchmarks.speed.meter import Cost
from benchmarks.workloads import Workload

GRADIENT_TOLERANCE = 0.02  # in float32. A base that passes no gradient is off by about 1
SMALLEST = Workload(turns=2, opening=60, observation=30, reply=4, tasks=1, group_size=2)


def gradient_gap(own: Cost, other: Cost) -> float:
    first, second = (np.concatenate([c.gradient[n] for n in own.gradient], axis=None) for c in (own, other))
    return float(np.linalg.norm(first - second) / np.linalg.norm(first))


def require_same_update(gap: float) -> None:
    if not gap <= GRADIENT_TOLERANCE:
        raise SystemExit("The two trainers do not compute the same update, so their times do not compare.")


def gap_in_float32(setup: ours.Setup) -> float:
    """In 16 bits rounding alone can part the two gradients by half their norm, which would hide a fault."""
    own = ours.run(setup := replace(setup, dtype=torch.float32, workload=SMALLEST, iterations=1), 0)
    return gradient_gap(own, peer.run(setup, own.episodes, 1))
