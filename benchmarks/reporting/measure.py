"""One cell's time and memory. This runs in a `Worker`'s process."""

import functools
import sys
import time
from dataclasses import replace

import generated
import torch
import torch_geometric

import edgefuse as ef
from edgefuse.backends import get_backend
from edgefuse.errors import is_out_of_memory
from edgefuse.harness.bench.floor import floor_bytes, measure_copy_bandwidth
from edgefuse.harness.bench.pyg_peer import pyg_workload
from edgefuse.harness.bench.workload import build_workload
from edgefuse.timer import measure_device_time, measure_peak_bytes
from edgefuse.tuning.check import ResultCheck
from edgefuse.tuning.workload import Case
from reporting import cells
from reporting.store import CRASHED, FAILED, OUT_OF_MEMORY, TOO_LARGE, WRONG, Machine, Result

_CONV_TYPES = {"sum": "sum_aggr", "max": "max_aggr", "gat": "gat", "gatv2": "gat_v2", "gt": "gt"}
_AMP = {"fp32": "none", "bf16": "bf16"}
_LIBRARIES = {"cusparse": "cusparse_precomputed_bwd", "cudnn": "cudnn"}
_MIB = 2**20
_PREPARING_RUNS, _PREPARING_SECONDS = 3, 0.2

_copy_bandwidth = functools.cache(measure_copy_bandwidth)


def machine(setup):
    if torch.device(setup.device).type == "cpu":
        hardware = f"CPU with {torch.get_num_threads()} threads"
    elif torch.cuda.is_available():
        hardware = torch.cuda.get_device_name(setup.device)
    else:
        raise SystemExit("PyTorch sees no GPU; pass --device cpu to time the CPU kernels")
    if setup.shrink > 1:
        hardware += f" (rehearsal on graphs shrunk {setup.shrink} times)"
    return Machine(hardware, f"PyTorch {torch.__version__} and PyG {torch_geometric.__version__}")


def failures_as(result_type):
    """A decorator by which a function returns its failure, in a result of this type."""

    def decorate(function):
        @functools.wraps(function)
        def guarded(setup, case):
            try:
                return function(setup, case)
            except Exception as error:
                print(f"{case}: {type(error).__name__}: {error}"[:500], file=sys.stderr)
                failure = OUT_OF_MEMORY if is_out_of_memory(error) else FAILED
            try:
                wait_for(torch.device(setup.device))
            except RuntimeError:  # a kernel's fault spoils the device for the whole process
                failure = OUT_OF_MEMORY if failure == OUT_OF_MEMORY else CRASHED
            return result_type(failure=failure)

        return guarded

    return decorate


@failures_as(Result)
def measure(setup, cell):
    if cell.system in _LIBRARIES and not _is_installed(cell.system, setup.device):
        return None
    problem = _problem(setup, cell)
    if cell.system == cells.FLOOR:
        moved = floor_bytes(problem.case, problem.edges.num_nodes, problem.edges.count)
        return Result(1e3 * sum(moved) / _copy_bandwidth(problem.device))
    if cell.system == "pyg" and problem.is_too_large_for_pyg():
        return Result(failure=TOO_LARGE)
    if cell.option == cells.PREPARING:
        return _measure_preparing(problem, cell)

    with ef.use_backend(_LIBRARIES.get(cell.system, "auto")):
        step, error = problem.step(cell), None
        if setup.check and cell.system in cells.OURS and not cell.option:
            error = problem.relative_error(cell.system)
        if error is not None and not error <= problem.check.tolerance_for(()):
            return Result(error=error, failure=WRONG)
        step()
        peak = measure_peak_bytes(step, problem.device)
        return Result(measure_device_time(step, problem.device), peak / _MIB, error)


@failures_as(Result)
def warm_up(setup, cell):
    """Runs a step, which leaves what it compiled in Inductor's cache."""
    problem = _problem(setup, cell)
    problem.step(cell)()
    wait_for(problem.device)
    torch.cuda.empty_cache()  # other processes share the card
    return Result()


def _measure_preparing(problem, cell):
    """By the wall clock: a new graph and its first step, less a later step."""

    def seconds(call):
        wait_for(problem.device)
        start = time.perf_counter()
        call()
        wait_for(problem.device)
        return time.perf_counter() - start

    def first_step():
        problem.step_on(problem.workload, problem.edges.new_graph(cell.system))()

    later_step, times = problem.step(cell), []
    later = min(seconds(later_step) for _ in range(2))
    while len(times) < _PREPARING_RUNS and sum(times) < _PREPARING_SECONDS:
        peak = measure_peak_bytes(lambda: times.append(seconds(first_step)), problem.device)
    return Result(1e3 * max(min(times) - later, 0), peak / _MIB)


class _Edges:
    """A graph on the device, and each system's own `Graph` of it."""

    def __init__(self, setup, name):
        source = name if name in generated.RECIPES else setup.graph_folder / f"{name}.npz"
        self.index, self.num_nodes = generated.load(source, setup.device, setup.shrink)
        self.count = self.index.size(1)
        self._graphs = {}

    def new_graph(self, system):
        graph = ef.Graph.from_edge_index(self.index, self.num_nodes)
        return graph.optimize() if system == cells.OPTIMIZED else graph

    def graph(self, system):
        if system not in self._graphs:
            self._graphs[system] = self.new_graph(system)
        return self._graphs[system]


class _Problem:
    """The inputs of a case, which all systems share."""

    def __init__(self, edges, cell):
        self.edges, self.device = edges, edges.index.device
        width, amp = cell.heads * cell.head_width, _AMP[cell.precision]
        self.case = Case(_CONV_TYPES[cell.op], "aggr", "train", width, cell.heads, amp)
        self.workload = build_workload(self.case, edges.num_nodes, self.device)
        self._out_grad = torch.randn_like(self.workload.inputs[0])

    def step(self, cell):
        workload = self.workload
        if cell.system in cells.PYG:
            return self.step_on(*pyg_workload(self.case, workload, self.edges.index, cell.system))
        if cell.option == cells.DROPOUT:
            function = functools.partial(workload.function, dropout=cells.DROPOUT_RATE)
            workload = replace(workload, function=function)
        elif cell.option == cells.WEIGHTS:
            weight = torch.rand(self.edges.count, device=self.device)
            function = functools.partial(ef.aggregate, reduce=cell.op, edge_weight=weight)
            workload = replace(workload, function=function)
        return self.step_on(workload, self.edges.graph(cell.system))

    def step_on(self, workload, graph):
        return lambda: torch.autograd.grad(workload.forward(graph), workload.inputs, self._out_grad)

    @functools.cached_property
    def check(self):
        return ResultCheck(self.case, self.workload, self.edges.index, self.edges.num_nodes)

    def relative_error(self, system):
        """None where the reference can hold no edge at all, as for the one row of a large star."""
        if not self.check.checked_edges:
            return None
        return self.check.relative_error(graph=self.edges.graph(system))

    def is_too_large_for_pyg(self):
        """It keeps a row for each edge: once for a sum, and over three times otherwise."""
        if self.device.type != "cuda":
            return False
        rows = self.edges.count * self._out_grad[0].nbytes
        return 3 * rows > torch.cuda.get_device_properties(self.device).total_memory


class _Latest:
    """A cache of one value, which it frees before it builds the next."""

    key = value = None

    def get(self, key, build):
        if key != self.key:
            self.key = self.value = None
            self.key, self.value = key, build()
        return self.value


_latest_edges, _latest_problem = _Latest(), _Latest()


def _problem(setup, cell):
    def build():
        edges = _latest_edges.get((setup, cell.graph), lambda: _Edges(setup, cell.graph))
        return _Problem(edges, cell)

    return _latest_problem.get((setup, cell.inputs), build)


@functools.cache
def _is_installed(system, device):
    backend = get_backend(_LIBRARIES[system])
    return torch.device(device).type in backend.scope.devices and not backend.unavailable_reason()


def wait_for(device):
    if device.type == "cuda":
        torch.cuda.synchronize(device)
