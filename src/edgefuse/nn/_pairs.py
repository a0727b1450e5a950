"""A matrix for each type of edge, as one batched product between two aggregations.

Each pair of a type and a destination that has an edge gets a row. The rows of one type are padded
to whole tiles of equal height, so a matrix is gathered for each tile and not for each edge.
`HGTConv` and `GATConv` make their rows for the sources instead, and then attend.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor

from edgefuse import ops
from edgefuse.compiler.trace.ids import hint
from edgefuse.context import is_intercepted, is_tracing_for_replay
from edgefuse.graph import Graph, cached_graph
from edgefuse.graph.capture import current_capture
from edgefuse.graph.store import EdgeStore
from edgefuse.nn._propagation import widen

T = TypeVar("T")
_USUAL_WIDTH = 128
"""The height of a tile is chosen for this width, so that layers of all widths share a plan."""


class Pairs(NamedTuple):
    edges: Graph
    """From each edge's source to the row of its pair, in the order of the edges."""
    rows: Graph
    """From each row to its destination. If unused rows are listed, they go to one more node."""
    tiles: Graph
    """From each type to its tiles."""
    height: int
    num_dst: int

    def row_of_edge(self) -> Tensor:
        return self.edges._edge_list()[0][1]

    def convolve(
        self, x: Tensor, reduce: str, weight: Tensor, bias: Tensor | None, in_fp32: bool = False
    ) -> Tensor:
        """Reduces `x` by pair, multiplies by the matrices, and sums by destination.

        That sum is given in fp32 at least if it could overflow, or with `in_fp32`.
        """
        if reduce in ("sum", "mean"):  # rounding would make ties for a maximum
            x = for_gathering(x)
        messages = self.multiply(ops.aggregate(self.edges, x, reduce), weight, bias)
        if in_fp32 or messages.dtype == torch.float16:
            messages = widen(messages, torch.float32)
        return self.collect(messages)

    def multiply(self, rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """`weight` is [types, in, out], or [types, blocks, in / blocks, out / blocks]."""
        matrices = self.by_tile(weight.to(product_dtype(weight)))
        tiles = rows.unflatten(0, (len(matrices), self.height))
        if weight.dim() == 4:
            tiles = tiles.unflatten(2, weight.shape[1:3]).transpose(1, 2)
            return (tiles @ matrices).transpose(1, 2).flatten(2).flatten(0, 1)
        if bias is None:
            return torch.bmm(tiles, matrices).flatten(0, 1)
        return torch.baddbmm(self.by_tile(bias).unsqueeze(1), tiles, matrices).flatten(0, 1)

    def by_tile(self, by_type: Tensor) -> Tensor:
        return sum_along(self.tiles, by_type)

    def collect(self, rows: Tensor) -> Tensor:
        """The sum of each destination's rows."""
        out = ops.aggregate(self.rows, rows)
        return out if self.rows.num_dst == self.num_dst else out[:-1]

    def spread(self, x: Tensor) -> Tensor:
        """For each row, its destination's features."""
        x = x if self.rows.num_dst == self.num_dst else F.pad(x, (0, 0, 0, 1))
        return ops.aggregate(self.rows.reversed(), x)


def sum_along(graph: Graph, x: Tensor) -> Tensor:
    """Unlike indexing, it adds up gradients in a fixed order."""
    return ops.aggregate(graph, x.flatten(1)).unflatten(1, x.shape[1:])


def product_dtype(x: Tensor) -> torch.dtype:
    """What a matrix product would cast `x` to."""
    device = x.device.type
    if x.dtype == torch.float64 or device == "meta" or not torch.is_autocast_enabled(device):
        return x.dtype
    return torch.get_autocast_dtype(device)


def for_gathering(x: Tensor) -> Tensor:
    """Half the bytes under bf16 autocast. In fp16 the gradient of a hub could overflow."""
    return x.bfloat16() if product_dtype(x) == torch.bfloat16 else x


def plan_pairs(
    src: Tensor, dst: Tensor, types: Tensor, sizes: tuple[int, int, int], most_pairs: int
) -> Pairs:
    """For int64 ids that are below `sizes`. Where nothing can be read back, sizes are bounds."""
    (num_src, num_dst, num_types), device = sizes, src.device
    # Any height is right, so a replay keeps its first and needs no new trace for it.
    height = _tile_height(
        hint(most_pairs) or 0 if is_tracing_for_replay() else most_pairs, num_types
    )
    keys, order = (dst + types * num_dst).sort()
    is_first = F.pad(keys, (1, 0), value=-1).diff() > 0
    pairs_before = F.pad(is_first.cumsum(0), (1, 0))
    first_keys = torch.arange(num_types + 1, device=device) * num_dst
    first_pairs = pairs_before[torch.searchsorted(keys, first_keys)]
    end_tiles = ((first_pairs.diff() + (height - 1)) // height).cumsum(0)
    first_tiles = F.pad(end_tiles, (1, 0))
    sorted_rows = pairs_before[1:] + (first_tiles * height - first_pairs - 1)[types[order]]
    rows = torch.empty_like(order).scatter(0, order, sorted_rows)

    if is_intercepted() or device.type not in ("cpu", "cuda") or current_capture(device):
        most_tiles = num_types * ((num_dst + height - 1) // height)
        num_tiles = smaller((most_pairs + num_types * (height - 1)) // height, most_tiles)
        owners = dst.new_full((num_tiles * height,), num_dst).scatter(0, rows, dst)
        ends, num_ends = (torch.arange(len(owners), device=device), owners), num_dst + 1
    else:
        num_tiles, firsts = int(first_tiles[-1]), order[is_first]
        ends, num_ends = (rows[firsts], dst[firsts]), num_dst
    tiles = torch.arange(num_tiles, device=device)
    # On a GPU, Inductor cannot search a slice.
    tile_types = torch.searchsorted(end_tiles, tiles, right=True).clamp(max=num_types - 1)
    return Pairs(
        graph_of(src, rows, num_src, num_tiles * height),
        graph_of(*ends, num_tiles * height, num_ends),
        graph_of(tile_types, tiles, num_types, num_tiles),
        height,
        num_dst,
    )


def smaller(a: int, b: int) -> int:
    """With no guard on symbolic sizes. PyTorch 2.11's Dynamo refuses `sym_min` of plain ones."""
    return min(a, b) if torch.compiler.is_dynamo_compiling() else torch.sym_min(a, b)


def _tile_height(num_pairs: int, num_types: int) -> int:
    """Taller tiles gather fewer matrices and more padding. This about balances the two."""
    height = 1
    while height * num_types < num_pairs and 4 * height**2 * num_types <= _USUAL_WIDTH * num_pairs:
        height *= 2
    return height


def graph_of(src: Tensor, dst: Tensor, num_src: int, num_dst: int) -> Graph:
    """For ids that are known to be in range."""
    ids = torch.stack([src, dst])
    if is_intercepted() or not (ids.is_cuda or ids.is_cpu):
        return cached_graph(ids, num_src, num_dst)
    return Graph(EdgeStore(ids.int(), num_src, num_dst))


_joint_stores: Any = WeakKeyDictionary()
"""A tree with a level for each graph. The key `EdgeStore` has what is derived from that path."""


def leads_derived(graph: Graph) -> bool:
    """Whether `derived_from` has been called with this graph first."""
    return graph._store in _joint_stores


def derived_from(graphs: Sequence[Graph], key: Hashable, build: Callable[[], T]) -> T:
    """Like `Graph.derived`, for several graphs: it is kept until one of them goes."""
    if graphs[0]._is_traced():
        return build()
    level = _joint_stores
    for graph in graphs:
        level = level.setdefault(graph._store, WeakKeyDictionary())
    if (joint := level.get(EdgeStore)) is None:
        joint = level[EdgeStore] = EdgeStore(graphs[0]._store.edge_index, 0, 0)
    return joint.derived(key, build)
