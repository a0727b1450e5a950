"""Layers for typed graphs give PyG's results."""

import copy
import functools
import pickle

import pytest
import torch
from support.typed_graphs import (
    EDGES,
    NODES,
    PLANNED,
    SIZES,
    WIDTH,
    agree,
    closed,
    gat,
    hetero_conv,
    heterogeneous,
    hgt,
    relational,
    results,
    sage,
    to_hetero,
    typed_case,
)
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves
from torch_geometric import nn as pyg

import edgefuse as ef
from edgefuse.nn._base import FusedLayer

pytestmark = [pytest.mark.usefixtures("seeded"), pytest.mark.slow]


@pytest.mark.parametrize("kind", [pyg.RGCNConv, pyg.FastRGCNConv])
@pytest.mark.parametrize(
    "options",
    [{}, {"num_bases": 2, "aggr": "sum"}, {"num_blocks": 2}, {"num_blocks": 8, "bias": False}],
    ids=str,
)
def test_rgcn(kind, options):
    agree(kind(WIDTH, WIDTH, 5, **options), relational())


@pytest.mark.parametrize("kind", [pyg.RGCNConv, pyg.FastRGCNConv])
def test_rgcn_with_other_inputs(kind):
    x, edge_index, edge_type = relational()
    agree(kind(NODES, 8, 5), (None, edge_index, edge_type))
    agree(kind(NODES, 8, 5, num_bases=2), (torch.randperm(NODES), edge_index, edge_type))
    agree(kind((WIDTH, 3), WIDTH, 5), ((x, torch.randn(NODES + 4, 3)), edge_index, edge_type))
    agree(kind(WIDTH, WIDTH, 1), relational(1))
    agree(kind(WIDTH, WIDTH, 5), (x, edge_index[:, :1], edge_type[:1]))


def test_rgcn_keeps_no_rows_and_lets_its_input_be_edited():
    theirs, arguments, kept = pyg.RGCNConv(WIDTH, WIDTH, 5, root_weight=False), relational(), []
    ours = ef.accelerate(copy.deepcopy(theirs.double()))

    def residual(layer, x, *edges):
        x = x.clone()
        return x.add_(layer(x, *edges))

    expected = results(theirs, arguments, functools.partial(residual, theirs))
    assert_close(results(ours, arguments, functools.partial(residual, ours))[1:], expected[1:])
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()), lambda x: x):
        ours(arguments[0].double(), *arguments[1:])
    assert sum(kept) <= NODES * WIDTH + ours.weight.numel()


def test_rgcn_leaves_out_edges_of_unknown_types_as_pyg_does():
    x, edge_index, edge_type = relational(9)
    layer = pyg.RGCNConv(WIDTH, WIDTH, 5, num_blocks=2)
    agree(layer, (x, edge_index, edge_type - 1), "PyG")
    agree(layer, (x, edge_index[:, :0], edge_type[:0]), "PyG")


def test_rgcn_with_a_maximum_or_a_hook_stays_with_pyg():
    agree(pyg.RGCNConv(WIDTH, WIDTH, 5, aggr="max"), relational(), "PyG")
    layer = pyg.RGCNConv(WIDTH, WIDTH, 5)
    layer.register_message_forward_hook(lambda _, __, out: out * 2)
    agree(layer, relational(), "PyG")


@pytest.mark.parametrize("options", [{}, {"num_bases": 2}, {"num_blocks": 2}], ids=str)
def test_rgat(options):
    agree(pyg.RGATConv(WIDTH, WIDTH, 5, heads=2, **options), relational())


@pytest.mark.parametrize("is_sorted", [False, True])
def test_hetero_linear(is_sorted):
    types = torch.randint(4, (EDGES,))
    layer = pyg.HeteroLinear(WIDTH, 24, 5, is_sorted)
    agree(layer, (torch.randn(EDGES, WIDTH), types.sort().values if is_sorted else types))


def test_hgt():
    xs, edges = heterogeneous()
    agree(hgt(edges), (xs, edges))
    for count in (1, 3):  # the others' priors get no gradient
        agree(hgt(edges), (xs, dict(list(edges.items())[1 : 1 + count])))


@pytest.mark.parametrize("widths", [8, 40, {"a": 8, "b": WIDTH, "c": 40, "empty": 8}], ids=str)
def test_hgt_with_other_widths(widths):
    xs, edges = heterogeneous()
    of = widths if isinstance(widths, dict) else dict.fromkeys(xs, widths)
    agree(hgt(edges, widths), ({name: torch.randn(len(xs[name]), of[name]) for name in xs}, edges))


def test_hgt_with_a_hook_lazy_widths_or_no_edges():
    xs, edges = heterogeneous()
    layer = hgt(edges)
    agree(layer, (dict(reversed(xs.items())), {key: each[:, :0] for key, each in edges.items()}))
    layer.out_lin.lins["a"].register_forward_hook(lambda _, __, out: out * 2)
    agree(layer, (xs, edges))
    del xs["empty"]  # PyG takes a lazy width from the first row
    edges = {key: each for key, each in edges.items() if "empty" not in key}
    lazy = ef.accelerate(pyg.HGTConv(-1, WIDTH, (list(xs), list(edges))))
    assert_close(lazy(xs, edges), pyg.HGTConv.forward(lazy, xs, edges))


def graph_conv():
    return pyg.GraphConv(WIDTH, WIDTH, bias=False)


SHARED = {
    "sage": [sage],
    "mixed": [sage, graph_conv, lambda: sage(aggr="max")],
    "gat": [gat],
    "gat of pairs": [lambda: gat((WIDTH, WIDTH), residual=True, negative_slope=0.5)],
    "gat's mean": [lambda: gat(concat=False, bias=False)],
}


@pytest.fixture
def own_calls(monkeypatch):
    """The layers that have been given a graph of their own."""
    calls, graph = [], FusedLayer._graph
    monkeypatch.setattr(FusedLayer, "_graph", lambda *args: calls.append(args[0]) or graph(*args))
    return calls


@pytest.mark.parametrize("aggr", ["sum", "mean", "max", "cat"])
@pytest.mark.parametrize("name", SHARED)
def test_hetero_conv(name, aggr, own_calls):
    xs, edges = heterogeneous(2)
    agree(hetero_conv(edges, *SHARED[name], aggr=aggr), (xs, dict(list(edges.items())[:0:-1])))
    assert not own_calls


def test_hetero_conv_with_a_width_for_each_type(own_calls):
    (xs, edges), widths = heterogeneous(), {"a": 3, "b": 7, "c": 3, "empty": 5}
    xs = {name: torch.randn(len(x), widths[name]) for name, x in xs.items()}
    layer = hetero_conv(edges, lambda: pyg.SAGEConv((-1, -1), 4))
    layer(xs, edges)
    agree(layer, (xs, edges))
    assert not own_calls


@pytest.mark.parametrize("other", [gat, lambda: sage(normalize=True)], ids=["gat", "normalized"])
def test_unlike_layers_run_one_by_one(other, own_calls):
    xs, edges = heterogeneous()
    agree(hetero_conv(edges, sage, other), (xs, edges))
    assert len(own_calls) == len(edges)


@pytest.mark.parametrize("aggr", ["sum", "mean", "mul"])
@pytest.mark.parametrize("make", [sage, graph_conv, gat])
def test_to_hetero(make, aggr, own_calls):
    arguments = closed(*heterogeneous(2))
    agree(to_hetero(*arguments, make, aggr), arguments)
    assert not own_calls


@pytest.mark.parametrize("has_attributes", [False, True])
def test_to_hetero_of_pygs_own_models(has_attributes, own_calls):
    xs, edges = heterogeneous()
    xs, edges = {name: xs[name] for name in "ab"}, dict(list(edges.items())[:3])
    model = pyg.GAT(WIDTH, 8, 2, add_self_loops=False, edge_dim=3)
    attributes = {key: torch.randn(each.shape[1], 3) for key, each in edges.items()}
    others = (None, attributes) if has_attributes else ()
    agree(pyg.to_hetero(model, (list(xs), list(edges))), (xs, edges, *others))
    assert len(own_calls) == (2 * len(edges) if has_attributes else 0)


def test_to_hetero_keeps_its_code_and_stays_shared_in_copies(own_calls):
    arguments = closed(*heterogeneous())
    theirs = to_hetero(*arguments)
    ours = ef.accelerate(ef.accelerate(copy.deepcopy(theirs)))
    assert ours.code == theirs.code
    for clone in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert_close(clone(*arguments), theirs(*arguments))
        assert list(clone.state_dict()) == list(theirs.state_dict())
    assert not own_calls


@pytest.mark.parametrize("name", ["sage", "gat", "to_hetero"])
def test_a_relations_hook_runs_and_a_bad_id_is_named(name):
    theirs, (xs, edges) = typed_case(name)
    conv = next(each for each in theirs.modules() if isinstance(each, pyg.MessagePassing))
    with conv.register_forward_hook(lambda _, __, out: out * 2):
        agree(theirs, (xs, edges))
    layer = ef.accelerate(theirs.float())
    layer(xs, edges)
    edges["a", "to0", "b"][0, 3] = SIZES["a"]
    with pytest.raises(ValueError, match=r"\[0, 8\]"):
        layer(xs, edges)


@pytest.mark.parametrize("name", ["hgt", "sage", "gat", "to_hetero"])
@pytest.mark.parametrize("used", ["a", "b"])
def test_what_only_unused_outputs_read_gets_no_gradient(name, used):
    theirs, arguments = typed_case(name)

    def of_one_output(layer):
        return results(layer, arguments, lambda *args: layer(*args)[used].relu_())[2]

    ours = ef.accelerate(copy.deepcopy(theirs.double()))
    expected = of_one_output(theirs)
    assert any(each is None for each in expected)
    assert_close(of_one_output(ours), expected)


@pytest.mark.parametrize("name", PLANNED)
def test_gradients_can_be_clipped_in_place(name):
    theirs, arguments = typed_case(name)
    ours = ef.accelerate(copy.deepcopy(theirs))
    for layer in (ours, theirs):
        sum(each.sin().sum() for each in tree_leaves(layer(*arguments))).backward()
        torch.nn.utils.clip_grad_norm_(layer.parameters(), 1.0)
    assert_close(*([each.grad for each in layer.parameters()] for layer in (ours, theirs)))
