"""minigrid's BabyAI levels, as text."""

from envs.babyai.env import BabyAI

__all__ = ["BabyAI"]
