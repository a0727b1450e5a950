"""The id vectors of a recording, and the graphs that sort the edges by them."""

from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor

from edgefuse.compiler.trace.formulas import UnsupportedError
from edgefuse.context import is_intercepted, is_tracing, is_tracing_for_replay
from edgefuse.graph import Graph
from edgefuse.graph.cache import find
from edgefuse.graph.snapshot import traced_store

_SMALL_TABLE = 4096
_INTEGER = frozenset([int])


def label(size: Any) -> Hashable:
    """Equal for sizes that are known to be equal. Asking adds no guard to a traced program."""
    if isinstance(size, int):
        return size
    return int(size.node.expr) if size.node.expr.is_number else size.node.expr


def labels(sizes: Sequence[Any]) -> Sequence[Any]:
    return sizes if _INTEGER.issuperset(map(type, sizes)) else tuple(map(label, sizes))


def widths(sizes: Sequence[Any]) -> tuple[int, ...]:
    """A kernel is built for them. Dynamo guards on each, but a replay knows that it will change."""
    if _INTEGER.issuperset(map(type, sizes)):
        return tuple(sizes)
    if is_tracing_for_replay() and not _INTEGER.issuperset(map(type, labels(sizes))):
        raise UnsupportedError("a number of features that changes")
    return tuple(map(int, sizes))


def storage_of(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def version_of(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version


def hint(size: Any) -> int | None:
    """For choices where either answer gives the right result. A traced size goes by its example."""
    return size if isinstance(size, int) else size.node.hint


def is_dense(num_rows: Any, num_edges: Any, most_rows_per_edge: int) -> bool:
    rows, edges = hint(num_rows), hint(num_edges)
    return rows is None or edges is None or rows <= max(_SMALL_TABLE, most_rows_per_edge * edges)


class Ids:
    """One for all views of the same vector, as `edge_index[1]` is each time that it is written."""

    def __init__(self, tensor: Tensor) -> None:
        self.hold(tensor)
        self.length = tensor.shape[0]
        self.label = label(self.length)
        self.wraps = True
        """Whether all its uses are by indexing, where a negative id counts from the end."""
        self.graphs: dict[Hashable, Graph] = {}
        """By the number of rows: those of the latest forward pass, for a backward pass."""

    def hold(self, tensor: Tensor) -> None:
        self.tensor, self.version = tensor, version_of(tensor)

    @staticmethod
    def key(tensor: Tensor, dim: int = 0) -> Hashable:
        place = (tensor.storage_offset(), tensor.stride(dim), tensor.shape[dim])
        return (storage_of(tensor), tensor.dtype, *labels(place))


def graphs_of(uses: Sequence[tuple[Ids, Any]], optimize: bool) -> list[Graph]:
    """For each vector and its number of rows, a graph that has the vector as its destinations.

    The two rows of an `edge_index` share a graph, and share it with all other layers.
    """
    graphs: dict[int, Graph] = {}
    for first, (ids, _) in enumerate(uses):
        for second in range(len(uses)):
            is_free = first != second and first not in graphs and second not in graphs
            if is_free and (pair := _as_pair(ids.tensor, uses[second][0].tensor)) is not None:
                graphs[second] = _graph(pair, uses[first], uses[second], optimize)
                graphs[first] = graphs[second].reversed()
    for slot, (ids, size) in enumerate(uses):
        if slot not in graphs:
            graphs[slot] = _graph(ids.tensor.expand(2, -1), uses[slot], uses[slot], False)
        ids.graphs[label(size)] = graphs[slot]
    return [graphs[slot] for slot in range(len(uses))]


def _as_pair(upper: Tensor, lower: Tensor) -> Tensor | None:
    """The [2, E] tensor that has these rows, if they lie in one."""
    base = upper._base
    if base is not None and base is lower._base and base.dim() == 2 and label(base.shape[0]) == 2:
        first, (apart, stride), length = base.storage_offset(), base.stride(), base.shape[1]
        for row, offset in ((upper, first), (lower, first + apart)):
            place = (row.storage_offset(), row.stride(0), row.shape[0])
            if labels(place) != labels((offset, stride, length)):
                return None
        return base
    if is_tracing():
        return None
    gap = lower.storage_offset() - upper.storage_offset()  # inference tensors have no `_base`
    layouts = {(storage_of(row), row.stride(), row.dtype) for row in (upper, lower)}
    if gap <= 0 or len(layouts) > 1:
        return None
    return upper.as_strided((2, len(upper)), (gap, upper.stride(0)))


def _graph(
    pair: Tensor, source: tuple[Ids, Any], destination: tuple[Ids, Any], optimize: bool
) -> Graph:
    sizes, wraps = (source[1], destination[1]), (source[0].wraps, destination[0].wraps)
    try:
        if is_intercepted():
            return Graph(traced_store(pair, *sizes, wraps))
        found = find([pair], sizes, wraps=wraps)
    except ValueError as error:
        raise IndexError(str(error)) from None  # as indexing does
    graph = found.graph = found.graph or Graph(found.store)
    if optimize and not (found.store.is_optimized or found.store.is_short_lived):
        graph.optimize()
    return graph
