"""An episode as the page holds it: clipped, rounded, and with no secret that can be recognised."""

import json
import math
from typing import Any

from envs.messages import spell_call
from envs.tasks.toolbox import COUNTS
from envs.tasks.user import USAGE
from recipe.config.options_tree import Place, mapped
from recipe.config.secret_places import secrets_in

MAX_CHARS, MAX_TURNS = 4000, 100
MAX_CELLS, MAX_CELL_CHARS, MAX_NAME_CHARS = 40, 600, 80
TURN_TEXTS = ("observation", "reply", "teacher_reply")
TURN_NUMBERS = ("reward", "kl_penalty", "value", "advantage")
# The trainer keeps these among an episode's metrics, and they say nothing about its reward.
BOOKKEEPING = {"continued_turns", "own_context_turns", *USAGE.values()}


def shown(row: dict[str, Any]) -> dict[str, Any]:
    extremes, half = _extremes(row["turns"]), MAX_TURNS // 2
    texts = ("task", "env", "error", "final_observation")
    optional = {
        "row": _cells(row.get("row", {})),
        "parts": _parts(row.get("metrics", {})),
        "verdict": clipped(_in_words(row)) if "judge" in row else "",
        "unscored": row.get("unscored"),
    }
    return {
        **{name: row[name] for name in ("phase", "end", "success")},
        **{name: clipped(str(row[name])) for name in texts if name in row},
        **{name: value for name, value in optional.items() if value},
        **extremes,
        "return": rounded(row["return"]),
        "turns": [
            _turn(number, turn)
            for number, turn in enumerate(row["turns"], start=1)
            if number in extremes.values() or not half < number <= len(row["turns"]) - half
        ],
    }


def _turn(number: int, turn: dict[str, Any]) -> dict[str, Any]:
    texts: dict[str, str] = {name: turn[name] for name in TURN_TEXTS if name in turn}
    if "tool_calls" in turn:
        texts["calls"] = "\n".join(map(spell_call, turn["tool_calls"]))
    elif turn["action"] != turn["reply"].strip():
        texts["action"] = turn["action"]
    return {
        "number": number,
        **{name: clipped(text) for name, text in texts.items()},
        **({"results": True} if turn.get("observation_role") == "tool" else {}),
        **{name: rounded(turn[name]) for name in TURN_NUMBERS if turn.get(name) is not None},
    }


def _cells(row: dict[str, Any]) -> list[list[str]]:
    """Each column's name and text. Long cells share the room that one text has."""
    kept = mapped(dict(list(row.items())[:MAX_CELLS]), _without_secrets)
    texts = {
        name: cell if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False)
        for name, cell in kept.items()
    }
    room = min(MAX_CELL_CHARS, MAX_CHARS // max(1, len(texts)))
    cells = [[clipped(name, MAX_NAME_CHARS), clipped(text, room)] for name, text in texts.items()]
    return cells + [["…", f"{len(row) - len(cells):,} more columns"]] * (len(row) > len(cells))


def _without_secrets(place: Place, cell: Any) -> Any:
    """The page is made to be passed on, and a row may hold what its tools log in with."""
    for start, end, is_certain in reversed(secrets_in(place, cell) if isinstance(cell, str) else []):
        cell = f"{cell[:start]}(hidden){cell[end:]}" if is_certain else cell
    return cell


def _parts(metrics: dict[str, float]) -> list[tuple[str, float | None]]:
    """What the reward and the environment named, and then the counts of tool calls that are not 0."""
    names = [name for name in metrics if name not in BOOKKEEPING and (metrics[name] or name not in COUNTS)]
    names.sort(key=lambda name: name in COUNTS)
    return [(clipped(name, MAX_CELL_CHARS), rounded(metrics[name])) for name in names[:MAX_CELLS]]


def _in_words(row: dict[str, Any]) -> str:
    verdict, results = row["judge"], {0: "lost", 0.5: "tied", 1: "won"}
    if "fault" in verdict:
        return f"No verdict{', which counts as a tie' * ('win' in verdict)}. {verdict['fault']}"
    if "score" in verdict:
        text = f"Score {verdict['score']:.4g}."
    elif "orders" in verdict:
        first, second = (results[share] for share in verdict["orders"])
        text = f"Against the start of RL, it {first} when shown first, and {second} when shown second."
    else:
        text = f"The judge was not asked. {_unjudged(row)}"
    return "\n".join([text + " It was cut for the judge." * ("cut" in verdict), *verdict.get("reasons", ())])


def _unjudged(row: dict[str, Any]) -> str:
    """An episode file does not say whose fault a failure was, nor how the other episode ended."""
    if (win := row["judge"]["win"]) == 0:
        return "This episode failed, so it lost to the one from the start of RL."
    if win == 1:
        return "The episode from the start of RL failed, so this one won."
    if row["end"] == "error" or row.get("unscored"):
        cause = "the fault was not the policy's, or the episode from the start of RL failed too"
        return f"This episode failed, but it counts as a tie: either {cause}."
    return "It counts as a tie: either it is the same as at the start of RL, or a fault disturbed the match."


def _extremes(turns: list[dict[str, Any]]) -> dict[str, int]:
    """The turns with the highest advantage above 0 and the lowest below 0, unless all have the same."""
    given = ((number, turn.get("advantage")) for number, turn in enumerate(turns, 1))
    credit = {number: rounded(own) or 0.0 for number, own in given if own is not None}
    if len(set(credit.values())) < 2:
        return {}
    best, worst = (pick(credit, key=credit.__getitem__) for pick in (max, min))
    ends = (("most_credited", best, credit[best] > 0), ("most_blamed", worst, credit[worst] < 0))
    return {name: number for name, number, is_true in ends if is_true}


def clipped(text: str, most: int = MAX_CHARS) -> str:
    if len(text) <= most:
        return text
    half = most // 2
    return f"{text[:half]}\n[… {len(text) - 2 * half:,} characters …]\n{text[-half:]}"


def rounded(value: float) -> float | None:
    return float(f"{value:.4g}") if math.isfinite(value) else None
