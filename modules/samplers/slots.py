"""A pool of cached keys and values, in which a sequence is a list of slots."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from modules.model.attention import Indices, Run, Runs

Slots = Indices


@dataclass(frozen=True)
class Segment:
    """New tokens at the end of a sequence. `slots` covers the whole sequence, these included."""

    token_ids: list[int]
    slots: Slots


class KeyValuePool:
    """Each layer's keys and values, (slots, heads, width), allocated when the layer first writes."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._layers: dict[nn.Module, tuple[Tensor, Tensor]] = {}

    def write(self, layer: nn.Module, slots: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        if layer not in self._layers:
            self._layers[layer] = (
                key.new_empty(self.capacity, *key.shape[1:]),
                value.new_empty(self.capacity, *value.shape[1:]),
            )
        keys, values = self._layers[layer]
        return keys.index_copy_(0, slots, key), values.index_copy_(0, slots, value)


class SlotBatch(Runs):
    """One forward pass that adds its tokens to the pool, and attends to what is there."""

    def __init__(
        self, segments: Sequence[Segment], pool: KeyValuePool, config: PreTrainedConfig, device: torch.device
    ) -> None:
        runs = [Run(len(segment.token_ids), segment.slots) for segment in segments]
        super().__init__(runs, config, device, max_keys=pool.capacity)
        self.token_ids = torch.tensor([token for s in segments for token in s.token_ids], device=device)
        self.last_tokens = torch.as_tensor(np.cumsum([run.count for run in runs]) - 1, device=device)
        new_slots = np.concatenate([run.keys[-run.count :] for run in runs])
        self._new_slots = torch.as_tensor(new_slots, device=device)
        self._pool = pool

    def attend(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float | None
    ) -> Tensor:
        # Writes come first, so a segment may extend another of the same pass.
        return super().attend(layer, query, *self._pool.write(layer, self._new_slots, key, value), scale)
