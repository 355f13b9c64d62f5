"""The LightningModule. `prepare` and `training_step` are the algorithm; the rest hands work to its parts."""

import time
from collections.abc import Mapping
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Protocol, cast

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.core.optimizer import LightningOptimizer
from torch import Tensor
from torch.optim import Optimizer
from transformers import PreTrainedTokenizerBase

from datamodules import RolloutDataModule
from datamodules.episode import IMITATION, Episode, Minibatch, Phase, Rollout
from datamodules.fixed import FixedOptions
from datamodules.hooks import Hooks
from datamodules.ranks import ALONE, ranks_of
from envs.errors import UserError
from modules.algorithm.choices import Algorithm
from modules.algorithm.kl import TRACKED_ONE_IN, KLWeights
from modules.algorithm.objectives import Level
from modules.blueprint import Blueprint
from modules.checks.gradient import check_gradient
from modules.critics import Critic
from modules.memory.sizing import Sizing
from modules.model.licence import carry_licence
from modules.model.loading import save_tokenizer
from modules.model.reference import as_reference
from modules.model.suitability import warn_of_long_context, warn_of_untrained_token
from modules.options import AgentOptions
from modules.samplers import LocalSampler, PolicySampler, SamplerSetup
from modules.saved_state import SavedState
from modules.scoring.scorer import Scorer
from modules.teacher import TEACHER_TOKENS, TeacherPlan
from modules.training import checkpoints
from modules.training.amendments import AdvantagesSeen, Amendments
from modules.training.learner import Learner
from modules.training.metrics import EpochMetrics, log_row, warn_of_sampler_gap
from modules.training.stepping import Stepper, Trained, make_optimizers


class KLStep(Protocol):
    def weights(self) -> KLWeights: ...

    def observe(self, rollout: Rollout, epoch: int, metrics: EpochMetrics) -> None: ...


class AdvantagesStep(Protocol):
    def assign(
        self, episodes: list[Episode], level: Level, by_reference: bool, metrics: EpochMetrics
    ) -> bool: ...


class Parts(NamedTuple):
    """What the agent is handed."""

    data: RolloutDataModule
    kl: KLStep
    advantages: AdvantagesStep


def lacking(callback: str) -> UserError:
    return UserError(
        f"The Trainer lacks the callback {callback}(). It needs Phases(), KL() and Advantages() from "
        "recipe.callbacks; KL(coef=0) is no penalty. recipe.fit() builds all of it."
    )


class Agent(FixedOptions, LightningModule):
    """A policy, its reference and a critic, as three adapters on one base. It takes the `model` options."""

    section = "model"
    options: AgentOptions

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.options = AgentOptions(*args, **kwargs)
        self.blueprint, self._sampler = Blueprint(self.options), self.options.sampler or LocalSampler()
        self.teacher_plan = TeacherPlan(self.options, self.blueprint) if self.options.teacher else None
        self.metrics, self.ranks, self._hooks = EpochMetrics(), ALONE, Hooks()
        self.parts: Parts | None = None
        self.phase: Phase | None = None  # in which the weights last trained
        self._critic: Critic | None = None
        self._prepared: Rollout | None = None
        self._kl_in_loss, self._policy_stopped = 0.0, False

    def connect(self, algorithm: Algorithm, parts: Parts) -> None:
        """Before the weights load, since an algorithm without a critic builds none."""
        self.algorithm, self.parts = algorithm, parts
        if hasattr(self, "learner"):
            self.learner.algorithm = algorithm

    # The algorithm

    def prepare(self, rollout: Rollout) -> None:
        """From played episodes to advantages."""
        algorithm, (_, kl, advantages), started = self.algorithm, self._parts, time.perf_counter()
        by_reference, kl_weights = self.backbone.policy_is_reference(), kl.weights()
        rollout.skipped = algorithm.skipped(rollout)
        self._score(rollout, kl_weights, by_reference)
        kl.observe(rollout, self.current_epoch, self.metrics)
        self._let_callbacks_amend("on_rollout_scored", rollout)
        self._log_episodes(rollout)  # what a later hook changes is not what was played
        self.learner.revise_values(rollout.trainable)
        rewards_teach = advantages.assign(rollout.trainable, algorithm.loss.level, by_reference, self.metrics)
        advantages_seen = AdvantagesSeen(rollout)
        self._let_callbacks_amend("on_rewards_final", rollout)
        self._let_callbacks_amend("on_rollout_ready", rollout)
        teaches = advantages_seen.teach(rewards_teach) or algorithm.loss.has_teacher
        # KL is 0 at the reference, and Adam would turn what rounding leaves of it into whole steps.
        self._kl_in_loss = 0.0 if by_reference and not teaches else kl_weights.in_loss
        if rollout.phase == "rl":
            self.metrics.mean("policy/nothing_to_learn", not teaches)
            self.metrics.add("policy/steps", 0)  # an epoch may have none
        self.metrics.add("time/score", time.perf_counter() - started)

    def training_step(self, batch: Minibatch, batch_idx: int) -> None:
        """The policy's step, then the critic's."""
        if not batch.episodes:
            return
        phase, started = batch.rollout.phase, time.perf_counter()
        if phase == "sft" or phase == "dagger":
            self.learner.imitate(batch.episodes, phase)
            self._step(0, phase)
        if phase == "rl" and not self._policy_stopped and batch.rollout.for_policy(batch.episodes):
            drift = self.learner.improve_policy(batch.episodes, batch.rollout, self._kl_in_loss)
            self._policy_stopped = self.options.stop_kl is not None and drift > self.options.stop_kl
            if self._policy_stopped:
                self.trainer.optimizers[0].zero_grad()
            else:
                self._step(0, "policy")
            self.metrics.add("policy/steps", not self._policy_stopped)
        if phase not in IMITATION and self.has_critic and self.critic and self.critic.takes_steps:
            self.learner.fit_critic(batch.episodes)
            self._step(1, "critic")
        self.metrics.add("time/update", time.perf_counter() - started)

    def validation_step(self, batch: Rollout, batch_idx: int) -> None:
        prefix = batch.split
        self._hooks.call("on_rollout_evaluated", batch)
        self._parts.data.playground.check_rewards(batch)
        self._hooks.call("on_validation_final", batch)
        self.metrics.episodes(prefix, batch.episodes)
        self.metrics.add(f"time/{prefix}", batch.seconds)
        self.log_dict(self.metrics.compute(), logger=False, batch_size=1)  # for callbacks that monitor
        if self.trainer.sanity_checking or self.trainer.state.fn != "fit":
            log_row(self.trainer, self.metrics, epoch=-1)

    def test_step(self, batch: Rollout, batch_idx: int) -> None:
        self.validation_step(batch, batch_idx)

    def enter_phase(self, phase: Phase) -> None:
        if self.phase in IMITATION and phase not in IMITATION:
            self.backbone.snapshot_policy()
            self.trainer.optimizers[0].state.clear()  # imitation's moments would mis-scale the first RL steps
        self.phase = phase

    def set_learning_rates(self, policy_lr: float) -> None:
        """Over a checkpoint's, as is the weight decay."""
        for optimizer, lr in zip(self.trainer.optimizers, (policy_lr, self.options.critic_lr), strict=False):
            optimizer.param_groups[0].update(lr=lr, weight_decay=self.options.weight_decay)

    def _score(self, rollout: Rollout, kl: KLWeights, by_reference: bool) -> None:
        current, sampler, progress = (
            self.backbone.policy_version,
            self.sampler,
            self._hooks.progress("scoring"),
        )
        if stale := {episode.policy_version for episode in rollout.episodes} - {current, None}:
            raise UserError(f"The sampler played version {stale.pop()} of the policy, not {current}.")
        # At the first step of RL, KL must be exactly 0, which the sampler's log-probs would spoil.
        spares = sampler.shares_weights and not by_reference
        is_read = any(map(self._hooks.are_set_for, ("on_rollout_scored", "on_rewards_final")))
        in_full = any(kl) or by_reference or is_read
        untracked = set() if in_full else {*rollout.trainable} - {*rollout.trainable[::TRACKED_ONE_IN]}
        for done, episodes in enumerate(rollout.minibatches):
            progress(done, len(rollout.minibatches))
            # A step changes how every later pass rounds, so the trainer's own would then be no nearer.
            trusted = sampler.matches_trainer or (spares and done > 0)
            self.learner.score(episodes, rollout, trusted, kl.in_reward, spares and not done, untracked)

    def _let_callbacks_amend(self, hook: str, rollout: Rollout) -> None:
        if not self._hooks.are_set_for(hook):
            return
        amendments = Amendments(rollout, hook)
        self._hooks.call(hook, rollout)
        self._parts.data.playground.check_rewards(rollout)
        if hook == "on_rollout_scored":  # new rewards may have made other groups flat
            rollout.skipped = self.algorithm.skipped(rollout)
        for episodes in amendments.settle():
            if rollout.phase == "rl" and not self.sampler.matches_trainer:
                self.learner.score_policy_again(episodes, rollout)

    def _log_episodes(self, rollout: Rollout) -> None:
        self.metrics.episodes("train", rollout.counted)
        if rollout.phase == "dagger":
            self.metrics.lessons(rollout.episodes)
        elif self.algorithm.group_size > 1:
            self.metrics.flat_groups(rollout.counted)
        self.metrics.add("time/rollout", rollout.seconds)

    def _step(self, index: int, name: Trained) -> None:
        optimizers, options = self.optimizers(), self.options
        optimizer = cast(
            LightningOptimizer, optimizers[index] if isinstance(optimizers, list) else optimizers
        )
        self.stepper.step(
            optimizer, name, self.learner.loss, options.max_grad_norm, options.max_skipped_steps
        )

    # Lightning's loop

    def setup(self, stage: str) -> None:
        trainer, context_tokens = self.trainer, self._parts.data.options.max_context_tokens
        self.ranks = self.metrics.ranks = ranks_of(trainer)
        self._hooks = Hooks(trainer)
        if self.ranks.count != trainer.world_size:
            raise UserError("On several devices, give the Trainer strategy=modules.AdapterDDP().")
        if trainer.precision != "32-true":
            raise UserError("Set model.dtype in place of trainer.precision, which would round the adapters.")
        warn_of_long_context(self.blueprint.config.get_text_config(), context_tokens)
        if stage == "fit":
            self.check_critic()
            if self.teacher_plan:
                self.teacher_plan.check(context_tokens)

    def on_fit_start(self) -> None:
        end_of_turn = self._parts.data.playground.rules.chat.end_of_turn
        head = self.backbone.causal_lm.get_output_embeddings()
        warn_of_untrained_token(head, end_of_turn, str(self.tokenizer.decode(end_of_turn)))

    def on_train_start(self) -> None:
        if self.options.check_gradient:  # after a validation, in which a library may change kernels
            check_gradient(self.learner.scorer, self.tokenizer)

    def on_train_epoch_start(self) -> None:
        self.ranks.barrier()  # as after each batch

    def on_train_batch_start(self, batch: Minibatch, batch_idx: int) -> None:
        if (rollout := batch.rollout) is self._prepared:
            return
        self._policy_stopped, self._prepared = False, rollout
        if rollout.phase == "dagger":
            self._log_episodes(rollout)
        elif rollout.phase != "sft":
            self.prepare(rollout)
        self._hooks.call("on_updates_start", rollout)

    def on_train_batch_end(self, outputs: Any, batch: Minibatch, batch_idx: int) -> None:
        """A run that stops early ends with a validation too. This runs after the timer's own hook."""
        trainer = self.trainer
        self.ranks.barrier()  # Lightning's own wait comes next, and would not hear of a rank's failure
        if trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step:
            trainer.should_stop, trainer.check_val_every_n_epoch = True, 1

    def on_train_epoch_end(self) -> None:
        figures, self._prepared = self.metrics.compute(), None
        self.log_dict(figures, logger=False)
        warn_of_sampler_gap(figures, self.current_epoch, self.options.sampler_gap_warning)
        log_row(self.trainer, self.metrics, self.current_epoch)

    def teardown(self, stage: str) -> None:
        self.sampler.close()

    # Building, saving and loading

    @cached_property
    def algorithm(self) -> Algorithm:
        """The default, for an agent that is used alone."""
        return Algorithm(self.options.loss_settings())

    @property
    def has_critic(self) -> bool:
        return self.algorithm.has_critic

    @property
    def critic(self) -> Critic | None:
        return self._critic

    @property
    def critic_has_learnt(self) -> bool:
        return self.critic is not None and self.has_had_rl

    @property
    def has_had_rl(self) -> bool:
        return self.phase not in (None, *IMITATION)

    def as_reference(self) -> AbstractContextManager[None]:
        return as_reference(self.backbone)

    @property
    def sampler(self) -> PolicySampler:
        return self._sampler

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return self.blueprint.tokenizer

    @property
    def _parts(self) -> Parts:
        if self.parts is None:
            raise lacking("Phases")
        return self.parts

    def check_critic(self) -> None:
        data = self._parts.data.options
        if self.has_critic:
            self.blueprint.critic(self.algorithm).check(
                self.algorithm, data.episodes_per_epoch * data.max_turns
            )

    def configure_model(self) -> None:
        if not hasattr(self, "backbone"):
            with torch.device("cpu"):  # Lightning makes the card the default device here, and nowhere else
                self.load_weights(
                    self.trainer.strategy.root_device, with_teacher=self.trainer.state.fn == "fit"
                )
        if self.trainer.state.fn == "fit" and self.has_critic and self.critic is None:
            raise UserError("This agent was loaded without a critic, and this estimator needs one.")
        if self.trainer.state.fn == "fit" and self.teacher_plan and not self.learner.teacher:
            raise UserError("This agent was loaded without model.teacher. Make a new one to fit.")

    def load_weights(
        self,
        device: torch.device,
        context_tokens: int | None = None,
        parallel_episodes: int | None = None,
        with_teacher: bool = False,
    ) -> None:
        """Load the base and build the adapters. The limits size the sampler; null is the DataModule's."""
        width, options, blueprint = self.blueprint.check().hidden_size, self.options, self.blueprint
        if self.parts:
            context_tokens = context_tokens or self.parts.data.options.max_context_tokens
            parallel_episodes = parallel_episodes or self.parts.data.options.episodes_in_play
        base = options.base_model, options.quantization, blueprint.start[1].r, context_tokens
        limits = options.trust_remote_code, options.sampler_gap_warning, self.ranks, parallel_episodes
        self.sampler.prepare(SamplerSetup(*base, *limits))
        plan = self.teacher_plan if with_teacher else None
        self.backbone = backbone = blueprint.load(
            device, self.has_critic, plan.shared_adapter if plan else None
        )
        teacher = plan.load(backbone) if plan else None  # before the free memory is measured
        if self.has_critic:
            (critic := blueprint.critic(self.algorithm)).ranks = self.ranks
            critic.build(width)
            self._critic = critic.to(device)
            for layer in (one for one in self._critic.modules() if isinstance(one, torch.nn.Dropout)):
                layer.p = 0.0  # or a state's value would differ between scoring and the step
        self.sampler.attach(backbone, self.tokenizer)
        self.sizing = sizing = Sizing(options, backbone, self.sampler, self.ranks)
        self.stepper = stepper = Stepper(backbone, self.metrics, self.ranks)
        self.learner = Learner(
            sizing.scorer, self.critic, self.algorithm, self.metrics, stepper.backward, self.ranks
        )
        if teacher:
            budget = options.micro_batch_tokens
            self.learner.teacher = (
                Scorer(teacher[0], TEACHER_TOKENS if budget == "auto" else budget),
                teacher[1],
            )
        self._saved = SavedState(
            options.base_model, blueprint, backbone, self.critic, stepper.scaler, sizing, options.teacher
        )

    def configure_optimizers(self) -> list[Optimizer]:
        options = self.options
        rates = options.lr, options.critic_lr
        return make_optimizers(self.backbone, self.critic, options.optimizer, rates, options.weight_decay)

    def describe(self) -> str:
        """Which path runs, and what was chosen from the free memory."""
        return f"{self.blueprint.describe(self.backbone)}\n{self.sizing.describe()}".strip()

    def save_adapter(self, folder: Path, tokenizer_changes: dict[str, Any] | None = None) -> None:
        """The policy as peft saves it, with the tokenizer and the base's licence."""
        self.backbone.save_policy(folder)
        save_tokenizer(self.tokenizer, folder, tokenizer_changes)
        carry_licence(self.options.base_model, Path(folder))

    def state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:  # type: ignore[override]
        return self._saved.weights()

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        checkpoints.restore(self.state_dict(), state_dict)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint.update(self._saved.others(), phase=self.phase)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._saved.take_up(checkpoint, resuming=self._trainer is not None and self.trainer.state.fn == "fit")
        self.phase = checkpoint["phase"]
