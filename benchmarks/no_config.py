"""A run with no config, as in the README, on a task file that a 135M model sometimes gets right.

Replies are cut at 4 tokens, only to spare a CPU.
"""

import argparse
import json
import random
from functools import partial
from pathlib import Path

import envs
import recipe


def score(task: dict, messages: list[dict]) -> float:
    return float(messages[-1]["content"].strip().startswith(task["answer"]))


def write_tasks(path: Path) -> None:
    draws = random.Random(0)
    with path.open("w", encoding="utf-8") as file:
        for _ in range(2000):
            first, second = draws.sample(range(10, 100), 2)
            prompt = f"Which is larger, {first} or {second}?"
            print(json.dumps({"prompt": prompt, "answer": str(max(first, second))}), file=file)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, help="Ends the run sooner than the default does.")
    epochs = parser.parse_args().epochs
    Path("runs").mkdir(exist_ok=True)
    write_tasks(tasks := Path("runs/larger.jsonl"))
    recipe.fit(
        model={"base_model": "HuggingFaceTB/SmolLM2-135M-Instruct"},
        data={"env": partial(envs.Tasks, train=str(tasks), reward=score), "max_reply_tokens": 4},
        trainer={"max_epochs": epochs} if epochs else {},
    )
