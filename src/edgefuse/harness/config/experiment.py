"""The three configurations of an experiment, and the runs that they ask for."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from edgefuse.harness.config.dataset import DatasetConfig
from edgefuse.harness.config.loader import restore_config
from edgefuse.harness.config.model import ModelConfig
from edgefuse.harness.config.training import TrainingConfig


@dataclass(frozen=True)
class Configs:
    dataset: DatasetConfig
    model: ModelConfig
    training: TrainingConfig

    @classmethod
    def restore(cls, stored: dict[str, Any], origin: Path) -> "Configs":
        """From a ``dump``. Keys of later releases than its own get their defaults."""
        return cls(
            restore_config(DatasetConfig, stored.get("dataset"), origin),
            restore_config(ModelConfig, stored.get("model"), origin),
            restore_config(TrainingConfig, stored.get("training"), origin),
        )

    def dump(self) -> dict[str, Any]:
        """Every key, defaults included, as ``run.json`` and checkpoints hold them."""
        return {name: config.model_dump(mode="json") for name, config in vars(self).items()}

    def for_run(self, split: int, seed: int) -> "Configs":
        training = self.training.with_training(seed=seed, seeds=None, splits=None)
        return replace(self, dataset=self.dataset.with_dataset(split=split), training=training)
