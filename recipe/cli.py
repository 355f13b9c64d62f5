"""The command line: LightningCLI, with the no-GPU overlay and a user's mistakes as one message."""

import logging
import sys
import textwrap
import warnings
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
import transformers
import yaml
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.utilities import rank_zero_only

from datamodules import RolloutDataModule
from envs.errors import UserError
from modules import Agent
from modules.training.checkpoints import check_file, check_origin
from modules.training.out_of_memory import WHAT_HELPS
from recipe.arguments import given_options
from recipe.callbacks import KL, Advantages, Phases
from recipe.card import refuse_unusable_card
from recipe.commands import SUMMARIES, WITHOUT_CONFIG, run_without_config
from recipe.commands.check import check
from recipe.commands.play import play
from recipe.commands.setup import Setup
from recipe.cpu_overlay import with_cpu_overlays
from recipe.exits import as_command, leave
from recipe.parser import RecipeParser, build_datamodule, own_errors
from recipe.resume import is_typed, resolve_checkpoint
from recipe.trainer import TRAINER_DEFAULTS, build_trainer, settle_hardware

CONFIG_FORMAT = 1

WITHOUT_TRAINER: dict[str, Callable[..., None]] = {"check": check, "play": play}


class RecipeCLI(LightningCLI):
    def __init__(self, args: list[str], run: bool = True) -> None:
        self._runs = run
        self._resumption = resolve_checkpoint(args, TRAINER_DEFAULTS["default_root_dir"])
        self._args = self._resumption.args
        super().__init__(
            Agent,
            RolloutDataModule,
            save_config_callback=None,
            trainer_defaults=TRAINER_DEFAULTS,
            seed_everything_default=0,
            parser_class=RecipeParser,
            parser_kwargs={"prog": "python -m recipe", "description": "SFT, then Turn-PPO, on one GPU."},
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    @staticmethod
    def subcommands() -> dict[str, set[str]]:
        known = LightningCLI.subcommands()
        return {name: known[name] | {"weights_only"} for name in ("fit", "validate", "test")}

    def _add_subcommands(self, parser: LightningArgumentParser, **kwargs: Any) -> None:
        """Only the command that was asked for gets its hundred options, which take a while to read."""
        self._subcommand_parsers, commands = {}, parser.add_subcommands()
        asked = SUMMARIES.keys() & self._args or self.subcommands()  # a config may name the command itself
        for name, summary in SUMMARIES.items():
            if name in asked and name in self.subcommands():
                own = self._prepare_subcommand_parser(Trainer, name, description=summary)
                own.set_defaults(
                    {} if name == "fit" else {"verbose": False}
                )  # Lightning's table of every metric
            else:
                own = self.init_parser(description=summary)
            if name in asked and name in WITHOUT_TRAINER:
                self._add_arguments(own)
                own.add_argument(
                    "--ckpt_path", type=str | None, help="A checkpoint, a run, `last` or `best`."
                )
                added = own.add_function_arguments(WITHOUT_TRAINER[name], skip={"setup"})
                self._subcommand_method_arguments[name] = added
            self._subcommand_parsers[name] = own
            commands.add_subcommand(name, own, help=summary)

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument(
            "--format", type=int, default=CONFIG_FORMAT, help="Version of the config's format."
        )
        parser.add_lightning_class_args(Phases, "phases")
        parser.add_lightning_class_args(KL, "kl")
        parser.add_lightning_class_args(Advantages, "advantages")

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        self.config = parser.parse_args(self._args)
        seed = self.config[self.config.subcommand].seed_everything
        if not 0 <= seed < 2**32:
            raise UserError(f"seed_everything must be from 0 to {2**32 - 1}, not {seed}.")

    def _parse_ckpt_path(self) -> None:
        """Lightning would let the checkpoint overrule the options. Here it is only checked."""
        options, self._checkpoint = self.config[self.config.subcommand], None
        if options.ckpt_path:
            options.ckpt_path = str(Path(options.ckpt_path).expanduser())
            self._checkpoint = check_file(Path(options.ckpt_path))

    def instantiate_classes(self) -> None:
        options = self.config[self.subcommand]
        if options.format > CONFIG_FORMAT:
            raise UserError(
                f"The config has format {options.format}; this release reads up to {CONFIG_FORMAT}."
            )
        saved_config = self._parser(self.subcommand).dump(options, skip_unset=False)  # null is a choice too
        self._resumption.check(yaml.safe_load(saved_config))
        settle_hardware(options)
        if self.subcommand in ("validate", "test") and not options.data.val_episodes:
            raise UserError(f"data.val_episodes=0 leaves `{self.subcommand}` nothing to play.")
        self.datamodule = build_datamodule(options.data)
        if self.subcommand in WITHOUT_TRAINER:
            options.trainer.logger = False  # or one would start a run of its own
        with own_errors():
            self.config_init = self.parser.instantiate(self.config)
        built = self.config_init[self.subcommand]
        self.model = built.model
        built.advantages.check(self.model, self.datamodule, built.phases.schedule.critic_warmup_epochs)
        self.model.has_critic = built.advantages.needs_critic
        if self._checkpoint:
            self._check_checkpoint(self._checkpoint, built)
        if self.subcommand in WITHOUT_TRAINER:
            on_gpu = torch.cuda.is_available() and options.trainer.accelerator != "cpu"
            device = torch.device("cuda", 0) if on_gpu else torch.device("cpu")
            self.setup = Setup(self.model, self.datamodule, built.phases.schedule, options.ckpt_path, device)
            return
        callbacks = [built.phases, built.kl, built.advantages]
        self.trainer = build_trainer(
            dict(vars(built.trainer)), callbacks, saved_config, self._resumption.folder
        )

    def _check_checkpoint(self, checkpoint: dict[str, Any], built: Any) -> None:
        fitting, agent = self.subcommand == "fit", built.model
        check_origin(checkpoint, agent.base_model, agent.shape(training=fitting))
        self.datamodule.seed_overrules_checkpoint = is_typed("seed_everything", self._args)
        if fitting and checkpoint["phase"] != "sft":
            back_in_sft = built.phases.schedule.phase_at(checkpoint["epoch"] + 1) == "sft"
            if back_in_sft and self._resumption.folder:
                raise UserError("This run has left SFT, and this phases.sft_epochs would take it back there.")
            progress = checkpoint.get(RolloutDataModule.__qualname__, {})
            self.datamodule.needs_demonstrations = back_in_sft or not progress.get("next_task")
        if fitting and 0 <= (built.trainer.max_epochs or -1) <= checkpoint["epoch"]:
            raise UserError(
                f"ckpt_path has finished {checkpoint['epoch'] + 1} epochs, more than trainer.max_epochs="
                f"{built.trainer.max_epochs}, which counts them too."
            )

    def _run_subcommand(self, subcommand: str) -> None:
        if self._runs and subcommand in WITHOUT_TRAINER:
            options = {
                name: self.config[subcommand][name] for name in self._subcommand_method_arguments[subcommand]
            }
            with closing(self.setup):
                WITHOUT_TRAINER[subcommand](self.setup, **options)
        elif self._runs:
            super()._run_subcommand(subcommand)

    def _prepare_subcommand_kwargs(self, subcommand: str) -> dict[str, Any]:
        return {**super()._prepare_subcommand_kwargs(subcommand), "weights_only": True}


def quieten_libraries() -> None:
    """Leave the terminal to the run's own progress and to real warnings."""
    for name in ("lightning.pytorch", "lightning.fabric", "lightning.pytorch.utilities.rank_zero"):
        logging.getLogger(name).setLevel(logging.WARNING)
    transformers.logging.disable_progress_bar()
    warnings.filterwarnings("ignore", message=".*LeafSpec.*")
    warnings.filterwarnings("ignore", message="Total length of `LazyLoader`")  # data.val_episodes=0
    warnings.filterwarnings("ignore", message=".*sync_dist=True")  # the metrics are pooled already


def main(args: list[str] | None = None) -> None:
    args = sys.argv[1:] if args is None else args
    quieten_libraries()
    with as_command():
        if args and args[0] in WITHOUT_CONFIG:
            run_without_config(args[0], args[1:])
            return
        only_reads_options = any(arg.startswith(("--print_config", "--help", "-h")) for arg in args)
        if not only_reads_options and given_options(args).get("trainer.accelerator") != "cpu":
            refuse_unusable_card()
        if not torch.cuda.is_available():
            args, notices = with_cpu_overlays(args)
            printing_config = any(arg.startswith("--print_config") for arg in args)
            for notice in notices:
                rank_zero_only(print)(textwrap.indent(notice, "# " if printing_config else ""), flush=True)
        try:
            RecipeCLI(args)
        except MisconfigurationException as error:
            leave(2, f"error: {error}", error)
        except torch.OutOfMemoryError as error:
            leave(2, f"error: The GPU ran out of memory. {WHAT_HELPS}", error)
