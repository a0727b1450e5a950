"""A kernel's arguments for one launch: it allocates the results, and packs all addresses."""

import ctypes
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
    tensor = torch.empty(shape, dtype=dtype, device=device)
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


class Bound(NamedTuple):
    packed: bytes
    totals: Any
    held: list[Tensor]
    """They must live until the launch."""


class Binding:
    def __init__(self, emitter: Emitter, device: torch.device) -> None:
        self._emitter, self._kernel, self._device = emitter, emitter.kernel, device
        self._operands = [
            (each, each in self._kernel.work.stores, emitter.vector_of(each.node.size))
            for each in self._kernel.operands
        ]
        pointers = len(emitter.id_vectors + emitter.degrees + emitter.seeds)
        words = _WALK_WORDS + pointers + 2 * len(self._operands)
        self._pack = struct.Struct(f"{words}q{len(emitter.scalars)}d").pack

    def __call__(
        self, arguments: Arguments, memory: dict[Buffer, Tensor], extent: Extent, tasks: Tasks
    ) -> Bound:
        """The results go into `memory`."""
        kernel, emitter, graphs = self._kernel, self._emitter, arguments.graphs
        (count, num_slots, plan), totals, held = extent, None, []
        words = [count, tasks.for_all, num_slots, tasks.for_hubs, graphs[0].num_edges]
        words += (plan.items or 0, plan.offsets, plan.edges or 0, plan.chunk) if plan else (0,) * 4
        if num_slots:
            held.append(self._new(num_slots * kernel.state_size))
        if kernel.totals_size:
            totals = self._new(tasks.for_all + tasks.for_hubs, kernel.totals_size)
        words += (held[0].data_ptr() if held else 0, 0 if totals is None else totals.data_ptr())
        for k in emitter.id_vectors:
            words.append(self._ids(graphs, k, held))
        for k in emitter.degrees:
            words.append(graphs[k]._rows().plan.offsets)
        for slot in emitter.seeds:
            words.append(arguments.inputs[slot].data_ptr())
        for buffer, is_result, vector in self._operands:
            if buffer.is_tile:
                words += (0, 0)
                continue
            if is_result:
                shape = arguments.shape(buffer.node)
                tensor = memory[buffer] = new_memory(shape, buffer.dtype, self._device)
            elif not _is_readable(tensor := memory[buffer], vector):
                held.append(tensor := tensor.clone(memory_format=torch.contiguous_format))
            words += (tensor.data_ptr(), tensor.stride(0))
        packed = self._pack(*words, *[arguments.scalars[k] for k in emitter.scalars])
        return Bound(packed, totals, held)

    def add_totals(
        self, bound: Bound, memory: dict[Buffer, Tensor], add_rows: Callable[[Tensor], Tensor]
    ) -> None:
        """After the launch."""
        for node, first in self._kernel.totals_at.items():
            rows = bound.totals[:, first : first + node.size]
            memory[Buffer(node, self._kernel.real)] = add_rows(rows)

    def _new(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self._kernel.real, device=self._device)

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
