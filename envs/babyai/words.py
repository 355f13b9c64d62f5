"""What the agent sees, in plain words."""

from envs.babyai.world import CARRIED, Thing, World

ACTIONS = ("turn left", "turn right", "go forward", "pick up", "drop", "toggle")
RULES = (
    "You are in a grid of rooms, and see only what is in front of you or beside you. Carry out the mission. "
    "You act on the cell directly ahead, and carry one thing at a time. Toggling opens or closes a door, and "
    "destroys a box, leaving what was in it. To open a locked door, carry the key of its colour. To go to a "
    "thing, stand next to it and face it.\n"
    f"An action is one of: {', '.join(ACTIONS)}."
)


def describe(world: World, mission: str, in_view: set[int]) -> str:
    sights = [(_name(thing), thing.cell) for thing in world.things]
    sights += [("a wall", _wall(world, (world.facing + turn) % 4)) for turn in (0, -1, 1)]
    lines = [f"You see {name} {_where(*world.offset(cell))}." for name, cell in sights if cell in in_view]
    held = world.at(CARRIED)
    return "\n".join([f"Mission: {mission}.", *lines, f"You carry {_name(held) if held else 'nothing'}."])


def _wall(world: World, facing: int) -> int:
    cell = world.cell
    while cell in world.floor:
        cell += world.steps[facing]
    return cell


def _name(thing: Thing) -> str:
    if thing.is_door:
        return f"{'an' if thing.kind == 'open' else 'a'} {thing.kind} {thing.colour} door"
    return f"a {thing.colour} {thing.kind}"


def _where(ahead: int, right: int) -> str:
    parts = (ahead, "ahead" if ahead > 0 else "behind"), (right, "right" if right > 0 else "left")
    said = [f"{abs(steps)} step{'s' * (abs(steps) > 1)} {way}" for steps, way in parts if steps]
    return " and ".join(said) or "where you stand"
