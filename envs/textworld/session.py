"""One play of one game in Jericho, TextWorld's interpreter."""

import re
import warnings
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from envs.extras import import_extra
from envs.textworld.commands import Refused, Vocabulary
from envs.textworld.game import Game

WON, LOST = "*** The End ***", "*** You lost! ***"
REPORT = re.compile(r"<(inventory|score|moves)>\n(.*?)</\1>", re.DOTALL)
BANNER_AND_PROMPT = re.compile(r"^[ _|\\/$>]+$|^>.*", re.MULTILINE)
SCORE_NOTICE = re.compile(r"^Your score (has just gone up|changed) by .*", re.MULTILINE)
ROOM = re.compile(r"^-= .* =-$", re.MULTILINE)


class Session:
    def __init__(self, game: Game) -> None:
        self.game = game
        self.score, self.won, self.lost = 0, False, False
        self._vocabulary = Vocabulary(game.templates, game.names)
        self._room = self._inventory = ""
        self.commands: list[str] = []  # those that reached the game
        self._interpreter = _interpreter(game)
        self._feedback = self._read(self._interpreter.reset()[0])
        for report in ("inventory", "score"):  # the game then prints these after every move
            self._read(self._interpreter.step(f"tw-extra-infos {report}")[0])

    @property
    def observation(self) -> str:
        room = "" if self._room in self._feedback else self._room
        inventory = "" if self._inventory in self._feedback else self._inventory
        return "\n".join(filter(None, [room, self._feedback, inventory]))

    def play(self, reply: str) -> None:
        if self.won or self.lost:  # the game is asking whether to restart or quit
            return
        try:
            command = self._vocabulary.command(reply)
        except Refused as refusal:
            self._feedback = str(refusal)
            return
        self._feedback = self._read(self._interpreter.step(command)[0])
        self.commands.append(command)

    def would_win(self, replies: Sequence[str]) -> bool:
        """This play stays as it is."""
        self._copy.set_state(self._interpreter.get_state())
        for reply in replies:
            try:
                output = self._copy.step(self._vocabulary.command(reply))[0]
            except Refused:
                return False
            if WON in output or LOST in output:
                return WON in output
        return False

    @cached_property
    def _copy(self) -> Any:
        return _interpreter(self.game)

    def _read(self, output: str) -> str:
        """Take note of the state, and return the text that is meant for the player."""
        reports = dict(REPORT.findall(output))
        self.score = int(reports.get("score", self.score))
        self._inventory = reports.get("inventory", self._inventory).strip()
        self.won, self.lost = WON in output, LOST in output
        text = SCORE_NOTICE.sub("", BANNER_AND_PROMPT.sub("", REPORT.sub("", output)))
        if self.won or self.lost:
            text = "".join(text.partition(WON if self.won else LOST)[:2])
        text = "\n".join(" ".join(line.split()) for line in text.splitlines() if line.strip())
        self._room = [self._room, *ROOM.findall(text)][-1]
        return text


def _interpreter(game: Game) -> Any:
    """One for each play: an interpreter that is reused keeps every game it has loaded."""
    jericho = import_extra("jericho", "textworld")
    # Jericho warns that it cannot find the score, which the game itself reports.
    with warnings.catch_warnings(action="ignore", category=jericho.UnsupportedGameWarning):
        return jericho.FrotzEnv(str(game.story), seed=1)
