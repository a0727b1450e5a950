"""Measure several backends on one case and one graph."""

import functools
import gc
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import torch

from edgefuse.backends import BackendError, backend_names, get_backend, record_backends, use_backend
from edgefuse.errors import InputError, is_out_of_memory, require_choice
from edgefuse.graph import Graph
from edgefuse.harness.bench import pyg_peer
from edgefuse.harness.bench.memory_limit import within_free_memory
from edgefuse.harness.bench.workload import build_workload
from edgefuse.timer import Timing, measure_peak_bytes, measure_stages, run_stages
from edgefuse.tuning.check import ResultCheck
from edgefuse.tuning.workload import Case, stages_of

T = TypeVar("T")
Label = Literal["out of memory", "unsupported", "unavailable", "wrong", "failed"]


@dataclass(frozen=True)
class Measurement:
    ran: list[str]  # what "auto" or an alias stood for
    # For each stage of the mode. A peak counts from the start of the first stage.
    timings: list[Timing]
    peak_bytes: list[int]
    relative_error: float | None


@dataclass(frozen=True)
class Failure:
    label: Label
    reason: str

    def __str__(self) -> str:
        return f"{self.label}: {self.reason}"


def contender_names() -> list[str]:
    return ["auto", *backend_names(), *pyg_peer.PEERS_ONLY]


def check_contender(name: str) -> str:
    return require_choice("backend", name, contender_names())


def caveats_of(backend: str) -> frozenset[str]:
    try:
        return get_backend(backend).caveats
    except BackendError:  # "auto", PyG's own code, or a plug-in that did not load
        return frozenset()


def attempt(work: Callable[[], T], device: torch.device) -> T | Failure:
    """The result of `work`, or why it failed, so that the other figures of a run are not lost."""
    try:
        with within_free_memory() if device.type == "cpu" else nullcontext():
            return work()
    except Exception as error:
        failure = _classify(error)
    gc.collect()  # the traceback held the failed call's tensors
    if device.type == "cuda":
        torch.cuda.synchronize(device)  # raises if the GPU is lost, for then no figure is valid
        torch.cuda.empty_cache()
    return failure


def _classify(error: Exception) -> Failure:
    first, second, *_ = *str(error).strip().splitlines(), "", ""
    # torch.compile's first line only announces the cause.
    reason = f"{first} {second}".strip() if first.endswith(":") else first or type(error).__name__
    if is_out_of_memory(error) or any(sign in reason for sign in ("bad_alloc", "ALLOC_FAILED")):
        return Failure("out of memory", "an allocation did not fit")
    if isinstance(error, BackendError | NotImplementedError):
        return Failure("unsupported", reason)
    is_expected = isinstance(error, InputError | OSError)
    return Failure("failed", reason if is_expected else f"{type(error).__name__}: {reason}")


class Benchmark:
    def __init__(self, case: Case, graph: Graph, *, only_timed: bool = False) -> None:
        """With `only_timed`, no call is made to check a result or to measure memory."""
        self.case, self.graph, self._only_timed = case, graph, only_timed
        self._edge_index = torch.stack(graph.endpoints())
        self._workload = build_workload(case, graph.num_dst, graph.device)
        if not only_timed:
            self.check = ResultCheck(case, self._workload, self._edge_index, graph.num_dst)

    def measure(
        self, backend: str, *, iters: int, warmup: int, settings: dict[str, Any] | None = None
    ) -> Measurement | Failure:
        if reason := _unavailable_reason(backend):
            return Failure("unavailable", reason)

        def work() -> Measurement | Failure:
            chosen = "auto" if backend in pyg_peer.PEERS_ONLY else backend
            with use_backend(chosen, **settings or {}):
                return self._measure(backend, iters, warmup)

        return attempt(work, self.graph.device)

    def _measure(self, backend: str, iters: int, warmup: int) -> Measurement | Failure:
        workload, device = self._workload, self.graph.device
        graph: Any = self.graph
        if backend in (pyg_peer.EAGER, *pyg_peer.PEERS_ONLY):
            workload, graph = pyg_peer.pyg_workload(self.case, workload, self._edge_index, backend)
        if self._only_timed:
            with record_backends() as ran:
                stages = stages_of(workload, graph, self.case.mode, primed=False)
                timings = measure_stages(stages, device, iters=iters, warmup=warmup)
            return Measurement(sorted(ran) or [backend], timings, [], None)
        with record_backends() as ran:
            error = self.check.relative_error(workload, graph)
        caveats = {caveat for name in ran or [pyg_peer.EAGER] for caveat in caveats_of(name)}
        if not error <= (tolerance := self.check.tolerance_for(caveats)):  # or NaN
            return Failure("wrong", f"relative error {error:.1e}, past {tolerance:.1e}")

        stages = stages_of(workload, graph, self.case.mode)
        timings = measure_stages(stages, device, iters=iters, warmup=warmup)
        peaks = [
            measure_peak_bytes(functools.partial(run_stages, stages[: last + 1]), device)
            for last in range(len(stages))
        ]
        return Measurement(sorted(ran) or [backend], timings, peaks, error)


def _unavailable_reason(backend: str) -> str | None:
    if backend in ("auto", *pyg_peer.PEERS_ONLY):
        return None
    try:
        return get_backend(backend).unavailable_reason()
    except BackendError as error:  # a plug-in that did not load
        return str(error)
