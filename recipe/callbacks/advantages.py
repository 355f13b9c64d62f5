"""The epoch's `advantages` step."""

from typing import Any

import torch
from lightning.pytorch import Trainer

from datamodules import RolloutDataModule
from datamodules.episode import Episode, Rollout, turns_of
from datamodules.hooks import RolloutCallback
from datamodules.released import takes
from modules import Agent
from modules.algorithm.choices import Algorithm
from modules.algorithm.credit import Credit, groups_of, is_flat, step_rewards
from modules.algorithm.objectives import Level
from modules.model.critic import ValueHead
from recipe.callbacks.access import agent_of

__all__ = ["Advantages", "step_rewards"]


@takes(Credit, "credit")
class Advantages(RolloutCallback):
    """Sets the advantages and value targets of a scored rollout."""

    epoch_step = "advantages"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.credit = Credit(*args, **kwargs)

    @property
    def needs_critic(self) -> bool:
        return self.credit.needs_critic

    def check(self, agent: Agent, data: RolloutDataModule, critic_warmup_epochs: int) -> None:
        """Refuse choices that do not make an algorithm together."""
        sizes = data.options.group_size, data.options.passes, critic_warmup_epochs
        Algorithm(agent.loss_settings, self.credit, True, *sizes)

    def assign(self, episodes: list[Episode], level: Level) -> None:
        self.credit.assign(episodes, level)

    def on_rewards_final(self, trainer: Trainer, rollout: Rollout) -> None:
        if not (episodes := rollout.trainable):
            return
        agent, turns = agent_of(trainer), turns_of(episodes)
        level, head, metrics = agent.loss_settings.level, agent.value_head, agent.metrics
        if isinstance(head, ValueHead) and not head.calibrated:
            offset, scale = head.calibrate(self.credit.returns_to_go(episodes, level))
            for turn in turns:
                turn.values = offset + scale * turn.values
        if self.credit.bootstrap_truncated:
            agent.learner.value_final_states(episodes)
        self.assign(episodes, level)
        # Until some reward has moved the policy, the critic's values are only noise.
        teaches = self.credit.rewards_teach(episodes, level, final_values=not rollout.played_by_reference)
        if not teaches and rollout.played_by_reference:
            # KL is 0 there, and Adam would turn what rounding leaves of it into whole steps.
            rollout.kl_loss_coef = 0.0
            for turn in turns:
                turn.loss_advantages = torch.zeros_like(turn.loss_advantages)
        if rollout.phase == "rl":
            metrics.mean("policy/nothing_to_learn", not (teaches and rollout.for_policy(episodes)))
        if agent.algorithm.group_size > 1:
            metrics.mean("train/flat_groups", torch.tensor(list(map(is_flat, groups_of(episodes)))))
        if self.needs_critic and teaches:  # or there is no variance to explain
            values, targets = zip(*((turn.values, turn.value_targets) for turn in turns), strict=True)
            metrics.explained_variance("critic/explained_variance", torch.cat(values), torch.cat(targets))
            earned = self.credit.returns_to_go(episodes, level).float()  # the targets hold the values too
            metrics.explained_variance("critic/explained_return", torch.cat(values), earned)
