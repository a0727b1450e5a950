"""Builds the kernel of a chain, and launches it."""

import functools
import struct
from typing import Any, NamedTuple

import torch
from torch import Tensor

from edgefuse.backends.card import sm_count, too_old_reason
from edgefuse.compiler.codegen.binding import Binding, Extent, Setup, Tasks, sum_rows
from edgefuse.compiler.codegen.chains import Chip
from edgefuse.compiler.codegen.emit_chain import ChainEmitter
from edgefuse.compiler.codegen.launch import RowAdder
from edgefuse.compiler.codegen.work import Buffer, Chain
from edgefuse.compiler.interpreter import Arguments
from edgefuse.context import is_cuda
from edgefuse.native import BuildError, nvrtc

_PACKING_GRID, _PACKING_THREADS = (64, 1), 256


@functools.cache
def chip_of(device: torch.device) -> Chip | None:
    """None where chains do not run."""
    if not is_cuda(device) or too_old_reason(device):
        return None
    card: Any = torch.cuda.get_device_properties(device)
    return Chip(card.shared_memory_per_block_optin, has_wgmma=(card.major, card.minor) == (9, 0))


class ChainSetup(NamedTuple):
    blocks: int
    stages: list[Setup]


class ChainLauncher:
    def __init__(self, chain: Chain, chip: Chip, device: torch.device) -> None:
        self.chain, self.device, self._chip = chain, device, chip
        self.emitter = ChainEmitter(chain, chip)
        self.source = self.emitter.source()
        self._bindings = [Binding(stage, device) for stage in self.emitter.stages]

    def build(self) -> None:
        if self.emitter.shared_bytes > self._chip.shared_bytes:
            raise BuildError("its rows are too wide for a GPU's shared memory")
        self._entry, self._add_rows = nvrtc.load(self.source, self.device), RowAdder(self.device)

    def set_up(self, arguments: Arguments) -> ChainSetup:
        layout, num_edges = self.emitter.layout, arguments.graphs[0].num_edges
        blocks = min(-(-num_edges // layout.height), sm_count(self.device) * layout.blocks_per_sm)
        stages = [
            binding.set_up(
                arguments, Extent(num_edges), Tasks(blocks * layout.threads // each.lanes, 0)
            )
            for binding, each in zip(self._bindings, self.emitter.stages, strict=True)
        ]
        return ChainSetup(blocks, stages)

    def run(self, setup: ChainSetup, arguments: Arguments, memory: dict[Buffer, Tensor]) -> None:
        """Adds its results to `memory`."""
        emitter, layout, device = self.emitter, self.emitter.layout, self.device
        blocks, room = setup.blocks, emitter.products.packed_bytes
        held = [memory[matrix.source].contiguous() for matrix in self.chain.matrices.values()]
        held.append(torch.empty(room, dtype=torch.uint8, device=device))
        held.append(
            sums := torch.empty(blocks, self.chain.outers_size, dtype=torch.float32, device=device)
        )
        addresses = struct.pack(f"{len(held)}q", *map(Tensor.data_ptr, held))
        if room:
            self._entry("edgefuse_pack", _PACKING_GRID, _PACKING_THREADS, addresses)

        packs = [
            binding.pack(stage, arguments, memory, held)
            for binding, stage in zip(self._bindings, setup.stages, strict=True)
        ]
        packed = b"".join([*(words for words, _ in packs), addresses])
        if blocks:
            self._entry("edgefuse_chain", (blocks, 1), layout.threads, packed, emitter.shared_bytes)

        for binding, (_, totals) in zip(self._bindings, packs, strict=True):
            binding.add_totals(totals, memory, self._add_rows)
        for node, first in emitter.outers_at.items():
            memory[Buffer(node, torch.float32)] = sum_rows(sums, first, node.size)
