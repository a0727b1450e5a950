"""Runs a step that is one PyTorch operation, with as few calls as it can: each costs host time."""

from collections.abc import Sequence

import torch
from torch import Tensor

from edgefuse.compiler import interpreter, ir
from edgefuse.compiler.codegen.launch_product import product
from edgefuse.compiler.codegen.work import Buffer, Call
from edgefuse.compiler.interpreter import Arguments
from edgefuse.compiler.ir import Node

_MAKE_MEMORY = (*ir.PRODUCTS, "total", "fold", "join")


class CallLauncher:
    def __init__(self, call: Call, real: torch.dtype, results: Sequence[Buffer]) -> None:
        """`results` are those of the whole program, which share their memory with nothing."""
        self._call, self._node, self._real = call, call.result.node, real
        is_only_result = sum(each.node is self._node for each in results) == 1
        self._owns_its_memory = is_only_result and _makes_memory(self._node)
        by_op = {"product": self._product, "outer": self._outer, "join": self._join}
        self._compute = self._copy if call.is_copy else by_op.get(self._node.op, self._interpret)

    def set_up(self, arguments: Arguments) -> None:
        """Unlike a kernel, it has nothing to work out for a graph."""

    def run(self, setup: None, arguments: Arguments, memory: dict[Buffer, Tensor]) -> None:
        """Adds its result to `memory`."""
        call = self._call
        result = self._compute(arguments, *[memory[each] for each in call.operands])
        memory[call.result] = _cast(result, call.result.dtype)

    def _copy(self, arguments: Arguments, source: Tensor) -> Tensor:
        if self._owns_its_memory:
            return source.contiguous()
        return source.to(self._call.result.dtype, copy=True, memory_format=torch.contiguous_format)

    def _product(self, arguments: Arguments, rows: Tensor, source: Tensor) -> Tensor:
        (inner, columns, dtype), view = self._node.attr, self._call.matrix
        assert view is not None
        source = source.contiguous()
        first = source.storage_offset() + view.offset
        matrix = _cast(source.as_strided((inner, columns), view.strides, first), dtype)
        result = product(_as_matrix(rows, inner, dtype), matrix)
        is_shaped = self._node.kind and self._node.size == columns
        return result if is_shaped else result.view(arguments.shape(self._node))

    def _outer(self, arguments: Arguments, left: Tensor, right: Tensor) -> Tensor:
        inner, columns, dtype = self._node.attr
        return product(_as_matrix(left, inner, dtype).t(), _as_matrix(right, columns, dtype)).view(
            -1
        )

    def _join(self, arguments: Arguments, *pieces: Tensor) -> Tensor:
        """Such as the parts of a weight's gradient. Each is cast as it is copied to its place."""
        forms = [each.strided for each in self._node.attr]
        if None in forms or sum(map(len, self._node.attr)) != self._node.size:
            return self._interpret(arguments, *pieces)
        result = pieces[0].new_empty(self._node.size, dtype=self._real)
        for piece, form in zip(pieces, forms, strict=True):
            result.as_strided(*form).copy_(piece.view(form.shape))
        return result

    def _interpret(self, arguments: Arguments, *operands: Tensor) -> Tensor:
        is_product = self._node.op in ir.PRODUCTS
        values = [each if is_product else _cast(each, self._real) for each in operands]
        return interpreter.operation(self._node, values, arguments, self._real)


def _makes_memory(node: Node) -> bool:
    if node.op == "take":  # a view with several axes is copied as it is flattened
        return node.attr.strided is None or len(node.attr.strided.shape) > 1
    return node.op in _MAKE_MEMORY


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype is dtype else tensor.to(dtype)


def _as_matrix(tensor: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    tensor = _cast(tensor, dtype)
    return tensor if tensor.shape[1:] == (width,) else tensor.reshape(-1, width)
