"""A chain's matrix products as CUDA, for the two kinds of tensor-core instructions."""

import abc

from edgefuse.compiler.codegen.chain_layout import UNIT_ROWS, Layout
from edgefuse.compiler.codegen.chains import FRAGMENT, Chip, padded, tiles_of
from edgefuse.compiler.codegen.emit import C_TYPES, indent, starts
from edgefuse.compiler.codegen.lanes import WARP, round_up
from edgefuse.compiler.codegen.work import Buffer, Chain
from edgefuse.compiler.ir import Node


class Products(abc.ABC):
    """`struct Matrices` has the address of each product's matrix, and of `packed_bytes` of room."""

    header: str
    barrier: list[str]
    packed_bytes = 0

    def __init__(self, chain: Chain, chip: Chip, layout: Layout, tiles: dict[Buffer, str]) -> None:
        self._chain, self._chip, self._layout, self._tiles = chain, chip, layout, tiles

    def declarations(self) -> list[str]:
        fields = [
            f"const {C_TYPES[matrix.source.dtype]}* source{k};"
            for k, matrix in enumerate(self._chain.matrices.values())
        ]
        return ["struct Matrices {", *indent([*fields, "char* packed;"]), "};"]

    def setup(self) -> list[str]:
        return []

    @abc.abstractmethod
    def multiply(self, product: Node) -> str: ...

    @abc.abstractmethod
    def sums(self, outer: Node) -> str:
        """The type that adds it up."""

    def _operands(self, product: Node) -> str:
        return ", ".join(self._tiles[tile] for tile in tiles_of(product))

    def _source(self, product: Node) -> str:
        place = list(self._chain.matrices).index(product)
        return f"matrices.source{place} + {self._chain.matrices[product].offset}"


class ByWarps(Products):
    """Any dtype and any size. A kernel of its own first packs the matrices into fragments."""

    header = "cuda_mma.cuh"
    barrier = ["__syncthreads();"]  # noqa: RUF012

    def __init__(self, chain: Chain, chip: Chip, layout: Layout, tiles: dict[Buffer, str]) -> None:
        super().__init__(chain, chip, layout, tiles)
        sizes = {
            node: padded(node.attr.inner) * padded(node.attr.columns) * node.attr.dtype.itemsize
            for node in chain.matrices
        }
        self._packed_at, self.packed_bytes = starts(sizes), sum(sizes.values())

    def declarations(self) -> list[str]:
        calls = []
        for node, (_, _, (down, across)) in self._chain.matrices.items():
            inner, columns, dtype = node.attr
            room = f"({C_TYPES[dtype]}*)(matrices.packed + {self._packed_at[node]})"
            calls.append(
                f"pack_matrix<{inner}, {columns}>({self._source(node)}, {down}, {across}, {room});"
            )
        return [
            *super().declarations(),
            f"constexpr bool kAllowsTf32 = {int(self._chip.allows_tf32)};",
            'extern "C" __global__ void edgefuse_pack(const Matrices matrices) {',
            *indent(calls),
            "}",
        ]

    def multiply(self, product: Node) -> str:
        """A warp takes as many blocks as keep all warps busy, and fit in 32 registers."""
        down, across = self._layout.height // FRAGMENT, padded(product.attr.columns) // FRAGMENT
        blocks = next((n for n in (4, 2) if down * across // n >= self._layout.threads // WARP), 1)
        wide = 2 if blocks == 4 and across % 2 == 0 else 1
        shape = f"kAllowsTf32, kThreads, {min(blocks // wide, down)}, {wide}"
        matrix = f"(const Words*)(matrices.packed + {self._packed_at[product]})"
        return f"multiply<{self._operands(product)}, {shape}>({matrix});"

    def sums(self, outer: Node) -> str:
        """The warps form as many rows as give each the fewest blocks, and the fewest loads."""
        warps = self._layout.threads // WARP

        def cost(rows: int) -> tuple[int, int]:
            tall = -(-outer.attr.inner // (FRAGMENT * rows))
            wide = -(-outer.attr.columns * rows // (FRAGMENT * warps))
            return tall * wide, tall + wide

        rows = min((1 << k for k in reversed(range(warps.bit_length()))), key=cost)
        return f"OuterProducts<{self._operands(outer)}, kAllowsTf32, kThreads, {rows}>"


class ByWarpgroups(Products):
    """Halves on Hopper, where the matrices fit in shared memory behind the tiles."""

    header = "cuda_wgmma.cuh"
    barrier = ["publish_tiles();", "__syncthreads();"]  # noqa: RUF012

    def declarations(self) -> list[str]:
        layout, lines = self._layout, super().declarations()
        places = starts(layout.resident_bytes, layout.tile_bytes)
        for k, (each, place) in enumerate(places.items()):
            shape = f"{round_up(each.rows, UNIT_ROWS)}, {each.columns}"
            lines.append(
                f"using Matrix{k} = Tile<{C_TYPES[each.product.attr.dtype]}, {shape}, {place}>;"
            )
        return lines

    def setup(self) -> list[str]:
        return [
            "Matrix{}::copy<kThreads>({}, {}, {}, {});".format(
                k, self._source(each.product), each.rows, *each.matrix.strides
            )
            for k, each in enumerate(self._layout.resident_bytes)
        ]

    def multiply(self, product: Node) -> str:
        resident, is_transposed = self._layout.residents[product]
        matrix = f"Matrix{list(self._layout.resident_bytes).index(resident)}, {int(is_transposed)}"
        columns = self._columns_of_a_unit(self._layout.height, product.attr.columns)
        return f"multiply_tiles<{self._operands(product)}, {matrix}, kThreads, {columns}>();"

    def sums(self, outer: Node) -> str:
        columns = self._columns_of_a_unit(outer.attr.inner, outer.attr.columns)
        return f"OuterProductsOfTiles<{self._operands(outer)}, kThreads, {columns}>"

    def _columns_of_a_unit(self, rows: int, columns: int) -> int:
        """The more, if that leaves no warpgroup idle."""
        units = -(-rows // UNIT_ROWS) * (columns // 64)
        return 64 if columns % 64 == 0 and units % (self._layout.threads // (4 * WARP)) == 0 else 32
