"""From environments to minibatches of episodes."""

from datamodules.episode import Episode, Minibatch, Rollout, Turn
from datamodules.hooks import RolloutCallback
from datamodules.playing.strategy import Epoch, Strategy
from datamodules.released import keep_old_paths
from datamodules.rollout import RolloutDataModule

keep_old_paths(__name__, chat="replies", playing="collector game held_out pool workers")

__all__ = [
    "Episode",
    "Epoch",
    "Minibatch",
    "Rollout",
    "RolloutCallback",
    "RolloutDataModule",
    "Strategy",
    "Turn",
]
