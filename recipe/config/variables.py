"""`${NAME}` in an option: read from the environment to build an object, and written in a secret's place."""

import os
import re
from typing import Any

from envs.errors import UserError
from recipe.config.options_tree import Place, leaves, mapped
from recipe.config.scrubbing import never_show
from recipe.config.secret_places import (
    holds_a_secret,
    is_only_a_word,
    is_private,
    is_prose,
    is_secret_name,
    secrets_in,
)

_REFERENCE = re.compile(r"(\$?)\$\{([A-Za-z_]\w*)\}")
_OURS = "RECIPE_"
_SOME = "${}"


def concealed(options: Any, taken: dict[str, str] | None = None) -> Any:
    """With a reference in place of each secret that was typed out. `taken` gets their values by variable.

    A variable is named for its place. With a usual name, such as API_KEY, a resume could hand a server a key
    that was set for something else.
    """

    def conceal(place: Place, text: Any) -> Any:
        spans = secrets_in(place, text) if isinstance(text, str) else []
        for number, (start, end, _) in reversed(list(enumerate(spans, 1))):
            name = _OURS + re.sub(r"[^A-Z0-9]", "_", place.name.upper()) + f"_{number}" * (number > 1)
            if not is_only_a_word(place, text):
                never_show(text[start:end], name)
            if taken is not None:
                taken[name] = text[start:end]
            text = f"{text[:start]}${{{name}}}{text[end:]}"
        return text

    return mapped(options, conceal)


def expanded(options: Any) -> Any:
    """With each reference's value. It is for building objects, and never for storing or showing."""
    unset: dict[str, str] = {}

    def expand(place: Place, text: Any) -> Any:
        def value_of(found: re.Match[str]) -> str:
            name = found[2]
            if not _refers(place, found):
                return found[0]
            if found[1]:
                return found[0][1:]
            if not (value := os.environ.get(name, "")):
                unset[name] = place.name
            if is_private(place, name, value):
                never_show(value, name)
            return value

        whole = _REFERENCE.sub(value_of, text) if isinstance(text, str) else text
        is_hidden = isinstance(text, str) and whole != text and not is_only_a_word(place, whole)
        for start, end, _ in secrets_in(place, whole) if is_hidden else ():
            never_show(whole[start:end], _REFERENCE.findall(text)[-1][1], unless_known=True)
        return whole

    result = mapped(options, expand)
    if unset:
        raise UserError(" ".join(_what_to_set(name, option) for name, option in unset.items()))
    return result


def variables_in(options: Any) -> list[str]:
    texts = ((place, text) for place, text in leaves(options) if isinstance(text, str))
    references = ((place, found) for place, text in texts for found in _REFERENCE.finditer(text))
    return sorted({found[2] for place, found in references if _refers(place, found) and not found[1]})


def nameless(place: Place, stored: str) -> str:
    """Which variable holds a value says nothing about that value."""
    return _REFERENCE.sub(lambda found: _SOME if _refers(place, found) and not found[1] else found[0], stored)


def without_secrets(place: Place, stored: str, whole: str) -> str:
    """The setting that is left of an expanded text, which a new key does not change."""
    names = [found[2] for found in _REFERENCE.finditer(stored) if _refers(place, found) and not found[1]]
    if stored != whole and all(is_secret_name(name) and not name.startswith(_OURS) for name in names):
        return nameless(place, stored)
    for start, end, is_certain in reversed(secrets_in(place, whole)):
        whole = whole[:start] + _SOME + whole[end:] if is_certain else whole
    return whole


def escaped(config: Any) -> Any:
    """So that `${NAME}` means itself, except where someone has since put it in a key's place."""

    def escape(place: Place, text: Any) -> Any:
        def kept(found: re.Match[str]) -> str:
            is_for_a_key = holds_a_secret(place) or is_secret_name(found[2])
            return "$" * (_refers(place, found) and not is_for_a_key) + found[0]

        return _REFERENCE.sub(kept, text) if isinstance(text, str) else text

    return mapped(config, escape)


def _refers(place: Place, found: re.Match[str]) -> bool:
    """A name that a server's own `env` sets is left in its `args`, for the server or its shell to read."""
    own = place.sibling("env") if place.keys[-1] == "args" else None
    if is_prose(place, found.string) or (isinstance(own, dict) and found[2] in own):
        return False
    return found[2].isupper() or holds_a_secret(place)


def _what_to_set(name: str, option: str) -> str:
    if name.startswith(_OURS):
        return (
            f"{option} held a secret, which a run does not store. Set the environment variable {name} to it, "
            "or give the option again."
        )
    return (
        f"{option} refers to the environment variable {name}, which is not set or is empty. Set it, or write "
        f"$${{{name}}} for that very text."
    )
