"""The rows of a JSON Lines file or of one JSON array, each with its place."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from envs.errors import UserError

_SPACE = re.compile(r"\s*")


def read_text(path: Path, what: str) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"Cannot read {what}, {path}: {error}") from error
    except UnicodeDecodeError as error:
        if path.suffix in (".gz", ".zip", ".bz2", ".xz", ".zst"):
            raise UserError(f"Cannot read {what}, {path}: it is compressed. Unpack it first.") from error
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"Cannot read {what}, {path}, line {line}: save it as UTF-8. {error}") from error


def json_rows(text: str, path: Path) -> Iterator[tuple[int, int, Any]]:
    """Each row, after the line on which it starts and its number in the array; 0 if there is none."""
    decoder, line, counted, number = json.JSONDecoder(), 1, 0, 0

    def after_space(position: int) -> int:
        return _SPACE.match(text, position).end()  # type: ignore[union-attr]

    position = after_space(0)
    in_array = text.startswith("[", position)
    position = after_space(position + in_array)
    while position < len(text) or in_array:
        line, counted = line + text.count("\n", counted, position), position
        if in_array and text.startswith("]", position):
            if after_space(position + 1) < len(text):
                raise UserError(
                    f'{path}, line {line}: more follows the array. Rows need "messages" around them.'
                )
            return
        try:
            row, end = decoder.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            raise UserError(f"{path}, line {line}: the row that starts here is not JSON. {error}") from error
        number += in_array
        yield line, number, row
        position = after_space(end)
        if in_array and text.startswith(",", position):
            position = after_space(position + 1)
