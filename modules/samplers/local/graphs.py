"""Replays a decoding step as a CUDA graph, once the graph has shown that it does what the step does."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

# Of a tensor's norm. A replay should be exact, but in 16 bits any change of kernel comes to a hundredth.
TOLERANCE = 0.05


class GraphFailure(RuntimeError):
    """The attempt may have left anything in the cache, so its replies must be begun again."""


class Replayed:
    """Each call takes one step: three times eagerly, then both ways to compare them, and then by replay.

    The comparison is on later inputs than the capture's, so a value that the graph has baked in shows.

    Args:
        step: Reads and changes tensors that stay in place, and returns the logits.
        changed: What it changes, apart from the keys and values that it adds.
        others: Graphs that never run at the same time as this one, and whose memory it may share.
    """

    def __init__(self, step: Callable[[], Tensor], changed: Sequence[Tensor], others: list[Any]) -> None:
        self._step, self._changed, self._others = step, changed, others
        self._calls = 0

    def __call__(self) -> None:
        stages, self._calls = (self._begin, self._capture, self._step, self._prove), self._calls + 1
        if self._calls > len(stages):
            self._graph.replay()
            return
        try:
            stages[self._calls - 1]()
        except (GraphFailure, torch.OutOfMemoryError):
            raise
        except Exception as error:
            reason = str(error).strip().partition("\n")[0]
            raise GraphFailure(f"capturing it failed: {reason}") from error

    def _begin(self) -> None:
        """Kernels are compiled and checked in this step."""
        self._graph = torch.cuda.CUDAGraph()
        self._step()

    def _capture(self) -> None:
        main = torch.cuda.current_stream()
        side = _side_stream(main.device)
        side.wait_stream(main)
        # The outer context restores the stream, which a failed capture leaves changed.
        with torch.cuda.stream(side):
            with _refusing_waits():  # a wait inside a capture can leave CUDA unusable, so look for one first
                self._step()
            pool = self._others[0].pool() if self._others else None
            with torch.cuda.graph(self._graph, pool=pool, stream=side, capture_error_mode="thread_local"):
                self._logits = self._step()
        main.wait_stream(side)
        self._others.append(self._graph)

    def _prove(self) -> None:
        before = [tensor.clone() for tensor in self._changed]
        self._graph.replay()
        replayed = [tensor.clone() for tensor in (self._logits, *self._changed)]
        del self._logits  # nothing reads them again, so later graphs may have their memory
        for tensor, saved in zip(self._changed, before, strict=True):
            tensor.copy_(saved)
        eager = [self._step(), *self._changed]
        if not torch.stack(list(map(_agree, replayed, eager))).all():
            raise GraphFailure("its first replay differed from the eager step")


def _agree(replayed: Tensor, eager: Tensor) -> Tensor:
    if not eager.is_floating_point():
        return (replayed == eager).all()
    return (replayed - eager).float().norm() <= TOLERANCE * eager.float().norm()


@cache
def _side_stream(device: torch.device) -> Any:
    """One for the whole run, because cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream(device)


@contextmanager
def _refusing_waits() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
