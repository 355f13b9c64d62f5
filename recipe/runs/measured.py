"""What a held-out figure belongs to: the tasks, and whatever pays them. A run stores the digests of both."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from recipe.analysis.results import Row
from recipe.config.options_tree import leaves
from recipe.config.variables import nameless

PAYERS = "paying callbacks"  # as one, so that another callback's place in the list changes nothing
JUDGE = "the judge"  # its code and its settings

Digests = dict[str, str]  # by an option's dotted name


def settings_of(options: Mapping[str, Any], digests: Digests) -> dict[str, Any]:
    """Each value that held-out play depends on, with content in place of a path or a variable's name."""
    return {
        place.name: digests.get(place.name, nameless(place, value) if isinstance(value, str) else value)
        for place, value in leaves(options)
        if not place.is_another_split
    }


def held_out_option(config: Mapping[str, Any]) -> str:
    return "val_env" if config["data"].get("val_env") else "env"


def held_out_settings(config: Mapping[str, Any], digests: Digests) -> dict[str, Any]:
    """Those of the environment that is validated on, by their names within it; and the callbacks that pay."""
    option = held_out_option(config)
    settings = settings_of({"data": {option: config["data"].get(option)}}, digests)
    wholes = {"as an object": digests.get(f"data.{option}"), PAYERS: digests.get(PAYERS)}
    return {name.removeprefix(f"data.{option}."): value for name, value in settings.items()} | wholes


def leaves_out_failures(rows: list[Row]) -> bool:
    """For the rows of release 0.1, whose held-out figures were over the episodes that did not crash."""
    return any(row.get("val/errors") or row.get("test/errors") for row in rows)


def digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True, default=str).encode()).hexdigest()[:12]
