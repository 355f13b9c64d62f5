"""The most memory that tensors hold at one time in a run."""

import gc
from itertools import accumulate
from typing import Any

import torch
from lightning.pytorch import Callback

from benchmarks.training import DEVICE


class TensorPeak(Callback):
    """CUDA's allocator knows its peak. On a CPU, it is the loaded weights plus the profiler's allocations."""

    def __init__(self) -> None:
        self.bytes = 0
        self._others = _live_bytes()

    def on_train_start(self, *_: Any) -> None:
        if DEVICE.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        else:
            self._loaded = _live_bytes()
            self._profiler = torch.profiler.profile(profile_memory=True)
            self._profiler.start()

    def on_train_end(self, *_: Any) -> None:
        if DEVICE.type == "cuda":
            peak = torch.cuda.max_memory_allocated()
        else:
            self._profiler.stop()
            events = (e for e in self._profiler.profiler.kineto_results.events() if e.name() == "[memory]")
            in_order = sorted(events, key=lambda event: event.start_ns())
            peak = self._loaded + max(accumulate(event.nbytes() for event in in_order))
        self.bytes = peak - self._others


def _live_bytes() -> int:
    gc.collect()
    tensors = (thing for thing in gc.get_objects() if issubclass(type(thing), torch.Tensor))
    # torch.compile leaves stand-ins behind, which hold no memory.
    tensors = (tensor for tensor in tensors if not type(tensor).__module__.startswith("torch._subclasses"))
    storages = (tensor.untyped_storage() for tensor in tensors if tensor.device.type == DEVICE.type)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
