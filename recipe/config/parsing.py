"""From what was given to a `Config`."""

from datetime import date
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import yaml
from jsonargparse import Namespace
from lightning.pytorch import seed_everything

from envs.errors import UserError
from modules.training.checkpoints import check_file
from recipe.config.arguments import typed_options
from recipe.config.given import ENVS, Given
from recipe.config.hardware import settle_hardware
from recipe.config.idle_options import chosen_options
from recipe.config.own_code import folders_in_use, make_importable
from recipe.config.parser import OPTIONS, CommandParser, own_errors, with_texts_kept
from recipe.config.trial import shrink_to_trial
from recipe.config.typed import WITH_TRAINER, Checkpoint, Config
from recipe.config.upgrades import CONFIG_FORMAT
from recipe.config.variables import concealed, expanded, variables_in


def parse(parser: CommandParser, given: Given) -> Config:
    """`ckpt_path` is a file by now. It is only checked: the options win over what it holds."""
    command, code_folders = parser.command, _code_folders(given)
    make_importable([*code_folders, Path.cwd()])
    options = parser.parse_args(with_texts_kept([*_implied(given), *given.every_arg]))
    _suit_the_judge(options, given)
    if options.format > CONFIG_FORMAT:
        raise UserError(f"The config has format {options.format}; this release reads up to {CONFIG_FORMAT}.")
    seed, checkpoint = _seed(options), _checkpoint(options)
    _require_objects(command, options.python_objects, given)
    options.python_objects = sorted(given.objects)
    changed = parser.changed(options)
    if is_trial := bool(options.trainer.fast_dev_run) and command in WITH_TRAINER:
        shrink_to_trial(options, command == "fit")
    began = checkpoint.data_state.get("date") if checkpoint else None
    options.data.date = options.data.date or began or date.today().isoformat()
    options.code_folders = folders_in_use(code_folders, options.as_dict())
    secrets: dict[str, str] = {}
    options.variables = variables_in(concealed(options, secrets))
    text = parser.dump(options, skip_unset=False)  # null is a choice too
    settle_hardware(options)
    if command not in WITH_TRAINER:
        options.trainer.logger = False  # or one would start a run of its own
    if command in ("validate", "test"):
        _require_something_to_play(command, options.data)
    sections: dict[str, Any] = _arguments(parser, options, given)
    sections |= {name: kind(**sections[name]) for name, kind in OPTIONS.items()}
    return Config(
        command,
        **sections,
        arguments={name: options[name] for name in parser.own_arguments},
        seed=seed,
        checkpoint=checkpoint,
        text=text,
        unbuilt=options.as_dict(),
        secrets=secrets,
        objects=given.objects,
        changed=changed,
        chosen=frozenset(chosen_options(given.args, changed)),
        typed=frozenset(given.typed),
        is_trial=is_trial,
    )


def _implied(given: Given) -> list[str]:
    """A file of demonstrations brings an epoch of SFT. Any option that is given wins."""
    demos = given.first_look().get("data.demos")
    return ["--phases.sft_epochs=1"] * (isinstance(demos, str) and not demos.strip().lstrip("+-").isdigit())


def _suit_the_judge(options: Namespace, given: Given) -> None:
    """A judge's scores compare only within a group, so a critic would have nothing steady to predict."""
    typed = given.first_look()
    is_chosen = "advantages.estimator" in (typed | dict(given.objects)) or "estimator" in str(
        typed.get("advantages")
    )
    is_chosen |= options.advantages.estimator != OPTIONS["advantages"].estimator
    if (options.data.judge or given.objects.get("data.judge")) and not is_chosen:
        options.advantages.estimator, options.phases.critic_warmup_epochs = "grpo", 0


def _code_folders(given: Given) -> list[Path]:
    files = [Path(value).expanduser() for name, value in typed_options(given.every_arg) if name == "config"]
    listed = given.first_look().get("code_folders")
    listed = listed if isinstance(listed, list) else yaml.safe_load(listed or "[]")
    return [*(file.parent for file in files if file.is_file()), *map(Path, listed)]


def _seed(options: Namespace) -> int | None:
    """It is set here too, since the user's classes may draw as they are made."""
    if not 0 <= (seed := options.seed_everything) < 2**32:
        raise UserError(f"seed_everything must be from 0 to {2**32 - 1}, not {seed}.")
    if seed is False:
        return None
    options.seed_everything = seed_everything(None if seed is True else seed, workers=True)
    return options.seed_everything


def _checkpoint(options: Namespace) -> Checkpoint | None:
    if not options.ckpt_path:
        return None
    options.ckpt_path = str(path := Path(options.ckpt_path).expanduser())
    return Checkpoint(path, check_file(path))


def _require_objects(command: str, listed: list[str], given: Given) -> None:
    """Or a run would go on without its judge, or with another estimator, and say nothing."""
    needed = [
        *ENVS,
        "advantages.estimator",
        "model.critic",
        *["trainer.callbacks", "data.judge"] * (command in ("validate", "test")),
    ]
    for option in set(listed) - given.objects.keys() - given.typed:
        if command == "fit" or option in needed:
            raise UserError(
                f"This run was given {option} as a Python object, which its config cannot hold. Give it "
                "again, by its import path or in a call such as recipe.fit() or recipe.export(). Null "
                "goes on without it."
            )


def _require_something_to_play(command: str, data: Namespace) -> None:
    if not data.val_episodes:
        raise UserError(f"data.val_episodes=0 leaves `{command}` nothing to play.")
    if not (data.get("env") or data.get("val_env")):
        raise UserError(f"`{command}` needs something to play. Set data.env.")


def _arguments(parser: CommandParser, options: Namespace, given: Given) -> dict[str, dict[str, Any]]:
    """Those of each section's class, with each environment as a function that makes one."""
    with_values = expanded(options.clone())
    concealed(dict(given.objects))  # so that no message shows a partial's secrets either
    with own_errors():
        built = parser.instantiate(with_values)
    sections = {name: built[name].as_dict() for name in OPTIONS} | {"trainer": dict(vars(built.trainer))}
    for arguments in sections.values():
        arguments.pop("__path__", None)  # of a section that came as a file
    for name in (option.removeprefix("data.") for option in ENVS):
        if spec := sections["data"].get(name):
            arguments = spec.get("init_args", {}) | spec.get("dict_kwargs", {})
            sections["data"][name] = partial(resolve_name(spec["class_path"]), **arguments)
    named = sections["trainer"]["callbacks"] or []
    sections["trainer"]["callbacks"] = named = named if isinstance(named, list) else [named]
    for option, value in expanded(dict(given.objects)).items():
        section, _, name = option.partition(".")
        if name not in sections[section]:
            raise UserError(f"There is no option {option}.")
        sections[section][name] = [*named, *value] if option == "trainer.callbacks" else value
    return sections
