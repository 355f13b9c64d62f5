"""Critics: one interface; the trained critic, that one within a linear fit, and one that remembers."""

from modules.critics.base import Critic
from modules.critics.fitted import FittedCritic
from modules.critics.remembering import RememberingCritic
from modules.critics.trained import TrainedCritic

__all__ = ["Critic", "FittedCritic", "RememberingCritic", "TrainedCritic"]
