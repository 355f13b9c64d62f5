"""Samples in the trainer's own process, from the very weights that are trained."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from datamodules.checks import require_positive
from datamodules.sampling import Prompt, Sample, SamplingSettings
from envs.errors import UserError
from modules.model.architecture import attention_widths, cache_bytes_per_token, mlp_width
from modules.model.attention import layout_inputs
from modules.model.backbone import POLICY, Backbone
from modules.model.projections import Copies, Factors, Projection, dequantized
from modules.samplers.base import PolicySampler
from modules.samplers.drawing import Replies
from modules.samplers.local.decoding import Decoder, bucket, is_card
from modules.samplers.local.graphs import GraphFailure
from modules.samplers.local.in_place import CardKernel
from modules.samplers.local.plain import sample_plain_rows
from modules.samplers.local.prefix_cache import PrefixCache, Row
from modules.samplers.local.slots import MAX_COPIED_KEYS, KeyValuePool, Segment, SlotBatch
from modules.samplers.local.states import STATES_PER_ROW, SavedStates, state_shapes
from modules.samplers.local.weight_copies import plan_copies, room_for_copies
from modules.scoring.out_of_memory import WHAT_HELPS, retrying

# Where the free memory is not known, as on a CPU. A token takes 36 KiB in Qwen2.5-3B.
DEFAULT_CACHE_BYTES = 9 * 2**28
# Where the run's own sizes are not known.
USUAL_ROWS, USUAL_CONTEXT = 64, 4096
MAX_DEFAULT_CACHE_TOKENS = USUAL_ROWS * USUAL_CONTEXT
SMALLEST_PREFILL = 64


class LocalSampler(PolicySampler):
    """Keeps its key-value cache across turns, and runs a prefix that prompts share once.

    Args:
        cache_tokens: Tokens that the key-value cache holds; null is what the episodes in play can need, as
            far as the free memory allows. Prompts that do not fit wait for the others, and a longer one runs
            alone.
        prefill_tokens: Prompt tokens in one forward pass.
        cuda_graphs: On a card, replays each decoding step as a graph.
    """

    def __init__(
        self, cache_tokens: int | None = None, prefill_tokens: int = 2048, cuda_graphs: bool = True
    ) -> None:
        require_positive("model.sampler", cache_tokens=cache_tokens, prefill_tokens=prefill_tokens)
        self.cache_tokens = cache_tokens
        self.prefill_tokens = prefill_tokens
        self.cuda_graphs = cuda_graphs
        self._decoder: Decoder | None = None
        self._copies: Copies = {}
        self._has_said_full = False

    def attach(self, backbone: Backbone, tokenizer: PreTrainedTokenizerBase) -> None:
        super().attach(backbone, tokenizer)
        self._find_device()
        self.fit_into(None)

    def _find_device(self) -> None:
        self._kernel = CardKernel(self.backbone.device)
        self._state_shapes = state_shapes(self.backbone) if self.backbone.path == "states" else None

    def fit_into(self, free_bytes: int | None) -> None:
        config, dtype, setup = self.backbone.config, self.backbone.dtype, getattr(self, "setup", None)
        rows = (setup and setup.parallel_episodes) or USUAL_ROWS
        self._context = (setup and setup.context_tokens) or USUAL_CONTEXT
        room = DEFAULT_CACHE_BYTES
        if free_bytes is not None:
            room = free_bytes - rollout_workspace(config, dtype, self.prefill_tokens, rows, self._context)
        self._max_rows: int | None = None
        if self._state_shapes:  # their states get up to half of the room
            per_row = STATES_PER_ROW * sum(state.nbytes for state in self._state_shapes.states())
            self._max_rows = max(1, room // 2 // per_row)
            room -= min(rows, self._max_rows) * per_row
        self.capacity = self.cache_tokens or default_cache_tokens(config, dtype, room, rows * self._context)
        self.copied_layers: dict[nn.Module, int] = {}
        if is_card(device := self.backbone.device) and self.backbone.path != "plain":
            spare = room - self.capacity * cache_bytes_per_token(config, dtype.itemsize)
            batches = sorted({bucket(count, device) for count in range(1, rows + 1)})
            self.copied_layers = plan_copies(self.backbone, batches, room_for_copies(free_bytes, spare))
        self._forget()

    @property
    def matches_trainer(self) -> bool:
        return self.backbone.dtype == torch.float32

    @property
    def shares_weights(self) -> bool:
        return True

    @property
    def windows(self) -> set[int | None]:
        """Those of the layers that have attended in this session."""
        return self._pool.windows

    @contextmanager
    def session(self) -> Iterator[None]:
        self._forget()
        try:
            yield
        finally:
            self._forget()  # the weights are about to change, and the update needs the memory

    def keep(self, sequences: Sequence[list[int]]) -> None:
        self._resting = sequences

    def sample(self, prompts: Sequence[Prompt], settings: SamplingSettings) -> list[Sample]:
        longest = max((len(prompt.context_ids) for prompt in prompts), default=0) + settings.max_tokens
        # Each reply has its own seed, so starting again changes none.
        while True:
            try:
                return retrying(
                    lambda: self._sample(prompts, settings, longest), lambda: self._shrink(longest)
                )
            except GraphFailure as failure:
                self.cuda_graphs = False
                warnings.warn(f"Decoding goes on without CUDA graphs, more slowly: {failure}.", stacklevel=1)
            self._forget()

    def _shrink(self, longest: int) -> None:
        if self.copied_layers:  # they only save time
            self.copied_layers = {}
            self._forget()
            warnings.warn(
                "The GPU ran out of memory in a rollout. Going on without 16-bit copies of the weights, "
                "which gives the same replies.",
                stacklevel=1,
            )
            return
        if self.capacity <= longest and self.prefill_tokens <= SMALLEST_PREFILL:
            raise UserError(f"The GPU's memory cannot hold even one turn of {longest} tokens. {WHAT_HELPS}")
        self.capacity = max(longest, self.capacity // 2)
        self.prefill_tokens = min(self.prefill_tokens, max(SMALLEST_PREFILL, self.prefill_tokens // 2))
        self._max_rows = self._max_rows and max(1, self._max_rows // 2)
        self._forget()
        warnings.warn(  # on whichever rank it happened
            f"The GPU ran out of memory in a rollout. Going on with cache_tokens={self.capacity} and "
            f"model.sampler.prefill_tokens={self.prefill_tokens}, which give the same replies.",
            stacklevel=1,
        )

    def _sample(self, prompts: Sequence[Prompt], settings: SamplingSettings, longest: int) -> list[Sample]:
        if longest > self.capacity or self._kernel.device != self.backbone.device:
            self.capacity = max(longest, self.capacity)
            self._forget()
        samples: list[Sample] = []
        while waiting := prompts[len(samples) :]:
            if self.backbone.path == "plain":
                wave = waiting[: self.capacity // longest]
                samples += sample_plain_rows(self.backbone, wave, settings, self.tokenizer)
                continue
            contexts = [prompt.context_ids for prompt in waiting]
            at_once = self._max_rows or len(contexts)
            later = [*contexts[at_once:], *self._resting]
            rows = self._cache.admit(contexts[:at_once], settings.max_tokens, later)
            if len(rows) < len(waiting):
                self._say_full(len(rows), len(waiting))
            self._copies = self._copies or {
                layer: (fewest, dequantized(layer, self.backbone.dtype))
                for layer, fewest in self.copied_layers.items()
            }
            with self.backbone.sampling(self._casts, self._copies):
                samples += self._decode(
                    rows, Replies(waiting[: len(rows)], settings, self.tokenizer), settings
                )
        return samples

    def _say_full(self, fitting: int, prompts: int) -> None:
        if not self._has_said_full:
            self._has_said_full = True
            warnings.warn(
                f"The sampler's cache of {self.capacity} tokens held only {fitting} of {prompts} prompts, so "
                "histories may be read again at every turn. That costs time and changes no result. Lower "
                "data.parallel_episodes, or raise model.sampler.cache_tokens if there is memory for it.",
                stacklevel=1,
            )

    def _forget(self) -> None:
        if self._kernel.device != self.backbone.device:  # Lightning moves the model when it ends
            self._find_device()
        self._cache = PrefixCache(self.capacity)
        self._pool = KeyValuePool(self.capacity)
        self._states = self._state_shapes and SavedStates(self.backbone, self._pool, self._state_shapes)
        self._casts: dict[Projection, Factors] = {}
        self._copies = {}
        self._resting = ()
        self._drop_decoder()

    def _drop_decoder(self) -> None:
        if self._decoder:
            self._decoder.close()
        self._decoder = None

    def _decoder_for(self, rows: list[Row], settings: SamplingSettings, constrains: bool = False) -> Decoder:
        """One serves a whole rollout, unless a later batch is larger than its first, or needs masks."""
        device, old = self.backbone.device, self._decoder
        size, width = bucket(len(rows), device), max(len(row.slots) for row in rows)
        constrains |= bool(old and old.constrains)
        fits = old and size <= old.size and width <= old.width
        if old and fits and (old.settings, old.constrains) == (settings, constrains):
            return old
        size, width = (
            max(size, old.size if old else 0),
            self._context if width <= self._context else 2 * width,
        )
        self._drop_decoder()
        graphs = self.cuda_graphs and is_card(device)
        self._decoder = Decoder(
            self.backbone,
            self._pool,
            self._kernel,
            settings,
            size,
            width,
            self._state_shapes,
            graphs,
            constrains,
        )
        return self._decoder

    def _decode(self, rows: list[Row], replies: Replies, settings: SamplingSettings) -> list[Sample]:
        decoder = self._decoder_for(rows, settings, replies.are_constrained)
        if self._states:
            hidden = self._states.prefill(rows, self._cache.kept_slots(), self.prefill_tokens, decoder.states)
        else:
            hidden = self._prefill(rows)
        for index, place in decoder.decode(rows, hidden, replies):
            row, fed = rows[index], replies.samples[index].token_ids[:-1]
            self._cache.remember(row.token_ids + fed, row.slots)
            if self._states:
                self._states.remember(row, len(fed), decoder.states, place)
        return replies.samples

    def _prefill(self, rows: list[Row]) -> Tensor:
        """Run every row's uncached tokens; return the state at the end of each."""
        passes: list[list[Segment]] = [[]]
        room = self.prefill_tokens
        last_segments = []
        count = 0
        for row in rows:
            start = row.cached
            while start < len(row.token_ids):
                if not room:
                    passes.append([])
                    room = self.prefill_tokens
                stop = min(len(row.token_ids), start + room)
                passes[-1].append(Segment(row.token_ids[start:stop], row.slots[:stop]))
                room, start, count = room - (stop - start), stop, count + 1
            last_segments.append(count - 1)
        return torch.cat([self._run(segments) for segments in passes])[last_segments]

    def _run(self, segments: list[Segment]) -> Tensor:
        batch = SlotBatch(segments, self._pool, self.backbone.config, self.backbone.device)
        return self.backbone.hidden_states(POLICY, batch.token_ids, batch.last_tokens, **layout_inputs(batch))


def default_cache_tokens(
    config: PreTrainedConfig,
    dtype: torch.dtype,
    room: int | None = None,
    needed: int = MAX_DEFAULT_CACHE_TOKENS,
) -> int:
    """What fits in `room` bytes, with the pool's spare slot."""
    per_token = max(1, cache_bytes_per_token(config, dtype.itemsize))
    return max(1, min(needed, (DEFAULT_CACHE_BYTES if room is None else room) // per_token - 1))


def rollout_workspace(
    config: PreTrainedConfig, dtype: torch.dtype, prefill_tokens: int, rows: int, context: int
) -> int:
    """The bytes that a rollout needs beside its cache."""
    queries, keys = attention_widths(config)
    tokens, copied = min(prefill_tokens, rows * context), max(context, min(MAX_COPIED_KEYS, rows * context))
    attending = tokens * (5 * queries + context) + 4 * copied * keys + 2 * context * queries
    prefill = tokens * 4 * config.hidden_size + max(attending, tokens * 4 * mlp_width(config))
    drawing = rows * config.vocab_size * 7 * 4  # in float32, with a cumulative sum in float64
    return max(prefill * dtype.itemsize, drawing)
