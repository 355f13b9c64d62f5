"""One moment of a level, as plain values. Cells are numbered row by row."""

from typing import NamedTuple

LEFT, RIGHT, FORWARD, PICK_UP, DROP, TOGGLE = range(6)  # minigrid's numbers
CARRIED, GONE = -1, -2  # in place of a cell; what is gone was a box that has been opened, or is still in one


class Thing(NamedTuple):
    kind: str  # key, ball, box, or a door's state: open, closed or locked
    colour: str
    cell: int
    holds: int | None = None  # what a box contains, as an index into the world's things

    @property
    def is_door(self) -> bool:
        return self.kind in ("open", "closed", "locked")


class Clause(NamedTuple):
    """A part of the mission. Any of `targets` will do; `beside` is for "put"."""

    verb: str  # go, open, pick or put
    targets: tuple[int, ...]
    beside: tuple[int, ...]


class World(NamedTuple):
    width: int
    floor: frozenset[int]  # doorways too; never on the border
    cell: int
    facing: int  # east, south, west, north
    things: tuple[Thing, ...]  # in one order for the whole episode
    todo: tuple[Clause, ...]  # in an order that the mission allows
    unseen: frozenset[int] = frozenset()  # floor that has never been in view

    @property
    def steps(self) -> tuple[int, int, int, int]:
        return 1, self.width, -1, -self.width

    @property
    def ahead(self) -> int:
        return self.cell + self.steps[self.facing]

    @property
    def lost(self) -> bool:
        """The mission needs a box that has been opened, which destroys it."""
        needs = (indices for clause in self.todo for indices in (clause.targets, clause.beside) if indices)
        return not all(map(self.cells_of, needs))

    def index_at(self, cell: int) -> int | None:
        return next((index for index, thing in enumerate(self.things) if thing.cell == cell), None)

    def at(self, cell: int) -> Thing | None:
        return next((thing for thing in self.things if thing.cell == cell), None)

    def cells_of(self, indices: tuple[int, ...]) -> set[int]:
        return {self.things[index].cell for index in indices} - {GONE}

    def offset(self, cell: int) -> tuple[int, int]:
        """Steps ahead of the agent, and to its right."""
        south, east = cell // self.width - self.cell // self.width, cell % self.width - self.cell % self.width
        return ((east, south), (south, -east), (-east, -south), (-south, east))[self.facing]
