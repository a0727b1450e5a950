"""Rewrites that move work from the edges to the nodes.

`simplify` runs before differentiation, so that the gradient gains too. `lower` runs after it, when
only values matter.
"""

from collections.abc import Collection, Sequence

import numpy as np
import torch

from edgefuse.compiler import ir
from edgefuse.compiler.functions import FUNCTIONS
from edgefuse.compiler.indexing import Index
from edgefuse.compiler.ir import Kind, Node, Product, where

_ROW_WISE = frozenset({*FUNCTIONS, "take", "join", "fold", "round_to", "detach", "product"})
_LARGEST_INLINED_MATRIX = 256
_NARROWEST_SPLIT_DIFFERENCE = 16
MOST_MULTIPLICATIONS = 2**12
"""For a kernel to multiply two matrices of one edge."""


def simplify(roots: Sequence[Node], dense_ids: Collection[int], is_trained: bool) -> list[Node]:
    """`dense_ids` range over few enough rows that a product is cheaper there than on the edges."""

    def rule(node: Node) -> Node | None:
        if node.op == "product" and node.kind is Kind.EDGE:
            return _product_on_nodes(node, dense_ids, is_trained)
        if node.op == "typed_product":
            return _product_by_type(node, is_trained) or _inline_own_matrices(node)
        if node.op == "segment_sum":
            is_dense = node.attr in dense_ids
            return _divide_after_sum(node) or (_product_after_sum(node) if is_dense else None)
        return None

    return ir.rewrite(ir.rewrite(roots, rule), _inline_small_product)


def lower(roots: Sequence[Node]) -> list[Node]:
    """Drops what only differentiation needs, and moves what depends on one end to that end."""
    return ir.rewrite(ir.rewrite(roots, _expand), _hoist)


def reuse_sums(roots: Sequence[Node], known: Sequence[Node]) -> list[Node]:
    """`sum(a_i * y + b_i)` is `a * sum(y) + b * degree`: no pass, if `sum(y)` is at hand.

    `known` are lowered nodes whose sums are. So are the sums that `roots` need in any case.
    """
    sums = {node for node in ir.ordered([*known, *roots]) if node.op == "segment_sum"}

    def total(x: Node, ids: int, is_whole: bool = False) -> Node | None:
        if x.op == "gather" and x.attr == ids:
            return x.args[0] * ir.degree(ids, x.size)
        if not is_whole and (found := ir.segment_sum(x, ids)) in sums:
            return found
        if x.op in ("add", "sub", "neg"):
            terms = [term for arg in x.args if (term := total(arg, ids))]
            return ir.apply(x.op, *terms) if len(terms) == len(x.args) else None
        for factor, rest in (x.args, x.args[::-1]) if x.op == "mul" else ():
            if factor.op == "gather" and factor.attr == ids and (term := total(rest, ids)):
                return factor.args[0] * term
        return None

    successors = {
        node: where(ir.has_edges(node.attr, node.size), found, 0)
        for node in sums.difference(ir.ordered(known))
        if (found := total(node.args[0], node.attr, is_whole=True))
    }
    return ir.substitute(roots, successors)


def _product_on_nodes(node: Node, dense_ids: Collection[int], is_trained: bool) -> Node | None:
    """`cat[x_i, x_j, e] @ W` is `(x @ W1)_i + (x @ W2)_j + e @ W3`."""
    x, matrix = node.args
    inner, columns, dtype = node.attr
    x = x.args[0] if x.op == "round_to" and x.attr == dtype else x
    is_one_row = x.size == inner
    if not is_one_row:  # several heads share the matrix
        ids = _only_end(x)
        if ids is None or ids not in dense_ids:
            return None
        return _gathered_product(_on_table(x, ids, is_trained), matrix, node.attr, ids, is_trained)

    pieces = zip(x.args, x.attr, strict=True) if x.op == "join" else [(x, Index(range(inner)))]
    matrix_positions = np.arange(inner * columns).reshape(inner, columns)
    by_end: dict[int | None, dict[Node, Node]] = {}
    for piece, index in pieces:
        rows = ir.take(matrix, Index(matrix_positions[index.array]))
        for term, is_negative in _terms(piece, dtype):
            ids = _only_end(term)
            group = by_end.setdefault(ids if ids in dense_ids else None, {})
            signed = -rows if is_negative else rows
            group[term] = group[term] + signed if term in group else signed
    if list(by_end) == [None]:
        return None
    parts = []
    for ids, group in by_end.items():
        operand, rows = concatenate(list(group)), concatenate(list(group.values()))
        shape = Product(operand.size, columns, dtype)
        if ids is None:
            parts.append(ir.product(ir.spread(operand, Kind.EDGE), rows, shape))
        else:
            table = _on_table(operand, ids, is_trained)
            parts.append(_gathered_product(table, rows, shape, ids, is_trained))
    return sum(parts[1:], parts[0])


def _product_by_type(node: Node, is_trained: bool) -> Node | None:
    """`x @ W[type]` gathers no matrix."""
    x, matrices = node.args
    if (ids := _only_end(matrices)) is None:
        return None
    is_computed = (matrices.args[0] if matrices.op == "take" else matrices).op != "gather"
    table = _on_table(matrices, ids, is_trained and is_computed)
    return ir.typed_product(x, table, node.attr._replace(ids=ids))


def _inline_own_matrices(node: Node) -> Node | None:
    (x, matrices), (groups, inner, columns, *_, is_transposed) = node.args, node.attr
    if node.size * inner > MOST_MULTIPLICATIONS:
        return None
    rows = np.arange(x.size).reshape(groups, -1, 1, inner)
    if is_transposed:
        entries = np.arange(matrices.size).reshape(groups, 1, columns, inner)
    else:
        entries = np.arange(matrices.size).reshape(groups, 1, inner, columns).swapaxes(2, 3)
    return contract(x, matrices, *np.broadcast_arrays(rows, entries))


def _terms(x: Node, dtype: torch.dtype) -> list[tuple[Node, bool]]:
    """The two ends of a sum or a difference, and whether each is subtracted.

    A difference of close values, such as coordinates, must be taken before anything is rounded.
    """
    is_full_precision = dtype.itemsize >= 4 and not allows_tf32()
    if (
        x.op in ("add", "sub")
        and is_full_precision
        and x.size >= _NARROWEST_SPLIT_DIFFERENCE
        and all(_only_end(arg) is not None for arg in x.args)
        and _only_end(x) is None
    ):
        return [(x.args[0], False), (x.args[1], x.op == "sub")]
    return [(x, False)]


def allows_tf32() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def concatenate(pieces: list[Node]) -> Node:
    ends = np.cumsum([piece.size for piece in pieces]).tolist()
    places = [Index(range(end - piece.size, end)) for piece, end in zip(pieces, ends, strict=True)]
    return ir.join(pieces, places, ends[-1])


def _ends_edge_work(node: Node) -> bool:
    return node.kind is not Kind.EDGE or node.op not in _ROW_WISE


def _only_end(x: Node) -> int | None:
    """The id vector, if `x` is a row-wise function of gathers by one and of shared values."""
    leaves = [n for n in ir.ordered([x], _ends_edge_work) if _ends_edge_work(n) and n.kind]
    ends = {node.attr if node.op == "gather" else None for node in leaves}
    return ends.pop() if len(ends) == 1 else None


def _unless_unused(table: Node, ids: int, is_trained: bool) -> Node:
    """A NaN in a row that no edge reads must not reach any gradient."""
    if not is_trained or table.op in ("const", "scalar"):
        return table
    is_used = ir.has_edges(ids, table.size)
    return table if table.op == "where" and table.args[0] is is_used else where(is_used, table, 0)


def _on_table(x: Node, ids: int, is_trained: bool) -> Node:
    """The table of which `x` is the gather."""
    done: dict[Node, Node] = {}
    for node in ir.ordered([x], _ends_edge_work):
        if _ends_edge_work(node):
            table = node.args[0] if node.op == "gather" else node
            done[node] = _unless_unused(table, ids, is_trained)
        elif node.op == "product":
            operand = _unless_unused(done[node.args[0]], ids, is_trained)
            done[node] = _unless_unused(
                ir.product(operand, node.args[1], node.attr), ids, is_trained
            )
        else:
            done[node] = ir.rebuilt(node, [done[arg] for arg in node.args])
    return done[x]


def _gathered_product(
    table: Node, matrix: Node, shape: Product, ids: int, is_trained: bool
) -> Node:
    return ir.gather(ir.product(_unless_unused(table, ids, is_trained), matrix, shape), ids)


def _product_after_sum(node: Node) -> Node | None:
    """`sum(m @ W + b)` is `sum(m) @ W + degree * b`."""
    (x,), ids, bias = node.args, node.attr, None
    if x.op == "add" and x.args[1].kind is Kind.SHARED:
        x, bias = x.args
    # An fp16 sum may overflow before the product where it would not after it.
    if x.op != "product" or x.attr.dtype == torch.float16 or x.attr.inner > 4 * x.attr.columns:
        return None
    result = ir.product(ir.segment_sum(x.args[0], ids), x.args[1], x.attr)
    result = result + ir.degree(ids, x.size) * bias if bias else result
    return where(ir.has_edges(ids, x.size), result, 0)


def _divide_after_sum(node: Node) -> Node | None:
    """`sum(p / total_i * v)` is `sum(p * v) / total`, which needs no second pass for softmax."""
    ids = node.attr

    def split(x: Node) -> tuple[Node, Node] | None:
        if x.op == "div" and (divisor := _sum_gathered_by(x.args[1], ids)):
            return x.args[0], divisor
        if x.op == "take" and (found := split(x.args[0])):
            return ir.take(found[0], x.attr), ir.take(found[1], x.attr)
        if x.op == "mul":
            for factor, other in (x.args, x.args[::-1]):
                if found := split(factor):
                    return found[0] * other, found[1]
        return None

    found = split(node.args[0])
    return found and ir.segment_sum(found[0], ids) / found[1]


def _sum_gathered_by(x: Node, ids: int) -> Node | None:
    """The table of which `x` is the gather, with ones in its empty rows, if it comes from a sum."""
    if x.op == "take":
        table = _sum_gathered_by(x.args[0], ids)
        return table and ir.take(table, x.attr)
    if x.op != "gather" or x.attr != ids:
        return None
    sources = ir.ordered(x.args, lambda node: node.op in ir.REDUCTIONS)
    if not any(node.op == "segment_sum" and node.attr == ids for node in sources):
        return None
    return where(ir.has_edges(ids, x.size), x.args[0], 1)


def _inline_small_product(node: Node) -> Node | None:
    """On edges, a few multiplications cost less than storing the operand."""
    if node.op != "product" or node.kind is not Kind.EDGE:
        return None
    (x, matrix), (inner, columns, _) = node.args, node.attr
    if min(inner, columns) > 4 and inner * columns > _LARGEST_INLINED_MATRIX:
        return None
    rows = np.arange(x.size).reshape(-1, 1, inner)
    entries = np.arange(inner * columns).reshape(1, inner, columns).transpose(0, 2, 1)
    return contract(x, matrix, *np.broadcast_arrays(rows, entries))


def contract(a: Node, b: Node, of_a: np.ndarray, of_b: np.ndarray) -> Node:
    """`(a[of_a] * b[of_b]).sum(-1)`."""
    length = of_a.shape[-1]
    if length > 4:
        return ir.fold(ir.take(a, Index(of_a)) * ir.take(b, Index(of_b)), length)
    terms = [
        ir.take(a, Index(of_a[..., k])) * ir.take(b, Index(of_b[..., k])) for k in range(length)
    ]
    return sum(terms[1:], terms[0])


def _expand(node: Node) -> Node | None:
    if node.op == "detach":
        return node.args[0]
    if node.op != "scatter_max":
        return None
    (x, start), (ids, include_start) = node.args, node.attr
    largest = ir.segment_max(x, ids)
    if include_start:
        return ir.apply("maximum", largest, start)
    return where(ir.has_edges(ids, x.size), largest, start)


def _hoist(node: Node) -> Node | None:
    """`f(x_j)` is `f(x)_j`. The schedule decides whether that table is stored or computed again."""
    if node.kind is not Kind.EDGE or node.op not in _ROW_WISE or node.op in ("take", "product"):
        return None
    tables, ends = [], set()
    for arg in node.args:
        source = arg.args[0] if arg.op == "take" else arg
        if arg.kind is Kind.SHARED:
            tables.append(arg)
        elif source.op == "gather":
            tables.append(source.args[0] if source is arg else ir.take(source.args[0], arg.attr))
            ends.add(source.attr)
        else:
            return None
    return ir.gather(ir.rebuilt(node, tables), ends.pop()) if len(ends) == 1 else None
