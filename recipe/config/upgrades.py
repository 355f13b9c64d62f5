"""Every special case for a config that an earlier release saved."""

from typing import Any

from recipe.config.options_tree import Place, mapped
from recipe.config.variables import escaped

CONFIG_FORMAT = 1
# Each default that has changed since release 0.1, as it was. A study names its stored runs by these.
FIRST_DEFAULTS = {
    "trainer.max_epochs": 10,
    "model.lr": 1e-5,
    "model.loss_divisor": None,
    "data.group_size": 1,
    "advantages.estimator": "gae",
    "advantages.gamma": 0.99,
    "advantages.lam": 0.9,
}
_MOVED = {"recipe.parser.GivenInPython": "recipe.config.given.GivenInPython"}


def upgraded(config: Any) -> Any:
    """As this release would have saved it, but for the options that are newer. Any other is left alone."""
    if not (isinstance(config, dict) and {"format", "ckpt_path"} <= config.keys()):
        return config
    if "variables" not in config:  # its release read none, so `${NAME}` meant itself
        config = escaped(config)
    return mapped(config, _in_its_new_place)


def _in_its_new_place(place: Place, value: Any) -> Any:
    return _MOVED.get(value, value) if place.keys[-1] == "class_path" else value
