"""Keeps an edge's MLP on the chip: which products a kernel takes, in what order, what it stores.

A chain takes every product on edges that needs no reduction first. Their operands and results are
tiles in shared memory. Going back it computes them again, and adds up the matrices' gradients in
registers. It stores only its results, and one value for each reduction that follows it.
"""

import itertools
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from edgefuse.compiler import ir
from edgefuse.compiler.codegen.lanes import round_up
from edgefuse.compiler.codegen.work import Buffer, Pass, Phase, is_barrier, tile_of
from edgefuse.compiler.ir import Kind, Node, Product

WIDEST = 512
FRAGMENT = 16
"""The side of a tensor core's operand, to which widths are padded."""
_ACCUMULATORS = 2**15 + 2**12
"""For the matrices' gradients: a little over half of an SM's registers."""
_LOWEST_TILE = 32
_NARROW = 16
_MOST_CHOICES = 6


class Chip(NamedTuple):
    """What chains depend on. There is none where products are left to PyTorch."""

    shared_bytes: int
    has_wgmma: bool
    allows_tf32: bool = False


def padded(width: int) -> int:
    return round_up(width, FRAGMENT)


def row_bytes(width: int, dtype: torch.dtype) -> int:
    """Of a tile. See csrc/compiler/cuda_tile.cuh."""
    return round_up(width * dtype.itemsize, 128)


def is_on_chip(node: Node, chip: Chip | None) -> bool:
    """It goes by the shape alone, so that a product that is computed again has the same bits."""
    if chip is None or node.op not in ("product", "outer") or node.args[0].kind is not Kind.EDGE:
        return False
    inner, columns, dtype = node.attr
    fits = max(inner, columns) <= WIDEST and node.args[0].size == inner and dtype.itemsize <= 4
    return fits and _cycles_on_chip(node.attr, chip) <= _cycles_in_cublas(node.attr, chip)


def _cycles_on_chip(shape: Product, chip: Chip) -> float:
    """Of an SM, for an edge. It waits for operands, or in fp32 for three tf32 products."""
    inner, columns, dtype = shape
    entries = padded(inner) * padded(columns)
    if dtype == torch.float32 and not chip.allows_tf32:
        return entries / 320
    height = 64 if (inner + columns) * dtype.itemsize <= 1024 else _LOWEST_TILE
    return entries * dtype.itemsize * (1 / 2048 + 1 / (64 * height))


def _cycles_in_cublas(shape: Product, chip: Chip) -> float:
    """With the trips that its operand and its result make to memory and back."""
    inner, columns, dtype = shape
    is_scalar = dtype == torch.float32 and not chip.allows_tf32
    one_trip = (padded(inner) + padded(columns)) * dtype.itemsize / 13
    return one_trip + max(one_trip, inner * columns / (105 if is_scalar else 3000))


def members(
    pending: Sequence[Node], waits_for: Callable[..., list[Node]], chip: Chip
) -> list[Node]:
    """The products and outer products of the next chain, as far as there is room for them."""
    chosen: list[Node] = []
    tiles: set[Buffer] = set()
    accumulators = 0
    products = [node for node in pending if node.op == "product"]
    depth = depths(products, pending)
    # The outer product that is cheapest to leave to cuBLAS has an input as an operand.
    outers = [node for node in pending if node.op == "outer"]
    outers.sort(key=lambda node: -min(depth.get(arg, 0) for arg in node.args))
    for node in (*products, *outers):
        if not is_on_chip(node, chip) or any(each not in chosen for each in waits_for(*node.args)):
            continue
        wider = tiles.union(tiles_of(node))
        size = sum(row_bytes(each.node.size, each.dtype) for each in wider) * _LOWEST_TILE
        more = (
            round_up(node.attr.inner, 32) * round_up(node.attr.columns, 32) * (node.op == "outer")
        )
        # About half of the tiles are in use at a time. If all are, they fit at half the height.
        if (not chosen or size <= 1.5 * chip.shared_bytes) and accumulators + more <= _ACCUMULATORS:
            chosen.append(node)
            tiles, accumulators = wider, accumulators + more
    return chosen


def tiles_of(product: Node) -> list[Buffer]:
    """Its two operands, or its operand and its result."""
    pair = product.args if product.op == "outer" else (product.args[0], product)
    return [tile_of(node, product.attr.dtype) for node in pair]


def depths(products: Collection[Node], roots: Sequence[Node]) -> dict[Node, int]:
    """For each value on the edges, the most of `products` that lie in a row on the way to it."""
    found: dict[Node, int] = {}
    for node in ir.ordered(roots):
        if node.kind is Kind.EDGE:
            before = max((found.get(arg, 0) for arg in node.args), default=0)
            found[node] = before + 1 if node in products else 0 if is_barrier(node) else before
    return found


def cuts(
    readers: dict[Node, list[Node]],
    products: Collection[Node],
    outputs: Sequence[Buffer],
    real: torch.dtype,
) -> dict[Node, Buffer]:
    """What to store, in the fewest bytes, for the later `readers` of values that follow products.

    That is such a value, or the products' results that it can be computed from.
    """
    depth = depths(products, list(readers))
    operands = {tile.node: tile.dtype for node in products for tile in tiles_of(node)}
    exact = {each.node: each for each in outputs if each.dtype == real}
    behind = {node: ir.ordered([node], is_barrier) for node in readers}

    def itself(node: Node) -> Buffer:
        if node in exact or node in products:
            return exact.get(node) or Buffer(node, node.attr.dtype)
        # A term of a sum may be rounded once more, unless part of it has bypassed the products.
        is_term = all(each.op == "segment_sum" for each in readers[node]) and (
            node.op == "mul" or all(depth[arg] for arg in node.args if arg.kind is Kind.EDGE)
        )
        dtypes = {each.attr.dtype for each in behind[node] if each in products}
        is_bf16 = node.size > _NARROW and dtypes == {torch.bfloat16}
        rounded = operands.get(node, torch.bfloat16 if is_bf16 else real)
        return Buffer(node, rounded if is_term else real)

    def plan(again: Sequence[Node]) -> tuple[int, dict[Node, Buffer]]:
        """The bytes that an edge writes and reads, if the values `again` are computed again."""
        inner = {each for node in again for each in behind[node]}
        kept = [node for node in readers if node not in inner]
        found = {node: itself(node) for node in (*kept, *(n for n in products if n in inner))}
        traffic: set[tuple[Any, Buffer]] = {(None, b) for b in found.values() if b not in outputs}
        for node, own_readers in readers.items():
            for each in [node] if node in kept else behind[node]:
                if each in found or (each.op == "input" and each.kind is Kind.EDGE):
                    buffer = found.get(each) or Buffer(each, each.attr[1])
                    traffic.update(((ir.ids_of(reader),), buffer) for reader in own_readers)
        return sum(each.node.size * each.dtype.itemsize for _, each in traffic), found

    choices = sorted(readers, key=lambda node: -node.size)[:_MOST_CHOICES]
    subsets = (each for k in range(len(choices) + 1) for each in itertools.combinations(choices, k))
    return min(map(plan, subsets), key=operator.itemgetter(0))[1]


def phases(
    products: Sequence[Node], stores: Sequence[Buffer], totals: Sequence[Node]
) -> list[Phase]:
    """A value is stored as early as it can be. The stages have yet to be told what they read."""
    results = {tiles_of(node)[1] for node in products if node.op == "product"}
    tiles = [tile for node in products for tile in tiles_of(node) if tile not in results]
    written = list(dict.fromkeys([*tiles, *stores]))
    depth = depths(products, [*products, *totals, *(each.node for each in written)])
    uses = [(depth[each.node], set(ir.ordered([each.node], is_barrier))) for each in written]
    for total in totals:  # in a stage that computes its term in any case
        (term,) = total.args
        depth[total] = min((level for level, nodes in uses if term in nodes), default=depth[term])
    found = []
    for level in range(max(depth.values()) + 1):
        own_stores = [each for each in written if depth[each.node] == level]
        own_totals = [each for each in totals if depth[each] == level]
        values = [*(each.node for each in own_stores), *(each.args[0] for each in own_totals)]
        stage = Pass(None, values[0], stores=own_stores, totals=own_totals) if values else None
        ready = [n for n in products if max(depth.get(arg, 0) for arg in n.args) == level]
        found += [Phase(stage, ready)] if stage or ready else []
    return found


def as_view(matrix: Node, shape: Product) -> tuple[Node, int, tuple[int, int]]:
    """What a matrix is a strided view of, with its offset and strides. At worst that is itself."""
    if matrix.op == "take":
        positions = matrix.attr.array.reshape(shape.inner, shape.columns)
        first = int(positions[0, 0])
        down, across = (
            int(positions.take(1, axis, mode="clip").flat[0]) - first for axis in (0, 1)
        )
        rows, columns = np.ogrid[: shape.inner, : shape.columns]
        strided = first + rows * down + columns * across
        if min(down, across) >= 0 and np.array_equal(positions, strided):
            return matrix.args[0], first, (down, across)
    return matrix, 0, (shape.columns, 1)
