"""Checks of a graph's ids and sizes, made before any kernel reads through them."""

import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from edgefuse.context import is_tracing
from edgefuse.graph.capture import current_capture

MAX_SIZE = 2**31 - 1
"""Of nodes, and of edges: ids are stored in 32 bits."""


class Bounds(NamedTuple):
    name: str
    values: Tensor
    low: int
    high: int


def check_ids(name: str, ids: Any, dims: int) -> None:
    if not isinstance(ids, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(ids).__name__}")
    if ids.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must be int32 or int64, not {ids.dtype}")
    if ids.dim() != dims or (dims == 2 and ids.size(0) != 2):
        wanted = "[2, num_edges]" if dims == 2 else "one dimension"
        raise ValueError(f"{name} has shape {list(ids.shape)}, but must have {wanted}")
    if type(length := ids.size(-1)) is int and length > MAX_SIZE:
        check_size(f"the length of {name}", length)


def check_size(name: str, size: Any) -> int:
    if not isinstance(size, (int, torch.SymInt)):
        try:
            size = operator.index(size)
        except TypeError:
            raise TypeError(f"{name} must be an integer, not {size!r}") from None
    if not is_tracing() and not 0 <= size <= MAX_SIZE:
        raise ValueError(f"{name} is {size}, outside the allowed range [0, {MAX_SIZE}]")
    return size


def check_bounds(*all_bounds: Bounds) -> int:
    """Raises unless all values are in bounds, with one read-back. Returns the highest value."""
    bounds = [each for each in all_bounds if each.values.numel()]
    if not bounds:
        return -1
    extremes = [torch.aminmax(each.values) for each in bounds]
    if (capture := current_capture(bounds[0].values.device)) is not None:
        capture.asserted += bounds
        for each, (lowest, highest) in zip(bounds, extremes, strict=True):
            torch._assert_async((lowest >= each.low) & (highest <= each.high), _complaint(each))
        return -1
    found = torch.stack([value for pair in extremes for value in pair]).tolist()
    for each, least, most in zip(bounds, found[::2], found[1::2], strict=True):
        if least < each.low or most > each.high:
            raise ValueError(_complaint(each, least if least < each.low else most))
    return max(found)


def _complaint(bounds: Bounds, value: int | str = "a value") -> str:
    if bounds.high < bounds.low:
        return f"{bounds.name} holds {value}, but there are no such nodes"
    return f"{bounds.name} holds {value}, outside the allowed range [{bounds.low}, {bounds.high}]"
