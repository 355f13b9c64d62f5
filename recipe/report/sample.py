"""Chooses the episodes that a report shows, within a budget of bytes, whatever the size of the run."""

import itertools
import json
import random
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from envs.errors import UserError
from recipe.config.scrubbing import scrubbed_json
from recipe.report.plays import Play, batches_of_plays
from recipe.report.shown import MAX_CHARS, MAX_TURNS, shown
from recipe.runs.folder import StoredRun

EPISODE_FORMAT = 1  # the newest that this reads; importing the writer's would import torch
MAX_FILES = {"train": 40, "val": 16, "test": 1}
MAX_EPISODES = 4000
EPISODES_A_FILE = 4  # or fewer files are chosen

File = tuple[str, int, Path]
Place = tuple[int, int]  # a line's number and offset
Draw = tuple[Place, dict[str, Any]]  # with what the rest of its file says about it


def sample_episodes(run: StoredRun, milestones: list[float], budget: int) -> dict[str, Any]:
    """Files give one episode each in turn. Where episodes are long, fewer files are chosen."""
    every_file = chosen = list(run.episode_files())
    if sum(_size(path) for *_, path in every_file) > budget:
        newest = max(every_file, key=lambda file: (file[0] == "train", file[1]))
        sizes = list(map(_bytes, _episodes(newest, _drawn(newest)[:8])))
        affordable = budget * len(sizes) / max(1, sum(sizes))
        chosen = _spread(every_file, milestones, affordable / EPISODES_A_FILE / sum(MAX_FILES.values()))
    latest = max((file for file in chosen if file[0] == "train"), default=None)
    chosen = sorted(chosen, key=lambda file: (file != latest, file[0] != "val" or file[1] not in milestones))
    lines = {file: _drawn(file) for file in chosen}
    rounds = itertools.zip_longest(*(_episodes(file, draws) for file, draws in lines.items()))
    episodes, spent = [], 0
    for episode in itertools.islice(filter(None, itertools.chain.from_iterable(rounds)), MAX_EPISODES):
        if (spent := spent + _bytes(episode)) > budget:
            break
        episodes.append(episode)
    used = {(episode["split"], episode["epoch"]) for episode in episodes}
    held = sum(len(draws) for file, draws in lines.items() if file[:2] in used)
    note = f"All {held:,} episodes are here."
    if is_sample := len(used) < len(every_file) or len(episodes) < held:
        note = (
            f"A sample of {len(episodes):,} episodes, drawn at random and evenly from the {held:,} in "
            f"{len(used):,} of the run's {len(every_file):,} episode files, spread over its epochs. "
            "Validation files give the same tasks."
        )
    episodes.sort(key=lambda episode: (-episode["epoch"], episode["split"] != "train", episode["line"]))
    clipping = f"Past {MAX_CHARS:,} characters or {MAX_TURNS} turns, the middle is left out."
    return {"episodes": episodes, "is_sample": is_sample, "note": f"{note} {clipping}"}


def _spread(files: list[File], milestones: list[float], share: float) -> list[File]:
    chosen = {file for file in files if file[0] == "val" and file[1] in milestones}
    for split, most in MAX_FILES.items():
        own, count = sorted(file for file in files if file[0] == split), max(2, int(most * min(1, share)))
        chosen |= {own[round(step * (len(own) - 1) / (count - 1))] for step in range(count) if own}
    return sorted(chosen)


def _bytes(episode: dict[str, Any]) -> int:
    return len(json.dumps(episode, separators=(",", ":")).replace("<", "\\u003c"))


def _size(path: Path) -> int:
    with suppress(FileNotFoundError):  # a resume may have just removed it
        return path.stat().st_size
    return 0


def _lines(path: Path) -> Iterator[tuple[Place, bytes]]:
    """Those that hold something."""
    offset = 0
    with suppress(FileNotFoundError), path.open("rb") as file:
        for number, line in enumerate(file, start=1):
            if line.strip():
                yield (number, offset), line
            offset += len(line)


def _drawn(file: File) -> list[Draw]:
    """All its lines in a random order, which is the same for files of one shape."""
    split, _, path = file
    if split == "val":
        plays = {}
        for place, line in _lines(path):
            with _reading(path, place[0]):
                plays[place] = Play.of(_parsed(line))
        batches = batches_of_plays(plays)
    else:
        batches = [[(place, {})] for place, _ in _lines(path)]
    return [draw for batch in random.Random(0).sample(batches, len(batches)) for draw in batch]


def _episodes(file: File, draws: list[Draw]) -> Iterator[dict[str, Any]]:
    split, epoch, path = file
    for (number, offset), more in draws:
        try:
            with _reading(path, number), path.open("rb") as lines:
                lines.seek(offset)
                episode = shown(_parsed(lines.readline()))
        except FileNotFoundError:
            return
        yield {"split": split, "epoch": epoch, "line": number, **episode, **more}


def _parsed(line: bytes) -> dict[str, Any]:
    row = json.loads(scrubbed_json(line.decode()))  # an older run may hold a key
    if row["format"] > EPISODE_FORMAT:
        raise ValueError(f"it has format {row['format']}, and this release reads up to {EPISODE_FORMAT}")
    return row


@contextmanager
def _reading(path: Path, number: int) -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise UserError(f"{path}, line {number}, is not an episode: {error}") from error
