"""A trained model as it is stored, and what running it on some data takes from its training."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from edgefuse.errors import InputError
from edgefuse.harness import ranks
from edgefuse.harness.config.dataset import DatasetConfig
from edgefuse.harness.config.loader import restore_config
from edgefuse.harness.config.model import ModelConfig
from edgefuse.harness.config.training import TrainingConfig, TrainingSettings
from edgefuse.harness.data.encoding import DataRecord
from edgefuse.harness.data.loading import data_checksum
from edgefuse.harness.data.node_task import fit
from edgefuse.harness.data.sources import load_data
from edgefuse.harness.data.splits import is_random
from edgefuse.harness.data.task import Task
from edgefuse.harness.ranks import warn
from edgefuse.harness.storage.formats import read_checkpoint, read_json
from edgefuse.harness.storage.resume import difference_from_run
from edgefuse.harness.storage.run_folder import RunFolder
from edgefuse.harness.trainers.building import Model, build_model

# The training's settings that also shape an evaluation.
_EVALUATION_KEYS = {
    "use_amp",
    "class_weights",
    "num_neighbors",
    "keep_on_host",
    "batch_size",
    "num_workers",
    "pin_memory",
}
# These change the graph that the model sees, so other data follows them unless it says otherwise.
_GRAPH_KEYS = ("undirected", "self_loops")


class Checkpoint:
    def __init__(self, path: Path | None) -> None:
        """``path`` is a file, a run folder for its best one, or None for the latest run's."""
        self.path = ranks.from_main(lambda: _find(path))
        self._content = ranks.from_main(lambda: read_checkpoint(self.path))
        self.config: dict[str, Any] = self._content.get("config", {})
        self.epoch = self._content.get("epoch")
        self.folder = RunFolder(self.path.parent.parent)
        self.dataset: DatasetConfig | None = None
        if "dataset" in self.config:
            self.dataset = restore_config(DatasetConfig, self.config["dataset"], self.path)
        self._checksum = ranks.from_main(lambda: self._check_run(is_named=path == self.path))

    def _check_run(self, *, is_named: bool) -> str | None:
        """The checksum of the training data, if the checkpoint lies in its own run's folder."""
        if not self.folder.description.is_file() or (is_named and self._content.get("data")):
            return None
        run = read_json(self.folder.description)
        cause = difference_from_run(run, self._content, self.path)
        if cause and not is_named:
            raise InputError(
                f"{self.path}: is of another run than its folder, in which {cause}; "
                "to use it all the same, name that file"
            )
        return None if cause else run.get("data_checksum")

    def settings(self, **overrides: object) -> TrainingSettings:
        """An override of None leaves the training's value."""
        trained = restore_config(TrainingConfig, self.config.get("training", {}), self.path)
        keys = trained.training.model_dump(include=_EVALUATION_KEYS)
        keys |= {key: value for key, value in overrides.items() if value is not None}
        return restore_config(TrainingConfig, {"training": keys}, self.path).training

    def like_training(self, config: DatasetConfig) -> DatasetConfig:
        """The data set, with the training's choices where it makes none."""
        if self.dataset is None:
            return config
        trained, now = self.dataset.dataset, config.dataset
        keys = {key: bool(getattr(trained, key)) for key in _GRAPH_KEYS}
        for key in now.model_fields_set.intersection(keys):
            if keys[key] != bool(getattr(now, key)):
                warn(f"dataset.{key} was {keys[key]} in training, and is {not keys[key]} here")
        inherited: dict[str, object] = {
            key: value for key, value in keys.items() if key not in now.model_fields_set
        }
        if trained.level != "node" and now.task == "auto":
            inherited["task"] = trained.task
        elif trained.level != now.level:
            raise InputError(f"{self.path} was trained for {trained.level}s, not for {now.task}")
        inherited["encode_features"] = trained.encode_features
        if now.path and now.missing_values is None:  # or a mark such as -999 would become a number
            inherited["missing_values"] = trained.missing_values
        if trained.name == now.name and "split" not in now.model_fields_set:
            inherited["split"] = trained.split
        return config.with_dataset(**inherited).prepared_like(self.dataset)

    @property
    def stored_record(self) -> DataRecord | None:
        if self._content.get("data") is None:
            return None
        try:
            return DataRecord.restore(self._content["data"])
        except (KeyError, TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"{self.path}: damaged: it does not describe its data") from error

    def record(self, given: DatasetConfig, *, masks_suffice: bool = False) -> DataRecord:
        """Format 1 stored none, so it is fitted again on the data of the training.

        That is where it was or, having moved, is ``given``. With ``masks_suffice``, changed data
        will do if it brings its own split.
        """
        if record := self.stored_record:
            return record
        trained, checksum = self.dataset or given, self._checksum
        with suppress(InputError, OSError):
            data = load_data(trained.dataset)
            if checksum in (None, data_checksum(data)):
                return fit(data, trained.dataset)[0]
        data = load_data(given.dataset)
        if checksum != data_checksum(data):
            cause = f"{self.path} is of format 1, and does not record its columns and its split"
            if checksum and (is_random(data, trained.dataset) or not masks_suffice):
                raise InputError(
                    f"{cause}; the data that it was trained on has changed or is gone, "
                    "so put that back or train again"
                )
            warn(f"{cause}; they are taken to be those of this data")
        return fit(data, trained.dataset)[0]

    def load_model(self, config: ModelConfig, task: Task) -> Model:
        model = build_model(config, task, is_sampled=bool(self.settings().num_neighbors))
        weights = self._content["model_state_dict"]
        stored, needed = (
            {key: list(value.shape) for key, value in state.items()}
            for state in (weights, model.state_dict())
        )
        for key in {**needed, **stored}:
            if stored.get(key) != needed.get(key):
                raise InputError(
                    f"{self.path} does not fit this model and data set: {key} is "
                    f"{stored.get(key, 'absent')} there and {needed.get(key, 'absent')} here; "
                    "without --model, --conv_type and --dataset, those of its training are used"
                )
            if weights[key].isnan().any():
                raise InputError(f"{self.path}: damaged: {key} holds NaN")
        model.load_state_dict(weights)
        return model.eval()


def _find(path: Path | None) -> Path:
    if path and not path.is_dir():
        return path
    folder = RunFolder(path) if path else RunFolder.latest()
    if members := folder.members():
        raise InputError(
            f"{folder.path} holds several runs; name one, as in --checkpoint {members[0].path}"
        )
    if not folder.best.exists():
        raise InputError(f"{folder.best} does not exist; run gnn-train, or pass --checkpoint")
    return folder.best
