"""Environments: text in, text out. Nothing here imports torch."""

from envs.alfworld import ALFWorld
from envs.babyai import BabyAI
from envs.base import Env
from envs.errors import Outage, UserError
from envs.gem import GEM
from envs.gymnasium import Gymnasium
from envs.hosted import Hosted
from envs.judge import Judge
from envs.mixture import Mixture
from envs.remote import Remote
from envs.repair import Repair
from envs.simulated_user import SimulatedUser
from envs.sokoban import Sokoban
from envs.swegym import SWEGym
from envs.tasks import Program, Tasks
from envs.textworld import TextWorld
from envs.webshop import WebShop

__all__ = [
    "GEM",
    "ALFWorld",
    "BabyAI",
    "Env",
    "Gymnasium",
    "Hosted",
    "Judge",
    "Mixture",
    "Outage",
    "Program",
    "Remote",
    "Repair",
    "SWEGym",
    "SimulatedUser",
    "Sokoban",
    "Tasks",
    "TextWorld",
    "UserError",
    "WebShop",
]
