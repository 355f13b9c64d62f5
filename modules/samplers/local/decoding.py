"""Decoding as one function of fixed-shape tensors, which stay on the device from step to step.

No library's decoder is used, because a run must repeat: transformers' continuous batching lets timing decide
its batches and draws. FlexAttention would compile for each shape, and shares prefixes only in whole pages.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig

from datamodules.grammar.masks import Mask, bits_of, within
from datamodules.sampling import SamplingSettings
from modules.model.attention import layout_inputs
from modules.model.backbone import Backbone
from modules.model.recurrent import StateCache, cache_argument
from modules.samplers.drawing import Replies, draw
from modules.samplers.local.graphs import Replayed
from modules.samplers.local.in_place import CardKernel, StepLayout
from modules.samplers.local.prefix_cache import Row
from modules.samplers.local.slots import KeyValuePool

STEPS_BETWEEN_LOOKS = 4  # on a card; each look makes the host wait, and may be followed by one upload
SHORTEST_REACH = 256  # of a graph; a shorter one would save less than its capture costs


def is_card(device: torch.device) -> bool:
    return device.type == "cuda"


def bucket(rows: int, device: torch.device) -> int:
    """The batch that runs for so many rows. A card has few sizes, because each needs a graph of its own."""
    if not is_card(device):
        return rows
    power = 1 << (rows - 1).bit_length()
    return power * 3 // 4 if power >= 32 and rows <= power * 3 // 4 else power


class Decoder:
    """Up to `size` replies that grow together. Those still growing are kept in the first rows.

    Args:
        width: The longest sequence, with its reply.
        recurrent: For a model with recurrent layers, a cache that shows the shapes of their states.
        graphs: Whether to replay steps as CUDA graphs.
        constrains: Whether each draw goes through a mask.
    """

    def __init__(
        self,
        backbone: Backbone,
        pool: KeyValuePool,
        kernel: CardKernel,
        settings: SamplingSettings,
        size: int,
        width: int,
        recurrent: StateCache | None = None,
        graphs: bool = False,
        constrains: bool = False,
    ) -> None:
        self.settings, self.size, self.width, self.constrains = settings, size, width, constrains
        self._backbone, self._pool, self._kernel = backbone, pool, kernel
        self._device = backbone.device
        zeros = partial(torch.zeros, device=self._device, dtype=torch.int64)
        self._table = zeros(size, width)  # each row's slots
        self._tokens = zeros(size, 1)  # the next to be fed
        self._positions = zeros(size)  # of those tokens
        self._growing = zeros(size, dtype=torch.bool)
        self._draws = zeros(size, settings.max_tokens, dtype=torch.float64)
        self._drawn = zeros(size, settings.max_tokens, 2, dtype=torch.float64)  # tokens and log-probs
        self._count = zeros(1)  # of tokens drawn for each row
        self._allowed = self._bits([None] * size * constrains)  # of the next draw
        self._stops = torch.tensor([-1, *sorted(settings.stop_token_ids)], device=self._device)
        self._recurrent, self._cache_argument = recurrent, cache_argument(backbone.decoder)
        self.states = [one.new_zeros(size, *one.shape[1:]) for one in recurrent.states()] if recurrent else []
        self._caches: dict[int, StateCache] = {}
        self._replayed: dict[tuple[int, int], Callable[[], None]] | None = {} if graphs else None
        self._graphs: list[Any] = []

    def step(self, rows: int, reach: int) -> Tensor:
        """Feed the first `rows` their tokens, and draw the next. Attention looks at `reach` slots of each."""
        layout = StepLayout(self._pool, self._table[:rows, :reach], self._positions[:rows], self._kernel)
        inputs, growing = layout_inputs(layout, rows), self._growing[:rows]
        if self._recurrent:
            inputs |= {self._cache_argument: self._caches[rows], "use_cache": True}
        before = [state[:rows].clone() for state in self.states]
        logits = self._backbone.logits(self._backbone.run(self._tokens[:rows], **inputs))
        for state, earlier in zip(self.states, before, strict=True):  # a reply that has ended keeps its state
            state[:rows] = torch.where(growing.view(-1, *[1] * (state.ndim - 1)), state[:rows], earlier)
        self._positions[:rows] += growing
        self._draw(logits)
        return logits

    def decode(
        self, rows: Sequence[Row], hidden: Tensor, replies: Replies
    ) -> Iterator[tuple[int, int | None]]:
        """Fill in `replies`, from the state at the end of each prompt.

        As a reply ends, this gives its index, and the row of `states` that has read all of it but its last
        token; or None, where the device did not know of the end.
        """
        places = list(range(len(rows)))  # the reply in each row
        self._allow(replies, places)
        batch = self.begin(rows, hidden, replies.uniforms())
        seen, drawn, limit = 0, 1, self.settings.max_tokens
        between_looks = STEPS_BETWEEN_LOOKS if is_card(self._device) and not self.constrains else 1
        while True:
            if drawn - seen == between_looks or drawn == limit:
                going_on = []
                for row, pairs in enumerate(self._drawn[: len(places), seen:drawn].tolist()):
                    if places[row] not in replies.growing:
                        continue
                    token_ids = replies.add(places[row], pairs)
                    if places[row] in replies.growing:
                        going_on.append(row)
                    else:
                        stood_still = len(token_ids) == drawn or token_ids[-1] in self.settings.stop_token_ids
                        yield places[row], row if stood_still else None
                if not going_on:
                    return
                seen, smaller = drawn, bucket(len(going_on), self._device)
                if smaller < batch:
                    order = [*going_on, *sorted(set(range(len(places))) - set(going_on))][:smaller]
                    batch, places = smaller, [places[row] for row in order]
                    self._move_to_front(order)
            self._allow(replies, places)
            self._run(batch, drawn + max(len(rows[place].token_ids) for place in places))
            drawn += 1

    def begin(self, rows: Sequence[Row], hidden: Tensor, uniforms: np.ndarray) -> int:
        """Load the rows, and draw their first tokens. Returns the size of their batch."""
        batch, count = bucket(len(rows), self._device), len(rows)
        table = np.full((batch, 1 + max(len(row.slots) for row in rows)), self._pool.spare_slot)
        table[:, 0] = 0  # the first column carries the positions
        for place, row in enumerate(rows):
            table[place, : 1 + len(row.slots)] = np.concatenate([[len(row.token_ids)], row.slots])
        uploaded = torch.as_tensor(table, device=self._device)
        self._positions[:batch], self._table[:batch, : table.shape[1] - 1] = uploaded[:, 0], uploaded[:, 1:]
        self._draws[:count] = torch.as_tensor(uniforms, device=self._device)
        self._growing[:batch] = self._positions[:batch] > 0
        for tensor in (self._tokens, self._draws, *self.states):
            tensor[count:batch].zero_()  # padding rows share the spare slot, so all must write the same
        self._count.zero_()
        self._draw(self._backbone.logits(hidden))
        self._prepare(batch)
        return batch

    def _allow(self, replies: Replies, places: list[int]) -> None:
        if self.constrains:
            padding = [None] * (bucket(len(places), self._device) - len(places))
            self._allowed[: len(places) + len(padding)] = self._bits([*replies.masks(places), *padding])

    def _bits(self, masks: Sequence[Mask]) -> Tensor:
        return bits_of(masks, self._backbone.config.vocab_size, self._device)

    def _draw(self, logits: Tensor) -> None:
        rows = len(logits)
        logits = within(logits, self._allowed[:rows]) if self.constrains else logits
        uniforms = self._draws[:rows].index_select(1, self._count)
        tokens, logprobs = draw(logits, self.settings.temperature, uniforms)
        self._drawn[:rows].index_copy_(1, self._count, torch.stack([tokens.double(), logprobs.double()], -1))
        self._tokens[:rows] = tokens
        self._growing[:rows] &= (tokens != self._stops).all(-1)
        self._count += 1

    def _move_to_front(self, order: list[int]) -> None:
        indices = torch.tensor(order, device=self._device)
        for tensor in (self._table, self._tokens, self._positions, self._growing, self._draws, *self.states):
            tensor[: len(order)] = tensor.index_select(0, indices)
        self._prepare(len(order))

    def _prepare(self, rows: int) -> None:
        if self._recurrent and rows not in self._caches:
            self._caches[rows] = self._recurrent.over([state[:rows] for state in self.states])

    def _run(self, rows: int, reach: int) -> None:
        if self._replayed is None:
            self.step(rows, reach)
            return
        # The kernel stops at each row's end. Without it a step copies all that its graph can reach.
        reach = self.width if self._kernel.in_use else bucket(max(reach, SHORTEST_REACH), self._device)
        shape = rows, min(reach, self.width)
        if shape not in self._replayed:
            changed = [self._tokens, self._positions, self._growing, self._drawn, self._count]
            changed += [state[:rows] for state in self.states]
            self._replayed[shape] = Replayed(partial(self.step, *shape), changed, self._graphs)
        with _experts_without_waits(self._backbone.config):
            self._replayed[shape]()

    def close(self) -> None:
        """Its graphs refer back to it, so without this the pool would outlive the rollout."""
        self._replayed, self._graphs = None, []


@contextmanager
def _experts_without_waits(config: PreTrainedConfig) -> Iterator[None]:
    """A mixture of experts would otherwise run one way in a capture, and another, which waits, outside it."""
    usual = getattr(config, "_experts_implementation", None)
    config._experts_implementation = "batched_mm"
    try:
        yield
    finally:
        config._experts_implementation = usual
