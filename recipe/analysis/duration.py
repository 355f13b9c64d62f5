"""How long a run will take, from the times of a few of its own passes."""

import math
from dataclasses import dataclass, replace
from itertools import count, takewhile

from datamodules.episode import Phase
from datamodules.options import DataOptions
from datamodules.schedule import Schedule

_NAMES = {"sft": "SFT", "dagger": "DAgger", "critic_warmup": "RL", "rl": "RL"}


@dataclass
class Pace:
    """In seconds, and for one episode unless a comment says otherwise."""

    start: float = 0.0  # once
    demonstrating: float = 0.0
    sft_epoch: float = 0.0  # the whole of it
    dagger_play: float = 0.0  # with the expert's labels
    lesson: float = 0.0  # DAgger's step on a new episode
    replay: float = 0.0
    play: float = 0.0
    score: float = 0.0
    update: float = 0.0  # all of `data.passes`
    validation: float = 0.0

    def stretched(self, factor: float) -> "Pace":
        """For a policy whose episodes are `factor` times as long."""
        names = ("dagger_play", "lesson", "replay", "play", "score", "update", "validation")
        return replace(self, **{name: factor * getattr(self, name) for name in names})


@dataclass(frozen=True)
class Course:
    """What is left of a run. It has no end where `epochs` is None."""

    data: DataOptions
    schedule: Schedule
    first_epoch: int
    epochs: int | None
    validation_interval: int | None
    validates_first: bool
    seconds_allowed: float | None

    @property
    def phases(self) -> list[Phase]:
        """Of each epoch to come; of an endless run, as far as its first of RL."""
        end = max(self.schedule.first_rl_epoch, self.first_epoch) + 1 if self.epochs is None else self.epochs
        return [self.schedule.phase_at(epoch) for epoch in range(self.first_epoch, end)]

    def before_training(self, pace: Pace) -> float:
        demos = self.data.demos if isinstance(self.data.demos, int) else 0
        return pace.start + demos * pace.demonstrating

    def training(self, epoch: int, pace: Pace) -> float:
        if (phase := self.schedule.phase_at(epoch)) == "sft":
            return pace.sft_epoch
        if phase == "dagger":
            each = pace.dagger_play + pace.lesson + self.data.dagger_replays * pace.replay
        else:
            each = pace.play + pace.score + pace.update
        return self.data.episodes_per_epoch * each

    def validating(self, epoch: int, pace: Pace) -> float:
        """After that epoch; -1 is before the first."""
        ends, interval = (self.schedule.sft_epochs, self.schedule.imitation_epochs), self.validation_interval
        is_due = epoch + 1 in (*ends, self.epochs) or bool(interval and (epoch + 1) % interval == 0)
        return (is_due if epoch >= 0 else self.validates_first) * self.data.val_episodes * pace.validation

    def parts(self, pace: Pace) -> dict[str, float]:
        """Seconds, whatever `trainer.max_time` allows."""
        parts = {"start": self.before_training(pace), "SFT": 0.0, "DAgger": 0.0, "RL": 0.0}
        parts["validation"] = self.validating(-1, pace)
        for epoch, phase in enumerate(self.phases, self.first_epoch):
            parts[_NAMES[phase]] += self.training(epoch, pace)
            parts["validation"] += self.validating(epoch, pace)
        return parts

    def out_of_time_in(self, pace: Pace) -> int | None:
        """The epoch that `trainer.max_time` ends."""
        if (left := self.seconds_allowed) is None:
            return None
        for epoch in takewhile(lambda epoch: epoch != self.epochs, count(self.first_epoch)):
            if (left := left - self.training(epoch, pace)) <= 0:
                return epoch
            left -= self.validating(epoch, pace)
        return None

    def total(self, pace: Pace) -> float:
        if self.out_of_time_in(pace) is None:
            return math.inf if self.epochs is None else sum(self.parts(pace).values())
        validations = (1 + self.validates_first) * self.data.val_episodes * pace.validation
        return self.before_training(pace) + max(0, self.seconds_allowed or 0) + validations


def describe_duration(course: Course, pace: Pace) -> str:
    if not course.phases:
        return "The run has no epoch left. To go on, raise trainer.max_epochs."
    if math.isinf(total := course.total(pace)):
        each = course.training(course.schedule.first_rl_epoch, pace)
        return f"The run has no limit on its epochs. One of RL takes about {in_words(each)}."
    text = f"The {'rest of the run' if course.first_epoch else 'run'} takes about {in_words(total)}"
    if (epoch := course.out_of_time_in(pace)) is not None:
        phase = _NAMES[course.schedule.phase_at(epoch)]
        return f"{text}: trainer.max_time ends it in epoch {epoch}, during {phase}."
    parts = (f"{name} {in_words(seconds)}" for name, seconds in course.parts(pace).items() if seconds)
    return f"{text}: {', '.join(parts)}."


def in_words(seconds: float) -> str:
    if seconds >= 6000:
        return f"{seconds / 3600:.1f} h"
    return f"{seconds / 60:.0f} min" if seconds >= 300 else f"{seconds:.{int(seconds < 10)}f} s"
