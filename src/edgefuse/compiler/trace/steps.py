"""Turns each kind of call into a pending step, or gives None if the call must run as it is."""

import contextlib
import functools
import itertools
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from edgefuse.compiler.codegen.blocks import needs_blocks
from edgefuse.compiler.codegen.launch import why_no_kernels
from edgefuse.compiler.codegen.launch_chain import chip_of
from edgefuse.compiler.ir import EDGE, SHARED, TABLE, Kind
from edgefuse.compiler.trace import calls, rules
from edgefuse.compiler.trace.aten import MOST_FEATURES
from edgefuse.compiler.trace.deferred import Deferred, computed, pending_value, pending_values
from edgefuse.compiler.trace.formulas import UnsupportedError
from edgefuse.compiler.trace.ids import Ids, hint, is_dense, label, labels, version_of, widths
from edgefuse.compiler.trace.lowering import lower
from edgefuse.compiler.trace.pending import Pending
from edgefuse.compiler.trace.report import Report, users_line
from edgefuse.compiler.trace.signature import Signature, name_of
from edgefuse.compiler.trace.values import NO_ROWS, Rows, Step, Use, Value
from edgefuse.context import is_cuda

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
# With one row, a broadcast could not be told from a row-wise operation.
_TOO_FEW = (0, 1)
_MOST_ROWS_PER_EDGE = 16
"""From a table larger than that, a gather is less work than a pass over its rows."""
MANY_MESSAGES = {"cuda": 2**16}
_NARROWEST_MESSAGE = 16
_SYMMETRIC = ("add", "sub", "mul", "div")
_serials = itertools.count()


class Steps:
    def __init__(self, pending: Pending) -> None:
        self.pending = pending
        self.reports: tuple[Report, ...] = ()
        """Of the layers that are running."""

    def is_plain(self, tensor: Tensor) -> bool:
        kind = type(tensor)
        if kind is Deferred:
            return True
        is_known = kind in (Tensor, Parameter) or (
            self.pending.is_traced and kind.__module__.startswith("torch._subclasses")
        )
        return is_known and tensor.layout is torch.strided and not tensor.is_nested

    def gather(self, call: calls.Gather) -> Tensor | None:
        table, dim, index, wraps = call
        features = None if _picks_features(table, dim, index) else self._features(table, dim)
        if features is None or not (ids := self._ids(index, dim, table.device, wraps)):
            return None
        dim, num_edges, use = dim % table.dim(), ids.tensor.shape[0], (ids, table.shape[dim])
        if not is_dense(use[1], num_edges, _MOST_ROWS_PER_EDGE):
            return None
        if (value := pending_value(table)) and value.is_fill:
            computed(table)
        rows = Rows(EDGE, num_edges, label(num_edges), use)
        operands = [self._use(table, TABLE, dim, ids)]
        step = self._step((rules.gather,), operands, rows, math.prod(features), table.dtype)
        step.ids, step.as_written = use, functools.partial(_index, ids, dim, wraps)
        return self.pending.defer(step, features, dim, table.device)

    def scatter(self, call: calls.Scatter, is_in_place: bool) -> Tensor | None:
        start, dim, source = call.start, call.dim, call.source
        if _picks_features(start, dim, call.ids):
            return None
        features, device = self._features(start, dim), start.device
        is_alike = (source.dtype, source.device, source.dim()) == (start.dtype, device, start.dim())
        if features is None or not is_alike or self._features(source, dim) != features:
            return None
        if not self._is_worth_a_pass(call):
            return None
        dim, ids = dim % start.dim(), self._ids(call.ids, dim, device, call.wraps)
        if not ids or label(source.shape[dim]) != label(ids.tensor.shape[0]):
            return None
        messages, table = self._use(source, EDGE, dim), self._use(start, TABLE, dim, ids)
        # Other tensors may share a real target's memory, so it must be written to at once.
        target = computed(start) if is_in_place and not self._can_rebind(table[0]) else None
        table = table if target is None else self._use(target.clone(), TABLE, dim)
        use, rule = (ids, start.shape[dim]), (rules.scatter, call.reduce, call.include_self)
        rows = Rows(TABLE, use[1], label(use[1]), use, ids)
        step = self._step(rule, [table, messages], rows, math.prod(features), start.dtype)
        step.ids = use
        onto = start if is_in_place and target is None else None
        result = self.pending.defer(step, features, dim, device, onto)
        if target is None:
            return result
        result = computed(result)
        self.pending.protect(target)
        return target.copy_(result)

    def _is_worth_a_pass(self, call: calls.Scatter) -> bool:
        """Stored messages are, if other work may share the pass, or if PyTorch would need atomics
        for many. A degree is, of sorted ids."""
        source = pending_value(call.source)
        if source and source.step.rows is not NO_ROWS:
            return True
        rows, size = (hint(n) or 0 for n in (call.source.shape[call.dim], call.source.numel()))
        fewest = MANY_MESSAGES.get(call.source.device.type, math.inf)
        is_many = rows >= fewest and size >= rows * _NARROWEST_MESSAGE
        if is_many and is_dense(call.start.shape[call.dim], rows, _MOST_ROWS_PER_EDGE):
            return True
        if not pending_values((call.start, call.source, call.ids)):
            return False
        if any(value.step.rows is not NO_ROWS for value in self.pending.live()):
            return True
        is_plain = source is not None and self.is_plain(call.ids) and not pending_value(call.ids)
        return is_plain and Ids.key(call.ids, call.dim % call.ids.dim()) in self.pending.ids

    def fill(self, call: calls.Fill) -> Tensor | None:
        """The start of a scatter, or the ones that count a degree, need never exist."""
        sizes = labels(call.shape)
        is_usable = call.dtype in _FLOATS and any(size not in _TOO_FEW for size in sizes)
        is_usable = is_usable and not any(isinstance(size, int) and size <= 0 for size in sizes)
        if not (is_usable and self.pending.has_begun) or why_no_kernels(call.device):
            return None
        step = self._step((rules.fill, call.value), [], NO_ROWS, 0, call.dtype)
        step.as_written = call.run
        return self.pending.defer(step, tuple(call.shape), 0, call.device)

    def widen(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Puts off a call on a per-edge input, if its result is too large or can stay on chip."""
        pair = [each for each in args[:2] if isinstance(each, Tensor) and self.is_plain(each)]
        if len(pair) < 2 or not (pair[0].dim() and pair[1].dim()):
            return None
        for x, other in (pair, pair[::-1]) if name_of(func) in _SYMMETRIC else (pair,):
            if x.dim() > 1 and label(x.shape[0]) in self.pending.edge_counts:
                sizes = (x.shape[0], x.shape[-1], calls.WIDTHS[func](x, other))
                num_edges, before, after = (hint(size) or 0 for size in sizes)
                is_large = after > before and needs_blocks(num_edges, after, x.device)
                if is_large or (after >= before and chip_of(x.device)):
                    return self._on_edges(x, func, args, kwargs)
        return None

    def _on_edges(self, x: Tensor, func: Any, args: Any, kwargs: Any) -> Any:
        if why_no_kernels(x.device) or (features := self._features(x, 0)) is None:
            return None
        # If it meets no gather, these ids tell its program how many edges there are.
        ids = Ids(torch.zeros(1, dtype=torch.int32, device=x.device).expand(x.shape[0]))
        rows = Rows(EDGE, x.shape[0], label(x.shape[0]), (ids, 1))
        operands = [self._use(x, EDGE, 0)]
        step = self._step((rules.same,), operands, rows, math.prod(features), x.dtype)
        handle = self.pending.defer(step, features, 0, x.device)
        args = [handle if each is x else each for each in args]
        with contextlib.suppress(UnsupportedError):
            return self.row_wise(func, args, kwargs, [handle._value])
        return None

    def repeat_ids(self, call: calls.RepeatedIds) -> Tensor | None:
        """A gather or a scatter needs only the vector."""
        ids, shape = call
        if not self.is_plain(ids) or type(ids) is Deferred or why_no_kernels(ids.device):
            return None
        step = self._step((calls.RepeatedIds,), [self._use(ids, SHARED, 0)], NO_ROWS, 0, ids.dtype)
        step.as_written = lambda x: x.expand(shape).clone(memory_format=torch.contiguous_format)
        return self.pending.defer(step, tuple(shape), 0, ids.device)

    def dropout(self, call: calls.Dropout) -> Tensor | None:
        x, value = call.x, pending_value(call.x)
        if not call.is_training or call.probability == 0:
            return x
        if not value or value.step.rows.kind is not EDGE or not x.is_floating_point():
            return None
        if call.is_in_place and not self._can_rebind(value):
            return None
        seed = self._use(torch.randint(2**62, (1,), device=x.device), SHARED, 0)
        operands = [(value, EDGE, value.axis), seed]
        step = self._step((rules.dropout,), operands, value.step.rows, value.step.size, x.dtype)
        step.scalars = [call.probability]
        onto = x if call.is_in_place else None
        return self.pending.defer(step, value.features, value.axis, x.device, onto)

    def row_wise(self, func: Any, args: Any, kwargs: Any, values: list[Value]) -> Any:
        """`values` are those of the deferred arguments."""
        leader = values[0]
        for value in values:
            if value.step.rows.kind > leader.step.rows.kind:
                leader = value
        rows, device = leader.step.rows, leader.device
        if rows is NO_ROWS:
            return None
        signature = Signature(name_of(func), leader, args, kwargs)
        lowered = lower(func, signature.args, signature.kwargs, device, *_casting(device))
        if isinstance(lowered, str):
            raise UnsupportedError(lowered)
        if rows.kind is TABLE and (lowered.has_product or self._is_for_inductor(func, signature)):
            return None

        operands = [self._operand(*each, rows, device) for each in signature.tensors]
        if leader.tensor is not None and all(use[0].tensor is not None for use in operands):
            return None
        first, base, is_in_place = signature.tensors[0][0], operands[0][0], lowered.is_in_place
        if is_in_place and not self._can_rebind(base):
            raise UnsupportedError("a write to memory that other tensors may share")
        if lowered.aliases and not is_in_place:
            if base.tensor is not None or base.is_fill:
                return None
            if lowered.returns_first and base.base is None:
                return first

        handles: list[Deferred] = []
        onto = first if is_in_place else None
        for rule, features, axis, size, dtype, aliases, is_differentiable in lowered.results:
            step = self._step(rule, operands, rows, size, dtype, is_differentiable)
            step.scalars = signature.numbers
            if lowered.has_product:
                step.product_at, self.pending.has_products = users_line(), True
            handle = self.pending.defer(step, features, axis, device, onto)
            if aliases and not is_in_place:
                handle._value.base, base.has_views = base.base or base, True
                place = len(handles) if lowered.container else None
                step.as_written = signature.view(func, place, base.axis)
            handles.append(handle)
        return lowered.container(handles) if lowered.container else handles[0]

    def _is_for_inductor(self, func: Any, signature: Signature) -> bool:
        """On the nodes, it fuses these with what follows: a concatenation, a bias or a norm, and
        a narrow factor, such as a degree, of a wide tensor."""
        if not self.pending.is_traced:
            return False
        widest = max(
            value.step.size for value in pending_values(each for each, _ in signature.tensors)
        )
        return name_of(func) in ("cat", "stack") or any(
            each.requires_grad
            if axis is None
            else math.prod(self._features(each, axis) or ()) > widest
            for each, axis in signature.tensors
        )

    def _step(
        self,
        rule: Any,
        operands: list[Use],
        rows: Rows,
        size: int,
        dtype: torch.dtype,
        is_differentiable: bool = True,
    ) -> Step:
        is_wanted = False
        for value, _, _ in operands:
            is_wanted |= value.requires_grad
        passes = is_differentiable and dtype.is_floating_point and torch.is_grad_enabled()
        requires_grad, is_cut = is_wanted and passes, is_wanted and not passes
        return Step(
            rule, operands, rows, size, dtype, requires_grad, is_cut, self.reports, next(_serials)
        )

    def _can_rebind(self, value: Value) -> bool:
        """Whether a write to it is no more than giving its handle a new value."""
        if value.tensor is not None or value.base or self.pending.relatives(value):
            return False
        return torch.is_grad_enabled() or not value.requires_grad

    def _ids(self, index: Any, dim: int, device: torch.device, wraps: bool) -> Ids | None:
        index = index.as_tensor() if hasattr(index, "as_tensor") else computed(index)  # an `Index`
        if not self.is_plain(index) or index.device != device:
            return None
        dim %= index.dim()
        if label(index.shape[dim]) in _TOO_FEW:
            return None
        key, known = Ids.key(index, dim), self.pending.ids
        ids = known.get(key)
        if ids is None or ids.version != version_of(index):
            if index.dim() > 1:
                index = index[(*[0] * dim, slice(None), *[0] * (index.dim() - dim - 1))]
            ids = known[key] = Ids(index)
            self.pending.note_edges(index.shape[0], device)
        ids.wraps &= wraps
        return ids

    def _features(self, tensor: Tensor, dim: int) -> tuple[int, ...] | None:
        """Its shape without the rows in `dim`, if a kernel can take it."""
        if not self.is_plain(tensor) or tensor.dtype not in _FLOATS or tensor.dim() == 0:
            return None
        if why := why_no_kernels(tensor.device):
            raise UnsupportedError(why)
        shape = list(tensor.shape)
        has_rows, features = label(shape.pop(dim)) not in _TOO_FEW, widths(shape)
        return features if has_rows and 0 < math.prod(features) <= MOST_FEATURES else None

    def _operand(self, tensor: Tensor, axis: int | None, rows: Rows, device: torch.device) -> Use:
        if not self.is_plain(tensor):
            raise UnsupportedError(f"an operand of type {type(tensor).__name__}")
        if tensor.device != device:
            if tensor.dim() or not tensor.is_cpu:
                raise UnsupportedError("operands on two devices")
            tensor = computed(tensor).to(device)
        if axis is None:
            return self._use(tensor, SHARED, 0)
        return self._use(tensor, rows.kind, axis, rows.ids)

    def _use(self, tensor: Tensor, kind: Kind, axis: int, ids: Ids | None = None) -> Use:
        """It is computed first if it has other rows than the program has in that place."""
        if type(tensor) is Deferred and (value := tensor._value).tensor is None:
            rows = value.step.rows
            fits = rows.kind is kind and value.axis == axis and (kind is EDGE or rows.ids is ids)
            if kind and (fits or value.is_fill):
                return value, kind, axis
            tensor = computed(tensor)
        return self.pending.value_of(tensor), kind, axis


def _picks_features(table: Tensor, dim: int, index: Tensor) -> bool:
    """As `x[:, columns]` does. Taken for a gather, it would need a kernel for each size of `x`."""
    if dim in (0, -table.dim()):
        return False
    num_ids = index.shape[dim if index.dim() > 1 else 0]
    return (hint(math.prod(table.shape[:dim])) or 0) >= (hint(num_ids) or 0)


def _index(ids: Ids, dim: int, wraps: bool, table: Tensor) -> Tensor:
    if wraps:
        key: Any = (*[slice(None)] * dim, ids.tensor)
        return table[key]
    return table.index_select(dim, ids.tensor)


def _casting(device: torch.device) -> tuple[Any, torch.dtype]:
    kind = "cuda" if is_cuda(device) else "cpu"
    autocast = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
    return autocast, torch.get_default_dtype()
