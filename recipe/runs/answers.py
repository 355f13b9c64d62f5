"""The file of what hosted models have answered: a line for each, added as it comes."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from recipe.config.scrubbing import scrubbed_json


def read_answers(file: Path) -> dict[str, Any]:
    answers = {}
    for line in file.read_bytes().splitlines() if file.is_file() else ():
        with suppress(ValueError):  # a crash cut it short, so it is asked again
            row = json.loads(line)
            answers[row["question"]] = row["answer"]
    return answers


def add_answer(file: Path, question: str, answer: Any) -> None:
    line = scrubbed_json(json.dumps({"format": 1, "question": question, "answer": answer})).strip()
    with file.open("a", encoding="utf-8") as lines:
        lines.write("\n" * bool(lines.tell()) + line)  # so that it never joins a line that was cut
