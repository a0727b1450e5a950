"""What one call of PyTorch's Python API computes, found once for each signature.

The call runs on fake tensors. So PyTorch itself resolves every spelling of an operation, checks its
arguments, and applies type promotion and autocast.

A signature is made of tuples, each led by a type:

    (list | tuple | slice, *items)
    (Operand, *its fields)
    (Number, *its fields)
    (type, value)  for a literal, since 1, 1.0 and True are equal keys
"""

import functools
import logging
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses import fake_tensor
from torch.utils._python_dispatch import _disable_current_modes

from edgefuse.compiler import ir
from edgefuse.compiler.ir import Node
from edgefuse.compiler.trace import rules
from edgefuse.compiler.trace.aten import ROWS, Restater, row_shape, rows_axis
from edgefuse.compiler.trace.formulas import UnsupportedError
from edgefuse.compiler.trace.ids import storage_of

_READABLE = (
    *(torch.float32, torch.bfloat16, torch.float16, torch.float64),
    *(torch.bool, torch.uint8, torch.int32, torch.int64),
)


class Operand(NamedTuple):
    """A tensor in a signature."""

    slot: int
    axis: int | None
    """The dimension of its rows, if it has any."""
    features: tuple[int, ...]
    dtype: torch.dtype


class Number(NamedTuple):
    """A Python number in a signature, whose value comes at launch."""

    slot: int
    kind: type

    @property
    def marker(self) -> float:
        """An unlikely value to trace with, by which it is found again."""
        return self.kind(7919.125 + 2 * self.slot)


class Result(NamedTuple):
    rule: tuple[Any, Node]
    """With its formula, in terms of `operand` and `number` leaves."""
    features: tuple[int, ...]
    axis: int
    size: int
    dtype: torch.dtype
    aliases: bool
    """Whether it may share the memory of the first operand."""
    is_differentiable: bool


class Lowered:
    def __init__(
        self,
        results: list[Result],
        container: type | None = None,
        returns_first: bool = False,
        is_in_place: bool = False,
    ) -> None:
        """`container` holds several results. A call `returns_first` if it gives that operand."""
        self.results, self.container = results, container
        self.returns_first, self.is_in_place = returns_first, is_in_place
        self.aliases = any(result.aliases for result in results)
        nodes = ir.ordered(result.rule[1] for result in results)
        self.has_product = any(node.op in ir.PRODUCTS for node in nodes)


def thaw_call(args: Any, kwargs: Any, leaf: Callable[[Any], Any]) -> tuple[Any, dict[str, Any]]:
    """The arguments that a signature stands for."""
    named = dict(zip(kwargs[0], _thaw(leaf, kwargs[1]), strict=True)) if kwargs else {}
    return _thaw(leaf, args), named


def _thaw(leaf: Callable[[Any], Any], arg: Any) -> Any:
    if arg[0] not in (list, tuple, slice):
        return leaf(arg)
    items = [_thaw(leaf, each) for each in arg[1:]]
    return slice(*items) if arg[0] is slice else arg[0](items)


@functools.lru_cache(maxsize=4096)
def lower(
    function: Callable[..., Any], args: Any, kwargs: Any, device: torch.device, *casting: Any
) -> Lowered | str:
    """Or why not. `casting` is the present autocast and default dtypes, which shape the answer."""
    log = logging.getLogger(fake_tensor.__name__)  # it prints the errors of bad arguments
    was_disabled, log.disabled = log.disabled, True
    try:
        with _disable_current_modes(), torch.inference_mode(False), torch.no_grad():
            return _trace(function, args, kwargs, device)
    except UnsupportedError as error:
        return str(error)
    except Exception:  # the call as written will raise it, if it is an error there too
        return "it does not work row by row on these arguments"
    finally:
        log.disabled = was_disabled


def _trace(function: Callable[..., Any], args: Any, kwargs: Any, device: torch.device) -> Lowered:
    restater = Restater()
    operands: dict[int, Tensor] = {}
    markers: dict[float, int] = {}

    def leaf(frozen: Any) -> Any:
        if frozen[0] is Number:
            number = Number(*frozen[1:])
            markers[number.marker] = number.slot
            return number.marker
        if frozen[0] is not Operand:
            return frozen[1]
        slot, axis, features, dtype = Operand(*frozen[1:])
        if slot not in operands:
            shape = features if axis is None else (*features[:axis], ROWS, *features[axis:])
            tensor = operands[slot] = torch.empty(shape, dtype=dtype, device=device)
            if dtype not in _READABLE:
                raise UnsupportedError(f"an operand of {dtype}")
            if rows_axis(tensor) != axis or 0 in row_shape(tensor):
                raise UnsupportedError(f"an operand of shape {list(features)}")
            restater.nodes[tensor] = ir.make("operand", (), slot, math.prod(features))
        return operands[slot]

    with fake_tensor.FakeTensorMode():
        positional, named = thaw_call(args, kwargs, leaf)
        with restater:
            returned = function(*positional, **named)

    def result_of(tensor: Any) -> Result:
        axis = rows_axis(tensor) if isinstance(tensor, Tensor) else None
        if axis is None or tensor.shape[axis] != ROWS:
            raise UnsupportedError("an operation across rows")
        if tensor not in restater.nodes:
            raise UnsupportedError("a result that is not supported")
        nodes = ir.ordered([restater.nodes[tensor]])
        numbers = {
            node: ir.make("number", (), markers[node.attr], node.size)
            for node in nodes
            if node.op == "const" and node.attr in markers
        }
        if len({node.attr for node in numbers}) < len(markers):
            raise UnsupportedError("a number that is not used as it is")
        aliased = [
            slot for slot, each in operands.items() if storage_of(each) == storage_of(tensor)
        ]
        if any(aliased):
            raise UnsupportedError("a view of a later argument")
        (node,) = ir.substitute(nodes[-1:], numbers)
        features = (*tensor.shape[:axis], *tensor.shape[axis + 1 :])
        rule, is_differentiable = (rules.lowered, node), node.op != "detach"
        return Result(
            rule, features, axis, node.size, tensor.dtype, bool(aliased), is_differentiable
        )

    written = [slot for slot, each in operands.items() if any(each is w for w in restater.written)]
    if written and (written != [0] or returned is not operands[0]):
        raise UnsupportedError("a write to an argument")
    if isinstance(returned, list | tuple):
        return Lowered([result_of(each) for each in returned], type(returned))
    return Lowered([result_of(returned)], None, returned is operands[0], bool(written))
