"""A pool of cached keys and values, in which a sequence is a list of slots."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from modules.model.attention import Indices, Run, Runs
from modules.model.rectangles import PLAIN_SOFTMAX, Weighing

Slots = Indices

MAX_COPIED_KEYS = 16384  # by one call of attention


@dataclass(frozen=True)
class Segment:
    """New tokens at the end of a sequence. `slots` covers the whole sequence, these included."""

    token_ids: list[int]
    slots: Slots


class KeyValuePool:
    """Each layer's keys and values, allocated when the layer first writes.

    They are stored head by head, so that one head's keys for a sequence lie close together.
    A layer with a sliding window keeps all of its keys too, and reads only its window.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.spare_slot = capacity  # for the rows that only pad a batch
        self.windows: set[int | None] = set()  # those of the layers that have attended
        self._layers: dict[nn.Module, tuple[Tensor, Tensor]] = {}

    def write(self, layer: nn.Module, slots: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Takes (tokens, heads, width), and gives all of the layer's as (slots, heads, width)."""
        if layer not in self._layers:
            self._layers[layer] = self._allocate(key), self._allocate(value)
        keys, values = self._layers[layer]
        return keys.index_put_((slots,), key), values.index_put_((slots,), value)

    def _allocate(self, like: Tensor) -> Tensor:
        _, heads, width = like.shape
        return like.new_empty(heads, self.capacity + 1, width).transpose(0, 1)


class SlotBatch(Runs):
    """One forward pass that adds its tokens to the pool, and attends to what is there."""

    def __init__(
        self, segments: Sequence[Segment], pool: KeyValuePool, config: PreTrainedConfig, device: torch.device
    ) -> None:
        runs = [Run(len(segment.token_ids), segment.slots) for segment in segments]
        super().__init__(runs, config, device, max_keys=min(pool.capacity, MAX_COPIED_KEYS))
        tables = [
            np.concatenate([segment.token_ids for segment in segments]),
            np.cumsum([run.count for run in runs]) - 1,
            np.concatenate([run.keys[-run.count :] for run in runs]),
        ]
        on_device = torch.as_tensor(np.concatenate(tables), device=device).split(list(map(len, tables)))
        self.token_ids, self.last_tokens, self._new_slots = on_device
        self._pool = pool

    def attend(
        self,
        layer: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float | None,
        how: Weighing = PLAIN_SOFTMAX,
    ) -> Tensor:
        self._pool.windows.add(how.window)
        # Writes come first, so a segment may extend another of the same pass.
        keys, values = self._pool.write(layer, self._new_slots, key, value)
        return super().attend(layer, query, keys, values, scale, how)
