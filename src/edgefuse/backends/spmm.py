"""The base of backends that multiply a sparse matrix by a dense one."""

from typing import Any

import torch
from torch import Tensor

from edgefuse.backends.arguments import Messages, Norm
from edgefuse.backends.base import Backend, Scope, outside_compiler
from edgefuse.backends.formulas import edge_values, zero_hidden
from edgefuse.context import is_tracing, with_memory
from edgefuse.graph import Graph

SUMS = {"aggregate": ("sum", "edge_weight", "norm")}
"""The operations of a `Scope` that `spmm` alone provides."""


class SpmmBackend(Backend):
    """Weighted sums with their gradients, to any order, from a subclass's `spmm`.

    The three products run outside autograd. They get contiguous matrices, and never a graph or a
    matrix that is empty. Weights are contiguous, at least fp32, and in the caller's edge order;
    those of hidden edges must be ignored, whatever they hold.
    """

    scope = Scope(SUMS)

    def spmm(self, graph: Graph, x: Tensor, weight: Tensor | None, norm: Norm) -> Tensor:
        """[num_src, F] -> [num_dst, F], in x's dtype."""
        raise NotImplementedError

    def spmm_transposed(self, graph: Graph, x: Tensor, weight: Tensor | None, norm: Norm) -> Tensor:
        """[num_dst, F] -> [num_src, F]. The graph and the norm are those of the forward pass."""
        return self.spmm(graph.reversed(), x, weight, Norm(*norm[::-1]))

    def sddmm(self, graph: Graph, x_src: Tensor, x_dst: Tensor) -> Tensor:
        """The [E] dot products of the edges' ends, in at least fp32; any value for hidden edges."""
        sources, destinations = graph.endpoints()
        wide = _at_least_fp32(x_src.dtype)
        rows = x_src.index_select(0, sources).to(wide)
        return rows.mul_(x_dst.index_select(0, destinations)).sum(-1)

    def aggregate(self, graph: Graph, messages: Messages, reduce: str) -> Tensor:
        if is_tracing():
            return outside_compiler(self.aggregate)(graph, messages, reduce)
        x, weight, _, _, norm = messages
        if weight is not None and weight.dim() == 2 and x.size(1):
            by_head = zip(x.unbind(1), weight.unbind(1), strict=True)
            heads = [_Spmm.apply(*pair, self, graph, norm, False) for pair in by_head]
            return torch.stack(heads, dim=1)
        out = _Spmm.apply(x.flatten(1), weight, self, graph, norm, False)
        return out if x.dim() == 2 else out.view(graph.num_dst, *x.shape[1:])

    def edge_dot(self, graph: Graph, x_src: Tensor, x_dst: Tensor) -> Tensor:
        if is_tracing():
            return outside_compiler(self.edge_dot)(graph, x_src, x_dst)
        if x_src.dim() == 2:
            return _Sddmm.apply(x_src, x_dst, self, graph)
        by_head = zip(x_src.unbind(1), x_dst.unbind(1), strict=True)
        heads = [_Sddmm.apply(*pair, self, graph) for pair in by_head]
        return torch.stack(heads, dim=1) if heads else x_src.new_zeros((graph.num_edges, 0))


class _Spmm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        backend: SpmmBackend,
        graph: Graph,
        norm: Norm,
        transposed: bool,
    ) -> Tensor:
        ctx.call = (backend, graph, norm, transposed)
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        if not graph.num_edges or not x.numel():
            return x.new_zeros((graph.num_src if transposed else graph.num_dst, x.size(1)))
        product = backend.spmm_transposed if transposed else backend.spmm
        return product(graph, x.contiguous(), None if weight is None else weight.contiguous(), norm)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad = with_memory(grad)
        backend, graph, norm, transposed = ctx.call
        x, weight = ctx.saved_tensors
        grad_x = grad_weight = None
        if ctx.needs_input_grad[0]:
            grad_x = _Spmm.apply(grad, weight, backend, graph, norm, not transposed)
        if ctx.needs_input_grad[1]:
            grad_weight = _Sddmm.apply(*((grad, x) if transposed else (x, grad)), backend, graph)
            if any(norm):
                grad_weight = grad_weight * edge_values(graph, None, norm, grad_weight.dtype)
        return grad_x, grad_weight, None, None, None, None


class _Sddmm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x_src: Tensor, x_dst: Tensor, backend: SpmmBackend, graph: Graph
    ) -> Tensor:
        ctx.call = (backend, graph)
        ctx.save_for_backward(x_src, x_dst)
        if not graph.num_edges or not x_src.numel():
            return x_src.new_zeros(graph.num_edges, dtype=_at_least_fp32(x_src.dtype))
        return zero_hidden(graph, backend.sddmm(graph, x_src.contiguous(), x_dst.contiguous()))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad = with_memory(grad)
        backend, graph = ctx.call
        (x_src, x_dst), (of_src, of_dst) = ctx.saved_tensors, ctx.needs_input_grad[:2]
        return (
            _Spmm.apply(x_dst, grad, backend, graph, Norm(), True) if of_src else None,
            _Spmm.apply(x_src, grad, backend, graph, Norm(), False) if of_dst else None,
            None,
            None,
        )


def _at_least_fp32(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)
