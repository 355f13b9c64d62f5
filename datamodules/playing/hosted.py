"""A hosted model, as a player."""

from datamodules.playing.player import Player
from envs.hosted import Hosted
from envs.messages import Message, Observation


class HostedPlayer(Player):
    def __init__(self, hosted: Hosted) -> None:
        self._hosted = hosted
        hosted.connect()

    async def answer(self, observation: Observation) -> Message:
        return await self._hosted.answer(observation)

    def close(self) -> None:
        self._hosted.close()
