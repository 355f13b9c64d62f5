"""`names-0.1.json` has each public name at 5535911, with the parameters of each that can be called."""

import inspect
import json
from importlib import import_module
from operator import attrgetter

import pytest

from datamodules import RolloutDataModule
from modules import Agent
from recipe.callbacks import Advantages
from tests.support.envs import Doors
from tests.support.runs import ROOT

RELEASED = json.loads((ROOT / "tests" / "fixtures" / "names-0.1.json").read_text())


def breaks(module_name):
    module = import_module(module_name)
    for name, released in RELEASED[module_name].items():
        try:
            found = attrgetter(name)(module)
        except AttributeError:
            yield f"{module_name}.{name} is gone"
            continue
        if released is None:
            continue
        now = inspect.signature(found).parameters
        named = [
            p for p in now.values() if p.name != "self" and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
        ]
        kept, added = named[: len(released.split())], named[len(released.split()) :]
        if [p.name for p in kept] != released.split() or any(p.default is p.empty for p in added):
            yield f"{module_name}.{name} took ({released}), and takes ({' '.join(now)})"


@pytest.mark.parametrize("package", ["recipe", "modules", "datamodules", "envs"])
def test_every_released_name_imports_and_takes_the_same_arguments(package):
    modules = [name for name in RELEASED if name.partition(".")[0] == package]
    if package == "envs":  # these import an extra that `make test` does not install
        modules = [name for name in modules if name != "envs.alfworld.engine"]
    assert len(modules) > 10
    assert [fault for name in modules for fault in breaks(name)] == []


def test_options_are_still_attributes_that_can_be_read_and_set():
    agent, data, advantages = (
        Agent("base", "none", lr=0.5),
        RolloutDataModule(Doors, None, 8),
        Advantages("gae", 0.5),
    )
    assert (agent.base_model, agent.quantization, agent.lr, agent.dtype_name) == ("base", "none", 0.5, "auto")
    assert (data.episodes_per_epoch, data.val_temperature, data.stop_strings) == (8, 1.0, ())
    assert (advantages.gamma, advantages.whiten, advantages.needs_critic) == (0.5, True, True)
    agent.lr, data.temperature, advantages.lam = 0.25, 0.7, 0.1
    assert (agent.options.lr, data.options.temperature, advantages.credit.lam) == (0.25, 0.7, 0.1)
