"""Watches a model's PyTorch calls, and puts off those that belong in an edge program.

The model's Python runs in every call, as it was written. A gather by an id vector gives a
`Deferred` tensor, and so do row-wise operations on one, and scatters. Any other call first has its
arguments computed. So there is nothing to guard, and what is not understood costs only a fusion.
"""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from edgefuse.compiler.ir import Kind
from edgefuse.compiler.trace import calls, effects
from edgefuse.compiler.trace.deferred import (
    METADATA,
    Deferred,
    computed,
    pending_values,
    replace_handles,
    tensors_in,
)
from edgefuse.compiler.trace.formulas import UnsupportedError
from edgefuse.compiler.trace.pending import Pending
from edgefuse.compiler.trace.report import Report, users_line
from edgefuse.compiler.trace.signature import name_of
from edgefuse.compiler.trace.steps import Steps
from edgefuse.context import is_transformed

_UNINTERESTING = METADATA | {Tensor.view, Tensor.expand, Tensor.unsqueeze}
"""On real tensors, these frequent calls neither start a program nor write."""


class Recorder(TorchFunctionMode):
    def __init__(self, pending: Pending) -> None:
        super().__init__()
        self.pending, self.steps = pending, Steps(pending)
        self.joined: list[Report] = []
        """Of the layers within this one."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, has_deferred = kwargs or {}, Deferred in types
        if not has_deferred and not kwargs and func in _UNINTERESTING:
            return func(*args)
        if torch.compiler.is_dynamo_compiling():  # a compiled function that the layer calls
            if has_deferred:
                args, kwargs = torch.compiler.disable(computed)((args, kwargs))
            return func(*args, **kwargs)
        if has_deferred and self.pending.is_traced:  # where a computed handle stays a handle
            args, kwargs = replace_handles((args, kwargs), _real_if_computed)
            has_deferred = bool(pending_values((*args, *kwargs.values())))
        if func in METADATA:
            with torch._C.DisableTorchFunction():
                return func(*args, **kwargs)

        may_widen = self.pending.edge_counts and func in calls.WIDTHS
        may_start = may_widen or (func in calls.STARTERS and not _is_plain_subscript(func, args))
        if has_deferred or may_start:
            why = None
            try:
                with torch._C.DisableTorchFunction():
                    result = self._record(func, args, kwargs, has_deferred)
            except UnsupportedError as error:
                result, why = None, str(error)
            if type(result) is calls.Respelled:
                if type(result.args[0]) is Tensor and result.func in _UNINTERESTING:
                    return result.func(*result.args, **result.kwargs)
                with self:
                    return result.func(*result.args, **result.kwargs)
            if result is not None:
                return result
            if has_deferred or why:
                self._report(func, why, tensors_in(args, kwargs), has_deferred)
                args, kwargs = computed((args, kwargs))
        if self.pending.has_begun and (written := effects.written_by(func, args, kwargs)):
            self._protect(written)
        return func(*args, **kwargs)

    def _record(self, func: Any, args: Any, kwargs: Any, has_deferred: bool) -> Any:
        """None if the call is to run as it is."""
        if not self.pending.state.holds():
            return None
        values = pending_values((*args, *kwargs.values())) if has_deferred else []
        for value in values:
            if value.owner is not self.pending:
                return None
        call = calls.parse(func, args, kwargs) if func in calls.PARSERS else None
        if call is None:
            if values and effects.is_traceable(func):
                return self.steps.row_wise(func, args, kwargs, values)
            return self.steps.widen(func, args, kwargs) if func in calls.WIDTHS else None
        match call:
            case calls.Gather():
                return self.steps.gather(call)
            case calls.Scatter():
                return self.steps.scatter(call, is_in_place=func.__name__.endswith("_"))
            case calls.Fill():
                result = self.steps.fill(call)
                return call.run() if result is None and has_deferred else result
            case calls.Dropout():
                return self.steps.dropout(call)
            case calls.RepeatedIds():
                return self.steps.repeat_ids(call)
        return call

    def _protect(self, written: list[Tensor]) -> None:
        with torch._C.DisableTorchFunction():
            for tensor in () if is_transformed() else written:
                if self.steps.is_plain(tensor):
                    self.pending.protect(tensor)

    def _report(
        self, func: Any, why: str | None, tensors: list[Tensor], has_deferred: bool
    ) -> None:
        """It is no loss to compute a table."""
        values = pending_values(tensors)
        if not has_deferred or any(value.step.rows.kind is Kind.EDGE for value in values):
            name = f"`{name_of(func)}`"
            obstacle = f"{name} at {users_line()}" + (f" ({why})" if why and why != name else "")
            for report in self.steps.reports:
                report.obstacles[obstacle] = None


def _is_plain_subscript(func: Any, args: Any) -> bool:
    """A quick way out for the likes of `edge_index[0]`."""
    return func is Tensor.__getitem__ and type(args[1]) in (int, slice)


def _real_if_computed(handle: Deferred) -> Tensor:
    return handle if handle._value.tensor is None else handle._value.tensor
