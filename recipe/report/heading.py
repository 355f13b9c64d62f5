"""What a report opens with: the task, the model, the algorithm, and how far the run has come."""

from pathlib import PurePath
from typing import Any

from recipe.analysis.results import NOT_HELD_OUT, Row
from recipe.runs.folder import StoredRun

# By estimator, level and objective.
ALGORITHMS = {
    ("graph_gae", "turn", "clip"): "Turn-PPO with the graph",
    ("gae", "turn", "clip"): "Turn-PPO",
    ("gae", "token", "clip"): "Token-PPO",
    ("monte_carlo", "turn", "clip"): "Monte Carlo PPO",
    ("monte_carlo", "turn", "reinforce"): "REINFORCE",
    ("grpo", "token", "clip"): "GRPO",
    ("rloo", "turn", "reinforce"): "RLOO",
    ("gigpo", "token", "clip"): "GiGPO",
    ("graph", "token", "clip"): "the graph's credit",
}
_NAMING_ARGUMENTS = ("train", "catalogue", "games", "tasks", "id", "env_id", "url")


def heading(run: StoredRun, config: dict[str, Any], rows: list[Row]) -> dict[str, str]:
    """`config` is by dotted name. What it does not say is left out."""
    facts = {
        "Task": _task(config),
        "Model": config.get("model.base_model"),
        "Algorithm": _algorithm(config),
        "Status": _status(run, config, rows),
    }
    return {name: str(fact) for name, fact in facts.items() if fact}


def _task(config: dict[str, Any]) -> str | None:
    if not (kind := config.get("data.env.class_path")):
        return config.get("data.demos") if isinstance(config.get("data.demos"), str) else None
    named = (config.get(f"data.env.{name}") for name in _NAMING_ARGUMENTS)
    return ", ".join(
        [kind.rpartition(".")[2], *(PurePath(one).name for one in named if isinstance(one, str))]
    )


def _algorithm(config: dict[str, Any]) -> str | None:
    choices = tuple(
        str(config.get(name)) for name in ("advantages.estimator", "model.level", "model.objective")
    )
    if not config.get("advantages.estimator"):
        return None
    epochs = {"SFT": config.get("phases.sft_epochs") or 0, "DAgger": config.get("phases.dagger_epochs") or 0}
    last = config.get("trainer.max_epochs") or 0
    if 0 < last <= epochs["SFT"]:
        return "SFT alone"
    name = ALGORITHMS.get(choices) or "{} advantages at {} level, with {}".format(*choices)  # type: ignore[arg-type]
    if teacher := config.get("model.teacher"):
        name = f"{name} and " * (choices[0] != "none") + f"distillation from {teacher}"
    phases = [phase for phase in epochs if epochs[phase]] + [name] * (not 0 < last <= sum(epochs.values()))
    return ", then ".join(phases)


def _status(run: StoredRun, config: dict[str, Any], rows: list[Row]) -> str:
    if split := run.evaluated_split:
        player = config.get("ckpt_path") or config.get("model.adapter") or "the untrained model"
        return f"The {split} split, played by {player}." + f" {NOT_HELD_OUT}" * (split == "train")
    for file, prefix in ((run.diverged, "Diverged. "), (run.stopped, "")):
        if file.is_file():
            return prefix + file.read_text(encoding="utf-8").strip()
    done, planned = int(rows[-1]["epoch"]) + 1 if rows else 0, max(0, config.get("trainer.max_epochs") or 0)
    if run.adapter.is_dir() and done >= planned:
        return f"Finished, after {done} epoch{'s' * (done != 1)}."
    return f"Not finished: {done}{f' of {planned}' * bool(planned)} epochs are done."
