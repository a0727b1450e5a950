"""Layers and whole models on a partitioned graph, against the whole one."""

import copy
import itertools

import pytest
import torch
import torch.distributed as dist
from support.layers import EDGE_WIDTH, LAYERS, WIDTH, build
from support.partitions import NODES, Pair
from torch.func import functional_call
from torch_geometric import nn as pyg

import edgefuse as ef
from edgefuse.distributed import sum_gradients, sync_batch_norm

# A layer, its options, and the trailing shape of its per-edge input.
CASES = [
    *((name, {}, (WIDTH,) if name == "GINEConv" else None) for name in LAYERS),
    ("GCNConv", {"improved": True}, ()),
    ("GCNConv", {"out_channels": 2, "add_self_loops": False}, None),
    ("SAGEConv", {"aggr": "max", "project": True}, None),
    ("SimpleConv", {"aggr": "mean", "combine_root": "self_loop"}, None),
    ("GATConv", {"edge_dim": EDGE_WIDTH}, (EDGE_WIDTH,)),
    ("GATv2Conv", {"edge_dim": EDGE_WIDTH, "fill_value": "max"}, (EDGE_WIDTH,)),
    ("TransformerConv", {"edge_dim": EDGE_WIDTH, "beta": True}, (EDGE_WIDTH,)),
]


def check_layer(device, name, options, edge_shape):
    layer = build(ef.nn, name, **options).to(device)
    parameters = dict(layer.named_parameters())
    for layout in ("scattered", "a rank with no halo", "a rank with no nodes"):
        pair = Pair(layout, device)
        inputs = [pair.draw("node", WIDTH)]
        if edge_shape is not None:
            inputs.append(("edge", pair.draw("edge", *edge_shape)[1].abs()))

        def call(graph, x, *rest):
            per_edge, weights = rest[: edge_shape is not None], rest[edge_shape is not None :]
            weights = dict(zip(parameters, weights, strict=True))
            return functional_call(layer, weights, (x, graph, *per_edge))

        pair.assert_same(call, *inputs, *(("shared", p.detach()) for p in parameters.values()))


@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join([case[0], *case[1]]))
def test_layers(ranks, case):
    ranks.run(check_layer, ranks.device, *case)


def check_graph_norms(device):
    norms = [kind(WIDTH) for kind in (pyg.GraphNorm, pyg.LayerNorm, pyg.InstanceNorm)]
    norms += [pyg.PairNorm(), pyg.MeanSubtractionNorm(), pyg.GraphSizeNorm()]
    for whole, layout in itertools.product(norms, ("scattered", "a rank with no nodes")):
        pair, graphs = Pair(layout, device), torch.arange(NODES, device=device) % 3
        part = copy.deepcopy(sync_batch_norm(sync_batch_norm(copy.deepcopy(whole.to(device)))))
        parameters = dict(whole.named_parameters())

        def call(
            graph, x, *weights, pair=pair, graphs=graphs, norms=(whole, part), names=parameters
        ):
            norm, own = (norms[1], graph.nodes) if graph is pair.part else (norms[0], slice(None))
            weights = dict(zip(names, weights, strict=True))
            by_graph = functional_call(norm, weights, x, {"batch": graphs[own]})
            return functional_call(norm, weights, x) + by_graph

        shared = (("shared", p.detach()) for p in parameters.values())
        pair.assert_same(call, pair.draw("node", WIDTH), *shared)


def test_pygs_graph_norms_see_all_ranks_rows(ranks):
    ranks.run(check_graph_norms, ranks.device)


def check_gradients_that_some_ranks_lack(device):
    rank, size = dist.get_rank(), dist.get_world_size()
    weights = torch.nn.ParameterList(torch.ones(2, device=device) for _ in range(size + 1))
    weights.append(torch.nn.Parameter(torch.ones(1, device=device), requires_grad=False))
    (weights[rank].sum() * (rank + 1)).backward()  # equal sizes, so a mix-up would go unnoticed
    sum_gradients(weights)
    grads = [None if weight.grad is None else weight.grad.tolist() for weight in weights]
    assert grads == [*([other + 1] * 2 for other in range(size)), None, None]

    weights.zero_grad()
    if rank == 0:  # the others have no gradient at all
        weights[0].sum().backward()
    sum_gradients(weights)
    assert weights[0].grad.tolist() == [1, 1]
    assert all(weight.grad is None for weight in weights[1:])


def test_a_gradient_that_some_ranks_lack_is_summed_too(ranks):
    ranks.run(check_gradients_that_some_ranks_lack, ranks.device)


def check_training(device, layout):
    """The loop of docs/scaling.md. Rank 0 has no labelled node, unless it is the only one."""
    pair = Pair(layout, device)
    graph, x, y = pair.part, pair.draw("node", WIDTH)[1], torch.randint(3, (NODES,)).to(device)
    is_train = graph.gather(torch.full((graph.num_dst,), dist.get_rank(), device=device))
    is_train = is_train == is_train.max()
    model = pyg.GraphSAGE(WIDTH, 8, 3, 3, norm="batch_norm")
    model = ef.accelerate(model).to(device)

    def train(model, graph, own, is_part):
        optimizer, losses = torch.optim.SGD(model.parameters(), 0.1), []
        for _ in range(5):
            optimizer.zero_grad()
            out, wanted = model(x[own], graph)[is_train[own]], y[own][is_train[own]]
            loss = torch.nn.functional.cross_entropy(out, wanted, reduction="sum") / is_train.sum()
            loss.backward()
            losses.append(loss.detach())
            if is_part:
                sum_gradients(model)
                dist.all_reduce(losses[-1])
            optimizer.step()
        out = model.eval()(x[own], graph).detach()
        return losses, model.state_dict(), graph.gather(out) if is_part else out

    expected = train(copy.deepcopy(model), pair.whole, slice(None), is_part=False)
    actual = train(sync_batch_norm(model), graph, graph.nodes, is_part=True)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=2e-5)
    return [parameter.tolist() for parameter in model.parameters()]


@pytest.mark.parametrize("layout", ["ranges", "a rank with no nodes"])
def test_a_pyg_model_with_batch_norm_trains_as_in_one_process(ranks, layout):
    first, *others = ranks.run(check_training, ranks.device, layout)
    assert all(weights == first for weights in others)


def check_batch_norm(options, shape):
    pair = Pair("scattered", "cpu")
    plain = torch.nn.BatchNorm1d(4, **options)
    synced = sync_batch_norm(copy.deepcopy(plain))
    for _ in range(2):
        x = pair.draw("node", 4, *shape)[1] + 30
        pair.assert_same(lambda graph, x: (synced if graph is pair.part else plain)(x), ("node", x))
    torch.testing.assert_close(synced.state_dict(), plain.state_dict())


@pytest.mark.parametrize(
    ("options", "shape"),
    [({"momentum": None}, (3,)), ({"affine": False, "track_running_stats": False}, ())],
)
def test_batch_norm_options(two_ranks, options, shape):
    two_ranks.run(check_batch_norm, options, shape)


def check_refusals():
    graph = Pair("ranges", "cpu").part
    x = torch.ones(graph.num_dst, WIDTH)
    with pytest.raises(NotImplementedError, match=r"partitioned graph.*aggr='std'"):
        build(ef.nn, "SAGEConv", aggr="std")(x, graph)
    with pytest.raises(NotImplementedError, match="target_to_source"):
        build(ef.nn, "GCNConv", flow="target_to_source")(x, graph)
    with pytest.raises(TypeError, match=r"a PartitionedGraph is for .* of edgefuse\.nn$"):
        ef.accelerate(pyg.LEConv(WIDTH, WIDTH))(x, graph)


def test_what_would_go_to_pyg_is_refused(two_ranks):
    two_ranks.run(check_refusals)
