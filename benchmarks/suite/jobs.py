"""A job is a model and its batches. All is drawn on the CPU, from PyTorch's seed."""

from functools import partial
from typing import NamedTuple

import generated
import torch
from torch_geometric import nn as pyg
from torch_geometric.utils import remove_self_loops

from suite.layers import EdgeFilter, Interaction, NearestAttention
from suite.networks import CLASSES, WIDTH, GraphClassifier, NodeClassifier, TypedClassifier

HEADS, EDGE_WIDTH, KINDS = 4, 16, 16
RELATIONS, NODE_TYPES = 64, 6
SMALL_EDGES, GRAPHS_A_BATCH, BATCHES = 10_000, 128, 20


class Size(NamedTuple):
    edges: int
    """Of the large graphs."""
    scale: float = 1
    """It multiplies those, the small graph's, and the graphs in a batch."""


class Batch(NamedTuple):
    inputs: tuple
    labels: torch.Tensor


class Job(NamedTuple):
    model: torch.nn.Module
    batches: list[Batch]


def _labels(count):
    return torch.randint(CLASSES, (count,))


def _skewed(num_edges, degree=12):
    """Hubs and no communities, so no order of work finds locality."""
    num_nodes = max(round(num_edges / degree), 16)
    edge_index, _ = generated.skewed(num_nodes, torch.default_generator, degree / 2, skew=0.5)
    # PyG's GCN counts a given self-loop twice on a sparse matrix, and once on an edge_index.
    return remove_self_loops(edge_index)[0], num_nodes


def _on_graph(make_layer, size, edge_input=None, depth=3):
    edge_index, num_nodes = _skewed(size.edges * size.scale)
    more = [edge_input(edge_index.size(1))] if edge_input else []
    batch = Batch((torch.randn(num_nodes, WIDTH), edge_index, *more), _labels(num_nodes))
    return Job(NodeClassifier(make_layer, depth), [batch])


def _on_small_graph(make_layer, size):
    return _on_graph(make_layer, size._replace(edges=SMALL_EDGES), depth=2)


def _with_edge_features(layer, size):
    make_layer = partial(layer, WIDTH, EDGE_WIDTH)
    return _on_graph(make_layer, size, lambda count: torch.randn(count, EDGE_WIDTH))


def _pna(size):
    histogram = _skewed(size.edges * size.scale)[0][1].bincount().bincount()
    aggregators, scalers = ["mean", "min", "max", "std"], ["identity", "attenuation"]
    return _on_graph(partial(pyg.PNAConv, WIDTH, WIDTH, aggregators, scalers, histogram), size)


def _rgcn(size):
    make_layer = partial(pyg.RGCNConv, WIDTH, WIDTH, RELATIONS)
    return _on_graph(make_layer, size, lambda count: torch.randint(RELATIONS, (count,)), depth=2)


def _on_typed_graph(make_layer, size):
    """Each type has edges from the next three. A relation has about four edges a node."""
    types = [f"type{k}" for k in range(NODE_TYPES)]
    ends = [
        (types[(k + hop) % NODE_TYPES], kind) for k, kind in enumerate(types) for hop in (1, 2, 3)
    ]
    edges = {}
    for src, dst in ends:
        edges[src, "to", dst], num_nodes = _skewed(size.edges * size.scale / len(ends), degree=4)
    x_dict = {kind: torch.randn(num_nodes, WIDTH) for kind in types}
    model = TypedClassifier(partial(make_layer, types, list(edges)))
    return Job(model, [Batch((x_dict, edges), _labels(NODE_TYPES * num_nodes))])


def molecules(num_graphs):
    """Chains of 10 to 40 atoms."""
    batch = torch.repeat_interleave(torch.randint(10, 41, (num_graphs,)))
    ends = (batch.diff() == 0).nonzero().flatten()
    edge_index = torch.stack([torch.cat([ends, ends + 1]), torch.cat([ends + 1, ends])])
    atoms, bonds = (torch.randint(KINDS, (count,)) for count in (len(batch), 2 * len(ends)))
    return Batch((atoms, edge_index, bonds, batch, num_graphs), _labels(num_graphs))


def _on_molecules(make_layer, size):
    count = max(round(GRAPHS_A_BATCH * size.scale), 2)
    return Job(GraphClassifier(make_layer, KINDS), [molecules(count) for _ in range(BATCHES)])


def _mlp(*widths):
    return pyg.MLP(list(widths), norm=None)


_gcn = partial(pyg.GCNConv, WIDTH, WIDTH, cached=True)
_sage = partial(pyg.SAGEConv, WIDTH, WIDTH)
_gatv2 = partial(pyg.GATv2Conv, WIDTH, WIDTH // HEADS, HEADS, add_self_loops=False)
_gated = partial(pyg.ResGatedGraphConv, WIDTH, WIDTH)

# reporting/steps.py sorts these into families.
JOBS = {
    "GCN": partial(_on_graph, _gcn),
    "SAGE": partial(_on_graph, _sage),
    "GATv2": partial(_on_graph, _gatv2),
    "Transformer": partial(_on_graph, lambda: pyg.TransformerConv(WIDTH, WIDTH // HEADS, HEADS)),
    "ResGated": partial(_on_graph, _gated),
    "PNA": _pna,
    "Nearest attention": partial(_on_graph, lambda: NearestAttention(WIDTH, HEADS)),
    "Edge filter": partial(_with_edge_features, EdgeFilter),
    "EdgeConv": partial(_on_graph, lambda: pyg.EdgeConv(_mlp(2 * WIDTH, WIDTH, WIDTH))),
    "Interaction": partial(_with_edge_features, Interaction),
    "RGCN": _rgcn,
    "HGT": partial(_on_typed_graph, lambda *metadata: pyg.HGTConv(WIDTH, WIDTH, metadata, HEADS)),
    "HeteroConv": partial(
        _on_typed_graph, lambda _, relations: pyg.HeteroConv({each: _sage() for each in relations})
    ),
    "GINE batches": partial(_on_molecules, lambda: pyg.GINEConv(_mlp(WIDTH, 2 * WIDTH, WIDTH))),
    "ResGated batches": partial(_on_molecules, partial(_gated, edge_dim=WIDTH)),
    "Small GCN": partial(_on_small_graph, _gcn),
    "Small SAGE": partial(_on_small_graph, _sage),
    "Small GATv2": partial(_on_small_graph, _gatv2),
}
