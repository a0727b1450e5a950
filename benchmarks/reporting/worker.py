"""Measuring in another process, so that a kernel's fault costs only its own case."""

import ctypes
import importlib
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures import TimeoutError as FutureTimeout
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import NamedTuple

from reporting.steps import StepResult
from reporting.store import CRASHED, TIMED_OUT, Result

# Workers for the CPU are forked from a process that has done the slow imports. Those spoil CUDA.
multiprocessing.set_forkserver_preload(
    ["torch._dynamo", "edgefuse.harness.bench.pyg_peer", "edgefuse.data"]
)

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h


class Setup(NamedTuple):
    device: str
    graph_folder: Path | None = None
    shrink: int = 1
    check: bool = True
    patience: float = 600
    """Seconds for a step to warm up. Compiling a loop over many relations can take far longer."""

    @property
    def device_type(self):
        return self.device.partition(":")[0]

    @property
    def default_jobs(self):
        """Processes that may warm up together. On the CPU, one takes all the cores."""
        return 1 if self.device_type == "cpu" else min(os.cpu_count(), 12)


def default_device():
    """Asked of another process, since this one does not import PyTorch."""
    question = "import torch; print('cuda' if torch.cuda.is_available() else 'cpu')"
    return subprocess.check_output([sys.executable, "-c", question], text=True).strip()


class Worker:
    def __init__(self, setup):
        self._setup, self._pool = setup, None
        self._no_tuning = tempfile.TemporaryDirectory()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
        self._no_tuning.cleanup()

    def machine(self):
        return self._call("measure.machine")

    def measure(self, cell):
        """None for a peer that is not installed."""
        return self._surviving("measure.measure", cell)

    def warm_up(self, cell):
        return self._surviving("measure.warm_up", cell)

    def prepare_step(self, step):
        process = self._started().submit(os.getpid).result()
        try:
            return self._surviving("measure_step.prepare", step, StepResult, self._setup.patience)
        except FutureTimeout:
            os.kill(process, signal.SIGKILL)
            self.stop()
            return StepResult(failure=TIMED_OUT)

    def measure_step(self, step):
        """After `prepare_step`."""
        return self._surviving("measure_step.measure", step, StepResult)

    def host_machine(self):
        """Also leaves the process with one thread, as `host_ratio` needs."""
        return self._call("host.machine")

    def host_ratio(self, case, seconds):
        return self._call("host.ratio", case, seconds)

    def _surviving(self, function, case, result_type=Result, timeout=None):
        try:
            result = self._call(function, case, timeout=timeout)
        except BrokenProcessPool:
            result = result_type(failure=CRASHED)
        if result is not None and result.failure == CRASHED:
            self.stop()
        return result

    def _call(self, function, *args, timeout=None):
        return self._started().submit(_run, function, self._setup, *args).result(timeout)

    def _started(self):
        if self._pool is None:
            on_cpu = self._setup.device_type == "cpu"
            context = multiprocessing.get_context("forkserver" if on_cpu else "spawn")
            self._pool = ProcessPoolExecutor(1, context, _start, (self._no_tuning.name, on_cpu))
        return self._pool

    def stop(self):
        if self._pool is not None:
            self._pool.shutdown()
        self._pool = None


def _start(empty_folder, on_cpu):
    os.environ["EDGEFUSE_TUNING_DIR"] = empty_folder  # the page shows the default settings
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # cases compile side by side instead
    if on_cpu:
        _keep_freed_memory()


def _keep_freed_memory():
    """By default each large tensor is mapped anew, and PyG's step is then mostly page faults."""
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_MAX, 0)
    mallopt(_M_TRIM_THRESHOLD, -1)


def _run(function, *args):
    module, name = function.split(".")
    return getattr(importlib.import_module(f"reporting.{module}"), name)(*args)
