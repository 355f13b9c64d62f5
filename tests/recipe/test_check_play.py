"""`check --play`: whether RL has anything to learn from, and how long the run will take."""

import re
from dataclasses import replace

import pytest

from datamodules import RolloutCallback
from datamodules.options import DataOptions
from datamodules.schedule import Schedule
from recipe.analysis.duration import Course, Pace, describe_duration
from recipe.cli import main
from tests.support.models import make_agent
from tests.support.runs import slow, small_run, small_run_args

guard = pytest.mark.guard
RL = {
    "phases.sft_epochs": 0,
    "data.group_size": 4,
    "data.max_context_tokens": 500,
    "data.val_episodes": 2,
    "model.check_gradient": False,
    "play": 16,
}
SEEN = []


class Pays(RolloutCallback):
    def on_episodes_played(self, trainer, rollout):
        for number, episode in enumerate(rollout.episodes):
            episode.turns[-1].reward += number % 2


class Sees(RolloutCallback):
    def on_rollout_ready(self, trainer, rollout):
        weights = trainer.lightning_module.state_dict()
        policy = {name: weight.clone() for name, weight in weights.items() if name.startswith("policy.")}
        SEEN.append((policy, {episode.task for episode in rollout.episodes}))


@pytest.fixture
def play(tiny_model, tmp_path, capsys, monkeypatch):
    def play(env, options=None):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr("recipe.analysis.probe.RESETS", 4)
        monkeypatch.setattr("recipe.analysis.probe.EPISODES", 4)
        options = {"data.env": f"tests.support.broken.{env}", **RL, **(options or {})}
        before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
        try:
            status = main(small_run_args(tiny_model, tmp_path, options, "check")) or 0
        except SystemExit as stop:
            status = stop.code
        assert before == {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
        return status, "".join(capsys.readouterr())

    return play


def callback(name):
    return {"trainer.callbacks": [{"class_path": f"{__name__}.{name}"}]}


def test_a_task_that_is_never_solved_and_gives_no_signal_is_a_fault(play):
    status, out = play("Unwinnable")
    assert status == 2 and "Success: 0% of 16 episodes on 4 tasks" in out and "Signal: 0% of 4 groups" in out
    assert re.search(r"FAULT +Raise data.max_reply_tokens, or add demonstrations.*nothing to learn", out)
    assert re.search(r"The run takes about .*RL .*validation", out)


@guard
@pytest.mark.parametrize(
    ("env", "options", "said"),
    [
        ("Coin", {"play": 30}, "of 32 episodes on 8 tasks.*Next: All is well"),
        slow("Coin", {"data.group_size": 1}, "no groups.*Next: Start the run: some episodes succeed"),
        ("Trivial", {}, "Success: 100%.*Next: Use harder tasks"),
        slow("Fated", {"play": 32}, "Signal: 0%.*Next: Raise data.temperature"),
        ("Unwinnable", {"play": 3}, "Next: Use --play=64: 4 episodes on 1 tasks are too few"),
        ("Unwinnable", callback("Pays"), "Signal: 100%"),
        slow("Unwinnable", {"trainer.max_epochs": 1}, "Next: Start the run: it ends before any RL"),
    ],
)
def test_the_advice_fits_what_was_played(play, env, options, said):
    status, out = play(env, options)
    assert status == 0 and re.search(said, out, re.DOTALL), out


@pytest.mark.slow
def test_a_penalty_is_no_signal_about_the_task(play):
    status, out = play("Unwinnable", {"data.reply_format": "tagged"})
    assert status == 2 and "100% are malformed" in out


@guard
def test_a_teacher_gives_the_signal_unless_it_is_the_model_itself(play, tiny_model, tmp_path):
    make_agent(tiny_model).save_adapter(tmp_path / "teacher")
    status, out = play("Unwinnable", {"model.teacher": str(tmp_path / "teacher")})
    assert status == 0 and re.search("Next: .*model.teacher gives a signal", out)
    status, out = play("Unwinnable", {"model.teacher": tiny_model})
    assert status == 2 and "model.teacher agrees with the model" in out


@guard
def test_it_plays_the_weights_that_it_was_given_and_knows_which_phases_are_to_come(
    play, tiny_model, tmp_path
):
    phases = {"phases.sft_epochs": 1, "phases.dagger_epochs": 1, "data.max_turns": 3}
    status, out = play("Corridor", phases)
    assert status == 0 and re.search("Next: The model has not had its SFT and DAgger.*max_epochs=2", out)
    run = small_run(
        tiny_model, tmp_path, {"data.env": "tests.support.broken.Corridor", "trainer.max_epochs": 1}
    )
    status, out = play("Corridor", phases | callback("Sees") | {"ckpt_path": run.checkpoint})
    assert status == 0 and re.search("The rest of the run takes about [^:]*: start [^,]*, DAgger", out)
    saved, (policy, tasks) = run.agent.state_dict(), SEEN.pop()
    assert all(weight.equal(saved[name]) for name, weight in policy.items())
    assert not tasks & {episode["task"] for episode in run.episodes("train-0000")}


def test_the_estimate_counts_each_pass_of_each_phase():
    data = DataOptions(list, demos=100, episodes_per_epoch=8, val_episodes=10, dagger_replays=3)
    course = Course(data, Schedule(2, 1, 3), 0, 10, 4, True, None)
    pace = Pace(7, 0.5, 20, dagger_play=1, lesson=2, replay=3, play=1, score=2, update=4, validation=0.5)
    # Validation comes first, and after 2, 4, 5, 8 and 10 epochs.
    parts = {"start": 57, "SFT": 40, "DAgger": 3 * 8 * 12, "RL": 5 * 8 * 7, "validation": 6 * 5}
    assert course.parts(pace) == parts and course.total(pace) == sum(parts.values())
    assert replace(course, first_epoch=8).parts(pace)["RL"] == 2 * 8 * 7
    limited = "The run takes about 267 s: trainer.max_time ends it in epoch 3, during DAgger."
    assert describe_duration(replace(course, seconds_allowed=200), pace) == limited
    assert describe_duration(replace(course, seconds_allowed=200, epochs=None), pace) == limited
    assert "no limit on its epochs. One of RL takes about 56 s" in describe_duration(
        replace(course, epochs=None), pace
    )
