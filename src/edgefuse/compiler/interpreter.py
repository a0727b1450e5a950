"""Runs an edge program in plain PyTorch: the oracle of the later stages, and their fallback."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from edgefuse.backends.dropout import dropout_factors
from edgefuse.compiler import ir, typed
from edgefuse.compiler.functions import FUNCTIONS
from edgefuse.compiler.indexing import Index, Strided
from edgefuse.compiler.ir import Kind, Node
from edgefuse.context import is_transformed
from edgefuse.graph import Graph


class Arguments(NamedTuple):
    """What a program runs on. Id vector `k` is the destinations of `graphs[k]`."""

    graphs: Sequence[Graph]
    inputs: Sequence[Any]
    scalars: Sequence[float]

    def shape(self, node: Node) -> tuple[int, ...]:
        if node.kind is Kind.SHARED:
            return (node.size,)
        graph = self.graphs[node.span or 0]
        return (graph.num_edges if node.kind is Kind.EDGE else graph.num_dst, node.size)


def evaluate(roots: Sequence[Node], arguments: Arguments, real: torch.dtype) -> list[Tensor]:
    """Each root as [rows, size], or as [size] if it is shared, with arithmetic in `real`."""
    values: dict[Node, Tensor] = {}
    order = ir.ordered(roots)
    last_use = {arg: node for node in order for arg in node.args if arg not in roots}
    for node in order:
        operands = [values[arg] for arg in node.args]
        values[node] = operation(node, operands, arguments, real).to(real)
        for arg in node.args:
            if last_use.get(arg) is node:
                values.pop(arg, None)
    return [values[root] for root in roots]


def operation(node: Node, args: list[Tensor], arguments: Arguments, real: torch.dtype) -> Tensor:
    op, attr, device = node.op, node.attr, arguments.graphs[0].device
    shape = arguments.shape(node)
    if op in FUNCTIONS:
        return FUNCTIONS[op].reference(*args)
    if op == "input":
        return arguments.inputs[attr[0]].reshape(shape)
    if op in ("const", "scalar"):
        value = attr if op == "const" else arguments.scalars[attr]
        return torch.full((), value, dtype=torch.float64, device=device).to(real).expand(shape)
    if op == "positions":
        return torch.arange(node.size, device=device)
    if op == "spread":
        return args[0].expand(shape)
    if op == "detach":
        return args[0].detach()
    if op == "round_to":
        return args[0].to(attr)
    if op == "dropout":
        edges = shape[0] if attr[2] is None else arguments.inputs[attr[2]]
        seed, probability = arguments.inputs[attr[0]], arguments.scalars[attr[1]]
        return dropout_factors(seed, edges, node.size, probability)
    if op == "take":
        return _take(args[0], attr)
    if op == "join":
        return _join(args, attr, shape)
    if op == "fold":
        runs = args[0].reshape(*shape, -1)
        return runs.sum(-1) if attr == "sum" else runs.amax(-1)
    if op == "total":
        return args[0].sum(0)
    if op in ("typed_product", "typed_outer"):
        types = None if attr.ids is None else arguments.graphs[attr.ids]
        multiply = typed.product if op == "typed_product" else typed.outer
        return multiply(args[0], args[1], attr, types)
    if op in ir.PRODUCTS:
        inner, columns, dtype = attr
        left, right = args[0].to(dtype).reshape(-1, inner), args[1].to(dtype).reshape(-1, columns)
        return (left @ right if op == "product" else left.T @ right).reshape(shape)

    ids = arguments.graphs[attr[0] if op == "scatter_max" else attr].endpoints()[1]
    if op == "gather":
        return args[0].index_select(0, ids)
    zeros = torch.zeros(shape, dtype=real, device=device)
    if op == "degree":
        return zeros[:, 0].index_add(0, ids, zeros.new_ones(len(ids))).unsqueeze(1).expand(shape)
    x = args[0].expand(len(ids), node.size)
    if op == "segment_sum":
        return zeros.index_add(0, ids, x)
    start, include = (args[1].expand(shape), attr[1]) if args[1:] else (zeros - torch.inf, True)
    return start.scatter_reduce(0, ids.unsqueeze(1).expand_as(x), x, "amax", include_self=include)


def _take(x: Tensor, index: Index) -> Tensor:
    if index.strided is None or is_transformed([x]):
        return x.index_select(-1, index.on(x.device))
    return _view(x.contiguous(), index.strided).reshape(*x.shape[:-1], len(index))


def _join(pieces: list[Tensor], indexes: Sequence[Index], shape: tuple[int, ...]) -> Tensor:
    is_covered = sum(map(len, indexes)) == shape[-1] and all(each.strided for each in indexes)
    is_written_over = is_covered and not is_transformed(pieces)
    result = pieces[0].new_empty(shape) if is_written_over else pieces[0].new_zeros(shape)
    for piece, index in zip(pieces, indexes, strict=True):
        piece = piece.expand(*shape[:-1], len(index))
        if index.strided is None or is_transformed(pieces):
            result = result.index_add(-1, index.on(piece.device), piece)
        else:
            place = _view(result, index.strided)
            place.copy_(piece.reshape(place.shape))
    return result


def _view(x: Tensor, form: Strided) -> Tensor:
    shape, strides = (*x.shape[:-1], *form.shape), (*x.stride()[:-1], *form.strides)
    return x.as_strided(shape, strides, x.storage_offset() + form.offset)
