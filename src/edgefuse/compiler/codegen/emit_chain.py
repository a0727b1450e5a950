"""A chain as CUDA: a persistent block takes one tile of edges after another through its phases."""

from edgefuse.compiler.codegen.chain_layout import Layout, bytes_in_flight, layouts
from edgefuse.compiler.codegen.chains import Chip, tiles_of
from edgefuse.compiler.codegen.emit import C_TYPES, indent, starts
from edgefuse.compiler.codegen.emit_products import ByWarpgroups, ByWarps
from edgefuse.compiler.codegen.emit_stage import StageEmitter
from edgefuse.compiler.codegen.work import Chain, Pass
from edgefuse.compiler.ir import Node

_RESERVED_BYTES = 1024
"""By the system, for each block."""


class ChainEmitter:
    """The kernel's arguments are those of each stage, the matrices, and room for the sums."""

    def __init__(self, chain: Chain, chip: Chip) -> None:
        self.chain = chain
        self.outers_at = starts({node: node.size for node in self.chain.outers})
        tiles = dict.fromkeys(tile for node in chain.products for tile in tiles_of(node))
        self._tiles = {tile: f"Tile{k}" for k, tile in enumerate(tiles)}
        self._ids: list[int] = []
        self.stages = [
            StageEmitter(stage, self._tiles, self._ids, bytes_in_flight(chain, chip))
            for stage in chain.stages
        ]
        self._definitions = [stage.definitions() for stage in self.stages]
        for self.layout in layouts(chain, chip):
            self._words_at, self.shared_bytes = self._behind_the_tiles(self.layout)
            if (
                self.shared_bytes + _RESERVED_BYTES
            ) * self.layout.blocks_per_sm <= chip.shared_bytes:
                break
        kind = ByWarpgroups if self.layout.has_wgmma else ByWarps
        self.products = kind(chain, chip, self.layout, self._tiles)

    def _behind_the_tiles(self, layout: Layout) -> tuple[dict[str, int], int]:
        """The first word of each other use of shared memory, and the bytes of all."""
        words = {
            **{f"kept{k}": stage.constants_size for k, stage in enumerate(self.stages)},
            "ids": 2 * len(self._ids) * layout.height,
            "scratch": max(each.shared_size * layout.threads // each.lanes for each in self.stages),
        }
        first = (layout.tile_bytes + sum(layout.resident_bytes.values())) // 4
        return starts(words, first), 4 * (first + sum(words.values()))

    def source(self) -> str:
        layout = self.layout
        tiles = [
            f"using {name} = Tile<{C_TYPES[tile.dtype]}, kRows, {tile.node.size}, "
            f"{layout.places[tile] * layout.height}>;"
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
                f'#include "compiler/{self.products.header}"',
                "namespace edgefuse {",
                f"constexpr int kRows = {layout.height}, kThreads = {layout.threads};",
                *tiles,
                *stages,
                *self.products.declarations(),
                *(
                    "struct Arguments {",
                    *indent([*fields, "Matrices matrices;", "float* sums;"]),
                    "};",
                ),
                f'extern "C" __global__ void __launch_bounds__(kThreads, {layout.blocks_per_sm})',
                "edgefuse_chain(const __grid_constant__ Arguments call) {",
                *indent([*self._setup(), *self._loop(), *self._close()]),
                "}",
                "}  // namespace edgefuse\n",
            ]
        )

    def _words(self, name: str, kind: str = "float") -> str:
        return f"({kind}*)shared_memory() + {self._words_at[name]}"

    def _setup(self) -> list[str]:
        ids, last = self._words("ids", "int32_t"), "uint32_t(call.stage0.walk.count - 1)"
        lines = [
            "const Matrices& matrices = call.matrices;",
            f"TileOfEdges tile{{blockIdx.x * kRows, {last}, {ids}}};",
            *self._fetches("tile"),
            *self.products.setup(),
        ]
        for k, stage in enumerate(self.stages):
            scratch = (
                f"{self._words('scratch')} + threadIdx.x / {stage.lanes} * {stage.shared_size}"
            )
            kernel = f"{{call.stage{k}, {{}}, {scratch}}}"
            lines += [
                f"Stage<stage{k}::Kernel, kRows> work{k}{{{kernel}, {self._words(f'kept{k}')}}};",
                f"work{k}.setup();",
                "__syncthreads();",  # the stages share their scratch
            ]
        lines += [
            f"{self.products.sums(node)} outer{k};" for k, node in enumerate(self.chain.outers)
        ]
        return [*lines, "await_copies();", *self.products.barrier]

    def _close(self) -> list[str]:
        lines = [f"work{k}.close();" for k in range(len(self.stages))]
        for k, first in enumerate(self.outers_at.values()):
            room = f"call.sums + blockIdx.x * {self.chain.outers_size} + {first}"
            lines.append(f"outer{k}.save({room});")
        return lines

    def _fetches(self, tile: str) -> list[str]:
        ids, rows = {}, {}
        for k, stage in enumerate(self.stages):
            for slot, vector in enumerate(stage.id_vectors):
                place = self._ids.index(vector)
                ids[vector] = f"{tile}.fetch_ids<kRows>({place}, call.stage{k}.ids{slot});"
            for slot in (node.attr.operand for node in stage.gathered if node.attr.at == "edge"):
                buffer, data = stage.kernel.operands[slot], f"call.stage{k}.data{slot}"
                shape = f"kRows, kThreads, {buffer.node.size}"
                rows[buffer] = f"{tile}.prefetch_rows<{shape}>({data}, call.stage{k}.stride{slot});"
        return [*ids.values(), *rows.values()]

    def _loop(self) -> list[str]:
        """The ids of a tile and of the next take turns in two buffers."""
        steps: list[list[str]] = []
        for stage, products in self.chain.phases:
            if stage:
                gather = f"work{self.chain.stages.index(stage)}.gather(tile);"
                if steps and self.layout.has_wgmma:  # which leaves the registers free
                    steps[-1].insert(0, gather)
                    steps.append(self._stage(stage))
                else:
                    steps.append([gather, *self._stage(stage)])
            if products:
                # Only a product's result that is an operand as it stands needs to be published.
                feeds = any(
                    node in other.args for node in products for other in self.chain.products
                )
                barrier = self.products.barrier if feeds else ["__syncthreads();"]
                steps.append([*map(self._product, products), *barrier])
        steps[-1].insert(steps[-1].index("__syncthreads();"), "await_copies();")
        size = len(self._ids) * self.layout.height
        return [
            "#pragma unroll 1",
            f"for (int turn = {size}; tile.has(0); turn = -turn) {{",
            "  const TileOfEdges next{tile.first + gridDim.x * kRows, tile.last, tile.ids + turn};",
            *indent([*self._fetches("next"), *(line for step in steps for line in step)]),
            "  tile = next;",
            "}",
        ]

    def _stage(self, stage: Pass) -> list[str]:
        tiles = [self._tiles[each] for each in stage.stores if each.is_tile]
        lines = [
            f"work{self.chain.stages.index(stage)}.run(tile);",
            *(f"{each}::clear_padding<kThreads>();" for each in tiles),
            *self.products.barrier,
        ]
        if not (self.chain.outers and tiles):
            return lines
        clears = [f"{each}::clear_from<kThreads>(tile.last + 1 - tile.first);" for each in tiles]
        return [
            *lines,
            "if (!tile.has(kRows - 1)) {  // the stand-ins must add nothing to an outer product",
            *indent([*clears, *self.products.barrier]),
            "}",
        ]

    def _product(self, node: Node) -> str:
        if node.op == "outer":
            return f"outer{self.chain.outers.index(node)}.add();"
        return self.products.multiply(node)
