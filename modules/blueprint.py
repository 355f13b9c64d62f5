"""What the options and the base's config say of the model before any weights load, and how they then load."""

import copy
from functools import cached_property
from typing import Any

import torch
from peft import LoraConfig
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from envs.errors import UserError
from modules.algorithm.choices import Algorithm
from modules.checks.path import describe_path, settle_path
from modules.critics import Critic, FittedCritic, RememberingCritic, TrainedCritic
from modules.model import loading
from modules.model.architecture import path_of
from modules.model.backbone import Backbone
from modules.model.suitability import check_vocabulary
from modules.options import AgentOptions
from modules.training.checkpoints import CRITIC_SHAPE


class Blueprint:
    def __init__(self, options: AgentOptions) -> None:
        self._options = options
        self._own_critic = options.critic.describe() if options.critic else None  # before training changes it
        self.lora = LoraConfig(
            task_type="CAUSAL_LM",
            r=options.lora_rank,
            lora_alpha=options.lora_alpha or 2 * options.lora_rank,
            target_modules=options.lora_targets or "all-linear",
        )

    @cached_property
    def config(self) -> PreTrainedConfig:
        return loading.load_config(self._options.base_model, self._options.trust_remote_code)

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        _ = self.config  # its errors are the clearer ones
        options = self._options
        tokenizer = loading.load_tokenizer(options.base_model, options.trust_remote_code)
        if options.adapter and self.start:  # likewise
            tokenizer = loading.load_adapters_tokenizer(options.adapter, tokenizer, options.trust_remote_code)
        check_vocabulary(tokenizer, self.config.get_text_config().vocab_size)
        return tokenizer

    @cached_property
    def start(self) -> tuple[str | None, LoraConfig]:
        """The adapter that the policy starts as, if any, and the shape that all three adapters then have."""
        adapter = self._options.adapter
        return loading.load_adapter_config(adapter) if adapter else (None, self.lora)

    def critic_blocks(self, has_critic: bool) -> int:
        return (
            (self._options.critic_layers or self.config.get_text_config().num_hidden_layers)
            if has_critic
            else 0
        )

    def check(self) -> PreTrainedConfig:
        """All that the base's config can tell. Returns that of its text model."""
        options, config = self._options, self.config.get_text_config()
        if self.critic_blocks(True) > config.num_hidden_layers:
            raise UserError(
                f"model.critic_layers={options.critic_layers}, but {options.base_model} has only "
                f"{config.num_hidden_layers} blocks."
            )
        if not self.start[0] and options.lora_targets:
            loading.check_lora_targets(
                copy.deepcopy(self.config), options.lora_targets, options.trust_remote_code
            )
        return config

    def shape(self, has_critic: bool, training: bool = True) -> dict[str, Any]:
        """What a checkpoint must agree with."""
        config, lora = self.config.get_text_config(), self.start[1]
        targets = lora.target_modules
        critic = (
            has_critic,
            self.critic_blocks(has_critic),
            self._options.critic_memory if has_critic else None,
            self._own_critic if has_critic else None,
        )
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
            **dict(zip(CRITIC_SHAPE, critic, strict=True)),
            **({"model.optimizer": self._options.optimizer} if training else {}),
        }

    def describe(self, backbone: Backbone | None = None) -> str:
        path = (backbone.path, backbone.why_plain) if backbone else path_of(self.config)
        quantized = self._options.quantization == "nf4"
        return describe_path(self.config, *path, quantized, self._options.trust_remote_code)

    def critic(self, algorithm: Algorithm) -> Critic:
        """Not yet built, and never where the estimator needs none."""
        if memory := self._options.critic_memory:
            return RememberingCritic(memory)
        usual = FittedCritic(algorithm.credit.gamma) if algorithm.fits_values else TrainedCritic()
        return self._options.critic or usual

    def load(
        self, device: torch.device, has_critic: bool, teacher: tuple[str, LoraConfig] | None = None
    ) -> Backbone:
        options, (start_from, lora) = self._options, self.start
        dtype = loading.compute_dtype(options.dtype, device, self.config)
        base = loading.load_base(
            options.base_model, options.quantization, dtype, device, options.trust_remote_code
        )
        backbone = Backbone(
            base,
            lora,
            self.critic_blocks(has_critic),
            start_from,
            options.activation_checkpointing is True,
            options.dequantized_bytes(device),
            teacher,
        )
        settle_path(backbone, self.tokenizer)
        return backbone
