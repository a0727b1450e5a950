"""How each kind of recorded step builds its part of an edge program.

A rule is a tuple of one of these functions and its constants, so that it can be a key.
"""

from typing import NamedTuple

from edgefuse.compiler import ir
from edgefuse.compiler.ir import Node, where


class Site(NamedTuple):
    operands: list[Node]
    ids: int
    first_scalar: int
    size: int


def lowered(site: Site, formula: Node) -> Node:
    leaves = {
        node: site.operands[node.attr]
        if node.op == "operand"
        else ir.scalar(site.first_scalar + node.attr, node.size)
        for node in ir.ordered([formula])
        if node.op in ("operand", "number")
    }
    return ir.substitute([formula], leaves)[0]


def fill(site: Site, value: float) -> Node:
    return ir.const(value, site.size)


def same(site: Site) -> Node:
    return site.operands[0]


def gather(site: Site) -> Node:
    return ir.gather(site.operands[0], site.ids)


def dropout(site: Site) -> Node:
    x, seed = site.operands
    return x * ir.dropout_factors(seed, site.first_scalar, x.size)


def aggregate(site: Site, reduce: str) -> Node:
    """As PyG's `scatter` writes it. The scalar of a mean is the least that it divides by."""
    total = ir.segment_sum(site.operands[0], site.ids)
    if reduce == "sum":
        return total
    degree, least = ir.degree(site.ids, 1), ir.scalar(site.first_scalar, 1)
    return total / ir.broadcast(where(degree < least, least, degree), site.size)


def scatter(site: Site, reduce: str, include_self: bool) -> Node:
    (start, x), ids = site.operands, site.ids
    if reduce == "amax":
        return ir.scatter_max(x, start, ids, include_self)
    if reduce == "amin":
        return -ir.scatter_max(-x, -start, ids, include_self)
    total, degree = ir.segment_sum(x, ids), ir.degree(ids, x.size)
    is_zero = start.op == "spread" and start.args[0].is_constant(0)
    if include_self and not is_zero:
        total = start + total
    if reduce == "mean":
        total = total / (degree + 1 if include_self else where(degree > 0, degree, 1))
    return total if include_self or is_zero else where(degree > 0, total, start)
