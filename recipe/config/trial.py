"""`trainer.fast_dev_run`. Lightning's own is one epoch, which here would try only the first phase."""

import math
from typing import Any

from datamodules.options import USUAL_GROUP_SIZE
from envs.errors import UserError


def shrink_to_trial(options: Any, fitting: bool) -> None:
    """One epoch of each phase that the run has, with as many steps as `fast_dev_run` says."""
    trainer, data, phases = options.trainer, options.data, options.phases
    steps, trainer.fast_dev_run = int(trainer.fast_dev_run), False
    if steps < 0:
        raise UserError(f"trainer.fast_dev_run must be true or a number of steps, not {steps}.")
    trainer.logger = False

    def in_whole_groups(count: int, size: int) -> int:
        return min(count, math.ceil(steps * data.minibatch_size / max(1, size)) * size)

    data.val_episodes = in_whole_groups(data.val_episodes, data.val_group_size)
    if not fitting:
        return
    if options.ckpt_path:
        raise UserError("trainer.fast_dev_run tries a new run from its start, so it takes no ckpt_path.")
    only_sft = 0 < (trainer.max_epochs or 0) <= phases.sft_epochs
    only_imitates = 0 < (trainer.max_epochs or 0) <= phases.sft_epochs + phases.dagger_epochs
    phases.sft_epochs, phases.dagger_epochs = min(1, phases.sft_epochs), min(1, phases.dagger_epochs)
    phases.critic_warmup_epochs = min(1, phases.critic_warmup_epochs)
    later = 0 if only_imitates else phases.critic_warmup_epochs + 1
    trainer.max_epochs = 1 if only_sft else phases.sft_epochs + phases.dagger_epochs + later
    trainer.max_steps, trainer.max_time, trainer.num_sanity_val_steps = -1, None, 0
    trainer.limit_train_batches = steps
    data.episodes_per_epoch = in_whole_groups(data.episodes_per_epoch, data.group_size or USUAL_GROUP_SIZE)
    if isinstance(data.demos, int):
        data.demos = min(data.demos, steps * (data.sft_minibatch_size or data.minibatch_size))
