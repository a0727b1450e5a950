"""A stage of a chain: an ordinary kernel over edges, some of whose operands are tiles."""

import torch

from edgefuse.compiler.codegen.emit import indent, starts
from edgefuse.compiler.codegen.emit_cuda import CudaEmitter
from edgefuse.compiler.codegen.kernel import Kernel, Memory
from edgefuse.compiler.codegen.lanes import round_up
from edgefuse.compiler.codegen.work import Buffer, Pass
from edgefuse.compiler.ir import Node

_BATCHES = (8, 4, 2, 1)


class StageEmitter(CudaEmitter):
    def __init__(
        self,
        stage: Pass,
        tiles: dict[Buffer, str],
        ids: list[int],
        bytes_in_flight: int,
    ) -> None:
        """`ids` are the vectors that the whole chain reads. It adds its own."""
        self._tiles, self._bytes_in_flight = tiles, bytes_in_flight
        super().__init__(Kernel(stage, torch.float32, is_stage=True))
        ids += [each for each in self.id_vectors if each not in ids]
        self._id_places = [ids.index(each) for each in self.id_vectors]
        self.gathered = [node for node in self.gathered if not self._tile(node.attr)]
        self._constants = {
            state: round_up(self.layout(state).slots, 4) * self.lanes
            for state, _ in self.kernel.parts["start"]
        }
        self.constants_size = sum(self._constants.values())

    def block_shape(self, bytes_in_flight: int) -> str:
        return "kThreads = edgefuse::kThreads"

    def can_go_in_strips(self) -> bool:
        return False

    def batch_for(self, edge_bytes: int) -> int:
        return next((n for n in _BATCHES if n * edge_bytes <= self._bytes_in_flight), 1)

    def place_of_an_edge(self) -> str:
        return "const TileOfEdges& tile, uint32_t row"

    def indices(self) -> dict[str, str]:
        ids = {f"id{k}": f"tile.ids[{at} * kRows + row]" for k, at in enumerate(self._id_places)}
        return {"edge": "tile.edge(row)", "row": "row", "is_real": "tile.has(row)", **ids}

    def methods(self, edge_parameters: str, edge_indices: list[str]) -> list[str]:
        copies = [
            f"exchange<kSaves, kLanes>(state{state.attr}, kept + {first});"
            for state, first in starts(self._constants).items()
        ]
        return [
            *super().methods(edge_parameters, edge_indices),
            "template <bool kSaves> EF_METHOD void exchange_constants(float* kept) {",
            *indent(copies),
            "}",
        ]

    def address(self, memory: Memory) -> str:
        tile = self._tile(memory)
        return f"{tile}::Row{{row, {memory.offset}}}" if tile else super().address(memory)

    def assignment(self, target: Node, statement: str) -> str:
        is_tile = target.op == "memory" and self._tile(target.attr)
        return statement if is_tile or self.current_part != "edge" else f"if (is_real) {statement}"

    def _tile(self, memory: Memory) -> str | None:
        operand = memory.operand
        return None if isinstance(operand, str) else self._tiles.get(self.kernel.operands[operand])
