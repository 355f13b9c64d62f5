"""What an environment is: Gymnasium's shape, with text for observations and actions."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NoReturn, get_args

from envs.checking import checked_reset as checked_reset
from envs.checking import checked_step as checked_step
from envs.errors import UserError
from envs.messages import Observation

if TYPE_CHECKING:
    from envs.simulated_user import SimulatedUser
    from envs.tasks.index import TaskIndex

Split = Literal["train", "val", "test"]
Info = dict[str, Any]
ResetResult = tuple[str | Observation, Info]
StepResult = tuple[str | Observation, float, bool, bool, Info]

# Validation seeds count up from 0. With ranges of their own, even an environment that ignores the split
# is never trained on a held-out seed.
FIRST_TEST_SEED = 2**23
FIRST_TRAINING_SEED = 2**24
WITHOUT_USER = "without_user"  # for plays that only try the environment, since a user's answers cost money


class Env(ABC):
    """An optional base class: any object with `reset` and `step` can be trained on.

    An environment may also define `expert() -> str | None`, the next action of a good solution from the
    present state. DAgger asks it before every step and then plays the policy's reply, so it must not assume
    that its advice was taken, nor change the episode. None says that nothing can help any more: DAgger does
    not imitate that turn, and a demonstration that comes to it is left out. Any method may be async.
    """

    system_prompt: str = ""
    """The rules of the task and the syntax of actions, shown to the model before the first turn."""

    in_process: bool = False
    """True for one so quick and safe that worker processes would only slow it down."""

    splits_by_content: bool = False
    """True for one that can give no task in two splits, which spares the trainer the resets to check it."""

    @abstractmethod
    def reset(self, *, seed: int | None = None, options: Info | None = None) -> ResetResult:
        """Start the task that `seed` picks from `options["split"]`; `info["task"]` names its content."""

    @abstractmethod
    def step(self, action: str) -> StepResult:
        """Take any string; return observation, reward, terminated, truncated and info."""

    def close(self) -> None:  # noqa: B027 - most environments hold nothing
        """Release what the environment holds."""

    def _more_traits(self) -> dict[str, Any]:
        return {}


class NoEnvironment(Env):
    """Stands in for one, in a run of SFT alone."""

    in_process = True

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> NoReturn:
        raise UserError("There is nothing to play: data.env is not set.")

    def step(self, action: str) -> NoReturn:
        self.reset()


@dataclass(frozen=True)
class Traits:
    """What the trainer needs to know of an environment before it plays, wherever that lives."""

    name: str
    system_prompt: str
    expert: bool
    in_process: bool
    tools: tuple[dict[str, Any], ...] = ()
    notices: tuple[str, ...] = ()  # what the user should hear once, before a run
    splits_by_content: bool = False
    rows: "TaskIndex | None" = None  # where its tasks are those of a file; it then has `guesses` too
    has_reward: bool = True
    has_user: bool = False  # who answers the agent, unless a reset's options hold `WITHOUT_USER`
    hosted_user: "SimulatedUser | None" = None
    without_expert: tuple[str, ...] = ()  # the members of a mixture that training plays, and that have none
    members: dict[str, "Traits"] = field(default_factory=dict)  # of a mixture
    choose: Callable[[Split, int], tuple[str, int]] | None = (
        None  # a mixture's member for a seed, and its own
    )

    @property
    def has_rows(self) -> bool:
        return self.rows is not None

    def leaves(self, prefix: str = "") -> Iterator[tuple[str, "Traits"]]:
        """Itself, or a mixture's members, each after what the ids of its tasks begin with."""
        if not self.members:
            yield prefix, self
        for name, member in self.members.items():
            yield from member.leaves(f"{prefix}{name}/")

    def task_at(self, split: Split, seed: int) -> tuple[str | None, str | None]:
        """The member and the task that a seed gives, as far as that is known without a reset."""
        if not self.choose:
            return None, self.rows.task(split, seed)[0] if self.rows and self.rows.counts[split] else None
        name, seed = self.choose(split, seed)
        task = self.members[name].task_at(split, seed)[1]
        return name, task and f"{name}/{task}"

    def row_of(self, task: str) -> dict[str, Any] | None:
        """Where it is a task of a file."""
        for prefix, own in self.leaves():
            if own.rows and task.startswith(prefix):
                return own.rows.row(task.removeprefix(prefix))
        return None


def traits_of(env: Any) -> Traits:
    name = type(env).__name__
    for method in ("reset", "step"):
        if not callable(getattr(env, method, None)):
            raise UserError(f"{name} is not an environment: it has no {method}() method.")
    expert = callable(getattr(env, "expert", None))
    usual = name, getattr(env, "system_prompt", ""), expert, bool(getattr(env, "in_process", False))
    more = env._more_traits() if isinstance(env, Env) else {}
    return Traits(*usual, splits_by_content=getattr(env, "splits_by_content", False) is True, **more)


def split_of(options: Info | None) -> Split:
    """The split that `reset`'s options ask for; training if they name none."""
    split: Split = (options or {}).get("split", "train")
    if split not in get_args(Split):
        raise UserError(f"Unknown split {split!r}: use 'train', 'val' or 'test'.")
    return split
