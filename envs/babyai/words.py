"""What the agent sees, in plain words."""

from envs.babyai.world import CARRIED, Thing, World

ACTIONS = ("turn left", "turn right", "go forward", "pick up", "drop", "toggle")
RULES = (
    "You are in a grid of rooms. Carry out the mission. You act on the cell directly ahead, and carry one "
    "thing at a time. Toggling opens or closes a door, and destroys a box, leaving what was in it. To open a "
    "locked door, carry the key of its colour. To go to a thing, stand next to it and face it.\n"
    f"An action is one of: {', '.join(ACTIONS)}."
)


def describe(world: World, mission: str) -> str:
    lines = [f"Mission: {mission}."]
    lines += [f"You see {_name(t)} {_where(*world.offset(t.cell))}." for t in world.things if t.cell >= 0]
    held = world.at(CARRIED)
    return "\n".join([*lines, f"You carry {_name(held) if held else 'nothing'}."])


def _name(thing: Thing) -> str:
    if thing.is_door:
        return f"{'an' if thing.kind == 'open' else 'a'} {thing.kind} {thing.colour} door"
    return f"a {thing.colour} {thing.kind}"


def _where(ahead: int, right: int) -> str:
    parts = (ahead, "ahead" if ahead > 0 else "behind"), (right, "right" if right > 0 else "left")
    said = [f"{abs(steps)} step{'s' * (abs(steps) > 1)} {way}" for steps, way in parts if steps]
    return " and ".join(said) or "where you stand"
