"""A small graph for tests of the compiler, and a sum over it."""

import torch
from torch_geometric.utils import scatter

NODES, EDGES, WIDTH = 12, 70, 8


def graph():
    edge_index = torch.randint(NODES - 1, (2, EDGES))  # the last node has no edge
    return torch.randn(NODES, WIDTH, dtype=torch.float64), edge_index


def total(messages, ids):
    return scatter(messages, ids, dim_size=NODES)
