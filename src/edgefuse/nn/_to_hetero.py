"""Rewrites the `forward` of a `to_hetero` model, so that a layer's relations run together."""

import copy
import operator
from collections import deque
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.graph_module import _forward_from_src
from torch.nn import Module
from torch_geometric.nn.to_hetero_transformer import get_dict

from edgefuse.nn._relations import SHARING_LAYERS, Relation, convolve_together


class HeteroModule(fx.GraphModule):
    """Its `graph` and `code` stay as PyG wrote them, for pickles and other transforms."""

    def recompile(self) -> Any:
        written = super().recompile()
        kind: Any = type(self)  # each `GraphModule` has a class of its own
        code = _with_shared_calls(self).python_code(root_module="self")
        kind.forward = _forward_from_src(code.src, code.globals)
        return written

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, super().__reduce__()


def is_from_to_hetero(module: Any) -> bool:
    is_plain = type(module).__bases__ == (fx.GraphModule,)
    return is_plain and any(node.target is get_dict for node in module.graph.nodes)


def share_relations(module: Any) -> Any:
    kind = type(HeteroModule.__new__(HeteroModule))
    kind.__name__, module.__class__ = type(module).__name__, kind
    module.recompile()
    return module


def _restore(load: Any, arguments: Any) -> Module:
    """Pickles name this function."""
    return share_relations(load(*arguments))


def _with_shared_calls(module: fx.GraphModule) -> fx.Graph:
    """`to_hetero` writes a layer as a call for each relation, and then sums by destination."""
    graph = copy.deepcopy(module.graph)
    run: list[fx.Node] = []
    targets: set[Any] = set()
    for node in list(graph.nodes):
        layer = _layer_of(module, node)
        if run and (layer != _layer_of(module, run[0]) or node.target in targets):
            _share(graph, run)
            run, targets = [], set()
        if layer is not None:
            run.append(node)
            targets.add(node.target)
    return graph


def _layer_of(module: fx.GraphModule, node: fx.Node) -> str | None:
    """The name of the dictionary of layers, if the node calls one that can share."""
    if node.op != "call_module" or len(node.args) < 2:
        return None
    name = str(node.target)
    return name.rpartition(".")[0] if type(module.get_submodule(name)) in SHARING_LAYERS else None


def _share(graph: fx.Graph, calls: list[fx.Node]) -> None:
    if len(calls) < 2 or any(each in calls for call in calls for each in call.all_input_nodes):
        return
    sums, replaced, node = {call: [call] for call in calls}, list(calls), calls[-1].next
    while _adds_up(node, sums):
        sums[node] = [call for each in node.all_input_nodes for call in sums.pop(each)]
        replaced.append(node)
        node = node.next
    output = {call: k for k, summed in enumerate(sums.values()) for call in summed}
    with graph.inserting_before(calls[0]):
        operands = [
            (graph.create_node("get_attr", call.target), call.args, call.kwargs, output[call])
            for call in calls
        ]
        shared = graph.call_function(_call_and_sum, (operands, len(sums)))
        for k, total in enumerate(sums):
            total.replace_all_uses_with(graph.call_function(operator.getitem, (shared, k)))
    for node in reversed(replaced):
        graph.erase_node(node)


def _adds_up(node: fx.Node, sums: dict[fx.Node, list[fx.Node]]) -> bool:
    """Whether it adds two of the sums, which nothing else reads."""
    terms = node.all_input_nodes
    is_sum = node.target is torch.add and not node.kwargs and len(terms) == 2
    return is_sum and all(each in sums and len(each.users) == 1 for each in terms)


def _call_and_sum(calls: Any, num_sums: int) -> list[Tensor]:
    """Each call is a layer, its arguments, its keywords, and the number of its sum."""
    terms = _call_together(calls)
    if terms is None:
        terms = [(total, conv(*args, **kwargs)) for conv, args, kwargs, total in calls]
    queues: list[Any] = [deque() for _ in range(num_sums)]
    for total, term in terms:
        queues[total].append(term)
    for queue in queues:
        while len(queue) > 1:  # in PyG's order
            queue.append(torch.add(queue.popleft(), queue.popleft()))
    return [queue[0] for queue in queues]


def _call_together(calls: Any) -> list[tuple[int, Tensor]] | None:
    """A type of node is known by its tensor. A sum has a term for each of those that it is on."""
    xs: list[Tensor] = []
    outputs: dict[tuple[int, int], int] = {}
    relations = []
    for conv, (x, edges, *others), kwargs, total in calls:
        ends = x if isinstance(x, tuple) else (x, x)
        if len(ends) != 2 or any(each is not None for each in (*others, *kwargs.values())):
            return None
        source, target = _place_in(xs, ends[0]), _place_in(xs, ends[1])
        output = outputs.setdefault((total, target), len(outputs))
        relations.append(Relation(conv, source, target, edges, output))
    results = convolve_together(relations, dict(enumerate(xs)))
    return None if results is None else [(key[0], results[k]) for key, k in outputs.items()]


def _place_in(xs: list[Tensor], x: Tensor) -> int:
    for place, each in enumerate(xs):
        if each is x:
            return place
    xs.append(x)
    return len(xs) - 1
