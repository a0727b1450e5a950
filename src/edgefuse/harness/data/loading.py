"""What this process holds of a data set: all of it, or its rank's part."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch_geometric.data import Data

from edgefuse.distributed.part import checksum_of
from edgefuse.errors import InputError, blame, suggest
from edgefuse.harness import ranks
from edgefuse.harness.config.dataset import DatasetConfig
from edgefuse.harness.config.model import ModelConfig
from edgefuse.harness.config.training import TrainingSettings
from edgefuse.harness.data.graph_task import prepare_graph_task
from edgefuse.harness.data.link_task import prepare_link_task
from edgefuse.harness.data.node_task import prepare_task
from edgefuse.harness.data.partitioned import DataPart
from edgefuse.harness.data.sources import load_data, load_inferring_undirected, load_like
from edgefuse.harness.data.splits import num_own_splits
from edgefuse.harness.data.task import Task, Trained
from edgefuse.harness.ranks import warn
from edgefuse.sampling import share_among_ranks


class Loaded(NamedTuple):
    data: Data | DataPart
    checksum: str
    splits: list[int]
    dataset: DatasetConfig


def load(
    dataset: DatasetConfig,
    settings: TrainingSettings,
    device: torch.device,
    trained: Trained | None = None,
    infer_undirected: bool = False,
) -> Loaded:
    """Several ranks that do not sample keep a part each, and let the rest of the data go."""
    level = dataset.dataset.level
    if level != "node" and (settings.num_neighbors or dataset.dataset.partitions):
        key = "training.num_neighbors" if settings.num_neighbors else "dataset.partitions"
        raise InputError(f"{key} is for predicting nodes, not for {dataset.dataset.task}")
    if folder := dataset.dataset.partitions:
        with blame(dataset.origin):
            _check_stored_parts(folder, settings)
            part = DataPart.read(Path(folder), dataset, device)
        splits = _splits(dataset, settings, part.facts.num_own_splits)
        for split in splits:
            part.check_split(split)
        return Loaded(part, part.facts.data_checksum, splits, dataset)

    with blame(dataset.origin):
        read = partial(load_data, dataset.dataset)
        if trained:
            read = partial(load_like, dataset.dataset, trained.record.encoding, require_labels=True)
        if not dataset.dataset.path:  # a library downloads into one folder, with no lock
            data = ranks.first_rank_first(read)
        elif infer_undirected and dataset.dataset.undirected is None:
            dataset, data = load_inferring_undirected(dataset)
        else:
            data = read()
    count = int("test_links" in data) if level == "link" else num_own_splits(data)
    checksum, splits = data_checksum(data), _splits(dataset, settings, count)
    if is_cut(dataset, settings):
        with blame(dataset.origin):
            data = DataPart.cut(data, dataset, splits, checksum, device, trained)
    elif ranks.count() > 1 and settings.keep_on_host:
        _share_features(data, dataset)
    return Loaded(data, checksum, splits, dataset)


def data_checksum(data: Data) -> str:
    parts = [data, data.graphs] if "graphs" in data else [data]
    values = (value for part in parts for _, value in sorted(part.to_dict().items()))
    return f"{checksum_of(*(v.to_dense() for v in values if isinstance(v, Tensor))):08x}"


def is_cut(dataset: DatasetConfig, settings: TrainingSettings) -> bool:
    """Whether each rank has a part of the graph."""
    is_shared = ranks.count() > 1 and dataset.dataset.level == "node" and not settings.num_neighbors
    return is_shared or bool(dataset.dataset.partitions)


def check_fit(model: ModelConfig, dataset: DatasetConfig, settings: TrainingSettings) -> None:
    """What needs a model's layers one by one, and so cannot be done with the user's own."""
    if model.is_own and is_cut(dataset, settings):
        raise InputError(
            f"{model.name} cannot run on a partitioned graph; for several ranks, train it on "
            "samples, with training.num_neighbors"
        )
    if model.is_own and settings.num_neighbors and settings.keep_on_host:
        raise InputError(
            f"training.keep_on_host: {model.name} is validated on the whole graph, "
            "which must be on the device"
        )


def place_task(
    data: Data | DataPart,
    dataset: DatasetConfig,
    settings: TrainingSettings,
    device: torch.device,
    trained: Trained | None = None,
) -> Task:
    """The task on the device, except for what sampling with ``keep_on_host`` leaves behind."""
    if isinstance(data, DataPart):
        return data.task(dataset)
    if dataset.dataset.level != "node":
        prepare = prepare_link_task if dataset.dataset.level == "link" else prepare_graph_task
        return prepare(data, dataset.dataset, device, trained)
    if not settings.num_neighbors:
        return prepare_task(data, dataset, device, trained)
    task = prepare_task(data, dataset, torch.device("cpu"), trained)
    return replace(
        task,
        graph=task.graph if settings.keep_on_host == "all" else task.graph.to(device),
        features=task.features if settings.keep_on_host else task.features.to(device),
        labels=task.labels.to(device),
        nodes={part: ids.to(device) for part, ids in task.nodes.items()},
    )


def with_class_weights(task: Task, settings: TrainingSettings) -> Task:
    """They are scaled to a mean of 1 over the training nodes."""
    asked = settings.class_weights
    if asked is None:
        return task
    if task.kind != "classification":
        raise InputError(f"training.class_weights needs one label of classes, not {task.kind}")
    shares = torch.tensor(task.shares)
    if isinstance(asked, dict):
        classes = task.record.encoding.targets.classes if task.record else range(task.num_outputs)
        names = list(map(str, classes))
        for name in asked:
            if name not in names:
                raise InputError(
                    f"training.class_weights: no class {name!r}; {suggest(name, names)}"
                )
        weights = torch.tensor([asked.get(name, 1.0) for name in names])
    else:
        weights = 1 / shares.where(shares > 0, 1)
    return replace(task, class_weights=(weights / (weights @ shares)).to(task.labels.device))


def _share_features(data: Data, dataset: DatasetConfig) -> None:
    """The ranks of a machine then hold one copy, as they do of a mapped file."""
    is_mapped = (dataset.dataset.features or "").lower().endswith(".npy")
    if data.x is not None and data.x.layout == torch.strided and not is_mapped:
        try:
            data.x = share_among_ranks(data.x)
        except OSError as error:
            warn(f"each rank keeps its own copy of the features: {error}")


def _check_stored_parts(folder: str, settings: TrainingSettings) -> None:
    if settings.num_neighbors:
        raise InputError(
            "training.num_neighbors samples from the whole graph, and partitions give each rank a "
            "part; name the whole data set with --dataset"
        )
    if not dist.is_initialized():
        raise InputError(
            f"the partitions in {folder} need torchrun, with a rank for each; "
            "for one process, name the whole data set with --dataset"
        )


def _splits(dataset: DatasetConfig, settings: TrainingSettings, count: int) -> list[int]:
    """Those that the settings ask for, of a data set that has ``count`` of its own."""
    wanted, name = settings.splits, dataset.dataset.name
    if wanted is None:
        return [dataset.dataset.split]
    if wanted == "all":
        if not count:
            raise InputError(
                f"splits: {name!r} has none of its own; list the seeds of random ones instead"
            )
        return list(range(count))
    if count and max(wanted) >= count:
        raise InputError(f"splits: {name!r} has splits 0 to {count - 1}, not {max(wanted)}")
    return wanted
