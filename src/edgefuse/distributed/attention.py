"""Attention on a part: online softmax over local and remote edges, merged by log-sum-exp."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from edgefuse.backends import Backend, KernelBackend
from edgefuse.backends.arguments import ATTENTION_TENSORS, Attention
from edgefuse.context import with_memory
from edgefuse.distributed.edges import SplitEdges
from edgefuse.distributed.halo import Transfer
from edgefuse.ops.attention import attend_checked
from edgefuse.ops.edge_primitives import Unfused, differentiable_gradients

_QUERY, _KEY, _VALUE = map(Attention._fields.index, ("query", "key", "value"))
_GOLDEN_RATIO = 0x9E3779B97F4A7C15


def attend(
    edges: SplitEdges, backend: Backend | KernelBackend, inputs: Attention, return_weights: bool
) -> tuple[Tensor, Tensor | None]:
    # Edges are numbered from 0 on every rank, so ranks with one seed would drop the same ones.
    inputs = _with_own_mask(inputs, 2 * edges.part.rank)
    per_edge = (inputs.attr, inputs.edge_score, inputs.bias)
    is_bare = not return_weights and all(tensor is None for tensor in per_edge)
    if is_bare and isinstance(backend, KernelBackend):
        return _Overlapped.apply(edges, backend, *inputs), None
    return attend_checked(backend, edges.joined(), _with_halo(edges, inputs), return_weights)


class _Overlapped(torch.autograd.Function):
    """Given the merged result and statistics, each half's backward kernel is exact on its own."""

    @staticmethod
    def forward(ctx: Any, edges: SplitEdges, backend: KernelBackend, *fields: Any) -> Tensor:
        inputs, halo, boundary = Attention(*fields), edges.halo, edges.boundary
        arriving = [
            None if rows is None else Transfer(halo.route, halo.pick(rows))
            for rows in (inputs.key, inputs.value)
        ]
        out, stats, _ = backend.attention(edges.local, inputs, False)
        key, value = (None if transfer is None else transfer.wait() for transfer in arriving)
        remote = backend.attention(edges.remote, _remote(edges, inputs, key, value), False)
        local = out.index_select(0, boundary), stats.index_select(0, boundary)
        for whole, merged in zip((out, stats), _merge(local, remote[:2]), strict=True):
            whole.index_copy_(0, boundary, merged)

        ctx.edges, ctx.backend, ctx.options = edges, backend, fields[ATTENTION_TENSORS + 1 :]
        ctx.save_for_backward(*fields[: ATTENTION_TENSORS + 1], key, value, out, stats)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad = with_memory(grad)
        *tensors, key, value, out, stats = ctx.saved_tensors
        edges, backend, inputs = ctx.edges, ctx.backend, Attention(*tensors, *ctx.options)
        wanted = ctx.needs_input_grad[2 : 2 + ATTENTION_TENSORS]
        if torch.is_grad_enabled():
            grads = _differentiable_backward(edges, backend, inputs, wanted, grad)
        else:
            halo = (key, value)
            grads = _backward(edges, backend, inputs, halo, (out, stats, grad), wanted)
        return (None, None, *grads, *[None] * (len(inputs) - ATTENTION_TENSORS))


def _backward(
    edges: SplitEdges,
    backend: KernelBackend,
    inputs: Attention,
    halo_rows: tuple[Tensor | None, Tensor],
    results: tuple[Tensor, Tensor, Tensor],
    wanted: Sequence[bool],
) -> Sequence[Tensor | None]:
    """The remote edges go first, so that sending the halo's gradients overlaps the local ones."""
    out, stats, grad = (tensor.index_select(0, edges.boundary) for tensor in results)
    remote = backend.attention_backward(
        edges.remote, _remote(edges, inputs, *halo_rows), out, stats, grad, None, wanted
    )
    returning = {
        field: Transfer(edges.halo.route.reversed(), rows)
        for field in (_KEY, _VALUE)
        if (rows := remote[field]) is not None
    }
    grads = backend.attention_backward(edges.local, inputs, *results, None, wanted)
    for field, (total, share) in enumerate(zip(grads, remote, strict=True)):
        if total is None or share is None:
            continue
        if field == _QUERY:
            total.index_add_(0, edges.boundary, share)  # no row is listed twice
        else:
            total.add_(edges.halo.add_up(returning[field].wait()) if field in returning else share)
    return grads


def _differentiable_backward(
    edges: SplitEdges,
    backend: KernelBackend,
    inputs: Attention,
    wanted: Sequence[bool],
    grad: Tensor,
) -> Sequence[Tensor | None]:
    if inputs.seed is not None:
        raise NotImplementedError(
            "attention with dropout has no second derivative on a partitioned graph"
        )

    def formula(*tensors: Any) -> Sequence[Tensor]:
        joined = _with_halo(edges, Attention(*tensors, *inputs[ATTENTION_TENSORS:]))
        return Unfused(backend).attend(edges.joined(), joined)[:1]

    return differentiable_gradients(formula, inputs[:ATTENTION_TENSORS], wanted, [grad])


def _merge(*halves: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """Two results with their (max, 1 / sum) statistics, as one. See csrc/common/softmax.h."""
    stats = torch.stack([each for _, each in halves])
    maxima, inverse_sums = stats[..., :1], stats[..., 1:]
    highest = maxima.amax(0)
    sums = torch.where(inverse_sums == 0, 0, (maxima - highest).exp() / inverse_sums)
    inverse_total = sums.sum(0).reciprocal()
    # A half whose scores are all -infinity is 0 / 0 by itself, and counts for nothing.
    first, second = (
        out.masked_fill(inverse_sum.isinf(), 0)
        for (out, _), inverse_sum in zip(halves, inverse_sums, strict=True)
    )
    shares = sums * inverse_total
    merged = (first * shares[0]).addcmul_(second, shares[1])
    return merged.to(first.dtype), torch.cat([highest, inverse_total], dim=-1)


def _remote(edges: SplitEdges, inputs: Attention, key: Tensor | None, value: Any) -> Attention:
    query = None if inputs.query is None else inputs.query.index_select(0, edges.boundary)
    return _with_own_mask(inputs._replace(query=query, key=key, value=value), 1)


def _with_halo(edges: SplitEdges, inputs: Attention) -> Attention:
    key = None if inputs.key is None else edges.halo.append_to(inputs.key)
    return inputs._replace(key=key, value=edges.halo.append_to(inputs.value))


def _with_own_mask(inputs: Attention, stream: int) -> Attention:
    if inputs.seed is None:
        return inputs
    return inputs._replace(seed=(inputs.seed + stream * _GOLDEN_RATIO % 2**62) % 2**62)
