"""The rules by which `auto` sets up a GPU launch, from sizes, locality, width and dtype.

Their constants were measured on an H100. docs/kernels.md explains them.
"""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from torch import Tensor

from edgefuse.backends.card import sm_count
from edgefuse.graph import Graph
from edgefuse.graph.locality import Locality
from edgefuse.native.kernels import REDUCTIONS

WHOLE_ROWS = 1024
"""The bytes of a row that a warp can hold. A wider one is always cut into strips."""
_CACHE_LINE = 128
_L2_BYTES = 48 * 2**20
"""About that of an A100 or H100."""
_SPAN_BYTES = 2**17
"""Of a span's own rows. What they gather then about fills an L1 cache."""
_SPANS_FROM_REUSE = 1.9
_DENSE_DEGREE = 32
_ATTENTION_TILES_FROM_EDGES_A_COLUMN = 8
_NARROWEST_TILED_HEAD = 17
"""Tiles pad a head to 32 features, so they gain too little on one of half that."""
SHARED_SCATTER_BLOCKS = 10
"""The gradient of min or max is summed in shared memory if a column fits in so many blocks."""


class Pass(NamedTuple):
    """What the rules need to know of a kernel."""

    gathered: tuple[int, ...] = (1,)
    """The size of each row that it gathers for an edge, in rows of the features."""
    is_attention: bool = False
    """Its blocks hold more registers and cost more to start, so are smaller and last longer."""
    passes_edge_values: bool = False
    """Attention's backward passes do. Each strip would then cost a scattered access an edge."""


def pass_of(op: str, is_backward: bool, like: Tensor) -> Pass:
    if op in REDUCTIONS:  # going back, a gradient and its int32 argmax
        return Pass((1, 4 // like.element_size()) if is_backward else (1,))
    return Pass((1, 1) if op == "dot" else (1,), is_attention=True, passes_edge_values=is_backward)


Schedule = Literal["strided", "spans", "clustered"]


class Launch(NamedTuple):
    schedule: Schedule
    strip_bytes: int
    blocks_per_sm: int
    rounds: int
    """Items for each group of lanes, if it is strided."""
    num_spans: int


def is_bound_by_launches(graph: Graph, op: str, like: Tensor) -> bool:
    """Whether a reduction is too short for any setting to matter, so that none is chosen."""
    is_small = graph.num_edges + graph.num_dst <= 2**14 and like.numel() <= 2**18
    return is_small and op in REDUCTIONS and not graph._store.is_optimized


def choose_launch(
    graph: Graph, kernel: Pass, like: Tensor, locality: Locality | None, chosen: Mapping[str, Any]
) -> Launch:
    """`like` has rows like the gathered ones. `chosen` holds the settings that are not "auto"."""
    row_bytes = _row_bytes(like)
    degree = graph.num_edges / max(graph.num_dst, 1)
    work = chosen.get("block_work", 1)
    processors = sm_count(graph.device)
    widest_bytes = row_bytes * max(kernel.gathered)
    waves = max(round(graph.num_dst * widest_bytes / (processors * _SPAN_BYTES * work)), 1)
    schedule = chosen.get("schedule") or _schedule(locality, degree, waves)

    if schedule == "strided":
        strip = chosen.get("strip_bytes") or _strip_for_l2(graph, kernel, row_bytes, locality)
        blocks = 8 if kernel.is_attention else 4
        # Enough rounds to hide the trips for items and ids, and enough blocks to balance.
        to_hide = 12 * blocks / (degree + 2)
        to_balance = graph.num_dst * min(row_bytes, 256) / (processors * 2**15)
        rounds = max(round(min(to_hide, to_balance, 8) * work), 1)
        return Launch(schedule, strip, blocks, rounds, 0)

    # Strips make a small graph's spans longer, so that each source that they load serves more rows.
    strip = chosen.get("strip_bytes") or (2 * _CACHE_LINE if waves == 1 else WHOLE_ROWS)
    blocks = 1 if waves < 4 else 2
    num_spans = max(processors * blocks * waves // -(-row_bytes // strip), 1)
    return Launch(schedule, strip, blocks, 1, num_spans)


def _schedule(locality: Locality | None, degree: float, waves: int) -> Schedule:
    if locality is None or locality.reuse < _SPANS_FROM_REUSE:
        return "strided"
    if locality.ranks is not None:
        return "clustered"
    # In a good order, all but a few long rows do as well in small blocks, which balance better.
    return "spans" if degree >= _DENSE_DEGREE and waves == 1 else "strided"


def _strip_for_l2(graph: Graph, kernel: Pass, row_bytes: int, locality: Locality | None) -> int:
    """Strips pay when rows are read several times, and a strip of them all fits in the cache
    although the whole of them does not. Rows that are read close together are there anyway."""
    if locality is not None and locality.reuse >= _SPANS_FROM_REUSE:
        return WHOLE_ROWS
    fitting = _L2_BYTES // max(graph.num_src, 1)
    if fitting < _CACHE_LINE or graph.num_edges < 3 * graph.num_src or kernel.passes_edge_values:
        return WHOLE_ROWS
    each = max(fitting // sum(kernel.gathered), _CACHE_LINE)
    return WHOLE_ROWS if row_bytes <= each else min(1 << (each.bit_length() - 1), WHOLE_ROWS)


def can_take_tiles(op: str, like: Tensor) -> bool:
    return op == "sum" or (op == "dot" and like.element_size() == 2)


def gains_from_tiles(op: str, like: Tensor, edges_a_column: float) -> bool:
    """A graph has tiles only where a sum gains from them."""
    is_dense = edges_a_column >= _ATTENTION_TILES_FROM_EDGES_A_COLUMN
    return op == "sum" or (is_dense and like.size(-1) >= _NARROWEST_TILED_HEAD)


def maps_positions(graph: Graph) -> bool:
    """Whether attention gains more from `source_positions` than it takes to build them."""
    return graph.num_edges >= 2**19 and graph.device.type == "cuda"


def scatters_to_argmax(graph: Graph) -> bool:
    """Whether the gradient of min or max is cheaper scattered, which costs the same at any degree,
    than gathered by source."""
    return graph.num_edges > _DENSE_DEGREE * max(graph.num_dst, graph.num_src)


def _row_bytes(like: Tensor) -> int:
    return max(like.shape[1:].numel() * like.element_size(), 1)
