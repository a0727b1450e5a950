"""Keeps autograd right where it meets a value that is pending, or that was fused away.

A pending value that needs a gradient has an `anchor`: a tensor with no data, whose `grad_fn` leads
to the tensors behind it. As a rule the anchor is thrown away, since the fused kernel's node stands
for all its steps. It stays, and gets the data, in two cases:

- *Captured.* A custom `autograd.Function` or TorchScript took the handle, and linked to the anchor
  before anything could be computed.
- *Tapped.* The value went into a kernel while the user's code still held it, and is asked for
  later. The kernel's backward pass must then send its gradient through the anchor, where hooks,
  `retain_grad` and `autograd.grad` look for it.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from edgefuse.compiler.autograd import Gradients, Invocation, differentiate
from edgefuse.compiler.trace.ids import graphs_of, label
from edgefuse.compiler.trace.recording import Recording
from edgefuse.compiler.trace.values import Form, Step, Value


def link(value: Value) -> Tensor:
    """Gives `value` a new anchor. It leads to the real tensors and live values behind it."""
    step, frontier = value.step, {}
    for operand, _, _ in step.operands:
        if operand.requires_grad:
            for each in (*operand.frontier, operand):
                if each.tensor is not None:
                    frontier[each] = each.tensor
                elif each.anchor is not None and each.handle() is not None:
                    frontier[each] = each.anchor
    value.frontier = behind = list(frontier)
    blank = _blank(value.shape, step.form).data
    value.anchor = _apply_anchor([step, behind, blank], *frontier.values())
    return value.anchor


@functools.lru_cache(maxsize=256)
def _blank(shape: tuple[int, ...], form: Form) -> Tensor:
    """A tensor with no memory. Making an alias of it is quicker than making another."""
    blank = torch.empty_strided(shape, (0,) * len(shape), dtype=form.dtype, device=form.device)
    blank.untyped_storage().resize_(0)
    torch._C._set_throw_on_mutable_data_ptr(blank)
    return blank


def detour(outputs: Sequence[Value], inputs: Sequence[Value], taps: Sequence[Value]) -> Any:
    """For a kernel that takes `inputs` and then the anchors of `taps`."""
    steps = [each.step for each in outputs]
    return functools.partial(_through_taps, [steps, [*inputs, *taps], taps])


def _through_taps(held: list[Any], cotangents: Sequence[Tensor | None]) -> Gradients | None:
    if not held:
        return None
    steps, frontier, taps = held
    _forget_after_last_use(held)
    if all(tap.tensor is None for tap in taps):
        return None
    return _gradients(steps, cotangents, frontier)


class _Anchor(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, held: list[Any], *frontier: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.held, ctx.count = held, len(frontier)
        return held.pop()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor | None) -> tuple[Tensor | None, ...]:
        if cotangent is None:
            _forget_after_last_use(ctx.held)
            return (None,) * (ctx.count + 1)
        if not ctx.held:
            raise RuntimeError(
                "Trying to backward through the graph a second time; specify retain_graph=True"
            )
        step, frontier = ctx.held
        _forget_after_last_use(ctx.held)
        return (None, *_gradients([step], [cotangent], frontier))


# Past the checks for `torch.func`, under which nothing is put off. It runs for every step.
_apply_anchor = super(torch.autograd.Function, _Anchor).apply


def _forget_after_last_use(held: list[Any]) -> None:
    if not torch._C._autograd._get_current_graph_task_keep_graph():
        held.clear()


def _gradients(
    steps: Sequence[Step], cotangents: Sequence[Tensor | None], frontier: Sequence[Value]
) -> Gradients:
    """Of each value of `frontier` that is real by now. The way to it is computed again."""

    def is_input(value: Value) -> bool:
        return value.step is None or (value.tensor is not None and value in frontier)

    recording = Recording(steps, is_input)
    graphs: list[Any] = [ids.graphs.get(label(size)) for ids, size in recording.ids]
    graphs = graphs_of(recording.ids, optimize=False) if None in graphs else graphs
    program = recording.program(is_trained=True)
    call = Invocation(program, graphs, recording.scalars, (), recording.axes)
    tensors = recording.tensors()
    found = differentiate(call, tensors, [each.shape for each in tensors], cotangents)
    by_value: dict[Value, Tensor] = {}
    for (value, _, _), gradient in zip(recording.inputs, found, strict=True):
        if gradient is not None:
            by_value[value] = by_value[value] + gradient if value in by_value else gradient
    return [by_value.pop(value, None) for value in frontier]
