"""Between ids and pieces of text that stand in the middle of a prompt."""

import re
from collections import OrderedDict
from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

from datamodules.chat.template import OPEN

# Each prompt has the earlier observations again. This holds those of 64 episodes of 4,096 tokens.
CACHED_TOKENS = 2**18


class Encoding:
    """`markup` are tokens that lay out turns, but that the tokenizer does not call special."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, markup: Sequence[str]) -> None:
        self._tokenizer = tokenizer
        self._markup = re.compile("|".join(map(re.escape, markup)) or "(?!)")
        self._cache: OrderedDict[tuple[str, bool], list[int]] = OrderedDict()
        self._cached_tokens = 0
        # SentencePiece puts a space before a text, and takes one away in decoding.
        self._letter = self._encode("a")
        self._adds_space = self.decode(2 * self._letter) != "aa"

    def layout(self, text: str, is_first: bool) -> list[int]:
        """The template's own text, in which special tokens are meant."""
        key = text, is_first
        if key in self._cache:
            self._cache.move_to_end(key)
            return self._cache[key]
        ids = self._cache[key] = self._encode(text) if is_first else self.continuing(text)
        self._cached_tokens += len(ids) + 1
        while self._cached_tokens > CACHED_TOKENS:
            self._cached_tokens -= len(self._cache.popitem(last=False)[1]) + 1
        return ids

    def literal(self, text: str) -> list[int]:
        """Text that spells a special token stays text."""
        cuts = [found.start() + 1 for found in self._markup.finditer(text)]  # no option splits these
        parts = (text[start:stop] for start, stop in zip([0, *cuts], [*cuts, None], strict=True))
        return [token for part in parts for token in self.continuing(part, literal=True)]

    def unlike(self, tag: str) -> list[int]:
        """A character at a time. If those are its usual ids, only a backslash can set it apart."""
        spelt = [token for character in tag for token in self.continuing(character)]
        return spelt if spelt != self.continuing(tag) else self.continuing(f"{tag[0]}\\{tag[1:]}")

    def continuing(self, text: str, literal: bool = False) -> list[int]:
        if self._adds_space and text:
            lead, ids = self._encode(OPEN), self._encode(OPEN + text, literal)
            if ids[: len(lead)] == lead:
                return ids[len(lead) :]
        return self._encode(text, literal)

    def after(self, earlier: str, text: str) -> list[int]:
        """As in the encoding of both together, unless a token there spans the two."""
        lead, ids = self._encode(earlier), self._encode(earlier + text)
        return ids[len(lead) :] if earlier and ids[: len(lead)] == lead else self.continuing(text)

    def decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def decode_continuing(self, ids: list[int]) -> str:
        return self.decode(self._letter + ids).partition("a")[2] if self._adds_space else self.decode(ids)

    def _encode(self, text: str, literal: bool = False) -> list[int]:
        text = text.encode(errors="replace").decode()  # tokenizers reject lone surrogates
        return self._tokenizer.encode(
            text, add_special_tokens=False, split_special_tokens=literal, verbose=False
        )
