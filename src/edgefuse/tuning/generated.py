"""The kernels that a model's step runs, as problems for the search."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from edgefuse.backends import tuned
from edgefuse.compiler.codegen import launch
from edgefuse.compiler.codegen.work import Buffer
from edgefuse.compiler.interpreter import Arguments
from edgefuse.graph import Graph
from edgefuse.tuning.problem import Problem, Task, graph_identity, milliseconds_of
from edgefuse.tuning.result import WRONG, TuningError
from edgefuse.tuning.space import Point
from edgefuse.tuning.workload import OPERATIONS

# Settings change only the order of a sum. Stored results are rounded once more.
_TOLERANCE, _HALF_TOLERANCE = 1e-4, 2e-2


@dataclass(frozen=True)
class PassTask(Task):
    """`op` is the name of a generated kernel, which stands for its widths and dtypes too."""

    def __post_init__(self) -> None:
        pass

    @property
    def kernel(self) -> str:
        return self.op

    def __str__(self) -> str:
        return f"{self.op} on {self.backend}"


class PassProblem:
    """One generated pass, on the operands that a real step gave it."""

    def __init__(
        self, launcher: launch.Launcher, arguments: Arguments, memory: dict[Buffer, Tensor]
    ) -> None:
        assert launcher.work.ids is not None
        self._launcher, self._arguments, self._operands = launcher, arguments, dict(memory)
        self.graph = arguments.graphs[launcher.work.ids]
        backend, dtype = self.graph.device.type, launcher.kernel.real
        self.task: Task = PassTask(backend, launcher.name, 1, 1, dtype, "forward")
        self.space = {
            name: values
            for name, values in tuned.TUNABLE[backend].items()
            if name in launch.SETTINGS
        }

    def identity(self) -> dict[str, Any]:
        edges = torch.stack(self.graph.endpoints())
        return {
            "backend": self.task.backend,
            "op": self.task.op,
            **graph_identity(self.graph, edges),
        }

    def verify(self, point: Point) -> None:
        """Raises unless its results are those of the default settings."""
        expected = self._run({})
        for buffer, found in self._run(point).items():
            wanted = expected[buffer]
            tolerance = _HALF_TOLERANCE if found.itemsize < 4 else _TOLERANCE
            # An empty row's maximum is infinite.
            same = (found == wanted) | (found.isnan() & wanted.isnan())
            error = (found.double() - wanted.double()).masked_fill(same, 0).norm()
            if not error <= tolerance * wanted.double().nan_to_num(0, 0, 0).norm():
                raise TuningError(f"{WRONG}: it differs from that of the default settings")

    def milliseconds(self, point: Point, *, iters: int, warmup: int) -> float:
        return milliseconds_of(lambda: self._run(point), self.graph.device, iters, warmup)

    @torch.no_grad()
    def _run(self, point: Point) -> dict[Buffer, Tensor]:
        memory = dict(self._operands)
        settings = {name: value for name, value in point.items() if value != "auto"}
        self._launcher(self._arguments, memory, settings)
        return {key: value for key, value in memory.items() if key not in self._operands}


def problems_of(step: Callable[[], object], least_edges: int) -> list[Problem | PassProblem]:
    """Runs `step`, and lists each kernel that it has run on a graph of that many edges or more."""
    passes: dict[tuple[Any, ...], PassProblem] = {}
    operations: dict[Task, Graph] = {}

    def note_pass(launcher: launch.Launcher, arguments: Arguments, memory: Any) -> None:
        graph = arguments.graphs[launcher.work.ids or 0]
        if graph.num_edges >= least_edges and launcher.kernel.real in tuned.DTYPE_NAMES:
            key = launcher.name, tuned.statistics_of(graph)
            passes.setdefault(key, PassProblem(launcher, arguments, memory))

    def note_operation(backend: str, graph: Graph, op: str, like: Tensor) -> None:
        if op in OPERATIONS and graph.num_edges >= least_edges:
            heads, width = (1, *like.shape[1:])[-2:]
            # The first is the forward pass, whose winner also serves the reversed graph.
            operations.setdefault(Task(backend, op, heads, width, like.dtype, "train"), graph)

    with _listed_in(launch.OBSERVERS, note_pass), _listed_in(tuned.OBSERVERS, note_operation):
        tuned.reload()  # so that the hand-written kernels look their settings up again
        step()
    written = [Problem(task, lambda _, graph=graph: graph) for task, graph in operations.items()]  # type: ignore[misc]
    return [*passes.values(), *written]


@contextlib.contextmanager
def _listed_in(observers: list[Any], observer: Any) -> Iterator[None]:
    observers.append(observer)
    try:
        yield
    finally:
        observers.remove(observer)
