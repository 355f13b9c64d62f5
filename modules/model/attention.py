"""Attention for sequences that share prefixes.

The model sees one flat row of tokens, so no linear layer computes padding. A `Run` of that row names the
keys that it attends to, and sequences share a prefix by naming the same ones.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

Indices = NDArray[np.int64]

_NAME = "shared_prefixes"
# Not cuDNN's, which plans anew for each shape.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
MIN_PIECE_TOKENS = 128
# Query-key pairs of padding that cost about as much as one more kernel call.
MAX_PADDING = 2**14
KEY_ALIGNMENT = 8  # CUDA's kernel copies a mask of any other width, once a layer


@dataclass(frozen=True)
class Run:
    """The row's next `count` tokens, which end the sequence whose keys are at `keys`."""

    count: int
    keys: Indices

    @property
    def positions(self) -> Indices:
        return np.arange(len(self.keys) - self.count, len(self.keys))


def piece_tokens(config: PreTrainedConfig) -> int:
    """A longer run is cut, so that its early tokens are not compared with keys that they cannot see.

    Each piece copies its keys, and the wider the model, the less those comparisons matter.
    """
    return max(MIN_PIECE_TOKENS, config.hidden_size // 3)


class Runs:
    """The layout of one forward pass, worked out once for all layers.

    A rectangle copies at most `max_keys` keys, unless it has a single row.
    """

    def __init__(
        self, runs: Sequence[Run], config: PreTrainedConfig, device: torch.device, max_keys: float = math.inf
    ) -> None:
        def joined(parts: Sequence[Indices]) -> Tensor:
            return torch.as_tensor(np.concatenate([part.ravel() for part in parts]), device=device)

        self.positions = joined([run.positions for run in runs])
        pieces = [piece for run in runs for piece in _cut(run, piece_tokens(config))]
        counts = np.array([piece.count for piece in pieces])
        starts = counts.cumsum() - counts
        queries, keys = [], []
        for rows in _rectangles(pieces, max_keys):
            # Padding repeats real entries: an unwritten key may hold NaN, which no mask removes.
            steps = np.minimum(np.arange(counts[rows].max()), counts[rows, None] - 1)
            queries.append(starts[rows, None] + steps)
            keys.append(_key_table([pieces[row].keys for row in rows]))
        self._queries, self._keys = joined(queries), joined(keys)
        self._query_shapes = [table.shape for table in queries]
        self._key_shapes = [table.shape for table in keys]
        # A token's first place in the tables is its own, and any later one is padding.
        self._outputs = joined([np.unique(np.concatenate(queries, axis=None), return_index=True)[1]])
        self._masks: list[Tensor] = []

    def attend(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float | None
    ) -> Tensor:
        """All are (tokens, heads, width)."""
        heads, width = key.shape[1:]
        sharing = query.shape[1] // heads
        self._masks = self._masks or self._make_masks(sharing, query.dtype)
        outputs = []
        for queries, keys, values, mask in zip(
            _gather(query, self._queries, self._query_shapes),
            _gather(key, self._keys, self._key_shapes),
            _gather(value, self._keys, self._key_shapes),
            self._masks,
            strict=True,
        ):
            rows, length = queries.shape[:2]
            # Query heads that share a key head go end to end, so that keys are not copied for each.
            folded = queries.transpose(1, 2).reshape(rows, heads, sharing * length, width)
            output = nn.functional.scaled_dot_product_attention(
                folded, keys.transpose(1, 2), values.transpose(1, 2), mask, scale=scale
            )
            by_token = output.unflatten(2, (sharing, length)).permute(0, 3, 1, 2, 4)
            outputs.append(by_token.reshape(rows * length, heads * sharing, width))
        return torch.cat(outputs).index_select(0, self._outputs)

    def _make_masks(self, sharing: int, dtype: torch.dtype) -> list[Tensor]:
        masks = []
        tables = _gather(self.positions, self._queries, self._query_shapes)
        for positions, (_, keys) in zip(tables, self._key_shapes, strict=True):
            future = torch.arange(keys, device=positions.device) > positions.repeat(1, sharing)[..., None]
            masks.append(torch.zeros_like(future, dtype=dtype).masked_fill_(future, -torch.inf)[:, None])
        return masks


def _cut(run: Run, longest: int) -> Iterator[Run]:
    size = math.ceil(run.count / math.ceil(run.count / longest))
    before = len(run.keys) - run.count
    for start in range(0, run.count, size):
        stop = min(start + size, run.count)
        yield Run(stop - start, run.keys[: before + stop])


def _rectangles(pieces: list[Run], max_keys: float) -> list[list[int]]:
    """Attention does need rectangles. Pieces of like shape share one."""
    shapes = [(piece.count, len(piece.keys)) for piece in pieces]
    groups: list[list[int]] = [[]]
    height = width = useful = 0
    for row in sorted(range(len(shapes)), key=lambda row: (shapes[row][0].bit_length(), shapes[row][1])):
        count, keys = shapes[row]
        height, width, useful = max(height, count), max(width, keys), useful + count * keys
        copied = (len(groups[-1]) + 1) * width
        if groups[-1] and (copied * height - useful > MAX_PADDING or copied > max_keys):
            groups.append([])
            height, width, useful = count, keys, count * keys
        groups[-1].append(row)
    return groups


def _key_table(rows: list[Indices]) -> Indices:
    width = math.ceil(max(map(len, rows)) / KEY_ALIGNMENT) * KEY_ALIGNMENT
    table = np.empty((len(rows), width), dtype=np.int64)
    for place, keys in enumerate(rows):
        table[place, : len(keys)], table[place, len(keys) :] = keys, keys[0]
    return table


def _gather(source: Tensor, indices: Tensor, shapes: list[tuple[int, ...]]) -> Iterator[Tensor]:
    sizes = [math.prod(shape) for shape in shapes]
    parts: Iterable[Tensor]
    if source.requires_grad:  # each selection would cost a whole gradient of `source`
        parts = source.index_select(0, indices).split(sizes)
    else:
        parts = (source.index_select(0, part) for part in indices.split(sizes))
    return (part.unflatten(0, shape) for part, shape in zip(parts, shapes, strict=True))


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    layout: Runs | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    if layout is None:
        return AttentionInterface()["sdpa"](module, query, key, value, attention_mask, **options)
    query, key, value = (states[0].transpose(0, 1).to(value.dtype) for states in (query, key, value))
    with sdpa_kernel(_KERNELS):
        return layout.attend(module, query, key, value, options.get("scaling"))[None], None


def has_flash_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    """Without one, transformers' attention on a plain row with grouped keys takes length² memory."""
    return device.type == "cpu" or (
        device.type == "cuda" and dtype != torch.float32 and torch.cuda.get_device_capability(device)[0] >= 8
    )


def accept_layouts(config: PreTrainedConfig) -> None:
    """For good, since checkpointing runs a block again long after the call. Other calls attend as usual."""
    AttentionInterface.register(_NAME, _attention)
    AttentionMaskInterface.register(_NAME, AttentionMaskInterface()["sdpa"])
    config._attn_implementation = _NAME


def layout_inputs(layout: Runs) -> dict[str, Any]:
    """The model's arguments. A mask of four dimensions, even an empty one, stops it from building its own."""
    no_mask = layout.positions.new_empty(1, 1, 0, 0)
    return {"layout": layout, "position_ids": layout.positions[None], "attention_mask": no_mask}
