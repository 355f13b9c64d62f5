"""The LightningModule: scores a rollout, then takes SFT or RL steps on it."""

import copy
import math
import time
from collections import Counter
from collections.abc import Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal, cast

import bitsandbytes as bnb
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.utilities import rank_zero_warn
from peft import LoraConfig
from torch import Tensor, nn
from torch.optim import Optimizer
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from datamodules.checks import require_non_negative, require_positive
from datamodules.episode import Minibatch, Phase, Rollout
from datamodules.hooks import report_progress, rollout_callbacks
from datamodules.ranks import ALONE, ranks_of
from envs.errors import Diverged, UserError
from modules.algorithm.objectives import Objective
from modules.model import free_memory, loading
from modules.model.architecture import path_of
from modules.model.backbone import CRITIC, POLICY, REFERENCE, Backbone
from modules.model.critic import ValueHead
from modules.model.free_memory import GIB
from modules.path_check import describe_path, settle_path
from modules.samplers import LocalSampler, PolicySampler, SamplerSetup
from modules.training import checkpoints
from modules.training.activations import SMALLEST_BUDGET, measure_room
from modules.training.gradient_check import check_gradient
from modules.training.learner import Learner, LossSettings
from modules.training.metrics import EpochMetrics
from modules.training.out_of_memory import retrying
from modules.training.parallel import sum_gradients
from modules.training.scoring import Level, Scorer


class Agent(LightningModule):
    """A policy, its reference and a critic, as three adapters on one frozen base.

    Args:
        base_model: A Hugging Face Hub id or a folder, with a chat template; or `builtin-tiny`.
        quantization: `nf4` is 4-bit with double quantisation.
        dtype: The arithmetic. `auto` is bfloat16 on a card that has it, else float16; float32 on a CPU.
        adapter: A LoRA adapter to start from. Its own rank, alpha and targets are used.
        lora_rank: Rank of each adapter.
        lora_alpha: LoRA's scale, times the rank; null is twice the rank.
        lora_targets: Names of the layers to adapt; null is every linear layer but the LM head.
        critic_layers: The critic runs the first N blocks; null is all.
        level: The unit of ratio, clip and value.
        objective: `clip` is PPO's clipped ratio times the advantage; `reinforce` is the log-prob times it.
        clip: PPO's ε.
        value_clip: A value gains nothing by moving further than this in one epoch; null is no limit.
        entropy_coef: The weight of a bonus for the entropy at each reply token.
        stop_kl: Ends an epoch's policy updates once the policy is this many nats a turn from the one that
            played; null never does.
        loss_divisor: Divides each episode's policy loss; null is the episode's number of reply tokens.
        lr: The policy's learning rate in RL.
        anneal_lr: Lowers `lr` linearly to 0 over the RL epochs.
        sft_lr: The policy's learning rate at the start of SFT. It falls linearly to 0.
        critic_lr: The learning rate of the critic adapter and the value head.
        weight_decay: AdamW's weight decay.
        max_grad_norm: Policy and critic gradients are each clipped to this norm; null is no clipping.
        optimizer: `adamw_8bit` is bitsandbytes' AdamW, with a quarter of the state.
        activation_checkpointing: Recomputes each block in the backward pass, to save memory. `auto`
            recomputes only as many as the free memory needs.
        micro_batch_tokens: Token budget of one forward pass. A longer sequence runs alone. `auto` is what
            fits in the free memory.
        dequantized_gib: Memory for dequantised copies of the base's weights, which save time and change no
            result; null is 2 on a CPU and 0 on a GPU.
        sampler: What generates the replies: `modules.LocalSampler`, which null means too,
            `modules.VLLMSampler` or `modules.VLLMServerSampler`.
        trust_remote_code: Lets the model's repository run its own code.
        importance_cap: Where the sampler's log-probs are not the trainer's, each unit's loss is weighted by
            the ratio of their probabilities, up to this; null applies no weight.
        sampler_gap_warning: The `policy/sampler_gap` above which the run warns.
        max_skipped_steps: The run stops when this many steps in a row have had no finite loss or gradient.
        free_gib: The memory that the sampler's cache and the `auto` options may fill. Null is what the card
            has free once the weights are loaded, or had when a resumed run began; on a CPU, about 2.
        check_gradient: Before training, compares the gradient with a loss's change, and stops if they differ.
    """

    def __init__(
        self,
        base_model: str,
        quantization: loading.Quantization = "nf4",
        dtype: loading.DTypeName = "auto",
        adapter: str | None = None,
        lora_rank: int = 16,
        lora_alpha: int | None = None,
        lora_targets: list[str] | None = None,
        critic_layers: int | None = None,
        level: Level = "turn",
        objective: Objective = "clip",
        clip: float = 0.2,
        value_clip: float | None = None,
        entropy_coef: float = 0.0,
        stop_kl: float | None = None,
        loss_divisor: float | None = None,
        lr: float = 1e-5,
        anneal_lr: bool = False,
        sft_lr: float = 2e-4,
        critic_lr: float = 1e-4,
        weight_decay: float = 0.0,
        max_grad_norm: float | None = 1.0,
        optimizer: Literal["adamw", "adamw_8bit"] = "adamw",
        activation_checkpointing: bool | Literal["auto"] = False,
        micro_batch_tokens: int | Literal["auto"] = 2048,
        sampler: PolicySampler | None = None,
        trust_remote_code: bool = False,
        dequantized_gib: float | None = None,
        importance_cap: float | None = 2.0,
        sampler_gap_warning: float = 0.1,
        max_skipped_steps: int = 10,
        free_gib: float | None = None,
        check_gradient: bool = True,
    ) -> None:
        super().__init__()
        require_positive(
            "model",
            lora_rank=lora_rank,
            lora_alpha=lora_alpha,
            critic_layers=critic_layers,
            clip=clip,
            value_clip=value_clip,
            stop_kl=stop_kl,
            loss_divisor=loss_divisor,
            max_grad_norm=max_grad_norm,
            micro_batch_tokens=None if micro_batch_tokens == "auto" else micro_batch_tokens,
            free_gib=free_gib,
            sampler_gap_warning=sampler_gap_warning,
            max_skipped_steps=max_skipped_steps,
        )
        if importance_cap is not None and not importance_cap >= 1:
            raise UserError(f"model.importance_cap must be 1 or more, not {importance_cap}.")
        require_non_negative(
            "model",
            lr=lr,
            sft_lr=sft_lr,
            critic_lr=critic_lr,
            weight_decay=weight_decay,
            entropy_coef=entropy_coef,
            dequantized_gib=dequantized_gib,
        )
        self.automatic_optimization = False
        self.base_model = base_model
        self.quantization = quantization
        self.dtype_name = dtype
        self.adapter = adapter
        self.lora = LoraConfig(
            task_type="CAUSAL_LM",
            r=lora_rank,
            lora_alpha=lora_alpha or 2 * lora_rank,
            target_modules=lora_targets or "all-linear",
        )
        self.critic_layers = critic_layers
        self.loss_settings = LossSettings(
            level, clip, loss_divisor, objective, value_clip, entropy_coef, importance_cap
        )
        self.sampler_gap_warning = sampler_gap_warning
        self.stop_kl = stop_kl
        self._policy_stopped = False
        self._prepared: Rollout | None = None
        self.max_skipped_steps = max_skipped_steps
        self._skipped_in_a_row: Counter[str] = Counter()
        self.lora_targets = lora_targets
        self.lr, self.sft_lr, self.critic_lr = lr, sft_lr, critic_lr
        self.anneal_lr = anneal_lr
        self.weight_decay = weight_decay
        self.max_grad_norm = max_grad_norm
        self.optimizer_name = optimizer
        self.activation_checkpointing = activation_checkpointing
        self.micro_batch_tokens = micro_batch_tokens
        self.dequantized_gib = dequantized_gib
        self.sampler = sampler or LocalSampler()
        self.trust_remote_code = trust_remote_code
        self.free_gib = free_gib
        self.check_gradient = check_gradient
        self.metrics = EpochMetrics()
        self.phase: Phase | None = None  # None before the first epoch
        self.has_critic = True  # the advantage estimator decides, before the weights load
        self.ranks = ALONE
        self.context_tokens: int | None = None  # the DataModule's limit, which an engine must serve
        self.parallel_episodes: int | None = None

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        _ = self.base_config  # its errors are the clearer ones
        return loading.load_tokenizer(self.base_model, self.trust_remote_code)

    @cached_property
    def base_config(self) -> PreTrainedConfig:
        return loading.load_config(self.base_model, self.trust_remote_code)

    @cached_property
    def _starting_adapter(self) -> tuple[str | None, LoraConfig]:
        return loading.load_adapter_config(self.adapter) if self.adapter else (None, self.lora)

    def shape(self, training: bool = True) -> dict[str, Any]:
        """What a checkpoint must agree with. It needs no weights."""
        config, (_, lora) = self.base_config.get_text_config(), self._starting_adapter
        targets = lora.target_modules
        critic_layers = (self.critic_layers or config.num_hidden_layers) * self.has_critic
        return {
            "architecture": [
                config.model_type,
                config.hidden_size,
                config.num_hidden_layers,
                config.vocab_size,
            ],
            "model.lora_rank": lora.r,
            "model.lora_alpha": lora.lora_alpha,
            "model.lora_targets": targets if isinstance(targets, str) else sorted(targets or ()),
            **dict(zip(checkpoints.CRITIC_SHAPE, (self.has_critic, critic_layers), strict=True)),
            **({"model.optimizer": self.optimizer_name} if training else {}),
        }

    def setup(self, stage: str) -> None:
        trainer = self.trainer
        self.ranks = self.metrics.ranks = ranks_of(trainer)
        if self.ranks.count != trainer.world_size:
            raise UserError("On several devices, give the Trainer strategy=modules.AdapterDDP().")
        self.context_tokens = getattr(trainer.datamodule, "max_context_tokens", None)  # type: ignore[attr-defined]
        self.parallel_episodes = getattr(trainer.datamodule, "episodes_in_play", None)  # type: ignore[attr-defined]
        if trainer.precision != "32-true":
            raise UserError("Set model.dtype in place of trainer.precision, which would round the adapters.")

    def teardown(self, stage: str) -> None:
        self.sampler.close()

    def configure_model(self) -> None:
        if not hasattr(self, "backbone"):
            self.load_weights(self.trainer.strategy.root_device)

    def check_options(self) -> PreTrainedConfig:
        """All that the model's config can tell without its weights. Returns that config."""
        config = self.base_config.get_text_config()
        critic_layers = self.critic_layers or config.num_hidden_layers
        if critic_layers > config.num_hidden_layers:
            raise UserError(
                f"model.critic_layers={critic_layers}, but {self.base_model} has only "
                f"{config.num_hidden_layers} blocks."
            )
        start_from, _ = self._starting_adapter
        if self.lora_targets and not start_from:
            loading.check_lora_targets(
                copy.deepcopy(self.base_config), self.lora_targets, self.trust_remote_code
            )
        return config

    def load_weights(self, device: torch.device) -> None:
        """Load the base and build the adapters. A Trainer calls this itself."""
        config = self.check_options()
        critic_layers = self.critic_layers or config.num_hidden_layers
        start_from, lora = self._starting_adapter
        dtype = loading.compute_dtype(self.dtype_name, device)
        self.sampler.prepare(
            SamplerSetup(
                self.base_model,
                self.quantization,
                lora.r,
                self.context_tokens,
                self.trust_remote_code,
                self.sampler_gap_warning,
                self.ranks,
                self.parallel_episodes,
            )
        )
        base = loading.load_base(self.base_model, self.quantization, dtype, device, self.trust_remote_code)
        self.backbone = Backbone(
            base,
            lora,
            critic_layers if self.has_critic else 0,
            start_from,
            self.activation_checkpointing is True,
            self.dequantized_bytes(device),
        )
        settle_path(self.backbone, self.tokenizer)
        self.value_head = ValueHead(config.hidden_size).to(device) if self.has_critic else None
        self.sampler.attach(self.backbone, self.tokenizer)
        # An epoch has few steps, so the scale starts low enough not to lose the first ones to overflow.
        self.scaler = torch.amp.GradScaler(device.type, init_scale=1024.0, enabled=dtype == torch.float16)
        self.learner = Learner(
            Scorer(self.backbone, SMALLEST_BUDGET),
            self.value_head,
            self.loss_settings,
            self.metrics,
            backward=lambda loss: self.scaler.scale(loss).backward(),
            ranks=self.ranks,
        )
        trained = sum(
            w.nbytes for role in (POLICY, CRITIC) for w in self.backbone.adapter_parameters(role).values()
        )
        # Gradients and two moments are still to come, and a rollout's 16-bit copy of the policy.
        self._found_free_gib = (
            min(self.ranks.exchange(free_memory.free_gib_on(device, trained * 7 // 2) or 0)) or None
        )
        self._fit_into(self.free_gib or self._found_free_gib)

    def _fit_into(self, free_gib: float | None) -> None:
        """Every choice that depends on memory is made here, from this one number."""
        self.planned_gib, scorer, backbone = free_gib, self.learner.scorer, self.backbone
        free_bytes = None if free_gib is None else int(free_gib * GIB)
        self.sampler.fit_into(free_bytes)
        if self.micro_batch_tokens != "auto":
            scorer.micro_batch_tokens = self.micro_batch_tokens
        if "auto" in (self.micro_batch_tokens, self.activation_checkpointing):
            room = measure_room(backbone, free_bytes)
            scorer.room = room if self.activation_checkpointing == "auto" else None
            if self.micro_batch_tokens == "auto":
                depth = backbone.config.num_hidden_layers
                scorer.micro_batch_tokens = room.token_budget(depth, backbone.checkpointed_blocks)

    def describe(self) -> str:
        """Which path runs, and what was chosen from the free memory."""
        loaded = hasattr(self, "backbone")
        path = (self.backbone.path, self.backbone.why_plain) if loaded else path_of(self.base_config)
        text = describe_path(self.base_config, *path, self.quantization == "nf4", self.trust_remote_code)
        if not loaded or self.planned_gib is None:
            return text
        budget = self.learner.scorer.micro_batch_tokens
        text += f"\nIn {self.planned_gib:g} GiB of free memory: {budget} tokens a pass"
        if isinstance(self.sampler, LocalSampler):
            text += f", and a cache of {self.sampler.capacity} tokens"
        return f"{text}."

    def on_train_start(self) -> None:
        """After the first validation, which is where a library may have changed its kernels."""
        if self.check_gradient:
            retrying(
                lambda: check_gradient(self.learner.scorer, self.tokenizer), self.learner.scorer.halve_budget
            )

    def dequantized_bytes(self, device: torch.device) -> int:
        by_default = 2 if device.type == "cpu" else 0
        return int(2**30 * (by_default if self.dequantized_gib is None else self.dequantized_gib))

    def configure_optimizers(self) -> list[Optimizer]:
        eight_bit = self.optimizer_name == "adamw_8bit"
        kind = bnb.optim.AdamW8bit if eight_bit else partial(torch.optim.AdamW, fused=True)
        groups = [(list(self.backbone.adapter_parameters(POLICY).values()), self.lr)]
        if self.value_head is not None:
            critic = [*self.backbone.adapter_parameters(CRITIC).values(), *self.value_head.parameters()]
            groups.append((critic, self.critic_lr))
        return [kind(parameters, lr=lr, weight_decay=self.weight_decay) for parameters, lr in groups]

    def enter_phase(self, phase: Phase) -> None:
        if self.phase == "sft" and phase != "sft":
            self.backbone.snapshot_policy()
            self.trainer.optimizers[0].state.clear()  # SFT's moments would mis-scale the first RL steps
        self.phase = phase

    def set_learning_rates(self, policy_lr: float) -> None:
        for optimizer, lr in zip(self.trainer.optimizers, (policy_lr, self.critic_lr), strict=False):
            optimizer.param_groups[0].update(lr=lr, weight_decay=self.weight_decay)  # over a checkpoint's

    def on_train_epoch_start(self) -> None:
        self.ranks.barrier()  # as after each batch

    def on_train_batch_start(self, batch: Minibatch, batch_idx: int) -> None:
        if batch.rollout is not self._prepared:
            self._policy_stopped, self._prepared = False, batch.rollout
            self._prepare(batch.rollout)

    def training_step(self, batch: Minibatch, batch_idx: int) -> None:
        if not batch.episodes:
            return
        started = time.perf_counter()
        phase = batch.rollout.phase
        if phase == "sft":
            self.learner.imitate(batch.episodes)
            self._step(0, "sft")
        if phase == "rl" and not self._policy_stopped:
            drift = self.learner.improve_policy(batch.episodes, batch.rollout)
            self._policy_stopped = self.stop_kl is not None and drift > self.stop_kl
            if self._policy_stopped:
                self.trainer.optimizers[0].zero_grad()
            else:
                self._step(0, "policy")
            self.metrics.add("policy/steps", not self._policy_stopped)
        if phase != "sft" and self.has_critic:
            self.learner.fit_critic(batch.episodes)
            self._step(1, "critic")
        self.metrics.add("time/update", time.perf_counter() - started)

    def on_train_batch_end(self, outputs: Any, batch: Minibatch, batch_idx: int) -> None:
        """A run that stops early ends with a validation too. This runs after the timer's own hook."""
        trainer = self.trainer
        self.ranks.barrier()  # Lightning's own wait comes next, and would not hear of a rank's failure
        if trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step:
            trainer.should_stop, trainer.check_val_every_n_epoch = True, 1

    def validation_step(self, batch: Rollout, batch_idx: int) -> None:
        prefix = "test" if self.trainer.testing else "val"
        self.metrics.episodes(prefix, batch.episodes)
        self.metrics.add(f"time/{prefix}", batch.seconds)
        for callback in rollout_callbacks(self.trainer):
            callback.on_rollout_evaluated(self.trainer, batch)
        self.log_dict(self.metrics.compute(), logger=False, batch_size=1)  # for callbacks that monitor
        if self.trainer.sanity_checking or self.trainer.state.fn != "fit":
            self._log_row(epoch=-1)

    def test_step(self, batch: Rollout, batch_idx: int) -> None:
        self.validation_step(batch, batch_idx)

    def on_train_epoch_end(self) -> None:
        figures, self._prepared = self.metrics.compute(), None
        self.log_dict(figures, logger=False)
        if figures.get("policy/sampler_gap", 0.0) > self.sampler_gap_warning:
            rank_zero_warn(
                f"In epoch {self.current_epoch} the sampler's log-probs were "
                f"{figures['policy/sampler_gap']:.2g} nats a token from the trainer's, above "
                f"model.sampler_gap_warning={self.sampler_gap_warning:g}. Give both the same quantisation, "
                "and use bfloat16 or float32 with NF4."
            )
        self._log_row(self.current_epoch)

    def save_adapter(self, folder: Path) -> None:
        """The policy as peft saves it, with the tokenizer."""
        self.backbone.save_policy(folder)
        self.tokenizer.save_pretrained(folder)

    def state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:  # type: ignore[override]
        """The adapters and the value head; never the base."""
        adapters = {"policy": POLICY, "reference": REFERENCE, "critic": CRITIC}
        groups: dict[str, Mapping[str, Tensor]] = {
            role: self.backbone.adapter_parameters(adapter) for role, adapter in adapters.items()
        }
        if self.value_head is not None:
            groups["value_head"] = self.value_head.state_dict()
        return {f"{role}.{name}": weight.detach() for role in groups for name, weight in groups[role].items()}

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        checkpoints.restore(self.state_dict(), state_dict)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint.update(
            format=checkpoints.CHECKPOINT_FORMAT,
            base_model=self.base_model,
            base_fingerprint=checkpoints.fingerprint(self.backbone.causal_lm),
            shape=self.shape(),
            phase=self.phase,
            policy_version=self.backbone.policy_version,
            grad_scaler=self.scaler.state_dict(),
            free_gib=self.planned_gib,
            **checkpoints.random_state(),
        )

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoints.check_format(checkpoint)
        checkpoints.check_origin(checkpoint, self.base_model, self.shape(training=False))
        checkpoints.check_base(checkpoint, self.base_model, self.backbone.causal_lm)
        checkpoints.drop_adapters_outside(checkpoint, self.backbone.decoder_name, self.state_dict())
        checkpoints.change_critic(checkpoint, self.shape(), self.state_dict())
        self.phase = checkpoint["phase"]
        self.backbone.policy_version = checkpoint.get("policy_version", 0)
        if checkpoint["grad_scaler"]:
            self.scaler.load_state_dict(checkpoint["grad_scaler"])
        checkpoints.restore_random_state(checkpoint)
        stored, found = checkpoint.get("free_gib"), self._found_free_gib
        if stored and found and not self.free_gib and self._trainer and self.trainer.state.fn == "fit":
            if found < stored:
                rank_zero_warn(
                    f"This run was sized for {stored:g} GiB of free memory, and the card now has {found:g}. "
                    f"It keeps its sizes, so as to go on exactly. model.free_gib={found:g} chooses them anew."
                )
            self._fit_into(stored)

    def _prepare(self, rollout: Rollout) -> None:
        """All that happens between a rollout and its first update."""
        trainer, started = self.trainer, time.perf_counter()
        if rollout.phase != "sft":
            current = self.backbone.policy_version
            if stale := {episode.policy_version for episode in rollout.episodes} - {current, None}:
                raise UserError(f"The sampler played version {stale.pop()} of the policy, not {current}.")
            for done, episodes in enumerate(rollout.minibatches):
                report_progress(trainer, "scoring", done, len(rollout.minibatches))
                # At the first step of RL, KL must be exactly 0, which a stand-in would spoil.
                first = not done and self.sampler.shares_weights and not self.backbone.policy_is_reference()
                self.learner.score(episodes, rollout, self.sampler.matches_trainer, first)
            for callback in rollout_callbacks(trainer):
                callback.on_rollout_scored(trainer, rollout)
            for callback in rollout_callbacks(trainer):
                callback.on_rewards_final(trainer, rollout)
            self.metrics.episodes("train", rollout.episodes)
            self.metrics.add("time/rollout", rollout.seconds)
            self.metrics.add("time/score", time.perf_counter() - started)
        for callback in rollout_callbacks(trainer):
            callback.on_rollout_ready(trainer, rollout)

    def _step(self, index: int, name: str) -> None:
        """Clip and apply one optimiser's gradients. A non-finite loss or gradient changes nothing."""
        optimizers = self.optimizers()
        optimizer = cast(
            LightningOptimizer, optimizers[index] if isinstance(optimizers, list) else optimizers
        )
        sum_gradients(optimizer.param_groups[0]["params"], self.ranks)
        self.scaler.scale(torch.zeros((), device=self.backbone.device))  # this rank may have had no share
        self.scaler.unscale_(optimizer.optimizer)
        norm = nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], self.max_grad_norm or torch.inf)
        finite = bool(norm.isfinite()) and math.isfinite(self.learner.loss)
        if finite:
            optimizer.step()
            self.backbone.policy_version += index == 0
            self.metrics.mean(f"{name}/grad_norm", norm)
            self._skipped_in_a_row[name] = 0
        elif self.scaler.get_scale() <= 1:  # until then, overflow is how float16's scale finds its level
            self._note_skipped_step(name)
        self.metrics.add(f"{name}/skipped_steps", not finite)
        self.scaler.update()
        optimizer.optimizer.zero_grad()

    def _note_skipped_step(self, name: str) -> None:
        self._skipped_in_a_row[name] += 1
        if self._skipped_in_a_row[name] >= self.max_skipped_steps:
            rate = {"sft": "sft_lr", "policy": "lr", "critic": "critic_lr"}[name]
            raise Diverged(
                f"The {name} loss or gradient was not finite in model.max_skipped_steps="
                f"{self.max_skipped_steps} steps in a row. Lower model.{rate}, use bfloat16 in place of "
                "float16, or scale the rewards down."
            )
        rank_zero_warn(
            f"A {name} loss or gradient was not finite in epoch {self.current_epoch}; its step is skipped."
        )

    def _log_row(self, epoch: int) -> None:
        """One row an epoch. Lightning's own step counts optimiser steps, which differ between phases."""
        row = {"epoch": epoch, **self.metrics.compute()}
        self.metrics.reset()
        for logger in self.trainer.loggers:
            logger.log_metrics(row, step=epoch + 1)
            logger.save()
        for callback in rollout_callbacks(self.trainer):
            callback.on_metrics(self.trainer, row)
