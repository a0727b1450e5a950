"""How much nearby rows share their neighbours, as given or in a better order. `Graph.optimize`
finds it out; it waits for the device."""

from typing import NamedTuple

import torch
from torch import Tensor

from edgefuse.context import current_stream
from edgefuse.graph.rows import Rows, kernels_on

FEWEST_EDGES = 2**18
"""On a smaller graph a kernel is mostly its launch, so no order would ever pay back."""
BLOCK_ROWS = 128
"""About as many rows as a block of the gather kernels has in hand."""
MEASURED_EDGES = 2**18
"""A larger graph is sampled down to about this."""
WORTH_REORDERING = 1.15
"""The given order also reads and writes in sequence, so a new one must be this much better."""
MOST_NODES = 2**28
"""To cluster: a node and a level share a 32-bit key."""
WINDOWS_FROM_REUSE = 6.0
"""Below it, tiles are not even built."""


class Locality(NamedTuple):
    ranks: Tensor | None
    """Each node's place in the better order; None if that is the given one."""
    reuse: float
    """Edges for each distinct source, in windows of `BLOCK_ROWS` in that order."""


def measure_locality(by_dst: Rows, by_src: Rows) -> Locality:
    ranks = cluster_ranks(by_dst, by_src)
    given, reordered = _reuse(by_dst, None, ranks)
    if reordered > WORTH_REORDERING * given:
        return Locality(ranks, reordered)
    return Locality(None, given)


def cluster_ranks(by_dst: Rows, by_src: Rows) -> Tensor | None:
    """Each node's place in an order; None unless the graph has edges, on one set of nodes.

    Neighbours in the order share neighbours in the graph. See csrc/common/clusters.h.
    """
    num_nodes, device = by_dst.plan.num_rows, by_dst.items.device
    if num_nodes != by_src.plan.num_rows or num_nodes > MOST_NODES or not by_dst.plan.num_edges:
        return None
    ranks = by_dst.items.new_empty(num_nodes)
    kernels_on(device).order_nodes(by_dst.address, by_src.address, ranks, current_stream(device))
    return ranks


def suits_windows(locality: Locality | None) -> bool:
    return locality is not None and locality.reuse >= WINDOWS_FROM_REUSE


def _reuse(rows: Rows, *orders: Tensor | None) -> list[float]:
    """For each order of the rows, with one read-back."""
    _, offsets, neighbours, _ = rows.arrays
    kernels, stream = kernels_on(offsets.device), current_stream(offsets.device)
    one_in = len(neighbours) // MEASURED_EDGES + 1
    counts = offsets.new_zeros(len(orders))
    for ranks, count in zip(orders, counts, strict=True):
        kernels.count_columns(rows.address, ranks, BLOCK_ROWS, one_in, count, stream)
    num_edges, *columns = torch.cat([offsets[-1:], counts]).tolist()
    return [num_edges / (max(count, 1) * one_in) for count in columns]
