"""Whole models around a given kind of layer. Each gives the logits of `CLASSES` classes."""

import torch
from torch.nn import BatchNorm1d, Embedding, LayerNorm, Linear, ModuleList
from torch_geometric.nn import global_mean_pool

WIDTH, CLASSES = 128, 16


class NodeClassifier(torch.nn.Module):
    def __init__(self, make_layer, depth=3):
        super().__init__()
        self.layers = ModuleList(make_layer() for _ in range(depth))
        self.norms = ModuleList(LayerNorm(WIDTH) for _ in range(depth))
        self.head = Linear(WIDTH, CLASSES)

    def forward(self, x, *edges):
        for layer, norm in zip(self.layers, self.norms, strict=True):
            x = x + norm(layer(x, *edges)).relu()
        return self.head(x)


class TypedClassifier(torch.nn.Module):
    """Labels the nodes of every type, so that each relation has a gradient."""

    def __init__(self, make_layer):
        super().__init__()
        self.layers = ModuleList(make_layer() for _ in range(2))
        self.head = Linear(WIDTH, CLASSES)

    def forward(self, x_dict, edge_index_dict):
        for layer in self.layers:
            out = layer(x_dict, edge_index_dict)
            x_dict = {kind: out[kind].relu() for kind in x_dict}
        return self.head(torch.cat(list(x_dict.values())))


class GraphClassifier(torch.nn.Module):
    def __init__(self, make_layer, kinds):
        super().__init__()
        self.atoms, self.bonds = Embedding(kinds, WIDTH), Embedding(kinds, WIDTH)
        self.layers = ModuleList(make_layer() for _ in range(5))
        self.norms = ModuleList(BatchNorm1d(WIDTH) for _ in range(5))
        self.head = Linear(WIDTH, CLASSES)

    def forward(self, atoms, edge_index, bonds, batch, num_graphs):
        x, edge_attr = self.atoms(atoms), self.bonds(bonds)
        for layer, norm in zip(self.layers, self.norms, strict=True):
            x = x + norm(layer(x, edge_index, edge_attr)).relu()
        return self.head(global_mean_pool(x, batch, num_graphs))
