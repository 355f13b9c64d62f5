"""The checkpoint's format, and the checks that a checkpoint belongs to this model."""

import pickle
import random
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor
from transformers import PreTrainedModel

from datamodules.episode import IMITATION
from envs.errors import UserError

CHECKPOINT_FORMAT = 1
CRITIC_SHAPE = (
    "a critic (advantages.estimator)",
    "model.critic_layers",
    "model.critic_memory",
    "model.critic",
)
_UNREADABLE = (
    OSError,
    RuntimeError,
    EOFError,
    LookupError,
    ValueError,
    pickle.UnpicklingError,
    zipfile.BadZipFile,
)


def check_file(path: Path) -> dict[str, Any]:
    """Fail before the base model loads, if `path` cannot be a checkpoint. Returns it without its data."""
    if not path.is_file():
        raise UserError(f"ckpt_path={path} is not a file. A run's checkpoint is checkpoints/last.ckpt.")
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch writes a checksum for each tensor, and never reads it
                raise zipfile.BadZipFile
        checkpoint = torch.load(path, map_location="meta", weights_only=True)
    except _UNREADABLE as error:
        previous = path.with_name("previous.ckpt")
        spare = f" The epoch before it is {previous}." * (path.name == "last.ckpt" and previous.is_file())
        raise UserError(f"ckpt_path={path} is damaged, or is not a checkpoint.{spare}") from error
    check_format(checkpoint if isinstance(checkpoint, dict) else {})
    return checkpoint


def check_format(checkpoint: Mapping[str, Any]) -> None:
    found = checkpoint.get("format")
    if found is None:
        raise UserError("ckpt_path is not a checkpoint of this recipe.")
    if found > CHECKPOINT_FORMAT:
        raise UserError(
            f"ckpt_path has format {found}; this release reads up to {CHECKPOINT_FORMAT}. Upgrade it."
        )


@torch.no_grad()
def restore(weights: Mapping[str, Tensor], saved: Mapping[str, Tensor]) -> None:
    """Copy `saved` into `weights`, all or nothing."""
    for name in sorted(weights.keys() | saved.keys()):
        if name not in saved:
            problem = f"it lacks {name}"
        elif name not in weights:
            problem = f"this model has no {name}"
        elif saved[name].shape != weights[name].shape:
            problem = f"{name} is {tuple(saved[name].shape)} there and {tuple(weights[name].shape)} here"
        else:
            continue
        raise UserError(f"ckpt_path does not fit this model: {problem}. Use the config.yaml of its run.")
    for name, weight in weights.items():
        weight.copy_(saved[name])


def check_origin(checkpoint: Mapping[str, Any], base_model: str, shape: Mapping[str, Any]) -> None:
    """`shape` holds the options that decide what the saved weights mean. Older checkpoints record none."""
    saved = checkpoint.get("shape", {})
    if saved.get("architecture", shape["architecture"]) != shape["architecture"]:
        raise _another_base(checkpoint, base_model)
    for option in shape:
        if option in CRITIC_SHAPE and checkpoint["phase"] in IMITATION:
            continue  # see `change_critic`
        if saved.get(option, shape[option]) != shape[option]:
            raise UserError(
                f"ckpt_path was trained with {option}={saved[option]}, and this run has {shape[option]}. Use "
                "the config.yaml of its run, or start a new run from its adapter with model.adapter."
            )


def change_critic(checkpoint: dict[str, Any], shape: Mapping[str, Any], own: Mapping[str, Tensor]) -> None:
    """No critic learns in imitation, so such a checkpoint can take this run's in place of its own."""
    saved = checkpoint.get("shape", shape)
    if checkpoint["phase"] in IMITATION and any(
        saved.get(option) != shape[option] for option in CRITIC_SHAPE
    ):
        trained = {
            name: weight
            for name, weight in checkpoint["state_dict"].items()
            if name.startswith(("policy.", "reference."))
        }
        checkpoint["state_dict"] = {**own, **trained}
        del checkpoint.get("optimizer_states", [])[1:]


def change_fit(checkpoint: dict[str, Any], own: Mapping[str, Tensor]) -> None:
    """One estimator's trained critic serves another, with or without the linear fit, which soon relearns."""
    saved, fit = checkpoint["state_dict"], {"value_head.fit_weights", "value_head.fit_evidence"}
    kept = {name: weight for name, weight in saved.items() if name in own or name not in fit}
    checkpoint["state_dict"] = kept | {name: own[name] for name in fit & own.keys() - saved.keys()}


def drop_adapters_outside(checkpoint: dict[str, Any], decoder: str, own: Mapping[str, Tensor]) -> None:
    """Release 0.1 put adapters on a vision tower too. No text reached them, so they learnt nothing."""
    saved = checkpoint["state_dict"]
    idle = {name for name in saved.keys() - own.keys() if ".lora_" in name and f".{decoder}." not in name}
    if not idle:
        return
    trained_by = (("policy.",), ("critic.", "value_head.linear."))
    for optimizer, roles in zip(checkpoint.get("optimizer_states", ()), trained_by, strict=False):
        names = [name for name in saved if name.startswith(roles)]  # in the optimiser's own order
        kept = [index for index, name in enumerate(names) if name not in idle]
        moments = optimizer["state"]
        optimizer["state"] = {new: moments[old] for new, old in enumerate(kept) if old in moments}
        optimizer["param_groups"][0]["params"] = list(range(len(kept)))
    checkpoint["state_dict"] = {name: weight for name, weight in saved.items() if name not in idle}


def fingerprint(model: PreTrainedModel) -> Tensor:
    """Weights that are never quantised, and that further training of the base would change."""
    embeddings = model.get_input_embeddings().weight.detach().flatten()  # type: ignore[operator]
    return embeddings[:: max(1, len(embeddings) // 1021)].float().cpu().clone()


def check_base(checkpoint: Mapping[str, Any], base_model: str, model: PreTrainedModel) -> None:
    """A base may have moved or been renamed, so its weights decide."""
    saved, ours = checkpoint.get("base_fingerprint"), fingerprint(model)
    if saved is None:
        if Path(checkpoint["base_model"]).name != Path(base_model).name:
            rank_zero_warn(f"ckpt_path was trained on {checkpoint['base_model']}, not on {base_model}.")
    elif saved.shape != ours.shape or not torch.allclose(saved.cpu(), ours, rtol=2**-7, atol=1e-6):
        raise _another_base(checkpoint, base_model)  # the tolerance is bfloat16's rounding


def random_state() -> dict[str, Any]:
    """The run's own draws follow from its seed. These serve users' environments and callbacks."""
    kind, keys, *rest = np.random.get_state()
    numpy_state = (kind, np.asarray(keys).tolist(), *rest)
    return {"torch_rng": torch.get_rng_state(), "python_rng": random.getstate(), "numpy_rng": numpy_state}


def restore_random_state(checkpoint: Mapping[str, Any]) -> None:
    torch.set_rng_state(checkpoint["torch_rng"])
    if "python_rng" in checkpoint:
        random.setstate(checkpoint["python_rng"])
        np.random.set_state(checkpoint["numpy_rng"])


def _another_base(checkpoint: Mapping[str, Any], base_model: str) -> UserError:
    return UserError(
        f"ckpt_path was trained on {checkpoint['base_model']}, and model.base_model={base_model} has other "
        "weights."
    )
