"""`credit`: an estimator's values and advantages, beside what playing on from each turn really earns."""

import json
import statistics
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from datamodules.checks import require_positive
from envs.errors import UserError, printable
from modules.algorithm.credit import Credit
from recipe import api
from recipe.analysis.agreement import MIN_CLUSTERS, without_one
from recipe.analysis.audit import KINDS, audit
from recipe.analysis.results import text_table
from recipe.build import Setup, set_up
from recipe.config.given import Given
from recipe.config.hardware import on_this_machine
from recipe.report import write_report
from recipe.runs.files import write_text
from recipe.runs.folder import StoredRun
from recipe.runs.locating import policy_of

CREDIT_FORMAT = 1
SWAY = 0.2  # of a correlation by one turn, from which the summary tells of it


def credit(
    run: str,
    episodes: int = 16,
    forks: int = 8,
    out: str | None = None,
    config: str | None = None,
    *,
    given: Given,
) -> None:
    """
    Args:
        run: A run folder, or one of its checkpoints.
        episodes: Episodes that are forked: one from the group of each of this many validation tasks.
        forks: Continuations from each of their turns.
        out: A JSON file, besides the run's own credit.json.
        config: An overlay, such as configs/algorithms/grpo.yaml, to audit another estimator on this policy.
    """
    require_positive("credit", episodes=episodes, forks=forks)
    source = Path(run).expanduser()
    with _loaded(run, Given.of({}, *filter(None, [config])) | given) as setup:
        found = audit(setup.agent, setup.data, episodes, forks)
    result = {"format": CREDIT_FORMAT, "policy": source.name, "summary": _summary(found), **found}
    print(f"\n{_table(found)}\n\n{printable(result['summary'])}")
    stored = (source.is_file() and StoredRun.holding(source)) or StoredRun(source)
    for file in (*([Path(out).expanduser()] if out else []), stored.credit):
        write_text(file, json.dumps(result, indent=1) + "\n")
    write_report([stored.path], stored.report)
    print(printable(f"\nReport: {stored.report}"))


@contextmanager
def _loaded(run: str, given: Given) -> Iterator[Setup]:
    """A checkpoint opens only with its critic, so an estimator that has none takes over once it is loaded."""
    config = api.configure("credit", on_this_machine(policy_of(run) | given))
    if config.data.judge:
        raise UserError(
            "`credit` sets credit beside what forks earn, and a judge's scores hold only within a group. To "
            "audit the environment's own reward, give --data.judge=null."
        )
    asked, weights = config.advantages, config.checkpoint.head["state_dict"] if config.checkpoint else ()
    sheds_critic = not asked.needs_critic and any(
        name.startswith(("critic.", "value_head.")) for name in weights
    )
    opening = replace(config, advantages=Credit("gae")) if sheds_critic else config
    with api.as_mistakes(), closing(set_up(opening)) as setup:
        agent = setup.agent
        algorithm = replace(agent.algorithm, credit=asked)
        setup.load_weights()
        if sheds_critic:
            agent.algorithm = agent.learner.algorithm = algorithm
            agent.learner.critic = None
        elif agent.has_critic and not agent.critic_has_learnt:
            raise UserError(f"The critic of {run} has not been trained, or was not kept.")
        yield setup


def _table(found: dict[str, Any]) -> str:
    turns = found["turns"]
    lines = [[f"{len(turns)} turns", "mean", "forked mean", "correlation", "95% interval", "ceiling"]]
    for kind in (kind for kind in KINDS if turns[0][kind] is not None):
        means = (f"{statistics.fmean(turn[key] for turn in turns):.3f}" for key in (kind, f"forked_{kind}"))
        correlation, ceiling = (
            "–" if found[name][kind] is None else f"{found[name][kind]:.2f}"
            for name in ("correlations", "ceilings")
        )
        lines.append([kind, *means, correlation, _from_to(found["intervals"][kind]) or "–", ceiling])
    return text_table(lines)


def _from_to(interval: tuple[float, float] | None) -> str:
    return " to ".join(f"{end:.2f}" for end in interval or ())


def _summary(found: dict[str, Any]) -> str:
    gamma, step = found["gamma"], {"turn": "turn", "token": "reply token"}[found["gamma_per"]]
    discount = "not discounted" if gamma == 1 else f"discounted by {gamma:g} a {step}"
    details = [*_of_correlation(found), f"The forks' returns are {discount}, as this estimator's are."]
    return f"{found['verdict']}\n{' '.join(details)}"


def _of_correlation(found: dict[str, Any]) -> Iterator[str]:
    correlation, interval, ceiling = (
        found[name]["advantage"] for name in ("correlations", "intervals", "ceilings")
    )
    if correlation is None:
        return
    if interval:
        doubt = f"95% interval {_from_to(interval)}"
    elif found["clusters"] < MIN_CLUSTERS:
        doubt = f"an interval needs episodes of {MIN_CLUSTERS} independent tasks"
    else:
        doubt = "it rests on one task or cluster, so an interval needs more --episodes"
    turns = found["turns"]
    rest = without_one(*([turn[name] for turn in turns] for name in ("advantage", "forked_advantage")))
    but = f", but {rest:.2f} without one turn of the {len(turns)}" * (abs(rest - correlation) >= SWAY)
    whose = f"{found['estimator']}'s advantages"
    yield f"The correlation of {whose} with the forks is {correlation:.2f} ({doubt}){but}."
    if ceiling is None:
        yield "It takes --forks=2 or more to tell what perfect credit would score."
    elif ceiling == 0:
        yield "The forks are too noisy for even perfect credit to score well: raise --forks."
    else:
        yield f"The forks are noisy too, so perfect credit would have a correlation of about {ceiling:.2f}."
