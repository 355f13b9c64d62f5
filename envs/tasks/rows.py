"""The rows of a task file, a folder of them, or a dataset on the hub."""

import hashlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from envs.dataset_rows import dataset_rows, is_one_saved_split
from envs.errors import UserError
from envs.tables import SUFFIXES, Placed, file_rows
from envs.versions import sha256_of

Row = dict[str, Any]

_DATASET = re.compile(r"(?P<name>[^:@]+)(?::(?P<config>[^:@]+))?(?:@(?P<split>.+))?")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def stamp_of(source: str) -> str:
    """A hash of the content, wherever it lies. A hub's dataset is taken to stay as it is."""
    path = _path_of(source)
    try:
        if path.is_dir():
            files = sorted(one.relative_to(path) for one in path.rglob("*") if (path / one).is_file())
            choice = "" if Path(source).expanduser() == path else re.sub("^[^:@]*", "", source)
            # File names decide the splits. What git and the hub's client keep holds times.
            facts = [
                choice,
                *(
                    f"{one} {sha256_of(path / one)}"
                    for one in files
                    if one.parts[0] not in (".git", ".cache")
                ),
            ]
        else:
            facts = [path.suffix.lower(), sha256_of(path)] if path.is_file() else [source]
    except OSError as error:
        raise UserError(f"Cannot read {source}: {error}") from error
    return hashlib.sha256(ascii(facts).encode()).hexdigest()


def rows_of(source: str, split: str) -> Iterator[tuple[str, Row]]:
    path = _path_of(source)
    if path.suffix.lower() in SUFFIXES and not path.is_dir():
        if not path.is_file():
            raise UserError(f"There is no task file {path}. A relative path starts at {Path.cwd()}.")
        placed = file_rows(path, "the tasks")
    elif path.is_dir() or (not path.exists() and _HUB_ID.fullmatch(re.split("[:@]", source)[0])):
        placed = _dataset(source, split)
    else:
        raise UserError(
            f"{source} is no task file ({', '.join(SUFFIXES)}), no folder, and no hub id such as owner/name."
        )
    for place, row in placed:
        if not isinstance(row, dict):
            raise UserError(f"{source}, {place}: a task must be an object with named columns.")
        yield f"{source}, {place}", row


def _path_of(source: str) -> Path:
    path = Path(source).expanduser()
    folder = Path(re.split("[:@]", source)[0]).expanduser()
    return folder if not path.exists() and folder.is_dir() else path


def _dataset(source: str, split: str) -> Placed:
    if (named := _DATASET.fullmatch(source)) is None:
        raise UserError(f"A dataset is named as NAME, NAME:CONFIG or NAME:CONFIG@SPLIT, not {source}.")
    path = Path(named["name"]).expanduser()
    usual = "train" if is_one_saved_split(path) else {"val": "validation"}.get(split, split)
    return dataset_rows(str(path), named["config"], named["split"] or usual, "the tasks")
