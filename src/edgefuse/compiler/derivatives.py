"""Reverse-mode differentiation. The gradient of an edge program is an edge program."""

from collections.abc import Callable, Sequence

import numpy as np

from edgefuse.compiler import ir
from edgefuse.compiler.functions import FUNCTIONS
from edgefuse.compiler.indexing import Index
from edgefuse.compiler.ir import Kind, Node, Product, where

Rule = Callable[..., Sequence[Node | None]]


def _of_take(g: Node, y: Node, x: Node) -> list[Node]:
    """Each feature gets the sum over its copies. Those with equally many are summed together."""
    order = np.argsort(y.attr.array, kind="stable")
    features, starts, copies = np.unique(y.attr.array[order], return_index=True, return_counts=True)
    if x.kind is Kind.SHARED and copies.max() == 1:  # one strided copy in PyTorch, and not two
        return [ir.join([g], [y.attr], x.size)]
    sums, places = [], []
    for count in np.unique(copies):
        sums.append(ir.fold_groups(g, order[starts[copies == count, None] + np.arange(count)]))
        places.append(Index(features[copies == count]))
    return [ir.join(sums, places, x.size)]


def _of_fold(g: Node, y: Node, x: Node) -> list[Node]:
    length = x.size // y.size
    if y.attr == "sum":
        return [ir.broadcast(g, length)]
    wins = x.equals(ir.broadcast(y, length))
    return [wins * ir.broadcast(g / ir.fold(wins, length), length)]


def _of_scatter_max(g: Node, y: Node, x: Node, start: Node) -> list[Node]:
    ids, include_start = y.attr
    wins, start_wins = x.equals(ir.gather(y, ids)), start.equals(y)
    # As in PyTorch, a start that equals the result takes a share even if it is not included.
    share = g / (ir.segment_sum(wins, ids) + start_wins)
    of_start = start_wins * share if include_start else where(ir.has_edges(ids, y.size), 0, g)
    return [wins * ir.gather(share, ids), of_start]


def _of_product(g: Node, y: Node, x: Node, matrix: Node) -> list[Node]:
    inner, columns, dtype = y.attr
    back = ir.product(g, ir.transposed(matrix, inner, columns), Product(columns, inner, dtype))
    return [back, ir.outer(x, g, y.attr)]


def _of_outer(g: Node, y: Node, left: Node, right: Node) -> list[Node]:
    inner, columns, dtype = y.attr
    back = ir.product(right, ir.transposed(g, inner, columns), Product(columns, inner, dtype))
    return [back, ir.product(left, g, y.attr)]


def _of_typed_product(g: Node, y: Node, x: Node, matrices: Node) -> list[Node]:
    return [ir.typed_product(g, matrices, y.attr.reversed()), ir.typed_outer(x, g, y.attr)]


def _of_typed_outer(g: Node, y: Node, left: Node, right: Node) -> list[Node]:
    return [ir.typed_product(right, g, y.attr.reversed()), ir.typed_product(left, g, y.attr)]


RULES: dict[str, Rule] = {
    **{name: each.derivatives for name, each in FUNCTIONS.items() if each.derivatives},
    "round_to": lambda g, y, x: [g],
    "spread": lambda g, y, x: [g],
    "take": _of_take,
    "join": lambda g, y, *pieces: [ir.take(g, index) for index in y.attr],
    "fold": _of_fold,
    "gather": lambda g, y, table: [ir.segment_sum(g, y.attr)],
    "segment_sum": lambda g, y, x: [ir.spread(ir.gather(g, y.attr), Kind.EDGE)],
    "scatter_max": _of_scatter_max,
    "total": lambda g, y, x: [ir.spread(g, x.kind, x.span)],
    "product": _of_product,
    "outer": _of_outer,
    "typed_product": _of_typed_product,
    "typed_outer": _of_typed_outer,
}
"""An operation with no rule passes no gradient on."""


def varying_with(inputs: Sequence[Node], outputs: Sequence[Node]) -> set[Node]:
    """The nodes, up to `outputs`, through which a gradient can reach `inputs`."""
    varying = set(inputs)
    for node in ir.ordered(outputs):
        if node.op in RULES and any(arg in varying for arg in node.args):
            varying.add(node)
    return varying


def gradients(
    outputs: Sequence[Node], cotangents: Sequence[Node], inputs: Sequence[Node]
) -> list[Node | None]:
    """The gradient of each of `inputs`; None for one that no output depends on."""
    varying = varying_with(inputs, outputs)
    found: dict[Node, Node] = {}

    def add(node: Node, term: Node | None) -> None:
        if term is not None and node in varying:
            term = (
                ir.total(term) if term.kind > node.kind else ir.spread(term, node.kind, node.span)
            )
            found[node] = found[node] + term if node in found else term

    for output, cotangent in zip(outputs, cotangents, strict=True):
        add(output, cotangent)
    for node in reversed(ir.ordered(outputs)):
        if node in found and node.op in RULES:
            for arg, term in zip(
                node.args, RULES[node.op](found[node], node, *node.args), strict=True
            ):
                add(arg, term)
    return [found.get(node) for node in inputs]
