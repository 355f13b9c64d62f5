"""Logs the tokens that hosted models have read and written in each epoch."""

from lightning.pytorch import LightningModule, Trainer

from datamodules import RolloutDataModule
from datamodules.episode import Rollout
from datamodules.hooks import RolloutCallback
from modules.training.metrics import EpochMetrics


class Costs(RolloutCallback):
    def __init__(self, data: RolloutDataModule, metrics: EpochMetrics) -> None:
        self._data, self._metrics = data, metrics

    def on_validation_final(self, trainer: Trainer, rollout: Rollout) -> None:
        self._log()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._log()

    def _log(self) -> None:
        for who, usage in self._data.usage.items():
            for name, tokens in usage.items():
                self._metrics.add(f"hosted/{who}_{name}", tokens)
            usage.clear()
