"""From a `Config` to the Agent, the DataModule, the callbacks and the Trainer. No weights load."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer, seed_everything
from lightning.pytorch.callbacks import Checkpoint, ProgressBar, Timer
from lightning.pytorch.plugins.environments import SLURMEnvironment, TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities import rank_zero_warn

from datamodules import RolloutDataModule
from datamodules.playing.rules import Rules
from envs.errors import UserError
from modules import AdapterDDP, Agent
from modules.training.checkpoints import check_origin
from recipe.callbacks import KL, Advantages, Health, Interrupts, Phases, Progress, RunFolder
from recipe.callbacks.costs import Costs
from recipe.callbacks.standard import StandardCallbacks
from recipe.callbacks.task_results import TaskResults
from recipe.callbacks.wiring import connect
from recipe.config.parser import TRAINER_DEFAULTS
from recipe.config.scrubbing import scrubbed_json
from recipe.config.typed import Config
from recipe.runs.content import Content
from recipe.runs.measured import JUDGE
from recipe.runs.resume import plan_resume

PLAIN_DDP = ("auto", "ddp", "ddp_find_unused_parameters_true", "ddp_find_unused_parameters_false")


@dataclass(frozen=True)
class Setup:
    """The parts of an epoch, connected. The commands that need no Trainer work with this."""

    config: Config
    agent: Agent
    data: RolloutDataModule
    phases: Phases
    kl: KL
    advantages: Advantages

    @property
    def rules(self) -> Rules:
        return self.data.playground.rules

    def load_weights(self, with_teacher: bool = False) -> dict[str, Any]:
        """With no Trainer, which would take up a checkpoint's epochs too. Returns the DataModule's state."""
        self.agent.load_weights(self.config.device, with_teacher=with_teacher)
        if not (checkpoint := self.config.checkpoint):
            return {}
        saved = torch.load(checkpoint.path, map_location="cpu", weights_only=True)
        self.agent.on_load_checkpoint(saved)
        self.agent.load_state_dict(saved["state_dict"])
        self.rules.chat.has_met_tools |= checkpoint.data_state.get("has_met_tools", False)
        return saved.get(type(self.data).__qualname__, {})

    def close(self) -> None:
        self.data.teardown("command")
        self.agent.teardown("command")


def set_up(config: Config) -> Setup:
    """Choices that make no algorithm together are refused, and so is a checkpoint of another model."""
    if config.seed is not None:
        seed_everything(config.seed, workers=True)
    agent, data = Agent(**_arguments(config.model)), RolloutDataModule(**_arguments(config.data))
    kl, advantages = KL(**_arguments(config.kl)), Advantages(**_arguments(config.advantages))
    phases = Phases(**_arguments(config.phases))
    connect(agent, data, phases.options, kl, advantages)
    if data.judging:
        data.judging.without_secrets = scrubbed_json
    if config.command == "test":
        data.test_split = config.arguments["split"]
    if config.command in ("fit", "check"):
        data.options.require_an_environment(config.phases, config.max_epochs)
        agent.check_critic()
    if config.checkpoint:
        shape = agent.blueprint.shape(agent.has_critic, config.command == "fit")
        check_origin(config.checkpoint.head, config.model.base_model, shape)
    return Setup(config, agent, data, phases, kl, advantages)


def recording_trainer(setup: Setup) -> tuple[Trainer, RunFolder]:
    """One that writes a run folder, and goes on from the run that `ckpt_path` names."""
    config, content = setup.config, None
    if not config.is_trial:  # a checkpoint knows its base already, which would take long to read once more
        unread = ["base_model", *["teacher"] * (config.command != "fit")]
        model = config.unbuilt["model"] | dict.fromkeys(unread)
        content = Content({**config.unbuilt, "model": model}, config.objects)
    if resume := plan_resume(config, content) if config.command == "fit" else None:
        setup.data.needs_demonstrations = resume.needs_demonstrations
        setup.data.needs_teacher = resume.last_epoch + 1 < config.phases.imitation_epochs
        setup.data.seed_overrules_checkpoint = not resume.keeps_seed
    if judging := setup.data.judging:
        judging.panel.version = content.digests[JUDGE] if content else ""
        judging.keeps_fixed = not (resume and resume.changes.of_validation)
    standard = _standard_callbacks(setup)
    folder = RunFolder(config, setup.agent, setup.data, standard, resume, content)
    by, out = config.arguments.get("by"), config.arguments.get("out")
    results = [] if by is None and out is None else [TaskResults(setup.data, by, out)]
    return _trainer(setup, standard, *results, folder), folder


def plain_trainer(setup: Setup, *last: Callback) -> Trainer:
    """One that writes nothing."""
    return _trainer(setup, _standard_callbacks(setup), *last)


def _arguments(options: Any) -> dict[str, Any]:
    return {field.name: getattr(options, field.name) for field in fields(options)}


def _standard_callbacks(setup: Setup) -> StandardCallbacks:
    config, own = setup.config, list(setup.config.trainer["callbacks"])
    if config.is_trial:  # they may have a folder of their own
        own = [callback for callback in own if not isinstance(callback, Checkpoint)]
    if config.trainer["max_time"] is not None and not any(isinstance(one, Timer) for one in own):
        own.append(Timer(config.trainer["max_time"]))
    return StandardCallbacks(own, setup.agent, config)


def _trainer(setup: Setup, standard: StandardCallbacks, *last: Callback) -> Trainer:
    options = dict(setup.config.trainer)
    if options["gradient_clip_val"] or options["accumulate_grad_batches"] != 1:
        raise UserError(
            "Use model.max_grad_norm and data.minibatch_size in place of trainer.gradient_clip_val and "
            "trainer.accumulate_grad_batches."
        )
    ours = [setup.phases, setup.kl, setup.advantages, Costs(setup.data, setup.agent.metrics), Health()]
    callbacks = [*ours, Interrupts(), standard, *standard.own]
    if options["enable_progress_bar"] is not False and not any(isinstance(c, ProgressBar) for c in callbacks):
        callbacks.append(Progress(setup.config.phases))
    root = Path(options["default_root_dir"] or TRAINER_DEFAULTS["default_root_dir"]).expanduser()
    options.update(
        callbacks=[*callbacks, *last], enable_checkpointing=True, default_root_dir=root, max_time=None
    )
    try:
        trainer = Trainer(**options)
        # Only a Trainer can tell how many devices `auto`, a list or a cluster comes to.
        if type(trainer.strategy) is DDPStrategy and options["strategy"] in PLAIN_DDP:
            trainer = Trainer(**{**options, "strategy": AdapterDDP()})
        _check_ranks(trainer)
    except UserError:
        raise
    except (ValueError, RuntimeError) as error:
        raise UserError(f"A trainer option is wrong: {error}") from error
    return trainer


def _check_ranks(trainer: Trainer) -> None:
    strategy = trainer.strategy
    if isinstance(strategy, AdapterDDP):
        assert strategy.cluster_environment is not None
        strategy.cluster_environment.validate_settings(strategy.num_processes, strategy.num_nodes)
    elif trainer.world_size > 1:
        raise UserError("On several devices, trainer.strategy must be auto or ddp, or modules.AdapterDDP.")
    else:
        for launcher in (TorchElasticEnvironment, SLURMEnvironment):
            if launcher.detect() and (started := launcher().world_size()) > 1:
                rank_zero_warn(
                    f"{started} processes were started, and each will train alone. To make them one run, "
                    "set trainer.devices and trainer.num_nodes."
                )
                break
