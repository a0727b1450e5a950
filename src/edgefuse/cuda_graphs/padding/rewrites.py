"""Operations that are traced as others, for which there is a rule."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp import core_aten_decompositions, decomposition_table

from edgefuse.cuda_graphs.padding.rules import has_rule
from edgefuse.cuda_graphs.padding.tape import flat

aten = torch.ops.aten
Once = Callable[[Any, Tensor, Callable[[], Any]], Any]
"""Given a purpose, a tensor and a function, it calls that once for the tensor's contents."""
_decompositions = functools.cache(core_aten_decompositions)


def rewritten(op: Any, args: Any, kwargs: Any, once: Once) -> Any:
    """The result, or NotImplemented if `op` goes on the tape as it is."""
    if op in _SIZED_BY_CONTENTS:
        return _SIZED_BY_CONTENTS[op](once, *args, **kwargs)
    if op._can_decompose():  # autograd has done so, unless this is inference mode
        return op.decompose(*args, **kwargs)
    if (op in _SIMPLER or not has_rule(op)) and any(map(_varies, flat([*args, *kwargs.values()]))):
        if isinstance(kwargs.get("out"), Tensor):
            return _into_out(op, *args, **kwargs)
        rewrite = _SIMPLER.get(op) or _decompositions().get(op) or decomposition_table.get(op)
        return rewrite(*args, **kwargs) if rewrite else NotImplemented
    return NotImplemented


def _into_out(op: Any, *args: Any, out: Tensor, **kwargs: Any) -> Any:
    result = op.overloadpacket(*args, **kwargs)
    return out.copy_(result) if result.shape == out.shape else NotImplemented


def _varies(item: Any) -> bool:
    sizes = item.shape if isinstance(item, Tensor) else (item,)
    return any(isinstance(size, torch.SymInt | torch.SymFloat) for size in sizes)


def _nonzero(once: Once, x: Tensor) -> Tensor:
    count = once(_nonzero, x, lambda: torch.count_nonzero(x).item())
    return aten.nonzero_static(x, size=count)


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _as_ids(once: Once, x: Tensor, indices: Sequence[Tensor | None]) -> list[Tensor | None]:
    found: list[Tensor | None] = []
    for index in indices:
        if index is None or not _is_mask(index):
            found.append(index)
            continue
        if index.shape != x.shape[len(found) : len(found) + index.dim()]:
            raise IndexError(f"a mask of shape {index.shape} does not match {x.shape}")
        found += once(_as_ids, index, functools.partial(_nonzero, once, index)).unbind(1)
    return found


def _index(once: Once, x: Tensor, indices: Sequence[Tensor | None]) -> Any:
    if not any(map(_is_mask, indices)):
        return NotImplemented
    return aten.index(x, _as_ids(once, x, indices))


def _index_put(
    op: Any, once: Once, x: Tensor, indices: Sequence[Any], values: Tensor, *rest: Any
) -> Any:
    if not any(map(_is_mask, indices)):
        return NotImplemented
    if len(indices) == 1 and values.dim() == 0 and not any(rest[:1]):  # it needs no count
        mask = indices[0].bool()[(..., *[None] * (x.dim() - indices[0].dim()))]
        filled = torch.where(mask, values, x)
        return filled if op is aten.index_put.default else x.copy_(filled)
    return op(x, _as_ids(once, x, indices), values, *rest)


def _masked_select(once: Once, x: Tensor, mask: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    return _index(once, x, [mask])


def _repeat_interleave(_: Once, repeats: Tensor, output_size: Any = None) -> Tensor:
    ends = repeats.cumsum(0)
    total = repeats.sum().item() if output_size is None else output_size
    positions = torch.arange(total, device=repeats.device)
    return torch.searchsorted(ends, positions, right=True, out_int32=repeats.dtype == torch.int32)


def _bincount(_: Once, ids: Tensor, weights: Tensor | None = None, minlength: Any = 0) -> Tensor:
    length = torch.sym_max(ids.max().item() + 1, minlength) if ids.numel() else minlength
    if weights is None:
        weights = torch.ones_like(ids, dtype=torch.int64)
    elif weights.dtype != torch.float32:
        weights = weights.double()
    return weights.new_zeros(length).index_add_(0, ids.long(), weights)


_SIZED_BY_CONTENTS: dict[Any, Callable[..., Any]] = {
    aten.nonzero.default: _nonzero,
    aten.index.Tensor: _index,
    aten.masked_select.default: _masked_select,
    aten.repeat_interleave.Tensor: _repeat_interleave,
    aten.bincount.default: _bincount,
    **{
        op.default: functools.partial(_index_put, op.default)
        for op in (aten.index_put, aten.index_put_, aten._index_put_impl_)
    },
}


def _bounds(size: Any, start: Any, end: Any) -> tuple[Any, Any]:
    """Between 0 and `size`. Each comparison becomes a guard."""

    def inside(bound: Any) -> Any:
        if bound < 0:
            return bound + size if bound + size >= 0 else 0
        return bound if bound <= size else size

    start = 0 if start is None else inside(start)
    end = size if end is None or (type(end) is int and end >= 2**62) else inside(end)
    return start, end if end >= start else start


def _are_same(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return list(map(str, first)) == list(map(str, second))


def _slice(x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> Any:
    bounds = _bounds(x.shape[dim], start, end)
    return NotImplemented if _are_same(bounds, (start, end)) else aten.slice(x, dim, *bounds, step)


def _slice_scatter(
    x: Tensor, source: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1
) -> Any:
    bounds = _bounds(x.shape[dim], start, end)
    if _are_same(bounds, (start, end)):
        return NotImplemented
    return aten.slice_scatter(x, source, dim, *bounds, step)


def _select(x: Tensor, dim: int, index: Any) -> Any:
    if not -x.shape[dim] <= index < x.shape[dim]:
        raise IndexError(f"index {index} is out of range for a size of {x.shape[dim]}")
    if type(index) is int and (index >= 0 or not _varies(x.shape[dim])):
        return NotImplemented
    return x.narrow(dim, index + x.shape[dim] if index < 0 else index, 1).squeeze(dim)


def _slice_backward(grad: Tensor, shape: Sequence[Any], dim: int, *bounds: Any) -> Tensor:
    return aten.slice_scatter(grad.new_zeros(shape), grad, dim, *bounds)


def _select_backward(grad: Tensor, shape: Sequence[Any], dim: int, index: Any) -> Tensor:
    index = index + shape[dim] if index < 0 else index
    return _slice_backward(grad.unsqueeze(dim), shape, dim, index, index + 1)


def _split(x: Tensor, sizes: Sequence[Any], dim: int = 0) -> list[Tensor]:
    if sum(sizes) != x.shape[dim]:
        raise RuntimeError(f"sizes {sizes} do not add up to {x.shape[dim]}")
    return [x.narrow(dim, sum(sizes[:k]), size) for k, size in enumerate(sizes)]


def _pad(x: Tensor, widths: Sequence[Any], value: Any = 0) -> Any:
    sides = {-1 - k: pair for k, pair in enumerate(zip(widths[::2], widths[1::2], strict=True))}
    if not any(_varies(size) for dim, pair in sides.items() for size in (*pair, x.shape[dim])):
        return NotImplemented
    for dim, (before, after) in sides.items():
        shape, parts = list(x.shape), []
        for width in (before, after):
            shape[dim] = max(width, 0)
            parts.append(x.new_full(shape, value))
        kept = x.narrow(dim, -min(before, 0), x.shape[dim] + min(before, 0) + min(after, 0))
        x = torch.cat([parts[0], kept, parts[1]], dim)
    return x


def _repeat(x: Tensor, repeats: Sequence[Any]) -> Tensor:
    shape = [1] * (len(repeats) - x.dim()) + list(x.shape)
    pairs = list(zip(repeats, shape, strict=True))
    copies = x.reshape([n for size in shape for n in (1, size)]).expand(list(flat(pairs)))
    return copies.clone(memory_format=torch.contiguous_format).view([a * b for a, b in pairs])


def _randperm(count: Any, dtype: torch.dtype = torch.int64, **where: Any) -> Tensor:
    return torch.rand(count, dtype=torch.float64, **where).argsort().to(dtype)


def _gru_cell(
    of_input: Tensor, of_state: Tensor, state: Tensor, *biases: Tensor | None
) -> tuple[Tensor, Tensor]:
    """On a GPU it is one operation, which has no fake form."""
    if biases and biases[0] is not None and biases[1] is not None:
        of_input, of_state = of_input + biases[0], of_state + biases[1]
    inputs, states = of_input.chunk(3, 1), of_state.chunk(3, 1)
    reset, update = ((inputs[k] + states[k]).sigmoid() for k in range(2))
    new = (inputs[2] + reset * states[2]).tanh()
    return new + update * (state - new), torch.cat([reset, update, new, state, states[2]], 1)


def _gru_cell_backward(grad: Tensor, saved: Tensor, has_bias: bool) -> tuple[Tensor | None, ...]:
    reset, update, new, state, candidate = saved.chunk(5, 1)
    of_new = aten.tanh_backward(grad * (1 - update), new)
    of_reset = aten.sigmoid_backward(of_new * candidate, reset)
    of_update = aten.sigmoid_backward(grad * (state - new), update)
    gates = [torch.cat([of_reset, of_update, last], 1) for last in (of_new, of_new * reset)]
    return *gates, grad * update, *(each.sum(0) if has_bias else None for each in gates)


_SIMPLER: dict[Any, Callable[..., Any]] = {
    aten.slice.Tensor: _slice,
    aten.slice_scatter.default: _slice_scatter,
    aten.slice_backward.default: _slice_backward,
    aten.select.int: _select,
    aten.select_backward.default: _select_backward,
    aten.split_with_sizes.default: _split,
    aten.constant_pad_nd.default: _pad,
    aten.repeat.default: _repeat,
    aten.randperm.default: _randperm,
    aten._thnn_fused_gru_cell.default: _gru_cell,
    aten._thnn_fused_gru_cell_backward.default: _gru_cell_backward,
}
