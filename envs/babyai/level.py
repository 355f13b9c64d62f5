"""minigrid's side: its levels by name, their tasks by split, and its state as a `World`."""

import copy
import hashlib
import io
import itertools
import random
import re
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from difflib import get_close_matches
from typing import Any

from envs.babyai.world import CARRIED, GONE, Clause, Thing, World
from envs.base import Split
from envs.errors import EnvFault, UserError
from envs.extras import import_extra

_ATTEMPTS = 1000
_SPLITS = ("val", "test", *["train"] * 8)
_VERBS = {"GoToInstr": "go", "OpenInstr": "open", "PickupInstr": "pick", "PutNextInstr": "put"}


def level_ids() -> dict[str, str]:
    """Gymnasium's id for each level. A short name means the first version, which no upgrade changes."""
    with redirect_stdout(io.StringIO()):  # pygame's greeting
        import_extra("minigrid", "babyai")
    ids = import_extra("gymnasium", "babyai").registry
    matches = (re.fullmatch(r"BabyAI-(\w+)-v\d+", name) for name in sorted(ids, reverse=True))
    return {found[1]: found[0] for found in matches if found}


class Level:
    def __init__(self, name: str) -> None:
        ids = level_ids()
        self._id = ids.get(name, name)
        gymnasium = import_extra("gymnasium", "babyai")
        if not (str(self._id).startswith("BabyAI-") and self._id in gymnasium.registry):
            close = get_close_matches(str(name).removeprefix("BabyAI-"), ids) or sorted(ids)
            raise UserError(f"BabyAI has no level {name!r}. Try one of these: {', '.join(close)}.")
        self._blank = gymnasium.make(self._id, disable_env_checker=True).unwrapped
        self._blank.gen_obs = dict  # the image would take most of a step's time

    def game(self, split: Split, seed: int) -> "Game":
        rng = random.Random(f"{split} {seed}")
        for _ in range(_ATTEMPTS):
            simulator = copy.copy(self._blank)  # so that no task depends on an earlier one
            simulator.place_obj = _bounded(simulator.place_obj)
            with redirect_stdout(io.StringIO()):  # "Sampling rejected"
                simulator.reset(seed=rng.getrandbits(63))
            game = Game(simulator)
            if _SPLITS[int(game.task, 16) % len(_SPLITS)] == split:
                return game
        raise EnvFault(f"{self._id} has too few different tasks to have a {split} split.")


def _bounded(place: Callable[..., Any]) -> Callable[..., Any]:
    """minigrid tries for ever to place the agent in a crowded room. This error makes it start over."""
    calls = itertools.count(1)

    def bounded(*args: Any, **kwargs: Any) -> Any:
        if next(calls) % _ATTEMPTS == 0:
            raise RecursionError("no room")
        return place(*args, **kwargs)

    return bounded


class Game:
    """One episode. minigrid applies the rules, and judges the mission."""

    def __init__(self, simulator: Any) -> None:
        self._simulator = simulator
        self.mission: str = simulator.mission
        self.max_steps = int(simulator.max_steps)
        self.won = self.failed = False
        cells = simulator.grid.grid
        self._floor = frozenset(cell for cell, obj in enumerate(cells) if obj is None or obj.type != "wall")
        shown = [obj for obj in (*(cells[cell] for cell in self._floor), simulator.carrying) if obj]
        # By kind, so that each has the same place in the text in every task of a level.
        self._objects = sorted(
            shown + [obj.contains for obj in shown if obj.contains],
            key=lambda obj: (obj.type, obj.color, tuple(obj.cur_pos if obj.cur_pos is not None else ())),
        )
        self.world = self._read()
        self.task = self.state

    @property
    def state(self) -> str:
        """Names all that the future depends on, but for the steps that are left."""
        world = self.world
        content = self.mission, world.cell, world.facing, [*map(tuple, world.things + world.todo)]
        return hashlib.sha256(repr(content).encode()).hexdigest()[:16]

    def act(self, action: int) -> None:
        self._simulator.step_count = 0  # the limit is ours, and minigrid's reward shrinks with this count
        _, reward, ended, _, _ = self._simulator.step(action)
        self.world = self._read()
        self.won = bool(reward > 0)
        self.failed = not self.won and (ended or self.world.lost)

    def in_view(self) -> set[int]:
        """The cells that minigrid shows: 7 by 7 in front of the agent, but for what walls and doors hide."""
        world, (_, visible) = self.world, self._simulator.gen_obs_grid()
        forward, right, size = world.steps[world.facing], world.steps[(world.facing + 1) % 4], len(visible)
        places = zip(*visible.nonzero(), strict=True)
        return {int(world.cell + (size - 1 - y) * forward + (x - size // 2) * right) for x, y in places}

    def _read(self) -> World:
        simulator = self._simulator
        grid = simulator.grid.grid
        cells = {grid[cell]: cell for cell in self._floor} | {simulator.carrying: CARRIED}
        things = tuple(
            Thing(
                _kind(obj),
                obj.color,
                cells.get(obj, GONE),
                obj.contains and self._objects.index(obj.contains),
            )
            for obj in self._objects
        )
        x, y = simulator.agent_pos
        cell, todo = int(y * simulator.width + x), tuple(self._clauses(simulator.instrs))
        return World(simulator.width, self._floor, cell, int(simulator.agent_dir), things, todo)

    def _clauses(self, instruction: Any) -> Iterator[Clause]:
        name = type(instruction).__name__
        if name == "PutNextInstr":
            yield Clause("put", self._indices(instruction.desc_move), self._indices(instruction.desc_fixed))
        elif name in _VERBS:
            yield Clause(_VERBS[name], self._indices(instruction.desc), ())
        else:
            parts = [(instruction.instr_a, instruction.a_done), (instruction.instr_b, instruction.b_done)]
            for part, status in reversed(parts) if name == "AfterInstr" else parts:
                if status != "success":
                    yield from self._clauses(part)

    def _indices(self, description: Any) -> tuple[int, ...]:
        return tuple(index for index, obj in enumerate(self._objects) if obj in description.obj_set)


def _kind(obj: Any) -> str:
    if obj.type != "door":
        return obj.type
    return "open" if obj.is_open else "locked" if obj.is_locked else "closed"
