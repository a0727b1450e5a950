"""A graph made ready for the kernels, and for predicting its nodes' labels, on one device."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data

from edgefuse.data.reordering import reorder
from edgefuse.data.topology import edges_of
from edgefuse.errors import blame
from edgefuse.graph import Graph
from edgefuse.graph.checks import MAX_SIZE
from edgefuse.harness.config.dataset import (
    OFF,
    DatasetConfig,
    DatasetSettings,
)
from edgefuse.harness.data.encoding import DataRecord, Encoding
from edgefuse.harness.data.node_keys import node_keys
from edgefuse.harness.data.splits import split_nodes
from edgefuse.harness.data.targets import labelled_nodes
from edgefuse.harness.data.task import (
    DEFAULT_METRICS,
    Task,
    Trained,
    checked_metric,
    edge_weights_of,
    match_split,
    with_record,
)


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
) -> Task:
    return prepare_tasks(data, config, device, [config.dataset.split], trained)[0]


def prepare_tasks(
    data: Data,
    config: DatasetConfig,
    device: torch.device,
    splits: Sequence[int],
    trained: Trained | None = None,
) -> list[Task]:
    """A task for each split. They share one graph, and their features where those are equal.

    With ``trained``, nothing is fitted, and the nodes are those that the model may be scored on.
    """
    keys, tasks = node_keys(data), list[Task]()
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
        task = Task(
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
) -> Task:
    """For predicting on ``device``. The graph and the features stay on the CPU, in their order."""
    cpu, settings, targets = torch.device("cpu"), config.dataset, encoding.targets
    return Task(
        graph=Graph.from_edge_index(edges_of(data, self_loops=settings.self_loops), data.num_nodes),
        features=encoding.features.apply(data),
        feature_dropout=0.0,
        kind=targets.kind,
        metric=DEFAULT_METRICS[targets.kind],
        labels=torch.empty(0, device=device),
        num_outputs=targets.num_outputs,
        nodes={},
        edge_weights=edge_weights_of(data, encoding, settings, cpu),
    )


def fit(data: Data, settings: DatasetSettings) -> tuple[DataRecord, dict[str, Tensor]]:
    """Splits the nodes, and fits the encoding on those to train."""
    nodes = split_nodes(data, labelled_nodes(data, settings), settings)
    encoding = Encoding.fit(data, nodes["train"], settings)
    return DataRecord.of(encoding, node_keys(data), nodes), nodes
