"""How a chain fits on an SM: its threads, the height of its tiles, and their places."""

from collections.abc import Iterator
from typing import NamedTuple

from edgefuse.compiler.codegen.chains import Chip, row_bytes, tiles_of
from edgefuse.compiler.codegen.lanes import round_up
from edgefuse.compiler.codegen.work import Buffer, Chain, Matrix, read_by
from edgefuse.compiler.ir import Node

UNIT_ROWS = 64
"""Of a product by wgmma."""
_SHAPES = [(2, 256, 64), (1, 512, 128), (1, 512, 64)]
"""Blocks on an SM, threads and rows. A thread then has 128 registers."""
_FEW_SUMS = 2**12
_SMALLER_SHAPES = [(1, 512, 32), (1, 512, 16), (1, 128, 16), (1, 32, 16)]


class Resident(NamedTuple):
    """A matrix that stays in shared memory, with its contiguous dimension along the rows."""

    matrix: Matrix
    rows: int
    columns: int
    product: Node


class Layout(NamedTuple):
    has_wgmma: bool
    blocks_per_sm: int
    threads: int
    height: int
    places: dict[Buffer, int]
    """Of the tiles, for a height of one row."""
    residents: dict[Node, tuple[Resident, bool]]

    @property
    def tile_bytes(self) -> int:
        return self.height * max(at + _row_bytes(tile) for tile, at in self.places.items())

    @property
    def resident_bytes(self) -> dict[Resident, int]:
        return {
            each: round_up(each.rows, UNIT_ROWS) * row_bytes(each.columns, each.product.attr.dtype)
            for each, _ in self.residents.values()
        }


def _suits_wgmma(chain: Chain, chip: Chip) -> bool:
    return chip.has_wgmma and all(node.attr.dtype.itemsize == 2 for node in chain.products)


def bytes_in_flight(chain: Chain, chip: Chip) -> int:
    """Of the rows that a lane has gathered and not yet used: what its registers have room for."""
    return (128 if chain.outers_size else 256) // (1 if _suits_wgmma(chain, chip) else 2)


def layouts(chain: Chain, chip: Chip) -> Iterator[Layout]:
    """The fastest first. The later ones need less shared memory."""
    sums, places = chain.outers_size, _allocate(chain)
    shapes = _SHAPES[2:] if sums > _FEW_SUMS else _SHAPES[1:] if sums else _SHAPES
    if _suits_wgmma(chain, chip):
        yield from (Layout(True, *shape, places, _residents(chain)) for shape in shapes)
    for shape in shapes + _SMALLER_SHAPES:
        yield Layout(False, *shape, places, {})


def _residents(chain: Chain) -> dict[Node, tuple[Resident, bool]]:
    """For each product, and whether it takes the transpose. The two directions share one."""
    found: dict[object, Resident] = {}
    uses = {}
    for node, matrix in chain.matrices.items():
        (inner, columns, dtype), is_transposed = node.attr, matrix.strides[0] < matrix.strides[1]
        if is_transposed:
            matrix, inner, columns = matrix._replace(strides=matrix.strides[::-1]), columns, inner
        key = (matrix, inner, columns, dtype)
        uses[node] = found.setdefault(key, Resident(matrix, inner, columns, node)), is_transposed
    return uses


def _row_bytes(tile: Buffer) -> int:
    return row_bytes(tile.node.size, tile.dtype)


def _allocate(chain: Chain) -> dict[Buffer, int]:
    """After a tile's last use, another takes its room."""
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
