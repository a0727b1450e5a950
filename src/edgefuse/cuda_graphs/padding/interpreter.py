"""Runs a tape's calls on padded tensors, each by its rule."""

import functools
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from edgefuse.cuda_graphs.padding.frame import Frame, Padded, Site
from edgefuse.cuda_graphs.padding.rules import rule_for
from edgefuse.cuda_graphs.padding.sizes import dense_order
from edgefuse.cuda_graphs.padding.tape import Call, Value, flat, mapped

aten = torch.ops.aten
_KEEP_ENTRIES = (aten.t.default, aten.transpose.int, aten.detach.default, aten.alias.default)


def interpret(
    frame: Frame, calls: Sequence[Call], inputs: dict[Value, Tensor], wanted: Collection[Value]
) -> dict[Value, Tensor]:
    """Every other value is freed after its last use."""
    live = {value: Padded(frame, value, tensor) for value, tensor in inputs.items()}
    last_use = {value: call for call in calls for value in (*call.results, *call.inputs)}

    def padded(item: Any) -> Any:
        return live[item] if type(item) is Value else item

    for call in calls:
        frame.position = call.position
        site = Site(frame, call, {name: mapped(padded, v) for name, v in call.arguments.items()})
        for value, data in zip(call.results, flat([_apply(site)]), strict=False):
            if value:
                live[value] = _result(site, value, data)
        for value in (*call.inputs, *call.results):
            if value and last_use[value] is call and value not in wanted:
                live.pop(value, None)
    return {value: live[value].data for value in wanted}


def _apply(site: Site) -> Any:
    rule = rule_for(site.call)
    written = site.call.written
    windows = [
        each
        for each in flat(site.arguments.values())
        if isinstance(each, Padded) and each.is_window and each.value in written
    ]
    before = [each.data.clone() for each in windows]
    found = rule(site)
    for window, old in zip(windows, before, strict=True):
        dims = window.padded()
        if dims:
            window.data.copy_(torch.where(window.mask(dims), window.data, old))
    return found


def _result(site: Site, value: Value, data: Tensor) -> Padded:
    result = Padded(site.frame, value, data)
    if site.call.is_static:
        return result
    if 0 not in value.shape and list(data.shape) != site.capacities(value.shape):
        raise site.refusal()
    base = site["self"]
    if not (isinstance(base, Padded) and base.value.memory is value.memory):
        result.data = _laid_out(data.to(value.dtype), dense_order(value.strides))
    elif site.op in _KEEP_ENTRIES:
        rest = {name: item for name, item in site.arguments.items() if name != "self"}
        result.is_window, result.source = base.is_window, (base, functools.partial(site.op, **rest))
    else:
        is_cut = site.op is aten.slice.Tensor and result.padded([site["dim"]])
        result.is_window = base.is_window or bool(is_cut and value.shape != base.shape)
    return result


def _laid_out(data: Tensor, order: tuple[int, ...]) -> Tensor:
    """As in the trace, so that the views that follow are views here too."""
    if order == tuple(range(len(order))):
        return data.contiguous()
    return data.permute(order).contiguous().permute(list(map(order.index, range(len(order)))))
