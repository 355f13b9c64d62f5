"""Scores a rollout, and accumulates the gradients of one minibatch.

Every term's weight is fixed by the whole minibatch before any pack runs, so the gradient is the same
however the token budget and the ranks split it. Each rank is given the whole minibatch, and runs its share.
"""

from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field, replace
from functools import partial, wraps
from itertools import chain
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from datamodules.episode import Episode, Phase, Rollout, Scores, Turn, turns_of
from datamodules.ranks import ALONE, Ranks
from datamodules.token_ids import shared_prefix
from envs.errors import UserError
from modules.algorithm.choices import Algorithm
from modules.algorithm.credit import units_of
from modules.algorithm.objectives import (
    clipped_value_losses,
    importance_weights,
    k3,
    shared_by_turn,
    sum_by_turn,
    value_losses,
)
from modules.critics import Critic
from modules.model.backbone import POLICY, REFERENCE
from modules.scoring.out_of_memory import retrying
from modules.scoring.scorer import ScoredReplies, Scorer
from modules.training.metrics import EpochMetrics

Method = TypeVar("Method", bound=Callable[..., Any])
ByTurn = dict[Turn, Tensor]

_NONE = torch.empty(0)


def _within_memory(method: Method) -> Method:
    """Start the minibatch again in smaller packs. Ranks meet only at its end, so one can do so alone."""

    @wraps(method)
    def guarded(self: "Learner", *args: Any, **kwargs: Any) -> Any:
        def attempt() -> Any:
            with self.metrics.all_or_nothing():
                return method(self, *args, **kwargs)

        def shrink() -> None:
            for module in filter(None, (self.scorer.backbone, self.critic)):
                module.zero_grad()
            self.scorer.halve_budget()

        return retrying(attempt, shrink)

    return cast(Method, guarded)


@dataclass
class Learner:
    scorer: Scorer
    critic: Critic | None
    algorithm: Algorithm
    metrics: EpochMetrics
    backward: Callable[[Tensor], None] = Tensor.backward
    ranks: Ranks = field(default_factory=lambda: ALONE)
    teacher: tuple[Scorer, str] | None = None  # and its adapter there
    loss: float = 0.0  # of the latest minibatch, over all ranks
    _unscored: dict[Turn, int] = field(default_factory=dict, init=False)  # and the policy's version then

    def score(
        self,
        episodes: list[Episode],
        rollout: Rollout,
        trust_sampler: bool,
        kl_coef: float = 0.0,
        updated_first: bool = False,
        without_reference: Container[Episode] = (),
    ) -> None:
        """Give one minibatch's turns their `scores`.

        The minibatch that is `updated_first` gets its log-probs from that update's own pass. Until then the
        sampler's stand in.
        """
        turns, own, reference, teacher = turns_of(episodes), ByTurn(), ByTurn(), ByTurn()
        # In the critic's warm-up the policy still is the reference, and no ratio is taken.
        if rollout.phase == "rl":
            if updated_first and not trust_sampler:
                self._unscored = dict.fromkeys(turns, self.scorer.backbone.policy_version)
            elif not trust_sampler:
                # In 16 bits, ratios are 1 only on the very packs of the update.
                for part in (
                    rollout.for_policy(episodes),
                    [one for one in episodes if one in rollout.skipped],
                ):
                    own |= self._by_turn(part, partial(self._logprobs, POLICY, rollout.temperature, True))
            if self.algorithm.measures_kl:
                compared = [one for one in episodes if one not in without_reference]
                reference = self._by_turn(
                    compared, partial(self._logprobs, REFERENCE, rollout.temperature, False)
                )
            if self.algorithm.loss.has_teacher:
                teacher = self._by_turn(episodes, partial(self._teacher_logprobs, rollout.temperature))
        values = self._by_turn(episodes, self._values) if self.critic else {}
        for turn in turns:
            logprobs = own.get(turn, turn.sampled_logprobs)
            is_paid = kl_coef and turn in reference
            turn.scores = Scores(
                logprobs,
                reference.get(turn, _NONE),
                kl_coef * (logprobs - reference[turn]) if is_paid else torch.zeros(len(turn.reply_ids)),
                values.get(turn, _NONE),
                self._importance_weights(turn, logprobs) if turn in own else _NONE,
                teacher.get(turn, _NONE),
            )

    def score_policy_again(self, episodes: list[Episode], rollout: Rollout) -> None:
        """For a minibatch whose packs a callback has changed."""
        kept = [one for one in rollout.for_policy(episodes) if one.turns[0] not in self._unscored]
        for turn, logprobs in self._by_turn(
            kept, partial(self._logprobs, POLICY, rollout.temperature, False)
        ).items():
            self._take_logprobs(turn, logprobs)

    def revise_values(self, episodes: list[Episode]) -> None:
        """Once the rewards are final, the critic sees the returns, and values the states of cut episodes."""
        if not (self.critic and episodes):
            return
        turns = turns_of(episodes)
        returns = self.algorithm.credit.returns_to_go(episodes, self.algorithm.loss.level)
        if (revised := self.critic.observe(episodes, returns)) is not None:
            for turn, values in zip(turns, revised.float().cpu().split(self._units(turns)), strict=True):
                turn.scores = replace(turn.scores, values=values)
        if not self.critic.takes_steps:
            values = torch.cat([turn.scores.values for turn in turns])
            self.metrics.mean("critic/loss", value_losses(values, returns))
        self.value_final_states(episodes)

    def value_final_states(self, episodes: list[Episode]) -> None:
        """Those in which a time limit stopped episodes, if the algorithm bootstraps."""
        if self.algorithm.credit.bootstrap_truncated:
            stopped = {one: one.final_context_ids for one in episodes if one.final_context_ids}
            values = self.state_values(self.ranks.share(list(stopped.values()), len))
            for episode, value in zip(stopped, chain(*self.ranks.exchange(values)), strict=True):
                episode.final_value = value

    @torch.no_grad()
    @_within_memory
    def state_values(self, contexts: list[list[int]]) -> list[float]:
        assert self.critic is not None
        turns = [Turn("", "", "", 0.0, context, []) for context in contexts]
        found: dict[Turn, float] = {}
        for packed, values in self.critic.values(self.scorer, turns, "turn"):
            found.update(zip(packed, values.tolist(), strict=True))
        return [found[turn] for turn in turns]

    @_within_memory
    def imitate(self, episodes: list[Episode], phase: Phase = "sft") -> None:
        """Cross-entropy, averaged over the minibatch's reply tokens."""
        tokens = sum(episode.reply_tokens for episode in episodes)
        total = 0.0
        for scored in self.scorer.replies(POLICY, self._own_turns(episodes), temperature=1.0):
            loss = -scored.logprobs.sum() / tokens
            self.backward(loss)
            total += loss.item()
            self.metrics.mean(f"{phase}/loss", -scored.logprobs)
        [self.loss] = self.ranks.sum(total)

    @_within_memory
    def improve_policy(self, episodes: list[Episode], rollout: Rollout, kl_coef: float = 0.0) -> float:
        """An episode's terms are summed and divided by its reply tokens; episodes are averaged.

        Returns the KL from the sampling policy to the current one, in nats a turn.
        """
        settings, kept = self.algorithm.loss, rollout.for_policy(episodes)
        if not kl_coef and settings.needs_advantages:
            # One stays, so that the optimiser still takes its step, with a gradient of 0.
            kept = [one for one in kept if any(turn.loss_advantages.any() for turn in one.turns)] or kept[:1]
        turns, weight = self._own_turns(kept), dict[Turn, float]()
        for episode in kept:  # a skipped one still counts in the mean, as a term of 0
            divisor = settings.loss_divisor or episode.reply_tokens
            weight |= dict.fromkeys(episode.turns, 1 / (divisor * len(episodes)))
        total = drift = 0.0
        for scored in self.scorer.replies(POLICY, turns, rollout.temperature, bool(settings.entropy_coef)):
            logprobs = scored.logprobs
            if self._unscored.get(scored.turns[0]) == self.scorer.backbone.policy_version:
                for turn, own in zip(
                    scored.turns, logprobs.detach().cpu().split(scored.lengths), strict=True
                ):
                    self._take_logprobs(turn, own)
                    self._log_sampler_gap(turn, own)
            log_ratios = logprobs - _joined((turn.scores.logprobs for turn in scored.turns), logprobs)
            losses = self._turn_losses(scored, log_ratios, kl_coef)
            loss = (losses * logprobs.new_tensor([weight[turn] for turn in scored.turns])).sum()
            self.backward(loss)
            total += loss.item()
            drift += k3(log_ratios.detach()).sum().item() / len(weight)
            self.metrics.mean("policy/entropy", scored.entropies)
        self._unscored = {}
        self.loss, drift = self.ranks.sum(total, drift)
        self.metrics.mean("policy/loss", self.loss, len(episodes))
        self.metrics.mean("policy/approx_kl", drift, len(weight))
        return drift

    @_within_memory
    def fit_critic(self, episodes: list[Episode]) -> None:
        """Averaged over an episode's units, then over episodes."""
        assert self.critic is not None
        settings, weight = self.algorithm.loss, dict[Turn, float]()
        for episode in episodes:
            weight |= dict.fromkeys(episode.turns, 1 / (sum(self._units(episode.turns)) * len(episodes)))
        total, own = 0.0, self._own_turns(episodes)
        for turns, values in self.critic.values(self.scorer, own, settings.level):
            targets = _joined((turn.credit.value_targets for turn in turns), values)
            if settings.value_clip is None:
                losses = value_losses(values, targets)
            else:
                old_values = _joined((turn.scores.values for turn in turns), values)
                losses = clipped_value_losses(values, old_values, targets, settings.value_clip)
            per_turn = sum_by_turn(losses, self._units(turns))
            loss = (per_turn * values.new_tensor([weight[turn] for turn in turns])).sum()
            self.backward(loss)
            total += loss.item()
        [self.loss] = self.ranks.sum(total)
        self.metrics.mean("critic/loss", self.loss, len(episodes))

    def _own_turns(self, episodes: list[Episode]) -> list[Turn]:
        return turns_of(self.ranks.share(episodes, _distinct_tokens))

    def _by_turn(self, episodes: list[Episode], compute: Callable[[list[Turn]], ByTurn]) -> ByTurn:
        """Each rank computes its share, and all get the whole."""
        own = self._own_turns(episodes)
        with torch.no_grad():
            found = compute(own) if own else {}
        return dict(
            zip(turns_of(episodes), chain(*self.ranks.exchange([found[t] for t in own])), strict=True)
        )

    @_within_memory
    def _logprobs(self, adapter: str, temperature: float, logs_gap: bool, turns: list[Turn]) -> ByTurn:
        found = self.scorer.logprobs(adapter, turns, temperature)
        for turn in found if logs_gap else ():
            self._log_sampler_gap(turn, found[turn])
        return found

    def _teacher_logprobs(self, temperature: float, turns: list[Turn]) -> ByTurn:
        assert self.teacher is not None
        scorer, adapter = self.teacher
        return retrying(partial(scorer.logprobs, adapter, turns, temperature), scorer.halve_budget)

    @_within_memory
    def _values(self, turns: list[Turn]) -> ByTurn:
        assert self.critic is not None
        found = ByTurn()
        for packed, values in self.critic.values(self.scorer, turns, self.algorithm.loss.level):
            if values.shape != (sum(units := self._units(packed)),):
                name = type(self.critic).__name__
                raise UserError(
                    f"model.critic: {name} gave values of shape {tuple(values.shape)}, not ({sum(units)},)."
                )
            copied = values.float().cpu().clone()  # they may be a view of what the critic goes on to change
            found.update(zip(packed, copied.split(units), strict=True))
        return found

    def _take_logprobs(self, turn: Turn, logprobs: Tensor) -> None:
        weights = self._importance_weights(turn, logprobs)
        turn.scores = replace(turn.scores, logprobs=logprobs, importance_weights=weights)

    def _unit_gaps(self, turn: Turn, logprobs: Tensor) -> Tensor:
        gaps = logprobs - turn.sampled_logprobs
        return gaps.sum(0, keepdim=True) if self.algorithm.loss.ratio_level == "turn" else gaps

    def _importance_weights(self, turn: Turn, logprobs: Tensor) -> Tensor:
        cap = self.algorithm.loss.importance_cap
        return _NONE if cap is None else importance_weights(self._unit_gaps(turn, logprobs), cap)

    def _log_sampler_gap(self, turn: Turn, logprobs: Tensor) -> None:
        self.metrics.mean("policy/sampler_gap", (logprobs - turn.sampled_logprobs).abs())
        if (cap := self.algorithm.loss.importance_cap) is not None:
            self.metrics.mean("policy/importance_weight", self._importance_weights(turn, logprobs))
            self.metrics.mean("policy/importance_capped", self._unit_gaps(turn, logprobs).exp() > cap)

    def _turn_losses(self, scored: ScoredReplies, log_ratios: Tensor, kl_coef: float) -> Tensor:
        settings, turns, logprobs = self.algorithm.loss, scored.turns, scored.logprobs
        by_turn = settings.level == settings.ratio_level == "turn" and not settings.has_teacher
        lengths = scored.lengths if by_turn else [1] * len(logprobs)  # of the loss's units
        counts = [1] * len(turns) if by_turn else scored.lengths  # of those, in each turn

        def by_unit(per_token: Tensor) -> Tensor:
            return sum_by_turn(per_token, scored.lengths) if by_turn else per_token

        def spread(parts: Iterable[Tensor]) -> Tensor:
            """A turn's one figure goes to each of its units."""
            return _joined((part.expand(count) for part, count in zip(parts, counts, strict=True)), logprobs)

        if settings.ratio_level == "turn" and not by_turn:
            log_ratios = shared_by_turn(log_ratios, scored.lengths)
        advantages, sizes = spread(turn.loss_advantages for turn in turns), logprobs.new_tensor(lengths)
        if settings.has_teacher:  # the slope of the reverse KL to it, at each token's own state
            gaps = [turn.scores.teacher_logprobs - turn.scores.logprobs for turn in turns]
            advantages = advantages + self.algorithm.credit.teacher_weight * _joined(gaps, logprobs)
            self.metrics.mean("kl/teacher", [-gap.sum().item() for gap in gaps])
        losses, clipped = settings.losses(by_unit(log_ratios), by_unit(logprobs), advantages, sizes)
        self.metrics.mean("policy/clip_fraction", clipped)
        if len(turns[0].scores.importance_weights):
            losses = losses * spread(turn.scores.importance_weights for turn in turns)
        if kl_coef:
            reference = _joined((turn.scores.reference_logprobs for turn in turns), logprobs)
            losses = losses + kl_coef * by_unit(k3(reference - logprobs))
        if settings.entropy_coef:
            losses = losses - settings.entropy_coef * by_unit(scored.entropies)
        return sum_by_turn(losses, counts)

    def _units(self, turns: list[Turn]) -> list[int]:
        return units_of(turns, self.algorithm.loss.level)


def _distinct_tokens(episode: Episode) -> int:
    rows = [turn.context_ids + turn.reply_ids for turn in episode.turns]
    return sum(len(row) - shared_prefix(before, row) for before, row in zip([[], *rows], rows, strict=False))


def _joined(parts: Iterable[Tensor], like: Tensor) -> Tensor:
    return torch.cat(list(parts)).to(like)
