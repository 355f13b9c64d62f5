"""The SWE-Gym environment."""

import math
import operator
import random
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from envs.base import Env, Info, Split, StepResult, split_of
from envs.errors import UserError
from envs.swegym import actions, expert
from envs.swegym.bubblewrap import Bubblewrap
from envs.swegym.docker import Docker
from envs.swegym.grading import Grade, grade
from envs.swegym.loading import load_tasks, task_files
from envs.swegym.splits import split_tasks
from envs.swegym.tasks import Task
from envs.swegym.tools import Tools
from envs.swegym.tree import Tree
from envs.swegym.workspace import Entry, Sandbox, Workspace, preparing


@dataclass
class _Episode:
    task: Task
    workspace: Workspace
    steps_left: int
    start: dict[str, Entry] = field(default_factory=dict)
    commit: str = ""  # that holds the start
    plan: list[actions.Action] = field(default_factory=list)
    grade: Grade | None = None


class SWEGym(Env):
    """Fix the issue in a repository with a shell and an editor. Hidden tests give the reward.

    Args:
        tasks: A hub id, such as `SWE-Gym/SWE-Gym`; a JSON Lines, JSON, CSV or Parquet file; or `builtin`.
        sandbox: `docker` runs the official images. `bubblewrap` runs `sources` with `python_env`.
        only: Patterns for the instance ids to keep, such as `getmoto__*`; null keeps all.
        sources: For bubblewrap, a folder with each task's repository, before the fix, under its instance id.
        python_env: For bubblewrap, a virtual or conda environment with pytest and the tasks' dependencies.
            It may hold `{instance_id}`, `{repo}` and `{version}`. Null is the one that is running.
        variables: Environment variables for the agent's commands and the tests.
        reward: `pass_ratio`, the share of the task's tests that pass, or `resolved`, 1 if all do.
        max_steps: Actions in an episode. After the last, the work is graded as if submitted.
        max_output_bytes: What a tool answers is cut to this length.
        command_timeout: Seconds for one shell command.
        test_timeout: Seconds for the hidden tests.
        memory_gb: Memory for a container, or for each process under bubblewrap.
    """

    splits_by_content = True

    def __init__(
        self,
        tasks: str = "builtin",
        sandbox: Literal["bubblewrap", "docker"] = "bubblewrap",
        only: list[str] | None = None,
        sources: str | None = None,
        python_env: str | None = None,
        variables: dict[str, str] | None = None,
        reward: Literal["pass_ratio", "resolved"] = "pass_ratio",
        max_steps: int = 25,
        max_output_bytes: int = 2000,
        command_timeout: float = 60.0,
        test_timeout: float = 600.0,
        memory_gb: float = 8.0,
    ) -> None:
        from platformdirs import user_cache_path  # slow to import

        _check_choice("sandbox", sandbox, "bubblewrap", "docker")
        _check_choice("reward", reward, "pass_ratio", "resolved")
        _check_positive(int, max_steps=max_steps, max_output_bytes=max_output_bytes)
        _check_positive(
            float, command_timeout=command_timeout, test_timeout=test_timeout, memory_gb=memory_gb
        )
        if sandbox == "docker" and (sources or python_env):
            raise UserError(
                "SWEGym's sources and python_env are for sandbox=bubblewrap: an image holds both."
            )
        files = task_files(str(tasks))
        chosen, self._notices = _winnable(load_tasks(files, [only] if isinstance(only, str) else only))
        self._tasks, self._splits = {task.id: task for task in chosen}, split_tasks(chosen)
        self._sandbox: Sandbox
        if sandbox == "docker":
            self._sandbox = Docker(chosen, variables or {}, memory_gb)
        else:
            # Any of these may lie inside the Python environment, as this package does once installed.
            places = [Path(__file__).parent, Path.home(), user_cache_path(), Path(tempfile.gettempdir())]
            python = None if python_env is None else str(python_env)
            self._sandbox = Bubblewrap(chosen, sources, python, [*files, *places], variables or {}, memory_gb)
        self._reward, self._max_steps, self._limit = reward, max_steps, max_output_bytes
        self._command_timeout, self._test_timeout = command_timeout, test_timeout
        self._episode: _Episode | None = None
        self.system_prompt = (
            "Fix the issue in the repository in the current folder. Changes to tests do not count. "
            f"You have {max_steps} actions, one a reply:\n{actions.SYNTAX}"
        )

    def task_count(self, split: Split) -> int:
        return len(self._splits[split_of({"split": split})])

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[str, Info]:
        """`options["instance_id"]` names a task, whatever its split."""
        task = self._pick(seed, options or {})
        self.close()
        self._episode = episode = _Episode(task, self._sandbox.open(task), self._max_steps)
        with preparing(task):
            episode.commit = episode.workspace.forget_history()
            episode.start = episode.workspace.listing()
        # An episode that the trainer cuts is never graded, and must still count as unresolved.
        return task.statement, {"task": task.id, "metrics": {"resolved": 0.0, "pass_ratio": 0.0}}

    def step(self, action: str) -> StepResult:
        episode = self._current()
        if episode.grade is not None:
            return "The episode is over.", 0.0, True, False, _verdict(episode.task, episode.grade)
        parsed = actions.parse(action)
        episode.steps_left -= 1
        episode.plan = episode.plan[1:] if episode.plan[:1] == [parsed] else []
        if parsed is None:
            observation = "Not an action. Use bash, view, replace, create or submit."
        elif isinstance(parsed, actions.Submit):
            observation, episode.steps_left = "Submitted.", 0
        else:
            observation = Tools(episode.workspace, self._command_timeout, self._limit).use(parsed)
        if episode.steps_left:
            return observation, 0.0, False, False, {}
        episode.grade = grade(
            episode.task, self._sandbox, episode.workspace, episode.start, self._test_timeout
        )
        episode.workspace.close()
        info = _verdict(episode.task, episode.grade)
        return observation, info["metrics"][self._reward], True, False, info

    def expert(self) -> str | None:
        """The next action towards the gold patch, which undoes other edits; None if it cannot undo them."""
        episode = self._current()
        if episode.grade is not None:
            return str(actions.Submit())
        tree = Tree(episode.workspace, episode.start, episode.commit)
        episode.plan = episode.plan or expert.plan(episode.task, tree, episode.steps_left)
        return str(episode.plan[0]) if episode.plan else None

    def close(self) -> None:
        episode, self._episode = self._episode, None
        if episode is not None and episode.grade is None:
            episode.workspace.close()

    def _more_traits(self) -> dict[str, Any]:
        return {"notices": self._notices}

    def _pick(self, seed: int | None, options: Info) -> Task:
        if (name := options.get("instance_id")) is not None:
            if name not in self._tasks:
                raise UserError(f"SWEGym has no task with the instance_id {name!r}.")
            return self._tasks[name]
        split = split_of(options)
        if not (tasks := self._splits[split]):
            raise UserError(
                f"None of SWEGym's {len(self._tasks)} tasks falls in the {split} split. "
                'Add tasks, or give rows a "split" of "train", "val" or "test".'
            )
        return (
            random.SystemRandom().choice(tasks) if seed is None else tasks[operator.index(seed) % len(tasks)]
        )

    def _current(self) -> _Episode:
        if self._episode is None:
            raise UserError("Call SWEGym.reset() before step() or expert().")
        return self._episode


def _winnable(tasks: list[Task]) -> tuple[list[Task], tuple[str, ...]]:
    """Those that can be won, and a notice of the others."""
    if not (lost := [task for task in tasks if task.unknown_tests]):
        return tasks, ()
    notice = (
        f"{len(lost):,} of SWEGym's {len(tasks):,} tasks cannot be won, and are left out: they list an id "
        f"that names no pytest test, such as {lost[0].unknown_tests[0]!r} in {lost[0].id}."
    )
    if len(lost) == len(tasks):
        raise UserError(f"{notice} Write each id as FILE::TEST.")
    return [task for task in tasks if not task.unknown_tests], (notice,)


def _verdict(task: Task, result: Grade) -> Info:
    resolved = result.passed == len(task.tests)
    metrics = {"resolved": float(resolved), "pass_ratio": result.passed / len(task.tests)}
    return {"success": resolved, "metrics": metrics, "test_log": result.log}


def _check_choice(name: str, value: object, *choices: str) -> None:
    if value not in choices:
        raise UserError(f"SWEGym's {name} must be {' or '.join(map(repr, choices))}, not {value!r}.")


def _check_positive(kind: type[float], **values: float) -> None:
    for name, value in values.items():
        if not isinstance(value, int | kind) or not 0 < value < math.inf:
            number = "whole number" if kind is int else "number"
            raise UserError(f"SWEGym's {name} must be a {number} above 0, not {value!r}.")
