"""Which phase an epoch belongs to."""

from dataclasses import dataclass

from datamodules.checks import require_non_negative
from datamodules.episode import Phase


@dataclass(frozen=True)
class Schedule:
    """The first epochs of the run. `trainer.max_epochs` counts them too, and the rest are RL.

    Args:
        sft_epochs: Passes over the demonstrations. Unless it is set, a file as `data.demos` makes it 1.
        critic_warmup_epochs: Epochs before RL in which only the critic learns.
        dagger_epochs: Epochs after SFT in which the policy plays, and imitates what `data.teacher` would
            reply at each turn. The result of both is frozen as the reference.
    """

    sft_epochs: int = 0
    critic_warmup_epochs: int = 0
    dagger_epochs: int = 0

    def __post_init__(self) -> None:
        require_non_negative("phases", **vars(self))

    @property
    def imitation_epochs(self) -> int:
        return self.sft_epochs + self.dagger_epochs

    @property
    def first_rl_epoch(self) -> int:
        return self.imitation_epochs + self.critic_warmup_epochs

    def phase_at(self, epoch: int) -> Phase:
        """A pure function of the epoch, because Lightning sizes the loader before the epoch's hooks run."""
        if epoch < self.imitation_epochs:
            return "sft" if epoch < self.sft_epochs else "dagger"
        return "critic_warmup" if epoch < self.first_rl_epoch else "rl"

    def last_phase(self, max_epochs: int | None) -> Phase:
        return self.phase_at(max_epochs - 1) if max_epochs and max_epochs > 0 else "rl"
