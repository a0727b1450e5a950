"""A workload as PyG's users run it, with none of edgefuse's code in a call.

The ``pyg`` backend computes the same numbers, but behind edgefuse's argument checks and dispatch,
whose time on the host would be charged to PyG.
"""

import functools
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import leaky_relu, pad
from torch_geometric import nn as pyg
from torch_geometric.utils import degree, scatter, softmax, spmm

from edgefuse.harness.bench.workload import ATTENTIONS, REDUCTIONS
from edgefuse.tuning.workload import DEGREE_POWERS, Case, Workload

EAGER, COMPILED, SPARSE = "pyg", "pyg_compiled", "pyg_sparse"
PEERS_ONLY = (COMPILED, SPARSE)
"""These are no backends."""


class Edges(NamedTuple):
    # An `edge_index`, or the transposed adjacency matrix with the weights in it.
    ids: Tensor
    # The degree norm is computed once, as in `GCNConv(cached=True)`.
    weight: Tensor | None


def pyg_workload(
    case: Case, ours: Workload, edge_index: Tensor, peer: str
) -> tuple[Workload, Edges]:
    """The same inputs and weights as `ours`, and the graph in the form that it takes."""
    x = ours.inputs[0]
    function: Any
    if peer == SPARSE and case.conv_type in ATTENTIONS:
        raise NotImplementedError("PyG's attention has no path for sparse matrices")
    if case.scope == "layer" and (layer := _pyg_layer(ours.function, case)):
        function = layer.to(x.device)
    else:
        function = _AGGREGATIONS[REDUCTIONS.get(case.conv_type, case.conv_type)]
    if peer == COMPILED:
        torch.compiler.reset()  # or a long sweep would reach the limit on recompiling
        function = torch.compile(function, dynamic=False)

    weight = None
    if case.conv_type in DEGREE_POWERS:
        out_factor, in_factor = (
            degree(ends, len(x))[ends] ** -power
            for ends, power in zip(edge_index, DEGREE_POWERS[case.conv_type], strict=True)
        )
        weight = (out_factor * in_factor).to(x.dtype)
    if peer == SPARSE:
        values = x.new_ones(edge_index.size(1)) if weight is None else weight
        edge_index, weight = adjacency_matrix(edge_index, len(x), values), None
    return replace(ours, function=function), Edges(edge_index, weight)


def adjacency_matrix(edge_index: Tensor, num_nodes: int, weights: Tensor | None) -> Tensor:
    """PyG's `adj_t`, as CSR. A repeated edge stays repeated, so that it counts in a mean."""
    order = (edge_index[1] * num_nodes + edge_index[0]).argsort()
    offsets = pad(edge_index[1].bincount(minlength=num_nodes).cumsum(0), (1, 0))
    values = torch.ones(len(order), device=order.device) if weights is None else weights[order]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse ")  # that they are in beta, and not checked
        return torch.sparse_csr_tensor(
            offsets, edge_index[0, order], values, (num_nodes, num_nodes)
        )


# The graph operations alone: what `MessagePassing` does in each layer, without its bookkeeping.


def _sources(edges: Edges, x: Tensor) -> Tensor:
    return x.index_select(0, edges.ids[0])


def _destinations(edges: Edges, x: Tensor) -> Tensor:
    return x.index_select(0, edges.ids[1])


def _reduce(edges: Edges, x: Tensor, reduce: str = "sum") -> Tensor:
    if edges.ids.layout == torch.sparse_csr:
        return spmm(edges.ids, x, reduce)
    messages = _sources(edges, x)
    if edges.weight is not None:
        messages = edges.weight.unsqueeze(1) * messages
    return scatter(messages, edges.ids[1], 0, len(x), reduce)


def _attend(edges: Edges, scores: Tensor, values: Tensor, num_nodes: int) -> Tensor:
    weights = softmax(scores, edges.ids[1], num_nodes=num_nodes)
    return scatter(values * weights.unsqueeze(-1), edges.ids[1], 0, num_nodes)


def _gat(edges: Edges, x: Tensor, att_src: Tensor, att_dst: Tensor) -> Tensor:
    scores = _sources(edges, (x * att_src).sum(-1)) + _destinations(edges, (x * att_dst).sum(-1))
    return _attend(edges, leaky_relu(scores, 0.2), _sources(edges, x), len(x))


def _gat_v2(edges: Edges, x_src: Tensor, x_dst: Tensor, att: Tensor) -> Tensor:
    values = _sources(edges, x_src)
    scores = (leaky_relu(values + _destinations(edges, x_dst), 0.2) * att).sum(-1)
    return _attend(edges, scores, values, len(x_dst))


def _dot_attention(edges: Edges, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    scores = (_destinations(edges, query) * _sources(edges, key)).sum(-1) / query.size(-1) ** 0.5
    return _attend(edges, scores, _sources(edges, value), len(query))


_AGGREGATIONS: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(("sum_aggr", *DEGREE_POWERS), _reduce),
    **{f"{how}_aggr": functools.partial(_reduce, reduce=how) for how in ("mean", "min", "max")},
    "dot_aggr": lambda edges, x: (x * _reduce(edges, x)).sum(-1),
    "gat": _gat,
    "gat_v2": _gat_v2,
    "gt": _dot_attention,
    "agnn": _dot_attention,
}


class _Layer(nn.Module):
    def __init__(
        self, conv: nn.Module, before: nn.Module | None = None, after: nn.Module | None = None
    ) -> None:
        super().__init__()
        self.before, self.conv, self.after = before, conv, after

    def forward(self, edges: Edges, x: Tensor) -> Tensor:
        out = self.conv(x if self.before is None else self.before(x), edges.ids)
        return out if self.after is None else self.after(out)


def _pyg_layer(ours: Any, case: Case) -> _Layer | None:
    """PyG's own class with the weights of `ours`, if it has any. The graph has its self-loops."""
    width, heads = case.feature_dim, case.heads
    match case.conv_type:
        case "gat":
            conv = pyg.GATConv(width, width, heads, add_self_loops=False, bias=False)
            conv.lin, conv.att_src, conv.att_dst = ours.project, ours.att_src, ours.att_dst
            return _Layer(conv, after=ours.merge_heads)
        case "gat_v2":
            conv = pyg.GATv2Conv(width, width, heads, add_self_loops=False, bias=False)
            conv.lin_l, conv.lin_r, conv.att = ours.project_src, ours.project_dst, ours.att
            return _Layer(conv, after=ours.merge_heads)
        case "gt":
            conv = pyg.TransformerConv(width, width // heads, heads, root_weight=False)
            conv.lin_skip.requires_grad_(False)  # it exists, unused
            maps = (conv.lin_query, conv.lin_key, conv.lin_value)
            thirds = ours.project.weight.chunk(3), ours.project.bias.chunk(3)
            for linear, weight, bias in zip(maps, *thirds, strict=True):
                linear.load_state_dict({"weight": weight, "bias": bias})
            return _Layer(conv, before=ours.norm)
        case "agnn":
            conv = pyg.AGNNConv(add_self_loops=False)
            conv.beta = ours.beta
        case "gin":
            conv = pyg.GINConv(nn.Identity())
            conv.nn = ours.mlp  # the constructor would have drawn its weights anew
        case "sage":
            conv = pyg.SAGEConv(width, width)
            conv.lin_l, conv.lin_r = ours.neighbours, ours.root
        case _:
            return None
    return _Layer(conv)
