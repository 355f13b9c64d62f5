"""One of each kind of extension. extensions.yaml uses them all."""

import torch

from datamodules import RolloutCallback, Strategy


def above_the_median(rewards):
    """An estimator: each episode's return, less the median of its group's. It asks for no `values`."""
    returns = torch.stack([episode.sum() for episode in rewards])
    return returns - returns.quantile(0.5)


def clip_by_mean_ratio(log_ratios, advantages, lengths, clip):
    """An objective: PPO's clip on the geometric mean of a turn's token ratios, whatever its length."""
    ratios = (log_ratios / lengths).exp()
    losses = -torch.minimum(ratios * advantages, ratios.clamp(1 - clip, 1 + clip) * advantages)
    return losses * lengths, (ratios - 1).abs() > clip


class RetryFailures(Strategy):
    """Up to half of each epoch goes to the tasks that nobody solved in the one before."""

    def __init__(self):
        self.unsolved = []

    def play(self, epoch):
        again = self.unsolved[: epoch.groups // 2]
        tasks = epoch.tasks_on(again) + epoch.new_tasks(epoch.groups - len(again))
        episodes = epoch.play(tasks)
        solved = {episode.group for episode in episodes if episode.success}
        self.unsolved = list({task.seed: None for task in tasks if task.group not in solved})
        return episodes

    def state_dict(self):
        return {"unsolved": self.unsolved}

    def load_state_dict(self, state):
        self.unsolved = state["unsolved"]


class PayForProgress(RolloutCallback):
    """A judge. It pays in training and on held-out tasks alike."""

    def on_episodes_played(self, trainer, rollout):
        for episode in rollout.trainable:
            episode.turns[-1].reward += 0.1 * episode.metrics.get("progress", 0)
