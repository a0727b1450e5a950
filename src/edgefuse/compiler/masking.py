"""Leaves padded rows out of a program's sums over all rows, such as a weight's gradient."""

import functools
from collections.abc import Callable

import torch

from edgefuse.compiler import ir
from edgefuse.compiler.codegen.executable import Executable
from edgefuse.compiler.ir import Node


def without_padding(
    executable: Executable, is_padded: Callable[[Node], bool]
) -> tuple[Executable, list[Node]]:
    """And its further inputs: for each kind of rows that it sums, a mask of the real ones."""
    nodes = ir.ordered(result.node for result in executable.results)
    summed = [node.args[0] for node in nodes if node.op in ("total", "outer")]
    return _masked(executable, tuple({(x.kind, x.span): None for x in summed if is_padded(x)}))


@functools.cache
def _masked(
    executable: Executable, rows: tuple[tuple[ir.Kind, int | None], ...]
) -> tuple[Executable, list[Node]]:
    first = max(executable.input_slots, default=-1) + 1
    masks = {each: ir.input_(first + k, 1, torch.bool, *each) for k, each in enumerate(rows)}

    def rule(node: Node) -> Node | None:
        if node.op not in ("total", "outer"):
            return None
        if (mask := masks.get((node.args[0].kind, node.args[0].span))) is None:
            return None
        return ir.rebuilt(node, [ir.where(ir.broadcast(mask, x.size), x, 0) for x in node.args])

    roots = ir.rewrite([result.node for result in executable.results], rule)
    results = [old._replace(node=new) for old, new in zip(executable.results, roots, strict=True)]
    # Never in blocks, since cutting them reads back.
    return Executable(results, executable.real, executable.chip), list(masks.values())
