"""Our native kernels: binds each call to a graph's plans, and chooses between its methods."""

import functools
from collections.abc import Callable, Sequence
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from edgefuse import native
from edgefuse.backends.arguments import Attention, Messages
from edgefuse.backends.base import Call, KernelBackend
from edgefuse.backends.card import too_old_reason
from edgefuse.backends.fused import settings
from edgefuse.backends.fused.plans import Schedule, schedule_for, source_positions
from edgefuse.backends.tuned import TUNABLE
from edgefuse.context import current_stream
from edgefuse.graph import Graph
from edgefuse.native import kernels
from edgefuse.native.kernels import Kernel
from edgefuse.native.loader import guarded

_PACK_BYTES = 16


class FusedBackend(KernelBackend):
    def __init__(self, device_type: str) -> None:
        self.name = device_type
        self.description = f"edgefuse's fused {device_type.upper()} kernels"
        self.settings = MappingProxyType(TUNABLE[device_type])

    def unavailable_reason(self) -> str | None:
        if self.name == "cuda" and not torch.cuda.is_available():
            return "PyTorch sees no CUDA device"
        if self.name == "cuda" and torch.version.hip:
            return "the kernels are for NVIDIA GPUs"
        return native.unavailable_reason(self.name)

    def unsupported_reason(self, call: Call) -> str | None:
        if call.device.type != self.name:
            return f"the tensors are on {call.device}"
        if call.dtype not in native.DTYPES:
            return f"it has no kernels for {call.dtype}; `auto` and `torch_native` take any dtype"
        if reason := too_old_reason(call.device):
            return reason
        score = call.op if call.op in kernels.SCORES else None
        name = "attention" if score else call.op
        kernel = next(kernel for kernel in kernels.KERNELS if kernel.name == name)
        unit = native.Unit.of(self.name, kernel.family, call.dtype, score)
        return native.build_failure(native.Unit(self.name, "rows"), unit)

    def bind(
        self, kernel: Kernel, graph: Graph, features: Tensor, options: tuple[Any, ...]
    ) -> Callable[..., Any] | None:
        """The methods below take the other calls, which need a choice each time."""
        if kernel.family is None or kernel is kernels.AGGREGATE_BACKWARD:
            return None
        passes = self._passes(kernel, graph, features, options)
        return self._bind(kernel, graph, features, options, passes)

    def joins_gradients(self, inputs: Attention) -> bool:
        value = inputs.value
        is_padded = value.size(2) * value.element_size() % _PACK_BYTES != 0
        return inputs.kind == "gat" and value.is_cuda and not is_padded

    def aggregate(
        self, graph: Graph, messages: Messages, reduce: str, own_offset: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        x, weight, attr, relu, norm = messages
        tensors, options = (x, weight, attr, own_offset), (relu, tuple(norm), reduce)
        return self._run(kernels.AGGREGATE, graph, tensors, options)

    def aggregate_backward(
        self, graph: Graph, messages: Messages, argmax: Tensor | None, grad: Tensor, of_attr: bool
    ) -> tuple[Tensor, Tensor | None]:
        x, weight, attr, relu, norm = messages
        if argmax is not None and not of_attr and self._scatters_to_argmax(graph, messages, grad):
            return self._scatter_to_argmax(graph, argmax, weight, grad), None
        by_src = schedule_for(
            self, graph.reversed(), "sum" if argmax is None else "max", grad, True
        )
        options = (relu, tuple(norm), of_attr)
        launch = self._bind(kernels.AGGREGATE_BACKWARD, graph, grad, options, (None, by_src))
        gates = (x, attr) if relu else (None, None)
        return guarded(launch, gates[0], weight, gates[1], argmax, grad)

    def attention(
        self, graph: Graph, inputs: Attention, return_scores: bool
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        return self._run(kernels.ATTENTION, graph, inputs[:-3], (*inputs[-3:], return_scores))

    def attention_backward(
        self,
        graph: Graph,
        inputs: Attention,
        out: Tensor,
        stats: Tensor,
        grad_out: Tensor,
        grad_scores: Tensor | None,
        wanted: Sequence[bool],
        joined: bool = False,
    ) -> tuple[Tensor | None, ...]:
        tensors = (*inputs[:-3], out, stats, grad_out, grad_scores)
        options = (*inputs[-3:], tuple(wanted), joined)
        grads = self._run(kernels.ATTENTION_BACKWARD, graph, tensors, options)
        return tuple(grad if want else None for grad, want in zip(grads, wanted, strict=True))

    def _run(
        self, kernel: Kernel, graph: Graph, tensors: Sequence[Any], options: tuple[Any, ...]
    ) -> Any:
        features = tensors[list(kernel.inputs).index(kernel.features)]
        passes = self._passes(kernel, graph, features, options)
        return guarded(self._bind(kernel, graph, features, options, passes), *tensors)

    def _passes(
        self, kernel: Kernel, graph: Graph, features: Tensor, options: tuple[Any, ...]
    ) -> tuple[Schedule, ...]:
        """The schedule by destination and, if the kernel has such a pass, that by source."""
        if kernel is kernels.AGGREGATE:
            return (schedule_for(self, graph, options[-1], features),)
        if kernel is kernels.ATTENTION:
            return (schedule_for(self, graph, options[0], features),)
        if kernel is kernels.ATTENTION_BACKWARD:
            views = (graph, graph.reversed())
            return tuple(schedule_for(self, view, options[0], features, True) for view in views)
        if kernel is kernels.EDGE_DOT:
            return (schedule_for(self, graph, "edge_dot", features, True),)
        return (Schedule(graph._rows()),)

    def _bind(
        self,
        kernel: Kernel,
        graph: Graph,
        features: Tensor,
        options: tuple[Any, ...],
        passes: Sequence[Schedule | None],
    ) -> Callable[..., Any]:
        operator, scalars = _signature(self.name, kernel.name, features.dtype, options)
        results, norm, numbers, native_options = scalars
        held: list[Any] = list(passes)
        if kernel is kernels.ATTENTION_BACKWARD:
            held.append(positions := source_positions(graph))
            numbers = (0 if positions is None else positions.data_ptr(),)
        elif norm is not None:
            numbers = (*(_scales(graph, norm) if any(norm) else (0, 0)), *numbers)
        plans = [each.rows.address if each else 0 for each in (*passes, None)[:2]]
        where = (current_stream(graph.device), results)
        launch = functools.partial(operator(), *plans, *where, *numbers, *native_options)
        vars(launch)["plans"] = held  # it has only their addresses
        return launch

    def _scatters_to_argmax(self, graph: Graph, messages: Messages, grad: Tensor) -> bool:
        weight = messages.weight
        if messages.relu or any(messages.norm) or (weight is not None and weight.dim() > 1):
            return False
        if self.name == "cpu":  # no atomics there; gathering is cheaper only for short rows
            return weight is None and graph.num_edges > 6 * graph.num_dst
        return settings.scatters_to_argmax(graph)

    def _scatter_to_argmax(
        self, graph: Graph, argmax: Tensor, weight: Tensor | None, grad: Tensor
    ) -> Tensor:
        shape = (graph.num_src, *grad.shape[1:])
        result = (
            grad.new_empty(shape) if grad.is_cuda else grad.new_zeros(shape, dtype=torch.float32)
        )
        if result.numel():
            native.load(native.Unit(self.name, "aggregate", grad.dtype)).scatter_to_argmax(
                *graph._edge_list(),
                grad,
                argmax,
                weight,
                settings.SHARED_SCATTER_BLOCKS,
                result,
                current_stream(grad.device),
            )
        return result.to(grad.dtype)


@functools.lru_cache(maxsize=1024)
def _signature(device: str, name: str, dtype: torch.dtype, options: tuple[Any, ...]) -> Any:
    """What a call's binding has that no graph changes."""
    kernel = next(kernel for kernel in kernels.KERNELS if kernel.name == name)
    given = dict(zip(kernel.options, options, strict=True))
    unit = native.load(native.Unit.of(device, kernel.family, dtype, given.get("kind")))
    results = sum(wanted << i for i, wanted in enumerate(kernel.wanted_results(given)))
    numbers = (kernels.REDUCTIONS.index(given["reduce"]),) if "reduce" in given else ()
    scalars = results, given.get("norm"), numbers, [given[each] for each in kernel.native_options]
    return functools.partial(unit.unguarded, name), scalars


def _scales(graph: Graph, norm: tuple[int, ...]) -> tuple[int, int]:
    """The addresses of the norm's factor for each source, and for each destination; or 0."""
    src_in, src_out, dst_in, dst_out = norm
    return _degree_scale(graph, src_in, src_out), _degree_scale(graph, dst_in, dst_out)


def _degree_scale(graph: Graph, in_power: int, out_power: int) -> int:
    if out_power:
        return _degree_scale(graph.reversed(), out_power, 0)
    if not in_power:
        return 0
    rows = graph._rows()
    if in_power <= 2:
        return rows.plan.inverse_degree if in_power == 2 else rows.plan.inverse_sqrt_degree
    scale = graph.derived(("degree scale", in_power), lambda: rows.inverse_sqrt_degree**in_power)
    return scale.data_ptr()
