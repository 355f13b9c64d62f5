"""Data parallelism: Lightning starts and joins the ranks, and the agent sums its own gradients."""

import subprocess
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor

from datamodules.ranks import Ranks

# A rank may wait through the whole of another's rollout. A rank's death is noticed at once all the same.
LONGEST_WAIT = timedelta(days=7)
SECONDS_TO_END = 60


class AdapterDDP(DDPStrategy):
    """Lightning's DDP without torch's wrapper, which needs the same backward passes on every rank.

    Here ranks run different numbers of packs, or none, and under adapters that take turns.
    """

    def setup_distributed(self) -> None:
        super().setup_distributed()
        if not hasattr(self, "ranks"):
            group = dist.new_group(backend="gloo", timeout=LONGEST_WAIT)
            self.ranks = Ranks(self.global_rank, self.world_size, group)
            # Lightning kills this process once a child fails, before it can close anything or say why.
            watched = getattr(self.launcher, "procs", [])
            self._children = watched.copy()
            watched.clear()

    def setup(self, trainer: Trainer) -> None:
        self.barrier()  # a rank whose weights failed to load says so here
        super().setup(trainer)

    def configure_ddp(self) -> None:
        assert self.model is not None
        for weight in self.model.state_dict().values():
            dist.broadcast(weight, src=0)

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        self.ranks.barrier()

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        return self.ranks.exchange(obj)[src] if hasattr(self, "ranks") else obj

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        decisions = self.ranks.exchange(bool(decision))
        return min(decisions) if all else max(decisions)

    def on_exception(self, exception: BaseException) -> None:
        if not hasattr(self, "ranks"):
            return
        if isinstance(exception, Exception):
            self.ranks.report_failure(exception)
        else:
            for child in self._children:
                child.terminate()
        if not self.is_global_zero:
            exception.left_to_first_rank = True  # type: ignore[attr-defined]
        dist.destroy_process_group()
        for child in self._children:
            try:
                child.wait(SECONDS_TO_END)
            except subprocess.TimeoutExpired:
                child.kill()


def sum_gradients(parameters: Sequence[Tensor], ranks: Ranks) -> None:
    """A weight that no rank reached keeps no gradient, so that its optimiser leaves it alone."""
    if ranks.count == 1:
        return
    reached = zip(*ranks.exchange([weight.grad is not None for weight in parameters]), strict=True)
    weights = [weight for weight, by_rank in zip(parameters, reached, strict=True) if any(by_rank)]
    flat = torch.cat([(torch.zeros_like(w) if w.grad is None else w.grad).flatten() for w in weights])
    dist.all_reduce(flat)
    for weight, summed in zip(weights, flat.split([weight.numel() for weight in weights]), strict=True):
        weight.grad = summed.view_as(weight)
