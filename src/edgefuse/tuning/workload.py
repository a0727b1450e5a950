"""What is timed and checked: an operation with seeded inputs, and the passes of one iteration."""

import copy
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from edgefuse import ops
from edgefuse.graph import Graph
from edgefuse.limits import require_memory
from edgefuse.timer import Stage, run_stages

# The powers of the source's out-degree and the destination's in-degree that divide a message.
DEGREE_POWERS = {"gcn": (0.5, 0.5), "random_walk": (1.0, 0.0)}
DTYPES = {"none": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Case:
    conv_type: str
    scope: str  # "aggr" or "layer"
    mode: str  # "forward", "backward" or "train"
    feature_dim: int
    heads: int
    amp: str  # a key of DTYPES

    def problem(self) -> str | None:
        """Why no backend could run it."""
        shares_width = self.scope == "aggr" or self.conv_type == "gt"
        if shares_width and self.feature_dim % self.heads:
            return f"width {self.feature_dim} is not a multiple of {self.heads} heads"
        return None


@dataclass(frozen=True)
class Workload:
    """``function(graph, *inputs)``, with the seeded inputs that every backend is given."""

    function: Callable[..., Tensor]
    inputs: list[Tensor]
    autocast: torch.dtype | None
    # Numbers in one edge's message, which sets what an unfused backend needs in memory.
    message_width: int
    # The leading inputs that have a row for each node.
    node_inputs: int = 1

    def forward(self, graph: Any) -> Tensor:
        if self.autocast is None:
            return self.function(graph, *self.inputs)
        with torch.autocast(self.inputs[0].device.type, self.autocast):
            return self.function(graph, *self.inputs)

    def leaves(self) -> list[Tensor]:
        """The tensors that get a gradient."""
        weights = self.function.parameters() if isinstance(self.function, nn.Module) else ()
        return [*self.inputs, *(weight for weight in weights if weight.requires_grad)]

    def in_double(self, nodes: Tensor) -> "Workload":
        """A copy in fp64, for a graph of just these nodes."""
        function = self.function
        if isinstance(function, nn.Module):
            function = copy.deepcopy(function).double()
        inputs = [
            (tensor[nodes] if place < self.node_inputs else tensor).detach().double()
            for place, tensor in enumerate(self.inputs)
        ]
        inputs = [tensor.requires_grad_() for tensor in inputs]
        return replace(self, function=function, inputs=inputs, autocast=None)


def require_rows(num_nodes: int, width: int, dtype: torch.dtype, device: torch.device) -> None:
    """Room for an input and a result."""
    what = f"{num_nodes:,} rows of width {width:,}"
    require_memory(what, 2 * num_nodes * width * dtype.itemsize, device)


class Operation(NamedTuple):
    kernel: str
    """Its name in the store. Operations that run the same kernel share their winners."""
    conv_type: str
    function: Callable[..., Tensor]
    operands: tuple[str, ...] = ("src rows",)
    """"rows" or "scores" for each node of one side, and then any "vector" of [H, D]."""

    def on_one_set(self) -> "Operation":
        """There, layers pass one tensor for both sides of GAT, and the kernels make use of that."""
        if self.kernel != "gat":
            return self
        return self._replace(function=_gat_on_one_set, operands=("src rows", "vector", "vector"))

    def workload(
        self, num_nodes: int, row_shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
    ) -> Workload:
        require_rows(num_nodes, math.prod(row_shape), dtype, device)
        generator = torch.Generator(device).manual_seed(0)

        def draw(operand: str) -> Tensor:
            shape, scale = row_shape, row_shape[-1] ** -0.5
            if operand != "vector":
                shape, scale = (num_nodes, *(shape if "rows" in operand else shape[:1])), 1.0
            values = torch.randn(shape, generator=generator, device=device)
            return values.mul_(scale).to(dtype).requires_grad_()

        inputs = [draw(operand) for operand in self.operands]
        node_inputs = len(inputs) - self.operands.count("vector")
        return Workload(self.function, inputs, None, math.prod(row_shape), node_inputs)


def _gat_on_one_set(graph: Graph, x: Tensor, *vectors: Tensor, **options: Any) -> Tensor:
    return ops.gat_attention(graph, x, x, *vectors, **options)


def _reduction(kernel: str, conv_type: str, reduce: str, norm: str | None = None) -> Operation:
    return Operation(kernel, conv_type, functools.partial(ops.aggregate, reduce=reduce, norm=norm))


OPERATIONS = {
    "sum": _reduction("sum", "sum_aggr", "sum"),
    "mean": _reduction("sum", "mean_aggr", "mean"),
    "min": _reduction("max", "min_aggr", "min"),
    "max": _reduction("max", "max_aggr", "max"),
    "gcn": _reduction("sum", "gcn", "sum", "symmetric"),
    "random_walk": _reduction("sum", "random_walk", "sum", "random_walk"),
    "dot": Operation("dot", "gt", ops.dot_attention, ("dst rows", "src rows", "src rows")),
    "gat": Operation("gat", "gat", ops.gat_attention, ("src rows", "dst rows", "vector", "vector")),
    "gatv2": Operation("gatv2", "gat_v2", ops.gatv2_attention, ("src rows", "dst rows", "vector")),
    "additive": Operation(
        "additive", "gat", ops.additive_attention, ("src scores", "dst scores", "src rows")
    ),
}


def stages_of(workload: Workload, graph: Any, mode: str, *, primed: bool = True) -> list[Stage]:
    """One iteration of ``mode``. If ``primed``, it has run once, and built kernels and plans.

    "backward" has two stages, because each backward pass needs a forward pass of its own: a
    retained autograd graph would never free what it saved, as it does in training.
    """
    leaves, out_grad = workload.leaves(), list[Tensor]()

    def backward(out: Tensor) -> None:
        if not out_grad:
            out_grad.append(torch.randn_like(out))
        torch.autograd.grad(out, leaves, out_grad)

    stages: list[Stage] = [lambda _: backward(workload.forward(graph))]
    if mode == "forward":
        stages = [torch.no_grad()(lambda _: workload.forward(graph))]
    elif mode == "backward":
        stages = [lambda _: workload.forward(graph), backward]
    if primed:
        run_stages(stages)
    return stages


def timed_call(workload: Workload, graph: Graph, mode: str) -> Callable[[], object]:
    """All the stages of an iteration as one call."""
    stages = stages_of(workload, graph, mode)
    return lambda: run_stages(stages)
