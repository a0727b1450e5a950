"""Sends half-precision dot attention on dense graphs to Triton's tile kernels.

Tiles spread a NaN or an infinity to rows that are not its neighbours, and keep less of a huge
score. So each function also returns a flag, on the device, that is set if that may have happened.
The gather kernel is launched behind it, and does the work again only then.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from edgefuse.backends.arguments import Attention
from edgefuse.backends.base import Call
from edgefuse.backends.tiles import TileBackend
from edgefuse.graph import Graph

LARGEST_SCORE = 1024.0
"""Up to here, one fp32 log-sum-exp gives weights well within half precision."""


def takes_attention(graph: Graph, inputs: Attention) -> bool:
    is_bare = inputs.attr is None and inputs.bias is None and inputs.seed is None
    has_work = inputs.value.numel() > 0 and graph.num_edges > 0 and graph.num_dst > 0
    return inputs.kind == "dot" and is_bare and inputs.constant > 0 and has_work


def attention(graph: Graph, inputs: Attention) -> tuple[list[Tensor], Tensor]:
    """The result and the softmax's statistics, and the flag."""
    from edgefuse.backends.tiles.attention import attend

    rows = _rows_of(inputs)
    out, levels = attend(graph, rows, inputs.constant, None)
    has_edges = (graph._rows().inverse_degree > 0)[:, None]
    log_sums = torch.where(has_edges, levels.T * inputs.constant, torch.finfo(levels.dtype).min)
    stats = torch.stack([log_sums, has_edges.expand_as(log_sums)], dim=2)
    return [out, stats], _is_suspect([out], log_sums * has_edges)


def attention_backward(
    graph: Graph, inputs: Attention, out: Tensor, stats: Tensor, grad_out: Tensor
) -> tuple[list[Any], Tensor]:
    """The gradients of query, key and value, and the flag."""
    from edgefuse.backends.tiles.attention import gradients

    rows = _rows_of(inputs)
    highest, inverse_sum = stats.unbind(2)
    log_sums = torch.where(inverse_sum == 0, 0, highest - inverse_sum.log())
    levels = (log_sums / inputs.constant).T.contiguous()
    grads = gradients(graph, rows, out.contiguous(), levels, grad_out, inputs.constant, None)
    return list(grads), _is_suspect(list(grads), log_sums)


def _rows_of(inputs: Attention) -> tuple[Tensor, Tensor, Tensor]:
    assert inputs.query is not None
    assert inputs.key is not None
    return inputs.query, inputs.key, inputs.value


def _is_suspect(rows: list[Any], log_sums: Tensor) -> Tensor:
    """Tiles make every product that gathers do, so a value that is not finite reaches `rows`."""
    is_sound = (
        functools.reduce(torch.add, (x.sum(dtype=torch.float32) for x in rows)).abs() < torch.inf
    )
    return ~(is_sound & (torch.linalg.vector_norm(log_sums, torch.inf) < LARGEST_SCORE))


@functools.cache
def can_run(device: torch.device, dtype: torch.dtype) -> bool:
    """An fp32 product on tiles is six of bf16, and no faster than gathers."""
    tiles, call = TileBackend(), Call("dot", device, dtype)
    return dtype.itemsize == 2 and not (
        tiles.unavailable_reason() or tiles.unsupported_reason(call)
    )
