"""The card's kernel for `StepLayout`. Each row's keys are split over programs, whose parts are then joined.

Its launch does not depend on the rows' lengths, so one CUDA graph serves contexts as they grow.
"""

# mypy: allow-untyped-defs

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from modules.model.rectangles import Weighing

PROGRAMS = 256  # enough to fill a consumer card
MAX_SPLITS = 32
ELEMENTS_PER_BLOCK = 4096  # of keys; with values and weights, that fits a T4's shared memory
SMALLEST_DOT = 16


@triton.jit
def _attend_to_split(
    queries, keys, values, table, positions, parts, tops, totals,
    slots_per_head, table_stride, scale, window, cap,
    SHARING: tl.constexpr, KEY_WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr, CAPPED: tl.constexpr,
    HEADS: tl.constexpr, KEYS: tl.constexpr, KEY_SPAN: tl.constexpr, VALUE_SPAN: tl.constexpr,
):  # fmt: skip
    row, key_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    splits = tl.num_programs(2)
    end = tl.load(positions + row).to(tl.int32) + 1
    first = tl.maximum(end - window, 0)
    share = tl.cdiv(tl.cdiv(end - first, splits), KEYS) * KEYS
    start = first + split * share
    stop = tl.minimum(start + share, end)

    sharer, key_place, value_place = tl.arange(0, HEADS), tl.arange(0, KEY_SPAN), tl.arange(0, VALUE_SPAN)
    head = (row * tl.num_programs(1) + key_head) * SHARING + sharer
    is_head, in_key, in_value = sharer < SHARING, key_place < KEY_WIDTH, value_place < VALUE_WIDTH
    query = tl.load(
        queries + head[:, None] * KEY_WIDTH + key_place[None, :], is_head[:, None] & in_key[None, :], 0.0
    )
    top = tl.full([HEADS], float("-inf"), tl.float32)
    total = tl.zeros([HEADS], tl.float32)
    summed = tl.zeros([HEADS, VALUE_SPAN], tl.float32)
    while start < stop:
        column = start + tl.arange(0, KEYS)
        seen = column < stop
        slot = tl.load(table + row * table_stride + column, seen, 0) + key_head * slots_per_head
        key = tl.load(
            keys + slot[:, None] * KEY_WIDTH + key_place[None, :], seen[:, None] & in_key[None, :], 0.0
        )
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        if CAPPED:
            scores = cap * (2 * tl.sigmoid(2 * scores / cap) - 1)  # cap · tanh(scores / cap)
        scores = tl.where(seen[None, :], scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, fade = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        value = tl.load(
            values + slot[:, None] * VALUE_WIDTH + value_place[None, :],
            seen[:, None] & in_value[None, :],
            0.0,
        )
        summed = summed * fade[:, None] + tl.dot(weights.to(value.dtype), value, input_precision="ieee")
        total = total * fade + tl.sum(weights, 1)
        top = new_top
        start += KEYS

    part = head * splits + split
    tl.store(tops + part, top, is_head)
    tl.store(totals + part, total, is_head)
    tl.store(
        parts + part[:, None] * VALUE_WIDTH + value_place[None, :],
        summed,
        is_head[:, None] & in_value[None, :],
    )


@triton.jit
def _join_splits(
    parts, tops, totals, sinks, outputs,
    SPLITS: tl.constexpr, VALUE_WIDTH: tl.constexpr, VALUE_SPAN: tl.constexpr, HAS_SINKS: tl.constexpr,
):  # fmt: skip
    head = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    part, place = head * SPLITS + tl.arange(0, SPLITS), tl.arange(0, VALUE_SPAN)
    top = tl.load(tops + part)
    highest = tl.max(top, 0)
    fade = tl.exp(top - highest)  # 0 for a split that had no keys
    total = tl.sum(tl.load(totals + part) * fade, 0)
    if HAS_SINKS:
        total += tl.exp(tl.load(sinks + tl.program_id(1)).to(tl.float32) - highest)
    summed = tl.load(
        parts + part[:, None] * VALUE_WIDTH + place[None, :], (place < VALUE_WIDTH)[None, :], 0.0
    )
    output = tl.sum(summed * fade[:, None], 0) / total
    tl.store(outputs + head * VALUE_WIDTH + place, output.to(outputs.dtype.element_ty), place < VALUE_WIDTH)


@cache
def uses_tensor_cores(device: torch.device, dtype: torch.dtype) -> bool:
    """Triton leaves out a T4's, and they have no exact float32."""
    on_nvidia = device.type == "cuda" and not torch.version.hip
    return dtype != torch.float32 and not (on_nvidia and torch.cuda.get_device_capability(device)[0] < 8)


def block_sizes(sharing: int, key_width: int, value_width: int, tensor_cores: bool) -> dict[str, int]:
    """Triton's blocks are powers of two.

    Without tensor cores a product is worked out in registers, and those spill unless the heads go unpadded
    and more warps share them.
    """
    key_span, value_span = (max(SMALLEST_DOT, triton.next_power_of_2(n)) for n in (key_width, value_width))
    heads = max(SMALLEST_DOT if tensor_cores else 1, triton.next_power_of_2(sharing))
    keys = max(SMALLEST_DOT, min(64, ELEMENTS_PER_BLOCK // max(key_span, value_span)))
    if not tensor_cores and heads >= SMALLEST_DOT:
        keys = SMALLEST_DOT
    spans = {"KEY_SPAN": key_span, "VALUE_SPAN": value_span}
    return {"HEADS": heads, "KEYS": keys, **spans, "num_warps": 4 if tensor_cores else 8}


def attend_in_pool(
    query: Tensor, keys: Tensor, values: Tensor, table: Tensor, positions: Tensor, scale: float, how: Weighing
) -> Tensor:
    """`keys` and `values` are a `KeyValuePool`'s. The result is (rows, heads, width), as the query is."""
    (rows, heads, key_width), (slots, key_heads, value_width) = query.shape, values.shape
    splits = min(MAX_SPLITS, triton.next_power_of_2(triton.cdiv(PROGRAMS, rows * key_heads)))
    parts = query.new_empty(rows, heads, splits, value_width, dtype=torch.float32)
    tops, totals = (parts.new_empty(rows, heads, splits) for _ in range(2))
    outputs = query.new_empty(rows, heads, value_width)
    blocks = block_sizes(
        heads // key_heads, key_width, value_width, uses_tensor_cores(query.device, query.dtype)
    )
    _attend_to_split[rows, key_heads, splits](
        query.contiguous(), keys, values, table, positions, parts, tops, totals,
        slots, table.stride(0), scale, how.window or table.stride(0), how.cap or 1.0,
        SHARING=heads // key_heads, KEY_WIDTH=key_width, VALUE_WIDTH=value_width, CAPPED=how.cap is not None,
        **blocks,
    )  # fmt: skip
    _join_splits[rows, heads](
        parts, tops, totals, tops if how.sinks is None else how.sinks, outputs,
        SPLITS=splits, VALUE_WIDTH=value_width, VALUE_SPAN=blocks["VALUE_SPAN"],
        HAS_SINKS=how.sinks is not None,
    )  # fmt: skip
    return outputs
