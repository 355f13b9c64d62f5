"""Makes the algorithm, once, and hands each part of an epoch its share."""

from typing import TypeVar, cast

from lightning.pytorch import Callback, Trainer

from datamodules import RolloutDataModule
from datamodules.schedule import Schedule
from envs.errors import UserError
from modules import Agent
from modules.agent import Parts, lacking
from modules.algorithm.choices import Algorithm
from recipe.callbacks.advantages import Advantages
from recipe.callbacks.kl import KL

Step = TypeVar("Step", bound=Callback)


def connect(
    agent: Agent, data: RolloutDataModule, schedule: Schedule, kl: KL, advantages: Advantages
) -> None:
    """Choices that make no algorithm together are refused."""
    sizes = data.options.episodes_a_task, data.options.passes, schedule.critic_warmup_epochs
    algorithm = Algorithm(agent.options.loss_settings(), advantages.options, kl.options.track, *sizes)
    agent.connect(algorithm, Parts(data, kl, advantages))
    data.connect(agent, schedule)


def connected(trainer: Trainer, schedule: Schedule) -> tuple[Agent, RolloutDataModule]:
    """The parts of a Trainer that is built by hand first meet here."""
    agent, data = cast(Agent, trainer.lightning_module), trainer.datamodule  # type: ignore[attr-defined]
    kl, advantages = _step(trainer, KL), _step(trainer, Advantages)
    if agent.parts != (data, kl, advantages) or data.schedule is not schedule:
        connect(agent, data, schedule, kl, advantages)
    return agent, data


def _step(trainer: Trainer, kind: type[Step]) -> Step:
    found = [one for one in trainer.callbacks if isinstance(one, kind)]  # type: ignore[attr-defined]
    if not found:
        raise lacking(kind.__name__)
    if len(found) > 1:
        raise UserError(
            f"The Trainer has a second {kind.__name__}, which would never run. Set the "
            f"{kind.__name__.lower()} options, or write a RolloutCallback."
        )
    return found[0]
