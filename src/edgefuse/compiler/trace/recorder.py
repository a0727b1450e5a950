"""Watches a model's PyTorch calls, and puts off those that belong in an edge program.

The model's Python runs in every call, as it was written. A gather by an id vector gives a
`Deferred` tensor, and so do row-wise operations on one, and scatters. Any other call first has its
arguments computed. So there is nothing to guard, and what is not understood costs only a fusion.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from edgefuse.compiler.ir import EDGE
from edgefuse.compiler.linear import linear
from edgefuse.compiler.trace import calls, effects
from edgefuse.compiler.trace.deferred import (
    METADATA,
    Deferred,
    computed,
    pending_values,
    replace_handles,
)
from edgefuse.compiler.trace.formulas import UnsupportedError
from edgefuse.compiler.trace.pending import Pending, autograd_state
from edgefuse.compiler.trace.report import Report, users_line
from edgefuse.compiler.trace.signature import name_of
from edgefuse.compiler.trace.steps import Steps
from edgefuse.compiler.trace.values import Step
from edgefuse.context import is_transformed

_RESHAPES = {Tensor.view, Tensor.expand, Tensor.unsqueeze}
_UNINTERESTING = METADATA | _RESHAPES
"""On real tensors, these frequent calls neither start a program nor write."""
_getitem, _PLAIN_SUBSCRIPTS = Tensor.__getitem__, (int, slice)
"""Nor do the likes of `edge_index[0]`."""


class Recorder(TorchFunctionMode):
    def __init__(self, pending: Pending) -> None:
        super().__init__()
        self.pending, self.steps = pending, Steps(pending)
        self.joined: list[Report] = []
        """Of the layers within this one."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        has_deferred = Deferred in types
        if not (has_deferred or kwargs) and (
            func in _UNINTERESTING or (func is _getitem and type(args[1]) in _PLAIN_SUBSCRIPTS)
        ):
            return func(*args)
        kwargs, pending = kwargs or {}, self.pending
        if torch.compiler.is_dynamo_compiling():  # a compiled function that the layer calls
            if has_deferred:
                args, kwargs = torch.compiler.disable(computed)((args, kwargs))
            return func(*args, **kwargs)
        if has_deferred and pending.is_traced:  # where a computed handle stays a handle
            args, kwargs = replace_handles((args, kwargs), _real_if_computed)
            has_deferred = bool(pending_values((*args, *kwargs.values())))
        if func in METADATA:
            with torch._C.DisableTorchFunction():
                return func(*args, **kwargs)

        if has_deferred or func in calls.STARTERS or (pending.edge_counts and func in calls.WIDTHS):
            why = None
            try:
                with torch._C.DisableTorchFunction():
                    result = self._record(func, args, kwargs, has_deferred)
            except UnsupportedError as error:
                result, why = None, str(error)
            if type(result) is calls.Respelled:
                return self._run_respelled(result)
            if result is not None:
                return result
            if has_deferred or why:
                self._report(func, why, (*args, *kwargs.values()), has_deferred)
                args, kwargs = computed((args, kwargs))
        if pending.has_begun and (written := effects.written_by(func, args, kwargs)):
            self._protect(written)
        if func is functional.linear and not kwargs:
            return linear(*args)
        return func(*args, **kwargs)

    def _record(self, func: Any, args: Any, kwargs: Any, has_deferred: bool) -> Any:
        """None if the call is to run as it is."""
        pending, steps = self.pending, self.steps
        if autograd_state() != pending.state:
            return None
        leader: Step | None = None  # of the pending arguments, the first that is on edges, if any
        if has_deferred:
            for value in pending_values((*args, *kwargs.values()) if kwargs else args):
                if value.owner is not pending:
                    return None
                if leader is None or value.step.rows.kind > leader.rows.kind:
                    leader = value.step
        if func in calls.PARSERS and (call := calls.parse(func, args, kwargs)):
            kind = type(call)
            if kind is calls.Gather:
                return steps.gather(call)
            if kind is calls.Scatter:
                return steps.scatter(call, func.__name__.endswith("_"))
            if kind is calls.Fill:
                result = steps.fill(call)
                return call.run() if result is None and has_deferred else result
            if kind is calls.Dropout:
                return steps.dropout(call)
            return steps.repeat_ids(call) if kind is calls.RepeatedIds else call
        if leader and effects.is_traceable(func):
            return steps.row_wise(func, args, kwargs, leader)
        return steps.widen(func, args, kwargs) if func in calls.WIDTHS else None

    def _run_respelled(self, call: calls.Respelled) -> Any:
        kind = type(call.args[0])
        if call.func in _RESHAPES and kind in (Tensor, Deferred):  # which spares a round trip
            return self.__torch_function__(call.func, (kind,), call.args, call.kwargs)
        with self:
            return call.func(*call.args, **call.kwargs)

    def _protect(self, written: list[Tensor]) -> None:
        with torch._C.DisableTorchFunction():
            for tensor in () if is_transformed() else written:
                if self.steps.is_plain(tensor):
                    self.pending.protect(tensor)

    def _report(self, func: Any, why: str | None, arguments: Any, has_deferred: bool) -> None:
        """It is no loss to compute a table."""
        values = pending_values(arguments)
        if not has_deferred or any(value.step.rows.kind is EDGE for value in values):
            name = f"`{name_of(func)}`"
            obstacle = f"{name} at {users_line()}" + (f" ({why})" if why and why != name else "")
            for report in self.pending.reports:
                report.obstacles[obstacle] = None


def _real_if_computed(handle: Deferred) -> Tensor:
    return handle if handle._value.tensor is None else handle._value.tensor
