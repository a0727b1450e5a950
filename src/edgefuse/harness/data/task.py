"""A data set made ready for the kernels, and for predicting node labels, on one device."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data

from edgefuse.data.reordering import reorder
from edgefuse.data.topology import edges_of, weights_of
from edgefuse.errors import InputError, blame
from edgefuse.graph import Graph
from edgefuse.graph.checks import MAX_SIZE
from edgefuse.harness.config.dataset import (
    OFF,
    RANK_METRICS,
    REGRESSION_METRICS,
    DatasetConfig,
    DatasetSettings,
    Metric,
)
from edgefuse.harness.data.encoding import DataRecord, Encoding
from edgefuse.harness.data.node_keys import node_keys
from edgefuse.harness.data.splits import held_out_nodes, split_nodes
from edgefuse.harness.data.targets import Kind, TargetEncoding, labelled_nodes
from edgefuse.harness.edge_weights import EdgeWeights

_DEFAULT_METRICS: dict[Kind, Metric] = {
    "classification": "accuracy",
    "multilabel": "roc_auc",
    "regression": "r2",
}


@dataclass(frozen=True)
class Task:
    """What all tasks have. Where graphs are labelled, `labels` and `nodes` are of those."""

    graph: Graph
    features: Tensor
    feature_dropout: float
    kind: Kind
    metric: Metric
    # Classes as int64 [N] with -1 for none, or float [N, num_outputs] with NaN.
    labels: Tensor
    num_outputs: int
    # Node numbers for "train", "val" and "test". Indexing with a mask would wait for the GPU.
    nodes: dict[str, Tensor]
    edge_weights: EdgeWeights | None = None
    # As in `TargetEncoding`.
    shares: list[float] = field(default_factory=list)
    positive: int = 1
    class_weights: Tensor | None = None
    # None for partitions of the first release, which do not have it.
    record: DataRecord | None = None
    # The `node_keys`, on the CPU.
    keys: Tensor | None = None

    @cached_property
    def edge_tensors(self) -> dict[str, Tensor]:
        """The graph as PyG's models take it."""
        tensors = {"edge_index": self.graph._edge_list()[0].long()}
        if self.edge_weights:
            tensors["edge_weight"] = self.edge_weights.edge_weight.to(self.graph.device)
        return tensors


class NodeTask(Task):
    pass


_Task = TypeVar("_Task", bound=Task)


class Trained(NamedTuple):
    """What a model that is to be scored was trained on."""

    record: DataRecord
    # Whether another random split is asked for than that of the training.
    redraw: bool = False


def prepare_graph(data: Data, config: DatasetConfig, device: torch.device) -> tuple[Graph, Data]:
    """The graph with its self-loops, and the data (still on the CPU) in the graph's node order."""
    kernel = config.kernel_related_kwargs
    if kernel.reordering:
        parts = kernel.graph_reordering_partition_size
        data = reorder(data, kernel.reordering, num_parts=None if parts == OFF else parts)
    edge_index = edges_of(data, self_loops=config.dataset.self_loops)
    ids = edge_index.to(getattr(torch, kernel.index_dtype)).to(device)
    graph = Graph.from_edge_index(ids, num_nodes=data.num_nodes)

    forward, backward = kernel.quantiles
    if forward is not None or backward is not None:
        src, dst = edge_index
        graph = graph._with_chunks(
            _longest_uncut_row(dst, data.num_nodes, forward),
            _longest_uncut_row(src, data.num_nodes, backward),
        )
    return graph, data


def _longest_uncut_row(rows: Tensor, num_nodes: int, quantile: float | None) -> int | None:
    if quantile is None:
        return None
    if quantile == OFF:
        return MAX_SIZE
    return int(np.quantile(rows.bincount(minlength=num_nodes).numpy(), quantile))


def prepare_task(
    data: Data, config: DatasetConfig, device: torch.device, trained: Trained | None = None
) -> NodeTask:
    return prepare_tasks(data, config, device, [config.dataset.split], trained)[0]


def prepare_tasks(
    data: Data,
    config: DatasetConfig,
    device: torch.device,
    splits: Sequence[int],
    trained: Trained | None = None,
) -> list[NodeTask]:
    """A task for each split. They share one graph, and their features where those are equal.

    With ``trained``, nothing is fitted, and the nodes are those that the model may be scored on.
    """
    keys, tasks = node_keys(data), list[NodeTask]()
    # The splits are drawn in the data's own order, so that they hold the same nodes in any other.
    topology = Data(edge_index=data.edge_index, num_nodes=data.num_nodes)
    topology.edge_weight = data.get("edge_weight")
    graph, topology = prepare_graph(topology, config, device)
    order = topology.get("permutation", slice(None))
    position = torch.arange(data.num_nodes)[order].argsort()
    for split in splits:
        settings = config.with_dataset(split=split).dataset
        with blame(f"data set {settings.name!r}"):
            record, nodes = (
                match_split(data, keys, settings, trained) if trained else fit(data, settings)
            )
            encoding, first = record.encoding, tasks[0].record if tasks else None
            if first and first.encoding.features == encoding.features:
                features = tasks[0].features
            else:
                features = encoding.features.apply(data)[order].to(device)
            labels = encoding.targets.apply(data)
            weights = edge_weights_of(topology, encoding, settings, device)
        task = NodeTask(
            graph=graph,
            features=features,
            feature_dropout=settings.feature_dropout,
            kind=encoding.targets.kind,
            metric=checked_metric(encoding.targets, labels, {} if trained else nodes, settings),
            labels=labels[order].to(device),
            num_outputs=encoding.targets.num_outputs,
            nodes={part: position[ids].to(device) for part, ids in nodes.items()},
            edge_weights=weights,
            keys=keys[order],
        )
        tasks.append(with_record(task, record))
    return tasks


def prepare_unlabelled(
    data: Data, config: DatasetConfig, encoding: Encoding, device: torch.device
) -> NodeTask:
    """For predicting on ``device``. The graph and the features stay on the CPU, in their order."""
    cpu, settings, targets = torch.device("cpu"), config.dataset, encoding.targets
    return NodeTask(
        graph=Graph.from_edge_index(edges_of(data, self_loops=settings.self_loops), data.num_nodes),
        features=encoding.features.apply(data),
        feature_dropout=0.0,
        kind=targets.kind,
        metric=_DEFAULT_METRICS[targets.kind],
        labels=torch.empty(0, device=device),
        num_outputs=targets.num_outputs,
        nodes={},
        edge_weights=edge_weights_of(data, encoding, settings, cpu),
    )


def with_record(task: _Task, record: DataRecord) -> _Task:
    targets = record.encoding.targets
    return replace(task, record=record, shares=targets.shares, positive=targets.positive)


def fit(data: Data, settings: DatasetSettings) -> tuple[DataRecord, dict[str, Tensor]]:
    """Splits the nodes, and fits the encoding on those to train."""
    nodes = split_nodes(data, labelled_nodes(data, settings), settings)
    encoding = Encoding.fit(data, nodes["train"], settings)
    return DataRecord.of(encoding, node_keys(data), nodes), nodes


def match_split(
    data: Data, keys: Tensor, settings: DatasetSettings, trained: Trained
) -> tuple[DataRecord, dict[str, Tensor]]:
    targets = trained.record.encoding.targets
    # A column that merely looks like labels must not stand in for the model's own.
    is_other = set(data.get("label_names", ())).isdisjoint(targets.names)
    is_named = "label_names" in data and any(not name.isdecimal() for name in targets.names)
    if data.y is None or (is_named and is_other and settings.label_column is None):
        names = f" in a column {', '.join(map(repr, targets.names))}" if targets.names else ""
        raise InputError(
            f"has no labels{names} to score against; dataset.label_column names others"
        )
    labels = targets.apply(data)
    is_labelled = labels >= 0 if labels.dim() == 1 else ~labels.isnan().all(1)
    masks = {part: torch.isin(keys, known) for part, known in trained.record.split.items()}
    return trained.record, held_out_nodes(data, is_labelled, settings, masks, redraw=trained.redraw)


def edge_weights_of(
    data: Data, encoding: Encoding, settings: DatasetSettings, device: torch.device
) -> EdgeWeights | None:
    if encoding.edge_scale is None:
        return None
    weights = weights_of(data, encoding.edge_scale, self_loops=settings.self_loops)
    edge_index = edges_of(data, self_loops=settings.self_loops)
    return EdgeWeights.of(edge_index, weights, data.num_nodes).to(device)


def checked_metric(
    targets: TargetEncoding,
    labels: Tensor,
    nodes: dict[str, Tensor],
    settings: DatasetSettings,
    usual: Metric | None = None,
) -> Metric:
    kind, count = targets.kind, targets.num_outputs
    metric = settings.metric or usual or _DEFAULT_METRICS[kind]
    if metric in ("mae", "rmse") and settings.level == "node":
        raise InputError(f"dataset.metric: {metric!r} is for graph_regression; nodes have 'r2'")
    if metric in RANK_METRICS or (metric in REGRESSION_METRICS) != (kind == "regression"):
        raise InputError(f"dataset.metric: {metric!r} is not a metric for {kind}")
    if metric in ("roc_auc", "average_precision"):
        if kind == "classification" and count != 2:
            raise InputError(f"dataset.metric: {metric!r} needs 2 classes, and there are {count}")
        for part, ids in nodes.items():
            if not ((labels[ids] == 0).any(0) & (labels[ids] == 1).any(0)).any():
                raise InputError(f"dataset.metric: {metric!r} needs both classes in split {part!r}")
    return metric
