"""Traces from ``torch.profiler``, and snapshots of CUDA memory."""

import pickle
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile, schedule

from edgefuse.harness.config.text import printable
from edgefuse.harness.config.training import ProfilerSettings
from edgefuse.harness.training.attribution import PREFIX
from edgefuse.writing import replacing, write_text

_TABLE_ROWS = 25
_SNAPSHOT_EVENTS = 100_000


class Tracer:
    """Writes a trace for each cycle of the schedule, and a table of the last one's operators.

    Perfetto and TensorBoard read the same file; TensorBoard goes by its name.
    """

    def __init__(self, settings: ProfilerSettings, folder: Path, device: torch.device) -> None:
        self.folder, self.table = folder, ""
        self._settings, self._on_gpu = settings, device.type == "cuda"

    @contextmanager
    def tracing(self) -> Iterator[Callable[[], None]]:
        """Yields what to call after each step."""
        settings = self._settings
        self.folder.mkdir(parents=True, exist_ok=True)
        # Each cycle has a trace of its own, so clearing them is intended.
        warnings.filterwarnings("ignore", ".*Profiler clears events")
        with profile(
            activities=[ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if self._on_gpu else [])],
            schedule=schedule(
                **settings.model_dump(include={"wait", "warmup", "active", "repeat"})
            ),
            on_trace_ready=self._write,
            record_shapes=True,
            with_stack=settings.with_stack,
            profile_memory=settings.profile_memory,
        ) as profiler:
            yield profiler.step

    def _write(self, profiler: profile) -> None:
        trace = self.folder / f"edgefuse.{time.time_ns()}.pt.trace.json"
        profiler.export_chrome_trace(str(trace))
        if not trace.is_file():  # PyTorch only logs a failed write, and leaves its draft
            Path(f"{trace}.tmp").unlink(missing_ok=True)
            raise OSError(f"{trace}: could not be written; is the disk full?")
        order = "self_device_time_total" if self._on_gpu else "self_cpu_time_total"
        averages = profiler.key_averages()
        self.table = averages.table(sort_by=order, row_limit=_TABLE_ROWS)
        self.table += self._generated_kernels(averages)
        write_text(self.folder / "operators.txt", self.table)

    def _generated_kernels(self, averages: Any) -> str:
        """A GPU's span has the kernels that were launched within the host's of that name."""
        kind = DeviceType.CUDA if self._on_gpu else DeviceType.CPU
        spans = [each for each in averages if each.key.startswith(PREFIX)]
        times = {
            each.key.removeprefix(PREFIX): each.device_time_total
            if self._on_gpu
            else each.cpu_time_total
            for each in spans
            if each.device_type == kind
        }
        lines = [
            f"{times[place] / 1e3 / self._settings.active:10.3f}  {printable(place)}\n"
            for place in sorted(times, key=times.__getitem__, reverse=True)
        ]
        return f"\n ms a step  Generated kernels, by their lines\n{''.join(lines)}" if lines else ""


@contextmanager
def recording_memory(folder: Path, device: torch.device) -> Iterator[None]:
    """The snapshot is written after a failure too: running out of memory is when it is wanted."""
    torch.cuda.memory._record_memory_history(
        stacks="python", max_entries=_SNAPSHOT_EVENTS, device=device
    )
    try:
        yield
    finally:
        snapshot = torch.cuda.memory._snapshot()
        torch.cuda.memory._record_memory_history(None, device=device)
        with replacing(folder / "memory_snapshot.pickle") as file:
            pickle.dump(snapshot, file)
