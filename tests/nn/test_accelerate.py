"""`accelerate` on whole models, which then train as they did under PyG."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from support.layers import (
    LAYERS,
    WIDTH,
    assert_same,
    build,
    default_inputs,
    move,
    on_our_kernels,
    random_edges,
)
from torch_geometric import nn as pyg

import edgefuse as ef
from edgefuse.graph import cached_graph


class Stack(torch.nn.Module):
    """Two layers of one kind between linear maps."""

    def __init__(self, name):
        super().__init__()
        self.convs = torch.nn.ModuleList(build(pyg, name) for _ in range(2))
        width = self.convs[0](*default_inputs(name)).shape[1]
        self.linears = torch.nn.ModuleList(torch.nn.Linear(width, WIDTH) for _ in range(2))

    def forward(self, x, *edges):
        for conv, linear in zip(self.convs, self.linears, strict=True):
            x = linear(conv(x, *edges).tanh())
        return x


@pytest.mark.parametrize("name", LAYERS)
def test_follows_pygs_loss_curve_for_50_steps(name, device):
    theirs = Stack(name).to(device)
    ours = ef.accelerate(copy.deepcopy(theirs))
    inputs = [tensor.to(device) for tensor in default_inputs(name, nodes=60, edges=200)]
    labels = inputs[0].argmax(dim=1)

    def losses(model):
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
        curve = []
        for _ in range(50):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(*inputs), labels)
            loss.backward()
            optimizer.step()
            curve.append(loss.item())
        return curve

    expected = losses(theirs)
    with on_our_kernels(device):
        actual = losses(ours)
    assert expected[-1] < expected[0]
    assert actual == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("GCN", {"norm": "batch_norm"}),
        ("GraphSAGE", {"jk": "cat"}),
        ("GIN", {}),
        ("GAT", {"heads": 2}),
        ("GAT", {"heads": 2, "v2": True}),
    ],
)
def test_ready_made_models(name, options, device):
    model = getattr(pyg, name)(WIDTH, 8, num_layers=2, out_channels=3, **options).to(device)
    inputs = move(default_inputs("GCNConv"), device)
    expected, parameters, text = model(*inputs), list(model.parameters()), repr(model)

    assert ef.accelerate(model) is model
    with on_our_kernels(device):
        assert_same(model(*inputs), expected)
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert repr(model) == text
    assert ef.nn.fusion_report(model) == {"convs.0": "fused", "convs.1": "fused"}


def test_pyg_sequential():
    steps = [(pyg.GCNConv(WIDTH, 8), "x, edges -> x"), torch.nn.ReLU()]
    model = pyg.Sequential("x, edges", [*steps, (pyg.GATConv(8, 3), "x, edges -> x")])
    inputs = default_inputs("GCNConv")
    expected = model(*inputs)
    with on_our_kernels("cpu"):
        assert_same(ef.accelerate(model)(*inputs), expected)


class Lazy(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first = pyg.SAGEConv((-1, -1), 8)
        self.second = pyg.GATConv((-1, -1), 3, add_self_loops=False)

    def forward(self, x, edge_index):
        return self.second(self.first(x, edge_index).relu(), edge_index)


def hetero_inputs(device):
    torch.manual_seed(0)
    x = {"user": torch.randn(9, 4), "item": torch.randn(14, 5), "tag": torch.randn(0, 2)}
    none = torch.empty(2, 0, dtype=torch.long)
    edges = {
        ("user", "buys", "item"): random_edges(9, 14),
        ("item", "bought_by", "user"): random_edges(14, 9),
        ("tag", "marks", "item"): none,
        ("item", "marked_by", "tag"): none.clone(),
    }
    return [{key: value.to(device) for key, value in part.items()} for part in (x, edges)]


@pytest.mark.parametrize("order", ["before", "after"])
def test_to_hetero(order, device):
    x, edges = hetero_inputs(device)
    metadata = (list(x), list(edges))
    theirs = pyg.to_hetero(Lazy(), metadata).to(device)
    expected = theirs(x, edges)
    if order == "before":
        ours = pyg.to_hetero(ef.accelerate(Lazy()), metadata)
    else:
        ours = ef.accelerate(pyg.to_hetero(Lazy(), metadata))
    with on_our_kernels(device):
        ours.to(device)(x, edges)
        ours.load_state_dict(theirs.state_dict())
        assert_same(ours(x, edges), expected)
    assert list(ef.nn.fusion_report(ours).values()) == ["fused"] * 8


def test_hetero_conv(device):
    x, edges = hetero_inputs(device)
    model = pyg.HeteroConv({kind: pyg.GraphConv((-1, -1), 4) for kind in edges}).to(device)
    expected = model(x, edges)
    with on_our_kernels(device):
        assert_same(ef.accelerate(model)(x, edges), expected)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))], ids=["deepcopy", "pickle"]
)
def test_copies_stay_converted_and_load_back_into_pyg(name, clone):
    model, inputs = ef.accelerate(Stack(name)), default_inputs(name)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1)
    with on_our_kernels("cpu"):
        expected = model(*inputs)
        copied = clone(model)
        assert torch.equal(copied(*inputs), expected)
    plain = Stack(name)
    plain.load_state_dict(copied.state_dict())
    assert_same(plain(*inputs), expected)


def test_a_pinned_graph_is_copied_with_its_layer():
    layer = build(ef.nn, "GCNConv", cached=True)
    x, edges = default_inputs("GCNConv")
    expected = layer(x, edges)
    for copied in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert torch.equal(copied(x, random_edges(seed=5)), expected)


class Custom(pyg.GCNConv):
    pass


def test_report_says_what_was_converted_and_what_was_left():
    model = torch.nn.ModuleDict(
        {
            "gcn": pyg.GCNConv(2, 2),
            "std": pyg.SAGEConv(2, 2, aggr="std"),
            "custom": Custom(2, 2),
            "cheb": pyg.ChebConv(2, 2, K=2),
            "linear": torch.nn.Linear(2, 2),
        }
    )
    assert ef.nn.fusion_report(model)["gcn"] == "PyG: not converted; call edgefuse.accelerate"
    assert ef.nn.fusion_report(ef.accelerate(ef.accelerate(model))) == {
        "gcn": "fused",
        "std": "PyG: aggr='std' has no fused kernel in this layer",
        "custom": "PyG: not called yet",
        "cheb": "PyG: not called yet",
    }
    assert isinstance(model["custom"], Custom)
    assert not isinstance(model["custom"], ef.nn.GCNConv)


def test_needs_a_module():
    with pytest.raises(TypeError, match=r"torch\.nn\.Module or a function, got list"):
        ef.accelerate([pyg.GCNConv(2, 2)])
    with pytest.raises(TypeError, match=r"pass an instance, as in GCNConv\(\.\.\.\)"):
        ef.accelerate(pyg.GCNConv)


def test_the_report_of_a_compiled_model_does_not_claim_pyg():
    layer = ef.accelerate(pyg.LEConv(2, 2))
    compiled = torch.compile(layer, backend="eager")
    assert ef.fusion_report(compiled)["_orig_mod"].startswith("unknown: a compiled call")
    layer(torch.ones(3, 2), torch.tensor([[0, 1], [1, 2]]))
    assert ef.fusion_report(compiled) == {"_orig_mod": "fused"}


def test_a_layer_of_the_compiler_says_what_to_pass_for_a_graph():
    layer, x = ef.accelerate(pyg.LEConv(2, 2)), torch.randn(3, 2)
    edges = torch.tensor([[0, 1], [1, 2]])
    graph = ef.Graph.from_edge_index(edges, 3)
    with pytest.raises(TypeError, match=r"LEConv takes an edge_index.*torch\.stack\(graph\.endp"):
        layer(x, graph)
    torch.testing.assert_close(layer(x, torch.stack(graph.endpoints())), layer(x, edges))


@pytest.mark.parametrize("optimize", [False, True])
def test_accelerate_can_optimize_the_graphs_that_last(optimize, device):
    layer = ef.accelerate(pyg.GCNConv(3, 4), optimize=optimize).to(device)
    x, edges = torch.randn(5, 3, device=device), torch.tensor([[0, 1, 4], [1, 2, 2]], device=device)
    out = layer(x, edges)
    assert cached_graph(edges, 5, 5)._store.is_optimized == optimize
    torch.testing.assert_close(out, pyg.GCNConv.forward(layer, x, edges))

    passing = ef.Graph.from_edge_index(edges, 5)
    passing._store.is_short_lived = True
    layer(x, passing)
    assert not passing._store.is_optimized
