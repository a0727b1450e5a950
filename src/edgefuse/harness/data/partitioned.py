"""One rank's part of a data set: cut from the whole one, or read from a folder of partitions.

Features, targets and splits are prepared on the whole data set first, so they are the same as in
one process.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter, ValidationError
from torch import Tensor
from torch_geometric.data import Data

from edgefuse.choices import PARTS
from edgefuse.distributed import PartitionedGraph, read_partition, write_partitions
from edgefuse.distributed.replicas import concatenate, total
from edgefuse.distributed.stored import INDEX, read_index
from edgefuse.errors import InputError
from edgefuse.harness.config.dataset import DatasetConfig, Metric
from edgefuse.harness.config.loader import restore_config
from edgefuse.harness.data.encoding import DataRecord, Encoding
from edgefuse.harness.data.node_task import prepare_tasks
from edgefuse.harness.data.splits import num_own_splits
from edgefuse.harness.data.targets import Kind
from edgefuse.harness.data.task import Task, Trained, with_record
from edgefuse.harness.edge_weights import EdgeWeights

# All other keys of a data set have shaped the stored parts. Its files are not read again.
_FREE_KEYS = ("name", "root", "path", "features", "labels", "split", "feature_dropout")
_PARTITION_KEYS = ("partitioning", "partitions")


@dataclass(frozen=True)
class Facts:
    """What a rank could not tell from its own rows."""

    kind: Kind
    metric: Metric
    num_outputs: int
    splits: list[int]
    num_own_splits: int
    chunks: list[int | None]
    data_checksum: str
    # For each split. Partitions of the first release have none.
    encodings: list[Encoding] = field(default_factory=list)


@dataclass(frozen=True)
class _Notes:
    config: dict[str, Any]
    facts: Facts


class DataPart:
    def __init__(self, graph: PartitionedGraph, rows: dict[str, Tensor], facts: Facts) -> None:
        if any(chunk is not None for chunk in facts.chunks):
            graph = graph._with_chunks(*facts.chunks)
        self.graph, self.facts = graph.optimize(), facts
        self._rows = {name: own.to(graph.device) for name, own in rows.items()}

    @classmethod
    def cut(
        cls,
        data: Data,
        config: DatasetConfig,
        splits: Sequence[int],
        checksum: str,
        device: torch.device,
        trained: Trained | None = None,
    ) -> "DataPart":
        edge_index, by_node, by_edge, facts = _prepare(data, config, splits, checksum, trained)
        owners = config.dataset.partitioning
        graph = PartitionedGraph.split(edge_index, data.num_nodes, owners=owners, device=device)
        rows = {name: whole[graph.nodes] for name, whole in by_node.items()}
        rows |= {name: whole[graph.edges] for name, whole in by_edge.items()}
        return cls(graph, rows, facts)

    @classmethod
    def read(cls, folder: Path, config: DatasetConfig, device: torch.device) -> "DataPart":
        written, now = _shaping_keys(stored_config(folder)), _shaping_keys(config)
        for key, value in now.items():
            if value != written[key]:
                raise InputError(
                    f"{key} is {value!r}, but {folder} was written with {written[key]!r}; "
                    "undo that, or write the partitions again"
                )
        return cls(*read_partition(folder, device=device), _notes(folder).facts)

    def check_split(self, split: int) -> None:
        if split not in self.facts.splits:
            raise InputError(
                f"the partitions hold split(s) {', '.join(map(str, self.facts.splits))}, "
                f"not {split}; write them with gnn-graph --split"
            )

    def task(self, config: DatasetConfig) -> Task:
        """Its `nodes` are places among this rank's nodes, and may be empty."""
        self.check_split(config.dataset.split)
        facts, rows = self.facts, self._rows
        index = facts.splits.index(config.dataset.split)
        masks = zip(PARTS, rows["masks"][:, index].unbind(1), strict=True)

        def own(name: str) -> Tensor:
            return rows.get(f"{name}/{index}", rows[name])

        task = Task(
            graph=self.graph,
            features=own("features"),
            feature_dropout=config.dataset.feature_dropout,
            kind=facts.kind,
            metric=facts.metric,
            labels=rows["labels"][:, index] if facts.kind == "regression" else rows["labels"],
            num_outputs=facts.num_outputs,
            nodes={part: mask.nonzero().flatten() for part, mask in masks},
        )
        if not facts.encodings:
            return replace(task, shares=_class_shares(task) if task.kind != "regression" else [])
        encoding, keys = facts.encodings[index], rows["keys"]
        if encoding.edge_scale:
            task = replace(task, edge_weights=EdgeWeights(*map(own, EdgeWeights._fields)))
        split = {
            part: concatenate(keys[ids]).sort().values.cpu() for part, ids in task.nodes.items()
        }
        return with_record(replace(task, keys=keys.cpu()), DataRecord(encoding, split))


def _class_shares(task: Task) -> list[float]:
    counts = total(task.labels[task.nodes["train"]].bincount(minlength=task.num_outputs))
    return (counts.double() / counts.sum()).tolist()


def write_parts(
    folder: Path,
    num_parts: int,
    data: Data,
    config: DatasetConfig,
    splits: Sequence[int],
    checksum: str,
) -> None:
    edge_index, by_node, by_edge, facts = _prepare(data, config, splits, checksum)
    keys = config.with_dataset(partitions=None).model_dump(mode="json", exclude_defaults=True)
    write_partitions(
        folder,
        edge_index,
        data.num_nodes,
        num_parts,
        owners=config.dataset.partitioning,
        node_data=by_node,
        edge_data=by_edge,
        notes=TypeAdapter(_Notes).dump_python(_Notes(keys, facts), mode="json"),
    )


def stored_config(folder: Path) -> DatasetConfig:
    """The configuration that the partitions were written from, pointing at them."""
    notes = _notes(folder)
    config = restore_config(DatasetConfig, notes.config, folder / INDEX)
    if not notes.facts.encodings:
        config = config.prepared_like(config.with_dataset(preparation=1))
    return config.with_dataset(partitions=str(folder.absolute()))


def _prepare(
    data: Data,
    config: DatasetConfig,
    splits: Sequence[int],
    checksum: str,
    trained: Trained | None = None,
) -> tuple[Tensor, dict[str, Tensor], dict[str, Tensor], Facts]:
    """The edges, tensors with a row for each node, and those with a value for each edge."""
    if config.dataset.level != "node":
        raise InputError(f"dataset.task: a graph is not partitioned for {config.dataset.task}")
    tasks = prepare_tasks(data, config, torch.device("cpu"), splits, trained)
    first, graph = tasks[0], tasks[0].graph
    masks = torch.zeros(data.num_nodes, len(tasks), len(PARTS), dtype=torch.bool)
    for index, task in enumerate(tasks):
        for column, part in enumerate(PARTS):
            masks[task.nodes.get(part, []), index, column] = True
    labels = first.labels
    if first.kind == "regression":  # each split standardises them by its own training nodes
        labels = torch.stack([task.labels for task in tasks], dim=1)
    facts = Facts(
        kind=first.kind,
        metric=first.metric,
        num_outputs=first.num_outputs,
        splits=list(splits),
        num_own_splits=num_own_splits(data),
        chunks=list(graph._store.chunks),
        data_checksum=checksum,
        encodings=[task.record.encoding for task in tasks if task.record],
    )
    assert first.keys is not None
    rows = {"labels": labels, "masks": masks, "keys": first.keys}
    for index, task in enumerate(tasks):  # each split fits these on its own training nodes
        weights = task.edge_weights._asdict() if task.edge_weights else {}
        for name, values in {"features": task.features, **weights}.items():
            if rows.setdefault(name, values) is not values:
                rows[f"{name}/{index}"] = values
    by_edge = {name: rows.pop(name) for name in list(rows) if name.startswith("edge_weight")}
    return graph._edge_list()[0], rows, by_edge, facts


def _notes(folder: Path) -> _Notes:
    try:
        return TypeAdapter(_Notes).validate_python(read_index(folder)["notes"])
    except ValidationError as error:
        raise InputError(
            f"{folder / INDEX}: its notes do not describe a data set; "
            "write the folder with gnn-graph --write-partitions"
        ) from error


def _shaping_keys(config: DatasetConfig) -> dict[str, Any]:
    config = config.with_dataset(undirected=bool(config.dataset.undirected))
    sections = config.model_dump(mode="json", exclude={"dataset": {*_FREE_KEYS, *_PARTITION_KEYS}})
    return {
        f"{name}.{key}": value for name, keys in sections.items() for key, value in keys.items()
    }
