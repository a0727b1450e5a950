"""Layers with a matrix for each type, restated as one gather, one typed product and one scatter.

PyG loops over the types with masks, which no recorder can mend.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch_geometric import nn as pyg

from edgefuse.compiler.trace.aten import MOST_FEATURES
from edgefuse.compiler.trace.deferred import Deferred
from edgefuse.compiler.trace.watch import why_not_watched
from edgefuse.context import is_tracing
from edgefuse.graph.capture import current_capture
from edgefuse.nn._base import FusedLayer
from edgefuse.nn._patches import StockCode
from edgefuse.nn._scripting import swap_class_while_scripting
from edgefuse.nn._watched import call_fused

__all__ = ["FastRGCNConv", "HeteroLinear", "RGCNConv"]


def times_matrix_of_type(x: Tensor, weight: Tensor, types: Tensor) -> Tensor:
    """`weight` is [types, in, out], or [types, blocks, in / blocks, out / blocks]."""
    if len(weight) == 1:
        return torch.einsum("e...i,...io->e...o", x.view(len(x), *weight.shape[1:-1]), weight[0])
    matrices = weight.index_select(0, types)
    return (x.view(len(x), *weight.shape[1:-2], 1, -1) @ matrices).squeeze(-2)


def why_no_typed_product(weight: Tensor, types: Any) -> str | None:
    """As written, it would gather a matrix for each row."""
    if not is_plain(types) or types.dim() != 1 or types.dtype not in (torch.int32, torch.int64):
        return "the types are not a vector of ids"
    if len(types) == 0:
        return "there is nothing to multiply"
    if weight.shape[1:].numel() > MOST_FEATURES:
        return f"a type's matrix has over {MOST_FEATURES:,} entries"
    return why_not_watched(weight.device)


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
    stand_in = layer.weight.new_empty(0, 0)
    if why := layer._why_unfused(stand_in, edge_index):
        return why
    if layer._reduction() not in ("sum", "mean"):
        return f"the {layer._reduction()} of each relation has no fused kernel"
    return why_no_typed_product(layer.weight if has_features else stand_in, edge_type)


def _count_alike(destinations: Tensor, types: Tensor, num_types: int) -> Tensor:
    """For each edge, how many have its destination and its type, with no table of those."""
    pairs, order = (destinations.long() * num_types + types).sort()
    counts = torch.searchsorted(pairs, pairs, right=True) - torch.searchsorted(pairs, pairs)
    return torch.empty_like(counts).scatter_(0, order, counts)


def _convolve(layer: Any, x: Any, edge_index: Tensor, types: Tensor, is_fast: bool) -> Tensor:
    weight, num_types, (src, dst) = layer.weight, layer.num_relations, edge_index
    if x is None:
        x = torch.arange(layer.in_channels_l, device=weight.device)
    x_src, x_dst = x if isinstance(x, tuple) else (x, x)
    if layer.num_bases is not None:
        weight = (layer.comp @ weight.flatten(1)).view(num_types, *weight.shape[1:])

    has_features = x_src.is_floating_point()
    rows = (
        x_src.index_select(0, src)
        if has_features
        else weight[types, src if is_fast else x_src[src]]
    )
    if layer._reduction() == "mean":  # before the product, or an fp16 gradient would underflow
        exact = torch.promote_types(rows.dtype, torch.float32)
        shares = _count_alike(dst, types, num_types).to(exact).reciprocal()
        rows = (rows * shares.unsqueeze(1)).to(rows.dtype)
    messages = times_matrix_of_type(rows, weight, types).flatten(1) if has_features else rows
    dtype = messages.dtype
    dtype = dtype if is_fast else torch.promote_types(dtype, torch.get_default_dtype())
    messages = messages.to(torch.promote_types(dtype, torch.float32))
    out = messages.new_zeros(len(x_dst), layer.out_channels).index_add(0, dst, messages).to(dtype)

    if layer.root is not None:
        out = out + (x_dst @ layer.root if x_dst.is_floating_point() else layer.root[x_dst])
    return out if layer.bias is None else out + layer.bias


class RGCNConv(FusedLayer, pyg.RGCNConv):
    # propagate_type: (x: Tensor, edge_type_ptr: OptTensor)

    def forward(self, x: Any, edge_index: Any, edge_type: Tensor | None = None) -> Tensor:
        if reason := _why_unfused(self, x, edge_index, edge_type) or self._why_types(edge_type):
            return self._fall_back(reason, x, edge_index, edge_type)
        return call_fused(self, _convolve, self, x, edge_index, edge_type, False)

    def _why_types(self, types: Any) -> str | None:
        """PyG's loop skips edges of other types. Where nothing is read back, they are errors."""
        if is_tracing() or current_capture(types.device):
            return None
        least, most = torch.stack(types.aminmax()).tolist()
        return "an edge's type is out of range" if least < 0 or most >= self.num_relations else None

    def _compiler_takes(self, reason: str) -> bool:
        return False  # it would sort a new graph for each relation


class FastRGCNConv(FusedLayer, pyg.FastRGCNConv):
    # propagate_type: (x: Tensor, edge_type: OptTensor)

    def forward(self, x: Any, edge_index: Any, edge_type: Tensor | None = None) -> Tensor:
        if reason := _why_unfused(self, x, edge_index, edge_type):
            return self._fall_back(reason, x, edge_index, edge_type)
        return call_fused(self, _convolve, self, x, edge_index, edge_type, True)

    def _compiler_takes(self, reason: str) -> bool:
        return True


def _transform(x: Tensor, types: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    out = times_matrix_of_type(x, weight, types).to(x.dtype)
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
            or why_no_typed_product(self.weight, type_vec)
            or (len(x), x.device) != (len(type_vec), type_vec.device)
            # PyG then takes the rows for sorted all the same.
            or (self.is_sorted and not is_tracing() and (type_vec[1:] < type_vec[:-1]).any())
        ):
            return super().forward(x, type_vec)
        return call_fused(self, _transform, x, type_vec, self.weight, self.bias)

    def __prepare_scriptable__(self) -> Module:
        swap_class_while_scripting(self, pyg.HeteroLinear)
        return self
