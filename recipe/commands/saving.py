"""Adds the episodes that `play` shows to a file of demonstrations."""

import json
import os
from pathlib import Path

from datamodules.demos.files import cut_row_in, read_conversations
from datamodules.playing.game import Game
from envs.base import FIRST_TRAINING_SEED
from envs.errors import UserError
from envs.json_rows import json_rows, read_text
from recipe.runs.files import write_text


class DemoFile:
    """A file that cannot take more is refused before anything is played."""

    def __init__(self, path: Path, max_chars: int, usual_instructions: str, only_successes: bool) -> None:
        self.path, self._usual, self._only_successes = path, usual_instructions, only_successes
        self.next_task = self.saved = 0
        if path.suffix.lower() in (".csv", ".tsv", ".parquet"):
            raise UserError(
                f"--save writes JSON Lines, which would not be read from {path}. End it in .jsonl."
            )
        if not path.exists():
            write_text(path, "")
        text = read_text(path, "--save")
        cut = cut_row_in(path)
        if (text := text.removesuffix(cut.decode())).strip():
            rows = read_conversations(path, max_chars)
            if "#" in rows[0].place:
                raise UserError(f"{path} is one JSON array. --save adds to a JSON Lines file.")
            numbers = [
                row["number"] for *_, row in json_rows(text, path) if isinstance(row.get("number"), int)
            ]
            self.next_task = max(numbers, default=len(rows) - 1) + 1
        if cut:
            os.truncate(path, path.stat().st_size - len(cut))

    def add(self, game: Game) -> bool:
        episode = game.episode
        is_sound = episode.trainable and not (episode.failed or game.flaw)
        if not is_sound or (self._only_successes and not episode.success):
            return False
        facts = {"task": episode.task, "return": episode.total_reward, "success": episode.success}
        facts["number"] = game.task.seed - FIRST_TRAINING_SEED
        rows = game.conversation.demonstrations(self._usual)
        self._append("".join(f"{json.dumps(facts | row)}\n" for row in rows).encode())
        self.saved += 1
        return True

    def _append(self, rows: bytes) -> None:
        """All of them or none, unless the process is killed: readers leave out the row that it then cuts."""
        try:
            with self.path.open("a+b", buffering=0) as file:
                size = file.seek(0, os.SEEK_END)
                file.seek(max(0, size - 1))
                left = b"\n" * (file.read(1) not in (b"", b"\n")) + rows
                try:
                    while left:
                        left = left[file.write(left) :]
                    os.fsync(file.fileno())
                except BaseException:
                    file.truncate(size)
                    raise
        except OSError as error:
            raise UserError(f"Cannot write {self.path}: {error.strerror}.") from error
