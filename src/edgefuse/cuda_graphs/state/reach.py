"""Finds what a step can reach in Python, through closures, globals, attributes and containers."""

import dis
import functools
import sys
import threading
import traceback
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from operator import getitem, setitem
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from edgefuse.graph import Graph

MOST_OBJECTS = 200_000
"""The search goes breadth first, and ends after this many."""
CONSTANTS = (bool, int, float, str, type(None))
_LIBRARIES = {*sys.stdlib_module_names, "edgefuse", "numpy", "torch", "torch_geometric", "triton"}
_CALLED_BY_LIBRARIES = ("__call__", "forward", "message", "aggregate", "update", "edge_update")
_WRAPPERS = {
    MethodType: ("__self__", "__func__"),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}


class Reference(NamedTuple):
    """`parent` refers to `value`, which was `read(holder, key)` when it was found."""

    parent: Any
    read: Callable[[Any, Any], Any]
    holder: Any
    key: Any
    value: Any
    variable: str | None = None
    """Its name, if the user's code loads it from a closure or from globals."""

    @property
    def name(self) -> str:
        key = self.key if isinstance(self.key, str) else "[...]"
        return f"`{self.variable or f'{type(self.parent).__name__}.{key}'}`"

    def current(self) -> Any:
        return self.read(self.holder, self.key)

    def assign(self, value: Any) -> None:
        (setitem if self.read is getitem else setattr)(self.holder, self.key, value)


def references_from(root: Any) -> list[Reference]:
    """A constant, a method or a module's attribute counts only if the user's code names it."""
    found: list[Reference] = []
    names = set(_CALLED_BY_LIBRARIES)
    unnamed: dict[str, list[Reference]] = defaultdict(list)
    seen, queue = {id(root)}, deque([root])

    def follow(reference: Reference) -> None:
        found.append(reference)
        value = reference.value
        if type(value) not in CONSTANTS and id(value) not in seen and len(seen) < MOST_OBJECTS:
            seen.add(id(value))
            queue.append(value)

    while queue:
        parent = queue.popleft()
        if type(parent) is FunctionType and is_users_function(parent):
            for name in _names_in(parent.__code__) - names:
                names.add(name)
                for reference in unnamed.pop(name, ()):
                    follow(reference)
        for reference in _references_of(parent):
            if not _needs_naming(reference) or reference.key in names:
                follow(reference)
            elif isinstance(reference.key, str):
                unnamed[reference.key].append(reference)
    return found


def without_other_threads(references: list[Reference]) -> list[Reference]:
    """Leaves out those that another thread has at hand, and so may be the one to change."""
    tops = (top for key, top in sys._current_frames().items() if key != threading.get_ident())
    frames = [frame for top in tops for frame, _ in traceback.walk_stack(top)] if references else []
    held = {id(each) for frame in frames for each in (frame.f_globals, *frame.f_locals.values())}
    shared = {name for frame in frames for name in frame.f_code.co_freevars}
    return [
        each
        for each in references
        if held.isdisjoint((id(each.parent), id(each.holder))) and each.variable not in shared
    ]


def _needs_naming(reference: Reference) -> bool:
    kind, key = type(reference.parent), reference.key
    if issubclass(kind, (type, ModuleType)):
        return key != "__bases__"
    if type(reference.value) not in CONSTANTS or reference.variable:
        return False
    is_setting = issubclass(kind, Module) and not key.startswith("_")  # such as `training`
    return not (is_setting or issubclass(kind, Tensor))


def _references_of(parent: Any) -> Iterator[Reference]:
    # By `type`, because a proxy answers `isinstance` by running code. Containers are copied first,
    # because another thread may be filling them.
    kind = type(parent)
    if kind is FunctionType:
        yield from _variables_of(parent)
    elif kind in _WRAPPERS:
        yield from _attributes(parent, _WRAPPERS[kind])
    elif issubclass(kind, Tensor):
        yield from _attributes(parent, ["grad"] if parent.is_leaf and parent.requires_grad else [])
    elif issubclass(kind, Optimizer):
        yield from _attributes(parent, ["state"])
    elif issubclass(kind, type):
        yield from _attributes(parent, ["__bases__"] if _is_users(parent.__module__) else [])
        yield from _entries(parent, vars(parent) if _is_users(parent.__module__) else {})
    elif issubclass(kind, ModuleType):
        yield from _entries(parent, vars(parent) if _is_users(vars(parent).get("__name__")) else {})
    elif issubclass(kind, dict):
        yield from _entries(parent, parent)
    elif issubclass(kind, (list, tuple, deque)):
        for index, value in enumerate(list(parent)):
            if type(value) not in CONSTANTS:
                yield Reference(parent, getitem, parent, index, value)
    elif not issubclass(kind, Graph):
        if kind.__dictoffset__:
            yield from _entries(parent, object.__getattribute__(parent, "__dict__"))
        if _is_users(kind.__module__):
            members = (item for base in kind.__mro__ for item in vars(base).items())
            slots = [name for name, member in members if type(member) is MemberDescriptorType]
            yield from _attributes(parent, ["__class__", *slots])


def _variables_of(function: FunctionType) -> Iterator[Reference]:
    is_users = is_users_function(function)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            value = cell.cell_contents
        except ValueError:  # not assigned yet
            continue
        yield Reference(function, getattr, cell, "cell_contents", value, name if is_users else None)
    if is_users:
        yield from _attributes(function, ["__defaults__", "__kwdefaults__"])
        scope = function.__globals__
        for name in _globals_in(function.__code__) & scope.keys():
            yield Reference(function, getitem, scope, name, scope[name], name)


def _attributes(parent: Any, names: Any) -> Iterator[Reference]:
    for name in names:
        if hasattr(parent, name):
            yield Reference(parent, getattr, parent, name, getattr(parent, name))


def _entries(parent: Any, mapping: Any) -> Iterator[Reference]:
    return (Reference(parent, getitem, mapping, *item) for item in list(mapping.items()))


def is_users_function(function: FunctionType) -> bool:
    return _is_users(function.__globals__.get("__name__"))


def _is_users(module: Any) -> bool:
    return str(module).partition(".")[0] not in _LIBRARIES


def _nested(code: CodeType) -> list[CodeType]:
    inner = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return [code, *(each for constant in inner for each in _nested(constant))]


def _names_in(code: CodeType) -> set[str]:
    words = (word for each in _nested(code) for word in (*each.co_names, *each.co_consts))
    return {word for word in words if isinstance(word, str)}


def _globals_in(code: CodeType) -> set[str]:
    instructions = (step for each in _nested(code) for step in dis.get_instructions(each))
    return {step.argval for step in instructions if step.opname == "LOAD_GLOBAL"}
