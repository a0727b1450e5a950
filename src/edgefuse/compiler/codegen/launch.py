"""Builds the kernel of a pass, and launches it."""

import abc
import ctypes
import functools
import struct
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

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


class Launcher(abc.ABC):
    emitter_class: Callable[[Kernel], Emitter]

    def __init__(self, work: Pass, real: torch.dtype, device: torch.device) -> None:
        self.work, self.device = work, device
        self.kernel = Kernel(work, real)
        self.emitter: Any = self.emitter_class(self.kernel)
        self.source = self.emitter.source()
        self.entry: Any = None

    def build(self) -> None:
        self.entry = self.load()

    @abc.abstractmethod
    def load(self) -> Callable[..., Any]: ...

    @abc.abstractmethod
    def task_size(self) -> int:
        """How many items, edges or rows make a task."""

    @abc.abstractmethod
    def launch(self, arguments: bytes, num_tasks: int, num_hub_tasks: int) -> None: ...

    def readable(self, tensor: Tensor) -> Tensor:
        return tensor if tensor.stride(-1) == 1 or tensor.shape[-1] == 1 else tensor.contiguous()

    def __call__(
        self, arguments: Arguments, memory: Mapping[Buffer, Tensor]
    ) -> dict[Buffer, Tensor]:
        work, kernel, emitter, graphs = self.work, self.kernel, self.emitter, arguments.graphs
        results = {
            each: new_memory(arguments.shape(each.node), each.dtype, self.device)
            for each in work.stores
        }
        if work.ids is None:
            count, plan_words, num_slots = arguments.shape(work.like)[0], [0, 0, 0, 0], 0
        else:
            plan = graphs[work.ids]._rows().plan
            count, plan_words = plan.num_items, [plan.items, plan.offsets, plan.edges, plan.chunk]
            num_slots = min(2 * plan.num_edges // plan.chunk, count)
        task_size = self.task_size()
        num_tasks = -(-count // task_size)
        partials = torch.empty(num_slots * kernel.state_size, dtype=kernel.real, device=self.device)
        totals = partials.new_zeros(num_tasks, kernel.totals_size) if work.totals else partials

        held: list[Tensor] = []  # until the launch
        words = [
            count,
            task_size,
            graphs[0].num_edges,
            *plan_words,
            partials.data_ptr(),
            totals.data_ptr(),
        ]
        words += [self._ids(graphs, k, held) for k in emitter.id_vectors]
        words += [graphs[k]._rows().plan.offsets for k in emitter.degrees]
        words += [arguments.inputs[slot].data_ptr() for slot in emitter.seeds]
        for buffer in kernel.operands:
            held.append(results[buffer] if buffer in results else self.readable(memory[buffer]))
            words += [held[-1].data_ptr(), held[-1].stride(0)]
        scalars = [arguments.scalars[slot] for slot in emitter.scalars]
        packed = struct.pack(
            f"{len(words)}q{len(scalars)}d", *(word or 0 for word in words), *scalars
        )
        self.launch(packed, num_tasks, -(-num_slots // task_size))

        first = 0
        for node in work.totals:
            results[Buffer(node, kernel.real)] = totals[:, first : first + node.size].sum(0)
            first += node.size
        return results

    def _ids(self, graphs: Sequence[Graph], wanted: int, held: list[Tensor]) -> int:
        """The address of an id vector, in the order in which this pass visits the edges."""
        stored, axis, _ = graphs[wanted]._edge_list()
        if self.work.ids is None:
            return stored.data_ptr() + 4 * axis * stored.stride(0)
        walked = graphs[self.work.ids]
        if walked._edge_list()[0] is stored and walked._edge_list()[1] != axis:
            return walked._rows().plan.neighbours
        held.append(stored[axis].index_select(0, walked._rows().edges))
        return held[-1].data_ptr()


class CpuLauncher(Launcher):
    emitter_class = CpuEmitter

    def load(self) -> Callable[..., Any]:
        return generated.load_cpu(self.source)

    def task_size(self) -> int:
        return 256 if self.work.like.kind is Kind.EDGE else 64

    def launch(self, arguments: bytes, num_tasks: int, num_hub_tasks: int) -> None:
        self.entry(arguments)


class CudaLauncher(Launcher):
    emitter_class = CudaEmitter

    def build(self) -> None:
        groups = self.emitter.threads // self.emitter.lanes
        if groups * self.emitter.shared_size * self.kernel.real.itemsize > SHARED_BYTES:
            raise BuildError("its rows are too wide for a GPU's shared memory")
        super().build()

    def load(self) -> Callable[..., Any]:
        return nvrtc.load(self.source, self.device)

    def task_size(self) -> int:
        """Each task writes a row of totals, so those want longer ones."""
        return (8 if self.work.like.kind is Kind.EDGE else 1) * (8 if self.work.totals else 1)

    def launch(self, arguments: bytes, num_tasks: int, num_hub_tasks: int) -> None:
        threads = self.emitter.threads
        for name, tasks in (("edgefuse_pass", num_tasks), ("edgefuse_merge", num_hub_tasks)):
            if tasks:
                self.entry(name, -(-tasks * self.emitter.lanes // threads), threads, arguments)

    def readable(self, tensor: Tensor) -> Tensor:
        vector = self.emitter.vector_of(tensor.shape[-1])
        is_aligned = tensor.data_ptr() % min(vector * tensor.itemsize, 16) == 0
        stride = tensor.stride(0) if tensor.dim() > 1 else 0
        if is_aligned and stride % vector == 0 and stride * tensor.itemsize < 2**32:
            return super().readable(tensor)
        return tensor.clone(memory_format=torch.contiguous_format)


LAUNCHERS: dict[str, type[Launcher]] = {"cpu": CpuLauncher, "cuda": CudaLauncher}
