"""Restates ATen operations on fake tensors as an edge program.

A tensor with a row for each edge or node has `ROWS` of them, which no feature dimension has. So its
shape shows where the rows went, and what is found holds for any number of them.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.weak import WeakIdKeyDictionary

from edgefuse.compiler import algebra, ir
from edgefuse.compiler.indexing import Index
from edgefuse.compiler.ir import Node, Product, TypedProduct, apply, where
from edgefuse.compiler.trace import formulas
from edgefuse.compiler.trace.formulas import UnsupportedError

ROWS = 1_000_003
MOST_FEATURES = 2**19  # as in a matrix for each type of edge
_MOST_COMPUTED_FEATURES = 2**16
_LARGEST_SHARED_OPERAND = 2**22
_SMALLEST_TYPED_MATRIX = 256
_MOST_FACTORS = 16  # each is a line of the kernel
_RESHAPES = {"view", "_unsafe_view", "squeeze", "unsqueeze", "alias", "clone", "lift_fresh"}
_MOVES = {
    *("expand", "permute", "transpose", "t", "slice", "select", "diagonal", "flip", "repeat"),
    *("split", "split_with_sizes", "unbind", "cat", "stack"),
}
_FILLS = {"zeros_like": 0, "ones_like": 1, "new_zeros": 0, "new_ones": 1, "zeros": 0, "ones": 1}


def has_rows(tensor: Tensor) -> bool:
    return rows_axis(tensor) is not None


def rows_axis(tensor: Tensor) -> int | None:
    axes = [axis for axis, size in enumerate(tensor.shape) if size >= ROWS]
    if len(axes) > 1 or (axes and tensor.shape[axes[0]] % ROWS):
        raise UnsupportedError("an operation across rows")
    return axes[0] if axes else None


def row_shape(tensor: Tensor) -> tuple[int, ...]:
    """The shape for one row. The rows' dimension is above 1 where a view has merged it."""
    shape = list(tensor.shape)
    if (axis := rows_axis(tensor)) is not None:
        shape[axis] //= ROWS
        if shape[axis] >= ROWS:
            raise UnsupportedError("an operation across rows")
        if not 0 < math.prod(shape) <= MOST_FEATURES:
            raise UnsupportedError(f"a row of {math.prod(shape)} features")
    if math.prod(shape) > _LARGEST_SHARED_OPERAND:
        raise UnsupportedError(f"an operand of shape {shape}")
    return tuple(shape)


def _positions(tensor: Tensor) -> np.ndarray:
    shape = row_shape(tensor)
    return np.arange(math.prod(shape)).reshape(shape)


def _feature_axes(x: Tensor, dims: int | Sequence[int] | None) -> list[int]:
    """The axes that an operation works along, or all for none. It refuses the rows' own."""
    given = [dims] if isinstance(dims, int) else dims or range(x.dim())
    axes = sorted({axis % x.dim() for axis in given})
    if rows_axis(x) in axes:
        raise UnsupportedError("an operation across rows")
    return axes


class Restater(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.nodes: Any = WeakIdKeyDictionary()
        self.written: list[Tensor] = []
        self.views: list[Tensor] = []
        """And what they are views of."""
        self._merged_before: Any = WeakIdKeyDictionary()
        """For a dimension of `a * ROWS * b` that a view has merged, the `a` that is outermost."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "prim" or op is torch.ops.aten.empty.memory_format:  # it gets no node
            return op(*args, **kwargs)
        name = op.overloadpacket.__name__
        if name.endswith("_"):
            name = name[:-1]
            if name in _RESHAPES | _MOVES or any(args[0] is each for each in self.views):
                raise UnsupportedError("a write through a view")
            self.written.append(args[0])
        result = op(*args, **kwargs)
        outputs = tree_leaves(result)
        inputs = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        if op.is_view:
            self.views += [args[0], *outputs]
        if any(map(has_rows, inputs)) and not (has_rows(outputs[0]) or name in _FILLS):
            raise UnsupportedError("an operation across rows")
        if "out" in kwargs or not all(each in self.nodes for each in inputs):
            raise UnsupportedError(f"`{name}`")
        nodes = self._restate(name, op, args, kwargs, outputs)
        for output, node in zip(outputs, nodes, strict=False):  # some have extras for autograd
            self.nodes[output] = node
            self._follow_rows(name, list(filter(has_rows, inputs)), output)
        return result

    def _follow_rows(self, name: str, inputs: list[Tensor], output: Tensor) -> None:
        """Feature `f` of a row must be the `f`th in the order of the shape without the rows."""
        if not inputs or (axis := rows_axis(output)) is None:
            return
        befores = {self._merged_before.get(each, 1) for each in inputs}
        before, merged = max(befores), row_shape(output)[axis]
        if name in _RESHAPES:
            outer = before * math.prod(inputs[0].shape[: rows_axis(inputs[0])])
            before, rest = divmod(outer, math.prod(output.shape[:axis]))
            is_followed = not rest and merged % before == 0
        else:
            sizes = {each.shape[rows_axis(each) or 0] for each in (*inputs, output)}
            is_followed = before == 1 or (len(befores) == len(sizes) == 1 and name not in _MOVES)
        if not is_followed:
            raise UnsupportedError("an operation across rows")
        self._merged_before[output] = before

    def _restate(self, name: str, op: Any, args: Any, kwargs: Any, outputs: Any) -> list[Node]:
        out, size = outputs[0], math.prod(row_shape(outputs[0]))
        if name in _RESHAPES:
            return [self.nodes[args[0]]]
        if name in _MOVES:
            return self._move(op, args, kwargs, outputs)
        if has_rows(out) and size > _MOST_COMPUTED_FEATURES and name != "_to_copy":
            raise UnsupportedError(f"a row of {size} features")
        if name in ("max", "min") and len(outputs) == 2:
            return self._extreme(args[0], args[1], 1 if name == "max" else -1)
        if name in _FILLS or name in ("scalar_tensor", "full_like"):
            return [ir.const(_FILLS.get(name, args[-1]), size)]
        if not (out.is_floating_point() or out.dtype == torch.bool):
            raise UnsupportedError(f"`{name}` with a result in {out.dtype}")
        if name in formulas.COMPARISONS:
            return [self._compare(formulas.COMPARISONS[name], args, out)]
        if name in formulas.LOGIC or (name in formulas.ARITHMETIC and out.is_floating_point()):
            if name == "nan_to_num":
                given, info = [*args[1:], None, None, None], torch.finfo(out.dtype)
                defaults = zip(given, (0, info.max, info.min), strict=False)
                args = (
                    args[0],
                    *(default if value is None else value for value, default in defaults),
                )
            rule = formulas.LOGIC.get(name) or formulas.ARITHMETIC[name]
            if name == "div" and out.is_cuda and not (kwargs or isinstance(args[1], Tensor)):
                rule = formulas.times_reciprocal
            if name == "tanh" and out.is_cuda and out.dtype == torch.bfloat16:
                rule = formulas.ARITHMETIC["rough_tanh"]
            return [self._elementwise(rule, args, kwargs, out)]
        method = getattr(self, f"aten_{name.lstrip('_')}", None)
        if method is None or not (out.is_floating_point() or name == "_to_copy"):
            raise UnsupportedError(f"`{name}`")
        return [method(out, *args, **kwargs)]

    def _broadcast(self, operand: Any, shape: Sequence[int]) -> Any:
        if isinstance(operand, Tensor):
            positions = np.broadcast_to(_positions(operand), shape)
            return ir.take(self.nodes[operand], Index(positions))
        return ir.const(operand, math.prod(shape)) if isinstance(operand, int | float) else operand

    def _elementwise(self, rule: Callable[..., Node], args: Any, kwargs: Any, out: Tensor) -> Node:
        named = {key: self._broadcast(value, row_shape(out)) for key, value in kwargs.items()}
        return rule(*(self._broadcast(arg, row_shape(out)) for arg in args), **named)

    def _compare(self, rule: Callable[..., Node], args: Any, out: Tensor) -> Node:
        """In the operands' own precision: a value must equal its copy that went through memory."""
        nodes = [self._broadcast(arg, row_shape(out)) for arg in args]
        with _disable_current_modes():
            common = torch.result_type(args[0], args[-1])
        dtypes = [
            each.dtype if isinstance(each, Tensor) and each.dim() else common for each in args
        ]
        halves = (torch.bfloat16, torch.float16)
        pairs = zip(nodes, dtypes, strict=True)
        return rule(
            *(ir.rounded(node, dtype) if dtype in halves else node for node, dtype in pairs)
        )

    def _move(self, op: Any, args: Any, kwargs: Any, outputs: list[Tensor]) -> list[Node]:
        """Runs the operation on two rows of real positions, and sees where they land."""
        pieces: list[Node] = []
        width = sum(_positions(each).size for each in tree_leaves(args) if isinstance(each, Tensor))

        def numbered(arg: Any) -> Any:
            if not isinstance(arg, Tensor):
                is_rows = isinstance(arg, int) and arg > 0 and arg % ROWS == 0
                return arg // ROWS * 2 if is_rows else arg
            first = _positions(arg) + sum(piece.size for piece in pieces)
            pieces.append(self.nodes[arg])
            axis = rows_axis(arg)
            return torch.from_numpy(
                np.array(first) if axis is None else np.concatenate([first, first + width], axis)
            )

        with _disable_current_modes():
            moved = [each.numpy() for each in tree_leaves(op(*tree_map(numbered, args), **kwargs))]
        source, nodes = algebra.concatenate(pieces), []
        for output, landed in zip(outputs, moved, strict=True):
            axis = rows_axis(output)
            halves = (landed, landed) if axis is None else np.split(landed, 2, axis)
            first, second = (half.ravel() for half in halves)
            is_shared = not any(
                has_rows(each) for each in tree_leaves(args) if isinstance(each, Tensor)
            )
            if first.size != _positions(output).size or np.any(
                second - first != width * (not is_shared)
            ):
                raise UnsupportedError("an operation across rows")
            nodes.append(ir.take(source, Index(first)))
        return nodes

    def _groups(self, x: Tensor, dims: int | Sequence[int] | None) -> np.ndarray:
        """The positions of `x`, with a row for each result of a reduction over `dims`."""
        axes = _feature_axes(x, dims)
        moved = np.moveaxis(_positions(x), axes, range(-len(axes), 0))
        return moved.reshape(-1, math.prod(x.shape[axis] for axis in axes))

    @staticmethod
    def _to_each(reduced: Node, groups: np.ndarray) -> Node:
        """Each group's result, at every position of the group."""
        return ir.take(reduced, Index(np.argsort(groups, axis=None) // groups.shape[1]))

    def _centred(self, x: Tensor, groups: np.ndarray) -> Node:
        node = self.nodes[x]
        return node - self._to_each(ir.fold_groups(node, groups) / groups.shape[1], groups)

    def _standardised(self, x: Tensor, groups: np.ndarray, eps: float) -> Node:
        centred = self._centred(x, groups)
        variance = ir.fold_groups(centred * centred, groups) / groups.shape[1]
        return centred * self._to_each(apply("rsqrt", variance + eps), groups)

    def _by_channel(self, x: Tensor, vectors: Sequence[Tensor | None]) -> list[Node | None]:
        """Of each vector, the entry that dimension 1 gives to each position of `x`."""
        shape = row_shape(x)
        channels = np.broadcast_to(np.arange(shape[1]).reshape(-1, *[1] * (x.dim() - 2)), shape)
        index = Index(channels)
        return [None if each is None else ir.take(self.nodes[each], index) for each in vectors]

    def _shifted(self, x: Tensor, groups: np.ndarray) -> Node:
        node = self.nodes[x]
        return node - self._to_each(ir.fold_groups(ir.detach(node), groups, "max"), groups)

    def _extreme(self, x: Tensor, dim: int, sign: int) -> list[Node]:
        """And its argmax, which is the first of a tie and gets all of the gradient."""
        groups = self._groups(x, dim)
        length, runs = groups.shape[1], ir.take(self.nodes[x], Index(groups))
        signed = ir.detach(runs if sign > 0 else -runs)
        largest = ir.broadcast(ir.fold(signed, length, "max"), length)
        place = ir.take(ir.positions(length), Index(np.arange(runs.size) % length))
        wins = signed.equals(largest) + (1 - signed.equals(signed))
        argmax = -ir.fold(where(wins, -place, -length), length, "max")
        return [ir.fold(where(place.equals(ir.broadcast(argmax, length)), runs, 0), length), argmax]

    def _unrounded(self, x: Tensor) -> Node:
        """A product rounds its operands anyway."""
        node = self.nodes[x]
        inner = node.args[0] if node.op == "take" else node
        if inner.op != "round_to" or inner.attr != x.dtype:
            return node
        return inner.args[0] if inner is node else ir.take(inner.args[0], node.attr)

    # The rest are found by their names, and take ATen's arguments after the result.

    def aten_detach(self, out: Tensor, x: Tensor) -> Node:
        return ir.detach(self.nodes[x])

    def aten_to_copy(self, out: Tensor, x: Tensor, **options: Any) -> Node:
        if out.device != x.device or out.layout != x.layout:
            raise UnsupportedError("a copy to another device")
        if out.dtype == torch.bool:
            return 1 - self.nodes[x].equals(0)
        is_exact = x.dtype == torch.bool or torch.promote_types(x.dtype, out.dtype) == out.dtype
        return self.nodes[x] if is_exact else ir.rounded(self.nodes[x], out.dtype)

    def aten_sum(self, out: Tensor, x: Tensor, dim: Any = None, *_: Any, **__: Any) -> Node:
        return ir.fold_groups(self.nodes[x], self._groups(x, dim))

    def aten_mean(self, out: Tensor, x: Tensor, dim: Any = None, *_: Any, **__: Any) -> Node:
        return self.aten_sum(out, x, dim) / self._groups(x, dim).shape[1]

    def aten_amax(self, out: Tensor, x: Tensor, dim: Any = None, *_: Any) -> Node:
        return ir.fold_groups(self.nodes[x], self._groups(x, dim), "max")

    def aten_amin(self, out: Tensor, x: Tensor, dim: Any = None, *_: Any) -> Node:
        return -ir.fold_groups(-self.nodes[x], self._groups(x, dim), "max")

    def aten_var(
        self, out: Tensor, x: Tensor, dim: Any = None, correction: Any = None, **_: Any
    ) -> Node:
        groups = self._groups(x, dim)
        centred, lost = self._centred(x, groups), 1 if correction is None else correction
        return ir.fold_groups(centred * centred, groups) / max(groups.shape[1] - lost, 0)

    def aten_std(self, out: Tensor, *args: Any, **options: Any) -> Node:
        return _root(self.aten_var(out, *args, **options))

    def aten_linalg_vector_norm(
        self, out: Tensor, x: Tensor, order: float = 2, dim: Any = None, *_: Any, **__: Any
    ) -> Node:
        node, groups = self.nodes[x], self._groups(x, dim)
        if order == 2:
            return _root(ir.fold_groups(node * node, groups))
        if order in (1, math.inf):
            return ir.fold_groups(apply("abs", node), groups, "sum" if order == 1 else "max")
        if order < 2:  # its second derivative is infinite wherever a feature is 0
            raise UnsupportedError(f"a norm of order {order}")
        powers = formulas.power(apply("abs", node), ir.const(order, node.size))
        return _root(ir.fold_groups(powers, groups), order)

    def aten_norm(self, out: Tensor, x: Tensor, order: Any = None, *args: Any, **_: Any) -> Node:
        return self.aten_linalg_vector_norm(out, x, 2 if order is None else order, *args)

    def aten_prod(self, out: Tensor, x: Tensor, dim: Any = None, *_: Any, **__: Any) -> Node:
        groups = self._groups(x, dim)
        if groups.shape[1] > _MOST_FACTORS:
            raise UnsupportedError(f"a product of {groups.shape[1]} features")
        first, *others = (ir.take(self.nodes[x], Index(column)) for column in groups.T)
        return math.prod(others, start=first)

    def aten_logsumexp(self, out: Tensor, x: Tensor, dim: Any, *_: Any) -> Node:
        node, groups = self.nodes[x], self._groups(x, dim)
        largest = ir.fold_groups(ir.detach(node), groups, "max")
        shift = where(formulas.is_infinite(largest), 0, largest)
        total = ir.fold_groups(apply("exp", node - self._to_each(shift, groups)), groups)
        return apply("log", total) + shift

    def aten_softmax(self, out: Tensor, x: Tensor, dim: int, half_to_float: bool) -> Node:
        groups = self._groups(x, dim)
        weights = apply("exp", self._shifted(x, groups))
        return weights / self._to_each(ir.fold_groups(weights, groups), groups)

    def aten_log_softmax(self, out: Tensor, x: Tensor, dim: int, half_to_float: bool) -> Node:
        groups = self._groups(x, dim)
        shifted = self._shifted(x, groups)
        total = ir.fold_groups(apply("exp", shifted), groups)
        return shifted - self._to_each(apply("log", total), groups)

    def aten_native_layer_norm(
        self, out: Tensor, x: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float
    ) -> Node:
        result = self._standardised(x, self._groups(x, range(-len(shape), 0)), eps)
        result = result if weight is None else result * self._broadcast(weight, row_shape(x))
        return result if bias is None else result + self._broadcast(bias, row_shape(x))

    def aten_native_batch_norm(self, out: Tensor, x: Tensor, *args: Any) -> Node:
        *vectors, training, _, eps = args
        if training or rows_axis(x) == 1:
            raise UnsupportedError("an operation across rows")
        weight, bias, mean, variance = self._by_channel(x, vectors)
        assert mean
        assert variance
        result = (self.nodes[x] - mean) * apply("rsqrt", variance + eps) * (weight or 1)
        return result + bias if bias else result

    def aten_native_group_norm(self, out: Tensor, x: Tensor, *args: Any) -> Node:
        weight, bias = self._by_channel(x, args[:2])
        count, eps = args[-2:]
        samples = self._groups(x, range(1, x.dim()))
        groups = samples.reshape(len(samples) * count, -1)
        result = self._standardised(x, groups, eps) * (weight or 1)
        return result + bias if bias else result

    def aten_glu(self, out: Tensor, x: Tensor, dim: int = -1) -> Node:
        halves = np.split(_positions(x), 2, *_feature_axes(x, dim))
        value, gate = (ir.take(self.nodes[x], Index(half)) for half in halves)
        return value * apply("sigmoid", gate)

    def aten_roll(self, out: Tensor, x: Tensor, shifts: Any, dims: Any = ()) -> Node:
        """Not one of `_MOVES`: on their two rows, an even shift across rows would not show."""
        _feature_axes(x, dims)
        return ir.take(self.nodes[x], Index(np.roll(_positions(x), shifts, dims or None)))

    def aten_constant_pad_nd(self, out: Tensor, x: Tensor, pad: Any, value: float = 0) -> Node:
        _feature_axes(x, [-1 - k // 2 for k, count in enumerate(pad) if count] or -1)
        with _disable_current_modes():
            padded = torch.constant_pad_nd(torch.from_numpy(_positions(x)), pad, -1).numpy().ravel()
        kept, added = np.flatnonzero(padded >= 0), np.flatnonzero(padded < 0)
        if not len(kept):
            raise UnsupportedError("padding that keeps no feature")
        node = ir.take(self.nodes[x], Index(padded[kept]))
        if not len(added):
            return node
        pieces = [node, ir.const(value, len(added))]
        return ir.join(pieces, [Index(kept), Index(added)], len(padded))

    def aten_linalg_cross(self, out: Tensor, a: Tensor, b: Tensor, dim: int = -1) -> Node:
        _feature_axes(out, dim)

        def rolled(x: Tensor, shift: int) -> Node:
            positions = np.broadcast_to(_positions(x), row_shape(out))
            return ir.take(self.nodes[x], Index(np.roll(positions, -shift, dim)))

        return rolled(a, 1) * rolled(b, 2) - rolled(a, 2) * rolled(b, 1)

    def aten_mm(self, out: Tensor, x: Tensor, matrix: Tensor) -> Node:
        if not has_rows(x) and rows_axis(matrix) == 1 and matrix.shape[1] == ROWS:  # `W @ x.T`
            shape = Product(x.shape[1], x.shape[0], out.dtype)
            weight = ir.transposed(self._unrounded(x), *x.shape)
            return ir.product(self._unrounded(matrix), weight, shape)
        if rows_axis(x) != 0 or has_rows(matrix):
            raise UnsupportedError("an operation across rows")
        shape = Product(x.shape[1], matrix.numel() // x.shape[1], out.dtype)
        return ir.product(self._unrounded(x), self._unrounded(matrix), shape)

    aten_mv = aten_mm

    def aten_addmm(
        self, out: Tensor, bias: Tensor, *factors: Tensor, beta: float = 1, alpha: float = 1
    ) -> Node:
        multiply = self.aten_bmm if out.dim() == 3 else self.aten_mm
        product = multiply(out, *factors) * alpha
        return product + self._broadcast(bias, row_shape(out)) * beta if beta else product

    aten_baddbmm = aten_addmm

    def aten_bmm(self, out: Tensor, a: Tensor, b: Tensor) -> Node:
        if rows_axis(a) == 2:
            raise UnsupportedError("an operation across rows")
        (groups, m, inner), n = row_shape(a), row_shape(b)[2]
        is_a_matrix = inner > 4 and inner * max(m, n) >= _SMALLEST_TYPED_MATRIX
        is_too_much = math.prod(row_shape(out)) * inner > algebra.MOST_MULTIPLICATIONS
        if (is_a_matrix or is_too_much) and rows_axis(a) == rows_axis(b) == 0:
            left, right = self._unrounded(a), self._unrounded(b)
            if m <= n:
                return ir.typed_product(left, right, TypedProduct(groups, inner, n, out.dtype))
            shape = TypedProduct(groups, inner, m, out.dtype, is_transposed=True)
            swapped = ir.typed_product(ir.transposed(right, inner, n), left, shape)
            return ir.transposed(swapped, n, m)
        if is_too_much:
            raise UnsupportedError("a product with a large matrix for each row")
        of_a, of_b = _positions(a)[:, :, None, :], _positions(b).transpose(0, 2, 1)[:, None]
        return algebra.contract(self.nodes[a], self.nodes[b], *np.broadcast_arrays(of_a, of_b))


def _root(x: Node, order: float = 2) -> Node:
    """As in a norm, whose gradient at 0 is 0."""
    root = formulas.power(where(x.equals(0), 1, x), ir.const(1 / order, x.size))
    return where(x.equals(0), 0, root)
