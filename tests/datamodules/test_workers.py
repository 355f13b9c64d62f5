"""Environments in worker processes."""

import importlib
import math
import signal
import subprocess
import sys
import threading
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest

from datamodules.playing.collector import Pacing, collect
from datamodules.playing.policy import PolicyPlayer
from datamodules.playing.task import Task
from datamodules.sampling import SamplingSettings
from datamodules.workers.pool import EnvPool
from datamodules.workers.processes import WorkerEnv
from envs import Sokoban, UserError
from tests.support.envs import Script, won
from tests.support.faulty import (
    Careless,
    Forking,
    HardToMake,
    Jittery,
    Leaky,
    Meeting,
    Noted,
    noted,
    running,
    wait_until,
)
from tests.support.play import ScriptedSampler, make_rules
from tests.support.runs import ROOT, slow, small_run, small_run_args


def play(factory, seeds, pacing=Pacing(2), sampler=None, workers=4, timeout=60, lifetime=None):  # noqa: B008
    rules = make_rules()
    sampler = sampler or ScriptedSampler(rules.chat.reply_ids("left"))
    settings = SamplingSettings(1.0, rules.max_reply_tokens, rules.chat.stop_token_ids)
    with closing(EnvPool(factory, workers, timeout, lifetime)) as pool:
        return collect(
            [Task("train", seed, seed) for seed in seeds],
            pool,
            rules,
            PolicyPlayer(sampler, settings),
            pacing,
        )


def assert_nothing_is_left(notes):
    processes = noted(notes, "opened") + noted(notes, "children")
    assert processes
    wait_until(lambda: not any(map(running, processes)))
    wait_until(lambda: not any(Path(folder).exists() for folder in noted(notes, "folders")))


@pytest.mark.parametrize(
    ("fault", "place", "cause", "closes"),
    [
        ("raise", "reset", "ZeroDivisionError: division by zero (faulty.py, line", True),
        ("raise", "step", "ZeroDivisionError", True),
        pytest.param(
            "hang", "reset", "reset() took longer than data.env_timeout=3 s", True, marks=pytest.mark.slow
        ),
        ("hang_in_c", "step", "step() took longer than data.env_timeout=3 s", False),
        ("exit", "reset", "died in reset(): exit code 3", False),
        ("crash", "step", "died in step(): Killed", False),
    ],
)
@pytest.mark.guard
def test_a_worker_that_raises_hangs_or_dies_costs_one_episode(tmp_path, fault, place, cause, closes):
    factory = partial(Noted, tmp_path, fault, place, bad_seeds=[1], child=True)
    episodes = play(factory, range(6), timeout=3 if "hang" in fault else 60)
    assert [episode.success for episode in episodes] == [True, False, True, True, True, True]
    assert episodes[1].end == "error" and cause in episodes[1].error
    assert len(noted(tmp_path, "struck")) == (2 if place == "step" else 3)
    assert len(noted(tmp_path, "opened")) == 2 + len(
        noted(tmp_path, "struck")
    )  # two places, and replacements
    unclosed = set(noted(tmp_path, "opened")) - set(noted(tmp_path, "closed"))
    assert unclosed == (set() if closes else set(noted(tmp_path, "struck")))
    assert_nothing_is_left(tmp_path)


def test_too_many_failures_stop_the_rollout_early_with_the_cause(tmp_path):
    with pytest.raises(UserError, match=r"6 of 20 episodes failed.*rate=0.25.*task-0.*ZeroDivisionError"):
        play(partial(Noted, tmp_path, bad_seeds=range(19)), range(20), Pacing(2, max_failure_rate=0.25))
    assert len(noted(tmp_path, "struck")) == 2 * 6  # each is played again
    assert_nothing_is_left(tmp_path)


def test_a_users_mistake_in_a_worker_stops_the_run(tmp_path):
    with pytest.raises(UserError, match=r"^set the flux option$"):
        play(partial(Noted, tmp_path, "mistake", bad_seeds=[1]), range(4))


@pytest.mark.parametrize(
    ("factory", "cause"),
    [
        (partial(Noted, "/no/such/folder"), "could not be created: FileNotFoundError"),
        (partial(Sokoban, size=1), "size must be a whole number"),
        (partial(sys.exit, "set MY_KEY first"), "could not be created: SystemExit: set MY_KEY first"),
        (partial(Script, ("old gym", 0, True, {})), r"must return \(observation, reward, terminated, trunc"),
        (dict, "dict is not an environment"),
        (partial(Script, threading.Lock()), "cannot be sent to a worker process.*data.env_workers=0"),
    ],
)
def test_an_environment_that_cannot_start_is_refused(factory, cause):
    with pytest.raises(UserError, match=cause):
        play(factory, [0])


@pytest.mark.parametrize("how", [slow(signal.SIGINT), signal.SIGKILL])
@pytest.mark.guard
def test_no_worker_outlives_a_trainer_that_is_stopped_while_one_hangs(tiny_model, tmp_path, how):
    arguments = {"notes": str(tmp_path), "fault": "hang", "bad_seeds": [1], "child": True}
    options = {"data.env": {"class_path": "tests.support.faulty.Noted", "init_args": arguments}}
    args = small_run_args(tiny_model, tmp_path / "runs", {**options, "phases.sft_epochs": 0})
    # A shell starts background jobs with Ctrl-C ignored, and children inherit that.
    heed_ctrl_c = partial(signal.signal, signal.SIGINT, signal.default_int_handler)
    with subprocess.Popen([sys.executable, "-m", "recipe", *args], cwd=ROOT, preexec_fn=heed_ctrl_c) as run:
        wait_until(lambda: noted(tmp_path, "struck") or run.poll() is not None)
        run.send_signal(how)
    assert noted(tmp_path, "struck")
    assert_nothing_is_left(tmp_path)
    assert sorted(noted(tmp_path, "closed")) == sorted(noted(tmp_path, "opened"))


@pytest.mark.guard
def test_what_an_environment_leaks_stays_bounded(tmp_path, monkeypatch):
    (tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "scratch"))
    descriptors = len(list(Path("/proc/self/fd").iterdir()))
    episodes = play(partial(Leaky, tmp_path), range(500), lifetime=20)
    assert all(episode.success for episode in episodes)
    for name, bound in {"megabytes": 30, "descriptors": 20, "files": 40}.items():
        held = [episode.metrics[name] for episode in episodes]
        assert 10 < max(held) - min(held) <= bound, name  # unchecked, each would grow by 250 or more
    assert sorted(noted(tmp_path, "closed")) == sorted(noted(tmp_path, "opened"))
    assert len(list(Path("/proc/self/fd").iterdir())) <= descriptors
    assert not list((tmp_path / "scratch").iterdir())


def test_steps_overlap_each_other(tmp_path):
    assert all(episode.success for episode in play(partial(Meeting, tmp_path, 4), range(4), Pacing(4)))


def test_steps_overlap_generation(tmp_path):
    class Attending(ScriptedSampler):
        def sample(self, prompts, settings):
            if self.calls:  # the first half's steps cannot end before the second half is being sampled
                (tmp_path / "arrived-sampler").touch()
            return super().sample(prompts, settings)

    sampler = Attending(make_rules().chat.reply_ids("left"))
    episodes = play(partial(Meeting, tmp_path, 3), range(4), Pacing(4, overlap=True), sampler)
    assert all(episode.success for episode in episodes)
    assert [len(call) for call in sampler.calls] == [2, 2]


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.guard
def test_results_do_not_depend_on_the_number_of_workers(tiny_model, tmp_path, overlap):
    options = {
        "data.env": f"{Jittery.__module__}.Jittery",
        "data.parallel_episodes": 5,
        "data.overlap_steps": overlap,
        "phases.sft_epochs": 0,
        "trainer.max_epochs": 3,
    }
    inline, *others = (small_run(tiny_model, tmp_path, {**options, "data.env_workers": n}) for n in (0, 1, 4))
    assert len({episode["return"] for episode in inline.episodes("train-0002")}) > 1
    for run in others:
        assert run.episodes("train-0002") == inline.episodes("train-0002")
        assert run.episodes("val-0002") == inline.episodes("val-0002")


def test_global_generators_follow_the_tasks_seed_not_the_worker():
    first, second, again = (episode.task.split() for episode in play(Careless, [5, 6, 5], Pacing(3)))
    assert first == again
    assert not set(first) & set(second)


@pytest.mark.parametrize(
    ("factory", "workers", "in_worker"),
    [(Sokoban, None, False), (lambda: Sokoban(), None, False), (Sokoban, 2, True), (Jittery, None, True)],
)
def test_only_an_environment_that_says_it_is_cheap_stays_in_process(factory, workers, in_worker):
    with closing(EnvPool(factory, workers)) as pool:
        assert isinstance(pool.take(), WorkerEnv) == in_worker


@pytest.mark.parametrize("reward", [None, math.nan, math.inf])
def test_a_reward_that_is_no_number_fails_the_episode_in_a_worker_too(reward):
    with pytest.raises(UserError, match=f"On task '7': 'The reward is {reward}'"):
        play(partial(Script, won(reward)), [7])


def test_a_death_is_seen_at_once_though_the_environment_has_forked(tmp_path):
    episodes = play(partial(Forking, tmp_path, "exit", bad_seeds=[0]), range(2), timeout=20)
    assert episodes[0].error == "The worker died in step(): exit code 3"


@pytest.mark.parametrize("workers", [0, 1])
def test_only_the_first_instance_must_be_possible_to_make(tmp_path, workers):
    episodes = play(partial(HardToMake, tmp_path), range(4), workers=workers)
    assert [(episode.success, episode.replayed) for episode in episodes] == [(True, n == 1) for n in range(4)]
    with pytest.raises(UserError, match="could not be created: FileNotFoundError"):
        play(partial(HardToMake, tmp_path / "missing"), range(4), workers=workers)


READS_AS_IT_GOES = """
from tests.support.envs import Script, won

FILE = open(__file__, "rb", buffering=0)

class Reader(Script):
    def reset(self, seed, options):
        self.steps = [won()]
        return super().reset(FILE.read(8))
"""


def test_workers_do_not_share_what_a_users_file_opens_on_import(tmp_path, monkeypatch):
    (tmp_path / "reader.py").write_text(READS_AS_IT_GOES)
    monkeypatch.syspath_prepend(tmp_path)
    episodes = play(importlib.import_module("reader").Reader, range(4), Pacing(4))
    assert len({episode.task for episode in episodes}) == 1


@pytest.mark.parametrize(
    ("source", "safe"),
    [
        ("import decimal", True),
        ("file = open(__file__)", False),
        ("import threading; threading.Timer(60, print).start()", False),
    ],
)
def test_a_package_is_imported_once_for_all_workers_only_if_forks_can_share_it(tmp_path, source, safe):
    (tmp_path / "package.py").write_text(source)
    script = (
        f"import sys; sys.path.append({str(tmp_path)!r}); from envs.hosting.__main__ import Host; "
        "Host.preload(None, ['package']); print('package' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True) == f"{safe}\n"
