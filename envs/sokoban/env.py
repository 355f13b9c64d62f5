"""The Sokoban environment."""

import operator
import random

from envs.base import Env, Info, StepResult, split_of
from envs.errors import UserError
from envs.sokoban.board import MOVES, Board
from envs.sokoban.generator import Generator, checked, digest
from envs.sokoban.solver import solve

MOVE_COST, INVALID_COST, BOX_REWARD, SOLVED_REWARD = 0.1, 0.1, 1.0, 10.0
MAX_SIDE = 100
SEPARATOR = "||"


class Sokoban(Env):
    """Push every box onto a target. The rewards, symbols and default limits are RAGEN's.

    Args:
        size: The board's side, or its height and width, with the outer wall.
        boxes: Boxes on a board.
        max_actions_per_turn: Moves that one reply may make; any more are dropped.
        max_actions: Moves in an episode; null is 10 for each box.
        max_solution: Every board has a solution of at most this many moves; null is `max_actions`.
    """

    splits_by_content = True
    in_process = True

    def __init__(
        self,
        size: int | tuple[int, int] = 6,
        boxes: int = 1,
        max_actions_per_turn: int = 5,
        max_actions: int | None = None,
        max_solution: int | None = None,
    ) -> None:
        height, width = size if isinstance(size, tuple | list) else (size, size)
        for side in (height, width):
            _check_range("size", side, 3, MAX_SIDE)
        _check_range("boxes", boxes, 1, max(1, (height - 2) * (width - 2) // 3))
        _check_range("max_actions_per_turn", max_actions_per_turn, 1)
        max_actions = 10 * boxes if max_actions is None else max_actions
        _check_range("max_actions", max_actions, boxes)
        max_solution = max_actions if max_solution is None else max_solution
        _check_range("max_solution", max_solution, boxes, max_actions)
        self._generator = checked(Generator(height, width, boxes, max_solution))
        self._per_turn, self._per_episode = max_actions_per_turn, max_actions
        self._board: Board | None = None
        self._moves_left = 0
        self._plans: dict[Board, tuple[str, ...]] = {}
        several = f"up to {max_actions_per_turn} moves, such as Up {SEPARATOR} Left"
        action = several if max_actions_per_turn > 1 else "one move"
        self.system_prompt = (
            "You are playing Sokoban. Push every box onto a target. Walking into a box pushes it, unless a "
            "wall or another box is behind it. You cannot pull.\n"
            "# wall, _ floor, O target, X box, √ box on a target, P you, S you on a target.\n"
            f"The moves are {', '.join(MOVES)}. An action is {action}."
        )

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[str, Info]:
        seed = random.SystemRandom().getrandbits(63) if seed is None else operator.index(seed)
        self._board = self._generator.board(split_of(options), seed)
        self._moves_left, self._plans = self._per_episode, {}
        task, observation = f"{digest(self._board.text()):016x}", self._observation()
        return observation, {"task": task, "actions": list(MOVES), "state": observation}

    def step(self, action: str) -> StepResult:
        reward = 0.0
        if not self._current().solved and self._moves_left:
            words = [word.strip().capitalize() for word in action.split(SEPARATOR) if word.strip()]
            moves = [word for word in words if word in MOVES]
            reward = self._make(moves[: min(self._per_turn, self._moves_left)])
            if not moves or len(moves) < len(words):
                reward -= INVALID_COST
            if not moves:
                self._moves_left -= 1  # or idling would never run out of time
        solved = self._current().solved
        info: Info = {"success": solved, "actions": list(MOVES) if self._moves_left and not solved else []}
        observation = info["state"] = self._observation()
        return observation, reward, solved, not solved and not self._moves_left, info

    def expert(self) -> str | None:
        """The next moves of a shortest solution; None if it finds none, as where a box is stuck."""
        board = self._current()
        plan = MOVES[:1] if board.solved else self._plans.get(board) or solve(board)
        if not plan:
            return None
        action = f" {SEPARATOR} ".join(plan[: self._per_turn])
        for move in plan[: self._per_turn]:
            board = board.after(move)
        self._plans = {board: plan[self._per_turn :]}
        return action

    def _make(self, moves: list[str]) -> float:
        reward = 0.0
        for move in moves:
            before = self._current()
            self._board = before.after(move)
            self._moves_left -= 1
            reward += BOX_REWARD * (self._board.placed - before.placed) - MOVE_COST
            if self._board.solved:
                return reward + SOLVED_REWARD
        return reward

    def _observation(self) -> str:
        return f"{self._current().text()}\nMoves left: {self._moves_left}"

    def _current(self) -> Board:
        if self._board is None:
            raise UserError("Call Sokoban.reset() before step() or expert().")
        return self._board


def _check_range(name: str, value: object, low: int, high: int | None = None) -> None:
    if not isinstance(value, int) or value < low or (high is not None and value > high):
        allowed = f"of at least {low}" if high is None else f"from {low} to {high}"
        raise UserError(f"Sokoban's {name} must be a whole number {allowed}, not {value!r}.")
