"""Turns each kind of call into a pending step, or gives None if the call must run as it is."""

import contextlib
import functools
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
from edgefuse.compiler.trace.report import users_line
from edgefuse.compiler.trace.signature import Signature, name_of
from edgefuse.compiler.trace.values import NO_ROWS, Form, Rows, Step, Use, Value, form_of

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
# With one row, a broadcast could not be told from a row-wise operation.
_TOO_FEW = (0, 1)
_MOST_ROWS_PER_EDGE = 16
"""From a table larger than that, a gather is less work than a pass over its rows."""
MANY_MESSAGES = {"cuda": 2**16}
_NARROWEST_MESSAGE = 16
_SYMMETRIC = ("add", "sub", "mul", "div")
_GATHER = (rules.gather,)


class Steps:
    def __init__(self, pending: Pending) -> None:
        self.pending = pending
        # Symbolic sizes cannot be keys.
        self._form_of_rows = _form_of_rows.__wrapped__ if pending.is_traced else _form_of_rows

    def is_plain(self, tensor: Tensor) -> bool:
        kind = type(tensor)
        if kind is Deferred:
            return True
        is_known = kind in (Tensor, Parameter) or (
            self.pending.is_traced and kind.__module__.startswith("torch._subclasses")
        )
        return is_known and tensor.layout is torch.strided and not tensor.is_nested

    def gather(self, call: calls.Gather) -> Tensor | None:
        table, dim, wraps = call.table, call.dim, call.wraps
        if dim and _picks_features(table, dim, call.ids):
            return None
        form, num_rows = self._form(table, dim)
        if form is None or not (ids := self._ids(call.ids, dim, form.device, wraps)):
            return None
        if not is_dense(num_rows, ids.length, _MOST_ROWS_PER_EDGE):
            return None
        if type(table) is Deferred and table._value.is_fill:
            computed(table)
        dim, use = form.axis or 0, (ids, num_rows)
        operands, rows = [self._use(table, TABLE, dim, ids)], Rows(EDGE, ids.length, ids.label, use)
        handle = self.pending.defer(_GATHER, operands, rows, form)
        step = handle._value.step
        step.ids, step.as_written = use, functools.partial(_index, ids, dim, wraps)
        return handle

    def scatter(self, call: calls.Scatter, is_in_place: bool) -> Tensor | None:
        start, dim, source = call.start, call.dim, call.source
        if dim and _picks_features(start, dim, call.ids):
            return None
        form, num_rows = self._form(start, dim)
        if form is None or source.dim() != len(form.features) + 1:
            return None
        source_form, num_edges = self._form(source, dim)
        if not form.equals(source_form) or not self._is_worth_a_pass(call):
            return None
        dim = form.axis or 0
        ids = self._ids(call.ids, dim, form.device, call.wraps)
        if not ids or label(num_edges) != ids.label:
            return None
        messages, table = self._use(source, EDGE, dim), self._use(start, TABLE, dim, ids)
        # Other tensors may share a real target's memory, so it must be written to at once.
        target = computed(start) if is_in_place and not self._can_rebind(table[0]) else None
        table = table if target is None else self._use(target.clone(), TABLE, dim)
        use, rule = (ids, num_rows), (rules.scatter, call.reduce, call.include_self)
        rows = Rows(TABLE, num_rows, label(num_rows), use, ids)
        onto = start if is_in_place and target is None else None
        result = self.pending.defer(rule, [table, messages], rows, form, onto)
        result._value.step.ids = use
        if target is None:
            return result
        result = computed(result)
        self.pending.protect(target)
        return target.copy_(result)

    def aggregate(
        self, messages: Value, index: Tensor, dim: int, num_rows: int, reduce: str
    ) -> Tensor | None:
        """The "sum" or "mean" of PyG's `scatter`, which as written takes 5 or 13 calls."""
        edges, form, axis = messages.step.rows, messages.step.form, messages.step.axis
        if edges.kind is not EDGE or dim not in (axis, axis - len(messages.shape)):
            return None
        if form.dtype not in _FLOATS or not 0 < form.size <= MOST_FEATURES or num_rows < 2:
            return None
        if type(index) is not Tensor or index.dtype is not torch.int64 or index.dim() != 1:
            return None
        ids = self._ids(index, 0, form.device, wraps=False)
        if not ids or ids.label != edges.label:
            return None
        use, rule = (ids, num_rows), (rules.aggregate, reduce)
        rows = Rows(TABLE, num_rows, num_rows, use, ids)
        handle = self.pending.defer(rule, [(messages, EDGE, axis)], rows, form)
        step = handle._value.step
        step.ids, step.scalars = use, [1.0] if reduce == "mean" else []
        return handle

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
        if call.dtype not in _FLOATS or not self.pending.has_begun:
            return None
        has_rows = False
        for size in labels(call.shape):
            if isinstance(size, int) and size <= 0:
                return None
            has_rows |= size != 1
        if not has_rows or why_no_kernels(call.device):
            return None
        form = form_of((), None, call.dtype, call.device)
        handle = self.pending.defer((rules.fill, call.value), (), NO_ROWS, form, shape=call.shape)
        handle._value.step.as_written = call.run
        return handle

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
        if why_no_kernels(x.device) or (form := self._form(x, 0)[0]) is None:
            return None
        # If it meets no gather, these ids tell its program how many edges there are.
        ids = Ids(torch.zeros(1, dtype=torch.int32, device=x.device).expand(x.shape[0]))
        rows = Rows(EDGE, x.shape[0], label(x.shape[0]), (ids, 1))
        handle = self.pending.defer((rules.same,), [self._use(x, EDGE, 0)], rows, form)
        args = [handle if each is x else each for each in args]
        with contextlib.suppress(UnsupportedError):
            return self.row_wise(func, args, kwargs, handle._value.step)
        return None

    def repeat_ids(self, call: calls.RepeatedIds) -> Tensor | None:
        """A gather or a scatter needs only the vector."""
        ids, shape = call.ids, call.shape
        if not self.is_plain(ids) or type(ids) is Deferred or why_no_kernels(ids.device):
            return None
        form = form_of((), None, ids.dtype, ids.device)
        rule, operands = (calls.RepeatedIds,), [self._use(ids, SHARED, 0)]
        handle = self.pending.defer(rule, operands, NO_ROWS, form, shape=tuple(shape))
        handle._value.step.as_written = functools.partial(_repeat, shape)
        return handle

    def dropout(self, call: calls.Dropout) -> Tensor | None:
        x, value = call.x, pending_value(call.x)
        if not call.is_training or call.probability == 0:
            return x
        if not value or value.step.rows.kind is not EDGE or not x.is_floating_point():
            return None
        if call.is_in_place and not self._can_rebind(value):
            return None
        seed = self._use(torch.randint(2**62, (1,), device=x.device), SHARED, 0)
        step, onto = value.step, x if call.is_in_place else None
        operands = [(value, EDGE, step.axis), seed]
        handle = self.pending.defer((rules.dropout,), operands, step.rows, step.form, onto)
        handle._value.step.scalars = [call.probability]
        return handle

    def row_wise(self, func: Any, args: Any, kwargs: Any, leader: Step) -> Any:
        """The result has the rows of `leader`, the step of a deferred argument."""
        rows, form = leader.rows, leader.form
        if rows is NO_ROWS:
            return None
        signature = Signature(name_of(func), leader, args, kwargs)
        where = form.device_type
        autocast = torch.is_autocast_enabled(where) and torch.get_autocast_dtype(where)
        lowered = lower(func, signature.args, signature.kwargs, autocast, torch.get_default_dtype())
        if isinstance(lowered, str):
            raise UnsupportedError(lowered)
        if rows.kind is TABLE and (
            lowered.has_product
            or (self.pending.is_traced and self._is_for_inductor(func, signature))
        ):
            return None

        operands = signature.operands
        if signature.foreign:
            for place, tensor, axis in signature.foreign:
                operands.insert(place, self._operand(tensor, axis, rows, form.device))
            if all(use[0].tensor is not None for use in operands):
                return None
        if lowered.is_arithmetic:
            rule, form, _, is_differentiable = lowered.results[0]
            handle = self.pending.defer(rule, operands, rows, form, None, is_differentiable)
            handle._value.step.scalars = signature.numbers
            return handle

        base, is_in_place = operands[0][0], lowered.is_in_place
        if is_in_place and not self._can_rebind(base):
            raise UnsupportedError("a write to memory that other tensors may share")
        if lowered.aliases and not is_in_place:
            if base.tensor is not None or base.is_fill or len(operands) > 1:
                return None
            if lowered.returns_first and base.base is None:
                return base.handle()

        handles: list[Deferred] = []
        for rule, form, aliases, is_differentiable in lowered.results:
            onto = base.handle() if is_in_place else None
            handle = self.pending.defer(rule, operands, rows, form, onto, is_differentiable)
            step = handle._value.step
            step.scalars = signature.numbers
            if lowered.has_product:
                step.product_at, self.pending.has_products = users_line(), True
            if aliases and not is_in_place:
                handle._value.base, base.has_views = base.base or base, True
                step.as_written = signature.view(
                    func, len(handles) if lowered.container else None, base.step.axis
                )
            handles.append(handle)
        return lowered.container(handles) if lowered.container else handles[0]

    def _is_for_inductor(self, func: Any, signature: Signature) -> bool:
        """On the nodes, it fuses these with what follows: a concatenation, a bias or a norm, and
        a narrow factor, such as a degree, of a wide tensor."""
        values = [use[0] for use in signature.operands]
        values += pending_values(tensor for _, tensor, _ in signature.foreign)
        widest = max(value.step.form.size for value in values)
        return name_of(func) in ("cat", "stack") or any(
            each.requires_grad
            if axis is None
            else (form := self._form(each, axis)[0]) and form.size > widest
            for _, each, axis in signature.foreign
        )

    def _can_rebind(self, value: Value) -> bool:
        """Whether a write to it is no more than giving its handle a new value."""
        if value.tensor is not None or value.base or self.pending.relatives(value):
            return False
        return torch.is_grad_enabled() or not value.requires_grad

    def _ids(self, index: Any, dim: int, device: torch.device, wraps: bool) -> Ids | None:
        if type(index) is not Tensor:
            index = index.as_tensor() if hasattr(index, "as_tensor") else computed(index)  # `Index`
        if not self.is_plain(index) or index.device != device:
            return None
        rank = index.dim()
        dim %= rank
        key, known = Ids.key(index, dim), self.pending.ids
        ids = known.get(key)
        if ids is None or ids.version != version_of(index):
            if label(index.shape[dim]) in _TOO_FEW:
                return None
            if rank > 1:
                index = index[(*[0] * dim, slice(None), *[0] * (rank - dim - 1))]
            ids = known[key] = Ids(index)
            self.pending.note_edges(ids.length, device)
        ids.wraps &= wraps
        return ids

    def _form(self, tensor: Tensor, dim: int) -> tuple[Form | None, Any]:
        """If a kernel can take it with its rows in `dim`: its form, and its number of rows."""
        if not self.is_plain(tensor):
            return None, 0
        found = self._form_of_rows(tensor.shape, dim, tensor.dtype, tensor.device)
        if found[0] and (why := why_no_kernels(found[0].device)):
            raise UnsupportedError(why)
        return found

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
            rows, own_axis = value.step.rows, value.step.form.axis
            fits = rows.kind is kind and own_axis == axis and (kind is EDGE or rows.ids is ids)
            if kind and (fits or value.is_fill):
                return value, kind, axis
            tensor = computed(tensor)
        return self.pending.value_of(tensor), kind, axis


@functools.lru_cache(maxsize=256)
def _form_of_rows(
    shape: torch.Size, dim: int, dtype: torch.dtype, device: torch.device
) -> tuple[Form | None, Any]:
    if dtype not in _FLOATS or not shape:
        return None, 0
    features = list(shape)
    num_rows = features.pop(dim)
    form = form_of(widths(features), dim % len(shape), dtype, device)
    is_usable = label(num_rows) not in _TOO_FEW and 0 < form.size <= MOST_FEATURES
    return form if is_usable else None, num_rows


def _picks_features(table: Tensor, dim: int, index: Tensor) -> bool:
    """As `x[:, columns]` does. Taken for a gather, it would need a kernel for each size of `x`."""
    if dim == -table.dim():
        return False
    num_ids = index.shape[dim if index.dim() > 1 else 0]
    return (hint(math.prod(table.shape[:dim])) or 0) >= (hint(num_ids) or 0)


def _repeat(shape: Any, ids: Tensor) -> Tensor:
    return ids.expand(shape).clone(memory_format=torch.contiguous_format)


def _index(ids: Ids, dim: int, wraps: bool, table: Tensor) -> Tensor:
    if wraps:
        key: Any = (*[slice(None)] * dim, ids.tensor)
        return table[key]
    return table.index_select(dim, ids.tensor)
