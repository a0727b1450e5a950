"""The tensor that the user's code holds in the place of a pending value."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from edgefuse.compiler.trace.values import Value

_PROPERTIES = (
    *("shape", "dtype", "device", "ndim", "layout", "requires_grad"),
    *("is_cuda", "is_cpu", "is_meta", "is_sparse", "is_nested"),
)
METADATA = frozenset(
    [
        *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
        *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_floating_point),
        *(Tensor.is_complex, Tensor.element_size, torch.numel, torch.is_floating_point),
    ]
)
"""The calls that need no data."""
_LEAVES = frozenset([Tensor, torch.nn.Parameter, int, float, bool, type(None)])
"""Frequent arguments, which hold no deferred tensor."""


class Deferred(Tensor):
    """It has a shape and a dtype, and no data. Once computed, this object is a plain tensor.

    The recorder sees its uses first. These methods are for those that pass the recorder by.
    """

    _value: Value

    # PyG asks for these all the time. Here they are answered without the recorder's round trip.
    def dim(self) -> int:
        return len(self._value.shape)

    def size(self, dim: Any = None) -> Any:
        shape = self._value.shape
        if type(dim) is int and -len(shape) <= dim < len(shape):
            return shape[dim]
        return torch.Size(shape) if dim is None else super().size(dim)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in METADATA:
            with torch._C.DisableTorchFunction():
                return func(*args, **(kwargs or {}))
        return func(*computed(args), **computed(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return op(*computed(args, is_captured=True), **computed(kwargs or {}, is_captured=True))


def pending_value(tensor: Any) -> Value | None:
    return tensor._value if type(tensor) is Deferred and tensor._value.tensor is None else None


def pending_values(arguments: Iterable[Any]) -> list[Value]:
    found = []
    for each in arguments:
        kind = type(each)
        if kind is Deferred:
            if each._value.tensor is None:
                found.append(each._value)
        elif kind not in _LEAVES and issubclass(kind, (list, tuple)):
            found += pending_values(each)
    return found


def computed(arguments: Any, is_captured: bool = False) -> Any:
    """`arguments`, with a real tensor for each deferred one."""

    def real(handle: Deferred) -> Tensor | None:
        value = handle._value
        if value.tensor is None:
            value.owner.compute([value], is_captured)
        return value.tensor

    return replace_handles(arguments, real)


def replace_handles(arguments: Any, replace: Callable[[Deferred], Any]) -> Any:
    """A container in which nothing changes stays the same object."""
    kind = type(arguments)
    if kind is Deferred:
        return replace(arguments)
    if not issubclass(kind, (tuple, list, dict)):
        return arguments
    is_dict, items, has_changed = issubclass(kind, dict), [], False
    for each in arguments.values() if is_dict else arguments:
        items.append(each if type(each) in _LEAVES else replace_handles(each, replace))
        has_changed |= items[-1] is not each
    if not has_changed:
        return arguments
    return dict(zip(arguments, items, strict=True)) if is_dict else kind(items)


def tensors_in(*arguments: Any) -> list[Tensor]:
    found, waiting = [], list(arguments)
    for each in waiting:
        kind = type(each)
        if issubclass(kind, Tensor):
            found.append(each)
        elif issubclass(kind, (list, tuple)):
            waiting += each
        elif issubclass(kind, dict):
            waiting += each.values()
    return found
