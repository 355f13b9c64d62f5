"""Several runs in one launch of the ranks, since starting them costs more than a run does.

`python -m tests.support.two_ranks FILE` reads the runs' arguments from FILE, and saves beside it what each
rank saw.
"""

import json
import os
import sys
import time
from pathlib import Path

import torch
from lightning.pytorch import Callback

from envs.errors import UserError
from tests.support.envs import Doors, Walk
from tests.support.runs import Run


class Uneven(Doors):
    """Episodes take from one to four turns. It notes which seeds this process has played."""

    played = set()  # noqa: RUF012

    def __init__(self, fails_on_rank=None, refuses_on_rank=None, notes=None):
        super().__init__()
        self.notes = notes
        self.fails, self.refuses = (
            os.environ.get("LOCAL_RANK") == str(r) for r in (fails_on_rank, refuses_on_rank)
        )

    def reset(self, seed=None, options=None):
        if self.fails:
            raise OSError("this rank's environment is broken")
        if self.refuses and options["split"] == "train":
            raise UserError("no licence on this rank")
        self.seed, self.delay = seed, seed % 4
        return super().reset(seed, options)

    def close(self):
        if self.notes and not self.refuses:
            time.sleep(1.5)  # four of them outlast Lightning's look at the other rank
            (Path(self.notes) / f"closed-{id(self)}").touch()

    def step(self, action):
        self.played.add(self.seed)
        observation, reward, *rest = super().step(action)
        return observation, reward + sum(map(ord, action)) % 5 / 10, *rest


class NotedWalk(Walk):
    def reset(self, seed=None, options=None):
        self.seed = seed
        return super().reset(seed, options)

    def step(self, action):
        Uneven.played.add(self.seed)
        return super().step(action)


class Gradients(Callback):
    def __init__(self):
        self.steps = []

    def on_before_optimizer_step(self, trainer, pl_module, optimizer):
        self.steps.append(torch.cat([w.grad.flatten() for w in optimizer.param_groups[0]["params"]]))


def outcome(args):
    Uneven.played.clear()
    run = Run([*args, "--trainer.callbacks=tests.support.two_ranks.Gradients"])
    return {
        "path": str(run.path),
        "weights": run.agent.state_dict(),
        "gradients": run.callback(Gradients).steps,
        "played": sorted(Uneven.played),
    }


def main(file):
    outcomes = {}
    for name, args in json.loads(file.read_text()).items():
        folders = {f"<{earlier}>": seen["path"] for earlier, seen in outcomes.items()}
        for placeholder, folder in folders.items():
            args = [arg.replace(placeholder, folder) for arg in args]
        outcomes[name] = outcome(args)
    torch.save(outcomes, file.with_name(f"rank-{os.environ['RANK']}.pt"))


if __name__ == "__main__":
    from tests.support import two_ranks  # the classes that the options name are this module's

    two_ranks.main(Path(sys.argv[1]))
