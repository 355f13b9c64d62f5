"""Callbacks may change a scored rollout. This makes the update follow them, or says why it cannot."""

from collections.abc import Callable

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_warn

from datamodules.episode import Episode, Rollout, turns_of
from datamodules.hooks import listeners
from envs.errors import UserError


def let_callbacks_amend(
    trainer: Trainer, hook: str, rollout: Rollout, rescore: Callable[[list[Episode]], None]
) -> None:
    """Episodes that they drop leave their minibatch, whose packs then change, so it goes to `rescore`."""
    minibatches, were_there = list(rollout.minibatches), set(rollout.trainable)
    rewards = {turn: turn.reward for turn in turns_of(rollout.trainable)}
    for callback in listeners(trainer, hook):
        getattr(callback, hook)(trainer, rollout)
    trainer.datamodule.check_rewards(rollout)  # type: ignore[attr-defined]
    staying = set(rollout.trainable)
    if staying - were_there:
        raise UserError(f"A callback added episodes in {hook}, after they were scored. Use data.strategy.")
    too_late = hook != "on_rollout_scored" and rollout.phase != "sft"
    if too_late and any(turn.reward != rewards.get(turn) for turn in turns_of(rollout.trainable)):
        rank_zero_warn(f"A callback changed rewards in {hook}, after the advantages. Use on_episodes_played.")
    if too_late and staying != were_there:
        rank_zero_warn(
            f"A callback dropped episodes in {hook}. They leave the update, but are in the others' "
            "advantages already. Use on_episodes_played."
        )
    for episodes in minibatches:
        if not staying.issuperset(episodes):
            episodes[:] = [episode for episode in episodes if episode in staying]
            if episodes and rollout.phase == "rl":
                rescore(episodes)


def require_advantages(rollout: Rollout, has_critic: bool) -> None:
    needed = {
        "loss_advantages": rollout.phase == "rl",
        "value_targets": has_critic and rollout.phase != "sft",
    }
    for name in (name for name, is_needed in needed.items() if is_needed):
        if not all(len(getattr(turn, name)) for turn in turns_of(rollout.trainable)):
            raise UserError(f"No callback set the turns' {name}. Give the Trainer Advantages().")
