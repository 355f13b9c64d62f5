"""What the fast path has to know about a model's architecture."""

from torch import Tensor
from transformers import PreTrainedConfig

# Types in which tokens meet only in plain softmax attention. Each is tested against a flat pass.
TREE_MODEL_TYPES = (
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "smollm3",
    "olmo2",
    "granite",
    "gemma",
    "phi3",
    "gpt2",
)


def serves_trees(config: PreTrainedConfig) -> bool:
    """Whether a token's state depends on nothing but its ancestors and their positions."""
    layer_types = getattr(config, "layer_types", None)
    sliding = (
        set(layer_types) != {"full_attention"} if layer_types else getattr(config, "sliding_window", None)
    )
    rope_type = (getattr(config, "rope_parameters", None) or {}).get("rope_type")
    # These two rescale by the longest position in the batch.
    return config.model_type in TREE_MODEL_TYPES and not sliding and rope_type not in ("dynamic", "longrope")


def attention_widths(config: PreTrainedConfig) -> tuple[int, int]:
    """The width of a token's queries, and that of its keys."""
    heads = getattr(config, "num_attention_heads", 1)  # a recurrent model may have none
    width = getattr(config, "head_dim", None) or config.hidden_size // heads
    return heads * width, (getattr(config, "num_key_value_heads", None) or heads) * width


def finish_logits(logits: Tensor, config: PreTrainedConfig) -> Tensor:
    """What some architectures do to the LM head's output."""
    if scale := getattr(config, "logit_scale", None):
        logits = logits * scale
    if divisor := getattr(config, "logits_scaling", None):
        logits = logits / divisor
    if cap := getattr(config, "final_logit_softcapping", None):
        logits = (logits / cap).tanh() * cap
    return logits
