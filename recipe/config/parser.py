"""The option parser: environments stay uninstantiated, and a mistake is one short message."""

import difflib
import json
import re
import traceback
from abc import ABC
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

import yaml
from jsonargparse import ActionConfigFile, Namespace, get_loader, set_loader, set_parsing_settings
from lightning.pytorch import Trainer, __version__
from lightning.pytorch.cli import LightningArgumentParser

from datamodules.options import DataOptions
from datamodules.schedule import Schedule
from envs.base import Split
from envs.errors import UserError
from modules.algorithm.credit import Credit
from modules.algorithm.kl import KLOptions
from modules.options import AgentOptions
from recipe.config.arguments import flatten, tidied
from recipe.config.given import ENVS
from recipe.config.scrubbing import scrubbed
from recipe.config.upgrades import CONFIG_FORMAT
from recipe.config.variables import concealed

OPTIONS: dict[str, Any] = {
    "model": AgentOptions,
    "data": DataOptions,
    "phases": Schedule,
    "kl": KLOptions,
    "advantages": Credit,
}
TRAINER_DEFAULTS: dict[str, Any] = {
    "default_root_dir": "runs",
    "devices": 1,
    "max_epochs": 40,
    "logger": False,  # metrics.csv is always written; this option adds loggers
    "log_every_n_steps": 1,
    "enable_model_summary": False,
}
_FILLED_IN = {
    "code_folders": "Where your modules are, besides the working folder and each config's.",
    "python_objects": "Options that a Python call gave as objects, which no config can hold.",
    "variables": "The environment variables that the options refer to, secrets included.",
}

# Or the parser would make a Mixture's members itself, in this process, and never close them.
set_parsing_settings(instantiate_subclass_spec_in_any=False)

_load_yaml = get_loader("yaml")


def _load_value(text: str) -> Any:
    """jsonargparse reads each text as YAML once more, in which "# is a wall" is a comment, and so null."""
    value = _load_yaml(text)
    return text if value is None and text.strip() not in ("null", "Null", "NULL", "~") else value


set_loader("yaml", _load_value, exceptions=(yaml.YAMLError,))

# jsonargparse lists every branch of a union type that failed; these lines never hold the cause.
_NOISE = re.compile(
    r"Does not validate against any|Subtypes: |Errors:|Given value type|Expected a <class 'NoneType'>"
    r"|Expected a path but|Given value: (NestedArg|Namespace|\{)"
)


class Environment(ABC):  # noqa: B024
    """Any class with `reset` and `step` methods."""

    @classmethod
    def __subclasshook__(cls, other: type) -> bool:
        return hasattr(other, "reset") and hasattr(other, "step")


class CommandParser(LightningArgumentParser):
    """jsonargparse makes more of this class, for the arguments of a class that an option names."""

    command = ""
    own_arguments: Sequence[str] = ()
    unstored: Sequence[str] = ()  # or a later command would refuse the config, or overwrite a file

    def _load_config_parser_mode(self, content: str, *args: Any, **kwargs: Any) -> Namespace:
        with suppress(yaml.YAMLError):  # jsonargparse reports it
            content = tidied(content, self.command)
        return super()._load_config_parser_mode(content, *args, **kwargs)

    def dump(self, options: Namespace, *args: Any, **kwargs: Any) -> str:
        """Every config that is stored or printed comes from here, so none holds a secret."""
        kept = concealed(options)
        for name in self.unstored:
            kept.pop(name)
        return super().dump(kept, *args, **kwargs)

    def format_help(self, *args: Any, **kwargs: Any) -> str:
        """Our sections come before Lightning's many options, which the usage line would list once more."""
        self.usage = self.usage or "%(prog)s [--config FILE] [--section.option=VALUE]"
        trainer = (self.groups or {}).get("trainer")
        self._action_groups = sorted(self._action_groups, key=lambda group: group is trainer)
        return super().format_help(*args, **kwargs)

    def changed(self, options: Namespace) -> dict[str, Any]:
        """The options that differ from their defaults, by dotted name."""

        def dumped(options: Namespace, **how: bool) -> dict[str, Any]:
            return flatten(yaml.safe_load(self.dump(options, skip_unset=False, **how)))

        try:
            return dumped(options, skip_default=True)
        except ValueError:  # jsonargparse finds no defaults for a class with an untyped, required argument
            sections = tuple(f"{name}." for name in ENVS)
            envs = {name: value for name, value in dumped(options).items() if name.startswith(sections)}
            rest = options.clone()
            for name in ENVS:
                rest.pop(name)
            return dumped(rest, skip_default=True, skip_validation=True) | envs

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        if fault := _fault_on_import(ex):
            raise UserError(fault) from ex
        message = _without_noise(scrubbed(message))
        message = re.sub(
            "does not correspond to a subclass of Environment", "has no reset() and step() methods", message
        )
        raise UserError(message + self._suggestion(message)) from ex

    def _suggestion(self, message: str) -> str:
        known = [action.dest for action in self._actions]
        unknown = re.search(r"[Uu]nrecognized arguments: --([\w.]+)|[Oo]ption '([\w.]+)'", message)
        if not unknown or "class_path" in message:
            return ""
        group = re.search(r"Group '([\w.]+)'", message)
        typed = (f"{group[1]}." if group else "") + (unknown[1] or unknown[2])
        close = difflib.get_close_matches(typed, known, n=1, cutoff=0.75)
        return f". Did you mean {close[0]}?" if close else ""


def parser_of(command: str, summary: str = "", function: Callable[..., None] | None = None) -> CommandParser:
    """The arguments of `function`, after its first, are the command's own."""
    parser = CommandParser(
        prog=f"python -m recipe {command}",
        description=summary,
        dump_header=[f"lightning.pytorch=={__version__}"],
    )
    parser.command = command
    parser.add_argument("-c", "--config", action=ActionConfigFile, help="A file of options, in YAML or JSON.")
    parser.add_argument("--seed_everything", type=bool | int, default=0, help="Every draw follows from it.")
    parser.add_lightning_class_args(Trainer, "trainer")
    parser.set_defaults({f"trainer.{name}": value for name, value in TRAINER_DEFAULTS.items()})
    for section, kind in OPTIONS.items():
        # A rollout needs many environments, so none is made here.
        envs = [name for name in ENVS if name.startswith(section)]
        skipped: set[Any] = {name.partition(".")[2] for name in envs}
        parser.add_class_arguments(kind, section, skip=skipped, instantiate=False, sub_configs=True)
        for name in envs:
            parser.add_subclass_arguments(Environment, name, instantiate=False, fail_untyped=False)
    parser.add_argument("--format", type=int, default=CONFIG_FORMAT, help="Version of the config's format.")
    for name, meaning in _FILLED_IN.items():
        parser.add_argument(f"--{name}", type=list[str], default=[], help=f"{meaning} A run fills it in.")
    parser.add_argument("--ckpt_path", type=str | None, help="A checkpoint, a run, `last` or `best`.")
    if command in ("validate", "test"):
        parser.add_argument("--verbose", type=bool, default=False, help="Prints a table of every metric.")
        parser.add_argument("--by", type=str | None, help="A column of the task file, or `env` for members.")
        parser.add_argument("--out", type=str | None, help="A CSV file, which gets a row for each task.")
        if command == "test":
            parser.add_argument("--split", type=Split, default="test", help="Whose tasks are played.")
        parser.own_arguments = parser.unstored = ["verbose", "by", "out", *["split"] * (command == "test")]
    if function:
        parser.own_arguments = parser.add_function_arguments(function, skip={1})
    return parser


def with_texts_kept(args: list[str]) -> list[str]:
    """jsonargparse reads `--data.env.name=[a]` as a list before it knows the type, and passes on "['a']"."""
    kept = list(args)
    for place, arg in enumerate(args):
        found = re.fullmatch(r"(?s)(--data\.(?:env|val_env|judge))\.(?:init_args\.)?(\w+)(?:=(.*))?", arg)
        if not found or found[2] in ("help", "init_args", "dict_kwargs"):
            continue
        text = "".join(args[place + 1 : place + 2]) if found[3] is None else found[3]
        with suppress(yaml.YAMLError):
            if isinstance(_load_value(text), list | dict):
                whole = json.dumps({"init_args": {found[2]: text}})
                if found[3] is None:
                    kept[place : place + 2] = found[1], whole
                else:
                    kept[place] = f"{found[1]}={whole}"
    return kept


def _fault_on_import(error: BaseException | None) -> str | None:
    """jsonargparse keeps only the text of an error in a user's file, which may be as little as a key."""
    while error:
        for frame in reversed(traceback.extract_tb(error.__traceback__)):
            if frame.name == "<module>" and Path(frame.filename).name != "__main__.py":
                return f"Importing {frame.filename} fails at line {frame.lineno}: {error!r}"
        error = error.__cause__ or error.__context__
    return None


@contextmanager
def own_errors() -> Iterator[None]:
    """jsonargparse wraps what the constructor of an option's class raises."""
    try:
        yield
    except ValueError as error:
        cause: BaseException | None = error
        while cause and not isinstance(cause, UserError):
            cause = cause.__cause__ or cause.__context__
        raise UserError(str(cause) if cause else _without_noise(str(error))) from error


def _without_noise(message: str) -> str:
    lines = [line.strip(" -") for line in message.splitlines() if not _NOISE.search(line)]
    return " ".join(filter(None, lines))
