"""Typed, temporal and disjoint batches of nodes, and the other kinds of subgraph."""

import random

import pytest
import torch
import torch_geometric.nn as pyg
from support.sampled_graphs import (
    BOUGHT,
    BUYS,
    KNOWS,
    SIZES,
    assert_nodes_are_merged,
    check_batch,
    shop,
)
from torch.testing import assert_close
from torch_geometric.data import Data, HeteroData
from torch_geometric.sampler import NumNeighbors
from torch_geometric.transforms import ToSparseTensor
from torch_geometric.utils import subgraph, to_undirected, trim_to_layer

import edgefuse as ef
from edgefuse.sampling import NeighborLoader
from edgefuse.sampling.drawing import sampler


def random_case(case):
    rng = random.Random(case)
    timed = rng.choice([None, None, "node", "edge"])
    data, hops = shop(case, timed), rng.randint(1, 3)
    fan_outs = {each: rng.choices([-1, 0, 1, 2, 3], k=hops) for each in data.edge_types}
    seed_type = rng.choice(["user", "item"])
    keys = {
        "input_nodes": (seed_type, torch.randint(SIZES[seed_type], (7,))),
        "replace": rng.random() < 0.3,
        "disjoint": rng.random() < 0.3,
        "weight_attr": rng.choice([None, "weight"]),
        "temporal_strategy": rng.choice(["uniform", "last"]),
        "time_attr": timed and "time",
        "batch_size": 4,
        "seed": case,
    }
    if timed == "edge" or (timed and rng.random() < 0.5):
        keys["input_time"] = torch.randint(6, (7,))
    return data, fan_outs, keys


def contents(loader):
    return [batch.cpu().to_dict() for batch in loader]


@pytest.mark.parametrize("case", range(40))
def test_every_edge_exists_and_respects_time(case, device):
    data, fan_outs, keys = random_case(case)
    seed_type, seeds = keys["input_nodes"]
    for batch in NeighborLoader(data.clone().to(device), fan_outs, shuffle=True, **keys):
        own = batch.cpu()[seed_type]
        assert torch.equal(own.n_id[: own.batch_size], seeds[own.input_id])
        assert ("batch" in own) == bool(keys["disjoint"] or keys["time_attr"])
        now = None
        if "input_time" in keys:
            now = own.seed_time
            assert torch.equal(now, keys["input_time"][own.input_id])
        elif keys["time_attr"]:
            now = own.time[: own.batch_size]
        last = now is not None and keys["temporal_strategy"] == "last"
        check_batch(data, batch, fan_outs, now=now, replace=keys["replace"], last=last)
        assert_nodes_are_merged(batch)


@pytest.mark.parametrize("case", range(20))
def test_batches_depend_on_neither_the_device_nor_how_memory_is_sized(case, device, monkeypatch):
    data, fan_outs, keys = random_case(case)
    expected = contents(NeighborLoader(data, fan_outs, **keys))
    for limit in (-1, 2**23):
        monkeypatch.setitem(sampler.MOST_BOUNDED_EDGES, device, limit)
        loader = NeighborLoader(data.clone().to(device), fan_outs, **keys)
        assert_close(contents(loader), expected, rtol=0, atol=0)


@pytest.mark.sanitizer
@pytest.mark.parametrize(
    "keys",
    [{}, {"disjoint": True}, {"weight_attr": "weight"}, {"subgraph_type": "induced"}],
    ids=str,
)
def test_large_batches_depend_on_neither_threads_nor_workers(keys, device, monkeypatch):
    torch.manual_seed(0)
    edge_index = (torch.rand(2, 200_000) ** 2 * 20_000).long()
    data = Data(edge_index=edge_index, weight=torch.rand(200_000), num_nodes=20_000)

    def batches(data, threads, **more):
        torch.set_num_threads(threads)
        seeds = torch.arange(0, 20_000, 10)
        return contents(
            NeighborLoader(data, [9, 5], seeds, batch_size=1000, seed=0, **keys, **more)
        )

    threads = torch.get_num_threads()
    try:
        expected = batches(data, 1)
        assert_close(batches(data.to(device), 3, num_workers=2), expected, rtol=0, atol=0)
        monkeypatch.setitem(sampler.MOST_BOUNDED_EDGES, device, 2**23 if device == "cpu" else -1)
        assert_close(batches(data, 2), expected, rtol=0, atol=0)
    finally:
        torch.set_num_threads(threads)
    for batch in expected:
        assert torch.equal(batch["n_id"][batch["edge_index"]], edge_index[:, batch["e_id"]])
        nodes = batch["n_id"] + 20_000 * batch.get("batch", 0)
        assert len(nodes.unique()) == len(nodes)


@pytest.mark.parametrize("disjoint", [False, True])
def test_full_fan_out_gives_the_whole_typed_graphs_result(disjoint, device):
    data, seeds = shop().to(device), [3, 0, 13, 3]
    convs = [
        pyg.HeteroConv({each: ef.nn.SAGEConv(4, 4) for each in data.edge_types}).to(device)
        for _ in range(2)
    ]

    def whole(graph):
        x = convs[0](graph.x_dict, graph.edge_index_dict) | {"nobody": graph["nobody"].x}
        return convs[1](x, graph.edge_index_dict)["user"]

    (batch,) = NeighborLoader(data, [-1, -1], ("user", seeds), batch_size=4, disjoint=disjoint)
    assert_close(whole(batch)[:4], whole(data)[seeds])

    x = by_pyg = batch.x_dict
    edge_index, hops = (
        batch.edge_index_dict,
        (batch.num_sampled_nodes_dict, batch.num_sampled_edges_dict),
    )
    for index, (conv, graphs) in enumerate(zip(convs, batch.layer_graphs(), strict=True)):
        out = {"nobody": x["nobody"]}
        for (src, name, dst), graph in graphs.items():
            rows = conv.convs[src, name, dst]((x[src], x[dst][: graph.num_dst]), graph)
            out[dst] = out.get(dst, 0) + rows
        x = out
        by_pyg, edge_index, _ = trim_to_layer(index, *hops, by_pyg, edge_index)
        by_pyg = conv(by_pyg, edge_index) | {"nobody": x["nobody"]}
    assert_close(x["user"], whole(data)[seeds])
    assert_close(by_pyg["user"][:4], x["user"])


def test_full_fan_out_gives_the_result_of_the_graph_at_each_seeds_time(device):
    data = shop(timed="edge").to(device)
    data = Data(data["user"].x, data[KNOWS].edge_index, time=data[KNOWS].time)
    model, now = pyg.GraphSAGE(4, 4, 2).to(device), torch.arange(14) % 6
    (batch,) = NeighborLoader(data, [-1, -1], None, now, time_attr="time", batch_size=14)
    expected = [model(data.x, data.edge_index[:, data.time <= t])[i] for i, t in enumerate(now)]
    assert_close(model(batch.x, batch.edge_index)[:14], torch.stack(expected))


def test_times_beyond_the_precision_of_floats_stay_apart():
    data = Data(edge_index=torch.tensor([[1, 2], [0, 0]]), time=2**62 + torch.tensor([1, 1, 2]))
    data.num_nodes = 3
    assert next(iter(NeighborLoader(data, [-1], time_attr="time"))).n_id.tolist() == [0, 1]
    ever = torch.tensor([torch.inf, -torch.inf])
    loader = NeighborLoader(data, [-1], [0, 0], ever, time_attr="time")
    assert [batch.num_edges for batch in loader] == [2, 0]
    data.float_time = data.time.double()
    with pytest.raises(ValueError, match="input_time holds integers too large to compare"):
        NeighborLoader(data, [-1], input_time=data.time, time_attr="float_time")


@pytest.mark.parametrize("keys", [{"subgraph_type": "induced"}, {"directed": False}], ids=str)
def test_an_induced_subgraph_has_all_edges_among_its_nodes(keys, device):
    data = shop().to(device)
    for batch in NeighborLoader(data, [2, 1], "item", batch_size=2, **keys):
        for edge_type, whole in data.edge_items():
            ends = tuple(batch[end].n_id for end in edge_type[::2])
            inside = torch.isin(whole.edge_index[0], ends[0]) & torch.isin(
                whole.edge_index[1], ends[1]
            )
            store = batch[edge_type]
            assert sorted(store.e_id.tolist()) == inside.nonzero().flatten().tolist()
            found = torch.stack([ids[own] for ids, own in zip(ends, store.edge_index, strict=True)])
            assert torch.equal(found, whole.edge_index[:, store.e_id])
    with pytest.raises(ValueError, match="needs edges listed by hop"):
        batch.layer_graphs()


def test_an_induced_temporal_subgraph_has_no_later_edge(device):
    whole = shop(timed="edge")[KNOWS]
    data = Data(edge_index=whole.edge_index, time=whole.time, num_nodes=14).to(device)
    now = torch.arange(14) % 6
    keys = {"time_attr": "time", "subgraph_type": "induced", "batch_size": 14}
    (batch,) = NeighborLoader(data, [2, 2], None, now, **keys)
    for seed, time in enumerate(now.tolist()):
        nodes = batch.n_id[batch.batch == seed]
        inside = subgraph(nodes, data.edge_index, num_nodes=14, return_edge_mask=True)[2]
        found = batch.e_id[batch.batch[batch.edge_index[0]] == seed]
        assert sorted(found.tolist()) == (inside & (data.time <= time)).nonzero()[:, 0].tolist()


def test_a_bidirectional_subgraph_has_each_drawn_edge_both_ways(device):
    def both(data, seeds):
        kinds = ("directional", "bidirectional")
        keys = {"batch_size": 3, "seed": 0}
        return [
            next(iter(NeighborLoader(data, [2, 2], seeds, subgraph_type=kind, **keys)))
            for kind in kinds
        ]

    def pairs(*edge_indices):
        return set(map(tuple, torch.cat(edge_indices, dim=1).T.tolist()))

    data = shop().to(device)
    drawn, batch = both(Data(data["user"].x, data[KNOWS].edge_index), None)
    assert pairs(batch.edge_index) == pairs(to_undirected(drawn.edge_index))
    with pytest.warns(UserWarning, match="does not seem to have a reverse"):
        drawn, batch = both(data, "user")
    expected = pairs(drawn[BUYS].edge_index, drawn[BOUGHT].edge_index.flip(0))
    assert pairs(batch[BUYS].edge_index) == pairs(batch[BOUGHT].edge_index.flip(0)) == expected
    assert "edge_attr" not in batch[BUYS]  # as in PyG, since the added edges have none


def test_pygs_forms_of_typed_arguments():
    data = shop()
    data.title, data["user", "may_buy", "item"].edge_label_index = "shop", torch.zeros(2, 1).long()
    fan_outs = NumNeighbors({BOUGHT: [-1]}, default=[0])
    mask = torch.arange(14) % 5 == 0
    (batch,) = loader = NeighborLoader(data, fan_outs, ("user", mask), batch_size=9)
    assert isinstance(batch, HeteroData)
    assert (batch.title, batch["user"].input_id.tolist()) == ("shop", [0, 5, 10])
    assert batch.num_edges - 1 == batch[BOUGHT].num_edges == mask[data[BUYS].edge_index[0]].sum()
    twin = NeighborLoader(data, [9], "item", neighbor_sampler=loader.node_sampler)
    assert (len(twin), twin([0])[BUYS].e_id.tolist()) == (9, [])
    with pytest.raises(ValueError, match="Missing number of neighbors"):
        NeighborLoader(data, {BUYS: [1]}, "user")
    with pytest.raises(ValueError, match="one node type and no times"):
        loader.infer(lambda _, batch: batch.x)
    data["user"].time = torch.zeros(14)
    data[BUYS].time = torch.zeros(50)
    with pytest.raises(ValueError, match="both nodes and edges"):
        NeighborLoader(data, [1], "user", time_attr="time")


def test_typed_sparse_matrices(device):
    data = shop()
    del data["nobody"], data["nobody", "sees", "tag"]
    for store in data.edge_stores:
        del store.weight, store.edge_attr
    sparse = ToSparseTensor(layout=torch.sparse_csr)(data).to(device)
    (batch,) = NeighborLoader(sparse, [-1], ("item", [4, 2]), batch_size=2)
    expected = (sparse[BUYS].adj_t @ sparse["user"].x)[[4, 2]]
    assert_close((batch[BUYS].adj_t @ batch["user"].x)[:2], expected)


def test_transform_sampler_output_sees_and_edits_the_sample():
    def without_edges(out):
        assert out.metadata[0].tolist() == [0]
        out.row, out.col, out.edge = out.row[:0], out.col[:0], out.edge[:0]
        return out

    data = Data(torch.eye(2), torch.tensor([[1], [0]]), torch.ones(1, 3))
    (batch,) = NeighborLoader(data, [1], [0], transform_sampler_output=without_edges)
    assert (batch.n_id.tolist(), batch.edge_attr.shape) == ([0, 1], (0, 3))
