"""The SQL example's rollouts as `envs.Tasks` and as `envs.Program`, in turns, with one policy."""

import statistics
import time
from contextlib import closing
from functools import partial

from jsonargparse import auto_cli

from datamodules.playing.collector import collect
from datamodules.playing.policy import PolicyPlayer
from datamodules.tasks.strategy import Epoch
from envs import Program
from recipe import api
from recipe.config.given import Given


def main(run: str, rounds: int = 3) -> None:
    """From the example's folder. Each way's first round starts its workers, and counts.

    Args:
        run: A run of `sql.yaml`.
        rounds: Epochs' worth of episodes.
    """
    with api.opened("own_agent", run, Given()) as setup:
        setup.load_weights()
        data, options = setup.data, setup.data.options
        program = partial(Program, "agent.solve", "train.jsonl", "val.jsonl", "test.jsonl", "question")
        pools = {"Tasks": data.playground.train_pool, "Program": options.pool(program)}
        groups = options.episodes_per_epoch // options.episodes_a_task
        epoch = Epoch(0, "rl", groups, options.episodes_a_task, 0, 0, lambda tasks: [])
        settings = data.playground.sampling_settings(options.temperature)
        seconds = {name: [] for name in pools}
        with closing(pools["Program"]):
            for pool in pools.values():
                pool.traits()
            for number in range(rounds):
                tasks, replies = epoch.new_tasks(), []
                for name in sorted(pools, reverse=bool(number % 2)):
                    started = time.perf_counter()
                    episodes = collect(
                        tasks,
                        pools[name],
                        setup.rules,
                        PolicyPlayer(setup.agent.sampler, settings),
                        data.playground.pacing,
                    )
                    seconds[name].append(time.perf_counter() - started)
                    replies.append([[turn.reply_ids for turn in episode.turns] for episode in episodes])
                same = statistics.fmean(one == other for one, other in zip(*replies, strict=True))
                times = ", ".join(f"{name} {each[-1]:.1f} s" for name, each in seconds.items())
                print(f"{times}; {same:.0%} of the episodes have the same replies", flush=True)
    print(f"Program takes {sum(seconds['Program']) / sum(seconds['Tasks']):.2f} times as long")


if __name__ == "__main__":
    auto_cli(main)
