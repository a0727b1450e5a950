"""Layers that propagate over the degree-normalised adjacency of Kipf and Welling's GCN."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric import nn as pyg

from edgefuse.compiler.linear import linear
from edgefuse.context import is_intercepted
from edgefuse.graph import Graph
from edgefuse.nn._base import FusedLayer, plain_parameters
from edgefuse.nn._dense import is_autocast, project, transform_neighbors
from edgefuse.nn._edges import Edges, as_pyg_arguments
from edgefuse.nn._propagation import Propagation, flat, normalize, widen
from edgefuse.nn._self_loops import add_to_diagonal, keep_loop_weights

__all__ = ["APPNP", "GCNConv", "SGConv"]


class _Normalizing:
    """Builds the hop of a layer that has PyG's `add_self_loops`, `cached` and `flow`."""

    _takes_pairs = False
    _pinned: tuple[Propagation, torch.dtype] | None = None
    """What `cached=True` keeps of the first call, until somebody asks for it in PyG's form."""

    _pyg_cache: Any = None

    @property
    def _cached_edge_index(self) -> Any:
        self._unpin()
        return self._pyg_cache

    @_cached_edge_index.setter
    def _cached_edge_index(self, cache: Any) -> None:
        self._pinned, self._pyg_cache = None, cache

    def _unpin(self: Any) -> None:
        if self._pinned is not None:
            hop, dtype = self._pinned
            edges = self._along_flow(hop.graph)
            # Not through the setter, which PyTorch 2.11's compiler does not follow.
            self._pinned, self._pyg_cache = (
                None,
                as_pyg_arguments(edges, hop.explicit_weight(dtype)),
            )

    def _take_state_from_pyg(self) -> None:
        self._cached_edge_index = vars(self).pop("_cached_edge_index", None)

    def _give_state_to_pyg(self) -> None:
        vars(self)["_cached_edge_index"] = self._cached_edge_index

    def _why_sparse(self: Any) -> str | None:
        if self._reduction() != "sum":
            return f"aggr={self.aggr!r} on a sparse adjacency"
        return FusedLayer._why_sparse(self)

    def _as_given(self: Any, x: Tensor, edge_index: Edges, weight: Tensor | None) -> Propagation:
        graph, values = self._graph(edge_index, x, x)
        weight = weight if values is None else values
        return Propagation(self._along_flow(graph), self._reduction(), weight)

    def _normalized(
        self: Any, x: Tensor, edge_index: Edges, weight: Tensor | None, loop_weight: float = 1.0
    ) -> Propagation:
        graph, values = self._graph(edge_index, x, x)
        if values is not None:
            weight = values
        elif weight is not None:
            weight = flat(weight)
        if self.add_self_loops:
            # As in PyG, loops get `loop_weight` only beside edges that have weights.
            if weight is not None:
                with_loops = keep_loop_weights if values is None else add_to_diagonal
                weight = with_loops(graph, weight, loop_weight)
            graph = graph.with_self_loops()

        graph, reduce = self._along_flow(graph), self._reduction()
        if weight is None and reduce != "sum":
            weight = x.new_ones(graph.num_edges)
        weight = None if weight is None else normalize(graph, weight)
        return Propagation(graph, reduce, weight, weight is None, self.add_self_loops)

    def _propagation(
        self: Any, x: Tensor, edge_index: Edges, weight: Tensor | None, loop_weight: float = 1.0
    ) -> Propagation:
        """The hop, honouring `normalize`, and `cached`, which pins the first call's graph."""
        if not self.normalize:
            return self._as_given(x, edge_index, weight)
        if self._pinned is not None and self._pinned[0].graph.num_dst == x.shape[-2]:
            return self._pinned[0]
        if self._pinned is not None or self._pyg_cache is not None:
            return self._as_given(x, *self._cached_edge_index)
        propagation = self._normalized(x, edge_index, weight, loop_weight)
        if self.cached:
            self._pinned = (propagation, x.dtype)
            if type(propagation.graph) is Graph:
                propagation.graph._store.with_key()  # for a later compiled call
        return propagation


class GCNConv(_Normalizing, FusedLayer, pyg.GCNConv):
    """GCN: "Semi-Supervised Classification with Graph Convolutional Networks" (arXiv:1609.02907).

        out_i = sum_j edge_weight_ji / sqrt(deg_j * deg_i) * lin(x_j) + bias

    j includes i unless `add_self_loops=False`, and `deg` sums a node's incoming weights, which are
    1 by default. `normalize=False` leaves out both the loops and the degrees.

    Shapes: x [N, in_channels], edge_index [2, E], edge_weight [E] -> [N, out_channels].

    >>> GCNConv(16, 32)(x, edge_index).shape
    torch.Size([4, 32])
    """

    # propagate_type: (x: Tensor, edge_weight: OptTensor)

    def forward(self, x: Tensor, edge_index: Edges, edge_weight: Tensor | None = None) -> Tensor:
        if reason := self._why_unfused(x, edge_index):
            return self._fall_back(reason, x, edge_index, edge_weight)
        propagation = self._propagation(x, edge_index, edge_weight, 2.0 if self.improved else 1.0)
        module, bias = self._modules["lin"], self.bias

        # Aggregating first folds the bias into the product, and leaves a first layer, whose input
        # needs no gradient, with no aggregation to do in the backward pass.
        parameters = plain_parameters(module)
        if parameters is not None and _can_aggregate_first(propagation, x, *parameters[0]):
            return linear(propagation(x), parameters[0][0], bias)
        out = propagation(project(module, x))
        if bias is not None:
            out = out + bias
        return widen(out, x.dtype) if propagation.by_degree else out


def _can_aggregate_first(
    propagation: Propagation, x: Tensor, weight: Tensor, bias: Tensor | None
) -> bool:
    return (
        weight.shape[1] <= weight.shape[0]
        and bias is None
        and propagation.is_linear
        and (propagation.weight is None or propagation.weight.dtype == x.dtype)
        and x.layout == torch.strided
        and not is_autocast(x)
        # Selective checkpointing may keep the product, which the caller is free to edit.
        and (torch.compiler.is_compiling() or not is_intercepted())
    )


class SGConv(_Normalizing, FusedLayer, pyg.SGConv):
    """SGC, from "Simplifying Graph Convolutional Networks" (arXiv:1902.07153).

        out = lin(S^K x),  with S the normalised adjacency of `GCNConv`

    `cached=True` keeps the first call's S^K x, and ignores later inputs.

    Shapes: x [N, in_channels], edge_index [2, E], edge_weight [E] -> [N, out_channels].

    >>> SGConv(16, 32, K=2)(x, edge_index).shape
    torch.Size([4, 32])
    """

    # propagate_type: (x: Tensor, edge_weight: OptTensor)

    _cached_x: Tensor | None

    def forward(self, x: Tensor, edge_index: Edges, edge_weight: Tensor | None = None) -> Tensor:
        if reason := self._why_unfused(x, edge_index):
            return self._fall_back(reason, x, edge_index, edge_weight)
        module = self._modules["lin"]
        if self._cached_x is not None:
            return project(module, self._cached_x.detach())
        if self.K < 1:
            return project(module, x)
        propagation = self._normalized(x, edge_index, edge_weight)
        if not self.cached:
            return transform_neighbors(_Hops(propagation, self.K), x, module)
        self._cached_x = _Hops(propagation, self.K)(x)
        return project(module, self._cached_x)


class _Hops(Propagation):
    """One hop taken several times."""

    def __init__(self, hop: Propagation, count: int) -> None:
        super().__init__(hop.graph, hop.reduce, has_loops=hop.has_loops)
        self.hop, self.count = hop, count

    def __call__(self, x: Tensor) -> Tensor:
        for _ in range(self.count):
            x = self.hop(x)
        return x


class APPNP(_Normalizing, FusedLayer, pyg.APPNP):
    """Approximate personalized PageRank, from "Predict then Propagate" (arXiv:1810.05997).

        h_0 = x,  h_k = (1 - alpha) * S h_(k-1) + alpha * x,  out = h_K

    S is the normalised adjacency of `GCNConv`. In training, `dropout` drops its entries.

    Shapes: x [N, F], edge_index [2, E], edge_weight [E] -> [N, F].

    >>> APPNP(K=10, alpha=0.1)(x, edge_index).shape
    torch.Size([4, 16])
    """

    # propagate_type: (x: Tensor, edge_weight: OptTensor)

    def forward(self, x: Tensor, edge_index: Edges, edge_weight: Tensor | None = None) -> Tensor:
        if reason := self._why_unfused(x, edge_index):
            return self._fall_back(reason, x, edge_index, edge_weight)
        propagation = self._propagation(x, edge_index, edge_weight)
        out, teleported = x, self.alpha * x
        for _ in range(self.K):
            if self.training and self.dropout > 0:
                # As in PyG, an edge that is dropped stays dropped for the later hops.
                weight = F.dropout(propagation.explicit_weight(x.dtype), self.dropout)
                propagation = Propagation(propagation.graph, propagation.reduce, weight)
            # Not `lerp`, which subtracts, and so turns an infinity into NaN.
            out = propagation(out) * (1 - self.alpha) + teleported
        return out
