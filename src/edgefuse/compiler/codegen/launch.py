"""Builds the kernel of a pass, and launches it."""

import abc
import ctypes
import functools
import struct
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from edgefuse.compiler.codegen.emit import Emitter
from edgefuse.compiler.codegen.emit_cpu import CpuEmitter
from edgefuse.compiler.codegen.emit_cuda import SHARED_BYTES, CudaEmitter
from edgefuse.compiler.codegen.kernel import Kernel
from edgefuse.compiler.codegen.schedule import Buffer, Pass
from edgefuse.compiler.interpreter import Arguments
from edgefuse.compiler.ir import Kind
from edgefuse.graph import Graph
from edgefuse.native import BuildError, Unit, build_failure, find_toolchain, generated, nvrtc

_WALK_WORDS = 11
_ROUNDS, _ROUNDS_WITH_TOTALS = 2, 4
"""Items for a task on a GPU. More hide the wait for ids, and fewer keep the graph's locality."""
_BUSY_THREADS = 2**18
_MOST_TOTALS = 2**14
"""Tasks, since each writes a row."""
_HUGE_PAGE, _MADV_HUGEPAGE = 2**21, 14
_madvise = ctypes.CDLL(None).madvise if sys.platform == "linux" else None


@functools.cache
def why_no_kernels(device: torch.device) -> str | None:
    why: str | None = f"there are no generated kernels for {device.type}"
    if device.type in LAUNCHERS:
        try:
            find_toolchain("cpu") if device.type == "cpu" else nvrtc.version()
            why = build_failure(Unit(device.type, "rows"))
        except BuildError as error:
            why = str(error)
    if why and device.type != "meta":
        warnings.warn(
            f"edgefuse cannot fuse your own layers, which run as written: {why}", stacklevel=1
        )
    return why


def new_memory(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    tensor = torch.empty(shape, dtype=dtype, device=device)
    if _madvise and tensor.is_cpu and tensor.nbytes >= 2 * _HUGE_PAGE:
        # Faulting in 4 KiB at a time can take longer than the kernel does.
        first = -(-tensor.data_ptr() // _HUGE_PAGE) * _HUGE_PAGE
        length = (tensor.data_ptr() + tensor.nbytes - first) // _HUGE_PAGE * _HUGE_PAGE
        _madvise(ctypes.c_void_p(first), ctypes.c_size_t(length), _MADV_HUGEPAGE)
    return tensor


class Tasks(NamedTuple):
    """How a pass is shared out. See `Walk` in csrc/compiler/walk.h."""

    count: int
    for_hubs: int


class Launcher(abc.ABC):
    emitter_class: Callable[[Kernel], Emitter]

    def __init__(self, work: Pass, real: torch.dtype, device: torch.device) -> None:
        self.work, self.device = work, device
        self.kernel = Kernel(work, real)
        self.emitter: Any = self.emitter_class(self.kernel)
        self.source = self.emitter.source()
        self.entry: Any = None
        self._operands = [
            (each, each in work.stores, self.vector_of(each.node.size))
            for each in self.kernel.operands
        ]
        pointers = len(self.emitter.id_vectors + self.emitter.degrees + self.emitter.seeds)
        words = _WALK_WORDS + pointers + 2 * len(self._operands)
        self._pack = struct.Struct(f"{words}q{len(self.emitter.scalars)}d").pack

    def build(self) -> None:
        self.entry = self.load(self.source)

    @abc.abstractmethod
    def load(self, source: str) -> Callable[..., Any]: ...

    @abc.abstractmethod
    def tasks(self, count: int, num_slots: int) -> Tasks:
        """For `count` edges, rows, or items."""

    @abc.abstractmethod
    def launch(self, arguments: bytes, tasks: Tasks) -> None: ...

    def vector_of(self, size: int) -> int:
        """The features to which each row of an operand must be aligned."""
        return 1

    def __call__(self, arguments: Arguments, memory: dict[Buffer, Tensor]) -> None:
        """Adds its results to `memory`."""
        work, kernel, emitter, graphs = self.work, self.kernel, self.emitter, arguments.graphs
        if work.ids is None:
            count, num_slots, plan_words = arguments.shape(work.like)[0], 0, (0, 0, 0, 0)
        else:
            plan = graphs[work.ids]._rows().plan
            count, chunk = plan.num_items, plan.chunk
            plan_words = (plan.items or 0, plan.offsets, plan.edges or 0, chunk)
            num_slots = min(2 * plan.num_edges // chunk, count)
        tasks = self.tasks(count, num_slots)
        words = [count, tasks.count, num_slots, tasks.for_hubs, graphs[0].num_edges]
        words += (*plan_words, 0, 0)
        held: list[Tensor] = []  # until the launch
        if num_slots:
            held.append(self._new(num_slots * kernel.state_size))
            words[-2] = held[-1].data_ptr()
        if work.totals:
            totals = self._new(tasks.count + tasks.for_hubs, kernel.totals_size)
            words[-1] = totals.data_ptr()
        for k in emitter.id_vectors:
            words.append(self._ids(graphs, k, held))
        for k in emitter.degrees:
            words.append(graphs[k]._rows().plan.offsets)
        for slot in emitter.seeds:
            words.append(arguments.inputs[slot].data_ptr())
        for buffer, is_result, vector in self._operands:
            if is_result:
                shape = arguments.shape(buffer.node)
                tensor = memory[buffer] = new_memory(shape, buffer.dtype, self.device)
            elif not _is_readable(tensor := memory[buffer], vector):
                held.append(tensor := tensor.clone(memory_format=torch.contiguous_format))
            words += (tensor.data_ptr(), tensor.stride(0))
        self.launch(self._pack(*words, *[arguments.scalars[k] for k in emitter.scalars]), tasks)
        for node, first in kernel.totals_at.items():
            memory[Buffer(node, kernel.real)] = self.add_rows(totals, first, node.size)

    def add_rows(self, totals: Tensor, first: int, size: int) -> Tensor:
        return totals[:, first : first + size].sum(0)

    def _new(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self.kernel.real, device=self.device)

    def _ids(self, graphs: Sequence[Graph], wanted: int, held: list[Tensor]) -> int:
        """The address of an id vector, in the order in which this pass visits the edges."""
        stored, axis, _ = graphs[wanted]._edge_list()
        if self.work.ids is None:
            return stored.data_ptr() + 4 * axis * stored.stride(0)
        walked = graphs[self.work.ids]
        own, own_axis, _ = walked._edge_list()
        if own is stored and own_axis != axis:
            return walked._rows().plan.neighbours or 0
        held.append(stored[axis].index_select(0, walked._rows().edges))
        return held[-1].data_ptr()


def _is_readable(tensor: Tensor, vector: int) -> bool:
    """A GPU computes a row's address with a stride of 32 bits."""
    strides, itemsize = tensor.stride(), tensor.itemsize
    row_stride = strides[0] if len(strides) > 1 else 0
    return (
        (strides[-1] == 1 or tensor.shape[-1] == 1)
        and row_stride % vector == 0
        and row_stride * itemsize < 2**32
        and tensor.data_ptr() % min(vector * itemsize, 16) == 0
    )


class CpuLauncher(Launcher):
    emitter_class = CpuEmitter

    def load(self, source: str) -> Callable[..., Any]:
        return generated.load_cpu(source)

    def tasks(self, count: int, num_slots: int) -> Tasks:
        size = 256 if self.work.like.kind is Kind.EDGE else 64
        return Tasks(-(-count // size), -(-num_slots // size))

    def launch(self, arguments: bytes, tasks: Tasks) -> None:
        self.entry(arguments)


class CudaLauncher(Launcher):
    emitter_class = CudaEmitter

    def build(self) -> None:
        self._threads = self.emitter.threads
        self._groups = self._threads // self.emitter.lanes
        if self._groups * self.emitter.shared_size * self.kernel.real.itemsize > SHARED_BYTES:
            raise BuildError("its rows are too wide for a GPU's shared memory")
        super().build()
        if self.work.totals:
            self._add_rows = self.load('#include "compiler/cuda_total.cuh"\n')

    def load(self, source: str) -> Callable[..., Any]:
        return nvrtc.load(source, self.device)

    def vector_of(self, size: int) -> int:
        return self.emitter.vector_of(size)

    def tasks(self, count: int, num_slots: int) -> Tasks:
        groups, is_over_edges = self._groups, self.work.like.kind is Kind.EDGE
        longest = (_ROUNDS_WITH_TOTALS if self.work.totals else _ROUNDS) << 3 * is_over_edges
        rounds = min(count * self.emitter.lanes * self.emitter.strips // _BUSY_THREADS + 1, longest)
        wanted = [-(-count // rounds), -(-num_slots // 4)]
        if self.work.totals:
            wanted = [min(each, _MOST_TOTALS) for each in wanted]
        return Tasks(*[-(-each // groups) * groups for each in wanted])

    def add_rows(self, totals: Tensor, first: int, size: int) -> Tensor:
        result, itemsize = self._new(size), totals.itemsize
        words = (totals.data_ptr() + first * itemsize, *totals.shape, size, result.data_ptr())
        self._add_rows(
            f"edgefuse_total{itemsize}", (-(-size // 8), 1), 1024, struct.pack("5q", *words)
        )
        return result

    def launch(self, arguments: bytes, tasks: Tasks) -> None:
        for name, count in (("edgefuse_pass", tasks.count), ("edgefuse_merge", tasks.for_hubs)):
            if count:
                grid = (count // self._groups, self.emitter.strips)
                self.entry(name, grid, self._threads, arguments)


LAUNCHERS: dict[str, type[Launcher]] = {"cpu": CpuLauncher, "cuda": CudaLauncher}
