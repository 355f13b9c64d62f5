"""Whether two checkouts train to the same weights, with each of the seven algorithms and one seed."""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from jsonargparse import auto_cli

_TRAIN = """
import sys, torch
from recipe.cli import RecipeCLI, quieten_libraries
quieten_libraries()
weights = {}
for name in ("turn_ppo", "token_ppo", "mc_ppo", "reinforce", "grpo", "rloo", "gigpo"):
    configs = ["--config=configs/sokoban_tiny.yaml", f"--config=configs/algorithms/{name}.yaml"]
    weights[name] = RecipeCLI(["fit", *configs, *sys.argv[2:]]).model.state_dict()
torch.save(weights, sys.argv[1])
"""
_OPTIONS = (
    *("--trainer.max_epochs=6", "--trainer.accelerator=cpu", "--data.demos=200", "--data.val_episodes=0"),
    *("--data.episodes_per_epoch=32", "--data.minibatch_size=16", "--kl.target=0.01"),
)


def main(other: str) -> None:
    """Print the largest difference in any weight.

    Args:
        other: The checkout to compare this one with.
    """
    results = []
    with tempfile.TemporaryDirectory() as folder:
        for checkout in (Path(__file__).parents[1], Path(other)):
            command = [
                sys.executable,
                "-c",
                _TRAIN,
                f"{folder}/weights",
                f"--trainer.default_root_dir={folder}",
            ]
            subprocess.run([*command, *_OPTIONS], cwd=checkout, check=True, capture_output=True)
            results.append(torch.load(f"{folder}/weights"))
    for name, ours in results[0].items():
        gap = max(
            (ours[key].float() - weight.float()).abs().max() for key, weight in results[1][name].items()
        )
        moved = max(
            (ours[key] - ours[key.replace("policy", "reference", 1)]).abs().max()
            for key in ours
            if key.startswith("policy")
        )
        print(f"{name}: they differ by {gap:.2g}, where RL moved the policy by {moved:.2g}")


if __name__ == "__main__":
    auto_cli(main)
