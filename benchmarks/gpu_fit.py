"""Trains a random-initialised model of Qwen2.5-3B's shape with the WebShop recipe. Downloads nothing."""

import resource
import tempfile
import time
from pathlib import Path

import torch
from jsonargparse import auto_cli

from benchmarks.shapes import model_source
from recipe.callbacks import RunFolder
from recipe.cli import RecipeCLI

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


def main(small: bool = False) -> None:
    """Time one SFT epoch and one RL epoch, and report the peak memory.

    Args:
        small: Shrinks the model, so that the script can be tried without a GPU.
    """
    gpu = torch.cuda.is_available()
    if not gpu and not small:
        raise SystemExit("There is no CUDA GPU. --small=true tries this script on a CPU.")
    started = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        model = model_source("small-shape" if small else "qwen2.5-3b-shape", Path(folder))
        places = [f"--model.base_model={model}", f"--trainer.default_root_dir={folder}"]
        trainer = RecipeCLI(["fit", f"--config={RECIPE}", *OPTIONS, *places]).trainer
    rows = next(callback for callback in trainer.callbacks if isinstance(callback, RunFolder)).rows
    for row in rows:
        times = (f"{name} {seconds:.1f} s" for name, seconds in row.items() if name.startswith("time/"))
        print(f"epoch {row['epoch']}: {', '.join(times)}")
    for row in rows[1:]:
        tokens = row["train/episodes_played"] * row["train/turns"] * row["train/reply_tokens"]
        print(
            f"the rollout drew {tokens / row['time/rollout']:.0f} tokens a second, with its prompts to read"
        )
    print(f"in all: {time.perf_counter() - started:.0f} s")
    print(f"peak host memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} GiB")
    if gpu:
        allocated, reserved = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
        print(f"{torch.cuda.get_device_name()}: peak {allocated / 2**30:.1f} GiB allocated,", end=" ")
        print(f"{reserved / 2**30:.1f} GiB reserved")
    for part in ("sft", "policy", "critic"):
        if not any(f"{part}/grad_norm" in row for row in rows):
            raise SystemExit(f"No {part} gradient was finite.")


if __name__ == "__main__":
    auto_cli(main, as_positional=False)
