"""Prints one table for each workload."""

import tempfile
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch
from jsonargparse import auto_cli

from benchmarks.shapes import model_source
from benchmarks.speed import limits, ours, peer
from benchmarks.speed.agreement import gap_in_float32, gradient_gap, require_same_update
from benchmarks.speed.meter import Cost
from benchmarks.training import DEVICE, in_new_process
from benchmarks.workloads import Workload
from modules.model.backbone import POLICY
from modules.model.loading import DTypeName, compute_dtype, load_config

PHASES = ("rollout", "score", "update")


def main(
    workloads: tuple[Literal["short", "long", "webshop"], ...] = ("short", "long", "webshop"),
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    dtype: DTypeName = "auto",
    catalogue: str = "small",
    layout: str = "compact",
    critics: tuple[int | None, ...] = (4,),
    micro_batch_tokens: int = 4096 if DEVICE.type == "cuda" else 768,
    dequantized_gib: float | None = None,
    trl_batch_sizes: tuple[Literal[1, 2, 4, 8, 16], ...] = (2, 4, 8, 16) if DEVICE.type == "cuda" else (1,),
) -> None:
    """Time rollout, scoring and update, of ours and of TRL's GRPOTrainer.

    Args:
        workloads: `short` has 5 turns and `long` 15. `webshop` has the pages that its expert visits.
        model: A base model, or one of the random ones in benchmarks/shapes.py.
        dtype: The arithmetic of both trainers.
        catalogue: WebShop's catalogue.
        layout: WebShop's layout.
        critics: The depths at which the default algorithm's critic is timed; null is all blocks.
        micro_batch_tokens: Our token budget.
        dequantized_gib: Our `model.dequantized_gib`.
        trl_batch_sizes: TRL's episodes a forward pass. It is timed with each, and its best time counts.
    """
    known = {
        "short": Workload(turns=5),
        "long": Workload(turns=15),
        "webshop": Workload(turns=10, reply=16, catalogue=catalogue, layout=layout),
    }
    if "webshop" in workloads:
        known["webshop"].data(None).options.env().close()  # a missing catalogue should fail now
    machine = torch.cuda.get_device_name() if DEVICE.type == "cuda" else f"{torch.get_num_threads()} threads"
    with tempfile.TemporaryDirectory() as folder:
        source = model_source(model, Path(folder))
        arithmetic = compute_dtype(dtype, DEVICE, load_config(source))
        print(f"{model} in {arithmetic}, on {machine}")
        iterations = 2 if DEVICE.type == "cuda" else 1  # the last counts; a GPU's first loads its kernels
        shared = (iterations, micro_batch_tokens, Path(folder) / "adapter", dequantized_gib)
        setups = {name: ours.Setup(source, arithmetic, known[name], *shared) for name in workloads}
        if arithmetic != torch.float32:
            gap = in_new_process(gap_in_float32, setups[workloads[0]])
            print(f"In float32, on two short episodes, the gradients differ by {gap:.2%} of their norm")
            require_same_update(gap)
        for name, setup in setups.items():
            print(f"\n{name}")
            compare(setup, critics, trl_batch_sizes)


def measured(run: Callable[..., Cost], setup: ours.Setup, *args: Any) -> Cost:
    """With the machine's speed just before and after, since a shared host's drifts."""
    before = limits.matmul_flop_rate(setup.dtype)
    cost = in_new_process(run, setup, *args)
    return replace(cost, flop_rate=(before + limits.matmul_flop_rate(setup.dtype)) / 2)


def mean_of(first: Cost, second: Cost) -> Cost:
    seconds = Counter({phase: (first.seconds[phase] + second.seconds[phase]) / 2 for phase in PHASES})
    peak, rate = max(first.peak_gib, second.peak_gib), (first.flop_rate + second.flop_rate) / 2
    return replace(first, seconds=seconds, peak_gib=peak, flop_rate=rate)


def compare(setup: ours.Setup, critics: tuple[int | None, ...], sizes: tuple[int, ...]) -> None:
    """Each of ours runs before TRL and again after it, so that a steady drift favours neither."""
    config = load_config(setup.model)
    depths = [0, *(depth or config.num_hidden_layers for depth in critics)]
    before = {depth: measured(ours.run, setup, depth) for depth in depths}
    grpo = before[0]
    lengths = [len(e.turns[-1].context_ids + e.turns[-1].reply_ids) for e in grpo.episodes]
    print(f"{len(lengths)} episodes of {min(lengths)} to {max(lengths)} tokens")
    theirs = {}
    for size in sizes:
        try:
            theirs[size] = measured(peer.run, setup, grpo.episodes, size)
        except torch.OutOfMemoryError:
            print(f"TRL runs out of memory at batch {size}")
    if not theirs:
        raise SystemExit("TRL needs smaller --trl_batch_sizes, or a smaller --model.")
    costs = {depth: mean_of(before[depth], measured(ours.run, setup, depth)) for depth in reversed(depths)}
    best = min(cost.seconds.total() for cost in theirs.values())
    least_gib = min(cost.peak_gib for cost in theirs.values())

    def report(name: str, cost: Cost, critic_layers: int = 0) -> None:
        total, episodes = cost.seconds.total(), cost.episodes or grpo.episodes
        phases = " + ".join(f"{cost.seconds[phase]:.1f}" for phase in PHASES)
        share = limits.base_flop(cost, config, critic_layers) / total / cost.flop_rate
        print(f"{name:<26}{phases} = {total:.1f} s, {best / total:.2f}× TRL's speed,", end=" ")
        print(f"{share:.0%} of {cost.flop_rate / 1e9:,.0f} GFLOP/s,", end=" ")
        print(f"peak {cost.peak_gib:.2f} GiB, {cost.peak_gib / least_gib:.2f}× TRL's")
        if DEVICE.type == "cuda":
            trained = limits.distinct_tokens(episodes, POLICY) / cost.seconds["update"]
            print(f"    {trained:,.0f} distinct tokens a second in the update")
        for (phase, adapter), tokens in cost.tokens.items():
            ratio = tokens / limits.distinct_tokens(episodes, adapter)
            print(f"    {phase}, {adapter} adapter: {tokens:,} tokens, {ratio:.2f}× the distinct ones")

    for size, cost in theirs.items():
        report(f"TRL's GRPO, batch {size}", cost)
    report("GRPO", costs[0])
    gap = max(gradient_gap(grpo, cost) for cost in theirs.values())
    print(f"    TRL's gradient differs from ours by {gap:.2%} of its norm")
    if setup.dtype == torch.float32:
        require_same_update(gap)
    for depth in depths[1:]:
        report(f"default, {depth}-block critic", costs[depth], depth)


if __name__ == "__main__":
    auto_cli(main, as_positional=False)
