"""Reads the loaders' arguments."""

import operator
from typing import Any

import numpy as np
import torch
from torch import Tensor


def integer(name: str, value: Any, least: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None
    if number < least:
        raise ValueError(f"{name} is {number}, but must be at least {least}")
    return number


def as_tensor(values: Any) -> Any:
    """An array or a list of numbers as a tensor, whatever its strides, byte order and width."""
    if values is None or isinstance(values, Tensor):
        return getattr(values, "_data", values)  # inside PyG's EdgeIndex and Index
    array = np.asarray(values)
    if array.dtype.kind not in "biuf":
        return values
    kind = array.dtype.kind if array.size else "i"  # an empty list comes out as floats
    return torch.from_numpy(array.astype({"b": bool, "f": float}.get(kind, np.int64), order="C"))


def one_for_each(name: str, values: Any, count: int, things: str) -> Tensor:
    """A real number, and not NaN, for each of `count` things."""
    numbers = as_tensor(values)
    if not isinstance(numbers, Tensor) or numbers.is_complex():
        found = getattr(values, "dtype", type(values).__name__)
        raise TypeError(f"{name} must hold integers or floats, not {found}")
    if numbers.shape != (count,):
        raise ValueError(f"{name} has shape {list(numbers.shape)}, but there are {count} {things}")
    if numbers.is_floating_point() and (is_nan := numbers.isnan()).any():
        raise ValueError(f"{name} holds NaN, at {int(is_nan.nonzero()[0])}")
    return numbers.detach()


def weights_for_each(name: str, values: Any, count: int, things: str) -> Tensor:
    """In float64, with 1 as the highest."""
    weights = one_for_each(name, values, count, things).double()
    if not count:
        return weights
    lowest, highest = map(float, weights.aminmax())
    if lowest < 0 or highest == float("inf"):
        found = lowest if lowest < 0 else highest
        raise ValueError(f"{name} holds {found}, but weights must be finite and not negative")
    if highest == 0:
        raise ValueError(f"{name} is zero for all {things}, so there is nothing to draw by")
    return weights / highest
