"""Layers that no library has, as a researcher would write them."""

import torch
from torch_geometric import nn as pyg
from torch_geometric.utils import softmax


class NearestAttention(torch.nn.Module):
    """Attention by distance, in indexing and `index_add`, with no `MessagePassing`."""

    def __init__(self, width, heads):
        super().__init__()
        self.lin, self.heads = torch.nn.Linear(width, 2 * width), heads

    def forward(self, x, edge_index):
        src, dst = edge_index
        key, value = self.lin(x).view(len(x), self.heads, -1).chunk(2, dim=-1)
        weight = softmax(-(key[src] - key[dst]).abs().mean(-1), dst, num_nodes=len(x))
        messages = weight.unsqueeze(-1) * value[src]
        return messages.new_zeros(value.shape).index_add(0, dst, messages).flatten(1)


class EdgeFilter(pyg.MessagePassing):
    """Each neighbour is scaled by an MLP of its edge's features, as in a force field."""

    def __init__(self, width, edge_width):
        super().__init__(aggr="mean")
        self.lin = torch.nn.Linear(width, width)
        self.filter = pyg.MLP([edge_width, width, width], act="silu", norm=None)

    def forward(self, x, edge_index, edge_attr):
        return self.propagate(edge_index, x=self.lin(x), edge_attr=edge_attr)

    def message(self, x_j, edge_attr):
        return x_j * self.filter(edge_attr)


class Interaction(pyg.MessagePassing):
    """A deep MLP of both ends and of the edge, as in a learned simulator."""

    def __init__(self, width, edge_width):
        super().__init__(aggr="sum")
        self.relation = pyg.MLP([2 * width + edge_width, *[width] * 3], act="gelu", norm=None)
        self.norm = torch.nn.LayerNorm(width)
        self.effect = pyg.MLP([2 * width, width, width], act="gelu", norm=None)

    def forward(self, x, edge_index, edge_attr):
        incoming = self.propagate(edge_index, x=x, edge_attr=edge_attr)
        return self.effect(torch.cat([x, incoming], dim=1))

    def message(self, x_i, x_j, edge_attr):
        return self.norm(self.relation(torch.cat([x_i, x_j, edge_attr], dim=1)))
