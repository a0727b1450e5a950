"""Runs the layers of many relations as one, for `HeteroConv` and `to_hetero` models."""

from collections.abc import Collection, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from edgefuse import ops
from edgefuse.compiler.trace.deferred import Deferred, computed
from edgefuse.graph import Graph
from edgefuse.nn._aggregating import GraphConv, SAGEConv
from edgefuse.nn._attention import GATConv
from edgefuse.nn._base import plain_parameters
from edgefuse.nn._blocks import (
    Block,
    BlockGraph,
    Outputs,
    are_edge_lists,
    lay_out,
    plan_blocks,
    small_graph,
    why_no_blocks,
)
from edgefuse.nn._pairs import Pairs, graph_of, product_dtype, sum_along
from edgefuse.nn._patches import is_unobserved
from edgefuse.nn._propagation import widen
from edgefuse.nn._relational import is_plain

SHARING_LAYERS = (SAGEConv, GraphConv, GATConv)


class Relation(NamedTuple):
    conv: Any
    source: Hashable
    target: Hashable
    edges: Any
    output: int
    """Relations with the same number are summed. Numbers start at 0, and have no gaps."""


class _Call(NamedTuple):
    relations: Sequence[Relation]
    xs: dict[Hashable, Tensor]
    targets: list[Hashable]
    """The type of node of each output."""
    outputs: Outputs

    def lay_out_outputs(self) -> tuple[dict[int, tuple[int, int]], int]:
        return lay_out({k: len(self.xs[name]) for k, name in enumerate(self.targets)})

    def join_sources(self, readers: Sequence[Any]) -> tuple[Tensor, dict[Hashable, Any]]:
        """The features of these relations' or terms' sources, and where each type lies in them."""
        bits: dict[Hashable, int] = {}
        for each in readers:
            bits[each.source] = bits.get(each.source, 0) | 1 << each.output
        joined = self.outputs.cat([self.xs[name] for name in bits], list(bits.values()))
        return joined, lay_out({name: len(self.xs[name]) for name in bits})[0]

    def stack(self, parameters: Sequence[Tensor], outputs: Sequence[int]) -> Tensor:
        joined = self.outputs.cat(parameters, [1 << each for each in outputs])
        return joined.unflatten(0, (len(parameters), -1))

    def sum_by(
        self, parameters: Sequence[Any], outputs: Sequence[int], kinds: Sequence[int], count: int
    ) -> Any:
        """The sum of the parameters of each kind, or None if they are all None."""
        given = [k for k, each in enumerate(parameters) if each is not None]
        if not given:
            return None
        stack = self.stack([parameters[k] for k in given], [outputs[k] for k in given])
        ends = (range(len(given)), [kinds[k] for k in given])
        return sum_along(small_graph(*ends, (len(given), count), stack.device), stack)


def convolve_together(
    relations: Sequence[Relation], xs: Any, widened: Collection[int] = ()
) -> Sequence[Tensor] | None:
    """The outputs, those in `widened` in fp32 at least. None if the layers must be called."""
    xs = {name: xs.get(name) for each in relations for name in (each.source, each.target)}
    if len(relations) < 2 or not all(is_plain(x) and x.dim() == 2 for x in xs.values()):
        return None
    if not torch.compiler.is_dynamo_compiling():
        xs = computed(xs)
    if all(type(each.conv) in (SAGEConv, GraphConv) for each in relations):
        convolve = _aggregate
    elif all(type(each.conv) is GATConv for each in relations):
        convolve = _attend
    else:
        return None
    if not _are_usual(relations, xs):
        return None
    targets = {each.output: each.target for each in relations}
    call = _Call(relations, xs, [targets[k] for k in range(len(targets))], Outputs())
    try:
        out = convolve(call)
    except ValueError:  # the relation's own layer will name the id that is out of range
        return None
    if out is None:
        return None
    if len(widened) == len(targets):
        out = widen(out, torch.float32)
    parts = call.outputs.split(out, [len(xs[name]) for name in call.targets])
    return [widen(each, torch.float32) if k in widened else each for k, each in enumerate(parts)]


def _are_usual(relations: Sequence[Relation], xs: dict[Hashable, Tensor]) -> bool:
    first = xs[relations[0].source]
    kind = (first.device, product_dtype(first))
    return (
        all(x.is_floating_point() and (x.device, product_dtype(x)) == kind for x in xs.values())
        and not any(type(each.edges) is Deferred for each in relations)
        and are_edge_lists([each.edges for each in relations], first.device)
        and not why_no_blocks(first.device)
        and all(
            conv.flow == "source_to_target"
            and is_unobserved(conv)
            and not conv._why_unfused(xs[source], edges)
            for conv, source, _, edges, _ in relations
        )
    )


class _Term(NamedTuple):
    """One linear map of a relation: that of its neighbours or, with no edges, that of its root."""

    source: Hashable
    edges: Tensor | None
    output: int
    weight: Tensor
    bias: Tensor | None


def _linear_maps(conv: Any) -> Any:
    """The parameters for its neighbours and for its root, if it does no more."""
    modules = conv._modules
    if type(conv) is GraphConv:
        return plain_parameters(modules["lin_rel"], modules["lin_root"])
    if conv.root_weight and not (conv.project or conv.normalize):
        return plain_parameters(modules["lin_l"], modules["lin_r"])
    return None


def _group_terms(call: _Call) -> dict[tuple[int, str], list[_Term]] | None:
    """By the width of their input and their reduction."""
    groups: dict[tuple[int, str], list[_Term]] = {}
    widths = {name: x.shape[1] for name, x in call.xs.items()}
    out_widths = set()
    for conv, source, target, edges, output in call.relations:
        parameters = _linear_maps(conv)
        if parameters is None or parameters[1][1] is not None:
            return None
        (weight, bias), (root, _) = parameters
        for term in (
            _Term(source, edges, output, weight, None),
            _Term(target, None, output, root, bias),  # a node with no edge gets the bias too
        ):
            out_width, width = term.weight.shape
            if width != widths[term.source]:
                return None
            out_widths.add(out_width)
            groups.setdefault((width, conv._reduction()), []).append(term)
    return groups if len(out_widths) == 1 else None


def _aggregate(call: _Call) -> Tensor | None:
    """`SAGEConv` and `GraphConv`, with one product for each group of terms."""
    if (groups := _group_terms(call)) is None:
        return None
    (targets, num_dst), graphs, operands = call.lay_out_outputs(), [], []
    for (_, reduce), terms in groups.items():
        x, sources = call.join_sources(terms)
        blocks: list[Block] = []
        roots: dict[
            int, int
        ] = {}  # those of one output share a block, and their weights are summed
        kinds = []
        for source, edges, output, _, _ in terms:
            kinds.append(roots.setdefault(output, len(blocks)) if edges is None else len(blocks))
            if kinds[-1] == len(blocks):
                blocks.append(Block(edges, sources[source], targets[output], len(blocks)))
        _, _, outputs, weights, biases = zip(*terms, strict=True)
        weight, bias = (
            call.sum_by(each, outputs, kinds, len(blocks)) for each in (weights, biases)
        )
        graphs.append(BlockGraph(blocks, len(x), num_dst, len(blocks)))
        operands.append((x, reduce, weight.mT, bias))
    plans = zip(plan_blocks(graphs, _plan_sums), operands, strict=True)
    first, *others = [pairs.convolve(*each) for pairs, each in plans]
    return sum(others, first).to(product_dtype(x))


def _plan_sums(graphs: Sequence[BlockGraph], ids: Sequence[Tensor]) -> list[Pairs]:
    return [graph.pairs(each) for graph, each in zip(graphs, ids, strict=True)]


def _attention_parameters(call: _Call) -> Any:
    """For each relation: the two projections, the two `att`, the residual's weight and the bias."""
    found, settings = [], set()
    for conv, source, target, _, _ in call.relations:
        modules, own = conv._modules, conv._parameters
        is_shared, residual = modules.get("lin") is not None, modules.get("res")
        names = ("lin", "lin") if is_shared else ("lin_src", "lin_dst")
        maps = plain_parameters(*[modules[n] for n in names], *([residual] if residual else []))
        if maps is None or conv.add_self_loops or any(bias is not None for _, bias in maps):
            return None
        weights = [weight for weight, _ in maps]
        widths = [each.shape[1] for each in (call.xs[source], call.xs[target], *weights)]
        if len(set(widths)) > 1:
            return None
        dropout = conv.dropout if conv.training else 0.0
        shape = (widths[0], conv.heads, conv.out_channels, conv.concat)
        settings.add((*shape, is_shared, conv.negative_slope, dropout))
        root = weights[2] if residual else None
        found.append((*weights[:2], own["att_src"], own["att_dst"], root, own["bias"]))
    return found if len(settings) == 1 else None


def _attend(call: _Call) -> Tensor | None:
    """`GATConv`, on a graph from each relation's sources to that relation's destinations."""
    if (parameters := _attention_parameters(call)) is None:
        return None
    relations, conv = call.relations, call.relations[0].conv
    (x_src, sources), (targets, num_dst) = call.join_sources(relations), call.lay_out_outputs()
    x_dst = call.outputs.cat([call.xs[name] for name in call.targets], [1 << k for k in targets])
    blocks = [
        Block(each.edges, sources[each.source], targets[each.output], kind)
        for kind, each in enumerate(relations)
    ]
    nodes = [Block(None, place, place, kind) for kind, place in targets.items()]
    graphs = [
        BlockGraph(blocks, len(x_src), num_dst, len(blocks)),
        BlockGraph(nodes, num_dst, num_dst, len(nodes)),
    ]
    by_src, by_dst, by_node, graph = plan_blocks(graphs, _plan_attention)

    of_src, of_dst, att_src, att_dst, roots, biases = zip(*parameters, strict=True)
    outputs = [each.output for each in relations]
    weight_src = call.stack(of_src, outputs)
    weight_dst = weight_src if conv.lin is not None else call.stack(of_dst, outputs)
    rows = by_src.spread(x_src)
    out = ops.additive_attention(
        graph,
        _scores(by_src, rows, weight_src, call.stack(att_src, outputs)),
        _scores(by_dst, by_dst.spread(x_dst), weight_dst, call.stack(att_dst, outputs)),
        by_src.multiply(rows, weight_src.mT).unflatten(1, (conv.heads, -1)),
        negative_slope=conv.negative_slope,
        dropout=conv.dropout if conv.training else 0.0,
    )
    out = widen(out, att_src[0].dtype)
    out = by_dst.collect(out.flatten(1) if conv.concat else out.mean(dim=1))
    root, bias = (call.sum_by(each, outputs, outputs, len(nodes)) for each in (roots, biases))
    if root is not None:
        out = out + by_node.convolve(x_dst, "sum", root.mT, None).to(out.dtype)
    if bias is not None:
        out = out + by_node.collect(by_node.by_tile(bias).repeat_interleave(by_node.height, dim=0))
    return out


def _scores(pairs: Pairs, rows: Tensor, weight: Tensor, att: Tensor) -> Tensor:
    """The projection and the dot product with `att` are one linear map.

    Autocast is off, since a rounded score near 0 would take the LeakyReLU's other slope.
    """
    att = att.flatten(1, 2).unsqueeze(3)
    with torch.autocast(rows.device.type, enabled=False):
        folded = (weight.unflatten(1, att.shape[1:3]) * att).sum(2)
        return pairs.multiply(rows.to(folded.dtype), folded.mT)


def _plan_attention(
    graphs: Sequence[BlockGraph], ids: Sequence[Tensor]
) -> tuple[Pairs, Pairs, Pairs, Graph]:
    by_src, by_dst = graphs[0].pairs(ids[0], by_source=True), graphs[0].pairs(ids[0])
    sizes = (by_src.edges.num_dst, by_dst.edges.num_dst)
    graph = graph_of(by_src.row_of_edge(), by_dst.row_of_edge(), *sizes)
    return by_src, by_dst, graphs[1].pairs(ids[1]), graph
