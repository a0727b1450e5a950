"""A collection of graphs made ready for predicting a label of each, and its batches.

The collection is one `Data` with a `batch`. Its `graphs` is a `Data` whose "nodes" are the graphs,
so their labels and their split follow the rules for nodes.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch_geometric.data import Data

from edgefuse.data.topology import edges_of
from edgefuse.errors import InputError, blame
from edgefuse.graph import Graph
from edgefuse.harness.config.dataset import DatasetSettings
from edgefuse.harness.data.encoding import DataRecord, Encoding, edge_scale
from edgefuse.harness.data.features import FeatureEncoding
from edgefuse.harness.data.node_keys import node_keys
from edgefuse.harness.data.splits import split_nodes
from edgefuse.harness.data.targets import TargetEncoding, labelled_nodes
from edgefuse.harness.data.task import (
    Task,
    Trained,
    checked_metric,
    edge_weights_of,
    match_split,
    with_record,
)

_HOST = torch.device("cpu")


@dataclass(frozen=True, kw_only=True)
class GraphTask(Task):
    """`labels` and `nodes` are of the graphs, and on the device. All else stays on the host."""

    by_node: dict[str, Tensor]
    # Sorted by graph. `edge_index` is [E, 2] here, and counts the nodes within their graph.
    by_edge: dict[str, Tensor]
    node_ptr: Tensor
    edge_ptr: Tensor

    @property
    def num_graphs(self) -> int:
        return len(self.node_ptr) - 1

    def batch(self, graphs: Tensor) -> Data:
        """Those graphs as one, on the device. It holds no labels."""
        nodes, batch, ptr = _ranges(self.node_ptr, graphs)
        edges, edge_batch, _ = _ranges(self.edge_ptr, graphs)
        rows = {name: values.index_select(0, nodes) for name, values in self.by_node.items()}
        rows |= {name: values.index_select(0, edges) for name, values in self.by_edge.items()}
        rows["edge_index"] = (rows["edge_index"].T + ptr[edge_batch]).contiguous()
        return Data(**rows, batch=batch, ptr=ptr).to(self.labels.device, non_blocking=True)


def _ranges(ptr: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The rows of the chosen ranges, the place of each one's range, and where each range starts."""
    sizes = ptr[chosen + 1] - ptr[chosen]
    starts, owners = pad(sizes.cumsum(0), (1, 0)), torch.repeat_interleave(sizes)
    return torch.arange(len(owners)) + (ptr[chosen] - starts[:-1])[owners], owners, starts


def prepare_graph_task(
    data: Data, settings: DatasetSettings, device: torch.device, trained: Trained | None = None
) -> GraphTask:
    graphs = data.graphs
    with blame(f"data set {settings.name!r}"):
        if trained:
            record, parts = match_split(graphs, node_keys(graphs), settings, trained)
        else:
            record, parts = _fit(data, settings)
        targets = record.encoding.targets
        labels = targets.apply(graphs)
        task = prepare_unlabelled_graphs(data, settings, record.encoding, device)
    if settings.feature_dropout and not (trained or task.features.is_floating_point()):
        raise InputError("dataset.feature_dropout needs floats, and these features are codes")
    usual = graphs.get("metric", "mae" if targets.kind == "regression" else None)
    task = replace(
        task,
        feature_dropout=settings.feature_dropout,
        metric=checked_metric(targets, labels, {} if trained else parts, settings, usual),
        labels=labels.to(device),
        nodes={part: ids.to(device) for part, ids in parts.items()},
    )
    return with_record(task, record)


def prepare_unlabelled_graphs(
    data: Data, settings: DatasetSettings, encoding: Encoding, device: torch.device
) -> GraphTask:
    count, edge_index = data.graphs.num_nodes, edges_of(data, self_loops=settings.self_loops)
    x = encoding.features.apply(_node_rows(data)) if settings.encode_features else data.x
    if x is None:
        raise InputError("has no node features to hand over; remove dataset.encode_features")
    by_node = {"x": x, **({"pos": data.pos} if "pos" in data else {})}
    node_ptr, owners = _offsets(data.batch, count), data.batch[edge_index[0]]
    by_edge = {"edge_index": (edge_index - node_ptr[owners]).T}
    if weights := edge_weights_of(data, encoding, settings, _HOST):
        by_edge["edge_weight"] = weights.edge_weight
        by_node |= {"in_strength": weights.in_strength, "out_strength": weights.out_strength}
    if "edge_attr" in data:
        attributes = data.edge_attr
        if encoding.edge_features:
            attributes = encoding.edge_features.apply(_rows_of(attributes))
        if settings.self_loops:  # in the order of `edges_of`, and zeros for the loops
            kept = attributes[data.edge_index[0] != data.edge_index[1]]
            attributes = torch.cat([kept, kept.new_zeros(data.num_nodes, *kept.shape[1:])])
        by_edge["edge_attr"] = attributes
    order = owners.argsort(stable=True)
    return GraphTask(
        graph=Graph.from_edge_index(edge_index, data.num_nodes),
        features=x,
        feature_dropout=0.0,
        kind=encoding.targets.kind,
        metric="accuracy",
        labels=torch.empty(0, device=device),
        num_outputs=encoding.targets.num_outputs,
        nodes={},
        edge_weights=weights,
        by_node=by_node,
        by_edge={name: values[order] for name, values in by_edge.items()},
        node_ptr=node_ptr,
        edge_ptr=_offsets(owners, count),
    )


def _offsets(owners: Tensor, count: int) -> Tensor:
    return pad(owners.bincount(minlength=count).cumsum(0), (1, 0))


def _fit(data: Data, settings: DatasetSettings) -> tuple[DataRecord, dict[str, Tensor]]:
    graphs = data.graphs
    if graphs.y is None:
        raise InputError("has no labels; dataset.labels names a table with a row for each graph")
    parts = split_nodes(graphs, labelled_nodes(graphs, settings), settings)
    nodes = torch.isin(data.batch, parts["train"]).nonzero().flatten()
    edge_features = None
    if "edge_attr" in data and settings.encode_features:
        edges = torch.isin(data.edge_index[1], nodes).nonzero().flatten()
        edge_features = FeatureEncoding.fit(_rows_of(data.edge_attr), edges, settings)
    encoding = Encoding(
        features=FeatureEncoding.fit(_node_rows(data), nodes, settings),
        targets=TargetEncoding.fit(graphs, parts["train"], settings),
        edge_scale=edge_scale(data, nodes, settings),
        roles=data.get("column_roles", {}),
        edge_features=edge_features,
    )
    return DataRecord.of(encoding, node_keys(graphs), parts), parts


def _node_rows(data: Data) -> Data:
    """With no features, a node has a 1 and its degrees. Those carry over to any other graph."""
    if data.x is not None and data.x.numel():
        return data if "feature_names" in data else _rows_of(data.x)
    degrees = [ends.bincount(minlength=data.num_nodes).log1p() for ends in data.edge_index]
    return Data(x=torch.stack([torch.ones(data.num_nodes), *degrees], dim=1))


def _rows_of(values: Tensor) -> Data:
    """A library's integers, such as kinds of atom or bond, are codes of categories."""
    values = values.reshape(len(values), -1)
    if values.is_floating_point() or values.dtype == torch.bool or (values < 0).any():
        return Data(x=values.float())
    categories = {
        str(column): list(map(str, range(highest + 1)))
        for column, highest in enumerate(values.amax(0).tolist())
    }
    return Data(x=values.float(), feature_names=list(categories), categories=categories)
