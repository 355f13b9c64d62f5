"""Finds the rows of task files whose prompts hold a chat template's markers, before anything is played."""

from lightning.pytorch.utilities import rank_zero_warn

from datamodules.chat import Chat
from datamodules.chat.markers import SPELT, WRAPPED, Markers
from envs.base import Split, Traits
from envs.errors import UserError
from envs.tasks.questions import opening_of


def name_marked_prompts(traits: Traits, split: Split, chat: Chat) -> None:
    for rows in (own.rows for _, own in traits.leaves() if own.rows):
        markers, places = Markers(chat), []
        for place, prompt in rows.prompts_that_may_hold(markers.all, split):
            if markers.wrap(opening := opening_of(prompt)):
                raise UserError(f"{place}: the prompt {WRAPPED}")
            if markers.are_in(opening):
                places.append(place)
        if places:
            rank_zero_warn(f"The prompts of {len(places):,} {split} tasks {SPELT}. The first is {places[0]}.")
