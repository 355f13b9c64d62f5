"""Held-out tasks: each is played exactly as often as asked, and training is kept from them."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress

from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.seed import isolate_rng

from datamodules.playing.collector import settle_together
from datamodules.playing.game import Game
from datamodules.playing.guard import Guard, Opening
from datamodules.playing.rules import Rules
from datamodules.playing.task import Task, derive_seed
from datamodules.tasks.marked_prompts import name_marked_prompts
from datamodules.workers.pool import EnvPool
from envs.base import FIRST_TEST_SEED, FIRST_TRAINING_SEED, Split, Traits
from envs.errors import UserError

FIRST_SEEDS: dict[Split, int] = {"val": 0, "test": FIRST_TEST_SEED, "train": FIRST_TRAINING_SEED}
HELD_OUT_STREAM = 3
# A split counts as used up after this many seeds in a row, for each task found, have brought no new one.
REPEATS_A_TASK = 7
# Training's seeds are tried until so many more are free than are barred, or the reverse.
LEAD, MOST_SEEDS_TRIED = 5, 200


def held_out_task(split: Split, index: int, run_seed: int, member: int = 0) -> Task:
    """The same task and random draws every time, so that a change in the score is the policy's."""
    return Task(
        split, FIRST_SEEDS[split] + index, index, derive_seed(run_seed, HELD_OUT_STREAM, index) + member
    )


def distinct_tasks(split: Split, count: int, pool: EnvPool, rules: Rules, at_once: int) -> list[int]:
    """The indices of `count` distinct tasks, or of all that a smaller split has. It only resets."""
    name_marked_prompts(pool.traits(), split, rules.chat)
    if rows := pool.traits().rows:  # a reset would run a user's program
        indices: Iterable[int] = range(rows.count(split))
        if split == "train" and (guard := rules.guard):  # a barred one would give way to a repeat of another
            name, asked = pool.traits().name, dict(rows.questions(split))
            tasks = ((index, rows.task(split, FIRST_SEEDS[split] + index)[0]) for index in indices)
            indices = (n for n, task in tasks if not guard.bars(Opening(None, (name, task), asked[task])))
        if len(first := list(itertools.islice(indices, count))) < count:
            _warn_of_few(split, None, len(first))
        return first
    chosen, few = _distinct_openings(split, count, pool, rules, at_once)
    for member, found in few.items():
        _warn_of_few(split, member, found)
    return list(chosen)


def guard_rows(training: Traits, held_out: Traits) -> Guard:
    """All the held-out tasks that are rows of files, and the training rows that repeat one."""
    guard, ids = Guard(), set()
    for _, traits in held_out.leaves():
        for task, asked in traits.rows.questions("val", "test") if traits.rows else ():
            ids.add(task)
            guard.questions |= {asked} - {()}
    if training is held_out and training.rows:  # its index has dropped them
        return guard
    sources = [(traits.name, traits.rows) for _, traits in training.leaves() if traits.rows]
    for name, rows in sources if ids else ():
        copies = {task for task, asked in rows.questions("train") if task in ids or asked in guard.questions}
        guard.names |= {(name, task) for task in copies}
        if len(copies) == rows.counts["train"]:
            raise UserError(
                f"Every training task of {rows.sources['train']} is held out too. Give data.val_env, or the "
                "mixture's other members, other tasks."
            )
        if copies:
            rank_zero_warn(
                f"{len(copies):,} training tasks of {rows.sources['train']} are held-out tasks too, and are "
                "not trained on."
            )
    return guard


def guard_seeds(
    guard: Guard, train_pool: EnvPool | None, val_pool: EnvPool, rules: Rules, count: int, at_once: int
) -> Guard:
    """Adds the tasks that only a reset can show: the first `count` of each held-out split."""
    seeded = {prefix or None for prefix, traits in val_pool.traits().leaves() if not traits.rows}

    def openings(split: Split) -> list[Opening]:
        found = _distinct_openings(split, count, val_pool, rules, at_once)[0].values()
        return [opening for opening in found if opening and opening.member in seeded]

    if not seeded or not count:
        return guard
    val, test = openings("val"), []
    with suppress(UserError):  # `fit` needs no test split
        test = openings("test") if _opening("test", 0, val_pool, rules) else []
    drawn: list[Opening | None] = []

    def leaves(candidate: Guard, most: bool = False, besides: Guard | None = None) -> bool:
        """Whether most training tasks stay, or else whether a few do. What `besides` bars does not count."""
        if not (candidate and train_pool):
            return True
        lead = 0
        for index in range(MOST_SEEDS_TRIED):
            if index == len(drawn):
                drawn.append(_opening("train", index, train_pool, rules))
            one = drawn[index]
            lead += -most if one and candidate.bars(one) and not (besides and besides.bars(one)) else 1
            if not -2 * LEAD < lead < LEAD:
                break
        return lead >= LEAD

    # Where one opening stands for many tasks, as a row of blanks does for words, barring it would bar most.
    is_own_list = train_pool is not val_pool and 2 * len({one.asked for one in val}) > len(set(val))
    for by_opening, own in itertools.product((True, is_own_list), (val + test, val)):
        named = guard.with_names(own)
        candidate = named.with_questions(own) if by_opening else named
        if leaves(candidate) and (is_own_list or leaves(candidate, most=True, besides=named)):
            if test and own is val:
                rank_zero_warn(
                    "The environment has too few tasks to hold any out for `test`, whose figures will be of "
                    "tasks that were trained on. Give each split tasks of its own."
                )
            if not by_opening:
                rank_zero_warn(
                    "Most training tasks open as a held-out task does, and are trained on. If they "
                    "are the same tasks, held-out figures are too high: have info['task'] name a task's "
                    "content. If not, set splits_by_content = True in the environment."
                )
            return candidate
    if train_pool is not val_pool:
        raise UserError("Nearly every training task is a task of data.val_env too. Give it other tasks.")
    rank_zero_warn(
        "Nearly every training task is a validation task too, so nothing is held out, and val/… measures "
        "tasks that were trained on. Give each split tasks of its own, or lower data.val_episodes."
    )
    return guard


def _opening(split: Split, index: int, pool: EnvPool, rules: Rules) -> Opening | None:
    with isolate_rng(include_cuda=False):
        [game] = _reset(split, [index], pool, rules)
    return game.opening


def _distinct_openings(
    split: Split, count: int, pool: EnvPool, rules: Rules, at_once: int
) -> tuple[dict[int, Opening | None], dict[str | None, int]]:
    """By index; and how many each member has that has too few.

    A task that repeats gives way to a later one of the same member, so a mixture keeps its shares.
    """
    chosen: dict[int, Opening | None] = {}
    known: dict[str | None, set[object]] = defaultdict(set)
    lacking: Counter[str | None] = Counter()
    fruitless = 0
    with isolate_rng(include_cuda=False):  # a resumed run does this at another moment
        for index, game in enumerate(_openings(split, count, pool, rules, min(count, at_once))):
            member, is_a_row = game.episode.env, game.episode.row is not None
            failed = game.opening is None and not is_a_row  # a row is known even if its reset fails
            # Some environments name only a kind of task, so the opening counts too.
            identity = index if failed else (game.episode.task, "" if is_a_row else str(game.observation))
            lacking[member] += index < count
            fruitless += index >= count
            if lacking[member] and identity not in known[member] and (index < count or not failed):
                known[member].add(identity)
                chosen[index] = game.opening
                lacking[member], fruitless = lacking[member] - 1, 0
            patience = REPEATS_A_TASK * len(known) * max((len(known[short]) for short in +lacking), default=0)
            if index + 1 >= count and fruitless >= patience:
                break
    return chosen, {member: len(known[member]) for member in +lacking}


def _warn_of_few(split: Split, member: str | None, count: int) -> None:
    rank_zero_warn(
        f"The {split} split{f' of {member!r}' * bool(member)} has only {count} distinct "
        "tasks, so fewer than data.val_episodes are played. data.val_group_size plays each more often."
    )


def _openings(split: Split, count: int, pool: EnvPool, rules: Rules, at_once: int) -> Iterator[Game]:
    # A batch ends at `count`, since usually no further reset is needed.
    for first, stop in itertools.pairwise(
        itertools.chain(range(0, count, at_once), itertools.count(count, at_once))
    ):
        yield from _reset(split, range(first, stop), pool, rules)


def _reset(split: Split, indices: Iterable[int], pool: EnvPool, rules: Rules) -> list[Game]:
    """Each game has its opening, and has given its instance back."""
    games = [Game(pool, held_out_task(split, index, 0), rules) for index in indices]
    settle_together(games)
    for game in games:
        game.leave()
    return games
