"""Held-out tasks, each played exactly as often as asked, though two seeds may give one task."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator

from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.seed import isolate_rng

from datamodules.playing.collector import derive_seed
from datamodules.playing.game import Game, Rules, Task
from datamodules.playing.pool import EnvPool
from envs.base import FIRST_TEST_SEED, FIRST_TRAINING_SEED, Split
from envs.errors import UserError

FIRST_SEEDS: dict[Split, int] = {"val": 0, "test": FIRST_TEST_SEED, "train": FIRST_TRAINING_SEED}
HELD_OUT_STREAM = 3
# A split counts as used up after this many seeds in a row, for each task found, have brought no new one.
REPEATS_A_TASK = 7


def held_out_task(split: Split, index: int, run_seed: int, member: int = 0) -> Task:
    """The same task and random draws every time, so that a change in the score is the policy's."""
    stream = (HELD_OUT_STREAM, index, member) if member else (HELD_OUT_STREAM, index)
    return Task(split, FIRST_SEEDS[split] + index, index, derive_seed(run_seed, *stream))


def distinct_tasks(split: Split, count: int, pool: EnvPool, rules: Rules, at_once: int) -> list[int]:
    """The indices of `count` distinct tasks, or of all that a smaller split has. It only resets.

    A task that repeats gives way to a later one of the same member, so a mixture keeps its shares.
    """
    if known_count := (pool.traits().task_counts or {}).get(split):  # a reset would run a user's program
        if known_count < count:
            _warn_of_few(split, None, known_count)
        return list(range(min(count, known_count)))
    if pool.traits().has_rows:
        raise UserError(f"There are no {split} tasks. Name a file of them as the environment's `{split}`.")
    chosen: list[int] = []
    known: dict[str | None, set[object]] = defaultdict(set)
    lacking: Counter[str | None] = Counter()
    fruitless = 0
    with isolate_rng(include_cuda=False):  # a resumed run does this at another moment
        for index, game in enumerate(_openings(split, count, pool, rules, min(count, at_once))):
            member, failed = game.episode.env, game.episode.end == "error"
            # Some environments name only a kind of task, so the opening counts too.
            identity = index if failed else (game.episode.task, game.observation)
            lacking[member] += index < count
            fruitless += index >= count
            if lacking[member] and identity not in known[member] and (index < count or not failed):
                known[member].add(identity)
                chosen.append(index)
                lacking[member], fruitless = lacking[member] - 1, 0
            patience = REPEATS_A_TASK * len(known) * max((len(known[short]) for short in +lacking), default=0)
            if index + 1 >= count and fruitless >= patience:
                break
    for member in +lacking:
        _warn_of_few(split, member, len(known[member]))
    return chosen


def _warn_of_few(split: Split, member: str | None, count: int) -> None:
    rank_zero_warn(
        f"The {split} split{f' of {member!r}' * bool(member)} has only {count} distinct "
        "tasks, so fewer than data.val_episodes are played. data.val_group_size plays each more often."
    )


def _openings(split: Split, count: int, pool: EnvPool, rules: Rules, at_once: int) -> Iterator[Game]:
    def reset(indices: list[int]) -> dict[int, Game]:
        games = {index: Game(pool, held_out_task(split, index, 0), rules) for index in indices}
        for game in games.values():
            game.settle()
            pool.give_back(game.env, broken=game.episode.end == "error")
        return games

    # A batch ends at `count`, since usually no further reset is needed.
    for first, stop in itertools.pairwise(
        itertools.chain(range(0, count, at_once), itertools.count(count, at_once))
    ):
        games = reset(list(range(first, stop)))
        games |= reset([index for index, game in games.items() if game.episode.end == "error"])  # it may pass
        yield from games.values()
