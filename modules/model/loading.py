"""Loads the tokenizer, the frozen base and a starting adapter, with errors that name the option."""

import copy
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import bitsandbytes as bnb
import torch
from lightning.pytorch.utilities import rank_zero_warn
from peft import LoraConfig, PeftConfig
from safetensors import SafetensorError
from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    BitsAndBytesConfig,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.models.auto.tokenization_auto import get_tokenizer_config
from transformers.utils import cached_file, find_adapter_config_file, has_file

from envs.errors import UserError
from modules.model.suitability import check_adapter
from modules.model.tiny_model import TINY_MODEL, tiny_model_folder

Quantization = Literal["nf4", "none"]
DTypeName = Literal["auto", "float32", "bfloat16", "float16"]

MIN_WIDTH_FOR_BFLOAT16 = 512  # on a CPU, a narrower model spends little of its time on products


def compute_dtype(name: DTypeName, device: torch.device, config: PreTrainedConfig) -> torch.dtype:
    if name != "auto":
        return getattr(torch, name)
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    is_wide = config.get_text_config().hidden_size >= MIN_WIDTH_FOR_BFLOAT16
    return torch.bfloat16 if is_wide and torch.cpu.get_capabilities().get("avx512_bf16") else torch.float32


def require_cpu_or_card(kind: str) -> None:
    if kind not in ("cpu", "cuda"):
        why = " Apple's GPUs have no float64, in which tokens are drawn." * (kind == "mps")
        raise UserError(
            f"This trainer runs on a CPU, or on a card through CUDA or ROCm, and not on {kind}.{why} Set "
            "trainer.accelerator=cpu."
        )


def source_of(name: str) -> str:
    """The folder or hub id that a library should load."""
    path = tiny_model_folder() if name == TINY_MODEL else Path(name).expanduser()
    return str(path) if path.exists() else name


@contextmanager
def _locating(option: str, name: str) -> Iterator[str]:
    path = Path(name).expanduser()
    try:
        yield source_of(name)
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        hint = (
            "" if path.is_dir() else " It is not a folder here, so it was looked up on the Hugging Face Hub."
        )
        reason = str(error).strip().partition("\n")[0]
        if "trust_remote_code" in str(error):
            reason = "It needs to run code of its own. If you trust that, set model.trust_remote_code=true."
        raise UserError(f"Cannot load {option}={name}.{hint} {reason}") from error


def load_config(name: str, trust_remote_code: bool = False) -> PreTrainedConfig:
    with _locating("model.base_model", name) as source:
        return AutoConfig.from_pretrained(source, trust_remote_code=trust_remote_code)


def load_tokenizer(name: str, trust_remote_code: bool = False) -> PreTrainedTokenizerBase:
    with _locating("model.base_model", name) as source:
        return AutoTokenizer.from_pretrained(source, trust_remote_code=trust_remote_code)


def load_adapters_tokenizer(
    name: str, base: PreTrainedTokenizerBase, trust_remote_code: bool
) -> PreTrainedTokenizerBase:
    """The adapter was trained with the tokenizer and the template beside it, where it has any."""
    with _locating("model.adapter", name) as source:
        own, usual_template = base, base.chat_template
        if has_file(source, "tokenizer.json"):
            own = AutoTokenizer.from_pretrained(source, trust_remote_code=trust_remote_code)
            own.name_or_path = base.name_or_path  # where the generation config is
            own.chat_template = own.chat_template or usual_template
        elif has_file(source, "chat_template.jinja"):
            own.chat_template = Path(str(cached_file(source, "chat_template.jinja"))).read_text(
                encoding="utf-8"
            )
        elif has_file(source, "tokenizer_config.json"):
            own.chat_template = get_tokenizer_config(source).get("chat_template", usual_template)
    if own.chat_template != usual_template:
        rank_zero_warn(f"model.adapter={name} has a chat template of its own, which this run uses.")
    return own


def is_adapter(name: str) -> bool:
    with _locating("model.base_model", name) as source:
        return find_adapter_config_file(source) is not None


def load_adapter_config(name: str) -> tuple[str, LoraConfig]:
    """Where the adapter is, and its settings."""
    with _locating("model.adapter", name) as source:
        config = PeftConfig.from_pretrained(source)
    check_adapter(name, config)
    assert isinstance(config, LoraConfig)
    config.init_lora_weights, config.eva_config = True, None  # its weights replace whatever is drawn
    return source, config


def model_class(config: PreTrainedConfig) -> Any:
    """Some text models come only inside a vision checkpoint."""
    kind = type(config)
    only_with_vision = (
        kind in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and kind not in MODEL_FOR_CAUSAL_LM_MAPPING
    )
    return AutoModelForImageTextToText if only_with_vision else AutoModelForCausalLM


def skeleton(config: PreTrainedConfig, trust_remote_code: bool = False) -> PreTrainedModel:
    """The model with no weights."""
    with torch.device("meta"):
        return model_class(config).from_config(copy.deepcopy(config), trust_remote_code=trust_remote_code)


def check_lora_targets(config: PreTrainedConfig, targets: list[str], trust_remote_code: bool) -> None:
    layers = [f".{name}" for name, _ in skeleton(config, trust_remote_code).named_modules()]
    unknown = [
        target
        for target in targets
        if target != "all-linear" and not any(layer.endswith(f".{target}") for layer in layers)
    ]
    if unknown == targets:
        raise UserError(f"model.lora_targets does not fit this base model: it has no layer {unknown[0]!r}.")
    if unknown:
        rank_zero_warn(f"model.lora_targets names {unknown}, which this base model does not have.")


def load_base(
    name: str,
    quantization: Quantization,
    dtype: torch.dtype,
    device: torch.device,
    trust_remote_code: bool = False,
) -> PreTrainedModel:
    require_cpu_or_card(device.type)
    config, options = load_config(name, trust_remote_code), {}
    if quantization == "nf4" and not getattr(config, "quantization_config", None):  # or it stays as stored
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=dtype,
        )
    with _locating("model.base_model", name) as source:
        model, report = model_class(config).from_pretrained(
            source,
            dtype=dtype,
            device_map={"": device},
            trust_remote_code=trust_remote_code,
            use_kernels=False,  # or a card gets kernels from the hub, some of which have no backward pass
            output_loading_info=True,
            **options,
        )
    if missing := sorted(report["missing_keys"]):
        raise UserError(
            f"model.base_model={name} lacks the weight {missing[0]}, which would be drawn at random."
        )
    model.generation_config = GenerationConfig()  # a model's own top-k or penalty must not shape rollouts
    for layer in model.modules():
        if isinstance(layer, bnb.nn.Linear4bit):
            # Or the first pass in eval mode repacks the weights into a form that passes no gradient.
            layer.support_avx512bf16_for_cpu = False
            layer.compute_dtype = dtype  # over that of a base which is stored in 4 bits
    return model


def remove_dropout(model: nn.Module) -> None:
    """Make train mode deterministic: checkpointing needs that mode, and noise would move the ratio."""
    for layer in model.modules():
        if isinstance(layer, nn.Dropout):
            layer.p = 0.0
        for holder in (layer, getattr(layer, "config", layer)):
            for name, value in list(vars(holder).items()):
                if isinstance(value, float) and re.search("drop|jitter", name):
                    setattr(holder, name, 0.0)


def save_tokenizer(
    tokenizer: PreTrainedTokenizerBase, folder: Path, changes: dict[str, Any] | None = None
) -> None:
    saved = copy.copy(tokenizer)
    vars(saved).update(changes or {})
    saved.save_pretrained(folder)
    if isinstance(saved.chat_template, str):  # Ollama reads a template only from here
        config = json.loads((file := Path(folder) / "tokenizer_config.json").read_bytes())
        file.write_text(json.dumps(config | {"chat_template": saved.chat_template}, indent=2) + "\n")
