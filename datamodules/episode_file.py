"""The rows of episode files."""

import json
from typing import Any

from datamodules.episode import Episode, Phase, Turn, Verdict

EPISODE_FORMAT = 1


def episode_line(episode: Episode, epoch: int, phase: Phase, token_ids: bool) -> str:
    row = {
        "format": EPISODE_FORMAT,
        "epoch": epoch,
        "phase": phase,
        "task": episode.task,
        **({"env": episode.env} if episode.env else {}),
        **({} if episode.cluster is None else {"cluster": episode.cluster}),
        **({} if episode.row is None else {"row": _as_json(episode.row)}),
        "group": episode.group,
        **({} if episode.policy_version is None else {"policy_version": episode.policy_version}),
        "end": episode.end,
        "success": episode.success,
        "return": episode.total_reward,
        **({"error": episode.error} if episode.end == "error" else {}),
        **({"unscored": True} if episode.unscored else {}),
        **({"metrics": episode.metrics} if episode.metrics else {}),
        **({"judge": verdict} if (verdict := _verdict_row(episode.verdict or Verdict())) else {}),
        "turns": [_turn_row(turn, token_ids) for turn in episode.turns],
        **({"final_observation": episode.final_observation} if episode.final_observation else {}),
    }
    # ASCII escapes keep control characters, line separators and lone surrogates as harmless text.
    return json.dumps(row) + "\n"


def _as_json(row: dict[str, Any]) -> dict[str, Any]:
    """A task's row in JSON's own types. NaN is how a table says that a cell is empty."""
    text = json.dumps(row, default=lambda cell: cell.hex() if isinstance(cell, bytes) else str(cell))
    return json.loads(text, parse_constant=lambda name: None if name == "NaN" else name)


def _verdict_row(verdict: Verdict) -> dict[str, Any]:
    figures = {name: value for name in ("score", "win") if (value := getattr(verdict, name)) is not None}
    others = {
        name: value for name in ("orders", "reasons", "cut", "fault") if (value := getattr(verdict, name))
    }
    return figures | others


def _turn_row(turn: Turn, token_ids: bool) -> dict[str, Any]:
    row: dict[str, Any] = {
        "observation": turn.observation,
        "reply": turn.reply,
        "action": turn.action,
        "reward": turn.reward,
    }
    if turn.sees_results:
        row["observation_role"] = "tool"
    if turn.tool_calls:
        row["tool_calls"] = turn.tool_calls
    if turn.lesson:
        row["teacher_reply"] = turn.lesson.reply
    if len(turn.sampled_logprobs):
        row["logprob"] = turn.sampled_logprobs.sum().item()
    if hasattr(turn, "credit"):
        row["kl_penalty"] = turn.scores.kl_penalties.sum().item()
        row["value"] = turn.scores.values[0].item() if len(turn.scores.values) else None
        row["advantage"] = turn.credit.advantages[0].item()
        if len(turn.scores.teacher_logprobs):
            row["teacher_logprob"] = turn.scores.teacher_logprobs.sum().item()
    if token_ids:
        row["context_ids"], row["reply_ids"] = turn.context_ids, turn.reply_ids
    return row
