"""Runs of the command line in a forked process, which something stops at a chosen moment."""

import multiprocessing
import os
import random
import signal
import sys
from pathlib import Path

import numpy as np

from recipe.cli import main
from tests.support.envs import Doors


class Restless(Doors):
    """Draws from the global generators, so a resume must restore those too."""

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward + (random.random() + np.random.rand()) / 10, *rest


def at_call(owner, name, number, action, counts=lambda *args: True):
    """Do `action` just before the `number`th call of a method, of those that `counts`."""
    method, calls = getattr(owner, name), []

    def watched(*args, **kwargs):
        if counts(*args):
            calls.append(args)
            if len(calls) == number:
                action(*args)
        return method(*args, **kwargs)

    setattr(owner, name, watched)


def sending(number):
    return lambda *_: os.kill(os.getpid(), number)


def forked(args, prepare, log):
    """The exit status and what was printed. Forking saves the imports, which take longer than the run."""

    def child():
        with Path(log).open("w") as sys.stdout:
            sys.stderr = sys.stdout
            signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
            signal.signal(signal.SIGHUP, signal.SIG_DFL)  # and nohup ignores this
            prepare()
            main(args)

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(200)
    process.kill()
    return process.exitcode, Path(log).read_text()
