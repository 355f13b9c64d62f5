"""Reads prompts into a model with recurrent layers, going on from the states that earlier turns left.

A state cannot go back, so a window of history (`data.history_turns`) is always read again.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise, zip_longest

import numpy as np
import torch
from torch import Tensor

from modules.model.attention import layout_inputs
from modules.model.backbone import Backbone
from modules.model.recurrent import StateCache, cache_argument
from modules.samplers.local.prefix_cache import Row
from modules.samplers.local.slots import KeyValuePool, Segment, SlotBatch, Slots

State = list[Tensor]  # of every recurrent layer, for one sequence

# Saved at a branch, in the prompt and after the reply; the batch's, a step's copy, and two for a proof.
STATES_PER_ROW = 7
LONGEST_REWIND = 16


@torch.inference_mode()
def state_shapes(backbone: Backbone) -> StateCache:
    """A cache that has read one token."""
    cache = StateCache(backbone.config)
    segment = Segment([0], np.zeros(1, dtype=np.int64))
    _read(backbone, [segment], KeyValuePool(1), cache)
    return cache


class SavedStates:
    """A state is filed under the slot of the last token that it has read.

    No state can go back. So once a template is seen to rewrite the end of a turn, as those that drop
    reasoning do, a state is also saved just before that place in every prompt.
    """

    def __init__(self, backbone: Backbone, pool: KeyValuePool, shapes: StateCache) -> None:
        self._backbone, self._pool, self._shapes = backbone, pool, shapes
        self._saved: dict[int, State] = {}
        self._rewind: int | None = None  # tokens before a prompt's end
        self._to_prompt_end = np.full(pool.capacity, -1, dtype=np.int8)  # of slots near one, or in its reply

    def prefill(self, rows: Sequence[Row], waiting: Slots, budget: int, into: State) -> Tensor:
        """Returns the hidden state at the end of each row, and leaves its recurrent state in `into`.

        `waiting` has the slots of the sequences that will be continued later.
        """
        prompts = [row.slots[: len(row.token_ids)] for row in rows]
        passing = np.bincount(np.concatenate(prompts), minlength=self._pool.capacity)
        self._forget_all_but(waiting, rows, passing)
        worth_keeping = set(waiting[np.isin(waiting, list(self._saved))].tolist())
        plans = [self._plan(row, passing, budget, worth_keeping) for row in rows]
        ends, hidden = {int(prompt[-1]) for prompt in prompts}, dict[int, Tensor]()
        for level in zip_longest(*plans):
            segments = {int(segment.slots[-1]): segment for segment in level if segment}
            for batch in _of_equal_length(list(segments.values()), budget):
                hidden |= self._advance(batch)
            needed = worth_keeping | ends | segments.keys()
            self._saved = {slot: state for slot, state in self._saved.items() if slot in needed}
        final = [self._saved[prompt[-1]] for prompt in prompts]
        for target, parts in zip(into, zip(*final, strict=True), strict=True):
            target[: len(rows)] = torch.cat(parts)
        self._saved = {slot: state for slot, state in self._saved.items() if slot in worth_keeping}
        return torch.stack([hidden[prompt[-1]] for prompt in prompts])

    def remember(self, row: Row, fed: int, states: State, place: int | None) -> None:
        """After a reply, of which `fed` tokens were read. `place` is its row of `states`, if it has one."""
        length = len(row.token_ids)
        near_end = row.slots[max(0, length - LONGEST_REWIND - 1) : length + fed]
        self._to_prompt_end[near_end] = (np.arange(len(near_end))[::-1] - fed).clip(0)
        if place is not None:
            self._saved[int(near_end[-1])] = [state[place, None].clone() for state in states]

    def _forget_all_but(self, waiting: Slots, rows: Sequence[Row], passing: np.ndarray) -> None:
        alive = passing > 0
        alive[waiting] = True
        for row in rows:
            alive[row.slots[row.cached :]] = False  # these slots have new owners
        self._saved = {slot: state for slot, state in self._saved.items() if alive[slot]}
        self._to_prompt_end[~alive] = -1
        for slot in (row.slots[row.cached - 1] for row in rows if row.cached):
            if slot not in self._saved and passing[slot] == 1 and self._to_prompt_end[slot] >= 0:
                self._rewind = max(self._rewind or 0, int(self._to_prompt_end[slot]))

    def _plan(self, row: Row, passing: np.ndarray, budget: int, worth_keeping: set[int]) -> list[Segment]:
        """The row's unread tokens, cut wherever it parts from another, so that what they share runs once."""
        length = len(row.token_ids)
        slots = row.slots[:length]
        start = int(np.flatnonzero(np.isin(slots, list(self._saved))).max(initial=-1)) + 1
        kept = {int(stop) for stop in np.flatnonzero(np.diff(passing[slots])) + 1 if stop >= start}
        if self._rewind is not None and (mark := length - self._rewind) >= max(1, start):
            kept.add(mark)
        worth_keeping.update(int(slots[stop - 1]) for stop in kept)
        stops = sorted({start, *kept, *range(start, length, budget), length})
        return [Segment(row.token_ids[first:stop], slots[:stop]) for first, stop in pairwise(stops)]

    def _advance(self, segments: list[Segment]) -> dict[int, Tensor]:
        count, blank = len(segments[0].token_ids), [torch.zeros_like(one) for one in self._shapes.states()]
        before = [self._saved[s.slots[-count - 1]] if len(s.slots) > count else blank for s in segments]
        cache = self._shapes.over([torch.cat(parts) for parts in zip(*before, strict=True)])
        hidden = _read(self._backbone, segments, self._pool, cache)
        for place, segment in enumerate(segments):
            self._saved[int(segment.slots[-1])] = [state[place, None].clone() for state in cache.states()]
        return {int(segment.slots[-1]): state for segment, state in zip(segments, hidden, strict=True)}


def _read(backbone: Backbone, segments: list[Segment], pool: KeyValuePool, cache: StateCache) -> Tensor:
    batch, rows = SlotBatch(segments, pool, backbone.config, backbone.device), len(segments)
    inputs = layout_inputs(batch, rows) | {cache_argument(backbone.decoder): cache, "use_cache": True}
    return backbone.run(batch.token_ids.view(rows, -1), **inputs)[batch.last_tokens]


def _of_equal_length(segments: list[Segment], budget: int) -> Iterator[list[Segment]]:
    """A recurrent layer would read padding as text."""
    by_length = defaultdict(list)
    for segment in segments:
        by_length[len(segment.token_ids)].append(segment)
    for length, equal in by_length.items():
        size = max(1, budget // length)
        yield from (equal[first : first + size] for first in range(0, len(equal), size))
