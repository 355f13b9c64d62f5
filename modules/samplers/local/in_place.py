"""Attention of one new token a row, to keys and values that stay where they are in the pool."""

import warnings
from functools import partial

import torch
from torch import Tensor, nn

from modules.model import rectangles
from modules.model.rectangles import Weighing
from modules.samplers.local.slots import MAX_COPIED_KEYS, KeyValuePool

KERNEL_TOLERANCE = 0.02  # of the output's norm; bfloat16's rounding comes to a tenth of that


def bags_serve(query: Tensor) -> bool:
    """A card's kernels for them, AMD's too, are slow, and not every release has them in bfloat16."""
    return query.is_cpu


class CardKernel:
    """The Triton kernel, for as long as it proves right: each new shape is first worked out plainly too."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.in_use = device, device.type == "cuda"
        self._proven: set[tuple[object, ...]] = set()

    def attend(
        self, step: "StepLayout", query: Tensor, keys: Tensor, values: Tensor, scale: float, how: Weighing
    ) -> Tensor | None:
        """None once it has failed."""
        shape = (query.shape, keys.shape[1], values.shape[2], how.window, how.cap, how.sinks is None)
        try:
            from modules.samplers.local.triton_attention import (
                attend_in_pool,  # Triton comes with CUDA builds only
            )

            output = attend_in_pool(query, keys, values, step.table, step.positions, scale, how)
            if shape not in self._proven:
                for row in {0, len(query) // 2, len(query) - 1}:
                    expected = step.attend_plainly(row, query, keys, values, scale, how)
                    if (output[row] - expected).norm().nan_to_num(
                        torch.inf
                    ) > KERNEL_TOLERANCE * expected.norm():
                        raise ArithmeticError("its result differs from plain attention's")
                self._proven.add(shape)
        except Exception as error:
            if shape in self._proven or isinstance(error, torch.OutOfMemoryError):
                raise
            self.in_use = False
            reason = str(error).strip().partition("\n")[0]
            warnings.warn(
                f"Decoding goes on without its Triton kernel, more slowly: {reason}. It needs the package "
                "triton, a C compiler and Python's headers.",
                stacklevel=1,
            )
            return None
        return output


class StepLayout:
    """Row r has a new token at `positions[r]`, and its sequence's slots in `table[r]`."""

    def __init__(self, pool: KeyValuePool, table: Tensor, positions: Tensor, kernel: CardKernel) -> None:
        self.table, self.positions = table, positions
        self._pool, self._kernel = pool, kernel
        self._new_slots = table.gather(1, positions[:, None])[:, 0]
        self._bags: dict[tuple[int, int, int | None], tuple[Tensor, Tensor, Tensor, Tensor]] = {}

    def attend(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float | None, how: Weighing
    ) -> Tensor:
        keys, values = self._pool.write(layer, self._new_slots, key, value)
        scale = scale or query.shape[-1] ** -0.5
        with torch.autocast(query.device.type, enabled=False):
            if (
                self._kernel.in_use
                and (output := self._kernel.attend(self, query, keys, values, scale, how)) is not None
            ):
                return output
            attend = self._attend_by_bags if bags_serve(query) else self._attend_to_copies
            return attend(query, keys, values, scale, how)

    def _attend_to_copies(
        self, query: Tensor, keys: Tensor, values: Tensor, scale: float, how: Weighing
    ) -> Tensor:
        slots, mask = self._visible(how.window, query.dtype)

        def attend(query: Tensor, slots: Tensor, mask: Tensor) -> Tensor:
            copies = keys[slots].transpose(1, 2), values[slots].transpose(1, 2)
            if how.needs_scores:
                return rectangles.by_scores(query[:, :, None], *copies, mask, scale, how)[:, :, 0]
            sharers = query.unflatten(1, (keys.shape[1], -1))  # one key head's queries, with no more copies
            output = nn.functional.scaled_dot_product_attention(sharers, *copies, mask, scale=scale)
            return output.flatten(1, 2)

        rows = max(1, MAX_COPIED_KEYS // slots.shape[1])  # a rollout's workspace holds no more
        return torch.cat(list(map(attend, query.split(rows), slots.split(rows), mask.split(rows))))

    def _visible(self, window: int | None, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The slots that each row may see, (rows, keys), and a mask for their padding, (rows, 1, 1, keys)."""
        reach, last = self.table.shape[1], self.positions[:, None]
        size = min(reach, window or reach)
        columns = (last + 1 - size).clamp(min=0) + torch.arange(size, device=last.device)
        mask = torch.zeros_like(columns, dtype=dtype).masked_fill_(columns > last, -torch.inf)
        # Padding repeats the last key: an unwritten one may hold NaN, which no mask removes.
        return self.table.gather(1, torch.minimum(columns, last)), mask[:, None, None]

    def attend_plainly(
        self, row: int, query: Tensor, keys: Tensor, values: Tensor, scale: float, how: Weighing
    ) -> Tensor:
        """One row in float32, on copies."""
        slots = self.table[row, : int(self.positions[row]) + 1][-(how.window or 0) :]
        own_query, own_keys, own_values = (
            part.float().transpose(0, 1)[None] for part in (query[row, None], keys[slots], values[slots])
        )
        no_mask = query.new_zeros(1, 1, 1, len(slots))
        return rectangles.by_scores(own_query, own_keys, own_values, no_mask, scale, how)[0, :, 0]

    def _attend_by_bags(
        self, query: Tensor, keys: Tensor, values: Tensor, scale: float, how: Weighing
    ) -> Tensor:
        """An embedding bag is a weighted sum of listed rows, and the weights' gradient is their dot products.

        They are the two operators of PyTorch's own that read scattered rows without copying them.
        """
        rows, heads, width = query.shape
        listed, starts, bag_of, mask = self._bags_for(heads, keys.shape[1], how.window, query.dtype)
        keys, values = (states.transpose(0, 1).flatten(0, 1) for states in (keys, values))
        scores = torch.ops.aten._embedding_bag_per_sample_weights_backward(
            (query * scale).reshape(-1, width), keys, listed, starts, bag_of, 0
        )
        weights = how.weights(scores.view(rows, heads, 1, -1), mask).flatten()
        summed = nn.functional.embedding_bag(listed, values, starts, mode="sum", per_sample_weights=weights)
        return summed.view(rows, heads, -1)

    def _bags_for(
        self, heads: int, key_heads: int, window: int | None, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """One bag for each row and head: their members, each bag's start, each member's bag, and a mask."""
        if (heads, key_heads, window) not in self._bags:
            slots, mask = self._visible(window, dtype)
            (rows, size), count = slots.shape, partial(torch.arange, device=slots.device, dtype=torch.int32)
            first_of_head = count(heads) // (heads // key_heads) * (self._pool.capacity + 1)
            bags = count(rows * heads)
            self._bags[heads, key_heads, window] = (
                (slots.int()[:, None] + first_of_head[:, None]).flatten(),
                bags * size,
                bags[:, None].expand(-1, size).contiguous().flatten(),
                mask,
            )
        return self._bags[heads, key_heads, window]
