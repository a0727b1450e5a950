"""Dot attention and its autograd. The backward pass recomputes the weights, once by destination
for the queries and once by source for the keys and values, so it needs no atomics."""

import math
from typing import Any

import torch
from torch import Tensor

from edgefuse.backends.base import BackendError
from edgefuse.backends.tiles.kernels import attention as kernels
from edgefuse.backends.tiles.launch import TilePass
from edgefuse.context import with_memory
from edgefuse.graph import Graph

LOG2_E = math.log2(math.e)
STATISTICS_ROWS, STATISTICS_BLOCK = 64, 32


def dot_attention(
    graph: Graph, query: Tensor, key: Tensor, value: Tensor, scale: float, height: int | None
) -> Tensor:
    if scale <= 0:  # the kernels take the maximum before they scale
        query, scale = (-query, -scale) if scale else (query * 0, 1.0)
    return _DotAttention.apply(query, key, value, graph, scale, height)


class _DotAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        graph: Graph,
        scale: float,
        height: int | None,
    ) -> Tensor:
        ctx.call = (graph, scale, height)
        if not graph.num_edges or not value.numel():
            out, lse = torch.zeros_like(query), None
        else:
            out, lse = _attend(graph, (query, key, value), scale, height)
        ctx.save_for_backward(query, key, value, out, lse)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad = with_memory(grad)
        if torch.is_grad_enabled():
            raise BackendError(
                "backend 'triton_block_sparse' cannot run dot: "
                "it has no second derivatives, which create_graph=True asks for"
            )
        graph, scale, height = ctx.call
        query, key, value, out, lse = ctx.saved_tensors
        if lse is None:
            return *map(torch.zeros_like, (query, key, value)), None, None, None

        wanted = ctx.needs_input_grad[0], any(ctx.needs_input_grad[1:3])
        rows = (query, key, value)
        return *_gradients(graph, rows, out, lse, grad, scale, height, *wanted), None, None, None


def _attend(
    graph: Graph, rows: tuple[Tensor, Tensor, Tensor], scale: float, height: int | None
) -> tuple[Tensor, Tensor]:
    """The result and its log-sum-exp, from query, key and value. `scale` is positive."""
    heads, log2_scale = rows[0].size(1), scale * LOG2_E
    with torch.cuda.device_of(rows[0]):
        tiles = TilePass(graph, "attention", rows[0], height)
        out, partial = tiles.new_result()
        lse = partial.new_empty((heads, graph.num_dst))
        partial_lse = partial.new_empty(partial.size(0) * heads)
        results = (out, partial, lse, partial_lse)
        tiles.run(kernels.tile_attention, *_with_strides(*rows), *results, log2_scale, HEADS=heads)
        tiles.merge_softmaxes(*results, log2_scale)
    return out, lse


def _gradients(
    graph: Graph,
    rows: tuple[Tensor, Tensor, Tensor],
    out: Tensor,
    lse: Tensor,
    grad: Tensor,
    scale: float,
    height: int | None,
    of_query: bool,
    of_sources: bool,
) -> tuple[Tensor | None, ...]:
    """Those of query, key and value."""
    num_dst, heads, size = out.shape
    strided, scales = _with_strides(*rows, grad), (scale, scale * LOG2_E)
    statistics = lse.new_empty((heads, num_dst, 2))
    d_query = d_key = d_value = None
    with torch.cuda.device_of(out):
        launch = kernels.softmax_statistics[(-(-num_dst // STATISTICS_ROWS) * heads,)]
        shape = (heads, size, STATISTICS_BLOCK, STATISTICS_ROWS)
        launch(num_dst, out, lse, *strided[-2:], statistics, *shape)
        if of_query:
            tiles = TilePass(graph, "query_gradient", strided[0], height)
            d_query, partial = tiles.new_result()
            arguments = (*strided, statistics, d_query, partial, *scales)
            tiles.run(kernels.tile_query_gradient, *arguments, HEADS=heads)
            tiles.merge_sums(d_query, partial)
            del partial  # before the next pass allocates
        if of_sources:
            tiles = TilePass(graph.reversed(), "key_value_gradients", strided[0], height)
            (d_key, key_partial), (d_value, value_partial) = tiles.new_result(), tiles.new_result()
            results = (d_key, key_partial, d_value, value_partial)
            arguments = (*strided, statistics, num_dst, *results, *scales)
            tiles.run(kernels.tile_key_value_gradients, *arguments, HEADS=heads)
            tiles.merge_sums(d_key, key_partial)
            tiles.merge_sums(d_value, value_partial)
    return d_query, d_key, d_value


def _with_strides(*tensors: Tensor) -> list[Any]:
    """Each tensor and its row stride. Slices of a fused QKV projection are not copied."""
    arguments: list[Any] = []
    for x in tensors:
        rows = x if x.stride()[1:] == (x.size(2), 1) else x.contiguous()
        arguments += [rows, rows.stride(0)]
    return arguments
