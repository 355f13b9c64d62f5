"""Draws replies token by token from logits, each from its own random stream."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from datamodules.grammar.masks import Mask, masked
from datamodules.grammar.matching import Matcher
from datamodules.sampling import Prompt, Sample, SamplingSettings
from envs.errors import Diverged


def draw(logits: Tensor, temperature: float, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """A token for each row of float32 `logits`, and its log-prob. Those and `uniforms` are (rows, 1)."""
    logprobs = (logits / (temperature or 1.0)).log_softmax(-1)
    if temperature:
        cumulative = logprobs.exp().cumsum(-1, dtype=torch.float64)
        tokens = torch.searchsorted(cumulative, uniforms * cumulative[:, -1:], right=True)
        tokens = tokens.clamp(max=logits.shape[-1] - 1)
    else:
        tokens = logprobs.argmax(-1, keepdim=True)
    return tokens, logprobs.gather(-1, tokens)


class Replies:
    """The growing replies to a batch of prompts. A reply does not depend on its neighbours."""

    def __init__(
        self, prompts: Sequence[Prompt], settings: SamplingSettings, tokenizer: PreTrainedTokenizerBase
    ) -> None:
        self.samples = [Sample([], []) for _ in prompts]
        self.growing = set(range(len(prompts)))
        self._streams = [np.random.default_rng(prompt.seed) for prompt in prompts]
        self._settings, self._tokenizer = settings, tokenizer
        self._matchers = {row: Matcher(one.constraint) for row, one in enumerate(prompts) if one.constraint}
        self.are_constrained = bool(self._matchers)  # then each token must be added before the next is drawn

    def masks(self, rows: Sequence[int]) -> list[Mask]:
        """For their next tokens."""
        return [self._matchers[row].mask if row in self._matchers else None for row in rows]

    @property
    def unfinished(self) -> list[int]:
        return sorted(self.growing)

    def uniforms(self) -> np.ndarray:
        """All that the replies may need, (replies, tokens): the same numbers as `extend` would draw."""
        return np.stack([stream.random(self._settings.max_tokens) for stream in self._streams])

    def extend(self, logits: Tensor) -> None:
        """Add a token to each unfinished reply, from its row of float32 `logits`."""
        rows = self.unfinished
        uniforms = logits.new_tensor([[self._streams[row].random()] for row in rows], dtype=torch.float64)
        logits = masked(logits, self.masks(rows))
        drawn = [part.double() for part in draw(logits, self._settings.temperature, uniforms)]
        for row, pairs in zip(rows, torch.stack(drawn, -1).tolist(), strict=True):
            self.add(row, pairs)

    def add(self, row: int, drawn: Sequence[Sequence[float]]) -> list[int]:
        """Add tokens, each with its log-prob, up to the one that ends the reply. Returns the reply so far."""
        sample = self.samples[row]
        for token, logprob in drawn:
            if not math.isfinite(logprob):
                raise Diverged(
                    "The policy's logits are not finite. Lower model.sft_lr or model.lr, whichever trained "
                    "it last, or use bfloat16 in place of float16."
                )
            sample.token_ids.append(int(token))
            sample.logprobs.append(logprob)
            if matcher := self._matchers.get(row):
                sample.masks.append(matcher.mask)
            if has_ended(sample.token_ids, self._settings, self._tokenizer):
                self.growing.remove(row)
                self._matchers.pop(row, None)
                break
            if matcher:
                matcher.add(int(token))
        return sample.token_ids


def has_ended(token_ids: list[int], settings: SamplingSettings, tokenizer: PreTrainedTokenizerBase) -> bool:
    if token_ids[-1] in settings.stop_token_ids or len(token_ids) >= settings.max_tokens:
        return True
    if not settings.stop_strings:
        return False
    # A token holds at least one byte, so this many tokens cover any stop string.
    window = max(len(stop.encode()) + 1 for stop in settings.stop_strings)
    tail = tokenizer.decode(token_ids[-window:], clean_up_tokenization_spaces=False)
    return any(stop in tail for stop in settings.stop_strings)
