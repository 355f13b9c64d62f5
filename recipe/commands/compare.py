"""`compare`: two policies on the same held-out tasks, and their paired difference."""

import gc
import json
from contextlib import closing
from pathlib import Path
from typing import Any, Literal

from datamodules.checks import require_non_negative, require_positive
from datamodules.episode import Rollout
from datamodules.judging.judging import Judging
from datamodules.judging.matches import play_matches, task_of
from envs.errors import printable
from recipe import api
from recipe.analysis.breakdown import MOST_SHOWN, label_of, lowest
from recipe.analysis.pairing import STYLES, counted, gain_cells, paired, win_rate_of
from recipe.analysis.results import text_table
from recipe.callbacks.task_results import stored_episodes
from recipe.config.given import Given
from recipe.config.hardware import on_this_machine
from recipe.config.scrubbing import scrubbed_json
from recipe.runs.files import require_writable, write_text
from recipe.runs.locating import policy_of
from recipe.runs.pay import require_same_pay


def compare(
    a: str,
    b: str,
    episodes: int = 200,
    temperature: float = 0.0,
    split: Literal["val", "test"] = "test",
    out: str | None = None,
    by: str | None = None,
    *,
    given: Given,
) -> None:
    """
    Args:
        a: A run folder, or a checkpoint such as checkpoints/sft.ckpt.
        b: Another. The difference is B less A.
        episodes: Tasks, each played once by both.
        temperature: 0 is greedy.
        split: Tune only on `val`.
        out: A JSON file for the figures.
        by: A column of the task file, or `env` for a mixture's members. Each value gets its own difference.
    """
    require_positive("compare", episodes=episodes)
    require_non_negative("compare", temperature=temperature)
    if out:
        require_writable(Path(out).expanduser())
    alike = {
        "data": {"val_episodes": episodes, "val_group_size": 1, "val_temperature": temperature},
        "trainer": {"devices": 1, "num_nodes": 1, "logger": False},
    }
    command, given = "test" if split == "test" else "validate", Given.of(alike) | given
    configs = [api.configure(command, on_this_machine(policy_of(source) | given)) for source in (a, b)]
    require_same_pay(*configs)
    judged = next((config.data for config in configs if config.data.judge), None)
    judging, played = Judging(judged) if judged else None, []
    for source in (a, b):
        print(printable(f"Playing {source}"), flush=True)
        played.append(api.held_out_rollout(configs.pop(0), by, is_judged=bool(judging)))
        gc.collect()  # the first model, which its config's sampler holds, must leave the card for the second
    rows = list(map(stored_episodes, played))
    result = paired(*rows, by=by)
    if judging:
        wins, result["unjudged"] = _wins_of_b(judging, *played)
        pairs = list(zip(*rows, strict=True))
        result["win_rate"] = win_rate_of(wins, pairs)
    lines = [[counted(result, split), "A", "B", "B - A", "95% interval"]]
    lines += [[name, *_cells(result, name)] for name in STYLES]
    if judging:
        lines.append(["win rate", *_cells(result, "win_rate")])
    print(f"\n{text_table(lines)}")
    if result.get("unjudged"):
        print(f"On {result['unjudged']} tasks the judge gave no verdict, which counts as a tie.")
    if result["errors"]:
        print(f"On {result['errors']} tasks an episode ended in an error, which counts as a failure.")
    if by is not None:
        print(f"\n{_by_value(by, result['values'])}")
    if out:
        write_text(Path(out).expanduser(), json.dumps(result, indent=2) + "\n")


def _wins_of_b(judging: Judging, a: Rollout, b: Rollout) -> tuple[list[float], int]:
    """Its share of each match, and how many had no verdict."""
    judging.without_secrets = scrubbed_json
    pairs = zip(b.episodes, a.episodes, strict=True)
    matches = [(task_of(own), judging.entrant(own), judging.entrant(other)) for own, other in pairs]
    print("Judging", flush=True)
    with closing(judging.panel):
        verdicts = play_matches(judging.panel, matches)
    unjudged = (
        bool(one.fault) or own.spoilt or other.spoilt
        for one, (_, own, other) in zip(verdicts, matches, strict=True)
    )
    return [one.win or 0.0 for one in verdicts], sum(unjudged)


def _cells(result: dict[str, Any], name: str) -> list[str]:
    return [
        *(format(result[name][side], STYLES.get(name, ".1%")) for side in "ab"),
        *gain_cells(result, name),
    ]


def _by_value(by: str, values: list[dict[str, Any]]) -> str:
    shown = lowest(values, lambda one: (one["return"]["difference"], -one["tasks"]))
    lines = [
        [by, "tasks", *(cell for name in STYLES for cell in (f"{name} A", "B", "B - A", "95% interval"))]
    ]
    for one in shown:
        cells = (cell for name in STYLES for cell in _cells(one, name))
        lines.append([label_of(one["value"]), str(one["tasks"]), *cells])
    note = f"\nThese are the {MOST_SHOWN} of {len(values):,} values where B gains least. --out has them all."
    return text_table(lines) + note * (len(shown) < len(values))
