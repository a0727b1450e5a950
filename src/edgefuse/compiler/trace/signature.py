"""A call's arguments without their data and their number of rows: the key of its lowering."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from edgefuse.compiler.trace.aten import ROWS
from edgefuse.compiler.trace.deferred import Deferred
from edgefuse.compiler.trace.formulas import POWERS, UnsupportedError
from edgefuse.compiler.trace.ids import label, labels, widths
from edgefuse.compiler.trace.lowering import thaw_call
from edgefuse.compiler.trace.values import Form, Step, Use, form_of

# Their numbers go straight into the arithmetic, so they can be passed at launch.
_TAKES_NUMBERS = {
    *("add", "radd", "sub", "rsub", "mul", "rmul", "div", "rdiv", "truediv", "rtruediv"),
    *("true_divide", "pow", "clamp", "clamp_min", "clamp_max", "clip", "leaky_relu"),
    *("masked_fill", "where", "eq", "ne", "lt", "le", "gt", "ge"),
}
_EXPANDS = {"expand", "broadcast_to"}
_TAKES_SHAPE = {"view", "reshape", *_EXPANDS}
_TAKES_MATRIX = {"linear", "matmul", "mm"}
_CONTRACTS = {"einsum", "bmm"}
_LITERALS = {bool, str, type(None), type(...), torch.dtype, torch.device, torch.memory_format}
_ALL_ROWS = object()


@functools.cache
def name_of(function: Callable[..., Any]) -> str:
    """Without the underscores of an operator or of a version that works in place."""
    name = getattr(function, "__name__", "")
    if name in ("__get__", "__set__"):
        name = getattr(getattr(function, "__self__", None), "__name__", name)
    return name.strip("_")


class Signature:
    """Its parts are the plain tuples that lowering.py describes, since they are quick to make."""

    __slots__ = ("_leader", "_name", "args", "foreign", "kwargs", "numbers", "operands")

    def __init__(self, name: str, leader: Step, args: Any, kwargs: Any) -> None:
        """The result has the rows of `leader`, the step of a deferred argument."""
        self.operands: list[Use] = []
        """The pending values that have those rows."""
        self.foreign: list[tuple[int, Tensor, int | None]] = []
        """All other tensors, each with its place among the operands and its dimension of rows."""
        self.numbers: list[float] = []
        self._name, self._leader = name, leader
        if name in _TAKES_SHAPE and len(args) > 1 and not isinstance(args[1], torch.dtype):
            sizes = args[1] if isinstance(args[1], (list, tuple)) else args[1:]
            args = (args[0], self._with_rows_marked(list(sizes)))
        self.args = self._freeze(tuple, args)
        self.kwargs = (tuple(kwargs), self._freeze(tuple, kwargs.values())) if kwargs else None

    def view(
        self, func: Callable[..., Any], place: int | None, axis: int
    ) -> Callable[[Tensor], Tensor]:
        """The same call on a real tensor, which is its only one. `place` picks a result."""
        return functools.partial(_call_on, func, self.args, self.kwargs, place, axis)

    def _with_rows_marked(self, sizes: list[Any]) -> list[Any]:
        """The rows are the size that has the same features before it or after it as they had."""
        leader, known = self._leader, labels(sizes)
        features, axis = leader.form.features, leader.form.axis
        before, after = features[:axis], features[axis:]
        for k, size in enumerate(known):
            if size == leader.rows.label and (
                len(sizes) - k == len(after) + 1
                if self._name in _EXPANDS
                else math.prod(known[:k]) == math.prod(before)
                or math.prod(known[k + 1 :]) == math.prod(after)
            ):
                sizes[k] = _ALL_ROWS
                break
        return sizes

    def _freeze(self, container: type, items: Iterable[Any]) -> tuple[Any, ...]:
        frozen: list[Any] = [container]
        rows = self._leader.rows
        for arg in items:
            kind = type(arg)
            if kind is Deferred and (value := arg._value).tensor is None:
                step = value.step
                if step.rows.ids is rows.ids and step.rows.label == rows.label:
                    self.operands.append((value, rows.kind, step.form.axis))
                    frozen.append(step.form)
                else:
                    frozen.append(self._foreign(arg, step))
            elif kind in _LITERALS:
                frozen.append((kind, arg))
            elif kind is int or kind is float:
                frozen.append(self._number(kind, arg))
            elif issubclass(kind, Tensor):
                frozen.append(self._foreign(arg))
            elif issubclass(kind, (list, tuple)):
                frozen.append(self._freeze(list if kind is list else tuple, arg))
            elif kind is slice:
                frozen.append(self._freeze(slice, (arg.start, arg.stop, arg.step)))
            else:
                frozen.append(self._unusual(arg))
        return tuple(frozen)

    def _number(self, kind: type, number: float) -> Any:
        if self._name in _TAKES_NUMBERS and not (self._name == "pow" and number in POWERS):
            self.numbers.append(float(number))
            return kind
        if kind is int and abs(number) >= ROWS:
            raise UnsupportedError("an operation across rows")
        return (kind, number)

    def _unusual(self, arg: Any) -> Any:
        if arg is _ALL_ROWS:
            return (int, ROWS)
        if isinstance(arg, torch.SymInt | torch.SymFloat):
            if arg.node.expr.is_number:
                return self._number(arg.node.pytype, arg.node.pytype(arg.node.expr))
            if self._name in _TAKES_NUMBERS:
                return self._foreign(torch.scalar_tensor(arg, device=self._leader.form.device))  # type: ignore[arg-type]
        for kind in (int, float):
            if isinstance(arg, kind):
                return self._number(kind, kind(arg))
        raise UnsupportedError(f"an argument of type {type(arg).__name__}")

    def _foreign(self, tensor: Tensor, step: Step | None = None) -> Form:
        """`step` is its own, if it is pending."""
        if step and step.rows.label == self._leader.rows.label:
            axis, features = step.form.axis, step.form.features
        else:
            shape = list(tensor.shape)
            if (axis := self._axis_of_rows(shape)) is not None:
                del shape[axis]
            features = widths(shape)
        self.foreign.append((len(self.operands) + len(self.foreign), tensor, axis))
        return form_of(features, axis, tensor.dtype, self._leader.form.device)

    def _axis_of_rows(self, shape: list[Any]) -> int | None:
        """Of a tensor that came by no gather. If the guess is wrong, the fake call fails."""
        if self._name in _TAKES_MATRIX:
            axis = 0 if len(shape) > 2 else -1
        elif self._name in _CONTRACTS:
            axis = 0 if shape else -1
        else:  # as broadcasting aligns them
            axis = len(shape) - len(self._leader.form.features) - 1 + self._leader.axis
        if axis < 0:
            return None
        if (size := label(shape[axis])) == self._leader.rows.label:
            return axis
        if not isinstance(size, int):
            raise UnsupportedError("an operation across rows")  # and its size must stay symbolic
        return None


def _call_on(
    func: Callable[..., Any], args: Any, kwargs: Any, place: int | None, axis: int, tensor: Tensor
) -> Tensor:
    def leaf(arg: Any) -> Any:
        if type(arg) is Form:
            return tensor
        return tensor.shape[axis] if arg == (int, ROWS) else arg[1]

    positional, named = thaw_call(args, kwargs, leaf)
    result = func(*positional, **named)
    return result if place is None else result[place]
