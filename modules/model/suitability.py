"""Ways in which a base, its tokenizer and a starting adapter can fail to fit each other or the run."""

from dataclasses import fields

import torch
from lightning.pytorch.utilities import rank_zero_warn
from peft import LoraConfig, PeftConfig
from torch import nn
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from datamodules.chat import Chat
from envs.errors import UserError

# Each is tested against plain peft, or changes nothing that an adapter computes.
_SUPPORTED_OPTIONS = {
    *(
        "r",
        "lora_alpha",
        "rank_pattern",
        "alpha_pattern",
        "use_rslora",
        "use_dora",
        "lora_bias",
        "lora_dropout",
    ),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out"),
    *(
        "init_lora_weights",
        "eva_config",
        "task_type",
        "peft_type",
        "peft_version",
        "auto_mapping",
        "revision",
    ),
    *("base_model_name_or_path", "inference_mode", "runtime_config", "qalora_group_size", "megatron_core"),
}
# The others change the base's weights as the adapter loads.
_PLAIN_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal")
# Of a typical row's length. Tokens that were never trained keep one row between them, or stay near 0.
SAME_ROW_DISTANCE = 0.05
ROWS_AT_ONCE = 8192


def check_adapter(name: str, config: PeftConfig) -> None:
    if not isinstance(config, LoraConfig):
        raise UserError(f"model.adapter={name} must be a LoRA adapter, not {type(config).__name__}'s.")
    if config.init_lora_weights not in _PLAIN_INITIALISATIONS:
        raise UserError(
            f"model.adapter={name} has init_lora_weights={config.init_lora_weights}, which changes the base "
            "that policy, reference and critic share. Save it as a plain LoRA adapter, with peft's "
            "path_initial_model_for_weight_conversion, or merge it and use that as model.base_model."
        )
    plain = LoraConfig()
    for option in (field.name for field in fields(config) if field.name not in _SUPPORTED_OPTIONS):
        if (value := getattr(config, option)) and value != getattr(plain, option):
            raise UserError(
                f"model.adapter={name} must be a LoRA adapter that trains no weights of the base, and it has "
                f"{option}={value}. Merge it into its base, and use that as model.base_model."
            )


def check_vocabulary(tokenizer: PreTrainedTokenizerBase, rows: int) -> None:
    """A special token that the template never writes does no harm, since no text can become one."""
    if len(tokenizer) <= rows:
        return
    special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
    chat = Chat(tokenizer)
    layout = chat.decode(chat.context_ids("a", [], "b") + chat.reply_ids("c"))
    for word, index in sorted(tokenizer.get_vocab().items(), key=lambda entry: entry[1]):
        if index >= rows and (word not in special or word in layout):
            raise UserError(
                f"The tokenizer has {word!r} as token {index}, and the model's embedding has only {rows} "
                "rows. Use the model's own tokenizer, or save the model again after resize_token_embeddings."
            )


def positions_of(config: PreTrainedConfig) -> int | None:
    """The longest sequence that the model was made for."""
    positions, rope = (
        getattr(config, "max_position_embeddings", None),
        getattr(config, "rope_parameters", None) or {},
    )
    # A linear factor may be in `positions` already, so it counts only beside the length that it scales.
    scaled = rope.get(
        "original_max_position_embeddings", positions if rope.get("rope_type") == "dynamic" else 0
    )
    if positions and rope.get("rope_type") in ("yarn", "linear", "dynamic"):
        return max(positions, int((rope.get("factor") or 1) * (scaled or 0)))
    return positions


def warn_of_long_context(config: PreTrainedConfig, context_tokens: int | None) -> None:
    if context_tokens and (positions := positions_of(config)) and context_tokens > positions:
        rank_zero_warn(
            f"The model was made for {positions} tokens, fewer than data.max_context_tokens={context_tokens}."
            " Past that length it writes nonsense or fails."
        )


@torch.no_grad()
def warn_of_untrained_token(head: nn.Module, token: int, text: str) -> None:
    """Adapters in the blocks only move the hidden state, which cannot favour one of two equal rows."""
    if not isinstance(head, nn.Linear) or not head.weight.is_floating_point():
        return  # it has an adapter, which is the remedy
    row, parts = head.weight[token].float(), head.weight.split(ROWS_AT_ONCE)
    distances = torch.cat([(part.float() - row).norm(dim=1) for part in parts])
    distances[token] = row.norm()
    if distances.min() < SAME_ROW_DISTANCE * torch.cat([part.float().norm(dim=1) for part in parts]).median():
        rank_zero_warn(
            f"The base was never trained to write {text!r}, which ends a turn: its row in the head is "
            "empty, or the same as another token's. SFT cannot teach replies to end. Train the head too, "
            "with model.lora_targets=[all-linear,lm_head], or use the model's instruction-tuned release."
        )
