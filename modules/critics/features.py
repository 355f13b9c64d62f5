"""A turn's prompt as sparse features, which cost no pass through the model."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from datamodules.episode import Episode, turns_of

SLOTS = 2**15  # features share them by a hash. Checkpoints hold a weight for each, so no hash here may change
READ, PLACED = 256, 64  # of a text's last tokens: those that count, and those whose places count too
PAIR_WEIGHT, CONSTANT_WEIGHT, TURNS_A_UNIT = 0.7, 3.0, 32
_UNHASHED = 3  # the first slots
Hashes = NDArray[np.uint64]


def features_of(episodes: list[Episode], adapter_values: NDArray[np.float64]) -> csr_array:
    """A row for each turn: its text, its number, and what the critic adapter makes of it."""
    turns = turns_of(episodes)
    numbers = np.concatenate([np.arange(len(episode.turns)) for episode in episodes]) / TURNS_A_UNIT
    figures = np.column_stack([np.full(len(turns), CONSTANT_WEIGHT), numbers, adapter_values])
    whole = _rows(np.broadcast_to(np.arange(_UNHASHED), figures.shape), figures)
    prompts, hidden = [turn.context_ids[-READ:] for turn in turns], [turn.privileged_ids for turn in turns]
    return whole + _of_texts(prompts, salt=1) + _of_texts(hidden, salt=2)


def _of_texts(texts: Sequence[list[int]], salt: int) -> csr_array:
    """Pairs of tokens anywhere; and tokens and pairs by their place from the end, as in a status line."""
    lengths = np.array([min(len(text), READ) for text in texts])[:, None]
    ids = np.zeros((len(texts), lengths.max() + 1), dtype=np.uint64)
    for row, text in zip(ids, texts, strict=True):
        row[: min(len(text), READ)] = text[: -READ - 1 : -1]
    tokens, places = _mixed(ids[:, :-1] + np.uint64(salt << 32)), np.arange(lengths.max())
    pairs, stamps = _mixed(tokens + ids[:, 1:]), _mixed(places[:PLACED].astype(np.uint64) + np.uint64(1))
    anywhere = (places < lengths) * PAIR_WEIGHT / np.sqrt(lengths.clip(min=1))
    placed = (places[:PLACED] < lengths) / np.sqrt(lengths.clip(1, PLACED))
    hashes = np.hstack([pairs, _mixed(tokens[:, :PLACED] + stamps), _mixed(pairs[:, :PLACED] + stamps)])
    return _rows(_slots(hashes), np.hstack([anywhere, placed, placed]))


def _mixed(numbers: Hashes) -> Hashes:
    product = numbers * np.uint64(0x9E3779B97F4A7C15)
    return product ^ (product >> np.uint64(29))


def _slots(hashes: Hashes) -> NDArray[np.int64]:
    return (hashes % np.uint64(SLOTS - _UNHASHED)).astype(np.int64) + _UNHASHED


def _rows(columns: NDArray[np.int64], weights: NDArray[np.float64]) -> csr_array:
    rows, kept = np.nonzero(weights)
    return csr_array((weights[rows, kept], (rows, columns[rows, kept])), shape=(len(columns), SLOTS))
