"""Splits a program with matrix products on edges into sweeps over blocks of edges.

A sweep takes each block as a small graph of its own, and adds up what the blocks give. What needs
a finished sum waits for a later sweep, which computes the products again. The work on nodes runs
whole, between the sweeps.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from edgefuse.compiler import ir
from edgefuse.compiler.codegen.chains import Chip
from edgefuse.compiler.codegen.executable import Executable
from edgefuse.compiler.codegen.work import Buffer, exact_dtype
from edgefuse.compiler.ir import Kind, Node

_NARROW = 16
"""A value this many times narrower than the products, such as a score, is kept between sweeps."""


class Sweep(NamedTuple):
    block: Executable
    reads: list[tuple[Node | None, int | None]]
    """For each input of a block: the whole input, and the ids that pick a table's rows.

    With no input, it is the block's edge ids.
    """


def widest_product(roots: Sequence[Node]) -> int:
    """The most features that an edge stores for a matrix product, or 0."""
    return max(
        (
            each.size
            for node in ir.ordered(roots)
            if multiplies_edges(node)
            for each in (node, *node.args)
            if each.kind is Kind.EDGE
        ),
        default=0,
    )


def multiplies_edges(node: Node) -> bool:
    return node.op in ir.PRODUCTS and node.args[0].kind is Kind.EDGE


class Stages:
    """Each stage appends its results to the inputs. `slots` then says where `results` are."""

    def __init__(
        self, results: Sequence[Buffer], real: torch.dtype, chip: Chip | None, num_inputs: int
    ) -> None:
        self.stages: list[Executable | Sweep] = []
        self._real, self._chip, self._num_inputs = real, chip, num_inputs
        self._results, self._roots = results, [result.node for result in results]
        self._widest = widest_product(self._roots)
        while wanted := self._next_sweep():
            self._add_sweep(wanted)

        self.slots: list[int] = []
        rest: list[Buffer] = []
        for result, root in zip(results, self._roots, strict=True):
            is_new = root.op == "input" and root.attr[0] >= num_inputs
            if is_new and root.attr[1] == result.dtype and root.attr[0] not in self.slots:
                self.slots.append(root.attr[0])
            else:
                self.slots.append(self._num_inputs + len(rest))
                rest.append(Buffer(root, result.dtype, len(rest)))
        if rest:
            self.stages.append(Executable(rest, real))

    def _next_sweep(self) -> list[Node]:
        """What the blocks can give now, of all that follows from a product."""
        in_blocks: set[Node] = set()
        sums: set[Node] = set()
        later: set[Node] = set()
        for node in ir.ordered(self._roots):
            if any(arg in sums or arg in later for arg in node.args):
                later.add(node)
            elif multiplies_edges(node) or any(arg in in_blocks for arg in node.args):
                (in_blocks if node.kind is Kind.EDGE else sums).add(node)

        def is_kept(node: Node) -> bool:
            is_small = node.size * _NARROW <= self._widest
            return node in sums or (node in in_blocks and (is_small or node in self._roots))

        return list(filter(is_kept, ir.ordered(self._roots, is_kept)))

    def _add_sweep(self, wanted: list[Node]) -> None:
        on_edges = ir.ordered(wanted, lambda node: node not in wanted and _is_whole(node))
        whole = [n for n in on_edges if n not in wanted and _is_whole(n) and n.op != "input"]
        dtypes = [exact_dtype(node, self._real) for node in whole]
        stored = self._inputs_for(whole, dtypes)
        if whole:
            buffers = map(Buffer, whole, dtypes, range(len(whole)))
            self.stages.append(Executable(list(buffers), self._real))

        reads: dict[tuple[Node | None, int | None], int] = {}
        local: dict[Node, Node] = {}

        def read(node: Node, ids: int | None) -> Node:
            source, ids = stored.get(node, node), ids if node.kind is Kind.TABLE else None
            slot = reads.setdefault((source, ids), len(reads))
            return ir.input_(slot, node.size, source.attr[1], node.kind, ids)

        for node in on_edges:
            if node.op == "dropout":
                seed = read(ir.input_(node.attr[0], 1, torch.int64, Kind.SHARED), None)
                edge_ids = reads.setdefault((None, None), len(reads))
                local[node] = ir.dropout_factors(seed, node.attr[1], node.size, edge_ids)
            elif node in wanted or not _is_whole(node):
                args = [local.get(arg) or read(arg, ir.ids_of(node)) for arg in node.args]
                local[node] = ir.rebuilt(node, args)

        dtypes = list(map(self._dtype_of, wanted))
        buffers = map(Buffer, map(local.__getitem__, wanted), dtypes, range(len(wanted)))
        self.stages.append(Sweep(Executable(list(buffers), self._real, self._chip), list(reads)))
        self._roots = ir.substitute(self._roots, stored | self._inputs_for(wanted, dtypes))

    def _dtype_of(self, node: Node) -> torch.dtype:
        """A result for each edge is written as the caller gets it, if nothing else reads it."""
        pairs = zip(self._results, self._roots, strict=True)
        dtypes = {result.dtype for result, root in pairs if root is node}
        is_read = any(node in each.args for each in ir.ordered(self._roots))
        is_final = node.kind is Kind.EDGE and len(dtypes) == 1 and not is_read
        return dtypes.pop() if is_final else self._real

    def _inputs_for(self, nodes: list[Node], dtypes: list[torch.dtype]) -> dict[Node, Node]:
        first, self._num_inputs = self._num_inputs, self._num_inputs + len(nodes)
        return {
            node: ir.input_(first + k, node.size, dtype, node.kind, node.span)
            for k, (node, dtype) in enumerate(zip(nodes, dtypes, strict=True))
        }


def _is_whole(node: Node) -> bool:
    """Whether it is there before a sweep, and a block reads its part."""
    is_constant = node.op in ("const", "scalar", "positions")
    return node.op == "input" or not (node.kind is Kind.EDGE or is_constant)
