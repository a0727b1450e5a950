"""Runs a function under the recorder: at once in eager mode, or as Dynamo's graph is compiled."""

import operator
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo.comptime import comptime
from torch._higher_order_ops.wrap import tag_activation_checkpoint
from torch.utils._device import DeviceContext

from edgefuse.compiler.codegen.launch import why_no_kernels
from edgefuse.compiler.trace.deferred import computed, pending_value, tensors_in
from edgefuse.compiler.trace.pending import LISTENERS, Pending
from edgefuse.compiler.trace.recorder import Recorder
from edgefuse.compiler.trace.report import Report
from edgefuse.context import (
    is_exporting,
    is_tracing,
    is_tracing_for_replay,
    is_transformed,
    selection,
)
from edgefuse.graph.cache import is_for_replay

FEWEST_EDGES = {"cuda": 2**17}
"""Below, an eager step waits for the host, and the recorder would only add to that."""
_MOST_UNFUSED_FEATURES = 2**26
"""Of one per-edge tensor, for memory not to matter."""


class _Thread(threading.local):
    recorder: Recorder | None = None


_thread = _Thread()


def watched(
    function: Callable[..., Any],
    args: Any,
    kwargs: Any,
    report: Report,
    optimize: bool,
    width: Callable[[], int] | None = None,
) -> Any:
    """With `width`, a guess at its widest message, a small graph runs as written."""
    tensors = tensors_in(args, kwargs)
    why = _why_not_now()
    if width and not (why or _thread.recorder or is_tracing_for_replay()):
        why = _why_no_gain(tensors, width)
        report.is_open = why is None
    if why := why or _why_no_kernels(tensors):
        report.obstacles[why] = None
        return function(*args, **kwargs)
    outer = _thread.recorder
    # Under a checkpoint the layer starts afresh, as it will when it is computed again.
    if outer is None or not outer.pending.state.holds() or not _is_watching(outer):
        return _record(function, args, kwargs, tensors, (report,), optimize)
    before, outer.pending.reports = outer.pending.reports, (*outer.pending.reports, report)
    outer.joined.append(report)
    try:
        return function(*args, **kwargs)
    finally:
        outer.pending.reports = before


def aggregated(
    messages: Tensor, index: Tensor, dim: int, num_rows: int, reduce: str
) -> Tensor | None:
    """PyG's `scatter` of pending messages, in one step. None if its calls must be made."""
    recorder, value = _thread.recorder, pending_value(messages)
    if not (recorder and value and value.owner is recorder.pending):
        return None
    is_on_top = torch.overrides._get_current_function_mode() is recorder
    if not is_on_top or recorder.pending.is_traced or not recorder.pending.state.holds():
        return None
    with torch._C.DisableTorchFunction():
        return recorder.steps.aggregate(value, index, dim, num_rows, reduce)


def _is_watching(recorder: Recorder) -> bool:
    """It is not while it runs a call itself, such as a backward pass."""
    return recorder in torch.overrides._get_current_function_mode_stack()


def why_not_watched(device: torch.device) -> str | None:
    """Why a function on that device would now run as it is written."""
    if not torch.compiler.is_dynamo_compiling():
        return _why_not_now() or why_no_kernels(device)
    return "it is being exported" if is_exporting() else _why_no_kernels_on(device)


@torch.compiler.assume_constant_result
def _why_no_kernels_on(device: torch.device) -> str | None:
    return why_no_kernels(device)


def _why_not_now() -> str | None:
    is_traced = is_tracing() and not is_tracing_for_replay()
    if is_traced or torch.jit.is_tracing() or fx._symbolic_trace.is_fx_symbolic_tracing():
        return "it is being traced or exported"
    if is_transformed():
        return "a `torch.func` transform is running"
    if torch._C._dynamo.eval_frame.get_eval_frame_callback():
        return "`torch.compile` has skipped it"
    if torch._C._len_torch_function_stack():
        modes = torch.overrides._get_current_function_mode_stack()
        if not all(isinstance(mode, Recorder | DeviceContext) for mode in modes):
            return "a torch function mode must see each call"
    if selection().default not in ("auto", "cpu", "cuda"):
        return f"the backend is {selection().default!r}"
    return None


def _why_no_gain(tensors: list[Tensor], width: Callable[[], int]) -> str | None:
    """It goes by sizes alone, so that a checkpoint's second pass decides the same."""
    num_edges, longest_ids, widest, fewest = 0, 0, 0, 0
    for each in tensors:
        if each.is_nested or not (shape := each.shape):
            continue
        if each.dtype not in (torch.int32, torch.int64):
            widest = max(widest, shape[1:].numel())
        elif len(shape) == 2 and shape[0] == 2:
            num_edges, fewest = num_edges + shape[1], FEWEST_EDGES.get(each.device.type, 0)
        else:  # such as the triplets of a force field
            longest_ids = max(longest_ids, shape[-1])
    num_edges = max(num_edges, longest_ids)
    if num_edges >= fewest or num_edges * max(widest, width()) > _MOST_UNFUSED_FEATURES:
        return None
    is_asked_for = selection().default != "auto" or torch.are_deterministic_algorithms_enabled()
    if is_asked_for or LISTENERS or is_for_replay():
        return None
    return "a graph this small is faster as written, except under `ef.capture` or `torch.compile`"


def _why_no_kernels(arguments: Any) -> str | None:
    """So that a model on such a device does not pay for the recorder."""
    devices = {each.device for each in arguments if isinstance(each, Tensor)}
    reasons = list(map(why_no_kernels, devices))
    return reasons[0] if reasons and all(reasons) else None


def _record(
    function: Callable[..., Any],
    args: Any,
    kwargs: Any,
    tensors: list[Tensor],
    reports: Any,
    optimize: bool,
) -> Any:
    """`tensors` are those among the arguments."""
    if _thread.recorder is not None:
        args, kwargs = computed((args, kwargs))
        tensors = tensors_in(args, kwargs)
    dense = [each for each in tensors if each.layout is torch.strided and not each.is_nested]
    recorder = Recorder(Pending(dense, optimize))
    recorder.pending.reports = reports
    outer, _thread.recorder = _thread.recorder, recorder
    try:
        with recorder:
            result = function(*args, **kwargs)
    finally:
        _thread.recorder = outer
    recorder.pending.close()
    for report in (*reports, *recorder.joined):
        report.is_open = False
    return computed(result) if recorder.pending.is_traced else result


def watch_compiled_graph() -> None:
    """Call it in code that Dynamo traces. Its graph will then run under the recorder.

    Dynamo has then seen and guarded all of the model's Python. When the backend traces its graph
    in turn, it finds our operator in the place of the fused calls, and before autograd does.
    """
    comptime(_add_finalizer)


def _add_finalizer(context: Any) -> None:
    output = context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output
    is_wanted = not torch.compiler.is_exporting() and not output.export
    if is_wanted and _wrap_graph not in output.register_finalizer_fns:
        output.add_graph_finalizer(_wrap_graph)


def _wrap_graph(module: fx.GraphModule) -> None:
    """Leaves one call in the graph, which runs the former graph."""
    examples = [
        node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder")
    ]
    if _why_no_kernels(each for each in examples if getattr(each, "ndim", 0)):
        return
    for node in module.graph.nodes:
        if node.target is tag_activation_checkpoint:
            _wrap_graph(getattr(module, node.args[0].target))
    inner = fx.GraphModule(module, module.graph)

    def fused_graph(*inputs: Any) -> Any:
        if is_transformed():
            return inner.forward(*inputs)
        return _record(inner.forward, inputs, {}, tensors_in(inputs), (), optimize=False)

    outer = fx.Graph()
    inputs = [outer.node_copy(node) for node in inner.graph.find_nodes(op="placeholder")]
    call = outer.call_function(fused_graph, tuple(inputs))
    (output,) = inner.graph.find_nodes(op="output")
    results = []
    for place, node in enumerate(output.args[0]):
        results.append(outer.call_function(operator.getitem, (call, place)))
        results[-1].meta.update(getattr(node, "meta", {}))
    outer.output(tuple(results)).meta.update(output.meta)
    module.graph = outer
