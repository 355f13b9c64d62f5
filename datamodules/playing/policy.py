"""The model in training, as a player."""

from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager

from datamodules.playing.game import Game
from datamodules.playing.player import Player
from datamodules.playing.task import derive_seed
from datamodules.sampling import ConcurrentSampler, Prompt, Sample, Sampler, SamplingSettings


class PolicyPlayer(Player):
    """It answers a prompt's ids with sampled ones. A sampler's fault is no episode's, and stops the run."""

    def __init__(self, sampler: Sampler, settings: SamplingSettings) -> None:
        self.sampler, self.settings = sampler, settings

    @property
    def keeps_step(self) -> bool:
        return not isinstance(self.sampler, ConcurrentSampler)

    @property
    def policy_version(self) -> int | None:
        return getattr(self.sampler, "policy_version", None)

    def session(self) -> AbstractContextManager[None]:
        return self.sampler.session()

    def move(self, games: Sequence[Game], resting: Sequence[Game] = ()) -> None:
        turns = [game.episode.turns[-1] for game in resting if game.episode.turns]
        self.sampler.keep([turn.context_ids + turn.reply_ids for turn in turns])
        samples = self.sampler.sample(list(map(_next_prompt, games)), self.settings)
        for game, sample in zip(games, samples, strict=True):
            self._play(game, sample)

    def ask(self, game: Game) -> Future[Sample]:
        assert isinstance(self.sampler, ConcurrentSampler)
        return self.sampler.submit(_next_prompt(game), self.settings)

    def take(self, game: Game, answer: Future[Sample]) -> None:
        self._play(game, answer.result())

    def _play(self, game: Game, sample: Sample) -> None:
        exchange = game.conversation.latest
        if exchange.constraint:
            sample.require_masks()
        game.play(sample)
        turn, stops = game.episode.turns[-1], self.settings.stop_strings
        has_stopped = (exchange.reply and exchange.reply.stop) or any(stop in turn.reply for stop in stops)
        if not (has_stopped or turn.reply_ids[-1] in self.settings.stop_token_ids):
            game.flaw = game.flaw or "was cut short by a limit on its tokens"


def _next_prompt(game: Game) -> Prompt:
    return game.conversation.latest.prompt(derive_seed(game.task.reply_seed, len(game.episode.turns)))
