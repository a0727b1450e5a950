"""The time and peak memory of any callable, on the CPU or a GPU."""

import gc
import itertools
import os
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.autograd import profiler

# A step of an iteration, such as the forward pass. It is given the result of the step before it.
Stage = Callable[[Any], Any]

# How long a GPU sleeps for each call that the host is to queue: about 0.5 ms, and at most 4.
_HEAD_START_CYCLES, _LONGEST_HEAD_START_CYCLES = 1_000_000, 8_000_000


@dataclass(frozen=True)
class Timing:
    """Milliseconds a call: the median, and the quartiles around it."""

    median: float
    lower_quartile: float
    upper_quartile: float


def measure_time(
    call: Callable[[], object], device: torch.device, *, iters: int, warmup: int
) -> Timing:
    return measure_stages([lambda _: call()], device, iters=iters, warmup=warmup)[0]


def measure_stages(
    stages: Sequence[Stage], device: torch.device, *, iters: int, warmup: int
) -> list[Timing]:
    """The time of each stage, as they run one after the other in every iteration."""
    for _ in range(warmup):
        run_stages(stages)
    if device.type == "cuda":
        samples = _sample_with_events(stages, device, iters)
    else:
        samples = _sample_with_clock(stages, iters)
    by_stage = np.reshape(samples, (iters, len(stages))).T
    return [Timing(*np.percentile(each, [50, 25, 75]).tolist()) for each in by_stage]


def measure_device_time(call: Callable[[], object], device: torch.device) -> float:
    """The median milliseconds that a warmed-up call occupies its device, without launch cost."""
    if device.type != "cuda":
        return measure_time(call, device, iters=5, warmup=1).median
    with torch.cuda.device(device):
        first, _ = queued_milliseconds(call, 1, 4 * _HEAD_START_CYCLES)
        if first > 20:  # so long a call varies little
            return first
        calls, wanted = (1, 3) if first > 2 else (4, 5)
        samples: list[float] = []
        cycles = _HEAD_START_CYCLES
        while len(samples) < wanted:
            milliseconds, host_was_ahead = queued_milliseconds(call, calls, cycles)
            if host_was_ahead or cycles >= _LONGEST_HEAD_START_CYCLES:  # or it waits for the GPU
                samples.append(milliseconds)
            else:
                cycles *= 2
    return statistics.median(samples)


def queued_milliseconds(call: Callable[[], object], calls: int, cycles: int) -> tuple[float, bool]:
    """The mean of calls queued behind a sleep, and whether all were queued before it ended."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(cycles * calls)
    start.record()
    for _ in range(calls):
        call()
    end.record()
    host_was_ahead = not start.query()
    end.synchronize()
    return start.elapsed_time(end) / calls, host_was_ahead


def run_stages(stages: Sequence[Stage], after_each: Callable[[], object] = lambda: None) -> None:
    value = None
    for stage in stages:
        value = stage(value)
        after_each()


def _sample_with_clock(stages: Sequence[Stage], iters: int) -> list[float]:
    marks = [time.perf_counter()]
    for _ in range(iters):
        run_stages(stages, lambda: marks.append(time.perf_counter()))
    return [(end - start) * 1e3 for start, end in itertools.pairwise(marks)]


def _sample_with_events(stages: Sequence[Stage], device: torch.device, iters: int) -> list[float]:
    """Calls run back to back as in a training loop, so launch cost counts only where it shows."""
    stream = torch.cuda.current_stream(device)
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(iters * len(stages) + 1)]
    for mark in marks:  # an event is created when first recorded
        mark.record(stream)
    torch.cuda.synchronize(device)
    unused = iter(marks)
    next(unused).record(stream)
    for _ in range(iters):
        run_stages(stages, lambda: next(unused).record(stream))
    torch.cuda.synchronize(device)
    return [start.elapsed_time(end) for start, end in itertools.pairwise(marks)]


@contextmanager
def collector_paused() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@collector_paused()  # older garbage, freed in the middle of a call, would hide part of its peak
def measure_peak_bytes(call: Callable[[], object], device: torch.device) -> int:
    """The most that one call holds at once from PyTorch's allocator, its result included."""
    if device.type == "cuda":
        _await_autograd(device)
        before = torch.cuda.memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before

    # The CPU allocator keeps no statistics, but tells the profiler of each allocation and release.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it logs each start and stop
    with profiler.profile(profile_memory=True) as session:
        call()
    assert session.kineto_results is not None
    events = [event for event in session.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in events), initial=0))


@torch.inference_mode(False)
@torch.enable_grad()
def _await_autograd(device: torch.device) -> None:
    """Its thread frees a backward pass's tensors a moment after the pass has returned."""
    nothing = torch.empty(0, device=device, requires_grad=True)
    nothing.neg().backward(nothing.detach())
