"""Layers with a matrix for each type, which multiply for all types at once.

PyG loops over the types with masks, which no recorder can mend.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils.checkpoint import checkpoint
from torch_geometric import nn as pyg

from edgefuse import ops
from edgefuse.compiler.trace.aten import MOST_FEATURES
from edgefuse.compiler.trace.deferred import Deferred, computed
from edgefuse.compiler.trace.watch import why_not_watched
from edgefuse.context import is_intercepted, is_tracing
from edgefuse.graph import Graph, cached_graph
from edgefuse.nn._base import FusedLayer
from edgefuse.nn._pairs import Pairs, derived_from, plan_pairs, product_dtype, smaller
from edgefuse.nn._patches import StockCode
from edgefuse.nn._scripting import swap_class_while_scripting
from edgefuse.nn._watched import call_fused

__all__ = ["FastRGCNConv", "HeteroLinear", "RGCNConv"]


def _why_types(types: Any) -> str | None:
    if not is_plain(types) or types.dim() != 1 or types.dtype not in (torch.int32, torch.int64):
        return "the types are not a vector of ids"
    return why_not_watched(types.device) if len(types) else "there is nothing to multiply"


def is_plain(value: Any) -> bool:
    is_known = type(value) in (Tensor, torch.nn.Parameter, Deferred) or is_tracing()
    return is_known and isinstance(value, Tensor) and value.layout == torch.strided


def _why_unfused(layer: Any, x: Any, edge_index: Any, edge_type: Any) -> str | None:
    ends = x if isinstance(x, tuple) else (x, x)
    has_features = all(is_plain(each) and each.is_floating_point() for each in ends)
    has_ids = not isinstance(x, tuple) and (x is None or (is_plain(x) and x.dtype == torch.int64))
    if not (has_features or (has_ids and layer.num_blocks is None)):
        return "x is neither features nor a vector of ids"
    if not (is_plain(edge_index) and edge_index.shape[1:] == getattr(edge_type, "shape", None)):
        return "edge_index is not a tensor with a type for each edge"
    if layer.flow != "source_to_target":
        return "the flow is reversed"
    if x is not None and any(each.dim() != 1 + has_features for each in ends):
        return f"x has {ends[0].dim()} dimensions"
    if why := layer._why_unfused(layer.weight.new_empty(0, 0), edge_index):
        return why
    if layer._reduction() not in ("sum", "mean"):
        return f"the {layer._reduction()} of each relation has no fused kernel"
    return _why_types(edge_type)


def _forward(layer: Any, x: Any, edge_index: Any, edge_type: Any) -> Tensor:
    if reason := _why_unfused(layer, x, edge_index, edge_type):
        return layer._fall_back(reason, x, edge_index, edge_type)
    if not torch.compiler.is_dynamo_compiling():
        x, edge_index, edge_type = computed((x, edge_index, edge_type))
    num_types = layer.num_relations
    try:  # as a graph, the types are checked, and compared with those of earlier calls
        types = cached_graph(edge_type.expand(2, -1), num_types, num_types)
    except ValueError:  # PyG's loop skips such edges
        return layer._fall_back("an edge's type is out of range", x, edge_index, edge_type)
    return _convolve(layer, x, edge_index, types)


def _convolve(layer: Any, x: Any, edge_index: Tensor, types: Graph) -> Tensor:
    weight, root, bias = layer.weight, layer.root, layer.bias
    is_fast = isinstance(layer, pyg.FastRGCNConv)
    if x is None:
        x = torch.arange(layer.in_channels_l, device=weight.device)
    x_src, x_dst = x if isinstance(x, tuple) else (x, x)
    if layer.num_bases is not None:
        weight = (layer.comp @ weight.flatten(1)).unflatten(1, weight.shape[1:])
    graph = cached_graph(edge_index, len(x_src), len(x_dst))
    pairs = derived_from([graph, types], Pairs, lambda: _plan(graph, types))

    if x_src.is_floating_point():
        out = _convolve_features(pairs, x_src, layer._reduction(), weight)
        dtype = product_dtype(weight)
    else:
        src, dst = _ids(graph)
        ids = src if is_fast else torch.arange(weight.shape[1], device=src.device)[x_src][src]
        ids, table = ids.add(_ids(types)[0], alpha=weight.shape[1]), weight.flatten(0, 1)
        lookup = cached_graph(torch.stack([ids, dst]), len(table), len(x_dst), edge_index)
        shares = _shares(pairs.edges, table.dtype) if layer._reduction() == "mean" else None
        out, dtype = ops.aggregate(lookup, table, edge_weight=shares), table.dtype
    out = out.to(dtype if is_fast else torch.promote_types(dtype, torch.get_default_dtype()))

    if root is not None:
        out = out + (x_dst @ root if x_dst.is_floating_point() else root[x_dst])
    return out if bias is None else out + bias


def _convolve_features(pairs: Pairs, x: Tensor, reduce: str, weight: Tensor) -> Tensor:
    """There may be nearly a pair for each edge, so the backward pass gathers the tiles again."""
    # Rounding a hub's large sum to bf16 would more than double PyG's error.
    operands = (reduce, weight, None, reduce == "sum")
    if is_intercepted() or not torch.is_grad_enabled():
        return pairs.convolve(x, *operands)
    x = x.clone()  # `x += conv(x, ...)` must stay legal
    return checkpoint(pairs.convolve, x, *operands, use_reentrant=False, preserve_rng_state=False)


def _ids(graph: Graph) -> Tensor:
    """Unlike `endpoints`, it keeps no copy."""
    return graph._edge_list()[0].long()


def _plan(graph: Graph, types: Graph) -> Pairs:
    (src, dst), sizes = _ids(graph), (graph.num_src, graph.num_dst, types.num_dst)
    return plan_pairs(src, dst, _ids(types)[0], sizes, smaller(len(src), sizes[1] * sizes[2]))


def _shares(graph: Graph, dtype: torch.dtype) -> Tensor:
    """Each edge's weight in the mean at its destination."""
    dtype = torch.promote_types(dtype, torch.float32)

    def build() -> Tensor:
        ones = torch.ones(graph.num_edges, dtype=dtype, device=graph.device)
        return ops.gather_destination(graph, ops.edge_sum(graph, ones)).reciprocal()

    return graph.derived(("shares", dtype), build)


class RGCNConv(FusedLayer, pyg.RGCNConv):
    # propagate_type: (x: Tensor, edge_type_ptr: OptTensor)

    def forward(self, x: Any, edge_index: Any, edge_type: Tensor | None = None) -> Tensor:
        return _forward(self, x, edge_index, edge_type)

    def _compiler_takes(self, reason: str) -> bool:
        return False  # it would sort a new graph for each relation


class FastRGCNConv(FusedLayer, pyg.FastRGCNConv):
    # propagate_type: (x: Tensor, edge_type: OptTensor)

    def forward(self, x: Any, edge_index: Any, edge_type: Tensor | None = None) -> Tensor:
        return _forward(self, x, edge_index, edge_type)

    def _compiler_takes(self, reason: str) -> bool:
        return True


def _transform(x: Tensor, types: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    out = (x.unsqueeze(1) @ weight.index_select(0, types)).squeeze(1).to(x.dtype)
    return out if bias is None else (out + bias[types]).to(x.dtype)


class HeteroLinear(pyg.HeteroLinear):
    _stock_code = StockCode(
        (pyg.HeteroLinear, name, pyg.HeteroLinear) for name in ("forward", "forward_naive")
    )

    def forward(self, x: Tensor, type_vec: Tensor) -> Tensor:
        is_usual = is_plain(x) and x.dim() == 2 and self.num_types > 1
        if (
            not is_usual
            or self._stock_code.replaced()
            or _why_types(type_vec)
            or self.weight.shape[1:].numel() > MOST_FEATURES  # the compiler would gather them
            or (len(x), x.device) != (len(type_vec), type_vec.device)
            # PyG then takes the rows for sorted all the same.
            or (self.is_sorted and not is_tracing() and (type_vec[1:] < type_vec[:-1]).any())
        ):
            return super().forward(x, type_vec)
        return call_fused(self, _transform, x, type_vec, self.weight, self.bias)

    def __prepare_scriptable__(self) -> Module:
        swap_class_while_scripting(self, pyg.HeteroLinear)
        return self
