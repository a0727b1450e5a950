"""TC-GNN's method: SpMM and SDDMM over packed tiles, on tensor cores in tf32."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from edgefuse.backends.arguments import Attention, Messages, Norm
from edgefuse.backends.baselines.methods.base import FUSED, MethodBackend, after_dropout, fp32_scope
from edgefuse.backends.formulas import node_scales
from edgefuse.backends.spmm import SUMS, SpmmBackend
from edgefuse.context import current_stream, with_memory
from edgefuse.graph import Graph
from edgefuse.graph.tiles import cut_windows, tile_edges_of, tiles_of
from edgefuse.native.kernels import EDGE_SOFTMAX, EDGE_SOFTMAX_BACKWARD, Kernel
from edgefuse.native.loader import guarded

_TILE_SHAPE = (16, 32)
_SEGMENT_TILES = 16
"""A longer window is shared between blocks, so that a hub does not outlast the launch."""


class TcgnnBackend(MethodBackend, SpmmBackend):
    name = family = "tcgnn"
    description = "our kernels for TC-GNN's method: packed tiles on tensor cores, in tf32"
    scope = fp32_scope(SUMS | {"edge_dot": (), "dot": ("bias", "dropout", "return_weights")})
    caveats = frozenset({"atomics", "spreads_nan", "synchronises", "tf32"})

    def spmm(self, graph: Graph, x: Tensor, weight: Tensor | None, norm: Norm) -> Tensor:
        plan = _plan(graph)
        out = (x.new_zeros if plan.splits_windows else x.new_empty)((graph.num_dst, x.size(1)))
        entries = () if weight is None else tile_edges_of(graph, *_TILE_SHAPE)
        scales = node_scales(graph, norm)
        self.kernels.spmm(
            [*plan.arrays, *entries], x, weight, *scales, out, current_stream(graph.device)
        )
        return out

    def sddmm(self, graph: Graph, x_src: Tensor, x_dst: Tensor) -> Tensor:
        arrays = [*_plan(graph).arrays, *tile_edges_of(graph, *_TILE_SHAPE)]
        # Zeros, because hidden edges are in no tile.
        out = x_src.new_zeros(graph.num_edges)
        self.kernels.sddmm(arrays, x_src, x_dst, out, current_stream(graph.device))
        return out

    def attend(self, graph: Graph, inputs: Attention) -> tuple[Tensor, Tensor]:
        assert inputs.query is not None
        assert inputs.key is not None
        scores = self.edge_dot(graph, inputs.key, inputs.query) * inputs.constant
        if inputs.bias is not None:
            scores = scores + inputs.bias
        weights = _EdgeSoftmax.apply(scores, graph)
        messages = Messages(inputs.value, after_dropout(weights, inputs))
        return self.aggregate(graph, messages, "sum"), weights


def _run(kernel: Kernel, graph: Graph, *inputs: Tensor) -> Tensor:
    return guarded(FUSED.bind(kernel, graph, inputs[0], ()), *inputs)


class _EdgeSoftmax(torch.autograd.Function):
    """The step between the two products is no matrix product, so the row kernels take it."""

    @staticmethod
    def forward(ctx: Any, scores: Tensor, graph: Graph) -> Tensor:
        weights = _run(EDGE_SOFTMAX, graph, scores)
        ctx.graph = graph
        ctx.save_for_backward(weights)
        return weights

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        grad = with_memory(grad)
        (weights,) = ctx.saved_tensors
        return _run(EDGE_SOFTMAX_BACKWARD, ctx.graph, weights, grad), None


class _Plan(NamedTuple):
    arrays: list[Tensor]
    """Segments, columns and bitmaps: see `Tiles` in csrc/methods/calls.h."""
    splits_windows: bool


def _plan(graph: Graph) -> _Plan:
    def build() -> _Plan:
        tiles = tiles_of(graph, *_TILE_SHAPE)
        offsets = tiles.offsets.long()
        counts, window, index = cut_windows(offsets, _SEGMENT_TILES)
        begin = offsets[window] + index * _SEGMENT_TILES
        end = torch.minimum(begin + _SEGMENT_TILES, offsets[window + 1])
        slot = torch.where(counts[window] > 1, index, -1)
        segments = torch.stack([window, begin, end, slot], dim=1).int()
        return _Plan([segments, tiles.columns, tiles.bitmaps], len(window) > len(counts))

    return graph.derived(_Plan, build)
