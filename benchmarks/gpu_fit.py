"""Trains a random-initialised model of the WebShop recipe's shape with that recipe. Downloads nothing."""

import resource
import tempfile
import time
import warnings
from pathlib import Path

import torch
from jsonargparse import auto_cli

from benchmarks.shapes import model_source
from benchmarks.training import cap_card
from recipe import api
from recipe.config.given import Given

RECIPE = Path(__file__).parents[1] / "configs" / "webshop.yaml"
# One SFT epoch and one RL epoch.
OPTIONS = [
    "--trainer.max_epochs=2",
    "--phases.critic_warmup_epochs=0",
    "--data.env=benchmarks.workloads.GuidedShop",
    "--data.env.catalogue=builtin",
    "--data.env.layout=official",
    "--data.demos=16",
    "--data.episodes_per_epoch=16",
    "--data.val_episodes=0",
    "--data.max_turns=5",
    "--data.max_reply_tokens=24",
]


def main(
    small: bool = False,
    model: str = "qwen3-1.7b-shape",
    card_gib: float | None = None,
    options: tuple[str, ...] = (),
) -> None:
    """Time one SFT epoch and one RL epoch, and report the peak memory.

    Args:
        small: Shrinks the model, so that the script can be tried without a GPU.
        model: A base model, or one of the random ones in benchmarks/shapes.py.
        card_gib: Caps the GPU, so that the run sizes itself, and fails, as on a card of this size.
        options: More options of `fit`, such as `[model.dtype=float16]`.
    """
    gpu = torch.cuda.is_available()
    if not gpu and (card_gib or not small):
        raise SystemExit("There is no CUDA GPU. --small=true tries this script on a CPU.")
    started = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        source = model_source("small-shape" if small else model, Path(folder))
        if card_gib:
            cap_card(card_gib)
        own = [f"model.base_model={source}", f"trainer.default_root_dir={folder}", *options]
        warnings.filterwarnings("error", "Decoding goes on without")  # its kernel, or its graphs
        warnings.filterwarnings("error", "The GPU ran out of memory")  # what `auto` chose must fit
        given = Given((f"--config={RECIPE}", *OPTIONS, *(f"--{one}" for one in own)))
        run = api.run(api.configure("fit", given))
    rows = run.metrics
    for row in rows:
        times = (f"{name} {seconds:.1f} s" for name, seconds in row.items() if name.startswith("time/"))
        print(f"epoch {row['epoch']}: {', '.join(times)}")
    for row in rows[1:]:
        tokens = row["train/episodes_played"] * row["train/turns"] * row["train/reply_tokens"]
        print(
            f"the rollout drew {tokens / row['time/rollout']:.0f} tokens a second, with its prompts to read"
        )
        print(f"its log-probs were {row.get('policy/sampler_gap', 0):.2g} nats a token from the trainer's")
    print(f"in all: {time.perf_counter() - started:.0f} s")
    print(f"peak host memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} GiB")
    if gpu:
        allocated, reserved = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
        print(f"{torch.cuda.get_device_name()}: peak {allocated / 2**30:.1f} GiB allocated,", end=" ")
        print(f"{reserved / 2**30:.1f} GiB reserved")
    if reason := run.agent.backbone.why_plain:
        raise SystemExit(f"The model left the fast path, because {reason}.")
    for part in ("sft", "policy", "critic"):
        if not any(f"{part}/grad_norm" in row for row in rows):
            raise SystemExit(f"No {part} gradient was finite.")


if __name__ == "__main__":
    auto_cli(main, as_positional=False)
