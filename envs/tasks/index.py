"""Task files as one SQLite file in the user's cache, so that a worker reads only the rows that it plays."""

import hashlib
import json
import pickle
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from envs.base import FIRST_TEST_SEED, Split
from envs.cache import Lease, cache_folder, current_version
from envs.errors import UserError
from envs.hosting.memo import once
from envs.tasks.questions import Asked, Question, guess_question, opening_of, question_in
from envs.tasks.rows import Row, rows_of, stamp_of

INDEX_FORMAT = 4
BUCKETS = 10  # one is for validation, and one for testing
MOST_SPELLINGS = 2  # of a question, on average
_TASK_ID = "lower(hex(substr(id, 1, 6)))"  # `_task_id`, in SQL
Source = str | PathLike[str] | None


class TaskIndex:
    """Rows that agree in the column `key` stay in one split. With `is_prompt`, the model sees only that."""

    def __init__(self, sources: Mapping[Split, Source], key: str | None, is_prompt: bool = False) -> None:
        self.sources = {split: fspath(source) for split, source in sources.items() if source is not None}
        self.key, self.is_prompt = key, is_prompt
        self._file = once(f"tasks {self.sources} {key}", self._built)
        [[facts]] = self._select("facts from about")
        self.counts, self.notices, self._question = pickle.loads(facts)

    def count(self, split: Split) -> int:
        """Of a split that is to be played, and so must have tasks."""
        if not self.counts[split]:
            raise UserError(
                f"There are no {split} tasks. Name a file of them as the environment's `{split}`."
            )
        return self.counts[split]

    def task(self, split: Split, seed: int) -> tuple[str, Row]:
        """Its id and its row. Any run of seeds meets every task before it meets one again."""
        count = self.count(split)
        place = (seed - FIRST_TEST_SEED if split == "test" and seed >= FIRST_TEST_SEED else seed) % count
        query = f"id, row from {split}_order join rows using (number) where place = ?"
        [[identity, row]] = self._select(query, place + 1)
        return _task_id(identity), pickle.loads(row)

    def row(self, task: str) -> Row | None:
        """By its id, as the file has it, whatever an episode's tools have since done to their own copy."""
        found = self._select(f"row from rows where {_TASK_ID} = ? limit 1", task)
        return next((pickle.loads(row) for [row] in found), None)

    def rows(self, split: Split) -> Iterator[Row]:
        return (pickle.loads(row) for [row] in self._select("row from rows where split = ?", split))

    def questions(self, *splits: Split) -> Iterator[tuple[str, Asked]]:
        """Each task's id, and what it asks; nothing, where no column tells that."""
        for split in splits:
            for identity, row in self._select("id, row from rows where split = ?", split):
                yield _task_id(identity), self._question.of(pickle.loads(row)) if self._question else ()

    def longest_prompts(self, split: Split) -> Iterator[tuple[str, Any]]:
        """Where each is in its file, and the prompt."""
        numbers = self._select("number from rows where split = ? order by size desc", split)
        for [number] in numbers if self.is_prompt else ():
            [[origin, row]] = self._select("origin, row from rows where number = ?", number)
            yield origin, pickle.loads(row)[self.key]

    def prompts_that_may_hold(self, texts: Sequence[str], split: Split) -> Iterator[tuple[str, Any]]:
        """Likewise. A pickle holds text as it is, so most rows need not be loaded."""
        query = f"origin, row from rows where split = ? and ({' or '.join(['instr(row, ?)'] * len(texts))})"
        for origin, row in self._select(query, split, *map(str.encode, texts)) if self.is_prompt else ():
            yield origin, pickle.loads(row)[self.key]

    def traits(self) -> dict[str, Any]:
        return {"notices": tuple(self.notices), "rows": self}

    def _select(self, query: str, *values: Any) -> Iterator[tuple[Any, ...]]:
        with closing(sqlite3.connect(f"{self._file.path.as_uri()}?immutable=1", uri=True)) as database:
            yield from database.execute(f"select {query}", values)

    def _built(self) -> Lease:
        def version() -> str:
            stamps = {split: stamp_of(source) for split, source in self.sources.items()}
            return _digest([INDEX_FORMAT, stamps]).hex()

        def write(file: Path) -> None:
            with closing(sqlite3.connect(file)) as database, database:
                self._fill(database)
            if version() != expected:
                raise UserError(f"{self.sources['train']}, or a held-out file, changed while it was read.")

        places = {split: Path(source).expanduser().absolute() for split, source in self.sources.items()}
        family = cache_folder() / "tasks" / f"{_digest([places, self.key, self.is_prompt]).hex()}.sqlite"
        return current_version(family, expected := version(), write)

    def _fill(self, database: sqlite3.Connection) -> None:
        database.executescript(
            "pragma journal_mode = off; pragma synchronous = off; pragma cache_size = -65536;"
            "create table rows (number integer primary key, split, id, value, origin, size, row, asked);"
            "create table about (facts);"
        )
        run, notices, is_carved = database.execute, [], "val" not in self.sources
        for split, source in self.sources.items():
            insert = "insert into rows values (null, ?, ?, ?, ?, ?, ?, null)"
            if not database.executemany(insert, self._records(split, source)).rowcount:
                raise UserError(f"{source} holds no tasks.")
        first_copies = "select min(number) from rows group by split, id"
        if copies := run(f"delete from rows where number not in ({first_copies})").rowcount:
            notices.append(
                f"{copies:,} tasks repeat an earlier row exactly, and are played only as that one."
            )

        def rows() -> Iterator[tuple[str, Row]]:
            return (
                (split, pickle.loads(row)) for split, row in database.execute("select split, row from rows")
            )

        chosen = None if self.key is None else question_in(rows, (self.key,))
        shown = chosen if chosen and self.is_prompt else guess_question(rows) or chosen
        # Where all tasks open alike, the rest of the row is what tells them apart.
        key = "value" if run("select count(distinct value) from rows").fetchone()[0] >= 3 else "id"
        leaked = _drop_training_copies(database, key)
        if question := chosen or shown:
            _note_questions(database, question)
        # A file is split by its exact values, so that no task that an earlier run has trained on becomes a
        # held-out one. Where most questions have copies, that would leave few to train on.
        counted = f"select count(distinct {key}) > {MOST_SPELLINGS} * count(distinct asked) from rows"
        key = "asked" if question and run(counted).fetchone()[0] else key
        if is_carved:
            _hold_out(database, key, "val", 0)
            if "test" not in self.sources:
                _hold_out(database, key, "test", 1)
        if question:
            leaked += _drop_training_copies(database, key := "asked")
        by = "" if chosen or not shown or self.is_prompt else _guessed(shown)
        if leaked:
            notices.append(f"{leaked:,} training tasks are held-out tasks too, and are not trained on.{by}")
        tests = f"select {key} from rows where split = 'test'"
        if both := run(f"select count(*) from rows where split = 'val' and {key} in ({tests})").fetchone()[0]:
            notices.append(f"{both:,} validation tasks are test tasks too.")
        counts = {split: _put_in_order(database, split) for split in ("train", "val", "test")}
        if not counts["train"]:
            raise UserError(
                f"Every task of {self.sources['train']} is held out too. Give `val` and `test` other tasks, "
                f"or leave them out, and a part of `train` is set aside.{by}"
            )
        if is_carved and counts["train"] >= 100 and counts["val"] > counts["train"] / 3:
            notices.append(
                f"Tasks that open alike stay together, so {counts['val']:,} are set aside for validation and "
                f"only {counts['train']:,} are trained on. Name files of your own as `val` and `test`."
            )
        run(f"create index task_ids on rows ({_TASK_ID})")
        run("insert into about values (?)", (pickle.dumps([counts, notices, shown]),))

    def _records(self, split: str, source: str) -> Iterator[tuple[Any, ...]]:
        for place, row in rows_of(source, split):
            if self.key is not None and self.key not in row:
                raise UserError(f"{place} has no column {self.key!r}. It has {list(row)}.")
            value = row if self.key is None else row[self.key]
            try:
                opening = opening_of(value) if self.is_prompt else []
            except ValueError as error:
                raise UserError(f"{place}, column {self.key!r}: {error}") from error
            size = sum(len(message["content"].encode(errors="replace")) for message in opening)
            yield split, _digest(row), _digest(value, any_spacing=True), place, size, pickle.dumps(row)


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


def _note_questions(database: sqlite3.Connection, question: Question) -> None:
    database.create_function("asked_in", 1, lambda row: _digest(question.of(pickle.loads(row)) or row.hex()))
    database.execute("update rows set asked = asked_in(row)")


def _drop_training_copies(database: sqlite3.Connection, key: str) -> int:
    held_out = f"select {key} from rows where split != 'train'"
    return database.execute(f"delete from rows where split = 'train' and {key} in ({held_out})").rowcount


def _put_in_order(database: sqlite3.Connection, split: str) -> int:
    database.execute(f"create table {split}_order (place integer primary key, number)")
    ordered = f"insert into {split}_order (number) select number from rows where split = ? order by id"
    return database.execute(ordered, (split,)).rowcount


def _guessed(question: Question) -> str:
    names = ", ".join(map(repr, question.columns))
    return f" Tasks that agree in {names} count as one. Set split_by to the column that tells tasks apart."


def _task_id(digest: bytes) -> str:
    return digest.hex()[:12]


def _digest(value: Any, any_spacing: bool = False) -> bytes:
    text = value if any_spacing and isinstance(value, str) else json.dumps(value, sort_keys=True, default=str)
    return hashlib.blake2b(
        (" ".join(text.split()) if any_spacing else text).encode(errors="surrogatepass"), digest_size=12
    ).digest()
