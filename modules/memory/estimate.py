"""Estimates a run's peak memory from a model's config, with no weights loaded."""

from dataclasses import dataclass

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from modules.blueprint import Blueprint
from modules.model import loading
from modules.model.architecture import attention_widths, cache_bytes_per_token, mlp_width
from modules.model.attention import piece_tokens
from modules.model.free_memory import GIB, USABLE_SHARE
from modules.model.targets import adapter_size
from modules.options import AgentOptions
from modules.samplers.local.sampler import LocalSampler, default_cache_tokens, rollout_workspace
from modules.samplers.local.weight_copies import room_for_copies
from modules.scoring.packing import KEYS_PER_TOKEN
from modules.scoring.scorer import logits_per_chunk
from modules.teacher import TeacherPlan

NF4_BYTES = 1 / 2 + 1 / 64 + 4 / 64 / 256  # a code, a byte for each block of 64, and a float for 256 of those
FLOAT = 4
CUDA_CONTEXT_GIB = 0.75  # an allowance for what a card holds outside PyTorch's allocator


@dataclass(frozen=True)
class MemoryEstimate:
    """Bytes of tensors. A GPU also holds CUDA's context, and the gaps in its allocator."""

    base: int
    adapters: int  # with their optimisers' state
    rollout: int
    update: int
    teacher: int = 0

    @property
    def peak(self) -> int:
        """The rollout's cache is freed before the update."""
        return self.base + self.adapters + self.teacher + max(self.rollout, self.update)


def estimate_memory(
    config: PreTrainedConfig,
    options: AgentOptions,
    has_critic: bool,
    context_tokens: int,
    parallel_episodes: int,
    device: torch.device,
    card_gib: float | None = None,
) -> MemoryEstimate:
    """For full packs and episodes that fill the context, in a Llama-like block.

    Options that are `auto` count at their least. The default cache holds every episode in play, as far as
    `card_gib` allows, and a rollout's copies of the weights count at their most.
    """
    model = loading.skeleton(config, options.trust_remote_code)
    config = config.get_text_config()
    dtype = loading.compute_dtype(options.dtype, device, config)
    size, blocks = dtype.itemsize, config.num_hidden_layers
    base, teacher = (
        _base_bytes(model, options, device),
        _teacher_bytes(options, device) if options.teacher else 0,
    )
    linear = sum(rows * columns for rows, columns in _linear_layers(model)) * size
    uncopied = max(0, linear - options.dequantized_bytes(device)) if options.quantization == "nf4" else 0

    policy = _adapter_size(model, options)
    critic = policy * (options.critic_layers or blocks) // blocks if has_critic else 0
    moments = 2 if options.optimizer == "adamw_8bit" else 2 * FLOAT
    adapters = FLOAT * (2 * policy + critic) + moments * (policy + critic)

    hidden, inner, on_card = config.hidden_size, mlp_width(config), device.type == "cuda"
    queries, keys = attention_widths(config)

    sampler = options.sampler if isinstance(options.sampler, LocalSampler) else LocalSampler()
    in_play = parallel_episodes * context_tokens
    workspace = rollout_workspace(config, dtype, sampler.prefill_tokens, parallel_episodes, context_tokens)
    room = None
    if options.free_gib:
        room = int(options.free_gib * GIB) - workspace
    elif on_card:
        free = ((card_gib or 2**20) - CUDA_CONTEXT_GIB) * GIB - base - adapters - teacher
        room = int(USABLE_SHARE * free) - workspace
    cache = max(context_tokens, sampler.cache_tokens or default_cache_tokens(config, dtype, room, in_play))
    cached = cache * cache_bytes_per_token(config, size)
    rollout = cached + policy * size + workspace
    if on_card and room is not None and (options.free_gib or card_gib):
        rollout += min(uncopied, room_for_copies(room + workspace, room - cached))

    tokens = max(context_tokens, 0 if options.micro_batch_tokens == "auto" else options.micro_batch_tokens)
    key_copies = KEYS_PER_TOKEN + (0 if on_card else context_tokens / (2 * piece_tokens(config)))
    # What a block saves: each norm's input and output, attention's inputs and output, and the MLP's halves.
    norms = 2 * hidden * ((size if on_card else FLOAT) + size)
    saved = norms + (3 * queries + 2 * keys * key_copies + 2 * inner) * size
    if options.activation_checkpointing:
        kept = tokens * (blocks * hidden * size + saved)
    else:
        kept = tokens * (blocks * saved - 2 * inner * size) + policy * size  # the last MLP runs on few tokens
    backward = tokens * (5 * inner + 2 * hidden) * size
    logits = 3 * min(logits_per_chunk(device), tokens * config.vocab_size) * FLOAT
    masks = 0 if on_card else tokens * context_tokens * size // 2
    update = FLOAT * policy + kept + masks + max(backward, logits)
    return MemoryEstimate(base, adapters, rollout, int(update), teacher)


def _base_bytes(model: PreTrainedModel, options: AgentOptions, device: torch.device) -> int:
    layers, size = _linear_layers(model), loading.compute_dtype(options.dtype, device, model.config).itemsize
    linear = sum(rows * columns for rows, columns in layers)
    if options.quantization != "nf4":
        return model.num_parameters() * size
    copies = min(options.dequantized_bytes(device), linear * size)
    in_use = max(rows * columns for rows, columns in layers) * size if copies < linear * size else 0
    return (model.num_parameters() - linear) * size + int(linear * NF4_BYTES) + copies + in_use


def _adapter_size(model: PreTrainedModel, options: AgentOptions) -> int:
    start_from, lora = Blueprint(options).start
    return adapter_size(model, lora, resolve_targets=not start_from)


def _teacher_bytes(options: AgentOptions, device: torch.device) -> int:
    """Its weights. It keeps no activations, so its passes fit where the update's do."""
    plan = TeacherPlan(options, Blueprint(options))
    model = loading.skeleton(plan.blueprint.config, options.trust_remote_code)
    adapter = FLOAT * _adapter_size(model, plan.options)
    return adapter if plan.shared_adapter else _base_bytes(model, plan.options, device) + 2 * adapter


def block_layers(config: PreTrainedConfig) -> list[tuple[int, ...]]:
    """The shapes of all linear layers but the LM head."""
    return _linear_layers(loading.skeleton(config))


def _linear_layers(model: PreTrainedModel) -> list[tuple[int, ...]]:
    return [
        tuple(layer.weight.shape)
        for layer in model.modules()
        if isinstance(layer, nn.Linear | Conv1D) and layer is not model.get_output_embeddings()
    ]
