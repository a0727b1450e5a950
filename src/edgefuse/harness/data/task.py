"""What the tasks of nodes, links and graphs share: their fields, metric and edge weights."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor
from torch_geometric.data import Data

from edgefuse.data.topology import edges_of, weights_of
from edgefuse.errors import InputError
from edgefuse.graph import Graph
from edgefuse.harness.config.dataset import (
    RANK_METRICS,
    REGRESSION_METRICS,
    DatasetSettings,
    Metric,
)
from edgefuse.harness.data.encoding import DataRecord, Encoding
from edgefuse.harness.data.splits import held_out_nodes
from edgefuse.harness.data.targets import Kind, TargetEncoding
from edgefuse.harness.edge_weights import EdgeWeights

DEFAULT_METRICS: dict[Kind, Metric] = {
    "classification": "accuracy",
    "multilabel": "roc_auc",
    "regression": "r2",
}


@dataclass(frozen=True)
class Task:
    """That of nodes, and the base of the others. For graphs, `labels` and `nodes` are of those."""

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


_Task = TypeVar("_Task", bound=Task)


class Trained(NamedTuple):
    """What a model that is to be scored was trained on."""

    record: DataRecord
    # Whether another random split is asked for than that of the training.
    redraw: bool = False


def with_record(task: _Task, record: DataRecord) -> _Task:
    targets = record.encoding.targets
    return replace(task, record=record, shares=targets.shares, positive=targets.positive)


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
    metric = settings.metric or usual or DEFAULT_METRICS[kind]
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
