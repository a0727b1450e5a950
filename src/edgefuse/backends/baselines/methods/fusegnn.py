"""fuseGNN's method: store a weight for each edge, then sum under those weights."""

from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from edgefuse.backends.arguments import Attention, Messages
from edgefuse.backends.base import outside_compiler
from edgefuse.backends.baselines.methods.base import MethodBackend, after_dropout, fp32_scope
from edgefuse.backends.formulas import edge_values, spread
from edgefuse.backends.spmm import SUMS
from edgefuse.context import current_stream, is_tracing, with_memory
from edgefuse.graph import Graph

_ATTENTION_OPTIONS = ("dropout", "return_weights")


class FusegnnBackend(MethodBackend):
    name = family = "fusegnn"
    description = "our kernels for fuseGNN's method: edge weights, then a sum by rows or by edges"
    scope = fp32_scope(SUMS | {"gat": _ATTENTION_OPTIONS, "additive": _ATTENTION_OPTIONS})
    caveats = frozenset({"atomics"})
    settings = MappingProxyType({"fusegnn_fuse_type": ("gar", "gas")})

    def aggregate(self, graph: Graph, messages: Messages, reduce: str) -> Tensor:
        if is_tracing():
            return outside_compiler(self.aggregate)(graph, messages, reduce)
        x, weight, _, _, norm = messages
        if any(norm):
            scale = edge_values(graph, None, norm)
            weight = scale if weight is None else weight * spread(scale, weight)
        scatters = self.setting("fusegnn_fuse_type") == "gas"
        if weight is not None and weight.dim() == 2:
            return _WeightedSum.apply(x, weight, self.kernels, graph, scatters)
        weight = None if weight is None else weight.unsqueeze(1)
        out = _WeightedSum.apply(x.flatten(1), weight, self.kernels, graph, scatters)
        return out if x.dim() == 2 else out.view(graph.num_dst, *x.shape[1:])

    def attend(self, graph: Graph, inputs: Attention) -> tuple[Tensor, Tensor]:
        of_src, of_dst, value = inputs.key, inputs.query, inputs.value
        if inputs.att is not None:
            of_src = (value * inputs.att).sum(-1)
        if of_dst is None:
            of_dst = value.new_zeros((graph.num_dst, value.size(1)))
        elif inputs.query_att is not None:
            of_dst = (of_dst * inputs.query_att).sum(-1)
        assert of_src is not None
        weights = _GatWeights.apply(
            of_src.contiguous(), of_dst.contiguous(), inputs.constant, self.kernels, graph
        )
        return self.aggregate(
            graph, Messages(value, after_dropout(weights, inputs)), "sum"
        ), weights


class _WeightedSum(torch.autograd.Function):
    """Of [N, H, D] rows under [E, H] weights, or of [N, F] rows under [E, 1] or none."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, kernels: Any, graph: Graph, scatters: bool
    ) -> Tensor:
        ctx.call = (kernels, graph.reversed(), scatters)
        ctx.save_for_backward(weight, x if ctx.needs_input_grad[1] else None)
        return _sum_and_dots(kernels, graph, scatters, x, weight, None)[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad = with_memory(grad)
        kernels, reverse, scatters = ctx.call
        gradients = _sum_and_dots(kernels, reverse, scatters, grad, *ctx.saved_tensors)
        return *gradients, None, None, None


def _sum_and_dots(
    kernels: Any,
    graph: Graph,
    scatters: bool,
    x: Tensor,
    weight: Tensor | None,
    x_dst: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    """The weighted sum and, with `x_dst`, the dots of the edges' ends from the same pass."""
    out = (x.new_zeros if scatters else x.new_empty)((graph.num_dst, *x.shape[1:]))
    dots = None if x_dst is None or weight is None else weight.new_zeros(weight.shape)
    if out.numel():
        operands = (x, weight, out, x_dst, dots, current_stream(graph.device))
        if scatters:
            kernels.scatter_edges(*graph._edge_list(), *operands)
        else:
            kernels.reduce_rows(graph._rows().address, *operands)
    return out, dots


class _GatWeights(torch.autograd.Function):
    """The softmax of LeakyReLU(of_src[src] + of_dst[dst]), from contiguous [N, H] scores."""

    @staticmethod
    def forward(
        ctx: Any, of_src: Tensor, of_dst: Tensor, slope: float, kernels: Any, graph: Graph
    ) -> Tensor:
        weights = of_src.new_empty((graph.num_edges, of_src.size(1)))
        stream = current_stream(graph.device)
        kernels.gat_weights(*graph._edge_list(), of_src, of_dst, slope, weights, stream)
        ctx.call = (slope, kernels, graph)
        ctx.save_for_backward(of_src, of_dst, weights)
        return weights

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad = with_memory(grad)
        (slope, kernels, graph), (of_src, of_dst, weights) = ctx.call, ctx.saved_tensors
        gradients = torch.zeros_like(of_src), torch.zeros_like(of_dst)
        kernels.gat_weights_backward(
            *graph._edge_list(),
            of_src,
            of_dst,
            slope,
            weights,
            grad.contiguous(),
            *gradients,
            current_stream(graph.device),
        )
        return *gradients, None, None, None
