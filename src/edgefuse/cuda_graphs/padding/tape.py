"""A traced step: its ATen operations in order, forward, backward and optimizer alike."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from edgefuse.cuda_graphs.padding.sizes import Size, Sizes, evaluate, is_symbolic

_LONGEST_SLICE = 32
"""Operations that may run twice, to learn a value before the replay."""


@dataclasses.dataclass(eq=False)
class Memory:
    """What a tensor shares with its views."""

    is_callers: bool = False
    """It outlives the step, as a weight or an argument does."""
    writers: list["Call"] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(eq=False)
class Value:
    shape: tuple[Size, ...]
    strides: tuple[int, ...]
    """As they were in the trace. Only their order and their zeros hold for other sizes."""
    dtype: torch.dtype
    device: torch.device
    memory: Memory
    place: Hashable
    """Equal for views of the same entries, leaving out those that a broadcast repeats."""
    maker: "Call | None" = None

    @functools.cached_property
    def padded_dims(self) -> tuple[int, ...]:
        return tuple(dim for dim, size in enumerate(self.shape) if is_symbolic(size))

    def trimmed(self, padded: Tensor, sizes: Sizes) -> Tensor:
        """A view of the real entries."""
        for dim in self.padded_dims:
            padded = padded.narrow(dim, 0, evaluate(self.shape[dim], sizes))
        return padded


@dataclasses.dataclass(eq=False)
class Call:
    op: Any
    arguments: dict[str, Any]
    """By their names in the schema, with a `Value` for a tensor."""
    position: int
    line: str
    written: list[Value]
    results: list[Value | None] = dataclasses.field(default_factory=list)
    """None where the operation returns nothing new."""
    as_traced: dict[str, Any] = dataclasses.field(default_factory=dict)
    """`arguments` in the symbols that were known at the time, not in later ones that equal them."""

    @functools.cached_property
    def inputs(self) -> list[Value]:
        return [each for each in flat(self.arguments.values()) if isinstance(each, Value)]

    @functools.cached_property
    def is_static(self) -> bool:
        """Whether no size that changes has a part in it."""
        values = (*self.inputs, *filter(None, self.results))
        return not any(each.padded_dims for each in values) and not any(
            map(is_symbolic, flat(self.arguments.values()))
        )

    @property
    def is_random(self) -> bool:
        return torch.Tag.nondeterministic_seeded in self.op.tags

    @property
    def can_run_twice(self) -> bool:
        has_effect = self.is_random or any(each.memory.is_callers for each in self.written)
        return self.op.namespace == "aten" and not has_effect


@dataclasses.dataclass(eq=False)
class Read:
    """The step has asked Python for an integer in a tensor, and was given a symbol."""

    value: Value
    position: int
    name: str


@dataclasses.dataclass
class Tape:
    calls: list[Call] = dataclasses.field(default_factory=list)
    outside: dict[Value, Tensor] = dataclasses.field(default_factory=dict)
    """What the step reaches by itself, such as weights and the optimizer's state."""
    reads: list[Read] = dataclasses.field(default_factory=list)

    def is_fixed(self, value: Value) -> bool:
        """Whether it is a tensor that the step closes over, or a view of one, and only reads."""
        return not value.memory.writers and any(v.memory is value.memory for v in self.outside)

    def slice(self, value: Value, position: int) -> list[Call] | None:
        """The calls that give `value` its contents at that point, if they can run beforehand."""
        found: set[Call] = set()
        waiting = [(value, position)]
        for value, position in waiting:
            writers = [each for each in value.memory.writers if each.position < position]
            if writers and value.memory.is_callers:
                return None
            for call in {*writers, *filter(None, [value.maker])} - found:
                if not call.can_run_twice or len(found) == _LONGEST_SLICE:
                    return None
                found.add(call)
                waiting += [(each, call.position) for each in call.inputs]
        return sorted(found, key=lambda call: call.position)

    def needed_for(self, results: Iterable[Value]) -> list[Call]:
        """And for what the step leaves in the caller's tensors."""
        values = set(results)
        memories = {each.memory for each in values}
        kept = []
        for call in reversed(self.calls):
            is_assertion = not (call.written or any(call.results))
            if (
                is_assertion
                or not values.isdisjoint(call.results)
                or any(each.memory.is_callers or each.memory in memories for each in call.written)
            ):
                kept.append(call)
                values.update(call.inputs)
                memories.update(each.memory for each in call.inputs)
        return kept[::-1]


def flat(items: Iterable[Any]) -> Iterator[Any]:
    """A schema nests no deeper than a list."""
    for item in items:
        yield from item if isinstance(item, list | tuple) else (item,)


def mapped(function: Callable[[Any], Any], item: Any) -> Any:
    return list(map(function, item)) if isinstance(item, list | tuple) else function(item)


def run_as_traced(call: Call, tensors: dict[Value, Tensor], sizes: Sizes) -> None:
    """On tensors with no padding."""

    def real(item: Any) -> Any:
        return tensors[item] if type(item) is Value else evaluate(item, sizes)

    found = call.op(**{name: mapped(real, item) for name, item in call.as_traced.items()})
    for value, tensor in zip(call.results, flat([found]), strict=True):
        if value:
            tensors[value] = tensor
