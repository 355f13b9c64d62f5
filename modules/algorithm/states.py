"""Which turns of a group count as taken in one state."""

from collections import Counter
from collections.abc import Hashable

from datamodules.episode import Episode, Turn

States = list[list[Hashable]]  # for each episode, one for each turn


def observed_states(episodes: list[Episode]) -> States:
    return [[t.observation if t.state is None else t.state for t in episode.turns] for episode in episodes]


def known_states(episodes: list[Episode]) -> States:
    """An observation that stays the same may hide progress, which a graph would take for a wasted turn.

    So a state that the environment does not name is the whole prompt. If even that fails to decide what an
    action brings, a prompt that comes again in an episode is a new state.
    """
    states: States = [list(map(_name_or_prompt, episode.turns)) for episode in episodes]
    if _decide_outcomes(episodes, states):
        return states
    for episode, own in zip(episodes, states, strict=True):
        visits = Counter[Hashable]()
        for place, turn in enumerate(episode.turns):
            visits[own[place]] += turn.state is None
            own[place] = own[place], visits[own[place]]
    return states


def _name_or_prompt(turn: Turn) -> Hashable:
    return hash((*turn.context_ids, *turn.privileged_ids)) if turn.state is None else turn.state


def _decide_outcomes(episodes: list[Episode], states: States) -> bool:
    """Whether each action led from each state to one state, or to one ending. A cut tells nothing."""
    outcomes: dict[Hashable, Hashable] = {}
    for episode, own in zip(episodes, states, strict=True):
        ending = [("ended", episode.turns[-1].reward)] * (episode.end == "terminated")
        for turn, state, outcome in zip(episode.turns, own, [*own[1:], *ending], strict=False):
            if outcomes.setdefault((state, turn.action), outcome) != outcome:
                return False
    return True
