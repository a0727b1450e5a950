"""All that a step can reach before it runs, and afterwards what it has read and changed."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.nn import Module, Parameter

from edgefuse.cuda_graphs.state.guards import MISSING, Guard, Guards, current_value
from edgefuse.cuda_graphs.state.memory import storages_of
from edgefuse.cuda_graphs.state.reach import CONSTANTS, Reference, references_from
from edgefuse.graph import Graph
from edgefuse.graph.capture import Addresses

TRACED = (FakeTensor, torch.SymInt, torch.SymFloat, torch.SymBool)


class Gradients(list[tuple[Tensor, Tensor]]):
    """Parameters, each with the tensor in which a recording expects its gradient."""

    def load(self) -> None:
        moved = [pair for pair in self if pair[0].grad is not pair[1] and pair[0].grad is not None]
        if moved:
            torch._foreach_copy_([new for _, new in moved], [old.grad for old, _ in moved])  # type: ignore[misc]
        for parameter, gradient in moved:
            parameter.grad = gradient


class Survey:
    """All that a step can reach, taken just before it runs."""

    def __init__(self, root: Any, more_guards: list[Guard], is_for_cpu: bool = False) -> None:
        self._references = references_from(root)
        self._more_guards = more_guards
        objects = {id(each.value): each.value for each in self._references}
        self.tensors = [each for each in objects.values() if issubclass(type(each), Tensor)]
        self._storages = {id(tensor): storages_of(tensor) for tensor in self.tensors}
        self.objects = [root, *objects.values()]
        self._lengths = [
            (each, len(each))
            for each in self.objects
            if issubclass(type(each), (list, dict, deque))
        ]
        self._properties = {
            key: list(_properties_of(each, is_for_cpu)) for key, each in objects.items()
        }

    def guards(self, touched: Addresses, carried: Sequence[Reference] = ()) -> Guards:
        """Once the step has run: on what it depends on, and on every way that leads there.

        A `carried` tensor may be replaced by one of its kind.
        """
        leading_to = defaultdict(list)
        for reference in self._references:
            if type(reference.value) not in CONSTANTS and not _is_gradient(reference):
                leading_to[id(reference.value)].append(reference)
        kept = {id(each): each for each in self._references if self._matters(each, touched)}
        objects: dict[int, list[Guard]] = {}
        queue = deque(each for reference in kept.values() for each in _ends(reference))
        queue.extend(reference.parent for reference in carried)
        while queue:
            if (key := id(queue.popleft())) not in objects:
                objects[key] = self._properties.get(key, [])
                kept |= {id(reference): reference for reference in leading_to[key]}
                queue.extend(reference.parent for reference in leading_to[key])
        properties = (guard for guards in objects.values() for guard in guards)
        kinds = (
            Guard(_kind, each, None, _kind(each, None, each.value), each.name) for each in carried
        )
        return Guards([*self._more_guards, *map(_guard, kept.values()), *properties, *kinds])

    def assignments(self) -> list[tuple[Reference, Any]]:
        """The tensors and modes that the step has set, with their new values."""
        changes = ((reference, current_value(reference)) for reference in self._references)
        return [
            (reference, value)
            for reference, value in changes
            if value is not reference.value
            and value is not MISSING
            and (
                _is_mode(reference)
                or Tensor in (*type(value).__mro__, *type(reference.value).__mro__)
            )
        ]

    def undo(self) -> list[tuple[Reference, Any]]:
        """Puts those back, since a capture computes nothing, and returns them."""
        assignments = self.assignments()
        for reference, _ in assignments:
            reference.assign(reference.value)
        return assignments

    def changed_constants(self) -> list[Reference]:
        """The numbers and strings that are no longer what they were, such as a counter."""
        constants = (each for each in self._references if type(each.value) in CONSTANTS)
        return [
            reference
            for reference in constants
            if not (_is_mode(reference) or _guard(reference).holds())
            and type(current_value(reference)) in CONSTANTS
        ]

    def is_sole_way_to(self, tensor: Tensor) -> bool:
        return sum(reference.value is tensor for reference in self._references) == 1

    def remove_traced(self) -> str | None:
        """After `undo`: takes out what else a traced step has kept, and says where that was."""
        where = None
        for reference in self._references:
            if (value := current_value(reference)) is not reference.value and holds_traced(value):
                reference.assign(reference.value)
                where = reference.name
        for container, length in self._lengths:
            keys = list(container if isinstance(container, dict) else range(len(container)))
            for key in reversed(keys[length:]):
                if holds_traced(container[key]):
                    del container[key]
                    where = f"a {type(container).__name__}"
        return where

    def gradients(self, touched: Addresses) -> "Gradients":
        """Once the step has run: each `grad` that it found, and read or added to."""
        return Gradients(
            (reference.parent, reference.value)
            for reference in self._references
            if _is_gradient(reference)
            and reference.value is not None
            and touched.touch(self._storages[id(reference.value)])
        )

    def _matters(self, reference: Reference, touched: Addresses) -> bool:
        kind = type(reference.value)
        if _is_mode(reference):
            return True
        if _is_gradient(reference):
            return False
        if issubclass(kind, Tensor) and touched.touch(self._storages[id(reference.value)]):
            return True
        # What the step changes itself, such as a counter, would break its guard at every call.
        is_input = reference.variable or kind in CONSTANTS or issubclass(kind, (Graph, Parameter))
        return bool(is_input) and _guard(reference).holds()


def _ends(reference: Reference) -> list[Any]:
    is_tensor = issubclass(type(reference.value), Tensor)
    return [reference.parent, reference.value] if is_tensor else [reference.parent]


def _guard(reference: Reference) -> Guard:
    _, read, holder, key, value, _ = reference
    by_value = type(value) in CONSTANTS
    return Guard(read, holder, key, value, reference.name, by_value, _is_mode(reference))


def _properties_of(subject: Any, is_for_cpu: bool) -> Iterator[Guard]:
    """What can change in an object while every reference stays."""
    kind = type(subject)
    if issubclass(kind, (list, dict, deque)):
        yield Guard.on(_length, subject, f"the length of a {kind.__name__}")
    elif issubclass(kind, Module):
        yield Guard.on(_hooks, subject, f"a hook of {kind.__name__}")
    elif kind in (Tensor, Parameter) and subject.layout == torch.strided and storages_of(subject):
        yield Guard.on(_placement, subject, "a tensor's `data` or `requires_grad`")
        if subject.requires_grad and subject.is_leaf:  # accumulation goes back and forth
            yield Guard.on(_has_gradient, subject, "whether a `grad` is None", is_mode=True)
        if subject.is_cpu and subject.numel() == 1 and not is_for_cpu:  # a kernel bakes it in
            yield Guard.on(_number, subject, "a number in a tensor on the CPU")


def _length(container: Any, _: None) -> int:
    return len(container)


def _hooks(module: Module, _: None) -> tuple[int, ...]:
    return (*module._forward_pre_hooks, *module._forward_hooks)


def _placement(tensor: Tensor, _: None) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.requires_grad and tensor.is_leaf


def _kind(reference: Reference, _: None, tensor: Any = None) -> Any:
    tensor = current_value(reference) if tensor is None else tensor
    return type(tensor) is Tensor and (
        tensor.shape,
        tensor.dtype,
        tensor.requires_grad and tensor.is_leaf,
    )


def _has_gradient(tensor: Tensor, _: None) -> bool:
    return tensor.grad is not None


def _number(tensor: Tensor, _: None) -> str:
    return repr(tensor.item())  # which equals itself even for NaN


def _is_mode(reference: Reference) -> bool:
    return issubclass(type(reference.parent), Module) and reference.key == "training"


def _is_gradient(reference: Reference) -> bool:
    """Autograd assigns it afresh, or adds to it. Either way a replay can copy it into place."""
    if not issubclass(type(reference.parent), Tensor):
        return False
    old = reference.value
    return old is None or old.layout == torch.strided or current_value(reference) is not old


def _is_traced(value: Any) -> bool:
    return issubclass(type(value), TRACED)


def holds_traced(root: Any) -> bool:
    """Whether it is, or leads to, a stand-in that has no meaning once the trace has ended."""
    return _is_traced(root) or any(_is_traced(each.value) for each in references_from(root))
