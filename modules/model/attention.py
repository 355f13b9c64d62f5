"""Attention for sequences that share prefixes.

The model sees one flat row of tokens, so no linear layer computes padding. A `Run` of that row names the
keys that it attends to, and sequences share a prefix by naming the same ones.
"""

import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

from modules.model import rectangles
from modules.model.rectangles import PLAIN_SOFTMAX, Weighing

Indices = NDArray[np.int64]

_NAME = "shared_prefixes"
# Not cuDNN's, which plans anew for each shape.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
MIN_PIECE_TOKENS = 128
# Query-key pairs of padding that cost about as much as one more kernel call.
MAX_PADDING = 2**14
MAX_PADDING_ON_A_CARD = 2**16
KEY_ALIGNMENT = 8  # CUDA's kernel copies a mask whose rows are stored at any other width, once a layer


class Layout(Protocol):
    """Says which keys each token of a pass attends to."""

    positions: Tensor

    def attend(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float | None, how: Weighing
    ) -> Tensor:
        """All tensors are (tokens, heads, width)."""


@dataclass(frozen=True)
class Run:
    """The row's next `count` tokens, which end the sequence whose keys are at `keys`."""

    count: int
    keys: Indices

    @property
    def before(self) -> int:
        return len(self.keys) - self.count

    @property
    def positions(self) -> Indices:
        return np.arange(self.before, len(self.keys))


def piece_tokens(config: PreTrainedConfig) -> int:
    """Under a mask a longer run is cut, so that its early tokens do not meet keys that they cannot see.

    Each piece copies its keys, and the wider the model, the less those comparisons matter.
    """
    return max(MIN_PIECE_TOKENS, config.hidden_size // 3)


def needs_no_mask(device: torch.device) -> bool:
    """Only a card's kernels can attend causally with fewer queries than keys."""
    return device.type == "cuda"


class Runs:
    """The layout of one forward pass, worked out once for all layers.

    Attention needs rectangles, so runs of like shape share one. In an *aligned* rectangle a column of queries
    has one position, which makes it plainly causal. In any other, a mask follows each row's positions.
    A rectangle copies at most `max_keys` keys, unless it has a single row.
    """

    def __init__(
        self,
        runs: Sequence[Run],
        config: PreTrainedConfig,
        device: torch.device,
        max_keys: float = math.inf,
        max_padding: int | None = None,
    ) -> None:
        self._aligned = needs_no_mask(device) or not any(run.before for run in runs)
        longest = math.inf if self._aligned else piece_tokens(config)
        pieces = [piece for run in runs for piece in _cut(run, longest)]
        counts = np.array([piece.count for piece in pieces])
        befores = np.array([piece.before for piece in pieces])
        starts = counts.cumsum() - counts
        if max_padding is None:
            max_padding = MAX_PADDING_ON_A_CARD if device.type == "cuda" else MAX_PADDING
        queries, keys, outputs, placed = [], [], np.empty(counts.sum(), dtype=np.int64), 0
        for rows in _rectangles(pieces, self._aligned, max_padding, max_keys):
            indents = (befores[rows] - befores[rows].min()) * self._aligned
            steps = np.arange((indents + counts[rows]).max()) - indents[:, None]
            # Padding repeats real entries: an unwritten key may hold NaN, which no mask removes.
            real_steps = steps.clip(0, counts[rows, None] - 1)
            queries.append(starts[rows, None] + real_steps)
            keys.append(_key_table([pieces[row].keys for row in rows]))
            own = np.flatnonzero(steps == real_steps)
            outputs[queries[-1].ravel()[own]] = placed + own
            placed += steps.size
        tables = [[run.positions for run in runs], queries, keys, [outputs]]
        flat = [np.concatenate(table, axis=None) for table in tables]
        on_device = torch.as_tensor(np.concatenate(flat), device=device).split(list(map(len, flat)))
        self.positions, self._queries, self._keys, self._outputs = on_device
        self._in_order = np.array_equal(flat[1], np.arange(len(outputs)))
        self._query_shapes = [table.shape for table in queries]
        self._key_shapes = [table.shape for table in keys]
        self._masks: dict[tuple[int, int | None], Tensor] = {}

    def attend(
        self,
        layer: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float | None,
        how: Weighing = PLAIN_SOFTMAX,
    ) -> Tensor:
        """All are (tokens, heads, width)."""
        gathered = zip(
            _gather(query, None if self._in_order else self._queries, self._query_shapes),
            _gather(key, self._keys, self._key_shapes),
            _gather(value, self._keys, self._key_shapes),
            strict=True,
        )
        outputs = []
        with sdpa_kernel(_KERNELS):
            for index, states in enumerate(gathered):
                queries, keys, values = (part.transpose(1, 2) for part in states)
                window = how.window if how.window and how.window < keys.shape[2] else None
                if how.needs_scores:
                    mask = self._mask(index, window, query.dtype)
                    output = rectangles.by_scores(queries, keys, values, mask, scale, how)
                elif window or not self._aligned:
                    mask = self._mask(index, window, query.dtype)
                    output = rectangles.masked(queries, keys, values, mask, scale)
                else:
                    output = rectangles.causal(queries, keys, values, scale)
                outputs.append(output.transpose(1, 2).flatten(0, 1))
        joined = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
        return joined if self._in_order else joined.index_select(0, self._outputs)

    def _mask(self, index: int, window: int | None, dtype: torch.dtype) -> Tensor:
        if (index, window) not in self._masks:
            first, shape = sum(map(math.prod, self._query_shapes[:index])), self._query_shapes[index]
            positions = self.positions[self._queries[first : first + math.prod(shape)]].view(*shape, 1)
            width = self._key_shapes[index][1]
            keys = torch.arange(width + -width % KEY_ALIGNMENT, device=positions.device)
            hidden = keys > positions
            if window:
                hidden |= keys <= positions - window
            mask = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)
            self._masks[index, window] = mask[:, None, :, :width]
        return self._masks[index, window]


def _cut(run: Run, longest: float) -> Iterator[Run]:
    size = math.ceil(run.count / max(1, math.ceil(run.count / longest)))
    for start in range(0, run.count, size):
        stop = min(start + size, run.count)
        yield Run(stop - start, run.keys[: run.before + stop])


def _rectangles(pieces: list[Run], aligned: bool, max_padding: int, max_keys: float) -> list[list[int]]:
    shapes = [(piece.count, len(piece.keys)) for piece in pieces]
    groups: list[list[int]] = [[]]
    longest = width = useful = 0
    first = math.inf
    for row in sorted(range(len(shapes)), key=lambda row: (shapes[row][0].bit_length(), shapes[row][1])):
        count, keys = shapes[row]
        longest, width, useful = max(longest, count), max(width, keys), useful + count * keys
        first = min(first, keys - count)
        copied, height = (len(groups[-1]) + 1) * width, width - first if aligned else longest
        if groups[-1] and (copied * height - useful > max_padding or copied > max_keys):
            groups.append([])
            longest, width, useful, first = count, keys, count * keys, keys - count
        groups[-1].append(row)
    return groups


def _key_table(rows: list[Indices]) -> Indices:
    table = np.empty((len(rows), max(map(len, rows))), dtype=np.int64)
    for place, keys in enumerate(rows):
        table[place, : len(keys)], table[place, len(keys) :] = keys, keys[0]
    return table


def _gather(source: Tensor, indices: Tensor | None, shapes: list[tuple[int, ...]]) -> Iterator[Tensor]:
    sizes = [math.prod(shape) for shape in shapes]
    parts: Iterable[Tensor]
    if indices is None:
        parts = source.split(sizes) if len(sizes) > 1 else [source]
    elif source.requires_grad:  # each selection would cost a whole gradient of `source`
        parts = source.index_select(0, indices).split(sizes)
    elif source.stride(0) < source.stride(1):  # the sampler's pool, which is stored head by head
        parts = (
            source.transpose(0, 1).index_select(1, part).transpose(0, 1) for part in indices.split(sizes)
        )
    else:
        parts = (source.index_select(0, part) for part in indices.split(sizes))
    return (part.unflatten(0, shape) for part, shape in zip(parts, shapes, strict=True))


def _attention(
    usual: str,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    layout: Layout | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    if layout is None:
        attend = AttentionInterface().get(usual) or sys.modules[module.__module__].eager_attention_forward
        return attend(module, query, key, value, attention_mask, **options)
    rows = len(query)
    query, key, value = (
        states.transpose(1, 2).flatten(0, 1).to(value.dtype) for states in (query, key, value)
    )
    how = Weighing(options.get("sliding_window"), options.get("softcap"), options.get("s_aux"))
    return layout.attend(module, query, key, value, options.get("scaling"), how).unflatten(
        0, (rows, -1)
    ), None


def has_flash_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    """Without one, a card's attention needs a copy of the keys for each query head."""
    if device.type == "cpu":
        return True
    # Only torch knows: an AMD card's capability is not NVIDIA's, and some builds lack the kernel.
    queries, keys = (torch.empty(1, heads, 8, 128, device=device, dtype=dtype) for heads in (2, 1))
    return rectangles.flash_serves(queries, keys, keys)


def accept_layouts(config: PreTrainedConfig) -> None:
    """For good, since checkpointing runs a block again long after the call. Other calls attend as usual."""
    usual = "eager" if config._attn_implementation == "eager" else "sdpa"
    name = f"{_NAME}_or_{usual[0]}"  # transformers reads meaning into a name that holds one of its own
    AttentionInterface.register(name, partial(_attention, usual))
    AttentionMaskInterface.register(name, AttentionMaskInterface()[usual])
    config._attn_implementation = name


def layout_inputs(layout: Layout, rows: int = 1) -> dict[str, Any]:
    """The model's arguments. A mask of four dimensions, even an empty one, stops it from building its own."""
    no_mask = layout.positions.new_empty(rows, 1, 0, 0)
    return {"layout": layout, "position_ids": layout.positions.view(rows, -1), "attention_mask": no_mask}
