"""Task files as one SQLite file in the user's cache, so that a worker reads only the rows that it plays."""

import hashlib
import json
import pickle
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from os import PathLike, fspath
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from envs.base import FIRST_TEST_SEED, Split
from envs.errors import UserError
from envs.hosting.memo import once
from envs.tasks.rows import Row, rows_of, stamp_of

INDEX_FORMAT = 1
BUCKETS = 10  # one is for validation, and one for testing
Source = str | PathLike[str] | None


class TaskIndex:
    """Rows with one value in the column `key` stay in one split. `check` refuses a bad value."""

    def __init__(
        self, sources: Mapping[Split, Source], key: str | None, check: Callable[[Any], object] = id
    ) -> None:
        self.sources = {split: fspath(source) for split, source in sources.items() if source is not None}
        self.key, self._check = key, check
        self._file = once(f"tasks {self.sources} {key}", self._built)
        with closing(self._opened()) as database:
            self.counts, self.notices = json.loads(database.execute("select facts from about").fetchone()[0])

    def task(self, split: Split, seed: int) -> tuple[str, Row]:
        """Its id and its row. Any run of seeds meets every task before it meets one again."""
        if not (count := self.counts[split]):
            raise UserError(
                f"There are no {split} tasks. Name a file of them as the environment's `{split}`."
            )
        place = (seed - FIRST_TEST_SEED if split == "test" and seed >= FIRST_TEST_SEED else seed) % count
        with closing(self._opened()) as database:
            query = f"select id, row from {split}_order join rows using (number) where place = ?"
            identity, row = database.execute(query, (place + 1,)).fetchone()
        return identity.hex()[:12], pickle.loads(row)

    def held_out(self, texts: Iterable[str]) -> list[str]:
        """Those that a held-out task's prompt has, and no training task's."""
        wanted = {text: _spaced(text) for text in texts}
        with closing(self._opened()) as database:
            found = {one for row in _rows(database, "!=") for one in self._texts(row)} & set(wanted.values())
            for row in _rows(database, "=") if found else ():
                found.difference_update(self._texts(row))
        return [text for text, spaced in wanted.items() if spaced in found]

    def _texts(self, row: Row) -> list[str]:
        value = list(row.values()) if self.key is None else row[self.key]
        parts = value if isinstance(value, list) else [value]
        texts = (part.get("content") if isinstance(part, dict) else part for part in parts)
        return [_spaced(text) for text in texts if isinstance(text, str)]

    def traits(self) -> dict[str, Any]:
        return {"notices": tuple(self.notices), "task_counts": self.counts}

    def _opened(self) -> sqlite3.Connection:
        return sqlite3.connect(f"{self._file.as_uri()}?immutable=1", uri=True)

    def _built(self) -> Path:
        from filelock import FileLock
        from platformdirs import user_cache_path  # slow to import, and only a first worker needs them

        stamps = {split: stamp_of(source) for split, source in self.sources.items()}
        folder = user_cache_path("turn-ppo-recipe").absolute() / "tasks"
        file = folder / f"{_digest([INDEX_FORMAT, stamps, self.key]).hex()}.sqlite"
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(file.with_suffix(".lock")):
            if not file.exists():
                (partial := file.with_suffix(".partial")).unlink(missing_ok=True)
                try:
                    with closing(sqlite3.connect(partial)) as database, database:
                        self._fill(database)
                    partial.rename(file)
                finally:
                    partial.unlink(missing_ok=True)
        return file

    def _fill(self, database: sqlite3.Connection) -> None:
        database.executescript(
            "pragma journal_mode = off; pragma synchronous = off; pragma cache_size = -65536;"
            "create table rows (number integer primary key, split, id, value, row);"
            "create table about (facts);"
        )
        run, notices = database.execute, []
        for split, source in self.sources.items():
            insert = "insert into rows (split, id, value, row) values (?, ?, ?, ?)"
            if not database.executemany(insert, self._records(split, source)).rowcount:
                raise UserError(f"{source} holds no tasks.")
        first_copies = "select min(number) from rows group by split, id"
        if copies := run(f"delete from rows where number not in ({first_copies})").rowcount:
            notices.append(
                f"{copies:,} tasks repeat an earlier row exactly, and are played only as that one."
            )
        run("create index by_value on rows (value, split)")
        # Where all tasks open alike, the rest of the row is what tells them apart.
        key = "value" if run("select count(distinct value) from rows").fetchone()[0] >= 3 else "id"
        held_out = f"select {key} from rows where split != 'train'"
        if leaked := run(f"delete from rows where split = 'train' and {key} in ({held_out})").rowcount:
            notices.append(f"{leaked:,} training tasks are held-out tasks too, and are not trained on.")
        shared = f"select count(*) from rows where split = 'val' and {key} in ({held_out} and split = 'test')"
        if both := run(shared).fetchone()[0]:
            notices.append(f"{both:,} validation tasks are test tasks too.")
        if "val" not in self.sources:
            _hold_out(database, key, "val", 0)
            if "test" not in self.sources:
                _hold_out(database, key, "test", 1)
        counts: dict[str, int] = {}
        for split in ("train", "val", "test"):
            run(f"create table {split}_order (place integer primary key, number)")
            ordered = (
                f"insert into {split}_order (number) select number from rows where split = ? order by id"
            )
            counts[split] = run(ordered, (split,)).rowcount
        if not counts["train"]:
            raise UserError(
                f"Every task of {self.sources['train']} is held out too. Give `val` and `test` other tasks, "
                "or leave them out, and a part of `train` is set aside."
            )
        notices += _doubts(database, counts, "val" not in self.sources, self.key is None)
        run("insert into about values (?)", (json.dumps([counts, notices]),))

    def _records(self, split: str, source: str) -> Iterator[tuple[str, bytes, bytes, bytes]]:
        for place, row in rows_of(source, split):
            if self.key is not None and self.key not in row:
                raise UserError(f"{place} has no column {self.key!r}. It has {list(row)}.")
            value = row if self.key is None else row[self.key]
            try:
                self._check(value)
            except ValueError as error:
                raise UserError(f"{place}, column {self.key!r}: {error}") from error
            yield split, _digest(row), _digest(value, loosely=True), pickle.dumps(row)


def _hold_out(database: sqlite3.Connection, key: str, split: str, bucket: int) -> None:
    """By a hash of the content, so that adding rows to a file moves none into training."""
    database.create_function("bucket", 1, lambda digest: int.from_bytes(digest) % BUCKETS, deterministic=True)
    move = "update rows set split = ? where split = 'train' and"
    left = f"from rows where split = 'train' and bucket({key}) != {bucket}"
    if database.execute(f"select count(*) {left}").fetchone()[0] == 0:
        left = "from rows where split = 'train'"
    elif database.execute(f"{move} bucket({key}) = {bucket}", (split,)).rowcount:
        return
    if database.execute(f"select count(distinct {key}) {left}").fetchone()[0] > 1:  # a very small file
        database.execute(f"{move} {key} = (select min({key}) {left})", (split,))


def _doubts(
    database: sqlite3.Connection, counts: dict[str, int], is_carved: bool, by_whole_rows: bool
) -> Iterator[str]:
    if is_carved and counts["train"] >= 100 and counts["val"] > counts["train"] / 3:
        yield (
            f"Tasks that open alike stay together, so {counts['val']:,} are set aside for validation and "
            f"only {counts['train']:,} are trained on. Name files of your own as `val` and `test`."
        )
    cells: dict[str, set[str]] = defaultdict(set)
    for row in _rows(database, "!=") if by_whole_rows else ():
        for name in (name for name in row if isinstance(row[name], str)):
            cells[name].add(row[name])
    # Of the columns that tell tasks apart, the longest is most likely the question.
    telling = [name for name in cells if 2 * len(cells[name]) >= counts["val"] + counts["test"] > 4]
    if column := max(telling, key=lambda name: fmean(map(len, cells[name])), default=None):
        trained = (row.get(column) for row in _rows(database, "="))
        if shared := sum(isinstance(cell, str) and cell in cells[column] for cell in trained):
            yield (
                f"{shared:,} training tasks have the same {column!r} as a held-out one. If they are the same "
                f"tasks, held-out results will be too high: set split_by={column}."
            )


def _rows(database: sqlite3.Connection, comparison: Literal["=", "!="]) -> Iterator[Row]:
    return (
        pickle.loads(row)
        for [row] in database.execute(f"select row from rows where split {comparison} 'train'")
    )


def _spaced(text: str) -> str:
    return " ".join(text.split())


def _digest(value: Any, loosely: bool = False) -> bytes:
    text = value if loosely and isinstance(value, str) else json.dumps(value, sort_keys=True, default=str)
    return hashlib.blake2b(
        (_spaced(text) if loosely else text).encode(errors="surrogatepass"), digest_size=12
    ).digest()
