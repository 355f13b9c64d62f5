"""An epoch's metrics, gathered with torchmetrics and logged as one row."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor
from torchmetrics import ExplainedVariance, MeanMetric, Metric, SumMetric

from datamodules.episode import Episode, Turn, failure_return, turns_of
from datamodules.hooks import Hooks
from datamodules.judging.figures import judge_figures
from datamodules.ranks import ALONE, Ranks
from envs.errors import UserError
from modules.algorithm.credit import groups_of, is_flat
from modules.training.spread import spread_figures


class EpochMetrics:
    """Means pool what every rank has seen. Counts and times are of the whole run on each rank already."""

    def __init__(self) -> None:
        self.ranks: Ranks = ALONE
        self._metrics: dict[str, Metric] = {}
        self._held: list[tuple[str, Tensor, float]] | None = None

    @contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """The means of work that fails, and is then done again, must not count twice."""
        held: list[tuple[str, Tensor, float]] = []
        self._held = held
        try:
            yield
        finally:
            self._held = None
        for update in held:
            self.mean(*update)

    def mean(self, name: str, values: Tensor | float | list[float], weight: float = 1.0) -> None:
        values = torch.as_tensor(values).detach().float().cpu()
        if self._held is not None:
            self._held.append((name, values, weight))
        elif values.numel():
            self._get(name, MeanMetric).update(values, weight)

    def add(self, name: str, amount: float) -> None:
        self._get(name, SumMetric).update(float(amount))

    def explained_variance(self, name: str, predictions: Tensor, targets: Tensor) -> None:
        self._metrics.setdefault(name, ExplainedVariance(sync_on_compute=False)).update(predictions, targets)

    def episodes(self, prefix: str, episodes: list[Episode]) -> None:
        """The figures of all episodes, and of each member of a mixture."""
        self._episodes(prefix, episodes)
        if episodes:
            self.mean(f"{prefix}/failure_return", failure_return(episodes))
        for name in {episode.env for episode in episodes} - {None}:
            self._episodes(f"{prefix}/{name}", [episode for episode in episodes if episode.env == name])

    def flat_groups(self, episodes: list[Episode]) -> None:
        self.mean("train/flat_groups", [float(is_flat(group)) for group in groups_of(episodes)])

    def lessons(self, episodes: list[Episode]) -> None:
        turns = turns_of(episodes)
        pairs = [(_deed(turn), _deed(turn.lesson)) for turn in turns if turn.lesson]
        self.add("dagger/labels", len(pairs))
        self.add("dagger/unlabelled", len(turns) - len(pairs))
        self.mean("dagger/agreement", [float(own == taught) for own, taught in pairs])

    def _episodes(self, prefix: str, played: list[Episode]) -> None:
        turns = turns_of(played)
        counts = {
            "errors": sum(episode.end == "error" for episode in played),
            "episodes_failed": sum(episode.failed for episode in played),
            "episodes_replayed": sum(episode.replayed for episode in played),
            "context_cuts": sum(episode.hit_context_limit for episode in played),
        }
        means: dict[str, list[float]] = {
            "return": [episode.total_reward for episode in played],
            "success": [episode.success for episode in played],
            "truncated": [episode.end == "truncated" for episode in played],
            "turns": [len(episode.turns) for episode in played],
            "reply_tokens": [len(turn.reply_ids) for turn in turns],
            "malformed": [turn.malformed for turn in turns],
            "cut_in_reasoning": [turn.cut_in_reasoning for turn in turns],
        }
        if played:
            means |= {
                name: [value] for name, value in (spread_figures(played) | judge_figures(played)).items()
            }
        for name in {name for episode in played for name in episode.metrics}:
            if name in counts or name in means:
                raise UserError(
                    f"The environment's info['metrics'] has {name!r}, which the trainer logs too."
                )
            means[name] = _own_metric(name, played)
        for name, count in counts.items():
            self.add(f"{prefix}/{name}", count)
        for name, values in means.items():
            self.mean(f"{prefix}/{name}", values)

    def compute(self) -> dict[str, float]:
        """Every rank must ask. torchmetrics' own sync would hang on a metric that one rank lacks."""
        means = {name: metric for name, metric in self._metrics.items() if isinstance(metric, MeanMetric)}
        others = {name: float(self._metrics[name].compute()) for name in self._metrics.keys() - means}
        states = {name: (metric.mean_value, metric.weight) for name, metric in means.items()}
        pooled: dict[str, Tensor] = defaultdict(lambda: torch.zeros(2, dtype=torch.float64))
        figures: dict[str, float] = {}
        for rank_states, rank_others in self.ranks.exchange((states, others)):
            figures = rank_others | figures
            for name, state in rank_states.items():
                pooled[name] += torch.stack(state)
        figures |= {name: float(total / weight) for name, (total, weight) in pooled.items()}
        return dict(sorted(figures.items()))

    def reset(self) -> None:
        self._metrics.clear()

    def _get(self, name: str, kind: type[MeanMetric] | type[SumMetric]) -> Metric:
        if name not in self._metrics:
            self._metrics[name] = kind(nan_strategy="disable", sync_on_compute=False)  # a NaN must show
        return self._metrics[name]


def log_row(trainer: Trainer, metrics: EpochMetrics, epoch: int) -> None:
    """One row an epoch. Lightning's own step counts optimiser steps, which differ between phases."""
    row = {"epoch": epoch, **metrics.compute()}
    metrics.reset()
    for logger in trainer.loggers:
        logger.log_metrics(row, step=epoch + 1)
        logger.save()
    Hooks(trainer).call("on_metrics", row)


def warn_of_sampler_gap(figures: dict[str, float], epoch: int, limit: float) -> None:
    if (gap := figures.get("policy/sampler_gap", 0.0)) > limit:
        rank_zero_warn(
            f"In epoch {epoch} the sampler's log-probs were {gap:.2g} nats a token from the trainer's, above "
            f"model.sampler_gap_warning={limit:g}. Give both the same quantisation, and use bfloat16 or "
            "float32 with NF4."
        )


def _deed(turn: Turn) -> object:
    return turn.tool_calls or turn.action.strip()


def _own_metric(name: str, episodes: list[Episode]) -> list[float]:
    """A share, such as an accuracy, that all of a member's finished episodes have is 0 for a failure."""
    finished = [episode for episode in episodes if not episode.failed]
    usual = {one.env for one in finished} - {
        one.env for one in finished if not 0 <= one.metrics.get(name, -1) <= 1
    }
    return [one.metrics.get(name, 0.0) for one in episodes if name in one.metrics or one.env in usual]
