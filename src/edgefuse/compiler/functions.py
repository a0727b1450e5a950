"""The elementwise functions: for each, PyTorch's version, its C++ and its derivatives.

Truth values are 0 and 1. The C++ calls the `*_functions` headers of csrc/compiler.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from edgefuse.compiler.ir import Node, apply, where


class Function(NamedTuple):
    reference: Callable[..., Tensor]
    code: str
    derivatives: Callable[..., Sequence[Node | None]] | None = None
    """From the result's gradient `g`, the result `y` and the arguments, to their gradients."""
    is_costly: bool = False
    """Then it pays to compute it once for a node, and not again for each edge."""


def _of_maximum(g: Node, y: Node, a: Node, b: Node) -> list[Node]:
    shared = where(a.equals(b), g * 0.5, g)
    return [where(a < b, 0, shared), where(a > b, 0, shared)]


def _of_power(g: Node, y: Node, base: Node, power: Node) -> list[Node]:
    by_base = where(power.equals(0), 0, g * (power * apply("pow", base, power - 1)))
    is_flat = base.equals(0) * (power >= 0)
    return [by_base, g * where(is_flat, 0, y * apply("log", where(is_flat, 1, base)))]


def _costly(name: str, derivative: Callable[[Node, Node, Node], Node]) -> Function:
    return Function(getattr(torch, name), f"ef_{name}({{0}})", lambda *a: [derivative(*a)], True)


FUNCTIONS = {
    "add": Function(torch.add, "{0} + {1}", lambda g, y, a, b: [g, g]),
    "sub": Function(torch.sub, "{0} - {1}", lambda g, y, a, b: [g, -g]),
    "mul": Function(torch.mul, "{0} * {1}", lambda g, y, a, b: [g * b, g * a]),
    "div": Function(torch.div, "{0} / {1}", lambda g, y, a, b: [g / b, -(g / b * y)], True),
    "neg": Function(torch.neg, "-{0}", lambda g, y, x: [-g]),
    "abs": Function(torch.abs, "ef_abs({0})", lambda g, y, x: [g * ((x > 0) - (x < 0))]),
    "maximum": Function(torch.maximum, "ef_maximum({0}, {1})", _of_maximum),
    "where": Function(
        lambda condition, a, b: torch.where(condition != 0, a, b),
        "ef_select({0} != 0, {1}, {2})",
        lambda g, y, condition, a, b: [None, where(condition, g, 0), where(condition, 0, g)],
    ),
    "eq": Function(torch.eq, "ef_select({0} == {1}, Real(1), Real(0))"),
    "lt": Function(torch.lt, "ef_select({0} < {1}, Real(1), Real(0))"),
    "le": Function(torch.le, "ef_select({0} <= {1}, Real(1), Real(0))"),
    "floor": Function(torch.floor, "ef_floor({0})"),
    "pow": Function(torch.pow, "ef_pow({0}, {1})", _of_power, True),
    "atan2": Function(
        torch.atan2,
        "ef_atan2({0}, {1})",
        lambda g, y, a, b: [g * b / (a * a + b * b), -(g * a / (a * a + b * b))],
        True,
    ),
    "sqrt": _costly("sqrt", lambda g, y, x: g / (y * 2)),
    "rsqrt": _costly("rsqrt", lambda g, y, x: g * -0.5 * (y * y * y)),
    "exp": _costly("exp", lambda g, y, x: g * y),
    "expm1": _costly("expm1", lambda g, y, x: g * (y + 1)),
    "log": _costly("log", lambda g, y, x: g / x),
    "log1p": _costly("log1p", lambda g, y, x: g / (x + 1)),
    "sigmoid": _costly("sigmoid", lambda g, y, x: g * ((1 - y) * y)),
    "softplus": Function(
        lambda x: torch.logaddexp(x, x.new_zeros(())),
        "ef_softplus({0})",
        lambda g, y, x: [g * apply("sigmoid", x)],
        True,
    ),
    "tanh": _costly("tanh", lambda g, y, x: g * (1 - y * y)),
    "rough_tanh": Function(torch.tanh, "ef_rough_tanh({0})", lambda g, y, x: [g * (1 - y * y)]),
    "erf": _costly("erf", lambda g, y, x: g * (apply("exp", -(x * x)) * (2 / math.sqrt(math.pi)))),
    "sin": _costly("sin", lambda g, y, x: g * apply("cos", x)),
    "cos": _costly("cos", lambda g, y, x: -(g * apply("sin", x))),
    "asin": _costly("asin", lambda g, y, x: g / apply("sqrt", 1 - x * x)),
    "acos": _costly("acos", lambda g, y, x: -(g / apply("sqrt", 1 - x * x))),
}
