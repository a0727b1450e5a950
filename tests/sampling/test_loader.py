"""The neighbour loader: what it draws, what a batch holds, and what layers make of it."""

import copy
import itertools
import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch_geometric.nn as pyg
from support.layers import on_our_kernels
from torch_geometric import EdgeIndex
from torch_geometric.data import Data, HeteroData
from torch_geometric.utils import trim_to_layer

import edgefuse as ef
from edgefuse import native
from edgefuse.sampling import NeighborLoader, kernels
from edgefuse.sampling.inputs.schedule import EvenSchedule, Schedule

NODES, EDGES, NAN = 90, 425, float("nan")


def graph(device="cpu"):
    """Directed, with a hub, duplicate edges, self-loops and nodes that no edge reaches."""
    torch.manual_seed(0)
    edge_index = torch.randint(NODES - 5, (2, 400))
    edge_index[1, :60] = 3
    edge_index = torch.cat([edge_index, edge_index[:, 50:70], torch.arange(5).expand(2, 5)], 1)
    return Data(
        x=torch.randn(NODES, 6),
        y=torch.randint(3, (NODES,)),
        edge_index=edge_index,
        edge_attr=torch.randn(edge_index.size(1), 2),
        train_mask=torch.rand(NODES) < 0.5,
    ).to(device)


def timed(time):
    return {"data": graph().update(Data(time=time)), "time_attr": "time"}


def weighted(value):
    data = graph().update(Data(weight=torch.full([EDGES], value)))
    return {"data": data, "weight_attr": "weight"}


def drawn(loader):
    return [(batch.n_id.tolist(), batch.e_id.tolist()) for batch in loader]


@pytest.mark.parametrize("fan_outs", [[3, 2, 4], [-1, 1], [2, 0, 2], [10**12]])
def test_a_batch_is_the_part_of_the_graph_that_it_claims(fan_outs, device):
    data = graph(device)
    data.names, data.title = [f"node {i}" for i in range(NODES)], "whole"
    seeds, degrees = (
        data.train_mask.nonzero().flatten(),
        data.edge_index[1].bincount(minlength=NODES),
    )
    loader = NeighborLoader(data, fan_outs, data.train_mask, batch_size=16, shuffle=True)
    batches = list(loader)
    assert len(batches) == len(loader)
    assert sorted(torch.cat([b.input_id for b in batches]).tolist()) == seeds.tolist()
    for batch in batches:
        assert batch.validate()
        assert torch.equal(batch.n_id[: batch.batch_size], batch.input_id)
        assert len(batch.n_id.unique()) == batch.num_nodes == sum(batch.num_sampled_nodes)
        assert len(batch.e_id.unique()) == batch.num_edges == sum(batch.num_sampled_edges)
        assert torch.equal(batch.n_id[batch.edge_index], data.edge_index[:, batch.e_id])
        for key in ("x", "y", "train_mask"):
            assert torch.equal(batch[key], data[key][batch.n_id])
        assert torch.equal(batch.edge_attr, data.edge_attr[batch.e_id])
        assert (batch.names[-1], batch.title) == (f"node {batch.n_id[-1]}", "whole")

        frontiers = torch.arange(batch.num_nodes, device=device).split(batch.num_sampled_nodes)
        hops = batch.edge_index[1].split(batch.num_sampled_edges)
        for fan_out, frontier, destinations in zip(fan_outs, frontiers, hops, strict=False):
            counts = degrees[batch.n_id[frontier]].clamp(max=10**12 if fan_out < 0 else fan_out)
            assert torch.equal(destinations, frontier.repeat_interleave(counts))


def test_the_seed_and_the_epoch_decide_the_batches(device):
    def loader(**keys):
        return NeighborLoader(data, [3, 2], batch_size=32, shuffle=True, **keys)

    data = graph(device)
    one = loader(seed=1)
    first, second = drawn(one), drawn(one)
    assert second != first != drawn(loader(seed=2))
    assert drawn(loader(seed=1, num_workers=2, pin_memory=True)) == first
    one.set_epoch(1)
    next(iter(one))  # an epoch that is broken off leaves nothing behind
    one.set_epoch(1)
    assert drawn(one) == second
    torch.manual_seed(5)
    unseeded = drawn(loader())
    torch.manual_seed(5)
    assert drawn(loader()) == unseeded != drawn(loader())


@pytest.mark.parametrize("library", [ef.nn, pyg], ids=["ours", "pyg"])
@pytest.mark.parametrize("name", ["SAGEConv", "GATv2Conv", "TransformerConv"])
def test_full_fan_out_gives_the_whole_graphs_outputs_and_gradients(library, name, device):
    data, seeds = graph(device), [3, 88, 40, 7, 3]
    convs = torch.nn.ModuleList(getattr(library, name)(6, 6) for _ in range(2)).to(device)
    (batch,) = NeighborLoader(data, [-1, -1], seeds, batch_size=5)

    def whole(x, edge_index):
        return convs[1](convs[0](x, edge_index).tanh(), edge_index).tanh()

    def with_gradients(out):
        return out, torch.autograd.grad(out.square().sum(), list(convs.parameters()))

    by_graphs, by_pyg, edge_index = batch.x, batch.x, batch.edge_index
    for index, (conv, layer) in enumerate(zip(convs, batch.layer_graphs(), strict=True)):
        edges = layer if library is ef.nn else batch.edge_index[:, : layer.num_edges]
        by_graphs = conv((by_graphs, by_graphs[: layer.num_dst]), edges).tanh()
        hops = batch.num_sampled_nodes, batch.num_sampled_edges
        by_pyg, edge_index, _ = trim_to_layer(index, *hops, by_pyg, edge_index)
        by_pyg = conv(by_pyg, edge_index).tanh()
    expected = with_gradients(whole(data.x, data.edge_index)[seeds])
    for out in (whole(batch.x, batch.edge_index)[:5], by_graphs, by_pyg[:5]):
        torch.testing.assert_close(with_gradients(out), expected, atol=2e-5, rtol=1e-4)


def test_our_layers_take_a_batch_and_do_not_optimize_it(device, monkeypatch):
    loader = NeighborLoader(graph(), [3, 2], batch_size=8)
    conv = ef.accelerate(ef.nn.SAGEConv(6, 2), optimize=True).to(device)
    monkeypatch.setattr(ef.Graph, "optimize", lambda *_: pytest.fail("optimized"))
    batch = next(iter(loader)).to(device)
    with on_our_kernels(device):
        conv(batch.x, batch.edge_index)
        first, last = batch.layer_graphs()
        assert len(conv((batch.x, batch.x[: first.num_dst]), first)) == last.num_src
    assert last.num_dst == 8


def test_an_edited_or_copied_batch_is_checked_again():
    (batch,) = NeighborLoader(graph(), [3, 2], [3, 4], batch_size=2)
    for twin in (batch.clone(), pickle.loads(pickle.dumps(batch))):
        assert list(map(repr, twin.layer_graphs())) == list(map(repr, batch.layer_graphs()))
    shorter = copy.copy(batch)
    shorter.edge_index = batch.edge_index[:, 1:]
    with pytest.raises(ValueError, match="hops are no longer known"):
        shorter.layer_graphs()
    batch.edge_index.numpy()[0, 0] = 1000
    with pytest.raises(ValueError, match="holds 1000"):
        batch.to("cpu").layer_graphs()
    with pytest.raises(ValueError, match="holds 1000"):
        ef.nn.SAGEConv(6, 2)(batch.x, batch.edge_index)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("pin_memory", [False, True])
@pytest.mark.parametrize("edges_on_host", [False, True])
def test_features_may_stay_in_a_mapped_file(edges_on_host, pin_memory, device, tmp_path):
    data = graph("cpu" if edges_on_host else device)
    x = data.x.to(device)
    np.save(tmp_path / "x.npy", x.cpu().numpy())
    data.x = np.load(tmp_path / "x.npy", mmap_mode="r")
    loader = NeighborLoader(data, [2, 2], batch_size=40, device=device, pin_memory=pin_memory)
    for batch in loader:
        assert torch.equal(batch.x, x[batch.n_id])
        assert batch.layer_graphs()[0].device == x.device
    assert torch.equal(loader.infer(lambda _, batch: batch.x * 2), x.cpu() * 4)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_by_layer_gives_the_whole_graphs_result(mode, device):
    data = graph(device)
    convs = [ef.nn.GATv2Conv(6, 5, edge_dim=2).to(device), pyg.GATConv(5, 3, edge_dim=2).to(device)]
    expected = data.x
    for conv in convs:
        expected = conv(expected, data.edge_index, data.edge_attr).relu()
    with mode():
        loader = NeighborLoader(data, [2, 2], data.train_mask, batch_size=32, shuffle=True)
        out = loader.infer(lambda i, b: convs[i](b.x, b.edge_index, b.edge_attr).relu())
    torch.testing.assert_close(out, expected)
    assert data.x.shape == (NODES, 6)
    with pytest.raises(ValueError, match="layer 0 gave 1 rows for 32 seed nodes"):
        loader.infer(lambda _, batch: batch.x[:1])


def test_other_forms_of_graphs_and_seeds(device):
    data = graph(device)
    expected = drawn(NeighborLoader(data, [2], [5, 3], seed=0))
    for edge_index in (data.edge_index.int(), EdgeIndex(data.edge_index)):
        other = Data(edge_index=edge_index, num_nodes=NODES)
        assert drawn(NeighborLoader(other, (2,), np.array([5, 3], "int32"), seed=0)) == expected
    assert drawn(NeighborLoader(data, [2], [])) == []
    sizes = NeighborLoader(
        data, [2], batch_size=40, drop_last=True, transform=lambda b: b.batch_size
    )
    assert list(sizes) == [40, 40]
    no_edges = Data(edge_index=data.edge_index[:, :0], num_nodes=2)
    assert drawn(NeighborLoader(no_edges, [2, -1])) == [([0], []), ([1], [])]


def test_without_kernels_the_cause_is_named(monkeypatch):
    monkeypatch.setattr(kernels, "kernels_on", lambda device: None)
    monkeypatch.setattr(native, "build_failure", lambda unit: unit.device == "cuda" and "no nvcc")
    with pytest.warns(UserWarning, match="samples on the CPU, which is slower: no nvcc"):
        assert kernels.sampling_device(torch.device("cuda", 0)).type == "cpu"
    monkeypatch.setattr(native, "build_failure", lambda unit: "no c++")
    with pytest.raises(native.BuildError, match=r"sampling needs .* prebuilt wheel: no c\+\+"):
        NeighborLoader(graph(), [2])


@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize("kind", [Schedule, EvenSchedule])
def test_ranks_get_equally_many_batches_and_each_node_once(kind, ranks):
    for count, size in itertools.product(range(ranks, 30), [1, 2, 4]):
        schedule = kind(count, size, ranks)
        batches = [schedule.batch(i, rank) for i in range(len(schedule)) for rank in range(ranks)]
        assert list(itertools.chain(*batches)) == list(range(count))
        assert all(1 <= len(batch) <= size + (ranks > 1) for batch in batches)
        assert kind is Schedule or max(map(len, batches)) <= len(batches[0]) + 1


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"num_neighbors": []}, "must list each hop's fan-out"),
        ({"num_neighbors": 10}, "must list each hop's fan-out"),
        ({"num_neighbors": [-2]}, "a fan-out is -2"),
        ({"num_neighbors": [2.5]}, "a fan-out must be an integer"),
        ({"batch_size": 0}, "batch_size is 0"),
        ({"input_nodes": [0, NODES]}, r"input_nodes holds 90, outside .* \[0, 89\]"),
        ({"input_nodes": [0.5]}, "input_nodes must be int32 or int64"),
        ({"input_nodes": torch.ones(NODES, 2, dtype=torch.bool)}, r"mask of shape \[90, 2\]"),
        ({"data": HeteroData()}, "input_nodes must be a node type"),
        ({"data": HeteroData(), "input_nodes": "user"}, "names the type 'user'"),
        ({"data": (graph(), graph())}, "Data or HeteroData, not tuple"),
        ({"data": Data(num_nodes=2)}, "data.edge_index must be a tensor"),
        ({"data": Data(torch.ones(2, 1), torch.tensor([[0], [2]]))}, "data.edge_index holds 2"),
        ({"data": Data(torch.ones(2, 1), torch.tensor([[0], [2]]), num_nodes=3)}, "x has 2 rows"),
        ({"data": Data(torch.eye(2).to_sparse_csr(), torch.tensor([[0], [1]]))}, "make it dense"),
        ({"distributed": True}, "init_process_group"),
        ({"distributed": True, "sampler": [0, 1]}, "cannot share out a sampler"),
        ({"sampler": [NODES]}, "the sampler's batch holds 90"),
        ({"input_id": torch.arange(3)}, "3 entries for 90 input nodes"),
        ({"data": Data(adj_t=torch.ones(2, 3).to_sparse())}, r"adj_t has shape \[2, 3\]"),
        ({"data": graph().update(Data(adj_t=torch.eye(NODES).to_sparse()))}, "different edges"),
        ({"subgraph_type": "whole"}, "subgraph_type is 'whole', but must be one of"),
        ({"temporal_strategy": "first"}, "temporal_strategy is 'first'"),
        ({"time_attr": "when"}, "'when' is an attribute of neither nodes nor edges"),
        ({"time_attr": "x"}, r"data.x has shape \[90, 6\], but there are 90 nodes"),
        (timed(torch.full([NODES], NAN)), "data.time holds NaN, at 0"),
        (timed(np.zeros(NODES, "datetime64[D]")), "data.time must hold integers or floats"),
        (timed(torch.ones(EDGES)), "input_time is needed"),
        (timed(torch.ones(NODES)) | {"input_time": [1]}, "there are 90 input nodes"),
        (timed(torch.ones(NODES)) | {"input_time": [NAN] * NODES}, "input_time holds NaN"),
        ({"input_time": torch.ones(NODES)}, "input_time needs a time_attr"),
        ({"weight_attr": "weight"}, "'weight' is not an attribute of edges"),
        ({"weight_attr": "y"}, "there are 425 edges"),
        (weighted(-1.0), "data.weight holds -1.0, but weights must be finite and not negative"),
        (weighted(float("inf")), "data.weight holds inf"),
        (weighted(NAN), "data.weight holds NaN"),
        (weighted(0.0), "data.weight is zero for all edges"),
        ({"replace": True, "num_neighbors": [2**31]}, "lower batch_size or num_neighbors"),
        ({"neighbor_sampler": object()}, "another of edgefuse's loaders"),
        ({"transform_sampler_output": lambda out: None}, "returned NoneType"),
        ({"transform_sampler_output": lambda out: replace(out, node=out.node - 1)}, "holds -1"),
        ({"cache_bytes": -1}, "cache_bytes is -1"),
        ({"batch_sise": 4}, "unexpected keyword argument 'batch_sise'"),
    ],
)
def test_a_mistake_is_named(keys, message):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        next(iter(NeighborLoader(**{"data": graph(), "num_neighbors": [2], **keys})))
