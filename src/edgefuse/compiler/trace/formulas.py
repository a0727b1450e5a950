"""ATen's elementwise operations in terms of functions.py, under ATen's names and arguments.

Each has PyTorch's gradient at its kinks too. An inner `where` keeps the branch that is not taken
finite, since zero times infinity would spoil the gradient.
"""

import math
from collections.abc import Callable

from edgefuse.compiler.functions import FUNCTIONS
from edgefuse.compiler.ir import Node, Operand, apply, where


class UnsupportedError(Exception):
    """The message names what has no place in an edge program."""


def _true(x: Node) -> Node:
    return 1 - x.equals(0)


def _minimum(a: Node, b: Node) -> Node:
    return -apply("maximum", -a, -b)


def _clamp(x: Node, min: Operand | None = None, max: Operand | None = None) -> Node:
    x = x if min is None else where(x < min, min, x)
    return x if max is None else where(x > max, max, x)


def _hardtanh(x: Node, min_val: Operand = -1, max_val: Operand = 1) -> Node:
    return where(x <= min_val, min_val, where(x >= max_val, max_val, x))


def _divide(a: Node, b: Node, rounding_mode: str | None = None) -> Node:
    if rounding_mode:
        raise UnsupportedError("a division with rounding")
    return a / b


def times_reciprocal(a: Node, b: Node) -> Node:
    """How PyTorch divides by a Python number on a GPU."""
    return a * (1 / b)


POWERS: dict[float, Callable[[Node], Node]] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    4: lambda x: (x * x) * (x * x),
    0.5: lambda x: apply("sqrt", x),
    -0.5: lambda x: apply("rsqrt", x),
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}


def power(base: Node, exponent: Node) -> Node:
    if exponent.op == "const" and exponent.attr in POWERS:
        return POWERS[exponent.attr](base)
    return apply("pow", base, exponent)


def _elu(x: Node, alpha: Operand = 1, scale: Operand = 1, input_scale: Operand = 1) -> Node:
    return where(x > 0, x, apply("expm1", where(x > 0, 0, x) * input_scale) * alpha) * scale


def _softplus(x: Node, beta: Operand = 1, threshold: Operand = 20) -> Node:
    return where(x * beta > threshold, x, apply("softplus", x * beta) / beta)


def _gelu(x: Node, approximate: str = "none") -> Node:
    if approximate == "tanh":
        return x * 0.5 * (1 + apply("tanh", (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)))
    return x * 0.5 * (1 + apply("erf", x * math.sqrt(0.5)))


def _nan_to_num(x: Node, nan: Operand, posinf: Operand, neginf: Operand) -> Node:
    finite = where(x.equals(math.inf), posinf, where(x.equals(-math.inf), neginf, x))
    return where(x.equals(x), finite, nan)


def _odd(function: Callable[[Node], Node]) -> Callable[[Node], Node]:
    """From its positive half. Through `abs`, it would have no gradient at 0."""

    def of_any(x: Node) -> Node:
        result = function(where(x < 0, -x, x))
        return where(x < 0, -result, result)

    return of_any


@_odd
def _trunc(x: Node) -> Node:
    return apply("floor", x)


def _round(x: Node, decimals: Node | None = None) -> Node:
    """A half goes to the even neighbour."""
    if decimals is not None:
        raise UnsupportedError("rounding to decimals")

    def nearest(size: Node) -> Node:
        below = apply("floor", size)
        is_odd = below > apply("floor", below * 0.5) * 2
        return where(where(is_odd, size - below >= 0.5, size - below > 0.5), below + 1, below)

    return _odd(nearest)(x)


@_odd
def _asinh(x: Node) -> Node:
    is_large = x > 1e8  # the 1 under the root is then lost, and further on the square overflows
    small, large = where(is_large, 0, x), where(is_large, x, 1)
    excess = small * small / (1 + apply("sqrt", 1 + small * small))
    return where(is_large, apply("log", large) + math.log(2), apply("log1p", small + excess))


def _acosh(x: Node) -> Node:
    """Below -1 it is NaN, but PyTorch's gradient is not, so a mask may hide it."""

    def of_positive(size: Node) -> Node:
        return apply("log1p", size - 1 + apply("sqrt", size - 1) * apply("sqrt", size + 1))

    return _odd(of_positive)(x) + where(x < 0, math.nan, 0)


def _sinc(x: Node) -> Node:
    """The series at 0 is for the second derivative."""
    angle = x * math.pi
    safe = where(x.equals(0), 1, angle)
    return where(x.equals(0), 1 - angle * angle / 6, apply("sin", safe) / safe)


def _logaddexp(a: Node, b: Node) -> Node:
    low, high = where(a < b, a, b), where(a < b, b, a)
    are_infinite = a.equals(b) * is_infinite(a)
    return high + apply("softplus", where(are_infinite, 0, low - high))


def is_infinite(x: Node) -> Node:
    return apply("abs", x).equals(math.inf)


def _named(name: str) -> Callable[..., Node]:
    return lambda *args: apply(name, *args)


ARITHMETIC: dict[str, Callable[..., Node]] = {
    **{name: _named(name) for name in FUNCTIONS if name not in ("eq", "lt", "le", "where")},
    "add": lambda a, b, alpha=1: a + b * alpha,
    "sub": lambda a, b, alpha=1: a - b * alpha,
    "rsub": lambda a, b, alpha=1: b - a * alpha,
    "div": _divide,
    "pow": power,
    "reciprocal": POWERS[-1],
    "addcmul": lambda x, a, b, value=1: x + a * b * value,
    "addcdiv": lambda x, a, b, value=1: x + a / b * value,
    "lerp": lambda start, end, weight: start + (end - start) * weight,
    "minimum": _minimum,
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, max: _clamp(x, None, max),
    "sign": lambda x: (x > 0) - (x < 0),
    "ceil": lambda x: -apply("floor", -x),
    "trunc": _trunc,
    "frac": lambda x: x - _trunc(x),
    "round": _round,
    "exp2": lambda x: apply("pow", 2, x),
    "log2": lambda x: apply("log", x) / math.log(2),
    "log10": lambda x: apply("log", x) / math.log(10),
    "tan": lambda x: apply("sin", x) / apply("cos", x),
    "atan": lambda x: apply("atan2", x, 1),
    "sinh": lambda x: (apply("expm1", x) - apply("expm1", -x)) * 0.5,
    "cosh": lambda x: (apply("exp", x) + apply("exp", -x)) * 0.5,
    "asinh": _asinh,
    "acosh": _acosh,
    "atanh": lambda x: (apply("log1p", x) - apply("log1p", -x)) * 0.5,
    "sinc": _sinc,
    "logaddexp": _logaddexp,
    "nan_to_num": _nan_to_num,
    "relu": lambda x: where(x <= 0, 0, x),
    "threshold": lambda x, threshold, value: where(x <= threshold, value, x),
    "leaky_relu": lambda x, negative_slope=0.01: where(x > 0, x, x * negative_slope),
    "_prelu_kernel": lambda x, weight: where(x > 0, x, x * weight),
    "hardtanh": _hardtanh,
    "hardsigmoid": lambda x: _hardtanh(x + 3, 0, 6) / 6,
    "hardswish": lambda x: x * _hardtanh(x + 3, 0, 6) / 6,
    "hardshrink": lambda x, lambd=0.5: where(apply("abs", x) <= lambd, 0, x),
    "softshrink": lambda x, lambd=0.5: x - _clamp(x, -lambd, lambd),
    "elu": _elu,
    "celu": lambda x, alpha=1: _elu(x, alpha, 1, 1 / alpha),
    "softplus": _softplus,
    "silu": lambda x: x * apply("sigmoid", x),
    "mish": lambda x: x * apply("tanh", _softplus(x)),
    "gelu": _gelu,
    "log_sigmoid_forward": lambda x: -_softplus(-x, 1, 40),
}
COMPARISONS: dict[str, Callable[..., Node]] = {
    "eq": Node.equals,
    "ne": lambda a, b: 1 - a.equals(b),
    "lt": Node.__lt__,
    "le": Node.__le__,
    "gt": Node.__gt__,
    "ge": Node.__ge__,
    "isnan": lambda x: 1 - x.equals(x),
    "isinf": is_infinite,
}
# These may give truth values too, unlike the arithmetic.
LOGIC: dict[str, Callable[..., Node]] = {
    "where": where,
    "masked_fill": lambda x, mask, value: where(mask, value, x),
    "mul": Node.__mul__,
    **dict.fromkeys(("logical_not", "bitwise_not"), lambda x: x.equals(0)),
    **dict.fromkeys(("logical_and", "bitwise_and"), lambda a, b: _true(a) * _true(b)),
    **dict.fromkeys(("logical_or", "bitwise_or"), lambda a, b: _true(_true(a) + _true(b))),
}
