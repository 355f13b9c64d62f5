"""Environments that are a file of tasks and some of the user's functions."""

from envs.tasks.env import Tasks
from envs.tasks.program import Program

__all__ = ["Program", "Tasks"]
