"""The ALFWorld environment."""

import operator
import os
import random
from pathlib import Path
from typing import get_args

from envs.alfworld.download import fetch_games
from envs.alfworld.engine import Engine
from envs.alfworld.games import GAME_FILE, TASK_TYPES, find_games, read_game, task_id, task_type
from envs.alfworld.splits import Rooms, Splits
from envs.base import Env, Info, Split, StepResult, split_of
from envs.cache import cache_folder
from envs.errors import UserError

_RULES = (
    "You do a household task in a text game. An action is one command: go to R, open R, close R, "
    "take O from R, {place}, clean O with R, heat O with R, cool O with R, use O, examine O, look or "
    "inventory. R is a place and O an object, with its number, as in: take mug 1 from shelf 2. "
    "Go to a place before you use it. You can carry one object."
)
CURRENT_RULES, LEGACY_RULES = _RULES.format(place="move O to R"), _RULES.format(place="put O in/on R")


class ALFWorld(Env):
    """Household tasks in text, on the `alfworld` package. A win pays 1, and nothing else pays.

    Args:
        games: A folder in the official layout, with any of its splits; null downloads the official games.
        task_types: The kinds of task to play, such as `[pick_and_place_simple]`; null is all six.
        validate_on: Whether validation plays `valid_seen` or `valid_unseen`. Testing plays the other.
        max_steps: Commands in an episode, valid or not, after which it is truncated.
        show_actions: Ends each observation with the commands that are valid now.
        cache_dir: Where the download and the list of games are kept; by default, in the user's cache folder.
    """

    splits_by_content = True
    system_prompt = CURRENT_RULES

    def __init__(
        self,
        games: str | None = None,
        task_types: list[str] | None = None,
        validate_on: Rooms = "seen",
        max_steps: int = 50,
        show_actions: bool = False,
        cache_dir: str | None = None,
    ) -> None:
        _check_arguments(task_types, validate_on, max_steps)
        folder = None if games is None else _path("games", games)
        cache = cache_folder() / "alfworld" if cache_dir is None else _path("cache_dir", cache_dir)
        self._engine: Engine | None = Engine()  # first, so that a missing extra costs no download
        try:
            found = find_games(folder or fetch_games(cache), cache)
        except OSError as error:
            raise UserError(f"ALFWorld cannot use its games or its cache_dir, {cache}: {error}") from error
        self._splits = Splits(found, validate_on, task_types or TASK_TYPES)
        self._max_steps, self._show_actions = max_steps, show_actions
        self._started = False
        self._steps_left = 0
        self._task_type = ""
        self._plan: list[str] = []

    def task_count(self, split: Split) -> int:
        return len(self._splits.games(split_of({"split": split})))

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[str, Info]:
        """`options["game"]`, a game file or its folder, replaces the seed and the split."""
        if self._engine is None:
            raise UserError("This ALFWorld is closed.")
        path = self._choose(seed, options or {})
        game = read_game(path)
        self._started = False
        try:
            text = self._engine.start(game)
        except (Exception, SystemExit) as error:  # the PDDL parser exits on some faults
            raise RuntimeError(f"ALFWorld cannot load {path}: {error!r}") from error
        self._started, self._steps_left, self._task_type = True, self._max_steps, task_type(path)
        self._plan = list(game.get("walkthrough") or [])
        self.system_prompt = LEGACY_RULES if self._engine.legacy_grammar else CURRENT_RULES
        return self._observation(text), {"task": task_id(game), "game": str(path), **self._info()}

    def step(self, action: str) -> StepResult:
        engine, command = self._playing(), action.strip()
        text, reward = "The episode is over.", 0.0
        if self._actions():
            if command in engine.commands:
                self._plan = self._plan[1:] if self._plan[:1] == [command] else []
            text = engine.step(command)
            reward = float(engine.won)
            self._steps_left -= 1
        truncated = not engine.won and not self._steps_left
        return self._observation(text), reward, engine.won, truncated, {"success": engine.won, **self._info()}

    def expert(self) -> str | None:
        """The next command of the game's walkthrough while play follows it, or else of the planner's."""
        engine = self._playing()
        if engine.won:
            return "look"
        if not self._plan or self._plan[0] not in engine.commands:
            self._plan = engine.plan()
        return next(iter(self._plan), None)

    def close(self) -> None:
        if self._engine is not None:
            self._engine.close()
        self._engine = None

    def _choose(self, seed: int | None, options: Info) -> Path:
        if options.get("game") is not None:
            path = _path("game", options["game"])
            return path / GAME_FILE if path.is_dir() else path
        seed = random.SystemRandom().getrandbits(63) if seed is None else operator.index(seed)
        return self._splits.pick(split_of(options), seed).path

    def _playing(self) -> Engine:
        if self._engine is None or not self._started:
            raise UserError(
                "Call ALFWorld.reset() before step() or expert(), and none of them after close()."
            )
        return self._engine

    def _actions(self) -> list[str]:
        engine = self._playing()
        return list(engine.commands) if self._steps_left and not engine.won else []

    def _observation(self, text: str) -> str:
        actions = self._actions() if self._show_actions else []
        return f"{text}\nValid commands: {', '.join(actions)}" if actions else text

    def _info(self) -> Info:
        known = self._task_type in TASK_TYPES  # a game outside the official layout has no type
        metrics = {f"success/{self._task_type}": float(self._playing().won)} if known else {}
        return {"actions": self._actions(), "metrics": metrics}


def _check_arguments(task_types: list[str] | None, validate_on: str, max_steps: int) -> None:
    if task_types is not None and (not task_types or any(name not in TASK_TYPES for name in task_types)):
        raise UserError(
            f"ALFWorld's task_types must be a list of some of {', '.join(TASK_TYPES)}, not {task_types!r}."
        )
    if validate_on not in get_args(Rooms):
        raise UserError(f"ALFWorld's validate_on must be 'seen' or 'unseen', not {validate_on!r}.")
    if not isinstance(max_steps, int) or max_steps < 1:
        raise UserError(f"ALFWorld's max_steps must be a whole number of at least 1, not {max_steps!r}.")


def _path(name: str, value: object) -> Path:
    if not isinstance(value, str | os.PathLike) or value == "":
        raise UserError(f"ALFWorld's {name} must be a path, not {value!r}.")
    try:
        return Path(os.path.abspath(Path(value).expanduser()))  # noqa: PTH100 - keeps a link's own folders
    except RuntimeError as error:
        raise UserError(f"Cannot find the home folder that {value} starts with.") from error
