"""Models as users write them, and small data sets of links and of graphs."""

from pathlib import Path

import numpy as np
import pandas as pd
import torch
from support.training import write_yaml
from torch import nn
from torch_geometric.nn import GCNConv, GINEConv, MessagePassing, SAGEConv, global_add_pool


def own(name):
    return ["--model", f"{__file__}:{name}"]


class Gated(MessagePassing):
    def __init__(self, width):
        super().__init__(aggr="mean")
        self.gate = nn.Linear(2 * width, width)

    def forward(self, x, edge_index):
        return self.propagate(edge_index, x=x)

    def message(self, x_i, x_j):
        return self.gate(torch.cat([x_i, x_j], dim=1)).sigmoid() * x_j


class Net(nn.Module):
    def __init__(self, in_channels, out_channels, width=8):
        super().__init__()
        self.embed, self.head = nn.Linear(in_channels, width), nn.Linear(width, out_channels)
        self.layer = Gated(width)

    def forward(self, x, edge_index):
        x = self.embed(x)
        return self.head(x + self.layer(x, edge_index))


class Tutorial(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.conv = SAGEConv(-1, num_classes)

    def forward(self, data):
        assert data.y is None
        return self.conv(data.x, data.edge_index).log_softmax(1)


class Autoencoder(nn.Module):
    def __init__(self, num_features):
        super().__init__()
        self.conv, self.out = GCNConv(num_features, 8), nn.Linear(8, 1)

    def encode(self, x, edge_index):
        return self.conv(x, edge_index)

    def decode(self, z, pairs):
        return self.out(z[pairs[0]] * z[pairs[1]])


class Molecules(nn.Module):
    """Takes codes of atoms and bonds, and pools by itself."""

    def __init__(self, out_channels):
        super().__init__()
        self.atoms, self.bonds = nn.Embedding(9, 8), nn.Embedding(9, 8)
        self.conv = GINEConv(nn.Linear(8, out_channels))

    def forward(self, x, edge_index, edge_attr, batch):
        x = self.conv(self.atoms(x[:, 0]), edge_index, self.bonds(edge_attr[:, 0]))
        return global_add_pool(x, batch)


def link_data(*, nodes=120, edges=600, groups=6, **keys):
    """Named nodes that are linked within their groups. With one group, the graph is random."""
    rng = np.random.default_rng(0)
    source = rng.integers(nodes, size=edges)
    target = (source + groups * rng.integers(1, nodes // groups, size=edges)) % nodes
    ends = {"source": source, "target": target}
    table = pd.DataFrame({name: [f"n{i}" for i in ids] for name, ids in ends.items()})
    table.to_csv("links.csv", index=False)
    dataset = {"path": "links.csv", "task": "link_prediction", "undirected": True, **keys}
    return ["--dataset", write_yaml("links.yaml", dataset=dataset)]


def graph_data(*, count=60, regression=False, shuffled=False, **keys):
    """Rings of 3 to 6 nodes, labelled by the mean of a feature. `shuffled` labels mean nothing."""
    rng = np.random.default_rng(0)
    nodes, edges, labels = [], [], []
    for graph in range(count):
        size, centre = rng.integers(3, 7), (graph % 2 * 2 - 1) * rng.uniform(0.5, 1.5)
        for node in range(size):
            nodes.append((f"g{graph}", node, centre + 0.1 * rng.normal(), "CNO"[node % 3]))
            edges.append((f"g{graph}", node, (node + 1) % size))
        labels.append(1000 + 50 * centre if regression else ["inert", "toxic"][graph % 2])
    tables = {
        "nodes": pd.DataFrame(nodes, columns=["graph_id", "id", "charge", "atom"]),
        "edges": pd.DataFrame(edges, columns=["graph_id", "source", "target"]),
        "graphs": pd.DataFrame(
            {
                "graph_id": [f"g{graph}" for graph in range(count)],
                "label": rng.permutation(labels) if shuffled else labels,
            }
        ),
    }
    for name, table in tables.items():
        table.to_csv(f"{name}.csv", index=False)
    dataset = {
        "path": "edges.csv",
        "features": "nodes.csv",
        "labels": "graphs.csv",
        "task": "graph_regression" if regression else "graph_classification",
        "undirected": True,
    }
    return ["--dataset", write_yaml("graphs.yaml", dataset=dataset | keys)]


def absolute(flags):
    """For ranks, which work in folders of their own."""
    return [str(Path(flag).resolve()) if flag.endswith(".yaml") else flag for flag in flags]
