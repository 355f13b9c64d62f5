"""All that DAgger's teacher has said so far. On the newest lessons alone, a policy forgets the rest."""

import random
from collections.abc import Iterator
from typing import Any

import torch

from datamodules.episode import Episode, Turn
from datamodules.token_ids import shared_prefix


class Aggregate:
    def __init__(self) -> None:
        self.episodes: list[Episode] = []

    def draws(
        self, demonstrations: list[Episode], steps: int, size: int, shuffling: random.Random
    ) -> Iterator[list[Episode]]:
        """Minibatches at random, of these and of SFT's demonstrations."""
        every = [*(one for one in demonstrations if one.trainable), *self.episodes]
        return (shuffling.sample(every, min(size, len(every))) for _ in range(steps))

    def state_dict(self) -> dict[str, Any]:
        """Each turn's ids, less those that it shares with the prompt before it."""
        ids, shapes = list[int](), []
        for number, episode in enumerate(self.episodes):
            before: list[int] = []
            for turn in episode.turns:
                shared = shared_prefix(before, before := turn.context_ids)
                ids += before[shared:] + turn.reply_ids
                shapes.append([number, shared, len(before) - shared, len(turn.reply_ids)])
        return {
            "ids": torch.tensor(ids, dtype=torch.int32),
            "shapes": torch.tensor(shapes, dtype=torch.int32),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.episodes, ids, place, context = [], state["ids"].tolist(), 0, list[int]()
        for number, shared, added, replied in state["shapes"].tolist():
            if number == len(self.episodes):
                self.episodes.append(Episode("", number))
            context, place = context[:shared] + ids[place : place + added], place + added + replied
            self.episodes[-1].add(Turn("", "", "", 0.0, context, ids[place - replied : place]))
