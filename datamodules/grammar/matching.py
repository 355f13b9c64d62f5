"""Follows one reply through its grammars, with llguidance."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from llguidance.hf import from_tokenizer
from transformers import PreTrainedTokenizerBase

from datamodules.grammar.masks import compressed
from envs.errors import UserError

_SPECIAL = b"\xff"  # begins a token that llguidance matches with no text


class Unenforceable(UserError):
    def __init__(self, reason: str) -> None:
        super().__init__(f"A request's JSON schema or strict tools cannot be enforced: {reason}")


@dataclass(frozen=True)
class Constraint:
    """A reply fits one of the grammars in `choices`, and `guard` too. The ids in `begun` are in its prompt.

    One grammar for all choices would not do: its lexer would commit to the first that could go on.
    """

    vocabulary: LLTokenizer
    choices: Sequence[str]
    guard: str
    begun: Sequence[int] = ()


class Matcher:
    """`mask` is for the next token."""

    def __init__(self, constraint: Constraint) -> None:
        limits = LLParserLimits(verbose_errors=False)
        new = partial(LLMatcher, constraint.vocabulary, log_level=0, limits=limits)
        self._bits = {one: _bits(one) for one in map(new, [constraint.guard, *constraint.choices])}
        self._guard = next(iter(self._bits))
        self._combine()
        for token in constraint.begun:
            self.add(token)

    def add(self, token: int) -> None:
        going_on = [one for one, bits in self._bits.items() if bits[token // 8] >> token % 8 & 1]
        for matcher in going_on:
            matcher.consume_token(token)
        self._bits = {one: _bits(one) for one in going_on}
        self._combine()

    def _combine(self) -> None:
        choices = [bits for one, bits in self._bits.items() if one is not self._guard]
        if not (choices and self._guard in self._bits):
            raise Unenforceable("the reply's given beginning does not fit.")
        if not (bits := np.bitwise_or.reduce(choices) & self._bits[self._guard]).any():
            raise Unenforceable("it demands text that would end the reply's reasoning.")
        self.mask = compressed(bits.tobytes())


def _bits(matcher: LLMatcher) -> np.ndarray:
    bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
    if matcher.is_error():
        raise Unenforceable(f"{matcher.get_error():.300}")
    return bits


@lru_cache(maxsize=2)
def vocabulary_of(tokenizer: PreTrainedTokenizerBase, stop_token_ids: frozenset[int]) -> LLTokenizer:
    """Replies are parsed as text, so each token stands for its text. Only those that end one are special."""
    stops = sorted(stop_token_ids)
    try:
        usual = from_tokenizer(tokenizer, eos_token=stops[0], slices=[])  # type: ignore[arg-type]
    except ValueError as error:
        raise Unenforceable(f"llguidance cannot read this model's tokenizer: {error}") from error
    return LLTokenizer(TokenizerWrapper(_Spelling(usual, stops)), eos_token=stops)


class _Spelling:
    bos_token_id = None

    def __init__(self, usual: LLTokenizer, stops: list[int]) -> None:
        self._usual, self.eos_token_id = usual, stops[0]
        self.tokens = [usual.decode_bytes([token]) for token in range(usual.vocab_size)]
        for stop in stops:
            self.tokens[stop] = _SPECIAL + self.tokens[stop]

    def __call__(self, text: bytes) -> list[int]:
        return self._usual.tokenize_bytes(text)
