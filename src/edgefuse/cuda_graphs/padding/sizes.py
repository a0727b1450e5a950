"""Symbolic sizes, and the capacities that they are padded to."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP
from torch.utils._sympy.printers import PythonPrinter

Size = Any
"""An `int`, or a SymPy expression of the sizes that change between calls."""
Sizes = Mapping[str, Any]
"""A number for each symbol's name."""

_HEADROOM = 1.0625
_STEPS_PER_DOUBLING = 8


def is_symbolic(number: Any) -> bool:
    return isinstance(number, sympy.Basic)


def plain(expression: sympy.Expr) -> Any:
    """A Python number, if it is a constant."""
    expression = sympy.sympify(expression)
    if expression.free_symbols:
        return expression
    return int(expression) if expression.is_integer else float(expression)


def names_in(*numbers: Any) -> set[str]:
    return {symbol.name for each in filter(is_symbolic, numbers) for symbol in each.free_symbols}


def are_equal(first: Size, second: Size) -> bool:
    """Whatever the symbols stand for."""
    return first == second or sympy.expand(first - second) == 0


@functools.lru_cache(maxsize=4096)
def formula(*expressions: Any) -> Callable[[Sizes], tuple[Any, ...]]:
    """Evaluates all of them at once. SymPy itself is too slow for every call of a step."""
    printed = "".join(f"{PythonPrinter().doprint(sympy.sympify(each))}, " for each in expressions)
    return functools.partial(eval, compile(f"({printed})", "<sizes>", "eval"), dict(SYMPY_INTERP))


def evaluate(number: Any, sizes: Sizes) -> Any:
    return formula(number)(sizes)[0] if is_symbolic(number) else number


@functools.lru_cache(maxsize=4096)
def capacity_of(size: Size) -> Size:
    """In terms of the symbols' capacities. That of `n - m` is `n`, since `m` may be small."""
    if not is_symbolic(size):
        return size
    terms = sympy.Add.make_args(sympy.expand(size))
    return sympy.Add(*(each for each in terms if each.is_number or each.as_coeff_Mul()[0] > 0))


def round_up(size: int) -> int:
    """A capacity, with room for the next batches to be somewhat larger."""
    wanted = math.ceil(max(size, 0) * _HEADROOM) + 1
    step = max((1 << wanted.bit_length()) // (2 * _STEPS_PER_DOUBLING), 8)
    return -(-wanted // step) * step


def dense_order(strides: Sequence[int]) -> tuple[int, ...]:
    """The dimensions from the outermost in memory to the innermost."""
    return tuple(sorted(range(len(strides)), key=lambda dim: -strides[dim]))
