"""Notices observations that retell the whole episode, which the prompt then holds once for every turn."""

import re
from collections import Counter
from itertools import pairwise

from datamodules.episode import Episode

FEWEST_NEW_WORDS = 2


def repeats_history(idle: list[Episode], solved: list[Episode]) -> bool:
    """A list of things found grows in good play too, so there the actions must come back as well."""
    for episodes, must_echo in ((idle, False), (solved, True)):
        verdicts = [_grows(one, must_echo) for one in episodes if len(_observations(one)) > 2]
        if 2 * sum(verdicts) > len(verdicts):
            return True
    return False


def _observations(episode: Episode) -> list[str]:
    if episode.metrics.get("own_context_turns"):  # a program that writes each prompt afresh
        return []
    last = [episode.final_observation] * (episode.end == "truncated" and bool(episode.final_observation))
    return [turn.observation for turn in episode.turns] + last


def _grows(episode: Episode, must_echo: bool) -> bool:
    """Each observation keeps the words of the last, but for such as a counter, and adds more."""
    for turn, (before, after) in zip(episode.turns, pairwise(_observations(episode)), strict=False):
        old, new = (Counter(re.findall(r"\w+", text)) for text in (before, after))
        lost, gained = (old - new).total(), (new - old).total()
        if gained - lost < max(FEWEST_NEW_WORDS, lost):
            return False
        if must_echo and after.count(turn.action) <= before.count(turn.action):
            return False
    return True
