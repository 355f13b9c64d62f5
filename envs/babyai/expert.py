"""Plans from the state and what has been seen, so it does not matter how the agent came there.

A plan is a series of errands, each a walk and then one action. The obvious errand is tried first, and the
others only where that leads nowhere, as in a cramped room.
"""

import heapq
import itertools
from collections.abc import Iterator

from envs.babyai.world import CARRIED, DROP, FORWARD, GONE, LEFT, PICK_UP, RIGHT, TOGGLE, World

MAX_ERRANDS = 2000
FACE, LOOK = -1, -2  # errands that are only a walk: to a thing, or to floor that has not been seen
_OBSTACLE_COST = 100  # in steps: any detour is better than moving a thing or fetching a key

Actions = tuple[int, ...]
Cells = tuple[int, ...]
Errand = tuple[Actions, World]  # and the world after it


def plan(world: World) -> Actions:
    """Actions that carry out the mission, or look for what it needs; none if the search finds no way."""
    order = itertools.count()
    frontier = [(0, 0, tuple[int, ...](), _errands(world))]
    tried = {world}
    while frontier and len(tried) < MAX_ERRANDS:
        detours, _, before, errands = heapq.heappop(frontier)
        errand = next((errand for errand in errands if errand[1] not in tried), None)
        if errand:
            actions, after = errand
            if not after.todo:
                return before + actions
            tried.add(after)
            heapq.heappush(frontier, (detours + 1, -next(order), before, errands))
            heapq.heappush(frontier, (detours, -next(order), before + actions, _errands(after)))
    return ()


def _errands(world: World) -> Iterator[Errand]:
    yield from _obvious(world)
    if world.at(CARRIED):
        yield from _drops(world)
    else:
        loose = {thing.cell for thing in world.things if not thing.is_door}
        yield from (_act(walk, PICK_UP) for walk in _walks(world, loose))


def _obvious(world: World) -> Iterator[Errand]:
    verb, targets, beside = world.todo[0]
    cells = world.cells_of(targets)
    if verb == "put" and CARRIED in cells:
        if world.cells_of(beside) <= world.unseen:
            yield from _explore(world, ())
        spots = _spots(world)
        yield from _reach(world, spots - {thing.cell for thing in world.things} or spots, DROP)
    elif cells == {CARRIED}:
        yield from _drops(world)
    else:
        yield from _reach(world, cells, {"go": FACE, "open": TOGGLE}.get(verb, PICK_UP))


def _spots(world: World) -> set[int]:
    """Where the thing to be put may go."""
    anchors = world.cells_of(world.todo[0].beside) - world.unseen - {CARRIED}
    doors = {thing.cell for thing in world.things if thing.is_door}
    return {cell + step for cell in anchors for step in world.steps} & world.floor - doors


def _explore(world: World, shut: Cells) -> Iterator[Errand]:
    """Opens a door only when there is no more to see, as some levels end at a wrong one."""
    doors = tuple(thing.cell for thing in world.things if thing.kind in ("closed", "locked"))
    yield from _reach(world, set(world.unseen), LOOK, shut + doors)
    yield from _reach(world, set(world.unseen), LOOK, shut)


def _reach(world: World, cells: set[int], action: int, shut: Cells = ()) -> Iterator[Errand]:
    """Acts on the nearest of `cells`, or deals with the first thing in the way. `shut` cells are no way."""
    if action not in (LOOK, DROP):
        if cells and cells <= world.unseen:
            yield from _explore(world, shut)
        cells = cells - world.unseen
    for actions, after, obstacle in itertools.islice(_routes(world, cells, shut), 1):
        aim = world.at(after.ahead)
        if obstacle is None and aim and (action == DROP or (action == TOGGLE and aim.kind == "locked")):
            obstacle = aim.cell
        if obstacle is not None:
            yield from _clear(world, obstacle, shut)
        elif action == PICK_UP and world.at(CARRIED):
            # One errand, or the next obvious one could be to take back what was dropped.
            for dropping, unladen in _drops(world):
                yield from ((dropping + rest, end) for rest, end in _reach(unladen, cells, action, shut))
        else:
            yield _act((actions, after), action)


def _clear(world: World, cell: int, shut: Cells) -> Iterator[Errand]:
    obstacle, held = world.at(cell), world.at(CARRIED)
    assert obstacle
    if not obstacle.is_door:
        yield from _reach(world, {cell}, PICK_UP, (*shut, cell))
    elif held and held[:2] == ("key", obstacle.colour):
        yield from (_act(walk, TOGGLE) for walk in _walks(world, {cell}))
    else:
        keys = tuple(i for i, thing in enumerate(world.things) if thing[:2] == ("key", obstacle.colour))
        yield from _reach(world, world.cells_of(keys), PICK_UP, (*shut, cell))
        boxes = {thing.cell for thing in world.things if thing.holds in keys}
        yield from _drops(world) if CARRIED in boxes else _reach(world, boxes, TOGGLE, (*shut, cell))


def _drops(world: World) -> Iterator[Errand]:
    """The nearest first, but last those that wall something off or take a needed spot."""
    in_the_way = []
    within_reach, spots = _within_reach(world), _spots(world)
    for walk in _walks(world, set(world.floor) - {thing.cell for thing in world.things}):
        errand = _act(walk, DROP)
        if walk[1].ahead not in spots and _within_reach(errand[1]) >= within_reach:
            yield errand
        else:
            in_the_way.append(errand)
    yield from in_the_way


def _within_reach(world: World) -> set[int]:
    """The cells that the agent could face if every door were open."""
    loose = {thing.cell for thing in world.things if not thing.is_door}
    found, frontier, steps = {world.cell}, [world.cell], world.steps
    for cell in frontier:
        for near in (cell + step for step in steps):
            if near in world.floor and near not in found:
                found.add(near)
                if near not in loose:
                    frontier.append(near)
    return found


def _walks(world: World, cells: set[int]) -> Iterator[Errand]:
    """Walks that end facing one of `cells` with nothing in the way, the shortest first."""
    for actions, after, obstacle in _routes(world, cells):
        if obstacle is not None:
            return
        yield actions, after


def _routes(world: World, cells: set[int], shut: Cells = ()) -> Iterator[tuple[Actions, World, int | None]]:
    """The cheapest ways to face one of `cells`, each with the cell of its first obstacle."""
    kinds = {thing.cell: thing.kind for thing in world.things}
    floor, steps, order = world.floor.difference(shut), world.steps, itertools.count(1)
    frontier: list[tuple[int, int, int, int, Actions, Cells, int | None]]
    frontier = [(0, 0, world.cell, world.facing, (), (), None)]
    done = set()
    while frontier:
        cost, _, cell, facing, actions, opened, obstacle = heapq.heappop(frontier)
        if (cell, facing) in done:
            continue
        done.add((cell, facing))
        ahead = cell + steps[facing]
        if ahead in cells:
            things = tuple(t._replace(kind="open") if t.cell in opened else t for t in world.things)
            yield actions, world._replace(cell=cell, facing=facing, things=things), obstacle
        if ahead in floor:
            kind = kinds.get(ahead, "open")
            if kind == "open":
                move = cost + 1, next(order), ahead, facing, (*actions, FORWARD), opened, obstacle
            elif kind == "closed":
                through = (*actions, TOGGLE, FORWARD)
                move = cost + 2, next(order), ahead, facing, through, (*opened, ahead), obstacle
            else:
                move = cost + _OBSTACLE_COST, next(order), ahead, facing, actions, opened, obstacle or ahead
            heapq.heappush(frontier, move)
        for turn, turned in ((LEFT, (facing - 1) % 4), (RIGHT, (facing + 1) % 4)):
            if (cell, turned) not in done:
                heapq.heappush(
                    frontier, (cost + 1, next(order), cell, turned, (*actions, turn), opened, obstacle)
                )


def _act(walk: Errand, action: int) -> Errand:
    """Ends a walk with an action that is known to work."""
    actions, world = walk
    if action == LOOK:
        return actions, world._replace(todo=())  # the plan ends where there is something new to see
    things, ahead = list(world.things), world.ahead
    index = world.index_at(CARRIED if action == DROP else ahead)
    assert index is not None
    thing = things[index]
    if action == FACE:
        return actions or (LEFT, RIGHT), _tick(world, "go", index)  # minigrid looks only after an action
    if action == PICK_UP:
        things[index], verb = thing._replace(cell=CARRIED), "pick"
    elif action == DROP:
        things[index], verb = thing._replace(cell=ahead), "put"
    elif thing.is_door:
        things[index], verb = thing._replace(kind="open"), "open"
        actions += (TOGGLE,) * (thing.kind == "open")  # it must be shut before it can be opened
    else:
        assert thing.holds is not None
        things[index], verb = thing._replace(cell=GONE), "unpack"
        things[thing.holds] = things[thing.holds]._replace(cell=ahead)
    return (*actions, action), _tick(world._replace(things=tuple(things)), verb, index)


def _tick(world: World, verb: str, index: int) -> World:
    """Takes the first clause off the mission, if doing `verb` to that thing has fulfilled it."""
    clause = world.todo[0]
    done = clause.verb == verb and index in clause.targets
    if verb == "put":
        done = done and any(world.ahead + step in world.cells_of(clause.beside) for step in world.steps)
    return world._replace(todo=world.todo[1:]) if done else world
