"""What a step's calls have had in common, and so what a trace may take for granted."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from edgefuse.cuda_graphs.batch import Batch
from edgefuse.cuda_graphs.errors import CaptureError
from edgefuse.cuda_graphs.state.reach import CONSTANTS

_MOST_STRUCTURES = 16


@dataclasses.dataclass(frozen=True)
class Pattern:
    structure: Any
    kinds: list[Any]
    """Of each leaf: all about it but its sizes and its contents."""
    same: dict[int, Any]
    """By their places, the leaves that have never been replaced."""
    constants: list[int | None]
    """For each integer and each dimension of a tensor: its value, if it has had only one."""
    leaders: list[int]
    """For each of those, the first that it has always equalled."""

    @classmethod
    def of(cls, batch: Batch) -> "Pattern":
        sizes = sizes_of(batch)
        leaders = list(map(sizes.index, sizes))
        same = {k: leaf for k, leaf in enumerate(batch.leaves) if type(leaf) is not int}
        return cls(batch.structure, _kinds(batch), same, list(sizes), leaders)

    def is_like(self, batch: Batch) -> bool:
        return batch.structure == self.structure and _kinds(batch) == self.kinds

    def including(self, batch: Batch) -> "Pattern":
        sizes = sizes_of(batch)
        pairs = list(zip(self.leaders, sizes, strict=True))
        return dataclasses.replace(
            self,
            same={k: leaf for k, leaf in self.same.items() if is_same(leaf, batch.leaves[k])},
            constants=[a if a == b else None for a, b in zip(self.constants, sizes, strict=True)],
            leaders=list(map(pairs.index, pairs)),
        )

    def lengths(self, batch: Batch) -> set[int]:
        """The leaders that stand for a dimension, and not just for an integer."""
        are_lengths: list[bool] = []
        for leaf in batch.leaves:
            if isinstance(leaf, Tensor):
                are_lengths += [True] * leaf.dim()
            elif type(leaf) is int:
                are_lengths.append(False)
        return set(itertools.compress(self.leaders, are_lengths))

    def sizes_if_it_fits(self, batch: Batch) -> list[int] | None:
        if not self.is_like(batch):
            return None
        sizes, leaves = sizes_of(batch), batch.leaves
        pairs = zip(self.constants, self.leaders, strict=True)
        expected = [sizes[leader] if constant is None else constant for constant, leader in pairs]
        fits = sizes == expected and all(is_same(v, leaves[k]) for k, v in self.same.items())
        return sizes if fits else None


class History:
    """A pattern for each structure that the arguments have had."""

    def __init__(self) -> None:
        self._patterns: list[Pattern] = []
        self.is_fixed = True
        """Whether only the contents of plain tensors have changed, which needs no padding."""

    def observe(self, batch: Batch) -> Pattern:
        """The pattern for a trace of this batch."""
        known = next((each for each in self._patterns if each.is_like(batch)), None)
        pattern = known.including(batch) if known else Pattern.of(batch)
        others = [each for each in self._patterns if each is not known]
        self._patterns = [pattern, *others[: _MOST_STRUCTURES - 1]]
        switches = {}
        for k, (leaf, is_field) in enumerate(zip(batch.leaves, batch.are_fields(), strict=True)):
            if k not in pattern.same and type(leaf) is not int:
                self.is_fixed &= is_data(leaf) and not is_field
                if not (is_field or isinstance(leaf, Tensor)):
                    switches[k] = leaf
        self.is_fixed &= not others and None not in pattern.constants
        # Such as a flag for the optimizer's step: each of its values gets a trace.
        # PyTorch treats a length of 0 or 1 apart, and so each of those does too.
        sizes, lengths = sizes_of(batch), pattern.lengths(batch)
        constants = [
            size if size < 2 and leader in lengths else constant
            for size, leader, constant in zip(
                sizes, pattern.leaders, pattern.constants, strict=True
            )
        ]
        return dataclasses.replace(pattern, same=pattern.same | switches, constants=constants)


def is_data(leaf: Any) -> bool:
    """Tensors that need a gradient are the step's weights: they stay where they are."""
    return isinstance(leaf, Tensor) and not leaf.requires_grad


def is_same(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and type(old) in CONSTANTS and old == new)


def sizes_of(batch: Batch) -> list[int]:
    sizes: list[int] = []
    for leaf in batch.leaves:
        if isinstance(leaf, Tensor):
            sizes += leaf.shape
        elif type(leaf) is int:
            sizes.append(leaf)
    return sizes


def _kinds(batch: Batch) -> list[Any]:
    return [_kind(leaf) if isinstance(leaf, Tensor) else type(leaf) is int for leaf in batch.leaves]


def _kind(tensor: Tensor) -> tuple[Any, ...]:
    autograd = tensor.requires_grad and (tensor.is_leaf, tensor.is_leaf and tensor.grad is None)
    return type(tensor), tensor.dtype, tensor.device, tensor.layout, tensor.dim(), autograd


def stand_ins(
    pattern: Pattern,
    batch: Batch,
    sizes: list[Any],
    fake: Callable[[Tensor, list[Any]], Tensor],
) -> list[Any]:
    """The leaves for a trace, given a number or a symbol for each of `sizes_of(batch)`."""
    leaves: list[Any] = []
    remaining = iter(sizes)
    for place, leaf in enumerate(batch.leaves):
        if isinstance(leaf, Tensor):
            shape = [next(remaining) for _ in leaf.shape]
            leaves.append(leaf if place in pattern.same else fake(_checked(leaf), shape))
        elif type(leaf) is int:
            leaves.append(next(remaining))
        else:
            leaves.append(leaf if place in pattern.same else Withheld())
    return leaves


def _checked(tensor: Tensor) -> Tensor:
    if type(tensor) is not Tensor or tensor.layout != torch.strided:
        kind = type(tensor).__name__ if tensor.layout == torch.strided else "sparse matrix"
        raise CaptureError(f"an argument is a new {kind} each time, which cannot be padded")
    if tensor.requires_grad and not (tensor.is_leaf and tensor.grad is None):
        raise CaptureError("an argument has a gradient or a history from outside the step")
    return tensor


class Withheld:
    """In the place of a data object's field that changes and is no tensor, such as its names."""

    def _refuse(self, *_: Any) -> NoReturn:
        raise CaptureError("it reads a field of a batch that changes and is no tensor or integer")

    __bool__ = __eq__ = __ne__ = __format__ = __getitem__ = __iter__ = __len__ = _refuse
    __hash__ = __str__ = _refuse
