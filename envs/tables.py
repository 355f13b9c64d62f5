"""The one reader of a file's rows, for tasks and demonstrations: JSON Lines, JSON, CSV, TSV and Parquet."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from envs.csv_rows import csv_rows
from envs.errors import UserError
from envs.extras import import_extra
from envs.json_rows import json_rows, read_text

_DELIMITED = (".csv", ".tsv")
SUFFIXES = (".jsonl", ".ndjson", ".json", *_DELIMITED, ".parquet")


class Place(NamedTuple):
    line: int  # on which the row starts; 0 in Parquet and in a dataset
    number: int  # of the row; 0 where the line says enough

    def __str__(self) -> str:
        return ", ".join(
            f"{word} {value}" for word, value in zip(("line", "row"), self, strict=True) if value
        )


Placed = Iterator[tuple[Place, Any]]


def file_rows(path: Path, what: str) -> Placed:
    """The suffix names the format, and any other is JSON. `what` is the file's name in messages."""
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        return _parquet_rows(path, what)
    text = read_text(path, what)
    if suffix in _DELIMITED:
        return ((Place(line, 0), row) for line, row in csv_rows(text, path))
    return ((Place(line, number), row) for line, number, row in json_rows(text, path))


def _parquet_rows(path: Path, what: str) -> Placed:
    arrow, parquet = import_extra("pyarrow", "datasets"), import_extra("pyarrow.parquet", "datasets")
    try:
        file = parquet.ParquetFile(path)
        kind, batches = arrow.struct(file.schema_arrow), file.iter_batches(256, use_threads=False)
        has_json = "extension<arrow.json>" in str(kind)
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), start=1):
            yield Place(0, number), _decoded(row, kind) if has_json else row
    except (arrow.ArrowException, OSError, ValueError) as error:
        raise UserError(f"Cannot read {what}, {path}: {error}") from error


def _decoded(value: Any, kind: Any) -> Any:
    """Arrow gives a value of its JSON type as text. `datasets` stores objects whose keys vary so."""
    if isinstance(value, dict):
        return {key: _decoded(one, kind.field(key).type) for key, one in value.items()}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_decoded(one, kind.value_type) for one in value]
    is_json = isinstance(value, str) and getattr(kind, "extension_name", "") == "arrow.json"
    return json.loads(value) if is_json else value
