"""What is tuned: one operation on one graph, which can be checked and timed at any point."""

import contextlib
import functools
import math
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

from edgefuse.backends import get_backend, tuned, use_backend
from edgefuse.errors import InputError, require_choice
from edgefuse.graph import Graph
from edgefuse.timer import measure_device_time, measure_time
from edgefuse.tuning.check import ResultCheck
from edgefuse.tuning.result import WRONG, TuningError
from edgefuse.tuning.space import Point, split
from edgefuse.tuning.workload import DTYPES, OPERATIONS, Case, Workload, timed_call

MODES = ("forward", "train")
_CALLS_IN_A_DEVICE_TIME = 20
_AMP_NAMES = {dtype: name for name, dtype in DTYPES.items()}


@dataclass(frozen=True)
class Task:
    """A problem without its graph, so that a mistake in it shows before a data set is loaded."""

    backend: str
    op: str
    heads: int
    width: int
    """Of one head."""
    dtype: torch.dtype
    mode: str

    def __post_init__(self) -> None:
        require_choice("op", self.op, OPERATIONS)
        require_choice("mode", self.mode, MODES)
        if self.dtype not in _AMP_NAMES:
            raise InputError(
                f"dtype is {self.dtype!r}, not one of {', '.join(map(str, _AMP_NAMES))}"
            )
        if self.mode == "train" and default_mode(self.backend) == "forward":
            raise InputError(f"backend {self.backend!r} has no backward pass; use the mode forward")

    @property
    def kernel(self) -> str:
        return OPERATIONS[self.op].kernel

    @property
    def row_shape(self) -> tuple[int, ...]:
        return tuned.row_shape(self.kernel, self.heads, self.width)

    def __str__(self) -> str:
        shape, dtype = " × ".join(map(str, self.row_shape)), tuned.DTYPE_NAMES[self.dtype]
        return f"{self.op} on {self.backend}, {self.mode}, width {shape}, {dtype}"


def default_mode(backend: str) -> str:
    return "forward" if "forward_only" in get_backend(backend).caveats else "train"


class Tunable(Protocol):
    """What a search needs. `Problem` has the meanings."""

    task: Task
    graph: Graph

    def identity(self) -> dict[str, Any]: ...

    def verify(self, point: Point) -> None: ...

    def milliseconds(self, point: Point, *, iters: int, warmup: int) -> float: ...


def graph_identity(graph: Graph, edges: Tensor) -> dict[str, Any]:
    src, dst = edges
    return {
        "card": tuned.card_name(graph.device),
        "kernel_revision": tuned.KERNEL_REVISION,
        "graph": [graph.num_src, graph.num_dst, len(src)],
        "edge_checksum": int(((src + 1) * (dst + 3) % (2**31 - 1)).sum()),
    }


class Problem:
    def __init__(
        self, task: Task, build_graph: Callable[[Point], Graph], own_settings: Point | None = None
    ) -> None:
        """`build_graph` lays a trial's graph settings over the data set's `own_settings`."""
        self.task, self._build_graph, self._own_settings = task, build_graph, own_settings or {}
        self.graph = build_graph({})
        if not self.graph.num_edges:
            raise InputError("the graph has no edges, so there is nothing to tune")
        self._timed, self._checked = _workloads(task, self.graph)
        self._edges = _visible_edges(self.graph)
        self._check = self._check_on(self._edges)
        self._variant = functools.lru_cache(maxsize=4)(self._build_variant)  # for the finalists

    def identity(self) -> dict[str, Any]:
        """All that must be the same for the times of an earlier search to hold."""
        return {
            **graph_identity(self.graph, self._edges),
            **vars(self.task),
            "dtype": tuned.DTYPE_NAMES[self.task.dtype],
            **self._own_settings,
        }

    def verify(self, point: Point) -> None:
        """Raises unless the output and the gradients agree with plain PyTorch in fp64."""
        with self._at(point) as (graph, check):
            error = check.relative_error(graph=graph)
        tolerance = check.tolerance_for(get_backend(self.task.backend).caveats)
        if not error <= tolerance:  # or NaN
            raise TuningError(f"{WRONG}: relative error {error:.1e}, past {tolerance:.1e}")

    def milliseconds(self, point: Point, *, iters: int, warmup: int) -> float:
        with self._at(point) as (graph, _):
            return _milliseconds(self._timed, graph, self.task.mode, iters, warmup)

    @contextlib.contextmanager
    def _at(self, point: Point) -> Iterator[tuple[Graph, ResultCheck]]:
        of_backend, of_graph = split(self.task.backend, point)
        graph_and_check = (self.graph, self._check)
        if of_graph:
            graph_and_check = self._variant(tuple(of_graph.items()))
        # Neither the store nor the caller's own `use_backend` may fill in a setting.
        defaults = {name: each[0] for name, each in get_backend(self.task.backend).settings.items()}
        with tuned.suspended(), use_backend(self.task.backend, **defaults | of_backend):
            yield graph_and_check

    def _build_variant(self, settings: tuple[tuple[str, Any], ...]) -> tuple[Graph, ResultCheck]:
        graph = self._build_graph(dict(settings))
        edges = _visible_edges(graph)
        return graph, self._check if torch.equal(edges, self._edges) else self._check_on(edges)

    def _check_on(self, edges: Tensor) -> ResultCheck:
        task, num_nodes = self.task, max(self.graph.num_src, self.graph.num_dst)
        conv_type, amp = OPERATIONS[task.op].conv_type, _AMP_NAMES[task.dtype]
        case = Case(conv_type, "aggr", task.mode, task.heads * task.width, task.heads, amp)
        return ResultCheck(case, self._checked, edges, num_nodes)


def _milliseconds(workload: Workload, graph: Graph, mode: str, iters: int, warmup: int) -> float:
    return milliseconds_of(timed_call(workload, graph, mode), graph.device, iters, warmup)


def milliseconds_of(
    call: Callable[[], object], device: torch.device, iters: int, warmup: int
) -> float:
    if device.type != "cuda":
        return measure_time(call, device, iters=iters, warmup=warmup).median
    # Settings change the kernels. On a small graph, launch cost would hide that in its jitter.
    for _ in range(warmup):
        call()
    sets = range(math.ceil(iters / _CALLS_IN_A_DEVICE_TIME))
    return statistics.median(measure_device_time(call, device) for _ in sets)


def _visible_edges(graph: Graph) -> Tensor:
    edges, hidden = torch.stack(graph.endpoints()), graph.hidden_edges()
    return edges if hidden is None else edges[:, ~hidden]


def _workloads(task: Task, graph: Graph) -> tuple[Workload, Workload]:
    """One to time, and one to check: the check knows one set of nodes, so a side is padded."""
    is_square = graph.num_src == graph.num_dst
    operation = OPERATIONS[task.op].on_one_set() if is_square else OPERATIONS[task.op]
    num_nodes = max(graph.num_src, graph.num_dst)
    whole = operation.workload(num_nodes, task.row_shape, task.dtype, graph.device)
    if is_square:
        return whole, whole

    def cut(graph: Graph, inputs: Any) -> list[Tensor]:
        counts = {"src": graph.num_src, "dst": graph.num_dst}
        sides = (operand.split()[0] for operand in operation.operands)
        return [tensor[: counts.get(side)] for side, tensor in zip(sides, inputs, strict=True)]

    def padded(graph: Graph, *inputs: Tensor) -> Tensor:
        out = operation.function(graph, *cut(graph, inputs))
        return pad(out, [0, 0] * (out.dim() - 1) + [0, len(inputs[0]) - len(out)])

    leaves = [tensor.detach().requires_grad_() for tensor in cut(graph, whole.inputs)]
    return replace(whole, inputs=leaves), replace(whole, function=padded)
