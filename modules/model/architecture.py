"""What the fast path has to know about a model's architecture."""

from typing import Literal

from torch import Tensor
from transformers import PreTrainedConfig

# `trees`: tokens meet only in attention, so training packs prefix trees and sampling shares a pool of keys.
# `states`: some layers are recurrent, so training runs plain rows and sampling keeps their states too.
# `plain`: plain rows, and transformers' own generation.
ModelPath = Literal["trees", "states", "plain"]

PATHS: dict[ModelPath, str] = {
    "trees": "prefix trees in training, and ragged batches with a cache across turns in rollouts",
    "states": "plain rows in training, and ragged batches with a cache across turns in rollouts",
    "plain": "plain rows in training, and slow rollouts that read the history again every turn",
}

# Each is tested against a plain forward pass. Any other type is compared with one when it loads.
TREE_MODEL_TYPES = (
    *("llama", "mistral", "qwen2", "qwen3", "smollm3", "olmo2", "granite", "gemma", "phi3", "gpt2"),
    *("gemma2", "gemma3_text", "gemma4_text", "qwen3_moe"),
)
STATE_MODEL_TYPES = ("lfm2", "qwen3_5_text")

_POINTWISE_OR_ATTENTION = {"full_attention", "sliding_attention", "moe", "mlp"}
_RECURRENT = {"conv", "linear_attention", "hybrid", "hybrid_sliding"}


def path_of(config: PreTrainedConfig) -> tuple[ModelPath, str]:
    """The fastest path that the config allows, and the reason where that is `plain`."""
    config = config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or ())
    if unknown := kinds - _POINTWISE_OR_ATTENTION - _RECURRENT:
        return "plain", f"it has layers of type {min(unknown)}"
    rope = getattr(config, "rope_parameters", None) or {}
    for part in (rope, *(part for part in rope.values() if isinstance(part, dict))):
        if part.get("rope_type") in ("dynamic", "longrope"):
            return "plain", f"its {part['rope_type']} RoPE depends on the longest row of a batch"
    if getattr(config, "attention_chunk_size", None) or getattr(config, "attn_temperature_tuning", False):
        return "plain", "its attention depends on a token's place in the row"
    return ("states" if kinds & _RECURRENT else "trees"), ""


def serves_trees(config: PreTrainedConfig) -> bool:
    """Whether a token's state depends on nothing but its ancestors and their positions."""
    return path_of(config)[0] == "trees"


def windowed_layers(config: PreTrainedConfig) -> bool:
    kinds = getattr(config, "layer_types", None)
    if kinds:
        return any("sliding" in kind for kind in kinds)
    return bool(getattr(config, "sliding_window", None))


def attention_widths(config: PreTrainedConfig) -> tuple[int, int]:
    """The width of a token's queries, and that of its keys, in the widest layer."""
    return max(map(_widths, getattr(config, "per_layer_config", None) or [config]))


def mlp_width(config: PreTrainedConfig) -> int:
    width = getattr(config, "intermediate_size", None) or 4 * config.hidden_size
    return max(width) if isinstance(width, list) else width


def cache_bytes_per_token(config: PreTrainedConfig, itemsize: int) -> int:
    """The keys and values of every layer that has any."""
    layers = getattr(config, "per_layer_config", None) or [config] * config.num_hidden_layers
    kinds = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
    keyless = ("conv", "linear_attention", "moe", "mlp")
    widths = (_widths(layer)[1] for layer, kind in zip(layers, kinds, strict=False) if kind not in keyless)
    return 2 * itemsize * sum(widths)


def _widths(config: PreTrainedConfig) -> tuple[int, int]:
    heads = getattr(config, "num_attention_heads", 1)  # a recurrent model may have none
    width = getattr(config, "head_dim", None) or config.hidden_size // heads
    return heads * width, (getattr(config, "num_key_value_heads", None) or heads) * width


def finish_logits(logits: Tensor, config: PreTrainedConfig) -> Tensor:
    """What some architectures do to the LM head's output."""
    if scale := getattr(config, "logit_scale", None) or getattr(config, "lm_head_multiplier", None):
        logits = logits * scale
    if divisor := getattr(config, "logits_scaling", None):
        logits = logits / divisor
    if cap := getattr(config, "final_logit_softcapping", None):
        logits = (logits / cap).tanh() * cap
    return logits
