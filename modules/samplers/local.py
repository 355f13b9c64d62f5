"""Samples in the trainer's own process, from the very weights that are trained."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from datamodules.checks import require_positive
from datamodules.sampling import Prompt, Sample, SamplingSettings
from envs.errors import UserError
from modules.model.architecture import attention_widths
from modules.model.attention import layout_inputs
from modules.model.backbone import POLICY, Backbone
from modules.samplers.base import PolicySampler
from modules.samplers.drawing import Replies
from modules.samplers.plain import sample_plain_rows
from modules.samplers.prefix_cache import PrefixCache, Row
from modules.samplers.slots import KeyValuePool, Segment, SlotBatch
from modules.training.out_of_memory import WHAT_HELPS, retrying

# A token's keys and values take 36 KiB in Qwen2.5-3B, and three times that in Llama 3.2 3B.
DEFAULT_CACHE_BYTES = 9 * 2**28
MAX_DEFAULT_CACHE_TOKENS = 65536
SMALLEST_PREFILL = 64


class LocalSampler(PolicySampler):
    """Keeps its key-value cache across turns, and runs a prefix that prompts share once.

    Args:
        cache_tokens: Tokens that the key-value cache holds; null is what fits in 2.25 GiB. Prompts that do
            not fit wait for the others, and a longer one runs alone.
        prefill_tokens: Prompt tokens in one forward pass.
    """

    def __init__(self, cache_tokens: int | None = None, prefill_tokens: int = 2048) -> None:
        require_positive("model.sampler", cache_tokens=cache_tokens, prefill_tokens=prefill_tokens)
        self.cache_tokens = cache_tokens
        self.prefill_tokens = prefill_tokens

    def attach(self, backbone: Backbone, tokenizer: PreTrainedTokenizerBase) -> None:
        super().attach(backbone, tokenizer)
        self.capacity = self.cache_tokens or default_cache_tokens(backbone.config, backbone.dtype)
        self._forget()

    @property
    def matches_trainer(self) -> bool:
        return self.backbone.dtype == torch.float32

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
        return retrying(lambda: self._sample(prompts, settings, longest), lambda: self._shrink(longest))

    def _shrink(self, longest: int) -> None:
        if self.capacity <= longest and self.prefill_tokens <= SMALLEST_PREFILL:
            raise UserError(f"The GPU's memory cannot hold even one turn of {longest} tokens. {WHAT_HELPS}")
        self.capacity = max(longest, self.capacity // 2)
        self.prefill_tokens = min(self.prefill_tokens, max(SMALLEST_PREFILL, self.prefill_tokens // 2))
        self._forget()
        warnings.warn(  # on whichever rank it happened
            f"The GPU ran out of memory in a rollout. Going on with cache_tokens={self.capacity} and "
            f"model.sampler.prefill_tokens={self.prefill_tokens}, which give the same replies.",
            stacklevel=1,
        )

    @torch.no_grad()
    def _sample(self, prompts: Sequence[Prompt], settings: SamplingSettings, longest: int) -> list[Sample]:
        if longest > self.capacity:
            self.capacity = longest
            self._forget()
        samples: list[Sample] = []
        while waiting := prompts[len(samples) :]:
            if self.backbone.serves_trees:
                contexts = [prompt.context_ids for prompt in waiting]
                rows = self._cache.admit(contexts, settings.max_tokens, self._resting)
                samples += self._decode(rows, Replies(waiting[: len(rows)], settings, self.tokenizer))
            else:
                wave = waiting[: self.capacity // longest]
                samples += sample_plain_rows(self.backbone, wave, settings, self.tokenizer)
        return samples

    def _forget(self) -> None:
        self._cache = PrefixCache(self.capacity)
        self._pool = KeyValuePool(self.capacity)
        self._resting = ()

    def _decode(self, rows: list[Row], replies: Replies) -> list[Sample]:
        replies.extend(self.backbone.logits(self._prefill(rows)))
        while replies.unfinished:
            growing = [(rows[index], replies.samples[index].token_ids) for index in replies.unfinished]
            segments = [
                Segment(reply[-1:], row.slots[: len(row.token_ids) + len(reply)]) for row, reply in growing
            ]
            replies.extend(self.backbone.logits(self._run(segments)))
        for row, sample in zip(rows, replies.samples, strict=True):
            self._cache.remember(row.token_ids + sample.token_ids[:-1], row.slots)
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
        return self.backbone.hidden_states(POLICY, batch.token_ids, **layout_inputs(batch))[batch.last_tokens]


def default_cache_tokens(config: PreTrainedConfig, dtype: torch.dtype) -> int:
    per_token = 2 * config.num_hidden_layers * attention_widths(config)[1] * dtype.itemsize
    return min(MAX_DEFAULT_CACHE_TOKENS, DEFAULT_CACHE_BYTES // per_token)
