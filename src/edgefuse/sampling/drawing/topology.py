"""One type's edges as they were when the loader was built, and a sample's in the same form."""

from typing import Any

import torch
from torch import Tensor

from edgefuse.graph.checks import Bounds, check_bounds, check_ids, check_size
from edgefuse.sampling.checks import as_tensor
from edgefuse.sampling.drawing.sample import SampledEdges


class Topology:
    """The forms in which a store holds its edges: `edge_index`, a sparse `adj_t`, or both."""

    def __init__(self, store: Any, name: str, num_src: int, num_dst: int) -> None:
        self._name, self._shape, self._matrix = name, (num_dst, num_src), _matrix_in(store)
        self.keys = ["edge_index"] * ("edge_index" in store)
        self.keys += ["adj_t"] * (self._matrix is not None)
        if not self.keys:
            raise TypeError(
                f"{name}.edge_index must be a tensor, or {name}.adj_t one of PyTorch's sparse "
                "tensors, such as ToSparseTensor(layout=torch.sparse_csr) makes"
            )
        self._listed_ids: Tensor | None = None

    def read_edges(self, store: Any) -> Tensor:
        """The checked edges to draw from: those of `adj_t` if there is one, as in PyG."""
        name, listed = self._name, as_tensor(store.get("edge_index"))
        if listed is not None:
            check_ids(f"{name}.edge_index", listed, dims=2)
        edges = listed if self._matrix is None else self._edges_of(self._matrix)
        check_bounds(
            *(
                Bounds(f"{name}.{self.keys[-1]}", ids, 0, count - 1)
                for ids, count in zip(edges, reversed(self._shape), strict=True)
            )
        )
        if listed is not None and listed is not edges:
            self._listed_ids = _places(edges, listed)
            if self._listed_ids is None and (keys := set(store.edge_attrs()) - set(self.keys)):
                raise ValueError(
                    f"{name}.adj_t and {name}.edge_index hold different edges, so it is not known "
                    f"to which of them {min(keys)} belongs; delete one of the two"
                )
        return edges

    def in_drawn_order(self, values: Tensor) -> Tensor:
        """An edge attribute, in the order of `read_edges`."""
        return values if self._listed_ids is None else values[self._listed_ids.to(values.device)]

    def matrix_of(self, store: Any) -> Tensor | None:
        """Where the values are read: in the store's `adj_t`, unless that is now another graph."""
        old, new = self._matrix, _matrix_in(store)
        if old is None or new is None or new is old or new.shape[:2] != old.shape[:2]:
            return old
        edges = self._edges_of(old)
        return new if torch.equal(edges, self._edges_of(new).to(edges.device)) else old

    def fields(
        self, sampled: SampledEdges, num_src: int, num_dst: int, matrix: Tensor | None
    ) -> dict[str, Tensor | None]:
        """The sample's `e_id`, and its `edge_index` or `adj_t` or both."""
        ids, ends = sampled.ids, sampled.edge_index
        if matrix is None:
            return {"edge_index": ends, "e_id": ids}
        if ids is None:
            raise ValueError(f"{self._name}.adj_t has no values for edges that have lost their ids")
        by_source = matrix.layout == torch.sparse_csc
        major, minor = ends if by_source else ends.flip(0)
        order = ((major << 32) + minor).argsort(stable=True)
        sorted_ids, sorted_ends = ids[order], ends[:, order]
        values = _values_of(matrix)
        values = values.index_select(0, sorted_ids.to(values.device)).to(ids.device)
        keys: dict[str, Any] = {"size": (num_dst, num_src, *values.shape[1:])}
        keys["check_invariants"] = False
        if matrix.is_sparse:
            keys["is_coalesced"] = matrix.is_coalesced() and sampled.are_distinct
            adj_t = torch.sparse_coo_tensor(sorted_ends.flip(0), values, **keys)
        else:
            lines = torch.arange((num_src if by_source else num_dst) + 1, device=ids.device)
            adj_t = torch.sparse_compressed_tensor(
                torch.searchsorted(major[order], lines),
                minor[order],
                values,
                layout=matrix.layout,
                **keys,
            )
        if not (by_source and "edge_index" in self.keys):  # which must stay in the order of hops
            ids, ends = sorted_ids, sorted_ends
        if self._listed_ids is not None:
            ids = self._listed_ids[ids.to(self._listed_ids.device)]
        forms: dict[str, Tensor | None] = {"edge_index": ends, "adj_t": adj_t}
        return {key: forms[key] for key in self.keys} | {"e_id": ids}

    def _edges_of(self, matrix: Tensor) -> Tensor:
        """Sources and destinations, in the order of the values."""
        name = f"{self._name}.adj_t"
        if matrix.shape[: matrix.dim() - matrix.dense_dim()] != self._shape:
            raise ValueError(
                f"{name} has shape {list(matrix.shape)}, but the nodes make it {list(self._shape)}"
            )
        check_size(f"the number of entries in {name}", matrix._nnz())
        if matrix.is_sparse:
            if matrix.requires_grad and not matrix.is_coalesced():
                raise ValueError(f"{name} needs a gradient, and must be coalesced to get one")
            return matrix._indices().flip(0)
        if matrix.layout == torch.sparse_csr:
            rows = torch.repeat_interleave(matrix.crow_indices().diff())
            return torch.stack([matrix.col_indices(), rows]).long()
        columns = torch.repeat_interleave(matrix.ccol_indices().diff())
        return torch.stack([columns, matrix.row_indices()]).long()


def pair_keys(edge_index: Tensor) -> Tensor:
    """One int64 for each edge, which is equal for equal ends."""
    return (edge_index[1].long() << 32) + edge_index[0]


def _matrix_in(store: Any) -> Tensor | None:
    matrix = store.get("adj_t")
    if not isinstance(matrix, Tensor) or matrix.layout == torch.strided:
        return None
    if matrix.layout in (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc):
        return matrix
    # No layer takes blocks. The zeros that fill them are no edges.
    entries = matrix.to_sparse_coo().coalesce()
    is_edge = entries.values() != 0
    kept = entries.indices()[:, is_edge], entries.values()[is_edge]
    return torch.sparse_coo_tensor(*kept, matrix.shape, check_invariants=False, is_coalesced=True)


def _values_of(matrix: Tensor) -> Tensor:
    return matrix._values() if matrix.is_sparse and not matrix.is_coalesced() else matrix.values()


def _places(edges: Tensor, listed: Tensor) -> Tensor | None:
    """Each edge's place in `listed`, which orders the attributes, if both hold the same edges."""
    (ours, our_order), (theirs, their_order) = (
        pair_keys(ends).to(edges.device).sort(stable=True) for ends in (edges, listed)
    )
    if not torch.equal(ours, theirs):
        return None
    return torch.empty_like(our_order).scatter_(0, our_order, their_order)
