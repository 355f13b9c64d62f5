"""The whole state in a few bytes, for a model that knows no English. docs/tasks/babyai.md has an example."""

from string import ascii_letters

from envs.babyai.world import CARRIED, GONE, Thing, World

ACTIONS = ("L", "R", "F", "P", "D", "T")
RULES = (
    "You are in a grid of rooms, and see one line: the mission, your column, row and heading, each thing, "
    "what you carry, and what is ahead.\n"
    "The mission is @ go to, % open, ? pick up or = put (: beside), then the things that will do, by their "
    "place in the list: a is the first.\n"
    "A thing is its colour (1 to 6), its kind, how far ahead it is (m is level with you, n one step ahead, l "
    "one behind) and how far to the right (M, N and L likewise).\n"
    "! key, * ball, $ box, / open door, + closed door, & locked door, # wall, _ nothing.\n"
    "The actions are L turn left, R turn right, F forward, P pick up, D drop and T toggle a door or box."
)

_VERBS = {"go": "@", "open": "%", "pick": "?", "put": "="}
_KINDS = {"key": "!", "ball": "*", "box": "$", "open": "/", "closed": "+", "locked": "&"}
_COLOURS = {"red": "1", "green": "2", "blue": "3", "purple": "4", "yellow": "5", "grey": "6"}
_REACH = 12  # the alphabet's, to each side of m


def describe(world: World) -> str:
    mission = "".join(
        _VERBS[verb] + _letters(targets) + (f":{_letters(beside)}" if beside else "")
        for verb, targets, beside in world.todo
    )
    row, column = divmod(world.cell, world.width)
    pose = chr(ord("a") + column) + chr(ord("A") + row) + ">;<^"[world.facing]
    things = "".join(_thing(world, thing) for thing in world.things)
    ahead = _kind(world.at(world.ahead)) if world.ahead in world.floor else "#"
    return mission + pose + things + _kind(world.at(CARRIED)) + ahead


def _thing(world: World, thing: Thing) -> str:
    if thing.cell == GONE:
        return "____"
    name = _COLOURS[thing.colour] + _KINDS[thing.kind]
    if thing.cell == CARRIED:
        return name + "~~"
    ahead, right = (max(-_REACH, min(_REACH, steps)) for steps in world.offset(thing.cell))
    return name + chr(ord("m") + ahead) + chr(ord("M") + right)


def _kind(thing: Thing | None) -> str:
    return _KINDS[thing.kind] if thing else "_"


def _letters(indices: tuple[int, ...]) -> str:
    return "".join(ascii_letters[index] for index in indices)
