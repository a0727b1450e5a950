"""Measures steps in waves: their processes warm up side by side, and are then timed in turn."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

from reporting.store import OUT_OF_MEMORY
from reporting.worker import Worker


def measure_steps(setup, steps, jobs):
    """Yields each step with its result."""
    for first in range(0, len(steps), jobs):
        wave, crowded_out = steps[first : first + jobs], []
        for step, result in _measure_wave(setup, wave):
            if result.failure == OUT_OF_MEMORY and len(wave) > 1:
                crowded_out.append(step)
            else:
                yield step, result
        yield from measure_steps(setup, crowded_out, 1)


def _measure_wave(setup, wave):
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(len(wave)) as pool:
        workers = [stack.enter_context(Worker(setup)) for _ in wave]
        prepared = list(pool.map(Worker.prepare_step, workers, wave))
        results = [
            result if result.failure else worker.measure_step(step)
            for worker, step, result in zip(workers, wave, prepared, strict=True)
        ]
        list(pool.map(Worker.stop, workers))  # a process takes a second or more to end
    return zip(wave, results, strict=True)
