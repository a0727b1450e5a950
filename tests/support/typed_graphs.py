"""Small typed graphs, layers for them, and their comparison with PyG."""

import copy
import warnings

import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map_only
from torch_geometric import nn as pyg

import edgefuse as ef

NODES, EDGES, WIDTH = 17, 300, 32
SIZES = {"a": 9, "b": 14, "c": 1, "empty": 0}


def relational(relations=5, scale=1):
    """The last relation has no edge."""
    nodes, edges = NODES * scale, EDGES * scale
    edge_type = torch.randint(max(relations - 1, 1), (edges,))
    return torch.randn(nodes, WIDTH), torch.randint(nodes - 1, (2, edges)), edge_type


def heterogeneous(copies=1, scale=1):
    """Nothing arrives at "c"."""
    ends = [("a", "b"), ("b", "a"), ("a", "a"), ("c", "b"), ("empty", "a"), ("b", "empty")]
    sizes, edges = {name: size * scale for name, size in SIZES.items()}, {}
    for copy_ in range(copies):
        for source, target in ends:
            count = 0 if "empty" in (source, target) else 40 * scale
            ids = [torch.randint(max(sizes[name], 1), (count,)) for name in (source, target)]
            edges[source, f"to{copy_}", target] = torch.stack(ids)
    return {name: torch.randn(size, WIDTH) for name, size in sizes.items()}, edges


def closed(xs, edges):
    """Without "c", since `to_hetero` needs an output for each type."""
    edges = {key: each for key, each in edges.items() if key[0] != "c"}
    return {name: x for name, x in xs.items() if name != "c"}, edges


def randomized(layer):
    """Biases, priors and gates start out as constants, which would hide a mix-up."""
    for name, parameter in layer.named_parameters():
        if any(word in name for word in ("bias", "p_rel", "skip")):
            torch.nn.init.normal_(parameter)
    return layer


def hgt(edges, in_channels=WIDTH):
    return randomized(pyg.HGTConv(in_channels, WIDTH, (list(SIZES), list(edges)), heads=2))


def sage(**options):
    return pyg.SAGEConv(WIDTH, WIDTH, **options)


def gat(channels=WIDTH, **options):
    return randomized(pyg.GATConv(channels, WIDTH // 2, 2, add_self_loops=False, **options))


def hetero_conv(edges, *makers, aggr="sum"):
    convs = {key: makers[k % len(makers)]() for k, key in enumerate(edges)}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that nothing arrives at "c"
        return pyg.HeteroConv(convs, aggr)


class TwoLayers(torch.nn.Module):
    def __init__(self, make):
        super().__init__()
        self.convs = torch.nn.ModuleList([make(), make()])

    def forward(self, x, edge_index):
        return self.convs[1](self.convs[0](x, edge_index).tanh(), edge_index)


def to_hetero(xs, edges, make=sage, aggr="sum"):
    return randomized(pyg.to_hetero(TwoLayers(make), (list(xs), list(edges)), aggr))


def typed_case(name, copies=1, scale=1):
    """A layer of PyG's, and its arguments."""
    if name in ("rgcn", "fast", "rgat"):
        kind = {"rgcn": pyg.RGCNConv, "fast": pyg.FastRGCNConv, "rgat": pyg.RGATConv}[name]
        return kind(WIDTH, WIDTH, 5 * copies), relational(5 * copies, scale)
    xs, edges = heterogeneous(copies, scale)
    if name == "to_hetero":
        return to_hetero(*closed(xs, edges)), closed(xs, edges)
    layer = hgt(edges) if name == "hgt" else hetero_conv(edges, {"sage": sage, "gat": gat}[name])
    return layer, (xs, edges)


PLANNED = ["rgcn", "hgt", "sage", "gat", "to_hetero"]
"""The cases that keep a plan for their edges."""


def results(layer, arguments, call=None, dtype=torch.float64):
    """The output, its gradients, and the gradient of their size."""

    def leaf(tensor):
        return tensor.to(dtype).requires_grad_() if tensor.is_floating_point() else tensor

    arguments = tree_map_only(torch.Tensor, leaf, arguments)
    leaves = [each for each in tree_leaves(arguments) if getattr(each, "requires_grad", False)]
    out, leaves = (layer if call is None else call)(*arguments), [*leaves, *layer.parameters()]
    loss = sum(each.sin().sum() for each in tree_leaves(out))
    grads = torch.autograd.grad(loss, leaves, allow_unused=True, retain_graph=True)
    if call is not None:
        return list(out) if isinstance(out, dict) else None, out, grads
    again = torch.autograd.grad(loss, leaves, allow_unused=True, create_graph=True)
    size = sum(each.square().sum() for each in again if each is not None)
    second = torch.autograd.grad(size, leaves, allow_unused=True, materialize_grads=True)
    return list(out) if isinstance(out, dict) else None, out, grads, second


def agree(theirs, arguments, state="fused"):
    theirs = theirs.double()
    ours = ef.accelerate(copy.deepcopy(theirs))
    (keys, *actual), (their_keys, *expected) = results(ours, arguments), results(theirs, arguments)
    assert_close(actual, expected)
    assert (keys, list(ours.state_dict())) == (their_keys, list(theirs.state_dict()))
    assert all(each.startswith(state) for each in ef.nn.fusion_report(ours).values())
