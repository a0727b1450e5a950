"""An order of the nodes in which neighbours in the order share neighbours in the graph.

It is the same on every run, and nothing is read back. See csrc/common/clusters.h.
"""

from torch import Tensor

from edgefuse.graph.context import current_stream
from edgefuse.graph.rows import Rows, kernels_on

MOST_NODES = 2**28
"""A node and a level share a 32-bit key."""


def cluster_ranks(by_dst: Rows, by_src: Rows) -> Tensor | None:
    """Each node's place in the order; None unless the graph has edges, on one set of nodes."""
    num_nodes, neighbours = len(by_dst.inverse_degree), by_dst.arrays[2]
    if num_nodes != len(by_src.inverse_degree) or num_nodes > MOST_NODES or not len(neighbours):
        return None
    ranks, device = neighbours.new_empty(num_nodes), neighbours.device
    kernels_on(device).order_nodes(by_dst.arrays, by_src.arrays, ranks, current_stream(device))
    return ranks
