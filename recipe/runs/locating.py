"""What `ckpt_path` names: a checkpoint file, a run folder, `last` or `best`."""

from pathlib import Path
from typing import NamedTuple

from envs.errors import UserError
from recipe.config.given import Given
from recipe.config.variables import expanded
from recipe.runs.folder import StoredRun


class Located(NamedTuple):
    given: Given  # with `ckpt_path` as a file, on top of its run's config
    continues: Path | None = None  # the run that goes on in its own folder
    is_guessed: bool = False  # `last` chose it


def locate(given: Given, fitting: bool, default_root: str) -> Located:
    """A file that comes with a model of its own gets no config: those options stand alone."""
    options = given.first_look()
    if not (named := options.get("ckpt_path")):
        return Located(given)
    path = Path(expanded({"ckpt_path": str(named)})["ckpt_path"]).expanduser()
    if is_guessed := named in ("last", "best") and not path.exists():
        option = "trainer.default_root_dir"
        root = Path(expanded({option: options.get(option) or default_root})[option]).expanduser()
        if not (latest := StoredRun.latest(root, with_checkpoint=not fitting)):
            raise UserError(f"ckpt_path={named}, but {option}={root} holds no run to take it from.")
        path, options = (latest.best, {}) if named == "best" else (latest.path, options)
    if (above := StoredRun(path.parent)).checkpoints == path and above.exists:
        path = above.path
    if not path.is_dir():
        return Located(
            _starting(given, None if "model.base_model" in options else StoredRun.holding(path), path)
        )
    if not (run := StoredRun(path)).exists:
        hint = " To start from an adapter, use model.adapter." if any(path.glob("adapter_config.*")) else ""
        raise UserError(f"ckpt_path={path} is not a run folder: it has no {run.config_file.name}.{hint}")
    if split := run.evaluated_split:  # `fit` would start again there, and remove them
        raise UserError(f"{path} holds results on the {split} split, and no policy. Name the run itself.")
    checkpoint = run.last if run.last.is_file() else None
    # A run that was stopped in its first epoch starts again. Any other has results to lose.
    if not checkpoint and (
        not fitting or run.adapter.exists() or any(row["epoch"] > 0 for row in run.rows())
    ):
        raise UserError(f"The run in {path} has saved no checkpoint.")
    return Located(_starting(given, run, checkpoint), path if fitting else None, is_guessed)


def policy_of(source: str) -> Given:
    """The options that load a run's policy: from a checkpoint, or from its adapter if it kept none."""
    run = StoredRun(path := Path(source).expanduser())
    if not (run.exists or (path.is_file() and StoredRun.holding(path))):
        raise UserError(f"{source} is neither a run folder nor a checkpoint in one.")
    if run.adapter.is_dir() and not run.last.is_file():
        return Given.of({"ckpt_path": None, "model.adapter": run.adapter}, run.config_file)
    return Given.of({"ckpt_path": path})


def _starting(given: Given, run: StoredRun | None, checkpoint: Path | None) -> Given:
    return (given.over(run.config_file) if run else given) | Given.of({"ckpt_path": checkpoint})
