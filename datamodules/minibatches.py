"""Which episodes share an optimiser step."""

import math
import random
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from datamodules.episode import Minibatch, Rollout

Batch = TypeVar("Batch")


class LazyLoader(Generic[Batch]):
    """Plays nothing until its first batch is asked for. Lightning would read ahead without the length."""

    def __init__(self, length: int, batches: Callable[[], Iterator[Batch]]) -> None:
        self._length, self._batches = length, batches

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Batch]:
        yield from self._batches()


def deal(rollout: Rollout, planned: int, size: int, passes: int, seed: int) -> Iterator[Minibatch]:
    """As many steps as `planned` episodes would fill, since Lightning must know their number beforehand."""
    steps, episodes, rng = math.ceil(planned / size), rollout.episodes, random.Random(seed)
    if len(episodes) != planned:
        size = math.ceil(len(episodes) / steps)
    # Whole groups are shuffled, so that episodes with a common opening share a pack.
    places = list(range(1 + max((episode.group for episode in episodes), default=0)))
    rng.shuffle(places)
    shuffled = sorted(episodes, key=lambda episode: places[episode.group])
    rollout.minibatches = [
        [episode for episode in shuffled[step * size : (step + 1) * size] if episode.trainable]
        for step in range(steps)
    ]
    order = list(rollout.minibatches)
    for _ in range(passes):
        yield from (Minibatch(members, rollout) for members in order)
        rng.shuffle(order)  # their members stay, so that each pass runs on the packs that were scored
