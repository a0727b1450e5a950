"""What one call of PyTorch's Python API computes, found once for each signature.

The call runs on fake tensors. So PyTorch itself resolves every spelling of an operation, checks its
arguments, and applies type promotion and autocast.

A signature is made of tuples, each led by a type:

    (list | tuple | slice, *items)
    (type, value)  for a literal, since 1, 1.0 and True are equal keys

Their other items are a `Form` for a tensor, and `int` or `float` for a number whose value comes at
launch. Both are counted in the order in which they occur.
"""

import functools
import logging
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
from edgefuse.compiler.trace.values import Form, form_of

_READABLE = (
    *(torch.float32, torch.bfloat16, torch.float16, torch.float64),
    *(torch.bool, torch.uint8, torch.int32, torch.int64),
)
_FIRST_MARKER = 7919.125
"""Numbers are traced with unlikely values, by which they are found again."""


class Result(NamedTuple):
    rule: tuple[Any, Node]
    """With its formula, in terms of `operand` and `number` leaves."""
    form: Form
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
        is_special = container or is_in_place or self.aliases or self.has_product
        self.is_arithmetic = not is_special
        """Whether it just gives one new value, as most calls do."""


def thaw_call(args: Any, kwargs: Any, leaf: Callable[[Any], Any]) -> tuple[Any, dict[str, Any]]:
    """The arguments that a signature stands for."""
    positional = _thaw(leaf, args)
    return positional, dict(zip(kwargs[0], _thaw(leaf, kwargs[1]), strict=True)) if kwargs else {}


def _thaw(leaf: Callable[[Any], Any], arg: Any) -> Any:
    if type(arg) is not tuple or arg[0] not in (list, tuple, slice):
        return leaf(arg)
    items = [_thaw(leaf, each) for each in arg[1:]]
    return slice(*items) if arg[0] is slice else arg[0](items)


@functools.lru_cache(maxsize=4096)
def lower(function: Callable[..., Any], args: Any, kwargs: Any, *casting: Any) -> Lowered | str:
    """Or why not. `casting` is the present autocast and default dtypes, which shape the answer."""
    log = logging.getLogger(fake_tensor.__name__)  # it prints the errors of bad arguments
    was_disabled, log.disabled = log.disabled, True
    try:
        with _disable_current_modes(), torch.inference_mode(False), torch.no_grad():
            return _trace(function, args, kwargs)
    except UnsupportedError as error:
        return str(error)
    except Exception:  # the call as written will raise it, if it is an error there too
        return "it does not work row by row on these arguments"
    finally:
        log.disabled = was_disabled


def _trace(function: Callable[..., Any], args: Any, kwargs: Any) -> Lowered:
    restater = Restater()
    operands: list[Tensor] = []
    forms: list[Form] = []
    markers: dict[float, int] = {}

    def leaf(frozen: Any) -> Any:
        if type(frozen) is tuple:
            return frozen[1]
        if type(frozen) is not Form:
            marker = frozen(_FIRST_MARKER + 2 * len(markers))
            markers[marker] = len(markers)
            return marker
        features, axis = frozen.features, frozen.axis
        shape = features if axis is None else (*features[:axis], ROWS, *features[axis:])
        tensor = torch.empty(shape, dtype=frozen.dtype, device=frozen.device)
        if frozen.dtype not in _READABLE:
            raise UnsupportedError(f"an operand of {frozen.dtype}")
        if rows_axis(tensor) != axis or 0 in row_shape(tensor):
            raise UnsupportedError(f"an operand of shape {list(features)}")
        restater.nodes[tensor] = ir.make("operand", (), len(operands), frozen.size)
        operands.append(tensor)
        forms.append(frozen)
        return tensor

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
            slot for slot, each in enumerate(operands) if storage_of(each) == storage_of(tensor)
        ]
        if any(aliased):
            raise UnsupportedError("a view of a later argument")
        (node,) = ir.substitute(nodes[-1:], numbers)
        features = (*tensor.shape[:axis], *tensor.shape[axis + 1 :])
        form = form_of(features, axis, tensor.dtype, forms[0].device)
        is_differentiable = node.op != "detach" and tensor.dtype.is_floating_point
        return Result((rules.lowered, node), form, bool(aliased), is_differentiable)

    written = [k for k, each in enumerate(operands) if any(each is w for w in restater.written)]
    if written and (written != [0] or returned is not operands[0]):
        raise UnsupportedError("a write to an argument")
    if isinstance(returned, list | tuple):
        return Lowered([result_of(each) for each in returned], type(returned))
    return Lowered([result_of(returned)], None, returned is operands[0], bool(written))
