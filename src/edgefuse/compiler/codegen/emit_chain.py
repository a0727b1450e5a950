"""A chain as CUDA: a persistent block takes one tile of edges after another through its phases.

A stage is an ordinary kernel over edges, some of whose operands are tiles in shared memory.
"""

import itertools
from collections.abc import Iterator

import torch

from edgefuse.compiler.codegen.chains import FRAGMENT, Chip, padded, row_bytes, tiles_of
from edgefuse.compiler.codegen.emit import C_TYPES, indent
from edgefuse.compiler.codegen.emit_cuda import CudaEmitter
from edgefuse.compiler.codegen.kernel import Kernel, Memory
from edgefuse.compiler.codegen.lanes import WARP
from edgefuse.compiler.codegen.work import Buffer, Chain, read_by
from edgefuse.compiler.ir import Node

_HEIGHTS = (128, 64, 32, 16)
_SHARE_OF_TILES = 0.7
"""Of an SM's shared memory, unless they would be lower than 64 rows. The rest caches matrices."""
_FEW_ACCUMULATORS = 2**12
_LIGHT = (256, 2)
_HEAVY = (512, 1)
_STAGE_BYTES = 64
_WIDE = 1


class StageEmitter(CudaEmitter):
    def __init__(self, kernel: Kernel, tiles: dict[Buffer, str], threads: int) -> None:
        self._tiles, self._threads = tiles, threads
        super().__init__(kernel)

    @property
    def threads(self) -> int:
        return self._threads

    def can_go_in_strips(self) -> bool:
        return False

    def batch_for(self, edge_bytes: int) -> int:
        return next(size for size in (8, 4, 2, 1) if size * edge_bytes <= _STAGE_BYTES or size == 1)

    def indices(self) -> dict[str, str]:
        """Past the end, the last edge stands in."""
        edge = "(first + row < call.walk.count ? first + row : call.walk.count - 1)"
        ids = {name: text.replace("position", edge) for name, text in super().indices().items()}
        return ids | {"row": "row", "is_real": "first + row < call.walk.count"}

    def place_of_an_edge(self) -> str:
        return "uint32_t first, uint32_t row"

    def address(self, memory: Memory) -> str:
        if tile := self._tile(memory):
            return f"({tile}::at(row) + {memory.offset})"
        return super().address(memory)

    def load_ahead(self, vector: str, node: Node) -> str:
        if self._tile(node.attr):
            return (
                f"{vector} = load<{self.vector_of(node.size)}>({self.address(node.attr)} + first);"
            )
        return super().load_ahead(vector, node)

    def assignment(self, target: Node, statement: str) -> str:
        is_tile = target.op == "memory" and self._tile(target.attr)
        return statement if is_tile or self.current_part != "edge" else f"if (is_real) {statement}"

    def _tile(self, memory: Memory) -> str | None:
        operand = memory.operand
        return None if isinstance(operand, str) else self._tiles.get(self.kernel.operands[operand])


class ChainEmitter:
    """The kernel's arguments are those of each stage, and then the packed matrices and the sums.

    `edgefuse_pack` runs before it, on the matrices' addresses and the same room for them.
    """

    def __init__(self, chain: Chain, chip: Chip) -> None:
        self.chain, self._chip = chain, chip
        self.outers = [node for node in chain.products if node.op == "outer"]
        self.outers_at = _starts({node: node.size for node in self.outers})
        self.outers_size = sum(node.size for node in self.outers)
        self.threads, self.blocks_per_sm = (
            _LIGHT if self.outers_size <= _FEW_ACCUMULATORS else _HEAVY
        )
        sizes = {
            node: padded(node.attr.inner) * padded(node.attr.columns) * node.attr.dtype.itemsize
            for node in chain.matrices
        }
        self._packed_at, self.packed_bytes = _starts(sizes), sum(sizes.values())

        self._places = _allocate(chain)
        self._tiles = {tile: f"Tile{k}" for k, tile in enumerate(self._places)}
        self.stages = [
            StageEmitter(Kernel(stage, torch.float32, is_stage=True), self._tiles, self.threads)
            for stage in chain.stages
        ]
        self._definitions = [stage.definitions() for stage in self.stages]
        scratch = max(each.shared_size * self.threads // each.lanes * 4 for each in self.stages)
        self._row_bytes = max(at + _row_bytes(tile) for tile, at in self._places.items())
        self.height = self._choose_height(scratch)
        self.shared_bytes = self.height * self._row_bytes + scratch
        self.blocks_per_sm = max(min(self.blocks_per_sm, chip.shared_bytes // self.shared_bytes), 1)

    def _choose_height(self, scratch: int) -> int:
        room = self._chip.shared_bytes / self.blocks_per_sm
        for height in _HEIGHTS:
            if height * self._row_bytes + scratch <= room * (_SHARE_OF_TILES if height > 64 else 1):
                break
        return height

    def source(self) -> str:
        tiles = [
            f"using {name} = Tile<{C_TYPES[tile.dtype]}, {tile.node.size}, "
            f"{self._places[tile] * self.height}>;"
            for tile, name in self._tiles.items()
        ]
        stages = [
            line
            for k, lines in enumerate(self._definitions)
            for line in (f"namespace stage{k} {{", *lines, "}")
        ]
        fields = [f"stage{k}::Arguments stage{k};" for k in range(len(self.stages))]
        return "\n".join(
            [
                '#include "compiler/cuda_chain.cuh"',
                "namespace edgefuse {",
                f"constexpr int kRows = {self.height}, kThreads = {self.threads};",
                f"constexpr bool kAllowsTf32 = {int(self._chip.allows_tf32)};",
                *tiles,
                *stages,
                *(
                    "struct Arguments {",
                    *indent([*fields, "const char* packed;", "float* sums;"]),
                    "};",
                ),
                *self._packing(),
                f'extern "C" __global__ void __launch_bounds__(kThreads, {self.blocks_per_sm})',
                "edgefuse_chain(const __grid_constant__ Arguments call) {",
                *indent(self._body()),
                "}",
                "}  // namespace edgefuse\n",
            ]
        )

    def _packing(self) -> list[str]:
        fields, calls = [], []
        for k, (node, (source, offset, (down, across))) in enumerate(self.chain.matrices.items()):
            inner, columns, dtype = node.attr
            fields.append(f"const {C_TYPES[source.dtype]}* source{k};")
            room = f"reinterpret_cast<{C_TYPES[dtype]}*>(call.packed + {self._packed_at[node]})"
            calls.append(
                f"pack_matrix<{C_TYPES[dtype]}, {inner}, {columns}>"
                f"(call.source{k} + {offset}, {down}, {across}, {room});"
            )
        return [
            *("struct Matrices {", *indent([*fields, "char* packed;"]), "};"),
            'extern "C" __global__ void edgefuse_pack(const Matrices call) {',
            *indent(calls),
            "}",
        ]

    def _body(self) -> list[str]:
        before = [
            "const int64_t num_edges = call.stage0.walk.count;",
            "const uint32_t step = gridDim.x * kRows;",
            f"float* const scratch = (float*)(shared_memory() + {self.height * self._row_bytes});",
        ]
        after = []
        for k, stage in enumerate(self.stages):
            shared = f"scratch + threadIdx.x / {stage.lanes} * {stage.shared_size}"
            before.append(f"stage{k}::Kernel work{k}{{call.stage{k}, {{}}, {shared}}};")
            before.append(f"work{k}.setup(task_of<stage{k}::Kernel>());")
            after.append(f"work{k}.close(task_of<stage{k}::Kernel>());")
        for k, node in enumerate(self.outers):
            shape = f"kAllowsTf32, kThreads, {self._rows_of_warps(node)}"
            before.append(f"OuterProducts<{self._operands(node)}, {shape}> outer{k};")
            room = f"call.sums + blockIdx.x * {self.outers_size} + {self.outers_at[node]}"
            after.append(f"outer{k}.save<{node.attr.inner}, {node.attr.columns}>({room});")
        return [
            *before,
            "#pragma unroll 1",
            "for (uint32_t first = blockIdx.x * kRows; first < num_edges; first += step) {",
            *indent([*self._prefetches(), *self._phases()]),
            "}",
            *after,
        ]

    def _prefetches(self) -> list[str]:
        found, place = {}, "first + step, num_edges"
        for k, stage in enumerate(self.stages):
            for slot, ids in enumerate(stage.id_vectors):
                found[ids] = (
                    f"prefetch_rows<kRows, kThreads, 1>(call.stage{k}.ids{slot}, 1, {place});"
                )
            for node in stage.gathered:
                slot, buffer = node.attr.operand, stage.kernel.operands[node.attr.operand]
                if node.attr.at == "edge" and not buffer.is_tile:
                    rows = f"call.stage{k}.data{slot}, call.stage{k}.stride{slot}"
                    found[buffer] = (
                        f"prefetch_rows<kRows, kThreads, {buffer.node.size}>({rows}, {place});"
                    )
        return list(found.values())

    def _phases(self) -> Iterator[str]:
        for stage, products in self.chain.phases:
            if stage:
                tiles = [each for each in stage.stores if each.is_tile]
                yield f"run_stage<kRows>(work{self.chain.stages.index(stage)}, first);"
                yield from (
                    f"{self._tiles[each]}::clear_padding<kRows, kThreads>();" for each in tiles
                )
                yield "__syncthreads();"
                yield from self._clearing(tiles) if self.outers and tiles else ()
            for node in products:
                if node.op == "outer":
                    yield f"outer{self.outers.index(node)}.add<kRows>();"
                else:
                    shape = "kAllowsTf32, kRows, kThreads, {}, {}".format(*self._warp_tile(node))
                    matrix = (
                        f"reinterpret_cast<const Words*>(call.packed + {self._packed_at[node]})"
                    )
                    yield f"multiply<{self._operands(node)}, {shape}>({matrix});"
            if products:
                yield "__syncthreads();"

    def _clearing(self, tiles: list[Buffer]) -> list[str]:
        """Past the last edge, so that its stand-ins add nothing to an outer product."""
        clear = "::clear_from<kRows, kThreads>(num_edges - first);"
        body = [*(self._tiles[tile] + clear for tile in tiles), "__syncthreads();"]
        return ["if (num_edges - first < kRows) {", *indent(body), "}"]

    def _operands(self, product: Node) -> str:
        return ", ".join(self._tiles[tile] for tile in tiles_of(product))

    def _warp_tile(self, product: Node) -> tuple[int, int]:
        """In blocks: as many as keep all warps busy, and fit in 32 registers."""
        down, across = self.height // FRAGMENT, padded(product.attr.columns) // FRAGMENT
        blocks = next((n for n in (4, 2) if down * across // n >= self.threads // WARP), 1)
        wide = (
            2
            if _WIDE and blocks == 4 and across % 2 == 0 and product.attr.dtype.itemsize == 2
            else 1
        )
        return min(blocks // wide, down), wide

    def _rows_of_warps(self, outer: Node) -> int:
        """So that a warp has the fewest blocks, and then the fewest fragments to load."""
        warps = self.threads // WARP

        def cost(rows: int) -> tuple[int, int]:
            tall = -(-outer.attr.inner // (FRAGMENT * rows))
            wide = -(-outer.attr.columns * rows // (FRAGMENT * warps))
            return tall * wide, tall + wide

        return min((1 << k for k in reversed(range(warps.bit_length()))), key=cost)


def _starts(sizes: dict[Node, int]) -> dict[Node, int]:
    return dict(zip(sizes, itertools.accumulate(sizes.values(), initial=0), strict=False))


def _row_bytes(tile: Buffer) -> int:
    return row_bytes(tile.node.size, tile.dtype)


def _allocate(chain: Chain) -> dict[Buffer, int]:
    """Where each tile starts, for a height of one row. After its last use another takes its room."""
    uses: list[list[Buffer]] = []
    for stage, products in chain.phases:
        uses.append([b for b in (*read_by(stage), *stage.stores) if b.is_tile] if stage else [])
        uses.append([tile for node in products for tile in tiles_of(node)])
    last_use = {tile: step for step, tiles in enumerate(uses) for tile in tiles}
    places: dict[Buffer, int] = {}
    for step, tiles in enumerate(uses):
        for tile in (each for each in tiles if each not in places):
            start = 0
            for other in sorted(places, key=places.__getitem__):
                if last_use[other] >= step and places[other] < start + _row_bytes(tile):
                    start = max(start, places[other] + _row_bytes(other))
            places[tile] = start
    return places
