"""Tiny random models of today's architectures."""

import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from modules.model.loading import model_class
from tests.support.models import SHAPE, save_tiny_model, tiny_tokenizer

WINDOWED = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
GEMMA4 = {
    "num_hidden_layers": 4,
    "sliding_window": 4,
    "layer_types": 2 * ["sliding_attention", "full_attention"],
    "num_kv_shared_layers": 2,
    "global_head_dim": 32,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": 400,
    "final_logit_softcapping": 5.0,
}
QWEN3_5 = {
    "layer_types": ["linear_attention", "full_attention"],
    **{"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2},
    "linear_num_value_heads": 4,
}
# The path that each must get, and its shape.
ARCHITECTURES = {
    **dict.fromkeys(("llama", "qwen2", "qwen3", "smollm3", "olmo2", "gemma", "phi3", "gpt2"), ("trees", {})),
    "mistral": ("trees", {"sliding_window": 4}),
    "granite": ("trees", {"logits_scaling": 4.0}),
    "gemma2": ("trees", {**WINDOWED, "attn_logit_softcapping": 0.1, "final_logit_softcapping": 2.0}),
    "gemma3_text": ("trees", WINDOWED),
    "gemma4_text": ("trees", GEMMA4),
    "gpt_oss": ("trees", {**WINDOWED, "num_local_experts": 4, "num_experts_per_tok": 2}),
    "qwen3_moe": ("trees", EXPERTS),
    "qwen2_moe": ("trees", {**EXPERTS, "shared_expert_intermediate_size": 32}),
    "lfm2": ("states", {"layer_types": ["conv", "full_attention"]}),
    "qwen3_5_text": ("states", QWEN3_5),
    "mamba2": ("states", {"num_heads": 8, "n_groups": 1, "state_size": 8, "chunk_size": 16}),
    "falcon_h1": (
        "states",
        {
            "mamba_d_ssm": 64,
            "mamba_n_heads": 4,
            "mamba_d_head": 16,
            "mamba_d_state": 8,
            "mamba_chunk_size": 16,
        },
    ),
    "bloom": ("plain", {}),
}
_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
WITH_VISION = {
    "gemma3": ({**WINDOWED}, {**_TOWER, "image_size": 32, "patch_size": 2}),
    "gemma4": (GEMMA4, {**_TOWER, "num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 16}),
    "mistral3": ({"model_type": "mistral"}, {**_TOWER, "model_type": "pixtral", "head_dim": 16}),
    "qwen3_5": (QWEN3_5, {"depth": 2, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}),
}


def save_architecture(folder, model_type):
    return save_tiny_model(folder, model_type, **ARCHITECTURES[model_type][1])


def save_with_vision(folder, model_type):
    text, vision = WITH_VISION[model_type]
    tokenizer = tiny_tokenizer()
    text = {**SHAPE, "vocab_size": len(tokenizer), "pad_token_id": 0, **text}
    config = AutoConfig.for_model(model_type, text_config=text, vision_config=dict(vision))
    torch.manual_seed(0)
    maker = AutoModelForImageTextToText if model_type == "qwen3_5" else model_class(config)
    maker.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
