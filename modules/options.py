"""The `model` options."""

from dataclasses import dataclass
from typing import Literal

import torch

from datamodules.checks import require_non_negative, require_positive
from envs.errors import UserError
from modules.algorithm.choices import LossSettings
from modules.algorithm.objectives import Level
from modules.critics import Critic
from modules.model import loading
from modules.samplers import PolicySampler
from modules.training.stepping import OptimizerName


@dataclass(frozen=True)
class AgentOptions:
    """The model, and how it is trained.

    Args:
        base_model: A Hugging Face Hub id or a folder, with a chat template; or `builtin-tiny`.
        quantization: `nf4` is 4-bit with double quantisation.
        dtype: The arithmetic. `auto` is bfloat16 on a card that has it, else float16. On a CPU it is
            bfloat16 where that is faster, else float32.
        adapter: A LoRA adapter to start from. Its own rank, alpha and targets are used.
        lora_rank: Rank of each adapter.
        lora_alpha: LoRA's scale, times the rank; null is twice the rank.
        lora_targets: Names of the layers to adapt; null is every linear layer but the LM head, for which
            `all-linear` may stand in a list.
        critic_layers: The critic runs the first N blocks; null is all.
        level: The unit of value and advantage, and by default of ratio and clip.
        objective: `clip` is PPO's clipped ratio times the advantage; `reinforce` is the log-prob times it.
            Or the import path of your own function.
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
        critic_memory: The critic remembers the returns of this many recent turns, and values a turn by those
            that are like it, in place of being trained. It suits tasks that recur; null trains it.
        skip_flat_groups: Leaves a group whose returns are all equal out of the policy's update, which saves
            its time. The critic still learns from it.
        critic: A subclass of `modules.critics.Critic`; null is the estimator's own.
        clip_level: The unit of ratio and clip; null is `level`.
        teacher: A model or an adapter with the policy's tokenizer, as a hub id or a folder. In RL the policy
            is distilled from it: see `advantages.teacher_weight`.
        dagger_lr: The policy's learning rate at the start of DAgger, which falls likewise; null is `sft_lr`.
    """

    base_model: str
    quantization: loading.Quantization = "nf4"
    dtype: loading.DTypeName = "auto"
    adapter: str | None = None
    lora_rank: int = 16
    lora_alpha: int | None = None
    lora_targets: list[str] | None = None
    critic_layers: int | None = None
    level: Level = "turn"
    objective: str = "clip"
    clip: float = 0.2
    value_clip: float | None = None
    entropy_coef: float = 0.0
    stop_kl: float | None = None
    loss_divisor: float | None = 32.0
    lr: float = 5e-5
    anneal_lr: bool = False
    sft_lr: float = 2e-4
    critic_lr: float = 1e-4
    weight_decay: float = 0.0
    max_grad_norm: float | None = 1.0
    optimizer: OptimizerName = "adamw"
    activation_checkpointing: bool | Literal["auto"] = False
    micro_batch_tokens: int | Literal["auto"] = 2048
    sampler: PolicySampler | None = None
    trust_remote_code: bool = False
    dequantized_gib: float | None = None
    importance_cap: float | None = 2.0
    sampler_gap_warning: float = 0.1
    max_skipped_steps: int = 10
    free_gib: float | None = None
    check_gradient: bool = True
    critic_memory: int | None = None
    skip_flat_groups: bool = False
    critic: Critic | None = None
    clip_level: Level | None = None
    teacher: str | None = None
    dagger_lr: float | None = None

    def __post_init__(self) -> None:
        require_positive(
            "model",
            lora_rank=self.lora_rank,
            lora_alpha=self.lora_alpha,
            critic_layers=self.critic_layers,
            critic_memory=self.critic_memory,
            clip=self.clip,
            value_clip=self.value_clip,
            stop_kl=self.stop_kl,
            loss_divisor=self.loss_divisor,
            max_grad_norm=self.max_grad_norm,
            micro_batch_tokens=None if self.micro_batch_tokens == "auto" else self.micro_batch_tokens,
            free_gib=self.free_gib,
            sampler_gap_warning=self.sampler_gap_warning,
            max_skipped_steps=self.max_skipped_steps,
        )
        if self.importance_cap is not None and not self.importance_cap >= 1:
            raise UserError(f"model.importance_cap must be 1 or more, not {self.importance_cap}.")
        require_non_negative(
            "model",
            lr=self.lr,
            sft_lr=self.sft_lr,
            dagger_lr=self.dagger_lr,
            critic_lr=self.critic_lr,
            weight_decay=self.weight_decay,
            entropy_coef=self.entropy_coef,
            dequantized_gib=self.dequantized_gib,
        )
        if self.critic and self.critic_memory:
            raise UserError(
                "model.critic_memory chooses a critic, and so does model.critic. Set one to null."
            )

    def loss_settings(self) -> LossSettings:
        return LossSettings(
            self.level,
            self.clip,
            self.loss_divisor,
            self.objective,
            self.value_clip,
            self.entropy_coef,
            self.importance_cap,
            self.skip_flat_groups,
            self.clip_level,
            bool(self.teacher),
        )

    def dequantized_bytes(self, device: torch.device) -> int:
        by_default = 2 if device.type == "cpu" else 0
        return int(2**30 * (by_default if self.dequantized_gib is None else self.dequantized_gib))
