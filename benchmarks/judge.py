"""How much of a true reward's gain does a poor judge give? On the vault, with a tiny model.

python -m benchmarks.judge
"""

import argparse
import contextlib
import io
import json
import random
import statistics
import warnings
from pathlib import Path
from typing import Any

import recipe
from examples.vault import Vault

CONFIG = Path(__file__).parents[1] / "examples" / "vault.yaml"
NOISE, FIRST_PLACE = 0.5, 0.5  # beside 1 for an open vault
GRPO = {"advantages.estimator": "grpo", "data.group_size": 8, "phases.critic_warmup_epochs": 0}


class SilentVault(Vault):
    """It pays nothing, and never says that it has opened."""

    def step(self, action: str) -> tuple[str, float, bool, bool, dict]:
        observation, _, terminated, truncated, _ = super().step(action)
        return observation, 0.0, terminated, truncated, {"success": False}


def stand_in(task: dict, conversations: list[list[dict]]) -> list[float]:
    """It knows only whether the vault opened, so it has no more to tell than the reward has."""
    draws, scores = random.Random(json.dumps(conversations)), []
    for messages in conversations:
        keys = [one["content"].strip() for one in messages if one["role"] == "assistant"]
        scores.append((keys == list(task["task"])) + draws.gauss(0, NOISE) + FIRST_PLACE * (not scores))
    return scores


ARMS: dict[str, dict[str, Any]] = {
    "reward, default": {},
    "reward, GRPO": GRPO,
    "judge alone": {"data.env": SilentVault, "data.judge": stand_in},
}


def success(checkpoint: Path) -> float:
    """By the true reward, on every test code."""
    options = {"data.env": Vault, "data.judge": None, "data.val_episodes": 800, "data.val_group_size": 16}
    return recipe.test(ckpt_path=checkpoint, **options).metrics[-1]["test/success"]


def measure(arm: str, seed: int, out: str) -> tuple[float, float, dict[str, float]]:
    """Success after SFT and at the end, and the last row of metrics."""
    trainer = {"default_root_dir": out, "enable_progress_bar": False}
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        run = recipe.fit(CONFIG, seed_everything=seed, trainer=trainer, **ARMS[arm])
        before, after = (success(run.folder / "checkpoints" / f"{name}.ckpt") for name in ("sft", "last"))
    return before, after, run.metrics[-1]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--out", default="runs/judge")
    arguments, gains = parser.parse_args(), {arm: list[float]() for arm in ARMS}
    for seed in arguments.seeds:
        for arm in ARMS:
            before, after, row = measure(arm, seed, arguments.out)
            gains[arm].append(after - before)
            judged = (
                f", {name} {row[name]:.1%}"
                for name in ("val/win_rate", "val/judge_order_disagreement")
                if name in row
            )
            print(f"seed {seed}, {arm}: {before:.1%} -> {after:.1%}{''.join(judged)}", flush=True)
    means = {arm: statistics.fmean(own) for arm, own in gains.items()}
    for arm, mean in means.items():
        print(
            f"{arm}: {100 * mean:+.1f} points. The judge's gain is {means['judge alone'] / mean:.0%} of it."
        )
