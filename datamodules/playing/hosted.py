"""A hosted model, as a player."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any
from weakref import WeakKeyDictionary

from datamodules.playing.game import Game
from datamodules.playing.player import Player
from envs.awaiting import begin
from envs.hosted import Hosted
from envs.hosted_wire import cut_at
from envs.messages import Message, Observation


class HostedPlayer(Player):
    """A conversation holds only what the policy could have written, so each reply's original is kept here."""

    def __init__(self, hosted: Hosted, stop_strings: Sequence[str] = ()) -> None:
        self._hosted, self._stop_strings = hosted, stop_strings
        self._originals: WeakKeyDictionary[Game, dict[bytes, Message]] = WeakKeyDictionary()
        hosted.connect()

    async def answer(self, observation: Observation, own: Mapping[int, Message] | None = None) -> Message:
        return cut_at(await self._hosted.answer(observation, own), self._stop_strings, keeps_stop=True)

    def ask(self, game: Game) -> Future[Any]:
        exchange, shown = game.conversation.latest, game.conversation.shown()
        originals = self._originals.setdefault(game, {})
        found = {
            id(message): originals.get(key.chain) or originals.get(key.call)
            for message, key in zip(exchange.messages, exchange.keys, strict=True)
        }
        own = {place: one for place, message in enumerate(shown.messages) if (one := found.get(id(message)))}
        return begin(self.answer(shown, own))

    def take(self, game: Game, answer: Future[Any]) -> None:
        exchange = game.conversation.latest
        super().take(game, answer)
        if exchange.reply:
            self._originals[game].update(dict.fromkeys(filter(None, exchange.keys[-1]), answer.result()))

    def close(self) -> None:
        self._hosted.close()
