"""Layers that weight their neighbours by a softmax over each node's incoming edges."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import Module
from torch_geometric import nn as pyg
from torch_geometric.utils import to_torch_csr_tensor

from edgefuse import ops
from edgefuse.compiler.codegen import launch_product
from edgefuse.compiler.linear import linear
from edgefuse.graph import Graph
from edgefuse.nn._base import FusedLayer, plain_parameters
from edgefuse.nn._dense import is_autocast, project
from edgefuse.nn._edges import Edges, Features, GraphSize, as_pair, is_sparse
from edgefuse.nn._propagation import for_each_edge, widen
from edgefuse.nn._self_loops import fill_loop_attributes

__all__ = ["AGNNConv", "GATConv", "GATv2Conv", "TransformerConv"]

Output = Tensor | tuple[Tensor, tuple[Tensor, Tensor]]


class _GraphAttention:
    """What GAT and GATv2 share: everything but the projections and the score."""

    _is_attention = True

    def _with_loops(self: Any, graph: Graph, edge_attr: Tensor | None) -> tuple[Graph, Graph, Any]:
        """The graph with any loops, the same along the flow, and the attributes of its edges."""
        if edge_attr is not None:
            edge_attr = edge_attr[:, None] if edge_attr.dim() == 1 else edge_attr
            if self.add_self_loops:
                edge_attr = fill_loop_attributes(graph, edge_attr, self.fill_value)
            else:
                edge_attr = for_each_edge(edge_attr, graph)
        if self.add_self_loops:
            kept = None if torch.compiler.is_dynamo_compiling() else graph._looped
            graph = kept or graph.with_self_loops()
        return graph, graph if self.flow == "source_to_target" else graph.reversed(), edge_attr

    def _finish(self: Any, out: Tensor, residual: Tensor | None, dtype: torch.dtype) -> Tensor:
        out = out.flatten(1) if self.concat else out.mean(dim=1)
        if residual is not None:
            out = out + residual
        bias = self.bias
        if self.concat and residual is None and bias is None:
            out = _editable(out)
        out = out if bias is None else out + bias
        return out if out.dtype == dtype else widen(out, dtype)

    def _drop_weights(
        self: Any, graph: Graph, value: Tensor, out: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        """These layers return their weights after dropout, a mask that the kernel never stores."""
        if self.training and self.dropout > 0:
            weights = F.dropout(weights, self.dropout)
            out = ops.aggregate(graph, value, edge_weight=weights)
        return out, weights

    def _label_weights(
        self: Any, edge_index: Any, graph: Graph, weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The edges and their weights as PyG returns them, without the loops that were replaced."""
        if not (self.add_self_loops or isinstance(edge_index, Graph) or is_sparse(edge_index)):
            return edge_index, weights
        pairs = torch.stack(graph.endpoints())
        hidden = graph.hidden_edges()
        if hidden is not None:
            kept = (~hidden).nonzero().squeeze(1)
            pairs, weights = pairs[:, kept], weights[kept]
        if not is_sparse(edge_index):
            return pairs, weights
        shape = (*edge_index.shape, weights.shape[1])
        matrix = torch.sparse_coo_tensor(pairs.flip(0), weights, shape, check_invariants=False)
        matrix = matrix.coalesce()
        weights = matrix.values()
        if edge_index.layout != torch.sparse_coo:
            matrix = to_torch_csr_tensor(matrix.indices(), weights, shape[:2], is_coalesced=True)
        return matrix, weights


class GATConv(_GraphAttention, FusedLayer, pyg.GATConv):
    """GAT, from "Graph Attention Networks" (arXiv:1710.10903). In each head, with h = lin(x):

        score_ji = LeakyReLU(att_src . h_j + att_dst . h_i + att_edge . lin_edge(edge_attr_ji))
        out_i = sum_j softmax_j(score_ji) * h_j + bias

    j includes i unless `add_self_loops=False`. The edge term needs `edge_dim`, and `residual` adds
    res(x_i). `return_attention_weights=True` gives `(out, (edges, weights))`, with the loops.

    Shapes: x [N, in_channels] or a pair, edge_index [2, E], edge_attr [E, edge_dim] ->
    [N, heads * out_channels], or the heads' mean [N, out_channels] with `concat=False`.

    >>> out, (edges, weights) = GATConv(16, 8, 2)(x, edge_index, return_attention_weights=True)
    >>> out.shape, weights.shape
    (torch.Size([4, 16]), torch.Size([9, 2]))
    """

    # edge_updater_type: (alpha: OptPairTensor, edge_attr: OptTensor)
    # propagate_type: (x: OptPairTensor, alpha: Tensor)

    def forward(
        self,
        x: Features,
        edge_index: Edges,
        edge_attr: Tensor | None = None,
        size: GraphSize = None,
        return_attention_weights: bool | None = None,
    ) -> Output:
        if reason := self._why_unfused(x, edge_index) or (
            edge_attr is not None and _why_attributes(edge_attr)
        ):
            return self._fall_back(reason, x, edge_index, edge_attr, size, return_attention_weights)
        modules, heads, width = self._modules, self.heads, self.out_channels
        to_edge, to_residual = modules.get("lin_edge"), modules.get("res")
        x_src, x_dst = as_pair(x)
        graph, _ = self._graph(edge_index, x_src, x_dst, size)
        graph, flow, edge_attr = self._with_loops(graph, None if to_edge is None else edge_attr)

        residual = None if to_residual is None or x_dst is None else to_residual(x_dst)
        shared = modules.get("lin")
        h_src = project(modules["lin_src"] if shared is None else shared, x_src).view(
            -1, heads, width
        )
        att_src = self.att_src.view(heads, width)
        h_dst = att_dst = None
        if x_dst is not None:
            att_dst = self.att_dst.view(heads, width)
            if shared is not None and x_dst is x_src:
                h_dst = h_src
            else:
                h_dst = project(modules["lin_dst"] if shared is None else shared, x_dst)
                h_dst = h_dst.view(-1, heads, width)
        edge_score = None if edge_attr is None else self._edge_score(edge_attr)

        dtype = att_src.dtype
        result = ops.gat_attention(
            flow,
            h_src,
            h_dst,
            att_src,
            att_dst,
            negative_slope=self.negative_slope,
            edge_score=edge_score,
            dropout=self.dropout if self.training and not return_attention_weights else 0.0,
            return_weights=bool(return_attention_weights),
        )
        if not return_attention_weights:
            return self._finish(result, residual, dtype)
        out, weights = self._drop_weights(flow, h_src, *result)
        edges = self._label_weights(edge_index, graph, widen(weights, dtype))
        return self._finish(out, residual, dtype), edges

    def _edge_score(self, edge_attr: Tensor) -> Tensor:
        module, heads, width = self._modules["lin_edge"], self.heads, self.out_channels
        parameters = plain_parameters(module)
        if parameters is None or parameters[0][1] is not None:
            return (module(edge_attr).view(-1, heads, width) * self.att_edge).sum(dim=-1)
        # Two linear maps in a row are one, and then no tensor of edges × width is made.
        folded = parameters[0][0].view(heads, width, -1) * self.att_edge.view(heads, width, 1)
        return F.linear(edge_attr, folded.sum(dim=1))


class GATv2Conv(_GraphAttention, FusedLayer, pyg.GATv2Conv):
    """GATv2, from "How Attentive are Graph Attention Networks?" (arXiv:2105.14491). In each head:

        score_ji = att . LeakyReLU(lin_l(x_j) + lin_r(x_i) + lin_edge(edge_attr_ji))
        out_i = sum_j softmax_j(score_ji) * lin_l(x_j) + bias

    `share_weights` makes `lin_r` the same as `lin_l`. Loops, the edge term, `residual` and the
    returned weights are as in `GATConv`.

    Shapes: x [N, in_channels] or a pair, edge_index [2, E], edge_attr [E, edge_dim] ->
    [N, heads * out_channels], or the heads' mean [N, out_channels] with `concat=False`.

    >>> GATv2Conv(16, 8, heads=4)(x, edge_index).shape
    torch.Size([4, 32])
    """

    # edge_updater_type: (x: PairTensor, edge_attr: OptTensor)
    # propagate_type: (x: PairTensor, alpha: Tensor)

    def forward(
        self,
        x: Features,
        edge_index: Edges,
        edge_attr: Tensor | None = None,
        return_attention_weights: bool | None = None,
    ) -> Output:
        if reason := self._why_unfused(x, edge_index) or (
            edge_attr is not None and _why_attributes(edge_attr)
        ):
            return self._fall_back(reason, x, edge_index, edge_attr, return_attention_weights)
        modules, heads, width = self._modules, self.heads, self.out_channels
        to_edge, to_residual = modules.get("lin_edge"), modules.get("res")
        x_src, x_dst = (x, x) if isinstance(x, Tensor) else _both_sides(self, x)
        if edge_attr is not None and to_edge is None:
            raise ValueError("GATv2Conv got edge_attr, but was built without edge_dim")
        graph, _ = self._graph(edge_index, x_src, x_dst)
        graph, flow, edge_attr = self._with_loops(graph, edge_attr)

        residual = None if to_residual is None else to_residual(x_dst)
        if x_dst is not x_src:
            h_src = project(modules["lin_l"], x_src).view(-1, heads, width)
            h_dst = project(modules["lin_r"], x_dst).view(-1, heads, width)
        elif self.share_weights:
            h_src = h_dst = project(modules["lin_l"], x_src).view(-1, heads, width)
        else:
            h_src, h_dst = _project_jointly(
                x_src, (modules["lin_l"], modules["lin_r"]), heads, width
            )
        if edge_attr is not None:
            edge_attr = to_edge(edge_attr).view(-1, heads, width)

        att = self.att.view(heads, width)
        result = ops.gatv2_attention(
            flow,
            h_src,
            h_dst,
            att,
            negative_slope=self.negative_slope,
            edge_attr=edge_attr,
            dropout=self.dropout if self.training and not return_attention_weights else 0.0,
            return_weights=bool(return_attention_weights),
        )
        if not return_attention_weights:
            return self._finish(result, residual, att.dtype)
        out, weights = self._drop_weights(flow, h_src, *result)
        edges = self._label_weights(edge_index, graph, widen(weights, att.dtype))
        return self._finish(out, residual, att.dtype), edges


class TransformerConv(FusedLayer, pyg.TransformerConv):
    """The graph transformer of "Masked Label Prediction" (arXiv:2009.03509). In each head:

        score_ji = lin_query(x_i) . (lin_key(x_j) + e_ji) / sqrt(out_channels)
        out_i = sum_j softmax_j(score_ji) * (lin_value(x_j) + e_ji) + lin_skip(x_i)

    e is lin_edge(edge_attr) with `edge_dim`, and else 0. `beta` mixes the two terms of out_i by a
    learned gate, and `root_weight=False` drops the second.

    Shapes: x [N, in_channels] or a pair, edge_index [2, E], edge_attr [E, edge_dim] ->
    [N, heads * out_channels], or the heads' mean [N, out_channels] with `concat=False`.

    >>> TransformerConv(16, 8, heads=4, edge_dim=3)(x, edge_index, torch.randn(5, 3)).shape
    torch.Size([4, 32])
    """

    # propagate_type: (query: Tensor, key: Tensor, value: Tensor, edge_attr: OptTensor)

    _is_attention = True

    def forward(
        self,
        x: Features,
        edge_index: Edges,
        edge_attr: Tensor | None = None,
        return_attention_weights: bool | None = None,
    ) -> Output:
        modules, heads, width = self._modules, self.heads, self.out_channels
        to_edge = modules.get("lin_edge")
        reason = self._why_unfused(x, edge_index)
        if reason is None and edge_attr is not None and to_edge is None:
            reason = "edge_attr is given and edge_dim is not set"
        if reason:
            return self._fall_back(reason, x, edge_index, edge_attr, return_attention_weights)
        x_src, x_dst = (x, x) if isinstance(x, Tensor) else _both_sides(self, x)
        if edge_attr is None and to_edge is not None:
            raise ValueError("TransformerConv was built with edge_dim, but got no edge_attr")
        graph = self._along_flow(self._graph(edge_index, x_src, x_dst)[0])

        query, key, value, skip = self._project(x_src, x_dst)
        if edge_attr is not None:
            edge_attr = for_each_edge(to_edge(edge_attr).view(-1, heads, width), graph)

        # PyG's layer returns its weights for False as well as for True.
        return_weights = isinstance(return_attention_weights, bool)
        result = ops.dot_attention(
            graph,
            query,
            key,
            value,
            edge_attr=edge_attr,
            dropout=self.dropout if self.training else 0.0,
            return_weights=return_weights,
        )
        if not return_weights:
            return self._finish(result, skip)
        out, weights = result
        out = self._finish(out, skip)
        if isinstance(edge_index, Graph):
            edge_index = torch.stack(edge_index.endpoints())
        return out, (edge_index, weights.to(out.dtype))

    def _project(
        self, x_src: Tensor, x_dst: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """The query, key, value and skip connection, in as few products as their shapes allow."""
        modules, shape = self._modules, (self.heads, self.out_channels)
        maps = (modules["lin_query"], modules["lin_key"], modules["lin_value"])
        if x_dst is not x_src:
            query = project(maps[0], x_dst).view(-1, *shape)
            key, value = _project_jointly(x_src, maps[1:], *shape)
        elif self.root_weight and self.concat:
            query, key, value, skip = _project_jointly(x_src, (*maps, modules["lin_skip"]), *shape)
            return query, key, value, skip.flatten(1)
        else:
            query, key, value = _project_jointly(x_src, maps, *shape)
        return query, key, value, project(modules["lin_skip"], x_dst) if self.root_weight else None

    def _finish(self, out: Tensor, skip: Tensor | None) -> Tensor:
        if out.is_cuda and is_autocast(out):
            out = widen(out, torch.float32)  # CUDA autocast runs PyG's softmax in fp32.
        out = out.flatten(1) if self.concat else out.mean(dim=1)
        if skip is None:
            return _editable(out) if self.concat else out
        to_gate = self._modules.get("lin_beta")
        if to_gate is None:
            return out + skip
        gate = to_gate(torch.cat([out, skip, out - skip], dim=-1)).sigmoid()
        return gate * skip + (1 - gate) * out


class AGNNConv(FusedLayer, pyg.AGNNConv):
    """AGNN, from "Attention-based Graph Neural Network" (arXiv:1803.03735).

        out_i = sum_j softmax_j(beta * cos(x_i, x_j)) * x_j

    j includes i unless `add_self_loops=False`. `beta` is learned, or 1 with `requires_grad=False`.

    Shapes: x [N, F], edge_index [2, E] -> [N, F].

    >>> AGNNConv()(x, edge_index).shape
    torch.Size([4, 16])
    """

    # propagate_type: (x: Tensor, x_norm: Tensor)

    _is_attention = True
    _takes_pairs = False

    def forward(self, x: Tensor, edge_index: Edges) -> Tensor:
        if reason := self._why_unfused(x, edge_index):
            return self._fall_back(reason, x, edge_index)
        graph = self._along_flow(self._graph(edge_index, x, x)[0])
        if self.add_self_loops:
            graph = graph.with_self_loops()
        value = x.unsqueeze(1)
        direction = F.normalize(value, dim=-1)
        out = ops.dot_attention(graph, self.beta * direction, direction, value, scale=1.0)
        return _editable(out.squeeze(1))


def _editable(out: Tensor) -> Tensor:
    """Attention's backward pass reads its result, which the caller may go on to edit in place."""
    return out.clone() if out.requires_grad else out


def _why_attributes(edge_attr: Tensor) -> str | None:
    return None if edge_attr.dim() in (1, 2) else "edge_attr is neither a vector nor a matrix"


def _project_jointly(
    x: Tensor, linears: tuple[Module, ...], heads: int, width: int
) -> Sequence[Tensor]:
    """Each of `linears` applied to `x`, as [N, heads, width], in one product where possible."""
    weights, biases = [], []
    for weight, bias in plain_parameters(*linears) or ():
        weights.append(weight)
        biases += [] if bias is None else [bias]
    if not weights or len(biases) not in (0, len(linears)):
        return [project(each, x).view(-1, heads, width) for each in linears]
    weight, bias = torch.cat(weights), torch.cat(biases) if biases else None
    # On a small graph, each call in Python counts.
    is_large = statically_known_true(x.numel() * weight.shape[0] >= launch_product.LEAST_WORK)
    joint = (linear if is_large else F.linear)(x, weight, bias)
    return joint.view(-1, len(linears), heads, width).unbind(1)


def _both_sides(layer: FusedLayer, x: Features) -> tuple[Tensor, Tensor]:
    x_src, x_dst = as_pair(x)
    if x_dst is None:
        raise ValueError(f"{type(layer).__name__} needs the target nodes' features; x[1] is None")
    return x_src, x_dst
