"""Fits the options to this machine."""

import platform
import textwrap
from dataclasses import replace
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_only, rank_zero_warn

from envs.errors import UserError
from modules.model.loading import require_cpu_or_card
from recipe.config.card import refuse_unusable_card
from recipe.config.cpu_overlay import with_cpu_overlays
from recipe.config.given import Given

DTYPE_OF_PRECISION = {"bf16": "bfloat16", "16": "float16", "32": "float32"}


def on_this_machine(given: Given) -> Given:
    """A card that cannot be used is refused. With none, the CPU overlays apply, and each says so."""
    printing_config = any(arg.startswith("--print_config") for arg in given.args)
    only_reads_options = printing_config or "--help" in given.args or "-h" in given.args
    if not only_reads_options and platform.system() == "Windows":
        raise UserError(
            "This trainer needs processes and signals that Windows lacks. Run it in WSL, which "
            "can use the card too: `wsl --install` sets it up."
        )
    wants_card = not only_reads_options and given.first_look().get("trainer.accelerator") != "cpu"
    if wants_card:
        refuse_unusable_card()
    if torch.cuda.is_available():
        return given
    args, notices = with_cpu_overlays(list(given.args))
    if wants_card and torch.backends.mps.is_available():
        notices.insert(0, "This trainer cannot use a Mac's GPU, so it runs on the CPU.")
    for notice in notices:
        rank_zero_only(print)(textwrap.indent(notice, "# " if printing_config else ""), flush=True)
    return replace(given, args=tuple(args))


def settle_hardware(options: Any) -> None:
    trainer = options.trainer
    if isinstance(trainer.accelerator, str) and trainer.accelerator not in ("auto", "gpu"):
        require_cpu_or_card(trainer.accelerator)
    if not torch.cuda.is_available():
        if trainer.accelerator in ("gpu", "cuda"):
            raise UserError(
                f"trainer.accelerator={trainer.accelerator} was asked for, but there is no CUDA GPU."
            )
        if trainer.accelerator == "auto":
            trainer.accelerator = "cpu"
    elif trainer.accelerator != "cpu":
        _settle_sampler(options.model)
    if trainer.precision is not None:
        # Lightning's precision plugins would also round the adapters, and skip rollouts.
        dtype = DTYPE_OF_PRECISION.get(str(trainer.precision).partition("-")[0])
        if dtype is None or options.model.dtype not in ("auto", dtype):
            raise UserError(
                f"trainer.precision={trainer.precision} cannot be used here. Set only model.dtype."
            )
        options.model.dtype, trainer.precision = dtype, None


def _settle_sampler(model: Any) -> None:
    if getattr(model.sampler, "class_path", None) != "modules.VLLMSampler" or model.quantization != "nf4":
        return
    engine_args = model.sampler.get("init_args.engine_args") or {}
    if "quantization" not in engine_args and not torch.cuda.is_bf16_supported(including_emulation=False):
        rank_zero_warn(
            f"vLLM multiplies NF4 weights in bfloat16, which the {torch.cuda.get_device_name()} can only "
            "emulate, so this run uses modules.LocalSampler. With model.quantization=none it would use vLLM."
        )
        model.sampler = None
