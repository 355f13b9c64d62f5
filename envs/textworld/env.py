"""The TextWorld environment."""

import operator
import os
import random
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import get_args

from envs.base import Env, Info, Split, StepResult, split_of
from envs.cache import cache_folder
from envs.errors import UserError
from envs.extras import import_extra
from envs.textworld.expert import Expert
from envs.textworld.folder import FolderGames
from envs.textworld.generator import Custom, GeneratedGames, Rewards, Simple
from envs.textworld.session import Session

BASE_LEVEL = Custom(world_size=2, objects=3, quest_length=4)


class TextWorld(Env):
    """Complete a quest in a text adventure. Give a level's sizes, or `rewards`, or `games`.

    Args:
        world_size: Rooms in a generated game; null is 2.
        objects: The fewest objects in a generated game; null is 3.
        quest_length: Commands in a generated quest; null is 4.
        rewards: Plays tw-simple, with this density of rewards.
        games: A folder of your own games: .z8 files, each with its .json.
        train_games: Generated games in the training split.
        held_out_games: Generated games in the validation split, and in the test split.
        cache_dir: Where generated games are kept; by default, in the user's cache folder.
    """

    splits_by_content = True
    system_prompt = (
        "You are playing a text adventure. Complete its task. Reply with one command and nothing else, such "
        "as: go north, open box, take key from box, unlock door with key, put apple on table."
    )

    def __init__(
        self,
        world_size: int | None = None,
        objects: int | None = None,
        quest_length: int | None = None,
        rewards: Rewards | None = None,
        games: str | None = None,
        train_games: int = 5000,
        held_out_games: int = 100,
        cache_dir: str | None = None,
    ) -> None:
        sizes = {"world_size": world_size, "objects": objects, "quest_length": quest_length}
        given = {name: size for name, size in sizes.items() if size is not None}
        for name, value in {**given, "train_games": train_games, "held_out_games": held_out_games}.items():
            low = 0 if name == "objects" else 1
            if type(value) is not int or value < low:
                raise UserError(f"TextWorld's {name} must be a whole number from {low} up, not {value!r}.")
        if rewards not in (None, *get_args(Rewards)):
            raise UserError(f"TextWorld's rewards must be sparse, balanced or dense, not {rewards!r}.")
        if bool(given) + (rewards is not None) + (games is not None) > 1:
            raise UserError(
                "TextWorld takes only one of: world_size, objects and quest_length; rewards; games. "
                "Set the others to null."
            )
        import_extra("jericho", "textworld")  # textworld itself takes seconds, and only generation needs it
        self._games: FolderGames | GeneratedGames
        if games is not None:
            self._games = FolderGames(_path(games))
        else:
            self._games = GeneratedGames(
                Simple(rewards) if rewards else replace(BASE_LEVEL, **given),
                {"train": train_games, "val": held_out_games, "test": held_out_games},
                _path(cache_dir) if cache_dir else cache_folder() / "textworld",
            )
            self._games.game("train", 0)  # a level that cannot be made fails now
        self._session: Session | None = None
        self._expert: Expert | None = None

    def task_count(self, split: Split) -> int:
        return self._games.counts[split]

    def generate(self, processes: int | None = None) -> None:
        """Make every game now and not at its first reset; by default, on all cores."""
        wanted = [(split, index) for split, count in self._games.counts.items() for index in range(count)]
        with ProcessPoolExecutor(processes) as pool:
            list(pool.map(self._games.game, *zip(*wanted, strict=True)))

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[str, Info]:
        seed = random.SystemRandom().getrandbits(63) if seed is None else operator.index(seed)
        split = split_of(options)
        if not (count := self.task_count(split)):
            raise UserError(f"TextWorld's games have no {split!r} split: put some in a folder named {split}.")
        self.close()
        self._session = Session(self._games.game(split, seed % count))
        return self._session.observation, {"task": self._session.game.task}

    def step(self, action: str) -> StepResult:
        session = self._current()
        before = _progress(session)
        session.play(action)
        info = {"success": session.won}
        return session.observation, _progress(session) - before, session.won or session.lost, False, info

    def expert(self) -> str | None:
        """The walkthrough's next command, or that of a way back; None if it finds no way to win."""
        self._expert = self._expert or Expert(self._current())
        return self._expert.advice()

    def close(self) -> None:
        self._session = self._expert = None  # Jericho frees an interpreter with its last reference

    def _current(self) -> Session:
        if self._session is None:
            raise UserError("Call TextWorld.reset() before step() or expert().")
        return self._session


def _progress(session: Session) -> float:
    """1 for a win and less for anything else, even where points are optional or can be earned again."""
    max_score = session.game.max_score
    return 1.0 if session.won else min(session.score, max_score - 1) / max_score


def _path(path: str) -> Path:
    return Path(os.path.expanduser(path)).absolute()  # noqa: PTH111 - Path's raises on an unknown ~user
