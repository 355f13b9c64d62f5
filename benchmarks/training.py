"""Runs RL epochs of the real Agent, DataModule and callbacks, with no run folder."""

from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any, TypeVar

import torch
from lightning.pytorch import Callback, Trainer

from datamodules import RolloutDataModule
from modules import Agent
from modules.memory.estimate import CUDA_CONTEXT_GIB, GIB
from recipe.api import quieten_libraries
from recipe.callbacks import KL, Advantages, Phases

Result = TypeVar("Result")

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def train(
    agent: Agent,
    data: RolloutDataModule,
    grpo: bool,
    epochs: int,
    callbacks: Sequence[Callback],
    kl_coef: float = 0.01,
) -> None:
    quieten_libraries()
    algorithm = [
        KL(kl_coef, placement="loss" if grpo else "reward"),
        Advantages("grpo") if grpo else Advantages(),
    ]
    trainer = Trainer(
        accelerator=DEVICE.type,
        devices=1,
        max_epochs=epochs,
        callbacks=[Phases(), *algorithm, *callbacks],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(agent, data)


def cap_card(card_gib: float) -> None:
    """From now on this process has a card of that size, less CUDA's share, and sizes itself for it."""
    allowed = int((card_gib - CUDA_CONTEXT_GIB) * GIB)
    free, total = torch.cuda.mem_get_info()
    if allowed < free + torch.cuda.memory_reserved():
        torch.cuda.set_per_process_memory_fraction(allowed / total)
        # The driver knows nothing of the allocator's limit.
        torch.cuda.mem_get_info = lambda *_: (allowed - torch.cuda.memory_reserved(), total)


def peak_bytes() -> int:
    """A GPU's tensors, or this whole process. `ru_maxrss` would count the parent's peak too."""
    if DEVICE.type == "cuda":
        return torch.cuda.max_memory_allocated()
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


def in_new_process(function: Callable[..., Result], *args: Any) -> Result:
    """So that no run inherits another's memory or caches."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *args).result()
