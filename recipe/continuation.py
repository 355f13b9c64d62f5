"""What a resumed run takes over from the run that its checkpoint is of."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from recipe.arguments import flatten, read_config
from recipe.files import copy_file, write_text
from recipe.history import BEST, CONFIG, METRICS, carry_over, changed_options, read_rows
from recipe.results import VALIDATION_CHANGED, Row, metrics_csv

# With the temperature, and data.env where there is no val_env, these decide what a validation measures.
_VALIDATION_OPTIONS = (
    *("val_episodes", "val_group_size", "max_turns", "max_reply_tokens", "max_context_tokens"),
    *("format_penalty", "context_penalty", "reply_format", "system_prompt", "history_turns"),
    *("val_env", "stop_strings", "action_tag", "chat_template_kwargs"),
)


@dataclass
class Continuation:
    """`folder` goes on from `source`, which it may be, after `last_epoch`. Only `write` changes a file."""

    source: Path
    folder: Path
    last_epoch: int
    config: dict[str, Any] | None

    @cached_property
    def changed(self) -> dict[str, tuple[Any, Any]]:
        return changed_options(self.source, self.config) if self.config else {}

    @cached_property
    def changes_validation(self) -> bool:
        if not self.changed:
            return False
        before, after = read_config(self.source / CONFIG), flatten(self.config)
        watched = [*_VALIDATION_OPTIONS, *["env"] * ("data.val_env.class_path" not in after)]
        prefixes = tuple(f"data.{name}." for name in watched)
        differs = any(f"{name}.".startswith(prefixes) for name in self.changed)
        validated = any(row["epoch"] <= self.last_epoch and "val/return" in row for row in self._every_row)
        return validated and (differs or _temperature(after | before) != _temperature(after))

    @cached_property
    def rows(self) -> list[Row]:
        rows = [row for row in self._every_row if row["epoch"] <= self.last_epoch]
        marked = any(VALIDATION_CHANGED in row for row in self._every_row[len(rows) :])
        if rows and (marked or self.changes_validation):
            rows[-1] = rows[-1] | {VALIDATION_CHANGED: 1}
        return rows

    def describe(self) -> list[str]:
        lines = [f"  {name}: {before} -> {after}" for name, (before, after) in self.changed.items()]
        if self.changes_validation and (self.source / BEST).is_file():
            lines.append(
                f"Validation has changed, so {BEST.name} is chosen afresh. The earlier one is kept as "
                f"{self._earlier(BEST).name}."
            )
        return lines

    def write(self) -> None:
        folder, rows, changes_validation = self.folder, self.rows, self.changes_validation
        carry_over(self.source, folder, self.last_epoch)
        write_text(folder / METRICS, metrics_csv(rows))
        if changes_validation and (folder / BEST).is_file():
            (folder / BEST).replace(self._earlier(BEST))
        if self.config and folder == self.source:
            if self.changed and not self._earlier(CONFIG).exists():
                copy_file(folder / CONFIG, self._earlier(CONFIG))
            first_start = {
                "ckpt_path": read_config(folder / CONFIG).get("ckpt_path")
            }  # it must repeat the run
            text = yaml.safe_dump(self.config | first_start, sort_keys=False, allow_unicode=True)
            write_text(folder / CONFIG, text)

    @cached_property
    def _every_row(self) -> list[Row]:
        return read_rows(self.source)

    def _earlier(self, file: Path) -> Path:
        return self.folder / file.with_stem(f"{file.stem}-before-{self.last_epoch + 1:04d}")


def _temperature(options: dict[str, Any]) -> float | None:
    own = options.get("data.val_temperature")
    return options.get("data.temperature") if own is None else own
