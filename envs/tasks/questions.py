"""What a task asks, in a form that is the same however a file spells it."""

import itertools
import json
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from envs.messages import Message, calls_of, tidy_messages
from envs.padding import was_tabled, without_nulls
from envs.tasks.rows import Row

Asked = tuple[str, ...]
Rows = Callable[[], Iterable[tuple[str, Row]]]  # each with the split of its file

# Words in the names of columns.
SHOWN = {"prompt", "question", "query", "instruction", "problem", "task", "messages", "input", "context"}
HIDDEN = {"id", "idx", "index", "uid", "uuid", "answer", "solution", "target", "label", "output", "response"}
HIDDEN |= {"completion", "reference", "gold", "expected", "rationale", "explanation"}
FEWEST_QUESTIONS = 3  # where all tasks open alike, something else tells them apart
# A column whose values recur more often than this is a kind of task. One that is named as a question may.
MOST_COPIES, MOST_NAMED_COPIES = 4, 20
SAMPLED_ROWS = 1000  # that show which columns a file has
_INVISIBLE = dict.fromkeys(map(ord, "\u00ad\u200b\u200c\u200d\u200e\u200f\u2060\ufeff"))


@dataclass(frozen=True)
class Question:
    """The columns that tell a file's tasks apart, and whether their system messages do."""

    columns: tuple[str, ...]
    with_system: bool = False

    def of(self, row: Row) -> Asked:
        return tuple(text for name in self.columns for text in _texts(row.get(name), self.with_system))


def opening_of(prompt: Any) -> list[Message]:
    if isinstance(prompt, str) and prompt.strip():
        return [{"role": "user", "content": prompt}]
    if not isinstance(prompt, list) or not prompt:
        raise ValueError(f"a prompt must be text or a list of messages, not {prompt!r:.40}")
    messages = tidy_messages(without_nulls(prompt) if was_tabled(prompt) else prompt)
    if messages[-1]["role"] not in ("user", "tool"):
        raise ValueError("a prompt must end with the user's message, or the model would be shown its answer")
    return messages


def loosely(text: str) -> str:
    """Without what Unicode's forms, letter case and spacing make differ."""
    if not text.isascii():
        text = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", text).casefold())
        text = text.translate(_INVISIBLE)
    return " ".join(text.lower().split())


def asked_in(messages: Sequence[Message], with_system: bool = False) -> Asked:
    kept = (one for one in messages if with_system or one["role"] != "system")
    return tuple(filter(None, (loosely(one["content"] or _as_json(calls_of(one) or "")) for one in kept)))


def question_in(rows: Rows, columns: tuple[str, ...], most_copies: int | None = None) -> Question | None:
    """None if the columns do not tell these rows apart."""
    bare, whole = Question(columns), Question(columns, with_system=True)
    count, said, all_said = 0, set(), set()
    for count, (split, row) in enumerate(rows(), start=1):  # noqa: B007
        everything = whole.of(row)
        said.add((split, hash(bare.of(row) if len(everything) > 1 else everything)))
        all_said.add((split, hash(everything)))
    # A system message is a part of the task where one file has one question under several.
    question, asked = (whole, all_said) if len(all_said) > len(said) else (bare, said)
    distinct = len({digest for _, digest in asked})
    return question if distinct >= max(FEWEST_QUESTIONS, count / (most_copies or count)) else None


def guess_question(rows: Rows) -> Question | None:
    """For a program, which alone knows what it shows the model."""
    sample = [row for _, row in itertools.islice(rows(), SAMPLED_ROWS)]
    names = sorted(name for name in {name for row in sample for name in row} if _word(name) not in HIDDEN)
    texts = [name for name in names if all(isinstance(row.get(name), str | list) for row in sample)]
    longest = sorted(texts, key=lambda name: -fmean(len(str(row[name])) for row in sample))
    candidates = [(tuple(name for name in names if _word(name) in SHOWN), MOST_NAMED_COPIES)]
    candidates += [((name,), MOST_COPIES) for name in longest] + [(tuple(names), MOST_COPIES)]
    return next(filter(None, (question_in(rows, *one) for one in candidates if one[0])), None)


def _word(name: str) -> str:
    return name.lower().rpartition("_")[2]


def _texts(value: Any, with_system: bool) -> Asked:
    if isinstance(value, list) and value:
        with suppress(ValueError):  # a program's list need not be messages
            return asked_in(tidy_messages(value), with_system)
    return () if value is None else (loosely(_as_json(value)),)


def _as_json(value: Any) -> str:
    """A number is then as a CSV file has it."""
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True, default=str)
