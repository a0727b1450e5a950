"""Small seeded graphs of every kind that the operations promise to handle."""

from typing import NamedTuple

import torch
from support.oracle import Oracle

import edgefuse as ef


class Topology(NamedTuple):
    edge_index: torch.Tensor
    num_src: int
    num_dst: int
    loops: bool = False
    reverse: bool = False
    chunks: tuple = (None, None)
    optimized: bool = False

    def graph(self, device):
        graph = ef.Graph.from_edge_index(self.edge_index.to(device), (self.num_src, self.num_dst))
        graph = graph.reversed() if self.reverse else graph
        graph = graph.with_self_loops() if self.loops else graph
        graph = graph._with_chunks(*self.chunks) if any(self.chunks) else graph
        return graph.optimize() if self.optimized else graph

    def oracle(self):
        edges, sizes, hidden = self.edge_index.long(), (self.num_src, self.num_dst), None
        if self.reverse:
            edges, sizes = edges.flip(0), sizes[::-1]
        if self.loops:
            loops = torch.arange(min(sizes))
            hidden = torch.cat([edges[0] == edges[1], torch.zeros_like(loops, dtype=torch.bool)])
            edges = torch.cat([edges, loops.expand(2, -1)], dim=1)
        return Oracle(edges, *sizes, hidden)


def random_edges(num_src, num_dst, num_edges, seed=0, skew=1.0):
    """Unsorted, with duplicates and loops. A skew above 1 makes hubs of the low ids."""
    draws = torch.rand(2, num_edges, generator=torch.Generator().manual_seed(seed)) ** skew
    return (draws * torch.tensor([[num_src], [num_dst]])).long()


def communities(num_nodes, size, degree, shuffle=True):
    """Directed edges within blocks of `size` nodes."""
    generator = torch.Generator().manual_seed(0)
    dst = torch.randint(num_nodes, (num_nodes * degree,), generator=generator)
    src = dst // size * size + torch.randint(size, dst.shape, generator=generator)
    names = torch.randperm(num_nodes, generator=generator) if shuffle else torch.arange(num_nodes)
    return Topology(names[torch.stack([src, dst])], num_nodes, num_nodes)


def _no_edges():
    return torch.zeros(2, 0, dtype=torch.long)


KINDS = {
    "sparse": Topology(random_edges(40, 40, 60), 40, 40),
    "dense": Topology(random_edges(9, 9, 200, seed=1).int(), 9, 9),
    "hubs": Topology(random_edges(30, 30, 420, seed=2, skew=4), 30, 30),
    "bipartite": Topology(random_edges(23, 7, 150, seed=3, skew=2), 23, 11),
    "reversed": Topology(random_edges(5, 19, 120, seed=4), 6, 19, reverse=True),
    "added_loops": Topology(random_edges(14, 12, 130, seed=5, skew=2), 14, 12, loops=True),
    "no_edges": Topology(_no_edges(), 4, 3),
    "no_nodes": Topology(_no_edges(), 0, 0),
    "no_sources": Topology(_no_edges(), 0, 3),
    "no_destinations": Topology(_no_edges(), 3, 0),
}
WINDOWED = {
    "split_windows": Topology(random_edges(3000, 130, 12000, skew=2), 3000, 200),
    "short_windows": communities(720, 16, 6, shuffle=False),
}
"""Large enough for several windows of tiles."""
