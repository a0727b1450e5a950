"""Builds the kernel of a pass, and launches it."""

import abc
import functools
import hashlib
import struct
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from edgefuse.backends.card import too_old_reason
from edgefuse.backends.tuned import stored_settings
from edgefuse.compiler.codegen.binding import AddRows, Binding, Extent, Setup, Tasks, sum_rows
from edgefuse.compiler.codegen.emit import Emitter
from edgefuse.compiler.codegen.emit_cpu import CpuEmitter
from edgefuse.compiler.codegen.emit_cuda import SHARED_BYTES, CudaEmitter
from edgefuse.compiler.codegen.kernel import Kernel
from edgefuse.compiler.codegen.lanes import round_up
from edgefuse.compiler.codegen.work import Buffer, Pass
from edgefuse.compiler.interpreter import Arguments
from edgefuse.compiler.ir import Kind
from edgefuse.native import BuildError, Unit, build_failure, find_toolchain, generated, nvrtc

_ROUNDS, _ROUNDS_WITH_TOTALS = 2, 4
"""Items for a task on a GPU. More hide the wait for ids, and fewer keep the graph's locality."""
_BUSY_THREADS = 2**18
_MOST_TOTALS = 2**14
"""Tasks, since each writes a row."""
SETTINGS = ("chunk_size", "block_work")
"""Those of the backends that a pass over a plan follows too."""
OBSERVERS: list[Callable[["Launcher", Arguments, dict[Buffer, Tensor]], None]] = []
"""Are shown each pass over a plan before it runs, so that the tuner can run it again."""


@functools.cache
def why_no_kernels(device: torch.device) -> str | None:
    why: str | None = f"there are no generated kernels for {device.type}"
    if device.type in LAUNCHERS:
        try:
            find_toolchain("cpu") if device.type == "cpu" else nvrtc.version()
            why = too_old_reason(device) or build_failure(Unit(device.type, "rows"))
        except BuildError as error:
            why = str(error)
    if why and device.type != "meta":
        warnings.warn(
            f"edgefuse cannot fuse your own layers, which run as written: {why}", stacklevel=1
        )
    return why


class Launcher(abc.ABC):
    emitter_class: Callable[[Kernel], Emitter]

    def __init__(self, work: Pass, real: torch.dtype, device: torch.device) -> None:
        self.work, self.device, self._backend = work, device, device.type
        self.kernel = Kernel(work, real)
        self.emitter: Any = self.emitter_class(self.kernel)
        self.source = self.emitter.source()
        self.name = f"generated-{hashlib.sha256(self.source.encode()).hexdigest()[:12]}"
        self._row = torch.empty(0, 1, 1, dtype=real, device="meta")  # its name tells the widths
        self._binding = Binding(self.emitter, device)
        self._add_rows: AddRows = sum_rows

    @abc.abstractmethod
    def build(self) -> None: ...

    @abc.abstractmethod
    def tasks(self, count: int, num_slots: int, work: float = 1) -> Tasks:
        """For `count` edges, rows, or items. `work` scales a GPU task's share of them."""

    @abc.abstractmethod
    def launch(self, arguments: bytes, tasks: Tasks) -> None: ...

    def __call__(
        self,
        arguments: Arguments,
        memory: dict[Buffer, Tensor],
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        """Adds its results to `memory`. `settings` stand in for those that the tuner has stored."""
        self.run(self.set_up(arguments, settings), arguments, memory)

    def set_up(self, arguments: Arguments, settings: Mapping[str, Any] | None = None) -> Setup:
        if self.work.ids is None:
            extent = Extent(arguments.shape(self.work.like)[0])
        else:
            graph = arguments.graphs[self.work.ids]
            if settings is None:
                settings = stored_settings(self._backend, graph, self.name, self._row)
            plan = graph._rows(settings.get("chunk_size")).plan
            count = plan.num_items
            has_hubs = graph._longest_row() > plan.chunk
            extent = Extent(count, min(2 * plan.num_edges // plan.chunk, count) * has_hubs, plan)
        work = settings.get("block_work", 1) if settings else 1
        tasks = self.tasks(extent.length, extent.num_slots, work)
        return self._binding.set_up(arguments, extent, tasks)

    def run(self, setup: Setup, arguments: Arguments, memory: dict[Buffer, Tensor]) -> None:
        if OBSERVERS and self.work.ids is not None:
            for observer in OBSERVERS:
                observer(self, arguments, memory)
        held: list[Tensor] = []
        packed, totals = self._binding.pack(setup, arguments, memory, held)
        self.launch(packed, setup.tasks)
        if totals is not None:
            self._binding.add_totals(totals, memory, self._add_rows)


class CpuLauncher(Launcher):
    emitter_class = CpuEmitter

    def build(self) -> None:
        self._entry = generated.load_cpu(self.source)

    def tasks(self, count: int, num_slots: int, work: float = 1) -> Tasks:
        size = 256 if self.work.like.kind is Kind.EDGE else 64
        return Tasks(-(-count // size), -(-num_slots // size))

    def launch(self, arguments: bytes, tasks: Tasks) -> None:
        self._entry(arguments)


class RowAdder:
    """The sum of many short rows on a GPU, at which PyTorch's reduction is slow."""

    def __init__(self, device: torch.device) -> None:
        self._entry = nvrtc.load('#include "compiler/cuda_total.cuh"\n', device)

    def __call__(self, rows: Tensor, first: int, size: int) -> Tensor:
        """Of `size` columns from `first` on, of a dense matrix."""
        result, itemsize = rows.new_empty(size), rows.itemsize
        start = rows.data_ptr() + first * itemsize
        packed = struct.pack("5q", start, *rows.shape, size, result.data_ptr())
        self._entry(f"edgefuse_total{itemsize}", (-(-size // 8), 1), 1024, packed)
        return result


class CudaLauncher(Launcher):
    emitter_class = CudaEmitter

    def build(self) -> None:
        self._threads = self.emitter.threads
        self._groups = self._threads // self.emitter.lanes
        if self._groups * self.emitter.shared_size * self.kernel.real.itemsize > SHARED_BYTES:
            raise BuildError("its rows are too wide for a GPU's shared memory")
        self._entry = nvrtc.load(self.source, self.device)
        if self.work.totals:
            self._add_rows = RowAdder(self.device)

    def tasks(self, count: int, num_slots: int, work: float = 1) -> Tasks:
        groups, is_over_edges = self._groups, self.work.like.kind is Kind.EDGE
        longest = (_ROUNDS_WITH_TOTALS if self.work.totals else _ROUNDS) * (
            8 if is_over_edges else 1
        )
        rounds = min(count * self.emitter.lanes * self.emitter.strips // _BUSY_THREADS + 1, longest)
        rounds = max(round(rounds * work), 1)
        wanted = [-(-count // rounds), -(-num_slots // 4)]
        if self.work.totals:
            wanted = [min(each, _MOST_TOTALS) for each in wanted]
        return Tasks(*[round_up(each, groups) for each in wanted])

    def launch(self, arguments: bytes, tasks: Tasks) -> None:
        for name, count in (("edgefuse_pass", tasks.for_all), ("edgefuse_merge", tasks.for_hubs)):
            if count:
                grid = (count // self._groups, self.emitter.strips)
                self._entry(name, grid, self._threads, arguments)


LAUNCHERS: dict[str, type[Launcher]] = {"cpu": CpuLauncher, "cuda": CudaLauncher}
