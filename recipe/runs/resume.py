"""The plan of a resume: all that a run takes over from the one that it goes on from."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from datamodules.episode import IMITATION
from datamodules.schedule import Schedule
from envs.errors import UserError
from recipe.analysis.pairing import read_episodes
from recipe.analysis.results import VALIDATION_CHANGED, Row
from recipe.config.arguments import config_text
from recipe.config.typed import Checkpoint, Config
from recipe.runs.changes import Changes, changes_since
from recipe.runs.content import Content
from recipe.runs.files import write_text
from recipe.runs.folder import StoredRun

SFT_STEPS_DONE = "sft_steps_done"  # and those of a whole epoch, in a checkpoint from inside one


@dataclass(frozen=True)
class Resume:
    """Making it changes no file.

    Args:
        checkpoint: Null for a run that was stopped before its first, and starts again.
        source: The run whose history is taken over; null for a checkpoint that is in none.
        in_place: The run goes on in that folder, and not in a new one.
        last_epoch: The latest epoch that stands.
        rows: The metrics up to it.
        needs_demonstrations: SFT or DAgger may still use them, or only they tell which tasks it used.
        keeps_seed: The checkpoint's seed wins over the config's.
    """

    checkpoint: Checkpoint | None
    source: StoredRun | None
    in_place: bool
    last_epoch: int
    rows: list[Row]
    changes: Changes
    needs_demonstrations: bool
    keeps_seed: bool

    @property
    def starts_afresh(self) -> bool:
        """No validation so far compares with those to come."""
        return bool(self.rows) and VALIDATION_CHANGED in self.rows[-1]

    def describe(self) -> list[str]:
        changes = self.changes
        lines = [f"  {name}: {before} -> {after}" for name, (before, after) in changes.options.items()]
        lines += [
            f"  {name}: its content has changed" for name in changes.edited if name not in changes.options
        ]
        lines += [changes.doubt] if changes.doubt else []
        if changes.of_validation and self.source and self.source.best.is_file():
            lines.append(self.about_the_best(self.source))
        return lines

    def about_the_best(self, run: StoredRun) -> str:
        return (
            f"Validation has changed, so {run.best.name} is chosen afresh. The earlier one is kept as "
            f"{self._earlier(run.best).name}."
        )

    def has_other_tasks(self, tasks: list[str | None]) -> bool:
        """Than its last validation, as a hub's dataset or a server may. None is an episode that failed."""
        if not self.changes.last_validation or self.starts_afresh:
            return False
        earlier = read_episodes(self.changes.last_validation)
        played = [one for one in earlier if one["end"] != "error"]
        then, now = {one["task"] for one in played}, set(tasks) - {None}
        # Either may lack the tasks of its failed episodes.
        return len(then - now) > tasks.count(None) or len(now - then) > len(earlier) - len(played)

    def set_the_best_aside(self, run: StoredRun) -> None:
        if run.best.is_file():
            run.best.replace(self._earlier(run.best))

    def carry_out(self, run: StoredRun, config: dict[str, Any]) -> None:
        if not self.source:
            return
        run.take_history(self.source, self.last_epoch)
        run.write_rows(self.rows)
        if self.changes.of_validation:
            self.set_the_best_aside(run)
        if self.in_place:
            earlier = run.config()
            if self.changes.options and not self._earlier(run.config_file).exists():
                write_text(self._earlier(run.config_file), config_text(earlier))
            first_start = {"ckpt_path": earlier.get("ckpt_path")}  # it must repeat the run
            write_text(run.config_file, config_text(config | first_start))
        for outdated in (run.diverged, run.stopped, run.credit):
            outdated.unlink(missing_ok=True)

    def _earlier(self, file: Path) -> Path:
        return file.with_stem(f"{file.stem}-before-{self.last_epoch + 1:04d}")


def plan_resume(config: Config, content: Content | None) -> Resume | None:
    """Null for a new run. One that these options cannot go on with is refused."""
    checkpoint, in_place = config.checkpoint, bool(config.continues)
    if config.continues:
        source: StoredRun | None = StoredRun(config.continues)
    elif checkpoint:
        source = StoredRun.holding(checkpoint.path)
    else:
        return None
    last_epoch = -2  # not even the validation before training stands
    if checkpoint:
        last_epoch = checkpoint.head["epoch"] - is_inside_sft_epoch(checkpoint.head, config.phases)
    changes = changes_since(source, last_epoch, config.stored, content) if source else Changes()
    if source and config.is_guessed and in_place:
        _require_same_experiment(source, changes)
    if source and content and in_place:
        _require_planned_content(source, content)
    if checkpoint:
        _require_resumable(checkpoint.head, config)
    every_row = source.rows() if source else []
    rows = [row for row in every_row if row["epoch"] <= last_epoch]
    if rows and (changes.of_validation or any(VALIDATION_CHANGED in row for row in every_row[len(rows) :])):
        rows[-1] |= {VALIDATION_CHANGED: 1}
    needs_demonstrations = not (checkpoint and _is_past_imitation(checkpoint, config.phases))
    keeps_seed = "seed_everything" not in config.typed
    return Resume(checkpoint, source, in_place, last_epoch, rows, changes, needs_demonstrations, keeps_seed)


def is_inside_sft_epoch(checkpoint: Mapping[str, Any], schedule: Schedule) -> bool:
    """A limit cut that epoch short, and a resume finishes it."""
    return SFT_STEPS_DONE in checkpoint and schedule.phase_at(checkpoint["epoch"]) == "sft"


def _is_past_imitation(checkpoint: Checkpoint, schedule: Schedule) -> bool:
    phases = checkpoint.head["phase"], schedule.phase_at(checkpoint.head["epoch"] + 1)
    return "sft" not in phases and phases[1] != "dagger" and bool(checkpoint.data_state.get("next_task"))


def _require_resumable(checkpoint: Mapping[str, Any], config: Config) -> None:
    finished = checkpoint["epoch"] + 1
    if "optimizer_states" not in checkpoint:
        raise UserError("ckpt_path holds only weights, so it can be tested or exported, but not resumed.")
    if config.continues and checkpoint["phase"] != "sft" and config.phases.phase_at(finished) == "sft":
        raise UserError("This run has left SFT, and this phases.sft_epochs would take it back there.")
    if checkpoint["phase"] not in (None, *IMITATION) and config.phases.phase_at(finished) == "dagger":
        raise UserError(
            "This run has left imitation, and this phases.dagger_epochs would take it back there. Resume its "
            "sft.ckpt or dagger.ckpt, or start a new run from its adapter with model.adapter."
        )
    if 0 <= (config.max_epochs or -1) < finished:
        raise UserError(
            f"ckpt_path has finished {finished} epochs, more than trainer.max_epochs={config.max_epochs}, "
            "which counts them too."
        )


def _require_same_experiment(run: StoredRun, changes: Changes) -> None:
    """`last` must not pour a new experiment, stopped before it had a folder, into an older one."""
    for name, (before, after) in changes.options.items():
        is_too_late = run.adapter.exists() and not name.startswith("trainer.")
        if is_too_late or name.startswith(("data.env.", "seed_everything")):
            raise UserError(
                f"ckpt_path=last is {run.path}, which has {name}={before} and not {after}. If that is the "
                "run you mean, give its folder as ckpt_path."
            )


def _require_planned_content(run: StoredRun, content: Content) -> None:
    """A study's run is named for its content, so it must never hold the figures of any other."""
    for name, then in (run.digests(planned=True) or {}).items():
        if content.digests.get(name, then) != then and content.is_only_read(name):
            raise UserError(
                f"What {name} names has changed since a study planned {run.path}. Run the sweep again, or "
                f"give this run's {run.last.relative_to(run.path)} as ckpt_path to go on in a new folder."
            )
