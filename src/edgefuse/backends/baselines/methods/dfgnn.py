"""DF-GNN's method: dot attention in one kernel that scores by edge and then reduces by row."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from edgefuse.backends.arguments import Attention
from edgefuse.backends.baselines.methods.base import MethodBackend, fp32_scope
from edgefuse.context import current_stream, with_memory
from edgefuse.graph import Graph


class DfgnnBackend(MethodBackend):
    name = family = "dfgnn"
    description = "our kernels for DF-GNN's method: scores by edge into shared memory, sums by row"
    scope = fp32_scope({"dot": ("dropout",)})

    def attend(self, graph: Graph, inputs: Attention) -> tuple[Tensor, None]:
        rows = (inputs.query, inputs.key, inputs.value)
        options = (inputs.constant, inputs.seed, inputs.dropout)
        trains = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in rows)
        return _BlockAttention.apply(*rows, options, trains, self.kernels, graph), None


class _BlockAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        options: tuple[float, Tensor | None, float],
        keeps_scores: bool,
        kernels: Any,
        graph: Graph,
    ) -> Tensor:
        heads = value.size(1)
        out = query.new_empty(query.shape)
        stats = query.new_empty((graph.num_dst, heads, 2))
        scores = query.new_empty((graph.num_edges, heads)) if keeps_scores else None
        inputs, results = (query, key, value), (out, stats, scores)
        stream = current_stream(graph.device)
        kernels.forward(graph._rows().address, *inputs, *options, *results, stream)
        ctx.call = (options, kernels, graph)
        ctx.save_for_backward(*inputs, *results)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad = with_memory(grad)
        options, kernels, graph = ctx.call
        inputs, results = ctx.saved_tensors[:3], ctx.saved_tensors[3:]
        gradients = [x.new_empty(x.shape) for x in inputs]
        forward_call = (graph._rows().address, *inputs, *options, *results)
        by_src, stream = graph.reversed()._rows().address, current_stream(graph.device)
        kernels.backward(*forward_call, by_src, grad, *gradients, stream)
        return *gradients, None, None, None, None
