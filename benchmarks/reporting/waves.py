"""Measures steps in waves: their processes warm up side by side, and are then timed in turn.

One process takes all modes of one side of a model, so that it imports and compiles only once.
"""

import contextlib
from concurrent.futures import ThreadPoolExecutor

from reporting.steps import WAYS
from reporting.store import OUT_OF_MEMORY
from reporting.worker import Worker


def measure_steps(setup, steps, jobs):
    """Yields each step with its result."""
    by_side = {}
    for step in steps:
        by_side.setdefault((step.job, step.is_ours), []).append(step)
    sides = list(by_side.values())
    for first in range(0, len(sides), jobs):
        wave, crowded_out = sides[first : first + jobs], []
        for step, result in _measure_wave(setup, wave):
            if result.failure == OUT_OF_MEMORY and len(wave) > 1:
                crowded_out.append(step)
            else:
                yield step, result
        yield from measure_steps(setup, crowded_out, 1)


def _measure_wave(setup, wave):
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(len(wave)) as pool:
        workers = [stack.enter_context(Worker(setup)) for _ in wave]
        for way in WAYS:
            busy = {
                worker: step
                for worker, steps in zip(workers, wave, strict=True)
                for step in steps
                if step.way == way
            }
            prepared = list(pool.map(Worker.prepare_step, busy, busy.values()))
            for (worker, step), result in zip(busy.items(), prepared, strict=True):
                yield step, result if result.failure else worker.measure_step(step)
        list(pool.map(Worker.stop, workers))  # a process takes a second or more to end
