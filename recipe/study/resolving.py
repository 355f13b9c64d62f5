"""What a setting's options come to, by `fit`'s own parser and checks. No weights load."""

import warnings
from pathlib import Path
from typing import Any

import torch

from envs.errors import UserError
from recipe import api
from recipe.build import plain_trainer, set_up
from recipe.config.arguments import flatten
from recipe.config.card import refuse_unusable_card
from recipe.config.cpu_overlay import with_cpu_overlays
from recipe.config.given import Given
from recipe.config.typed import Config
from recipe.config.upgrades import FIRST_DEFAULTS
from recipe.runs.content import Content
from recipe.runs.measured import JUDGE, PAYERS
from recipe.study.spec import Budget, Study, flags
from recipe.study.store import Resolved, test_key

_TESTED_ON = ("data.env", "data.val_env", PAYERS, JUDGE)


def has_gpu() -> bool:
    refuse_unusable_card()
    return torch.cuda.is_available()


def resolve_study(study: Study) -> tuple[list[Resolved | str], list[str]]:
    """For each setting its config, or why `fit` would refuse it; and the notices of CPU overlays."""
    for index in set(study.gpus) - set(range(cards := torch.cuda.device_count())):
        raise UserError(f"gpus names card {index}, and {cards} are visible. They count from 0.")
    outcomes: list[Resolved | str] = []
    notices: list[str] = []
    stamps: dict[Path, str] = {}
    tests_tried = False
    for setting in study.settings():
        args, own = (list(setting.args), []) if has_gpu() else with_cpu_overlays(list(setting.args))
        notices += own
        given = Given(tuple(args))
        try:
            resolved = _resolve(given | _spending(study.budget, given) if study.budget else given, stamps)
        except UserError as error:
            outcomes.append(str(error))
            continue
        for name, options in study.tests.items():
            try:
                content = _resolve(given | Given(tuple(flags(options))), stamps).content
            except UserError as error:
                if not tests_tried:
                    raise UserError(f"tests.{name}: {error}") from error
                continue  # this setting's test alone will fail, and say why
            resolved.tested[test_key(options)] = {
                place: content[place] for place in content if place.startswith(_TESTED_ON)
            }
        outcomes.append(resolved)
        tests_tried = True
    return outcomes, list(dict.fromkeys(notices))


def _resolve(given: Given, stamps: dict[Path, str]) -> Resolved:
    """It adds to `stamps`."""
    config = _accepted(given)
    stored, content = config.stored, Content(config.unbuilt, stamps=stamps).digests
    stored["data"]["date"] = config.changed.get("data.date")  # or each run has the day on which it begins
    return Resolved(stored, _beyond_first_defaults(config), content, secrets=dict(config.secrets))


def _beyond_first_defaults(config: Config) -> dict[str, Any]:
    """So that a stored run never stands in for one that a new default makes different."""
    every, chosen = flatten(config.stored), dict(config.changed)
    for name, first in FIRST_DEFAULTS.items():
        chosen.pop(name, None)
        chosen |= {name: every[name]} if every[name] != first else {}
    return chosen


def _accepted(given: Given) -> Config:
    with warnings.catch_warnings(action="ignore"), api.as_mistakes():  # each run's log will have them
        setup = set_up(config := api.configure("fit", given))
        plain_trainer(setup)
        setup.agent.blueprint.check()
        if plan := setup.agent.teacher_plan:
            plan.check(config.data.max_context_tokens)
    for faulty, reason in (
        (config.checkpoint or config.continues, "A study's configs cannot set ckpt_path. Use model.adapter."),
        (not config.data.val_episodes, "data.val_episodes=0 leaves a study nothing to compare."),
        (config.trainer["enable_checkpointing"] is False, "A study needs trainer.enable_checkpointing."),
    ):
        if faulty:
            raise UserError(reason)
    return config


def _spending(budget: Budget, given: Given) -> Given:
    """The options that give RL what the demonstrations leave, in whole epochs, warm-up included."""
    config = _accepted(given).stored
    demos, sft_epochs = config["data"]["demos"], config["phases"]["sft_epochs"]
    if demos and not sft_epochs:
        raise UserError("budget buys demonstrations, so phases.sft_epochs must be at least 1.")
    if config["phases"]["dagger_epochs"]:
        raise UserError("budget has no price for a teacher's labels, so phases.dagger_epochs must be 0.")
    sft_epochs *= bool(demos)
    epochs = sft_epochs + budget.episodes_left(demos) // config["data"]["episodes_per_epoch"]
    if not epochs:
        raise UserError(f"budget.total={budget.total} is less than one epoch's data.episodes_per_epoch.")
    return Given.of({"phases.sft_epochs": sft_epochs, "trainer.max_epochs": epochs})
