"""Estimates a run's peak memory from a model's config, with no weights loaded."""

from dataclasses import dataclass

import torch
from torch import nn
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from modules.agent import Agent
from modules.model import loading
from modules.model.architecture import attention_widths
from modules.model.attention import piece_tokens
from modules.samplers.local import LocalSampler, default_cache_tokens
from modules.training import scoring
from modules.training.packing import KEYS_PER_TOKEN

NF4_BYTES = 1 / 2 + 1 / 64 + 4 / 64 / 256  # a code, a byte for each block of 64, and a float for 256 of those
FLOAT = 4
GIB = 2**30
CUDA_CONTEXT_GIB = 0.75  # an allowance for what a card holds outside PyTorch's allocator


@dataclass(frozen=True)
class MemoryEstimate:
    """Bytes of tensors. A GPU also holds CUDA's context, and the gaps in its allocator."""

    base: int
    adapters: int  # with their optimisers' state
    rollout: int
    update: int

    @property
    def peak(self) -> int:
        """The rollout's cache is freed before the update."""
        return self.base + self.adapters + max(self.rollout, self.update)


def estimate_memory(
    config: PreTrainedConfig, agent: Agent, context_tokens: int, parallel_episodes: int, device: torch.device
) -> MemoryEstimate:
    """For full packs and episodes that fill the context, in a Llama-like block with LoRA on every layer."""
    dtype = loading.compute_dtype(agent.dtype_name, device)
    size, blocks = dtype.itemsize, config.num_hidden_layers
    layers = block_layers(config)
    linear = sum(rows * columns for rows, columns in layers)
    base = (_skeleton(config).num_parameters() - linear) * size
    if agent.quantization == "nf4":
        copies = min(agent.dequantized_bytes(device), linear * size)
        in_use = max(rows * columns for rows, columns in layers) * size if copies < linear * size else 0
        base += int(linear * NF4_BYTES) + copies + in_use
    else:
        base += linear * size

    policy = agent.lora.r * sum(map(sum, layers))
    critic = policy * (agent.critic_layers or blocks) // blocks if agent.has_critic else 0
    moments = 2 if agent.optimizer_name == "adamw_8bit" else 2 * FLOAT
    adapters = FLOAT * (2 * policy + critic) + moments * (policy + critic)

    hidden, inner = config.hidden_size, getattr(config, "intermediate_size", None) or 4 * config.hidden_size
    queries, keys = attention_widths(config)
    mask_row = context_tokens * queries // keys * size

    sampler = agent.sampler if isinstance(agent.sampler, LocalSampler) else LocalSampler()
    cache = max(context_tokens, sampler.cache_tokens or default_cache_tokens(config, dtype))
    in_play = parallel_episodes * context_tokens
    prefill = min(sampler.prefill_tokens, cache, in_play)
    # Attention copies at most a cache's worth of one layer, while the last such copy still lives.
    attending = 2 * min(2 * cache, in_play) * keys * size + prefill * (4 * hidden + 5 * queries) * size
    forward = prefill * mask_row + max(attending, prefill * (4 * hidden + 3 * inner) * size)
    drawing = parallel_episodes * config.vocab_size * 7 * FLOAT  # the cumulative sum is in float64
    rollout = 2 * blocks * cache * keys * size + max(forward, drawing)

    tokens = max(agent.micro_batch_tokens, context_tokens)
    key_copies = KEYS_PER_TOKEN + context_tokens / (2 * piece_tokens(config))
    # What a block saves: each norm's input and output, attention's inputs and output, and the MLP's middle.
    saved = 2 * hidden * (FLOAT + size) + (3 * queries + 2 * keys * key_copies + 4 * inner) * size
    if agent.activation_checkpointing:
        kept = tokens * (blocks * hidden * size + saved)
    else:
        kept = tokens * blocks * saved + (policy * size if size < FLOAT else 0)
    backward = tokens * (2 * inner + 2 * hidden) * size
    logits = 4 * min(scoring.LOGITS_PER_CHUNK, tokens * config.vocab_size) * FLOAT
    update = FLOAT * policy + kept + tokens * mask_row // 2 + max(backward, logits)
    return MemoryEstimate(base, adapters, rollout, int(update))


def block_layers(config: PreTrainedConfig) -> list[tuple[int, ...]]:
    """The shapes of all linear layers but the LM head."""
    model = _skeleton(config)
    return [
        tuple(layer.weight.shape)
        for layer in model.modules()
        if isinstance(layer, nn.Linear | Conv1D) and layer is not model.get_output_embeddings()
    ]


def _skeleton(config: PreTrainedConfig) -> PreTrainedModel:
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config)
