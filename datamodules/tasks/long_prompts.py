"""Finds the rows of task files whose prompts leave no room for a reply, before anything is trained."""

import itertools

from lightning.pytorch.utilities import rank_zero_warn

from datamodules.playing.conversation import Conversation
from datamodules.playing.rules import Rules
from datamodules.tasks.marked_prompts import name_marked_prompts
from envs.base import Split, Traits
from envs.errors import UserError
from envs.messages import Observation
from envs.tasks.questions import opening_of

# The longest come first, and tokenising a large file whole would take minutes. Play finds any that are left.
FITTING_IN_A_ROW = 50
NAMED = 5


def name_long_prompts(traits: Traits, split: Split, rules: Rules, max_failure_rate: float) -> None:
    name_marked_prompts(traits, split, rules.chat)
    for _, own in traits.leaves():
        if not (own.rows and (places := _too_long(own, split, rules))):
            continue
        more = f"; and {len(places) - NAMED:,} more" * (len(places) > NAMED)
        text = (
            f"{len(places):,} of {own.rows.counts[split]:,} {split} tasks cannot be played, and count as "
            f"failures. Their prompts leave {rules.lacks_room()} They are {'; '.join(places[:NAMED])}{more}."
        )
        if len(places) > max_failure_rate * own.rows.counts[split]:
            raise UserError(f"{text} That is more than data.max_failure_rate={max_failure_rate:g} allows.")
        rank_zero_warn(text)


def _too_long(traits: Traits, split: Split, rules: Rules) -> list[str]:
    assert traits.rows is not None
    places: list[str] = []
    fitting = itertools.count(1)
    for place, prompt in traits.rows.longest_prompts(split):
        opening = Observation(opening_of(prompt), list(traits.tools))
        if not rules.leaves_room(Conversation(rules, traits.system_prompt, opening).latest.context_ids):
            places.append(place)
            fitting = itertools.count(1)
        elif next(fitting) == FITTING_IN_A_ROW:
            break
    return places
