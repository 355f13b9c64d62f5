"""WebShop's speed, memory, expert return and token counts. See docs/tasks/webshop.md for the commands."""

import itertools
import json
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

from jsonargparse import auto_cli

from envs import WebShop
from envs.base import FIRST_TEST_SEED, Split
from envs.webshop.instruction import read_instruction

LAYOUTS: tuple[Literal["official", "compact"], ...] = ("official", "compact")
RANDOM_SEEDS = 10**12  # beyond every split's size, seeds go evenly round its products


class Played(NamedTuple):
    observations: list[str]
    """One for each action; the last page, which nothing answers, is left out."""
    actions: list[str]
    reward: float


def play(env: WebShop, split: Split, seeds: range) -> Iterator[Played]:
    for seed in seeds:
        observation, _ = env.reset(seed=seed, options={"split": split})
        observations, actions, reward, done = [], [], 0.0, False
        while not done:
            observations.append(observation)
            actions.append(env.expert())
            observation, reward, done, _, _ = env.step(actions[-1])
        yield Played(observations, actions, reward)


def speed(catalogue: str = "builtin", episodes: int = 2000, cache_dir: str | None = None) -> None:
    """Time the start and expert play. The steps' time includes resets and the expert's own work."""
    started = time.perf_counter()
    WebShop(catalogue, cache_dir=cache_dir).reset(seed=0)
    print(f"start, with imports: {time.perf_counter() - started:.2f} s")
    started = time.perf_counter()
    for _ in range(256):
        WebShop(catalogue, cache_dir=cache_dir)
    print(f"each further instance: {(time.perf_counter() - started) / 256 * 1e6:.0f} µs")
    for layout in LAYOUTS:
        env = WebShop(catalogue, layout, cache_dir=cache_dir)
        started = time.perf_counter()
        played = play(env, "train", range(RANDOM_SEEDS, RANDOM_SEEDS + episodes))
        steps = sum(len(episode.actions) for episode in played)
        print(f"{layout}: {steps / (time.perf_counter() - started):,.0f} steps/s")
    print(f"peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:,.0f} MiB")


def scale(products: int = 100_000) -> None:
    """Index a generated catalogue whose records are as large as the full one's, then play on it."""
    with tempfile.TemporaryDirectory() as folder:
        write_catalogue(Path(folder), products)
        arguments = [f"--catalogue={folder}", f"--cache_dir={folder}", "--episodes=200"]
        for process in ("First process, which builds the index", "Second process"):
            print(process, flush=True)
            subprocess.run([sys.executable, __file__, "speed", *arguments], check=True)
        for path in sorted([*Path(folder).glob("*.json"), *Path(folder).glob("*.sqlite")]):
            print(f"{path.name}: {path.stat().st_size / 1e6:,.0f} MB")


def write_catalogue(folder: Path, count: int) -> None:
    from envs.webshop.builtin import generate_products
    from envs.webshop.files import FULL_FILES

    # The builtin shop's few words would flatter the index, so add a long tail that follows Zipf's law.
    rng = random.Random(0)
    weights = list(itertools.accumulate(1 / rank for rank in range(1, 500_000)))
    with (folder / FULL_FILES[0]).open("w") as products, (folder / FULL_FILES[1]).open("w") as attributes:
        for number, (record, entry) in enumerate(generate_products(count)):
            words = rng.choices(range(len(weights)), cum_weights=weights, k=100)
            record["full_description"] += "".join(f" w{word}" for word in words)
            record["small_description"].append("A bullet that is stored but not searched. " * 20)
            record["product_information"] = "A field that is never read. " * 94
            products.write(("," if number else "[") + json.dumps(record))
            attributes.write(("," if number else "{") + f'"{record["asin"]}": {json.dumps(entry)}')
        products.write("]")
        attributes.write("}")


def expert(catalogue: str = "builtin", split: Split = "test", episodes: int = 1000) -> None:
    """The expert's results, with every product of the split weighted equally."""
    for layout in LAYOUTS:
        played = list(play(WebShop(catalogue, layout), split, range(RANDOM_SEEDS, RANDOM_SEEDS + episodes)))
        print(
            f"{layout}: return {statistics.mean(e.reward for e in played):.3f},",
            f"success {statistics.mean(e.reward == 1 for e in played):.1%},",
            f"turns {summary([len(e.actions) for e in played])}",
        )


def tokens(
    catalogue: str = "builtin", tokenizer: str = "HuggingFaceTB/SmolLM2-135M-Instruct", episodes: int = 1000
) -> None:
    """Token counts of the expert's training episodes."""
    from transformers import AutoTokenizer

    encoder = AutoTokenizer.from_pretrained(tokenizer)
    for layout in LAYOUTS:
        env = WebShop(catalogue, layout)
        counts = defaultdict(list)
        for episode in play(env, "train", range(RANDOM_SEEDS, RANDOM_SEEDS + episodes)):
            messages = [{"role": "system", "content": env.system_prompt}]
            for observation, action in zip(episode.observations, episode.actions, strict=True):
                messages += [
                    {"role": "user", "content": observation},
                    {"role": "assistant", "content": action},
                ]
                counts[page_type(observation)].append(len(encoder.tokenize(observation)))
                counts[f"{action.partition('[')[0]} action"].append(len(encoder.tokenize(action)))
            counts["episode, pages and actions only"].append(
                sum(len(encoder.tokenize(text)) for text in episode.observations + episode.actions)
            )
            chat = encoder.apply_chat_template(messages, tokenize=False)
            counts["episode, with system prompt and chat template"].append(len(encoder.tokenize(chat)))
        print(f"{layout}\n  system prompt: {len(encoder.tokenize(env.system_prompt))}")
        for name, values in counts.items():
            print(f"  {name}: {summary(values)}")


def baselines(
    catalogue: str = "builtin", split: Split = "test", goals: int = 500, max_turns: int = 10
) -> None:
    """The expert and two scripts, in the compact layout, on the goals that the trainer plays."""
    env, first = WebShop(catalogue, "compact"), FIRST_TEST_SEED if split == "test" else 0

    def script(instruction: str, chooses: bool) -> list[str]:
        wanted = read_instruction(instruction).options.values() if chooses else ()
        return [env.expert(), *(f"click[{label}]" for label in ("1", *wanted, "buy now"))]

    players: dict[str, Callable[[str], Iterable[str]]] = {
        "the expert": lambda _: iter(env.expert, None),
        "its search, the first result, buy": partial(script, chooses=False),
        "the same, with the wanted options": partial(script, chooses=True),
    }
    for name, actions in players.items():
        rewards: dict[str, float] = {}
        for seed in range(first, first + 99 * goals):  # seeds may repeat a goal
            if len(rewards) == goals:
                break
            instruction, info = env.reset(seed=seed, options={"split": split})
            for action in itertools.islice(actions(instruction), max_turns):
                _, rewards[info["task"]], bought, _, _ = env.step(action)
                if bought:
                    break
        mean, success = statistics.mean(rewards.values()), list(rewards.values()).count(1) / len(rewards)
        print(f"{name}: return {mean:.3f}, success {success:.1%}, {len(rewards)} goals")


def page_type(observation: str) -> str:
    if "(Total results: " in observation or observation.startswith("[1]"):
        return "results page"
    if "buy now" in observation.lower():
        return "item page"
    return "start page" if "Find me" in observation else "feedback or more values"


def summary(values: list[int]) -> str:
    p95 = sorted(values)[int(0.95 * len(values))]
    return f"mean {statistics.mean(values):.1f}, p95 {p95}, max {max(values)}"


if __name__ == "__main__":
    auto_cli([speed, scale, expert, baselines, tokens], as_positional=False)
