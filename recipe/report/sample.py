"""Chooses the episodes that a report shows, within a budget of bytes, whatever the size of the run."""

import itertools
import json
import math
import random
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from envs.errors import UserError
from envs.messages import spell_call
from recipe.config.scrubbing import scrubbed_json
from recipe.runs.folder import StoredRun

EPISODE_FORMAT = 1  # the newest that this reads; importing the writer's would import torch
MAX_FILES = {"train": 40, "val": 16, "test": 1}
MAX_EPISODES = 4000
EPISODES_A_FILE = 4  # or fewer files are chosen
MAX_CHARS, MAX_TURNS = 4000, 100
TURN_NUMBERS = ("reward", "kl_penalty", "value", "advantage")

File = tuple[str, int, Path]


def sample_episodes(run: StoredRun, milestones: list[float], budget: int) -> dict[str, Any]:
    """Files give one episode each in turn. Where episodes are long, fewer files are chosen."""
    every_file = chosen = list(run.episode_files())
    if sum(_size(path) for *_, path in every_file) > budget:
        newest = max(every_file, key=lambda file: (file[0] == "train", file[1]))
        sizes = [
            _bytes(episode) for episode in itertools.islice(_shuffled(newest, _line_starts(newest[2])), 8)
        ]
        affordable = budget * len(sizes) / max(1, sum(sizes))
        chosen = _spread(every_file, milestones, affordable / EPISODES_A_FILE / sum(MAX_FILES.values()))
    latest = max((file for file in chosen if file[0] == "train"), default=None)
    chosen = sorted(chosen, key=lambda file: (file != latest, file[0] != "val" or file[1] not in milestones))
    lines = {file: _line_starts(file[2]) for file in chosen}
    rounds = itertools.zip_longest(*(_shuffled(file, starts) for file, starts in lines.items()))
    episodes, spent = [], 0
    for episode in itertools.islice(filter(None, itertools.chain.from_iterable(rounds)), MAX_EPISODES):
        if (spent := spent + _bytes(episode)) > budget:
            break
        episodes.append(episode)
    used = {(episode["split"], episode["epoch"]) for episode in episodes}
    held = sum(len(starts) for file, starts in lines.items() if file[:2] in used)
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


def _line_starts(path: Path) -> list[tuple[int, int]]:
    """The number and the offset of each line that holds something."""
    starts, offset = [], 0
    with suppress(FileNotFoundError), path.open("rb") as file:
        for number, line in enumerate(file, start=1):
            starts += [(number, offset)] * bool(line.strip())
            offset += len(line)
    return starts


def _shuffled(file: File, starts: list[tuple[int, int]]) -> Iterator[dict[str, Any]]:
    """Files of equal length are shuffled alike."""
    split, epoch, path = file
    for number, offset in random.Random(0).sample(starts, len(starts)):
        try:
            with path.open("rb") as lines:
                lines.seek(offset)
                row = json.loads(scrubbed_json(lines.readline().decode()))  # an older run may hold a key
            if row["format"] > EPISODE_FORMAT:
                raise ValueError(
                    f"it has format {row['format']}, and this release reads up to {EPISODE_FORMAT}"
                )
            shown = _shown(row)
        except FileNotFoundError:
            return
        except (ValueError, LookupError, TypeError) as error:
            raise UserError(f"{path}, line {number}, is not an episode: {error}") from error
        yield {"split": split, "epoch": epoch, "line": number, **shown}


def _shown(row: dict[str, Any]) -> dict[str, Any]:
    turns = [
        {
            "number": number,
            **{
                name: _clipped(turn[name])
                for name in ("observation", "reply", "teacher_reply")
                if name in turn
            },
            **(
                {"action": _clipped(turn["action"])}
                if turn["action"] != turn["reply"].strip() and "tool_calls" not in turn
                else {}
            ),
            **(
                {"calls": _clipped("\n".join(map(spell_call, turn["tool_calls"])))}
                if "tool_calls" in turn
                else {}
            ),
            **({"results": True} if turn.get("observation_role") == "tool" else {}),
            **{name: _rounded(turn[name]) for name in TURN_NUMBERS if turn.get(name) is not None},
        }
        for number, turn in enumerate(row["turns"], start=1)
        if not MAX_TURNS // 2 < number <= len(row["turns"]) - MAX_TURNS // 2
    ]
    return {
        **{name: row[name] for name in ("phase", "end", "success")},
        **{
            name: _clipped(str(row[name]))
            for name in ("task", "env", "error", "final_observation")
            if name in row
        },
        **({"verdict": _clipped(_in_words(row["judge"]))} if "judge" in row else {}),
        **_extremes(row["turns"]),
        "return": _rounded(row["return"]),
        "turns": turns,
    }


def _in_words(verdict: dict[str, Any]) -> str:
    if "fault" in verdict:
        return f"No verdict. {verdict['fault']}"
    results = {0: "lost", 0.5: "tied", 1: "won"}
    if "score" in verdict:
        text = f"Score {verdict['score']:.4g}."
    elif "orders" in verdict:
        first, second = (results[share] for share in verdict["orders"])
        text = f"Against the start of RL, it {first} when shown first, and {second} when shown second."
    else:
        text = f"Against the start of RL, it {results[verdict['win']]} with no need of the judge."
    return "\n".join([text + " It was cut for the judge." * ("cut" in verdict), *verdict.get("reasons", ())])


def _extremes(turns: list[dict[str, Any]]) -> dict[str, int]:
    """The numbers of the turns with the most and the least credit, where those differ."""
    credit = {n: turn["advantage"] for n, turn in enumerate(turns, 1) if turn.get("advantage") is not None}
    if len(set(credit.values())) < 2:
        return {}
    return {
        "most_credited": max(credit, key=credit.__getitem__),
        "least_credited": min(credit, key=credit.__getitem__),
    }


def _clipped(text: str) -> str:
    if len(text) <= MAX_CHARS:
        return text
    return f"{text[: MAX_CHARS // 2]}\n[… {len(text) - MAX_CHARS:,} characters …]\n{text[-MAX_CHARS // 2 :]}"


def _rounded(value: float) -> float | None:
    return float(f"{value:.4g}") if math.isfinite(value) else None
