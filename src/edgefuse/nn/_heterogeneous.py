"""`HeteroConv` and `to_hetero` models, which have a layer for each relation."""

import copy
import itertools
import operator
from collections import deque
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, fx
from torch.fx.graph_module import _forward_from_src
from torch.nn import Module
from torch_geometric import nn as pyg
from torch_geometric.nn.conv import hetero_conv
from torch_geometric.nn.to_hetero_transformer import get_dict

from edgefuse.nn._patches import StockCode
from edgefuse.nn._relations import SHARING_LAYERS, Relation, convolve_together
from edgefuse.nn._scripting import swap_class_while_scripting

__all__ = ["HeteroConv"]


class HeteroConv(pyg.HeteroConv):
    _stock_code = StockCode(
        [(pyg.HeteroConv, "forward", pyg.HeteroConv), (hetero_conv, "group", hetero_conv)]
    )

    def forward(self, *args_dict: Any, **kwargs_dict: Any) -> dict[str, Tensor]:
        if len(args_dict) == 2 and not kwargs_dict and not self._stock_code.replaced():
            results = self._all_at_once(*args_dict)
            if results is not None:
                return results
        return super().forward(*args_dict, **kwargs_dict)

    def _all_at_once(self, xs: Any, edges: Any) -> dict[str, Tensor] | None:
        is_summed = self.aggr in ("sum", "mean")
        relations: list[Relation] = []
        arriving: dict[str, list[int]] = {}
        for key, conv in self.convs.items():
            if key in xs:
                return None
            if key in edges:
                numbers = arriving.setdefault(key[-1], [])
                numbers.append(list(arriving).index(key[-1]) if is_summed else len(relations))
                relations.append(Relation(conv, key[0], key[-1], edges[key], numbers[-1]))
        widened = []
        if self.aggr == "sum" and torch.is_autocast_enabled("cuda"):  # PyG's sum is then in fp32
            widened = [
                numbers[0]
                for name, numbers in arriving.items()
                if len(numbers) > 1 and getattr(xs.get(name), "is_cuda", False)
            ]
        outputs = convolve_together(relations, xs, widened)
        if outputs is None:
            return None
        results = {}
        for name, numbers in arriving.items():
            out = outputs[numbers[0]]
            if not is_summed:
                out = hetero_conv.group([outputs[k] for k in numbers], self.aggr)
            elif self.aggr == "mean" and len(numbers) > 1:
                out = out / len(numbers)
            results[name] = out
        return results


class HeteroModule(fx.GraphModule):
    """A `to_hetero` model whose `forward` runs each layer's relations together.

    Its `graph` and `code` stay as PyG wrote them, for pickles, TorchScript and other transforms.
    """

    _as_written: ClassVar[Any]

    def recompile(self) -> Any:
        written = super().recompile()
        kind = type(self)  # each `GraphModule` has a class of its own
        kind._as_written = kind.forward
        code = _with_shared_calls(self).python_code(root_module="self")
        kind.forward = _forward_from_src(code.src, code.globals)
        return written

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, super().__reduce__()

    def __prepare_scriptable__(self) -> Module:
        plain: Any = type(fx.GraphModule.__new__(fx.GraphModule))
        plain.forward = type(self)._as_written
        swap_class_while_scripting(self, plain)
        return self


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
    """The name of the dictionary of layers, if the node calls one with features and edges alone."""
    if node.op != "call_module" or len(node.args) < 2:
        return None
    if any(each is not None for each in (*node.args[2:], *node.kwargs.values())):
        return None
    ends, name = _ends(node), str(node.target)
    is_usual = len(ends) == 2 and all(isinstance(each, fx.Node) for each in (*ends, node.args[1]))
    is_ours = type(module.get_submodule(name)) in SHARING_LAYERS
    return name.rpartition(".")[0] if is_usual and is_ours else None


def _ends(call: fx.Node) -> Any:
    x = call.args[0]
    return x if isinstance(x, tuple) else (x, x)


def _share(graph: fx.Graph, calls: list[fx.Node]) -> None:
    if len(calls) < 2 or any(each in calls for call in calls for each in call.all_input_nodes):
        return
    sums, replaced, node = {call: [call] for call in calls}, list(calls), calls[-1].next
    while node.target is torch.add and not node.kwargs and _adds_up(node, sums):
        sums[node] = [call for each in node.all_input_nodes for call in sums.pop(each)]
        replaced.append(node)
        node = node.next
    output = {call: k for k, summed in enumerate(sums.values()) for call in summed}
    xs = list(dict.fromkeys(itertools.chain(*map(_ends, calls))))
    ends = [(*map(xs.index, _ends(call)), output[call]) for call in calls]
    with graph.inserting_before(calls[0]):
        convs = [graph.create_node("get_attr", call.target) for call in calls]
        edges = [call.args[1] for call in calls]
        shared = graph.call_function(_convolve, (convs, xs, edges, ends))
        for k, total in enumerate(sums):
            total.replace_all_uses_with(graph.call_function(operator.getitem, (shared, k)))
    for node in reversed(replaced):
        graph.erase_node(node)


def _adds_up(node: fx.Node, sums: dict[fx.Node, list[fx.Node]]) -> bool:
    """Whether it adds two sums at one destination, which nothing else reads."""
    terms = node.all_input_nodes
    if len(terms) != 2 or not all(each in sums and len(each.users) == 1 for each in terms):
        return False
    return len({_ends(sums[each][0])[1] for each in terms}) == 1


def _convolve(convs: Any, xs: Any, edges: Any, ends: Any) -> Sequence[Tensor]:
    """`ends` has the numbers of each relation's source, target and output."""
    relations = [
        Relation(conv, source, target, each, output)
        for conv, each, (source, target, output) in zip(convs, edges, ends, strict=True)
    ]
    outputs = convolve_together(relations, dict(enumerate(xs)))
    if outputs is not None:
        return outputs
    queues: list[Any] = [deque() for _ in {each.output for each in relations}]
    for conv, source, target, each, output in relations:
        queues[output].append(
            conv(xs[source] if source == target else (xs[source], xs[target]), each)
        )
    for queue in queues:
        while len(queue) > 1:  # in PyG's order
            queue.append(torch.add(queue.popleft(), queue.popleft()))
    return [queue[0] for queue in queues]
