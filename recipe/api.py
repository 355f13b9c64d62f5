"""The commands as Python calls, for scripts and notebooks."""

import logging
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from os import PathLike, fspath
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_only
from peft import PeftModel
from transformers import PreTrainedTokenizerBase

from datamodules import RolloutDataModule
from datamodules.episode import Rollout
from datamodules.hooks import RolloutCallback
from envs.errors import UserError
from modules import Agent
from modules.model.backbone import POLICY
from modules.scoring.out_of_memory import WHAT_HELPS
from recipe.analysis.results import Row
from recipe.build import Setup, plain_trainer, recording_trainer, set_up
from recipe.callbacks.task_results import require_column
from recipe.config.arguments import note_secrets
from recipe.config.given import Given
from recipe.config.hardware import on_this_machine
from recipe.config.idle_options import warn_of_idle_options
from recipe.config.parser import TRAINER_DEFAULTS, CommandParser, parser_of
from recipe.config.parsing import parse
from recipe.config.scrubbing import scrubbed, scrubbing
from recipe.config.typed import Config
from recipe.runs.card import publishing_commands
from recipe.runs.export import prompt_format_of, write_export
from recipe.runs.files import replacing
from recipe.runs.locating import locate, policy_of

_FOR_EXPORT = {
    "trainer": {"accelerator": "cpu", "precision": None},
    "model": {"dtype": "float32", "sampler": None, "dequantized_gib": 0},
}


@dataclass
class Run:
    """A finished call. `metrics` has the rows of `metrics.csv`."""

    folder: Path
    metrics: list[Row]
    agent: Agent
    trainer: Trainer
    data: RolloutDataModule

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return self.agent.tokenizer

    @cached_property
    def model(self) -> PeftModel:
        """The policy, on the device that it trained on. Its `generate` stops at the end of a turn."""
        backbone = self.agent.to(self.trainer.strategy.root_device).backbone  # Lightning leaves it on the CPU
        backbone.activate(POLICY)
        chat, generation = self.data.playground.rules.chat, backbone.causal_lm.generation_config
        generation.eos_token_id, generation.pad_token_id = sorted(chat.stop_token_ids), chat.end_of_turn
        return backbone.model.eval()


def fit(*configs: str | PathLike[str], **options: Any) -> Run:
    """Train, as `python -m recipe fit` does. A mistake raises `envs.UserError`.

    Args:
        configs: Config files, applied from left to right.
        options: They override those: sections as dicts, such as `model={"lr": 1e-5}`, and `seed_everything`
            and `ckpt_path`. Where the command line takes an import path, the object will do.
    """
    return _call("fit", configs, options)


def validate(*configs: str | PathLike[str], **options: Any) -> Run:
    """Play the validation split. It takes what `fit` takes, and `by` and `out` as the command does."""
    return _call("validate", configs, options)


def test(*configs: str | PathLike[str], **options: Any) -> Run:
    """Play the test split, or the one that `split` names. It takes what `validate` takes."""
    return _call("test", configs, options)


def export(
    run: str | PathLike[str],
    out: str | PathLike[str],
    merge: bool = False,
    dtype: str = "float32",
    **options: Any,
) -> None:
    """As `python -m recipe export`. `options` give again the objects that the run was given."""
    folder = Path(out).expanduser().resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir()) or folder == Path.cwd()):
        raise UserError(f"--out={out} exists. Name a new folder, so that nothing is overwritten.")
    given = Given.of(options) | Given.of(_FOR_EXPORT)
    with scrubbing(), opened("export", fspath(run), given) as setup, replacing(folder) as partial:
        prompt_format = prompt_format_of(setup.data)
        setup.load_weights()
        merged_dtype = getattr(torch, dtype) if merge else None
        write_export(setup.config, setup.agent, setup.data, prompt_format, partial, merged_dtype)
    print(f"{'Merged model' if merge else 'Adapter'}: {out}")
    print("To make a GGUF file, and to upload both:" if merge else "To upload it:")
    print("\n".join(f"  {command}" for command in publishing_commands(fspath(Path(out).expanduser()), merge)))


# What those calls and the commands are made of


def configure(command: str | CommandParser, given: Given) -> Config:
    """With a `ckpt_path`, the options start from those of its run."""
    quieten_libraries()
    note_secrets(given.args)
    parser = parser_of(command) if isinstance(command, str) else command
    given, continues, is_guessed = locate(
        given, parser.command == "fit", TRAINER_DEFAULTS["default_root_dir"]
    )
    with as_mistakes():
        return replace(parse(parser, given), continues=continues, is_guessed=is_guessed)


def run(config: Config) -> Run:
    """`fit`, `validate` or `test`."""
    with as_mistakes(), ExitStack() as cleanup:
        if config.is_trial:
            root = cleanup.enter_context(TemporaryDirectory())
            config = replace(config, trainer={**config.trainer, "default_root_dir": root})
        setup = set_up(config)
        trainer, folder = recording_trainer(setup)
        if config.command == "fit" and not config.is_trial:
            warn_of_idle_options(config, setup.agent, setup.data.playground)
            if config.secrets:
                rank_zero_only(print)(
                    "The run stores no secret. To resume or use it, give those options again, or set "
                    f"{', '.join(config.secrets)}."
                )
        _start_loggers_without_secrets(trainer)
        _drive(trainer, setup)
    return Run(folder.run.path, folder.rows, setup.agent, trainer, setup.data)


def held_out_rollout(config: Config, by: str | None = None, is_judged: bool = False) -> Rollout:
    """What `validate` or `test` plays. Nothing is written, and no judge is asked.

    `by` is a column that the tasks must have. `is_judged` says that the caller will ask one.
    """
    played: list[Rollout] = []

    class Keep(RolloutCallback):
        def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
            require_column(by, setup.data, stage)

        def on_validation_final(self, trainer: Trainer, rollout: Rollout) -> None:
            played.append(rollout)

    with as_mistakes():
        setup = set_up(config)
        setup.data.is_judged_elsewhere = is_judged
        _drive(plain_trainer(setup, Keep()), setup)
    return played[0]


@contextmanager
def opened(command: str, run: str, given: Given) -> Iterator[Setup]:
    """A run or a checkpoint, whose weights are not loaded yet. `given` overrides its options."""
    unjudged = Given.of({"data.judge": None})  # nothing is played, so its key and code need not be here
    config = configure(command, on_this_machine(policy_of(run) | unjudged | given))
    with as_mistakes(), closing(set_up(config)) as setup:
        yield setup


@contextmanager
def as_mistakes() -> Iterator[None]:
    """Lightning's refusals and a full card become a `UserError`."""
    try:
        yield
    except (MisconfigurationException, torch.OutOfMemoryError) as error:
        is_memory = isinstance(error, torch.OutOfMemoryError)
        mistake = UserError(f"The GPU ran out of memory. {WHAT_HELPS}" if is_memory else str(error))
        vars(mistake).update(vars(error))  # its notes, and whether another rank reports it
        raise mistake from error


def quieten_libraries() -> None:
    """Leave the terminal to the run's own progress and to real warnings."""
    for name in ("lightning.pytorch", "lightning.fabric", "lightning.pytorch.utilities.rank_zero"):
        logging.getLogger(name).setLevel(logging.WARNING)
    transformers.logging.disable_progress_bar()
    warnings.filterwarnings("ignore", message=".*LeafSpec.*")
    warnings.filterwarnings("ignore", message="Total length of `LazyLoader`")  # data.val_episodes=0
    warnings.filterwarnings("ignore", message=".*sync_dist=True")  # the metrics are pooled already


def _call(command: str, configs: tuple[Any, ...], options: Mapping[str, Any]) -> Run:
    with scrubbing(), _interruptible():
        return run(configure(command, on_this_machine(Given.of(options, *configs))))


def _drive(trainer: Trainer, setup: Setup) -> None:
    config = setup.config
    checkpoint = str(config.checkpoint.path) if config.checkpoint else None
    lightnings = {} if config.command == "fit" else {"verbose": config.arguments["verbose"]}
    getattr(trainer, config.command)(
        setup.agent, datamodule=setup.data, ckpt_path=checkpoint, weights_only=True, **lightnings
    )


def _start_loggers_without_secrets(trainer: Trainer) -> None:
    """W&B records the command line as it starts. Further ranks, which start later, need the real one."""
    real, shown = sys.argv, list(map(scrubbed, sys.argv))
    sys.argv = shown
    try:
        for logger in trainer.loggers if shown != real else ():
            getattr(logger, "experiment", None)
    finally:
        sys.argv = real


@contextmanager
def _interruptible() -> Iterator[None]:
    """On Ctrl-C Lightning ignores further ones and exits, which would end a notebook's use of it."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    except SystemExit as stop:
        if isinstance(stop.__context__, KeyboardInterrupt):
            raise stop.__context__ from None
        raise
    finally:
        for number, handler in handlers.items():
            if handler is not None and threading.current_thread() is threading.main_thread():
                signal.signal(number, handler)
