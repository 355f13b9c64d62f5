"""Turns rewards and values into each turn's credit."""

from collections import defaultdict
from typing import Literal

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from datamodules import RolloutDataModule
from datamodules.checks import require_fraction, require_non_negative
from datamodules.episode import Episode, Rollout, turns_of
from datamodules.hooks import RolloutCallback
from envs.errors import UserError
from modules import Agent
from modules.algorithm import estimators
from modules.model.critic import ValueHead
from modules.training.scoring import Level
from recipe.callbacks.access import agent_of, data_of


class Advantages(RolloutCallback):
    """Sets the advantages and value targets of a scored rollout.

    Args:
        estimator: `gae` and `monte_carlo` use a critic. `grpo`, `rloo` and `gigpo` compare the episodes of
            a group, and build none.
        gamma: The discount of `gae`, `monte_carlo` and `gigpo`, applied once a turn. With a critic at
            token level it is applied once a reply token.
        lam: GAE's λ.
        whiten: Gives the rollout's advantages mean 0 and standard deviation 1 before the loss; null does
            so only with a critic.
        bootstrap_truncated: Values the state in which the turn limit stopped an episode, in place of 0.
        divide_by_std: Whether `grpo` and `gigpo` divide by the group's standard deviation.
        step_weight: The weight of `gigpo`'s comparison between turns that share an observation.
    """

    def __init__(
        self,
        estimator: Literal["gae", "monte_carlo", "grpo", "rloo", "gigpo"] = "gae",
        gamma: float = 0.99,
        lam: float = 0.9,
        whiten: bool | None = None,
        bootstrap_truncated: bool = False,
        divide_by_std: bool = True,
        step_weight: float = 1.0,
    ) -> None:
        require_fraction("advantages", gamma=gamma, lam=lam)
        require_non_negative("advantages", step_weight=step_weight)
        if not divide_by_std and estimator not in ("grpo", "gigpo"):
            raise UserError(f"advantages.divide_by_std is an option of grpo and gigpo, not of {estimator}.")
        if step_weight != 1 and estimator != "gigpo":
            raise UserError(f"advantages.step_weight is an option of gigpo, not of {estimator}.")
        self.estimator = estimator
        self.needs_critic = estimator in ("gae", "monte_carlo")
        self.gamma = gamma
        self.lam = lam
        self.whiten = self.needs_critic if whiten is None else whiten
        self.bootstrap_truncated = bootstrap_truncated
        self.divide_by_std = divide_by_std
        self.step_weight = step_weight

    def check(self, agent: Agent, data: RolloutDataModule, critic_warmup_epochs: int) -> None:
        """Refuse choices that do not make an algorithm together."""
        if agent.loss_settings.objective == "reinforce" and data.passes > 1:
            raise UserError(
                f"model.objective=reinforce has no ratio to correct for data.passes={data.passes} over the "
                "same episodes. Use one pass, or model.objective=clip."
            )
        if self.needs_critic:
            return
        if data.group_size < 2:
            raise UserError(
                f"advantages.estimator={self.estimator} compares episodes of one task, so data.group_size "
                f"must be at least 2. configs/algorithms/{self.estimator}.yaml sets all that it needs."
            )
        for setting, differs in {
            "phases.critic_warmup_epochs=0": critic_warmup_epochs,
            "model.value_clip=null": agent.loss_settings.value_clip,
            "advantages.bootstrap_truncated=false": self.bootstrap_truncated,
        }.items():
            if differs:
                raise UserError(f"advantages.estimator={self.estimator} has no critic. Set {setting}.")

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        agent_of(trainer).has_critic = self.needs_critic

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # For a Trainer built by hand; the command line checks before anything loads.
        self.check(agent_of(trainer), data_of(trainer), data_of(trainer).schedule.critic_warmup_epochs)

    def on_rewards_final(self, trainer: Trainer, rollout: Rollout) -> None:
        agent, episodes = agent_of(trainer), rollout.trainable
        if agent.value_head is not None and not agent.value_head.calibrated:
            self._calibrate(agent.value_head, episodes, agent.loss_settings.level)
        if self.bootstrap_truncated:
            agent.learner.value_final_states(episodes)
        self.assign(episodes, agent.loss_settings.level)
        if data_of(trainer).group_size > 1:
            returns = ([episode.total_reward for episode in group] for group in _groups(episodes))
            flat = [estimators.all_equal(torch.tensor(group, dtype=torch.float64)) for group in returns]
            agent.metrics.mean("train/flat_groups", torch.tensor(flat))
        if self.needs_critic:
            turns = turns_of(episodes)
            agent.metrics.explained_variance(
                "critic/explained_variance",
                torch.cat([turn.values for turn in turns]),
                torch.cat([turn.value_targets for turn in turns]),
            )

    def assign(self, episodes: list[Episode], level: Level) -> None:
        turns = turns_of(episodes)
        units = [1 if level == "turn" else len(turn.reply_ids) for turn in turns]
        if self.needs_critic:
            advantages = torch.cat([self._with_critic(episode, level) for episode in episodes]).float()
        else:
            credit: dict[Episode, Tensor] = {}
            for group in _groups(episodes):
                credit.update(zip(group, self._within_group(group), strict=True))
            per_turn = torch.cat([credit[episode] for episode in episodes])
            advantages = per_turn.repeat_interleave(torch.tensor(units)).float()
        for_loss = estimators.standardise(advantages) if self.whiten else advantages
        for turn, raw, scaled in zip(turns, advantages.split(units), for_loss.split(units), strict=True):
            turn.advantages, turn.loss_advantages = raw, scaled
            if self.needs_critic:
                turn.value_targets = raw + turn.values

    def _calibrate(self, head: ValueHead, episodes: list[Episode], level: Level) -> None:
        to_go = [estimators.discounted_sums(step_rewards(episode, level), self.gamma) for episode in episodes]
        offset, scale = head.calibrate(torch.cat(to_go))
        for turn in turns_of(episodes):
            turn.values = offset + scale * turn.values

    def _with_critic(self, episode: Episode, level: Level) -> Tensor:
        rewards, values = step_rewards(episode, level), torch.cat([turn.values for turn in episode.turns])
        if self.estimator == "monte_carlo":
            return estimators.monte_carlo(rewards, values, self.gamma, episode.final_value)
        return estimators.gae(rewards, values.double(), self.gamma, self.lam, episode.final_value)

    def _within_group(self, group: list[Episode]) -> list[Tensor]:
        """One advantage for each turn of each episode."""
        rewards = [step_rewards(episode, "turn") for episode in group]
        if self.estimator == "gigpo":
            states = [[turn.observation for turn in episode.turns] for episode in group]
            return estimators.gigpo(rewards, states, self.gamma, self.step_weight, self.divide_by_std)
        returns = torch.stack([episode.sum() for episode in rewards])
        if self.estimator == "rloo":
            scores = estimators.rloo(returns)
        else:
            scores = estimators.grpo(returns, self.divide_by_std)
        return [score.expand_as(episode) for score, episode in zip(scores, rewards, strict=True)]


def step_rewards(episode: Episode, level: Level) -> Tensor:
    """Rewards less KL penalties. At token level a turn's reward falls on its last token.

    In float64, because a group's standard deviation would magnify float32's rounding.
    """
    if level == "turn":
        rewards = [turn.reward - turn.kl_penalties.sum().item() for turn in episode.turns]
        return torch.tensor(rewards, dtype=torch.float64)
    parts = []
    for turn in episode.turns:
        penalties = turn.kl_penalties if len(turn.kl_penalties) else torch.zeros(len(turn.reply_ids))
        parts.append(-penalties.double())
        parts[-1][-1] += turn.reward
    return torch.cat(parts)


def _groups(episodes: list[Episode]) -> list[list[Episode]]:
    groups = defaultdict(list)
    for episode in episodes:
        groups[episode.group].append(episode)
    return list(groups.values())
