"""The run's chat template, with the variables that one request sets."""

import json
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from datamodules.chat.prompts import Chat
from envs.errors import UserError
from envs.messages import Observation

# Settings of a client's that are variables here. Clients send them unasked, so the run's own win.
REASONING_SETTINGS = ("enable_thinking", "reasoning_effort")


def chat_for(usual: Chat, observation: Observation) -> Chat:
    if not (observation.template_kwargs or observation.settings):
        return usual
    settings = {key: observation.settings[key] for key in REASONING_SETTINGS if key in observation.settings}
    hints = {key: value for key, value in settings.items() if key not in usual.template_kwargs}
    for kept in (hints, {key: value for key, value in hints.items() if key != "reasoning_effort"}):
        chat = _variant(usual, json.dumps(_read(usual, kept | dict(observation.template_kwargs))))
        if isinstance(chat, Chat):  # or the template knows no such level of effort
            usual.has_met_tools |= chat is not usual and bool(observation.tools)  # for the export
            return chat
    raise UserError(f"A request's chat_template_kwargs cannot be used. {chat}")


def overridden(chat: Chat, settings: Mapping[str, Any]) -> set[str]:
    """Those that have no effect."""
    variables = {"enable_thinking": chat.form.opens_thinking} | chat.template_kwargs
    return {
        key for key, value in settings.items() if key not in REASONING_SETTINGS or variables.get(key) != value
    }


def _read(chat: Chat, variables: dict[str, Any]) -> dict[str, Any]:
    source = str(chat.tokenizer.chat_template)
    return {key: value for key, value in variables.items() if re.search(rf"\b{re.escape(key)}\b", source)}


@lru_cache(maxsize=16)
def _variant(usual: Chat, as_json: str) -> Chat | str:
    """Or why there is none."""
    if (variables := usual.template_kwargs | json.loads(as_json)) == usual.template_kwargs:
        return usual
    try:
        chat = Chat(usual.tokenizer, usual.history_turns, variables, usual.today)
    except UserError as error:
        return str(error)
    return chat if chat.stop_token_ids == usual.stop_token_ids else "They change the tokens that end a reply."
