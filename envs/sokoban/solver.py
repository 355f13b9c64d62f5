"""Shortest solutions, in moves, by A* over pushes."""

import heapq
import itertools
from collections import deque

from envs.sokoban.board import Board

MAX_POSITIONS = 100_000


def solve(board: Board) -> tuple[str, ...] | None:
    """A shortest solution, or None if there is none within `MAX_POSITIONS`."""
    pushes_left = _pushes_to_a_target(board)
    if not board.boxes <= pushes_left.keys():
        return None
    order = itertools.count()
    frontier: list[tuple[int, int, Board, tuple[str, ...]]] = [(0, 0, board, ())]
    expanded = set()
    while frontier:
        _, _, here, path = heapq.heappop(frontier)
        if here.solved:
            return path
        if (here.player, here.boxes) in expanded:
            continue
        expanded.add((here.player, here.boxes))
        if len(expanded) > MAX_POSITIONS:
            break
        walks = here.walks()
        for box, (move, step) in itertools.product(sorted(here.boxes), here.steps.items()):
            if box - step in walks and box + step in pushes_left and box + step not in here.boxes:
                pushed = here._replace(player=box, boxes=here.boxes - {box} | {box + step})
                longer = (*path, *walks[box - step], move)
                at_least = len(longer) + sum(pushes_left[cell] for cell in pushed.boxes)
                heapq.heappush(frontier, (at_least, next(order), pushed, longer))
    return None


def _pushes_to_a_target(board: Board) -> dict[int, int]:
    """For a lone box on each cell. A box on any other cell is stuck for good."""
    pushes = dict.fromkeys(board.targets, 0)
    frontier = deque(pushes)
    while frontier:
        cell = frontier.popleft()
        for step in board.steps.values():
            if {cell + step, cell + 2 * step} <= board.floor and cell + step not in pushes:
                pushes[cell + step] = pushes[cell] + 1
                frontier.append(cell + step)
    return pushes
