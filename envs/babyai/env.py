"""The BabyAI environment."""

import operator
import random
from typing import Literal

from envs.babyai import compact, words
from envs.babyai.expert import plan
from envs.babyai.level import Game, Level
from envs.babyai.world import LEFT
from envs.base import Env, Info, StepResult, split_of
from envs.errors import UserError


class BabyAI(Env):
    """Carry out a mission in a grid of rooms. It pays 1 for success, and nothing else.

    Args:
        level: One of minigrid's BabyAI levels, such as `UnlockPickup` or `BabyAI-UnlockPickup-v0`.
        layout: `words` for a language model, or `compact` for `builtin-tiny`.
        max_steps: Steps in an episode; null is the level's own limit.
    """

    splits_by_content = True
    in_process = True

    def __init__(
        self,
        level: str = "UnlockPickup",
        layout: Literal["words", "compact"] = "words",
        max_steps: int | None = None,
    ) -> None:
        if layout not in ("words", "compact"):
            raise UserError(f"BabyAI's layout must be 'words' or 'compact', not {layout!r}.")
        if max_steps is not None and (not isinstance(max_steps, int) or max_steps < 1):
            raise UserError(f"BabyAI's max_steps must be a whole number of at least 1, not {max_steps!r}.")
        self._level, self._max_steps, self._in_words = Level(level), max_steps, layout == "words"
        self.system_prompt = words.RULES if self._in_words else compact.RULES
        self._actions = words.ACTIONS if self._in_words else compact.ACTIONS
        self._numbers = {action.lower(): number for number, action in enumerate(self._actions)}
        self._game: Game | None = None
        self._steps_left = 0
        self._unseen: frozenset[int] = frozenset()
        self._plan: tuple[int, ...] = ()

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[str, Info]:
        seed = random.SystemRandom().getrandbits(63) if seed is None else operator.index(seed)
        game = self._game = self._level.game(split_of(options), seed)
        self._steps_left, self._plan = self._max_steps or game.max_steps, ()
        self._unseen = game.world.floor if self._in_words else frozenset()
        return self._look(), {"task": game.task, "state": game.state, "actions": list(self._actions)}

    def step(self, action: str) -> StepResult:
        game, reward = self._current(), 0.0
        if self._steps_left and not (game.won or game.failed):
            self._steps_left -= 1
            number = self._numbers.get(" ".join(action.lower().split()))
            if number is not None:
                game.act(number)
                reward = float(game.won)
                self._plan = self._plan[1:] if self._plan[:1] == (number,) else ()
        ended = game.won or game.failed
        actions = list(self._actions) if self._steps_left and not ended else []
        info = {"success": game.won, "state": game.state, "actions": actions}
        return self._look(), reward, ended, not ended and not self._steps_left, info

    def expert(self) -> str:
        """The next action of a short solution, which searches for what has not been seen; else a turn."""
        if self._current().won or self._current().failed:
            return self._actions[LEFT]
        self._plan = self._plan or plan(self._current().world._replace(unseen=self._unseen)) or (LEFT,)
        return self._actions[self._plan[0]]

    def _look(self) -> str:
        game = self._current()
        if not self._in_words:
            return compact.describe(game.world)
        in_view = game.in_view()
        if in_view & self._unseen:
            self._unseen, self._plan = self._unseen - in_view, ()
        return words.describe(game.world, game.mission, in_view)

    def _current(self) -> Game:
        if self._game is None:
            raise UserError("Call BabyAI.reset() before step() or expert().")
        return self._game
