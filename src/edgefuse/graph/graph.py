"""The Graph: immutable topology."""

import contextlib
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor

from edgefuse.context import is_intercepted, is_tracing, is_transformed
from edgefuse.graph.cache import find
from edgefuse.graph.capture import current_capture
from edgefuse.graph.checks import MAX_SIZE, Bounds, check_bounds, check_ids, check_size
from edgefuse.graph.convert import convert_csr, convert_edge_list, csr_to_edge_list, int32_copy
from edgefuse.graph.locality import FEWEST_EDGES, Locality, measure_locality, suits_windows
from edgefuse.graph.rows import Rows, build_rows
from edgefuse.graph.snapshot import prepared_store, traced_store
from edgefuse.graph.store import EdgeStore, outside_inference_mode
from edgefuse.graph.windows import Windows, build_windows
from edgefuse.native import BuildError

T = TypeVar("T")


class Graph:
    """Immutable topology: directed edges from `num_src` sources to `num_dst` destinations.

    Build one with `from_edge_index` or another `from_` method, and reuse it. It keeps its own
    copy of the ids, in the caller's order. The CSR plans that the kernels need are built on its
    `device` at first use, and kept.

    >>> ef.Graph.from_edge_index(edge_index, num_nodes=4).with_self_loops()
    Graph(num_src=4, num_dst=4, num_edges=9, device='cpu')
    """

    # Views that have been asked for. They share the store and not this object, so make no cycle.
    _reversed: "Graph | None" = None
    _looped: "Graph | None" = None

    def __init__(self, store: EdgeStore, is_reversed: bool = False, loops: bool = False) -> None:
        if not isinstance(store, EdgeStore):
            raise TypeError("build a Graph with Graph.from_edge_index, from_csr or from_sparse")
        self._store = store
        self._is_reversed = is_reversed
        self._loops = loops
        self._num_loops = min(store.num_src, store.num_dst) if loops else 0
        self.num_src = store.num_dst if is_reversed else store.num_src
        self.num_dst = store.num_src if is_reversed else store.num_dst
        self.num_edges = store.edge_index.size(1) + self._num_loops
        self.device = store.device

    @classmethod
    def from_edge_index(
        cls, edge_index: Tensor, num_nodes: int | tuple[int, int] | None = None
    ) -> "Graph":
        """From [2, E] int32 or int64 ids, sources in row 0.

        `num_nodes` is a count, or `(num_src, num_dst)`; by default it is the highest id plus one.
        """
        check_ids("edge_index", edge_index, dims=2)
        if num_nodes is None:
            if is_tracing() or current_capture(edge_index.device) is not None:
                raise ValueError("num_nodes must be given in a compiled or captured program")
            ids = int32_copy(edge_index)
            count = check_bounds(Bounds("edge_index", edge_index, 0, MAX_SIZE - 1)) + 1
            return cls(EdgeStore(ids, count, count).with_key())

        sizes = num_nodes if isinstance(num_nodes, (tuple, list)) else (num_nodes, num_nodes)
        if len(sizes) != 2:
            raise ValueError(f"num_nodes must be a count or (num_src, num_dst), not {num_nodes}")
        num_src, num_dst = check_size("num_nodes", sizes[0]), check_size("num_nodes", sizes[1])
        convert = traced_store if _cannot_be_read(edge_index) else convert_edge_list
        return cls(convert(edge_index, num_src, num_dst).with_key())

    @classmethod
    def from_csr(cls, indptr: Tensor, indices: Tensor, num_src: int | None = None) -> "Graph":
        """From compressed rows, a row for each destination. By default the graph is square."""
        check_ids("indptr", indptr, dims=1)
        check_ids("indices", indices, dims=1)
        if indptr.numel() == 0:
            raise ValueError("indptr is empty, but needs one entry more than there are rows")
        if indptr.device != indices.device:
            raise ValueError(f"indptr is on {indptr.device}, but indices is on {indices.device}")
        num_dst = indptr.numel() - 1
        num_src = num_dst if num_src is None else check_size("num_src", num_src)
        if _cannot_be_read(indices):
            return cls(traced_store(csr_to_edge_list(indptr, indices), num_src, num_dst))
        return cls(convert_csr(indptr, indices, num_src).with_key())

    @classmethod
    def from_sparse(cls, matrix: Any) -> "Graph":
        """From the stored entries `matrix[dst, src]` of a torch or SciPy sparse matrix.

        Edges come in the order of the stored values. The values themselves are not used.
        """
        is_torch = isinstance(matrix, Tensor)
        layouts = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)
        if not (matrix.layout in layouts if is_torch else hasattr(matrix, "tocoo")):
            found = matrix.layout if is_torch else type(matrix).__name__
            raise TypeError(f"matrix must be torch COO, CSR or CSC, or SciPy sparse, not {found}")
        if matrix.ndim - (matrix.dense_dim() if is_torch else 0) != 2:
            raise ValueError(f"matrix has shape {list(matrix.shape)}, but must be [dst, src]")
        num_dst, num_src = matrix.shape[:2]
        if not is_torch:
            entries = matrix.tocoo()
            edge_index = torch.stack([torch.tensor(entries.col), torch.tensor(entries.row)])
        elif matrix.layout == torch.sparse_coo:
            edge_index = matrix._indices().flip(0)
        elif matrix.layout == torch.sparse_csr:
            return cls.from_csr(matrix.crow_indices(), matrix.col_indices(), num_src)
        else:
            return cls.from_csr(matrix.ccol_indices(), matrix.row_indices(), num_dst).reversed()
        return cls.from_edge_index(edge_index, (num_src, num_dst))

    @classmethod
    def from_dgl(cls, graph: Any) -> "Graph":
        """From a DGL graph or block with one edge type, on its device.

        Edges come in the order of their ids, so a tensor of `graph.edata` fits them.
        """
        if not hasattr(graph, "canonical_etypes"):
            raise TypeError(f"graph must be a DGLGraph, not {type(graph).__name__}")
        if len(relations := graph.canonical_etypes) != 1:
            raise ValueError(
                f"graph has {len(relations)} edge types; pass one, as in graph[{relations[0]}]"
            )
        sizes = graph.num_src_nodes(relations[0][0]), graph.num_dst_nodes(relations[0][2])
        # DGL cannot sort by id for a graph that it holds in a compressed format only.
        *ends, ids = graph.edges(form="all", order=None)
        return cls.from_edge_index(torch.stack(ends)[:, ids.argsort()], sizes)

    def to(self, device: torch.device | str) -> "Graph":
        """The graph on `device`. It stays optimized, which a copy or a pickle does not."""
        ids = outside_inference_mode(lambda: self._store.edge_index.to(device))
        if ids is self._store.edge_index:
            return self
        moved = _restore(ids, *self._view())
        return moved.optimize() if self._store.is_optimized else moved

    def optimize(self) -> "Graph":
        """Prepares a graph that will be reused, and its views, and returns it.

        It builds both directions' plans. On a GPU it also finds an order of work in which nearby
        rows share their neighbours, and tiles for a dense graph; that takes milliseconds, and waits
        for the GPU. Nodes and edges keep their order, but results may change in the last bits.
        """
        if self.device.type in ("cpu", "cuda") and not self._is_traced():
            # With no compiler there are no plans to build; the first operation says so.
            with contextlib.suppress(BuildError):
                self._prepare()
        return self

    def reversed(self) -> "Graph":
        """A view with every edge turned round, in the same order."""
        if torch.compiler.is_dynamo_compiling():  # which would guard on the kept view
            return Graph(self._store, not self._is_reversed, self._loops)
        self._reversed = self._reversed or Graph(self._store, not self._is_reversed, self._loops)
        return self._reversed

    def with_self_loops(self) -> "Graph":
        """A view with one loop for each node appended to the edges.

        Loops that were already there are hidden. They keep their place in per-edge tensors, so no
        shape depends on the data, but their inputs are ignored and their outputs are zero.
        """
        if not torch.compiler.is_dynamo_compiling() and self._looped is not None:
            return self._looped
        looped = Graph(self._store, self._is_reversed, loops=True)
        check_size("the number of edges and self-loops", looped.num_edges)
        if not torch.compiler.is_dynamo_compiling():
            self._looped = looped
        return looped

    def endpoints(self) -> tuple[Tensor, Tensor]:
        """The int64 source and destination of each edge. Do not write to them."""

        def build() -> tuple[Tensor, Tensor]:
            ids = self._store.edge_index.long()
            if self._loops:
                loops = torch.arange(self._num_loops, device=ids.device)
                ids = torch.cat([ids, loops.expand(2, -1)], dim=1)
            return (ids[1], ids[0]) if self._is_reversed else (ids[0], ids[1])

        return self.derived("endpoints", build)

    def hidden_edges(self) -> Tensor | None:
        """A mask of the edges that `with_self_loops` hid; None on other graphs."""
        if not self._loops:
            return None
        ids = self._store.edge_index
        return self.derived(
            "hidden", lambda: torch.nn.functional.pad(ids[0] == ids[1], (0, self._num_loops))
        )

    def derived(self, key: Hashable, build: Callable[[], T]) -> T:
        """`build()`, computed once for this graph: the place for a backend's own format."""
        if is_intercepted() or (self._store.traced and self._store.key is None):
            return build()
        return self._prepared_store().derived((key, self._is_reversed, self._loops), build)

    def __repr__(self) -> str:
        sizes = f"num_src={self.num_src}, num_dst={self.num_dst}, num_edges={self.num_edges}"
        return f"Graph({sizes}, device={str(self.device)!r})"

    def __reduce__(self) -> tuple[Callable[..., "Graph"], tuple[Any, ...]]:
        return _restore, (self._store.edge_index, *self._view())

    # What follows is for the rest of this package, not for users.

    def _is_traced(self) -> bool:
        """Whether kernels must be reached through registered operators, and nothing be kept."""
        return self._store.traced or is_intercepted()

    def _view(self) -> tuple[int, int, bool, bool]:
        return self._store.num_src, self._store.num_dst, self._is_reversed, self._loops

    def _prepared_store(self) -> EdgeStore:
        """Eager code may be given the graph of a traced program, as after a graph break."""
        store = self._store
        if not store.traced:
            return store
        return prepared_store(store.edge_index, store.key, store.num_src, store.num_dst)

    def _edge_list(self) -> tuple[Tensor, int, int]:
        """The stored ids, which of their two rows holds the destinations, and the added loops."""
        return self._store.edge_index, 0 if self._is_reversed else 1, self._num_loops

    def _rows(self, chunk: int | None = None) -> Rows:
        """The edges by destination. `chunk` overrides the graph's own chunk size."""

        def build() -> Rows:
            own_chunk = self._store.chunks[self._is_reversed]
            sizes = (self.num_dst, self.num_src, chunk or own_chunk)
            rows = build_rows(*self._edge_list(), *sizes)
            if chunk is None:
                return rows
            # Only the items differ.
            return self._rows().with_items(
                rows.items, num_items=rows.plan.num_items, chunk=rows.plan.chunk
            )

        return self._prepared_store().derived((Rows, self._is_reversed, self._loops, chunk), build)

    def _prepare(self) -> None:
        views = (self, self.reversed())
        for view in views:
            view._rows()
        if current_capture(self.device) is not None:  # the rest reads from the device
            return
        self._store.is_optimized = True
        if self.device.type == "cuda" and self.num_src and self.num_dst and not self._loops:
            longest = torch.stack([view._rows().arrays[1].diff().max() for view in views]).tolist()
            self._store.longest_rows = tuple(longest[:: -1 if self._is_reversed else 1])
        self._store.bound.clear()
        for view in views:
            view._windows()

    def _locality(self, measure: bool = False) -> Locality | None:
        """What `optimize` found, for all views of the graph. `measure` finds it in any case."""
        is_worth_it = self.device.type == "cuda" and self._store.edge_index.size(1) >= FEWEST_EDGES
        if not measure and not (self._store.is_optimized and is_worth_it):
            return None
        return self._prepared_store().derived(
            Locality, lambda: measure_locality(self._rows(), self.reversed()._rows())
        )

    def _longest_row(self) -> int:
        """A bound. Only `optimize` waits for the device to make it tight."""
        known = self._store.longest_rows
        return self.num_edges if known is None else known[self._is_reversed] + self._loops

    def _windows(self, in_any_case: bool = False) -> Windows | None:
        """The tiles of the GPU kernels, if they pay. A capture has them only if they were built."""
        locality = self._locality()

        def build() -> Windows | None:
            if current_capture(self.device) is not None or not self.num_dst:
                return None
            windows = build_windows(self._rows(), locality.ranks if locality else None)
            return windows if in_any_case or windows.pay_for(self.num_edges) else None

        if in_any_case or suits_windows(locality):
            return self.derived((Windows, locality is None, in_any_case), build)
        return None

    def _with_chunks(self, forward: int | None, backward: int | None) -> "Graph":
        """A copy whose plans cut rows of more edges than these, by destination and by source."""
        graph = _restore(self._store.edge_index, *self._view())
        graph._store.chunks = (backward, forward) if self._is_reversed else (forward, backward)
        return graph


def _restore(ids: Tensor, num_src: int, num_dst: int, is_reversed: bool, loops: bool) -> Graph:
    return Graph(Graph.from_edge_index(ids, (num_src, num_dst))._store, is_reversed, loops)


def _cannot_be_read(ids: Tensor) -> bool:
    return is_tracing() or is_transformed() or ids.is_meta


def cached_graph(
    edge_index: Tensor, num_src: int, num_dst: int, origin: Tensor | None = None
) -> Graph:
    """The graph that `edge_index` holds now. A temporary one is kept as long as its `origin`."""
    if is_intercepted() or not (edge_index.is_cuda or edge_index.is_cpu):
        return Graph(traced_store(edge_index, num_src, num_dst))
    return Graph(find([edge_index], (num_src, num_dst), origin).store)


def cached_sparse_graph(matrix: Tensor) -> tuple[Graph, Tensor]:
    """The graph of a torch sparse `matrix[dst, src]`, and the values in the order of its edges."""
    merged = matrix.coalesce() if matrix.layout == torch.sparse_coo else matrix
    num_dst, num_src = matrix.shape
    if is_intercepted() or not (matrix.is_cuda or matrix.is_cpu):
        return Graph.from_sparse(merged), merged.values()
    if matrix.layout == torch.sparse_coo:
        found = find([merged._indices()], (num_dst, num_src), matrix._indices())
    elif matrix.layout == torch.sparse_csc:
        found = find([matrix.ccol_indices(), matrix.row_indices()], (num_dst,))
    else:
        found = find([matrix.crow_indices(), matrix.col_indices()], (num_src,))
    return Graph(found.store, is_reversed=matrix.layout != torch.sparse_csr), merged.values()
