"""Plays on from the middle of episodes, by replaying their earlier turns."""

from collections.abc import Sequence
from dataclasses import replace

from datamodules.episode import Episode
from datamodules.playing.collector import Pacing, Progress, collect, settle_together
from datamodules.playing.game import Game
from datamodules.playing.policy import PolicyPlayer
from datamodules.playing.rules import Rules
from datamodules.playing.task import Task, derive_seed
from datamodules.sampling import Sample
from datamodules.workers.pool import EnvPool
from envs.errors import UserError

Origin = tuple[Task, Episode, int]  # with the number of the first turn that is drawn anew


class Forker(PolicyPlayer):
    """Each group repeats the replies of its origin, and then the policy takes over."""

    keeps_step = True

    def __init__(self, policy: PolicyPlayer, origins: Sequence[Origin]) -> None:
        super().__init__(policy.sampler, policy.settings)
        self._origins = origins

    def move(self, games: Sequence[Game], resting: Sequence[Game] = ()) -> None:
        """New games catch up first, with no model pass, so that every pass has a full batch."""
        behind = list(games)
        while behind := [game for game in behind if not game.over and self._repeats_a_turn(game)]:
            settle_together(behind)
        if drawing := [game for game in games if not game.over]:
            super().move(drawing, resting)

    def _repeats_a_turn(self, game: Game) -> bool:
        (_, episode, start), number = self._origins[game.task.group], len(game.episode.turns)
        if number <= start and game.context_ids != episode.turns[number].context_ids:
            raise _does_not_replay(game.pool, episode, number)
        if number < start:
            game.play(Sample(episode.turns[number].reply_ids, []))
        return number < start


def fork(
    played: Sequence[tuple[Task, Episode]],
    count: int,
    pool: EnvPool,
    rules: Rules,
    policy: PolicyPlayer,
    pacing: Pacing,
    progress: Progress,
) -> list[list[Episode]]:
    """For each turn of each episode, `count` episodes that reach its prompt and then draw anew.

    Those that a fault spoilt, or ended before that prompt, are left out.
    """
    origins = [(task, episode, turn) for task, episode in played for turn in range(len(episode.turns))]
    tasks = [
        replace(task, group=group, reply_seed=derive_seed(task.reply_seed, turn, member))
        for group, (task, _, turn) in enumerate(origins)
        for member in range(count)
    ]
    episodes = collect(tasks, pool, rules, Forker(policy, origins), pacing, progress)
    for own in (episode for episode in episodes if episode.end != "error"):
        _, episode, start = origins[own.group]
        for number, turn in enumerate(episode.turns[:start]):
            if len(own.turns) <= number + 1 or own.turns[number].reward != turn.reward:
                raise _does_not_replay(pool, episode, number)
    return [
        [
            own
            for own in episodes[count * group : count * (group + 1)]
            if own.trainable and len(own.turns) > start
        ]
        for group, (_, _, start) in enumerate(origins)
    ]


def _does_not_replay(pool: EnvPool, episode: Episode, turn: int) -> UserError:
    return UserError(
        f"{pool.traits().name} does not replay: on task {episode.task!r}, the same seed and replies gave "
        f"another turn {turn + 1}. It must draw only from a generator that reset() seeds."
    )
