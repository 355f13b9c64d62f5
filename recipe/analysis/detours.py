"""Tries an expert off its own path, as DAgger will: asked at every turn, and often ignored."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Literal, NamedTuple

from datamodules.playing.game import Game
from datamodules.playing.player import Player
from envs.awaiting import started
from envs.errors import UserError
from recipe.analysis import probe
from recipe.analysis.probe import IDLE_ACTION, Played, Probe, Scripted

TASKS, WAYS_BACK = 4, 6
TOLERATED = 0.25  # of the detours of one kind that could be won

Outcome = Literal["wins", "misses", "gives up", "is lost"]


class Detour(NamedTuple):
    kind: str
    moves: list[str]  # before the expert takes over
    ways_back: list[list[str]]  # what may win after them, with no expert


class Straying(Player):
    """It asks the expert at each turn, but first makes its own moves. With none, it asks twice."""

    def __init__(self, moves: Sequence[str]) -> None:
        self._moves, self.got_none = moves, False

    def ask(self, game: Game) -> Future[str]:
        return started(partial(self._act, game))

    def _act(self, game: Game) -> str:
        for _ in range(1 if self._moves else 2):
            advice = game.pool.submit(game.env.expert).result()
            if not isinstance(advice, str | None):
                raise TypeError(f"expert() must give a string or None, not {type(advice).__name__}")
        if (turn := len(game.episode.turns)) < len(self._moves):
            return self._moves[turn]
        self.got_none |= advice is None
        return IDLE_ACTION if advice is None else advice


def try_detours(prober: Probe, teaches: bool) -> None:
    """`teaches` says that DAgger uses this expert. The prober has examined its environment."""
    won = [(index, played) for index, played in enumerate(prober.solved) if played.episode.success]
    if not won:
        return
    findings, counts = prober.findings, Counter[tuple[str, Outcome]]()
    prober = replace(prober, rules=replace(prober.rules, max_turns=2 * prober.rules.max_turns + 2))
    deadline = time.monotonic() + probe.SECONDS_A_PART
    try:
        for number, (index, played) in enumerate(won[:TASKS]):
            for detour in _detours(played, number):
                if (teaches and not number) or time.monotonic() < deadline:
                    counts[detour.kind, _outcome(prober, index, detour)] += 1
        flaw, is_certain = _flaw(counts), len(won) >= 0.9 * len(prober.solved)  # or it errs on any path
    except UserError as error:
        flaw, is_certain = str(error), True
    wins = sum(count for (_, outcome), count in counts.items() if outcome == "wins")
    text = f"Asked and ignored, as in DAgger, the expert goes on to win {wins} of {counts.total()} episodes."
    if flaw and teaches:
        (findings.fault if is_certain else findings.warn)(f"The expert cannot teach DAgger: {flaw}")
    elif flaw:
        findings.ok(f"The expert would not do for DAgger, which this run does not ask of it: {flaw}")
    elif teaches and any(outcome == "gives up" for _, outcome in counts):
        findings.warn(f"{text} It gives None where a win is still possible, and DAgger skips those turns.")
    else:
        findings.ok(text + " No way to win the others was found." * _only_lost(counts))


def _detours(played: Played, number: int) -> Iterator[Detour]:
    own = [turn.action for turn in played.episode.turns]
    place = len(own) // 2 if number % 2 else 0
    known = list(dict.fromkeys([*own, *played.first_info.get("actions", ())]))
    before, rest = own[:place], own[place:]
    yield Detour("an idle move", [*before, IDLE_ACTION], [rest])
    if wrong := [action for action in known if action != rest[0]]:
        ways = [rest, *([action, *rest] for action in known[:WAYS_BACK])]
        yield Detour("a wrong move", [*before, wrong[number // 2 % len(wrong)]], ways)
    yield Detour("being asked twice", [], [own])


def _outcome(prober: Probe, index: int, detour: Detour) -> Outcome:
    """A loss is held against the expert only where other moves win, since a detour may lose the task."""
    strayed = prober.play(index, player := Straying(detour.moves))
    if strayed.broke:
        raise UserError(f"after {detour.kind}, with seed {strayed.seed}: {strayed.episode.error}")
    if (unasked := prober.replay(index, strayed)).story != strayed.story:
        if prober.replay(index, strayed).story == unasked.story:
            raise UserError(
                f"asking expert() changes the episode of seed {strayed.seed}. It must only read the state, "
                "and draw from no generator that step() uses."
            )
        return "wins" if strayed.episode.success else "is lost"  # chance decides here
    if strayed.episode.success:
        return "wins"
    for way in detour.ways_back if len(strayed.episode.turns) > len(detour.moves) else ():
        moves = [*detour.moves, *way]
        if prober.play(index, Scripted(*moves), turns=len(moves)).episode.success:
            return "gives up" if player.got_none else "misses"
    return "is lost"


def _flaw(counts: Counter[tuple[str, Outcome]]) -> str | None:
    for (kind, outcome), missed in counts.items():
        if outcome == "misses" and missed > TOLERATED * (winnable := missed + counts[kind, "wins"]):
            return (
                f"after {kind} it fails in {missed} of {winnable} episodes that could be won. expert() must "
                "advise from the present state, and not from a fixed plan."
            )
    return None


def _only_lost(counts: Counter[tuple[str, Outcome]]) -> bool:
    return {outcome for _, outcome in counts} - {"wins"} == {"is lost"}
