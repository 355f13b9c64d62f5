"""Scores a rollout, and accumulates the gradients of one minibatch.

Every term's weight is fixed by the whole minibatch before any pack runs, so the gradient is the same
however the token budget and the ranks split it. Each rank is given the whole minibatch, and runs its share.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import wraps
from itertools import chain
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from datamodules.episode import Episode, Rollout, Turn, turns_of
from datamodules.ranks import ALONE, Ranks
from modules.algorithm.choices import LossSettings
from modules.algorithm.credit import Credit, in_flat_groups
from modules.algorithm.objectives import (
    clipped_value_losses,
    importance_weights,
    k3,
    sum_by_turn,
    value_losses,
)
from modules.model.backbone import POLICY, REFERENCE
from modules.model.critic import Head
from modules.model.critic_memory import CriticMemory
from modules.training.metrics import EpochMetrics
from modules.training.out_of_memory import retrying
from modules.training.packing import shared_prefix
from modules.training.scoring import ScoredReplies, Scorer

Method = TypeVar("Method", bound=Callable[..., Any])

_SCORES = ("old_logprobs", "reference_logprobs", "values", "importance_weights", "critic_state")


def _within_memory(method: Method) -> Method:
    """Start the minibatch again in smaller packs. Ranks meet only at its end, so one can do so alone."""

    @wraps(method)
    def guarded(self: "Learner", *args: Any, **kwargs: Any) -> Any:
        def attempt() -> Any:
            with self.metrics.all_or_nothing():
                return method(self, *args, **kwargs)

        def shrink() -> None:
            for module in filter(None, (self.scorer.backbone, self.value_head)):
                module.zero_grad()
            self.scorer.halve_budget()

        return retrying(attempt, shrink)

    return cast(Method, guarded)


@dataclass
class Learner:
    scorer: Scorer
    value_head: Head | None
    settings: LossSettings
    metrics: EpochMetrics
    backward: Callable[[Tensor], None] = Tensor.backward
    scores_reference: bool = True
    ranks: Ranks = field(default_factory=lambda: ALONE)
    loss: float = 0.0  # of the latest minibatch, over all ranks
    _unscored: dict[Turn, int] = field(default_factory=dict, init=False)  # and the policy's version then

    @torch.no_grad()
    @_within_memory
    def score(
        self, episodes: list[Episode], rollout: Rollout, trust_sampler: bool, updated_first: bool = False
    ) -> None:
        """Fill in one minibatch's old log-probs, reference log-probs and values.

        The minibatch that is `updated_first` gets its old log-probs from that update's own pass. Until then
        the sampler's stand in.
        """
        turns = self._own_turns(episodes)
        for turn in turns:
            turn.old_logprobs = turn.sampled_logprobs
        # In the critic's warm-up the policy still is the reference, and no ratio is taken.
        if rollout.phase == "rl":
            if updated_first and not trust_sampler:
                self._unscored = dict.fromkeys(turns, self.scorer.backbone.policy_version)
            elif not trust_sampler:
                for turn, logprobs in self._logprobs(POLICY, turns, rollout.temperature):
                    turn.old_logprobs = logprobs
                    self._correct_for_sampler(turn)
            if self.scores_reference:
                for turn, logprobs in self._logprobs(REFERENCE, turns, rollout.temperature):
                    turn.reference_logprobs = logprobs
        if isinstance(self.value_head, CriticMemory):
            for packed, states in self.scorer.values(Tensor.float, turns, "turn"):
                for turn, state, value in zip(
                    packed, states.cpu(), self.value_head(states).cpu(), strict=True
                ):
                    turn.critic_state, turn.values = state.clone(), value[None]
        elif self.value_head is not None:
            for packed, values in self.scorer.values(self.value_head, turns, self.settings.level):
                for turn, part in zip(packed, values.cpu().split(self._units(packed)), strict=True):
                    turn.values = part
        scores = self.ranks.exchange([[getattr(turn, name) for name in _SCORES] for turn in turns])
        for turn, scored in zip(turns_of(episodes), chain(*scores), strict=True):
            vars(turn).update(zip(_SCORES, scored, strict=True))

    @torch.no_grad()
    @_within_memory
    def score_policy_again(self, episodes: list[Episode], rollout: Rollout) -> None:
        """For a minibatch that has lost episodes. In 16 bits, ratios are 1 only on the same packs."""
        for turn in turns_of(episodes):
            self._unscored.pop(turn, None)
        turns = self._own_turns(rollout.for_policy(episodes))
        for turn, logprobs in self._logprobs(POLICY, turns, rollout.temperature):
            turn.old_logprobs = logprobs
            self._correct_for_sampler(turn)

    @torch.no_grad()
    @_within_memory
    def value_final_states(self, episodes: list[Episode]) -> None:
        """Value the states in which a time limit stopped episodes."""
        assert self.value_head is not None
        stopped = {episode: episode.final_context_ids for episode in episodes if episode.final_context_ids}
        values = self.scorer.state_values(self.value_head, self.ranks.share(list(stopped.values()), len))
        for episode, value in zip(stopped, chain(*self.ranks.exchange(values)), strict=True):
            episode.final_value = value

    def skip_flat_groups(self, rollout: Rollout, trust_sampler: bool) -> None:
        rollout.skipped = in_flat_groups(rollout.trainable)
        self.metrics.add("policy/steps", 0)  # an epoch may have none
        for episodes in rollout.minibatches:
            if not trust_sampler and 0 < len(rollout.for_policy(episodes)) < len(episodes):
                self.score_policy_again(episodes, rollout)

    def remember(self, episodes: list[Episode], credit: Credit) -> None:
        """Once the rewards are final, a critic that remembers values each episode by all the others."""
        if not episodes or not isinstance(self.value_head, CriticMemory):
            return
        turns, returns = turns_of(episodes), credit.returns_to_go(episodes, "turn")
        states, lengths = torch.stack([turn.critic_state for turn in turns]), [len(e.turns) for e in episodes]
        values = self.value_head.remember(states, returns, lengths)
        for turn, value in zip(turns, values.split(1), strict=True):
            turn.values = value
        self.metrics.mean("critic/loss", value_losses(values, returns))

    @_within_memory
    def imitate(self, episodes: list[Episode]) -> None:
        """Cross-entropy, averaged over the minibatch's reply tokens."""
        tokens = sum(episode.reply_tokens for episode in episodes)
        total = 0.0
        for scored in self.scorer.replies(POLICY, self._own_turns(episodes), temperature=1.0):
            loss = -scored.logprobs.sum() / tokens
            self.backward(loss)
            total += loss.item()
            self.metrics.mean("sft/loss", -scored.logprobs)
        [self.loss] = self.ranks.sum(total)

    @_within_memory
    def improve_policy(self, episodes: list[Episode], rollout: Rollout) -> float:
        """An episode's terms are summed and divided by its reply tokens; episodes are averaged.

        Returns the KL from the sampling policy to the current one, in nats a turn.
        """
        settings, kept = self.settings, rollout.for_policy(episodes)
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
                    turn.old_logprobs = own
                    self._correct_for_sampler(turn)
            log_ratios = logprobs - _joined((turn.old_logprobs for turn in scored.turns), logprobs)
            losses = self._turn_losses(scored, log_ratios, rollout.kl_loss_coef)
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
        assert self.value_head is not None
        weight: dict[Turn, float] = {}
        for episode in episodes:
            weight |= dict.fromkeys(episode.turns, 1 / (sum(self._units(episode.turns)) * len(episodes)))
        total, own = 0.0, self._own_turns(episodes)
        for turns, values in self.scorer.values(self.value_head, own, self.settings.level):
            targets = _joined((turn.value_targets for turn in turns), values)
            if self.settings.value_clip is None:
                losses = value_losses(values, targets)
            else:
                old_values = _joined((turn.values for turn in turns), values)
                losses = clipped_value_losses(values, old_values, targets, self.settings.value_clip)
            per_turn = sum_by_turn(losses, self._units(turns))
            loss = (per_turn * values.new_tensor([weight[turn] for turn in turns])).sum()
            self.backward(loss)
            total += loss.item()
        [self.loss] = self.ranks.sum(total)
        self.metrics.mean("critic/loss", self.loss, len(episodes))

    def _own_turns(self, episodes: list[Episode]) -> list[Turn]:
        return turns_of(self.ranks.share(episodes, _distinct_tokens))

    def _correct_for_sampler(self, turn: Turn) -> None:
        gaps, cap = turn.old_logprobs - turn.sampled_logprobs, self.settings.importance_cap
        self.metrics.mean("policy/sampler_gap", gaps.abs())
        if cap is not None:
            gaps = gaps.sum(0, keepdim=True) if self.settings.level == "turn" else gaps
            turn.importance_weights = importance_weights(gaps, cap)
            self.metrics.mean("policy/importance_weight", turn.importance_weights)
            self.metrics.mean("policy/importance_capped", gaps.exp() > cap)

    def _turn_losses(self, scored: ScoredReplies, log_ratios: Tensor, kl_coef: float) -> Tensor:
        settings, turns, logprobs = self.settings, scored.turns, scored.logprobs

        def by_unit(per_token: Tensor) -> Tensor:
            return sum_by_turn(per_token, scored.lengths) if settings.level == "turn" else per_token

        advantages = _joined((turn.loss_advantages for turn in turns), logprobs)
        lengths = (
            logprobs.new_tensor(scored.lengths) if settings.level == "turn" else torch.ones_like(logprobs)
        )
        losses, clipped = settings.losses(by_unit(log_ratios), by_unit(logprobs), advantages, lengths)
        self.metrics.mean("policy/clip_fraction", clipped)
        if len(turns[0].importance_weights):
            losses = losses * _joined((turn.importance_weights for turn in turns), logprobs)
        if kl_coef:
            reference = _joined((turn.reference_logprobs for turn in turns), logprobs)
            losses = losses + kl_coef * by_unit(k3(reference - logprobs))
        if settings.entropy_coef:
            losses = losses - settings.entropy_coef * by_unit(scored.entropies)
        return sum_by_turn(losses, self._units(turns))

    def _units(self, turns: list[Turn]) -> list[int]:
        return [1 if self.settings.level == "turn" else len(turn.reply_ids) for turn in turns]

    def _logprobs(self, adapter: str, turns: list[Turn], temperature: float) -> Iterable[tuple[Turn, Tensor]]:
        for scored in self.scorer.replies(adapter, turns, temperature):
            yield from zip(scored.turns, scored.logprobs.cpu().split(scored.lengths), strict=True)


def _distinct_tokens(episode: Episode) -> int:
    rows = [turn.context_ids + turn.reply_ids for turn in episode.turns]
    return sum(len(row) - shared_prefix(before, row) for before, row in zip([[], *rows], rows, strict=False))


def _joined(parts: Iterable[Tensor], like: Tensor) -> Tensor:
    return torch.cat(list(parts)).to(like)
