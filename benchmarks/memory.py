"""Turn-PPO's peak memory, estimated and measured. docs/results.md has the commands."""

import tempfile
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from jsonargparse import auto_cli

from benchmarks.shapes import SHAPES, config_of, model_source
from benchmarks.tensor_peak import TensorPeak
from benchmarks.training import DEVICE, cap_card, in_new_process, peak_bytes, train
from benchmarks.workloads import FixedLengthSampler, Workload
from modules import Agent
from modules.memory.estimate import GIB, estimate_memory
from modules.model.loading import DTypeName, load_config


def make_agent(model: str, context: int, **options: Any) -> Agent:
    """LoRA rank 16 on NF4, with a critic of full depth."""
    usual = {"micro_batch_tokens": context, "activation_checkpointing": True, "dequantized_gib": 0.0}
    return Agent(model, **usual | {"sampler": FixedLengthSampler()} | options)


def filling(context: int) -> Workload:
    """Two episodes, each of which fills the context."""
    opening = context // 4
    return Workload(2, opening, context - opening - 8, reply=4, tasks=1, group_size=2)


def branching(context: int) -> Workload:
    """Eight episodes with a long opening in common. They fill one pack, and copy the most keys."""
    branch, reply = context // 32, context // 256
    return Workload(2, context - 8 * branch, branch - 2 * reply, reply, tasks=1, group_size=8)


def crowded(context: int) -> Workload:
    """Thirty-two short episodes in play, for which the cache takes what the card has left."""
    return Workload(2, context // 16, context // 64, reply=16, tasks=4, group_size=8)


def measured_and_estimated(
    agent: Agent, workload: Workload, context: int, card_gib: float | None = None
) -> tuple[int, int]:
    peak = TensorPeak()
    data = workload.data(agent.tokenizer, max_context_tokens=context)  # which sizes the cache
    # The optimisers' state is there only in the second epoch.
    train(agent, data, grpo=False, epochs=2, callbacks=[peak])
    config, sizes = load_config(agent.options.base_model), (context, workload.episodes)
    parts = estimate_memory(config, agent.options, agent.has_critic, *sizes, DEVICE, card_gib)
    return peak.bytes, parts.peak


def estimate(
    model: str = "qwen2.5-3b-shape", context: int = 4096, parallel_episodes: int = 32, card_gib: float = 12
) -> None:
    """For a GPU in 16-bit arithmetic, whose size bounds the cache. It loads no weights."""
    config = config_of(model) if model in SHAPES else load_config(model)
    agent = make_agent(model, context, dtype="bfloat16")
    parts = estimate_memory(
        config, agent.options, agent.has_critic, context, parallel_episodes, torch.device("cuda"), card_gib
    )
    named = {**asdict(parts), "peak": parts.peak}
    print(f"{model}, in GiB:", ", ".join(f"{name} {size / GIB:.2f}" for name, size in named.items()))


def measure(
    model: str = "qwen2.5-3b-shape",
    context: int = 4096,
    dtype: DTypeName = "auto",
    checkpointing: bool = True,
    card_gib: float | None = None,
    auto: bool = False,
) -> None:
    """Train for two epochs, and print the tensors' peak beside the estimate.

    Args:
        model: A base model, or one of the random ones in benchmarks/shapes.py.
        context: The limit on an episode, and on a pack.
        dtype: `model.dtype`.
        checkpointing: `model.activation_checkpointing`.
        card_gib: Caps a GPU, so that the run fails where it would on a card of this size.
        auto: The run sizes its passes and its checkpointing itself, as the task configs do. The estimate is
            then the least that it takes, and it fails only if what it chose does not fit.
    """
    if card_gib and DEVICE.type != "cuda":
        raise SystemExit("--card_gib needs a CUDA GPU.")
    with tempfile.TemporaryDirectory() as folder:
        source = model_source(model, Path(folder))
        for shape in (filling, branching, crowded):
            options: dict[str, Any] = {"dtype": dtype, "activation_checkpointing": checkpointing}
            if auto:
                options |= {"activation_checkpointing": "auto", "micro_batch_tokens": "auto"}
            measured, estimated, reserved = in_new_process(
                _capped, source, options, shape(context), context, card_gib
            )
            print(
                f"{model}, {shape.__name__}: {measured / GIB:.2f} GiB, estimated {estimated / GIB:.2f} GiB"
                + " or more" * auto
                + f", {reserved / GIB:.2f} GiB with the allocator's gaps" * bool(reserved)
            )
            if measured > 1.05 * estimated and not auto:
                raise SystemExit("The estimate is too low.")


def _capped(
    model: str, options: dict[str, Any], workload: Workload, context: int, card_gib: float | None
) -> tuple[int, int, int]:
    if card_gib:
        cap_card(card_gib)
    warnings.filterwarnings("error", "The GPU ran out of memory")  # going on smaller would hide a wrong plan
    peaks = measured_and_estimated(make_agent(model, context, **options), workload, context, card_gib)
    return *peaks, torch.cuda.max_memory_reserved()


def growth(model: str = "small-shape", episodes: tuple[int, ...] = (16, 160)) -> None:
    """The whole process's peak, or a GPU's, for one epoch of the short workload in one minibatch."""
    with tempfile.TemporaryDirectory() as folder:
        source = model_source(model, Path(folder))
        peaks = [in_new_process(_process_peak, source, count) for count in episodes]
    for count, peak in zip(episodes, peaks, strict=True):
        print(f"{count} episodes: {peak / GIB:.2f} GiB, {peak / peaks[0] - 1:+.1%}")


def _process_peak(model: str, episodes: int) -> int:
    agent = make_agent(model, 2048, activation_checkpointing=False)
    data = Workload(turns=5, tasks=episodes // 8).data(agent.tokenizer, parallel_episodes=16)
    train(agent, data, grpo=False, epochs=1, callbacks=[])
    return peak_bytes()


if __name__ == "__main__":
    auto_cli([estimate, measure, growth], as_positional=False)
