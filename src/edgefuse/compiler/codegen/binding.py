"""A kernel's arguments for one launch: it allocates the results, and packs all addresses."""

import ctypes
import dataclasses
import struct
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from edgefuse.compiler.codegen.emit import Emitter
from edgefuse.compiler.codegen.work import Buffer
from edgefuse.compiler.interpreter import Arguments
from edgefuse.graph import Graph

_WALK_WORDS = 11
_HUGE_PAGE, _MADV_HUGEPAGE = 2**21, 14
_madvise = ctypes.CDLL(None).madvise if sys.platform == "linux" else None


def new_memory(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    tensor = torch.empty(*shape, dtype=dtype, device=device)  # PyTorch parses a tuple more slowly
    if _madvise and tensor.is_cpu and tensor.nbytes >= 2 * _HUGE_PAGE:
        # Faulting in 4 KiB at a time can take longer than the kernel does.
        first = -(-tensor.data_ptr() // _HUGE_PAGE) * _HUGE_PAGE
        length = (tensor.data_ptr() + tensor.nbytes - first) // _HUGE_PAGE * _HUGE_PAGE
        _madvise(ctypes.c_void_p(first), ctypes.c_size_t(length), _MADV_HUGEPAGE)
    return tensor


class Tasks(NamedTuple):
    """How a pass is shared out. See `Walk` in csrc/compiler/walk.h."""

    for_all: int
    for_hubs: int


class Extent(NamedTuple):
    """What a pass runs over: so many edges, rows, or items of a plan."""

    length: int
    num_slots: int = 0
    plan: Any = None


@dataclasses.dataclass(slots=True)
class Setup:
    """The part of a kernel's arguments that follows from the graphs alone."""

    tasks: Tasks
    walk: list[int]
    """The words of a `Walk`, up to the addresses of its partial results and its totals."""
    partials_size: int
    ids: list[int]
    """The addresses of id vectors, and then of degrees."""
    shapes: list[tuple[int, ...] | None]
    """For each operand, if it is a result."""
    held: list[Tensor]
    """Id vectors that were put in order for it."""


AddRows = Callable[[Tensor, int, int], Tensor]
"""The sum of a matrix's rows, given the first column and the number of columns."""


class Binding:
    def __init__(self, emitter: Emitter, device: torch.device) -> None:
        self._emitter, self._kernel, self._device = emitter, emitter.kernel, device
        self._operands = [
            (None if each.is_tile else each, each.node.size if each.node.kind else 1)
            for each in self._kernel.operands
        ]
        """With the stride of their rows, when they are dense."""
        self._totals = [
            (Buffer(node, self._kernel.real), first, node.size)
            for node, first in self._kernel.totals_at.items()
        ]
        pointers = len(emitter.id_vectors + emitter.degrees + emitter.seeds)
        words = _WALK_WORDS + pointers + 2 * len(self._operands)
        self._pack = struct.Struct(f"{words}q{len(emitter.scalars)}d").pack

    def set_up(self, arguments: Arguments, extent: Extent, tasks: Tasks) -> Setup:
        kernel, emitter, graphs = self._kernel, self._emitter, arguments.graphs
        count, num_slots, plan = extent
        walk = [count, tasks.for_all, num_slots, tasks.for_hubs, graphs[0].num_edges]
        walk += (plan.items or 0, plan.offsets, plan.edges or 0, plan.chunk) if plan else (0,) * 4
        held: list[Tensor] = []
        ids = [self._ids(graphs, k, held) for k in emitter.id_vectors]
        ids += [graphs[k]._rows().plan.offsets for k in emitter.degrees]
        stores = kernel.work.stores
        shapes = [arguments.shape(b.node) if b in stores else None for b in kernel.operands]
        return Setup(tasks, walk, num_slots * kernel.state_size, ids, shapes, held)

    def pack(
        self, setup: Setup, arguments: Arguments, memory: dict[Buffer, Tensor], held: list[Tensor]
    ) -> tuple[bytes, Any]:
        """The arguments, and the tasks' rows of totals if there are any.

        The results go into `memory`, and into `held` goes what else must live until the launch.
        """
        kernel, emitter, device = self._kernel, self._emitter, self._device
        words, totals = [0, 0, *setup.ids], None
        if setup.partials_size:
            held.append(torch.empty(setup.partials_size, dtype=kernel.real, device=device))
            words[0] = held[-1].data_ptr()
        if kernel.totals_size:
            count = sum(setup.tasks)
            totals = torch.empty(count, kernel.totals_size, dtype=kernel.real, device=device)
            words[1] = totals.data_ptr()
        for slot in emitter.seeds:
            words.append(arguments.inputs[slot].data_ptr())
        for (buffer, stride), shape in zip(self._operands, setup.shapes, strict=True):
            if buffer is None:
                words += (0, 0)
            elif shape:
                tensor = memory[buffer] = new_memory(shape, buffer.dtype, device)
                words += (tensor.data_ptr(), stride)
            elif (tensor := memory[buffer]).is_contiguous() and not (at := tensor.data_ptr()) % 16:
                words += (at, stride)
            else:
                if not _is_readable(tensor, emitter.vector_of(buffer.node.size)):
                    held.append(tensor := tensor.clone(memory_format=torch.contiguous_format))
                words += (tensor.data_ptr(), tensor.stride(0))
        scalars = map(arguments.scalars.__getitem__, emitter.scalars)
        return self._pack(*setup.walk, *words, *scalars), totals

    def add_totals(self, totals: Tensor, memory: dict[Buffer, Tensor], add_rows: AddRows) -> None:
        """After the launch."""
        for buffer, first, size in self._totals:
            memory[buffer] = add_rows(totals, first, size)

    def _ids(self, graphs: Sequence[Graph], wanted: int, held: list[Tensor]) -> int:
        """The address of an id vector, in the order in which this pass visits the edges."""
        stored, axis, _ = graphs[wanted]._edge_list()
        if self._kernel.work.ids is None:
            return stored.data_ptr() + 4 * axis * stored.stride(0)
        walked = graphs[self._kernel.work.ids]
        own, own_axis, _ = walked._edge_list()
        if own is stored and own_axis != axis:
            return walked._rows().plan.neighbours or 0
        held.append(stored[axis].index_select(0, walked._rows().edges))
        return held[-1].data_ptr()


def sum_rows(rows: Tensor, first: int, size: int) -> Tensor:
    """Of `size` columns from `first` on."""
    return (rows if size == rows.shape[1] else rows.narrow(1, first, size)).sum(0)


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
