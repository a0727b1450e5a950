"""One training step's time and memory. A `Worker`'s process takes the modes of one job and side.

`prepare` does all that is slow, and may run beside others. `measure` needs the machine to itself.
"""

import copy
import functools
import gc
import itertools
import warnings

import torch
import torch.nn.functional as F
from suite.jobs import JOBS, Size
from torch.utils._pytree import tree_map_only

import edgefuse as ef
from edgefuse.harness.bench.pyg_peer import adjacency_matrix
from edgefuse.timer import measure_peak_bytes, measure_time
from reporting import steps
from reporting.measure import failures_as, wait_for
from reporting.steps import StepResult
from reporting.store import WRONG

_SECONDS = {"cuda": 0.2, "cpu": 4.0}
# Eager calls, the one that records, and a replay.
_CALLS_TO_REPLAY = 5
# In fp32, a ReLU or a max that rounds the other way moves a gradient by far more than the rounding.
_LEAST_TOLERANCE = 2e-3


_prepared = {}


@failures_as(StepResult)
def prepare(setup, step):
    """Warms the step up and checks it. The result has no time yet."""
    warnings.filterwarnings("error", "the step runs ", RuntimeWarning)  # but would pass as captured
    if setup.device_type == "cuda":
        torch.set_num_threads(1)  # other processes share the cores
    try:
        training = Training(*_job(setup, step.job), step.precision, step.mode)
        peak, error = training.warm_up(), None
        if step.is_ours and step.scale == 1 and setup.check:
            exact, tolerance = _reference(setup, step.job)
            if not (error := _error(training, exact)) <= tolerance:
                return StepResult(error=error, failure=WRONG)
        wait_for(training.device)  # or its replays would run into another process's timing
    finally:
        _release_memory()
    _prepared[step] = training, StepResult(mib=peak / 2**20, error=error)
    return _prepared[step][1]


@failures_as(StepResult)
def measure(setup, step):
    training, result = _prepared.pop(step)

    def median(iters, warmup):
        return measure_time(training.next, training.device, iters=iters, warmup=warmup).median

    budget_ms = 1e3 * _SECONDS[training.device.type] / setup.shrink
    count = max(round(budget_ms / median(1, warmup=1)), training.num_batches, 5)
    result, training = result._replace(ms=median(count, warmup=0)), None
    torch.cuda.empty_cache()
    return result


def _release_memory():
    """That of the mode before, too. Other processes share the card."""
    gc.collect()
    torch.cuda.empty_cache()


@functools.lru_cache(maxsize=1)
def _job(setup, job):
    torch.manual_seed(0)
    device = torch.device(setup.device)
    model, batches = JOBS[job.model](Size(steps.EDGES[device.type], job.scale / setup.shrink))
    return model.to(device), tree_map_only(torch.Tensor, lambda t: t.to(device), batches)


class Training:
    """Its own copy of a model, with Adam at a rate of 0.

    That is the same work as at any rate, and keeps every mode's gradient comparable.
    """

    def __init__(self, model, batches, precision, mode):
        self._model, self._mode = copy.deepcopy(model), mode
        self._optimizer = torch.optim.Adam(self._model.parameters(), lr=0.0, fused=True)
        self.device, self.num_batches = batches[0].labels.device, len(batches)
        first, changes = batches[0], len(batches) > 1
        if "sparse" in mode:
            x, edge_index = first.inputs
            first = first._replace(inputs=(x, adjacency_matrix(edge_index, len(x), None)))
        forward = self._model
        if mode.startswith(steps.OURS):
            forward = ef.accelerate(forward, optimize=not changes)
        if "compiled" in mode:
            with torch.no_grad():  # fills a layer's cache, and lets edgefuse optimize the graph
                forward(*first.inputs)
            forward = torch.compile(forward, dynamic=changes)
        self._step = _step_of(forward, self._optimizer, first, precision)
        self._arguments = batches if changes else [()]
        self._upcoming = itertools.cycle(self._arguments)

    def next(self):
        # A loader gives new tensors, which no cache has seen.
        self._step(*tree_map_only(torch.Tensor, torch.clone, next(self._upcoming)))

    def repeat(self, count):
        for _ in range(count):
            self.next()

    def warm_up(self):
        """The peak bytes of a step. A replay allocates nothing, so recording it counts instead."""
        self.repeat(self.num_batches)
        self._optimizer.zero_grad()  # or their release would hide part of the peak
        count = self.num_batches
        if "captured" in self._mode:
            self._step = ef.capture(self._step, optimizer=self._optimizer)
            count = 2 * count + _CALLS_TO_REPLAY
        return measure_peak_bytes(lambda: self.repeat(count), self.device)

    def gradient(self):
        self._step(*self._arguments[0])
        return torch.cat(
            [
                (torch.zeros_like(each) if each.grad is None else each.grad).flatten()
                for each in self._model.parameters()
            ]
        ).double()


def _step_of(forward, optimizer, fixed, precision):
    """A graph that never changes is closed over, which spares a replay its copy."""

    def step(inputs=fixed.inputs, labels=fixed.labels):
        optimizer.zero_grad()
        with torch.autocast(labels.device.type, torch.bfloat16, enabled=precision == "bf16"):
            loss = F.cross_entropy(forward(*inputs), labels)
        loss.backward()
        optimizer.step()

    return step


@functools.lru_cache(maxsize=1)
def _reference(setup, job):
    """Eager PyG's gradient in fp32, and the error allowed: twice its own at the job's precision."""
    exact, own = Training(*_job(setup, job), "fp32", steps.PYG).gradient(), 0
    if job.precision != "fp32":
        own = _error(Training(*_job(setup, job), job.precision, steps.PYG), exact)
    return exact, max(2 * own, _LEAST_TOLERANCE)


def _error(training, exact):
    return float((training.gradient() - exact).norm() / exact.norm())
