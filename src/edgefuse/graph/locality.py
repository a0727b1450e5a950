"""How much nearby rows share their neighbours, as given or in a better order. `Graph.optimize`
finds it out; it waits for the device."""

from typing import NamedTuple

import torch
from torch import Tensor

from edgefuse.context import current_stream
from edgefuse.graph.rows import Rows, kernels_on

FEWEST_EDGES = 2**18
"""On a smaller graph a kernel is mostly its launch, so no order would ever pay back."""
BLOCK_ROWS, TILE_ROWS = 128, 64
"""About as many rows as a block of the gather kernels has in hand, and as a tile has."""
MEASURED_EDGES = 2**18
"""A larger graph is sampled down to about this."""
WORTH_REORDERING = 1.15
"""The given order also reads and writes in sequence, so a new one must be this much better."""
MOST_NODES = 2**28
"""To cluster: a node and a level share a 32-bit key."""
WINDOWS_FROM_REUSE = 6.0
"""Below it, tiles for sums are not even built."""
ATTENTION_TILES_FROM_REUSE, ATTENTION_TILES_FROM_EDGES = 8.0, 2**22


class Locality(NamedTuple):
    ranks: Tensor | None
    """Each node's place in the better order; None if that is the given one."""
    reuse: float
    """Edges for each distinct source, in windows of `BLOCK_ROWS` in that order."""
    tile_reuse: float
    """The same in windows of `TILE_ROWS` in the given order."""


def measure_locality(by_dst: Rows, by_src: Rows) -> Locality:
    ranks = cluster_ranks(by_dst, by_src)
    given, in_tiles, reordered = _reuse(
        by_dst, (None, BLOCK_ROWS), (None, TILE_ROWS), (ranks, BLOCK_ROWS)
    )
    if reordered > WORTH_REORDERING * given:
        return Locality(ranks, reordered, in_tiles)
    return Locality(None, given, in_tiles)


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


def suits_attention_tiles(num_edges: int, locality: Locality | None) -> bool:
    is_dense = locality is not None and locality.tile_reuse >= ATTENTION_TILES_FROM_REUSE
    return is_dense and num_edges >= ATTENTION_TILES_FROM_EDGES


def _reuse(rows: Rows, *windows: tuple[Tensor | None, int]) -> list[float]:
    """For each order of the rows and height of a window, with one read-back."""
    _, offsets, neighbours, _ = rows.arrays
    kernels, stream = kernels_on(offsets.device), current_stream(offsets.device)
    one_in = len(neighbours) // MEASURED_EDGES + 1
    counts = offsets.new_zeros(len(windows))
    for (ranks, height), count in zip(windows, counts, strict=True):
        kernels.count_columns(rows.address, ranks, height, one_in, count, stream)
    num_edges, *columns = torch.cat([offsets[-1:], counts]).tolist()
    return [num_edges / (max(count, 1) * one_in) for count in columns]
