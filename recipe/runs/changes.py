"""How a run's options and content differ from those that it is resumed with."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from recipe.analysis.results import Row, comparable
from recipe.config.arguments import flatten
from recipe.runs.content import Content
from recipe.runs.folder import StoredRun
from recipe.runs.measured import (
    JUDGE,
    PAYERS,
    Digests,
    held_out_option,
    held_out_settings,
    leaves_out_failures,
)

# With the temperature, the environment and the callbacks that pay, these decide what a validation measures.
_VALIDATION_OPTIONS = (
    *("val_episodes", "val_group_size", "max_turns", "max_reply_tokens", "max_context_tokens"),
    *("format_penalty", "context_penalty", "reply_format", "system_prompt", "history_turns"),
    *("max_observation_chars", "stop_strings", "action_tag", "chat_template_kwargs"),
)


@dataclass(frozen=True)
class Changes:
    """
    Args:
        options: The run's value and the new one, by dotted name.
        edited: The options whose files, code or variables are no longer what the run had.
        of_validation: Whether its validations so far measured something else.
        doubt: Why they cannot stand, for a run that stored no digests.
        last_validation: The episode file of the latest that compares with those before it.
    """

    options: dict[str, tuple[Any, Any]] = field(default_factory=dict)
    edited: list[str] = field(default_factory=list)
    of_validation: bool = False
    doubt: str | None = None
    last_validation: Path | None = None


def changes_since(
    run: StoredRun, last_epoch: int, config: dict[str, Any], content: Content | None
) -> Changes:
    earlier, rows, then, now = run.config(), run.rows(), run.digests(), content.digests if content else {}
    options = _changed_options(flatten(earlier), flatten(config))
    edited = [name for name in now if (then or {}).get(name, now[name]) != now[name]]
    epochs = {int(row["epoch"]) for row in comparable(rows) if row["epoch"] <= last_epoch}
    files = {epoch: file for split, epoch, file in run.episode_files() if split == "val" and epoch in epochs}
    last = files[max(files)] if files else None
    if not any(row["epoch"] <= last_epoch and "val/return" in row for row in rows):
        return Changes(options, edited, last_validation=last)
    doubt = _doubt(comparable(rows), last, config, content) if then is None and content else None
    differs = _other_rules(options, earlier, config) or _other_pay(options, earlier, config, then, now)
    return Changes(options, edited, bool(doubt) or differs, doubt, last)


def _changed_options(before: dict[str, Any], after: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    """An option that is newer than the run counts as unchanged."""
    shared = [
        name
        for name in after
        if name in before
        and name not in ("ckpt_path", "code_folders", "variables")
        and (name != "data.date" or before[name])
    ]
    changed = {name: (before[name], after[name]) for name in shared if before[name] != after[name]}
    for name in sorted(before.keys() ^ after.keys()):
        if (kind := f"{name}.class_path") in before or kind in after:  # and null on the other side
            changed[name] = before.get(kind), after.get(kind)
        elif _is_inside_a_value(name, before | after):
            changed[name] = before.get(name), after.get(name)
    return changed


def _is_inside_a_value(name: str, options: dict[str, Any]) -> bool:
    """As a mixture's member is. Such a key is the user's, and never an option that a release has added."""
    parts = name.split(".")
    return len(parts) > 2 + (".".join([*parts[:2], "class_path"]) in options)


def _doubt(rows: list[Row], last: Path | None, config: dict[str, Any], content: Content) -> str | None:
    if leaves_out_failures(rows):
        return "Its earlier validations left out the episodes that crashed, which now count as failures."
    settings = held_out_settings(config, {})
    has_rows = any(kind in settings.values() for kind in ("envs.Tasks", "envs.Program"))
    if has_rows and any(row.get("val/truncated") for row in rows):
        return "Its earlier validations had episodes that met a limit, which are now scored otherwise."
    if not last:
        return None
    option = f"data.{held_out_option(config)}"
    if option in content.digests or (PAYERS in content.digests and not content.files[PAYERS]):
        return "The run has no digest of the Python objects that scored its validations."
    places = {f"{option}.{name}" for name in settings} | {PAYERS}
    for name, files in content.files.items():
        if name in places and not name.endswith((".train", ".val", ".test")):
            for file in (one for one in files if one.stat().st_mtime > last.stat().st_mtime):
                return f"{file} is newer than the run's last validation, and the run has no digest of it."
    return None


def _other_rules(changed: dict[str, Any], earlier: dict[str, Any], config: dict[str, Any]) -> bool:
    before, after = flatten(earlier), flatten(config)
    prefixes = tuple(f"data.{name}." for name in _VALIDATION_OPTIONS)
    differs = any(f"{name}.".startswith(prefixes) for name in changed)
    return differs or _temperature(after | before) != _temperature(after)


def _other_pay(
    changed: dict[str, Any],
    earlier: dict[str, Any],
    config: dict[str, Any],
    then: Digests | None,
    now: Digests,
) -> bool:
    """By the environment that is validated on, by callbacks, or by the judge."""
    if (then or {}).get(JUDGE) != now.get(JUDGE):
        return True
    if then is None:
        if PAYERS in now and any(name.startswith("trainer.callbacks") for name in changed):
            return True
        then = now = {}
    if then.get(PAYERS) != now.get(PAYERS):
        return True
    # A file on one side alone is one that the run made. Its name still compares.
    if held_out_option(earlier) == held_out_option(config):
        then, now = ({name: side[name] for name in then.keys() & now.keys()} for side in (then, now))
    before, after = held_out_settings(earlier, then), held_out_settings(config, now)
    # An argument on one side alone is newer than the run. What lies inside one is the user's.
    return any(
        before.get(name) != after.get(name)
        for name in before | after
        if "." in name or (name in before and name in after)
    )


def _temperature(options: dict[str, Any]) -> float | None:
    own = options.get("data.val_temperature")
    return options.get("data.temperature") if own is None else own
