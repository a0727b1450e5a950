"""The spellings of a gather, a scatter, a fill and a dropout in PyTorch's API.

A parser has the parameters of the function that it reads. It gives None for a use of another kind.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from edgefuse.compiler.trace.deferred import Deferred, pending_value
from edgefuse.compiler.trace.ids import label, labels
from edgefuse.context import is_cuda

_SIZES = frozenset([int, torch.SymInt])


@dataclasses.dataclass(slots=True)
class Gather:
    table: Tensor
    dim: int
    ids: Tensor
    """A vector, or one that is broadcast over the features."""
    wraps: bool = False


@dataclasses.dataclass(slots=True)
class Scatter:
    start: Tensor
    dim: int
    ids: Tensor
    source: Tensor
    reduce: str = "sum"
    include_self: bool = True
    wraps: bool = False


@dataclasses.dataclass(slots=True)
class Fill:
    shape: tuple[Any, ...]
    value: float
    dtype: torch.dtype
    device: torch.device

    def run(self) -> Tensor:
        return torch.full(self.shape, self.value, dtype=self.dtype, device=self.device)


@dataclasses.dataclass(slots=True)
class Dropout:
    x: Tensor
    probability: float
    is_training: bool
    is_in_place: bool


@dataclasses.dataclass(slots=True)
class RepeatedIds:
    """A copy of `ids.expand(shape)`."""

    ids: Tensor
    shape: Sequence[Any]


@dataclasses.dataclass(slots=True)
class Respelled:
    """The same call, in terms that the recorder can follow."""

    func: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def _unpacked(sizes: Any) -> Any:
    return sizes[0] if len(sizes) == 1 and isinstance(sizes[0], (list, tuple)) else sizes


def _is_vector(index: Any) -> bool:
    return (
        isinstance(index, Tensor) and index.dim() == 1 and index.dtype in (torch.int32, torch.int64)
    )


def _is_broadcast(index: Tensor, like: Tensor, dim: int) -> bool:
    """Whether it is a vector along `dim`, expanded to the features of `like`."""
    if index.dtype is not torch.int64 or index.layout is not torch.strided or type(dim) is not int:
        return False
    try:
        return _repeats_along(dim, index.shape, index.stride(), like.shape)
    except TypeError:  # symbolic sizes cannot be keys
        return _repeats_along(dim, *map(labels, (index.shape, index.stride(), like.shape)))


@functools.lru_cache(maxsize=256)
def _repeats_along(dim: int, shape: Any, strides: Any, wanted: Any) -> bool:
    rank = len(shape)
    return (
        rank == len(wanted)
        and -rank <= dim < rank
        and all(
            k == dim % rank or (size == wanted[k] and (strides[k] == 0 or size == 1))
            for k, size in enumerate(shape)
        )
    )


def _unrepeated(index: Tensor) -> Any:
    if type(index) is not Deferred:
        return index
    value = pending_value(index)
    if value is None or value.step.rule != (RepeatedIds,):
        return index
    return value.step.operands[0][0].tensor.expand(value.shape)  # type: ignore[union-attr]


def _is_axis(dim: Any, tensor: Tensor) -> bool:
    return isinstance(dim, int) and -(rank := tensor.dim()) <= dim < rank


def _index_select(input: Tensor, dim: int, index: Tensor) -> Gather | None:
    return Gather(input, dim, index) if _is_vector(index) and _is_axis(dim, input) else None


def _getitem(table: Tensor, key: Any) -> Gather | Respelled | None:
    dim = 0
    if type(key) is tuple:
        parts = [k for k, part in enumerate(key) if part is not ... and not _is_whole(part)]
        if len(parts) > 1 and _is_vector(key[0]) and all(type(key[k]) is slice for k in parts[1:]):
            return Respelled(_slice_then_gather, (table, key[0], key[1:]), {})
        dots = [k for k, part in enumerate(key) if part is ...]
        if len(parts) != 1 or len(dots) > 1 or len(key) - len(dots) > table.dim():
            return None
        (place,) = parts
        dim, key = place - len(key) if dots and dots[0] < place else place, key[place]
    return Gather(table, dim, key, wraps=True) if _is_vector(key) else None


def _slice_then_gather(table: Tensor, ids: Tensor, rest: tuple[Any, ...]) -> Tensor:
    return table[(slice(None), *rest)][ids]


def _is_whole(part: Any) -> bool:
    return type(part) is slice and part.start is None and part.stop is None and part.step is None


def _gather(input: Tensor, dim: int, index: Tensor) -> Gather | None:
    index = _unrepeated(index)
    return Gather(input, dim, index) if _is_broadcast(index, input, dim) else None


def _repeat(ids: Tensor, *repeats: Any) -> RepeatedIds | None:
    repeats = _unpacked(repeats)
    if ids.dtype != torch.int64 or not len(repeats) == ids.dim() > 1:
        return None
    pairs = list(zip(ids.shape, repeats, strict=True))
    if not all(label(size) == 1 or label(count) == 1 for size, count in pairs):
        return None
    shape = [size * count for size, count in pairs]
    return RepeatedIds(ids, shape) if all(size > 0 for size in shape) else None


def _embedding(input: Tensor, weight: Tensor, *args: Any, **options: Any) -> Gather | None:
    names = ("padding_idx", "max_norm", "norm_type", "scale_grad_by_freq", "sparse")
    options |= dict(zip(names, args, strict=False))
    is_plain = options.get("padding_idx") is None and options.get("max_norm") is None
    is_plain = is_plain and not (options.get("scale_grad_by_freq") or options.get("sparse"))
    return (
        Gather(weight, 0, input) if is_plain and _is_vector(input) and weight.dim() == 2 else None
    )


def _scatter_reduce(
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor,
    reduce: str = "sum",
    *,
    include_self: bool = True,
) -> Scatter | None:
    index = _unrepeated(index)
    if _is_broadcast(index, src, dim) and reduce in _REDUCTIONS:
        return Scatter(input, dim, index, src, reduce, include_self)
    return None


def _segment_reduce(
    data: Tensor, reduce: str, *, offsets: Tensor, initial: float | None = None
) -> Respelled | None:
    """Not min and max, whose ties get other gradients here than in a scatter."""
    is_like_a_scatter = (reduce, initial) in (("sum", None), ("sum", 0), ("mean", 0))
    if is_like_a_scatter and _is_vector(offsets) and data.dim() and data.is_floating_point():
        return Respelled(_scatter_by_offsets, (data, reduce, offsets), {})
    return None


def _scatter_by_offsets(data: Tensor, reduce: str, offsets: Tensor) -> Tensor:
    """A first and a last row take the edges that lie outside all segments."""
    edges = torch.arange(data.shape[0], dtype=offsets.dtype, device=offsets.device)
    # A new tensor, since on a GPU Inductor would search a slice from its storage's start.
    ids = torch.searchsorted(offsets.clamp(min=0), edges, right=True)
    index = ids.view(-1, *[1] * (data.dim() - 1)).expand(data.shape)
    start = data.new_zeros(offsets.shape[0] + 1, *data.shape[1:])
    return start.scatter_reduce(0, index, data, reduce, include_self=False)[1:-1].clone()


def _index_reduce(
    input: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    reduce: str = "sum",
    *,
    include_self: bool = True,
) -> Scatter | None:
    if _is_vector(index) and _is_axis(dim, input) and reduce in _REDUCTIONS:
        return Scatter(input, dim, index, source, reduce, include_self)
    return None


def _index_add(
    func: Any, input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Any = 1
) -> Scatter | Respelled | None:
    if type(alpha) not in (int, float):
        return None
    if alpha == 1:
        return _index_reduce(input, dim, index, source)
    if pending_value(source) and source.is_floating_point():
        return Respelled(lambda *args: func(*args, source * alpha), (input, dim, index), {})
    return None


def _index_put(
    input: Tensor, indices: Any, values: Tensor, accumulate: bool = False
) -> Scatter | None:
    if accumulate and len(indices) == 1 and _is_vector(indices[0]):
        return Scatter(input, 0, indices[0], values, wraps=True)
    return None


def _dropout(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Dropout | None:
    return (
        Dropout(input, p, training, inplace) if isinstance(p, int | float) and 0 <= p <= 1 else None
    )


def _fill(
    like: Tensor | None,
    shape: Any,
    value: Any,
    dtype: Any = None,
    device: Any = None,
    requires_grad: bool = False,
) -> Fill | None:
    shape = _unpacked(shape)
    is_sized = _SIZES.issuperset(map(type, shape))
    if requires_grad or not is_sized or type(value) not in (int, float):
        return None
    if like is None:
        if dtype is None and isinstance(value, int):
            return None
        own_dtype, own_device = torch.get_default_dtype(), torch.get_default_device()
    else:
        kind = type(like)
        is_known = kind in (Tensor, Deferred) or kind.__module__.startswith("torch._subclasses")
        if not is_known or like.layout is not torch.strided:
            return None
        own_dtype, own_device = like.dtype, like.device
    device = own_device if device is None else torch.device(device)
    if device.index is None and is_cuda(device):
        device = torch.device("cuda", torch.cuda.current_device())
    return Fill(tuple(shape), value, dtype or own_dtype, device)


def _like(value: float | None) -> Callable[..., Fill | None]:
    def parse(input: Tensor, fill_value: Any = value, **options: Any) -> Fill | None:
        is_dense = type(input) is Deferred or (
            input.layout is torch.strided and input.is_contiguous()
        )
        return _fill(input, [input.shape], fill_value, **options) if is_dense else None

    return parse


def _on_empty(func: Callable[..., Any]) -> Callable[..., Respelled]:
    return lambda like, *args, **options: Respelled(
        func, (torch.empty(0, dtype=like.dtype, device=like.device), *args), options
    )


def _to(tensor: Tensor, other: Any) -> Respelled | None:
    if isinstance(other, Tensor):
        return Respelled(Tensor.to, (tensor, other.device, other.dtype), {})
    return None


def _with_shape_of(func: Callable[..., Any]) -> Callable[..., Respelled]:
    return lambda tensor, other: Respelled(func, (tensor, other.shape), {})


def _functions(name: str) -> list[Any]:
    builtins = torch._C._VariableFunctions  # PyG replaces `torch.index_select`
    found = [getattr(builtins, name), getattr(Tensor, name), getattr(Tensor, f"{name}_", None)]
    return [each for each in found if each]


_REDUCTIONS = ("sum", "mean", "amax", "amin")
_FILLS: dict[Any, Callable[..., Any]] = {
    torch.zeros: lambda *shape, **options: _fill(None, shape, 0.0, **options),
    torch.ones: lambda *shape, **options: _fill(None, shape, 1.0, **options),
    torch.full: lambda size, fill_value, **options: _fill(None, [size], fill_value, **options),
    Tensor.new_zeros: lambda like, *shape, **options: _fill(like, shape, 0, **options),
    Tensor.new_ones: lambda like, *shape, **options: _fill(like, shape, 1, **options),
    Tensor.new_full: lambda like, size, fill_value, **options: _fill(
        like, [size], fill_value, **options
    ),
    torch.zeros_like: _like(0),
    torch.ones_like: _like(1),
    torch.full_like: _like(None),
}
PARSERS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys(_functions("index_select"), _index_select),
    **dict.fromkeys(_functions("gather"), _gather),
    Tensor.__getitem__: _getitem,
    functional.embedding: _embedding,
    **dict.fromkeys(_functions("scatter_add") + _functions("scatter_reduce"), _scatter_reduce),
    **{func: functools.partial(_index_add, func) for func in _functions("index_add")},
    **dict.fromkeys(_functions("index_reduce"), _index_reduce),
    **dict.fromkeys(_functions("index_put"), _index_put),
    torch._segment_reduce: _segment_reduce,
    Tensor.repeat: _repeat,
    functional.dropout: _dropout,
    torch.dropout: lambda input, p, train: _dropout(input, p, train),
    **_FILLS,
    Tensor.new_empty: _on_empty(Tensor.new_empty),
    Tensor.new_tensor: _on_empty(Tensor.new_tensor),
    Tensor.to: _to,
    Tensor.type_as: _to,
    Tensor.expand_as: _with_shape_of(Tensor.expand),
    Tensor.view_as: _with_shape_of(Tensor.view),
    Tensor.reshape_as: _with_shape_of(Tensor.reshape),
}

STARTERS = {
    func
    for func, parser in PARSERS.items()
    if parser
    in (_index_select, _gather, _getitem, _embedding, _repeat, _scatter_reduce, _index_reduce)
} | {*_functions("index_add"), *_FILLS}
"""These may be put off although all their arguments are real."""


def _outer_width(a: Tensor, b: Tensor) -> Any:
    """As in `distances[:, None] - centres`."""
    is_outer = a.dim() == 2 and label(a.shape[1]) == 1 and label(b.shape[0]) != label(a.shape[0])
    return b.shape[-1] if is_outer else 0


WIDTHS: dict[Any, Callable[[Tensor, Tensor], Any]] = {
    functional.linear: lambda x, weight: weight.shape[0],
    **dict.fromkeys((torch.matmul, Tensor.matmul, torch.mm, Tensor.mm), lambda x, w: w.shape[-1]),
    **dict.fromkeys((Tensor.add, Tensor.sub, Tensor.mul, Tensor.div), _outer_width),
}
"""Calls that may make a wide value of a per-edge input, and the width from their two operands."""


def parse(func: Any, args: Any, kwargs: Any) -> Any:
    try:
        return PARSERS[func](*args, **kwargs)
    except TypeError:  # a form that is not ours, or an error that PyTorch will name
        return None
