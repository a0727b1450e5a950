"""The arguments of changing sizes that `capture` takes."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from support.graphs import random_edges
from support.replays import WIDTH, assert_padding_never_shows, molecules, replayed, vectors
from torch_geometric import nn as pyg
from torch_geometric.data import Data, HeteroData

import edgefuse as ef
from edgefuse.cuda_graphs.changing.capacities import MOST_CAPACITIES
from edgefuse.sampling import NeighborLoader

pytestmark = [
    pytest.mark.usefixtures("seeded"),
    pytest.mark.filterwarnings("ignore:edgefuse.accelerate has fused nothing"),
]


class Calling(torch.nn.Module):
    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.parts = function, torch.nn.ModuleList(modules)

    def forward(self, *args):
        return self.function(*args, *self.parts)


def test_typed_graphs(device):
    kinds = [("a", "to", "b"), ("b", "to", "a"), ("a", "to", "a")]

    def batch(seed):
        data, sizes = HeteroData(), {"a": 20 + 3 * seed, "b": 11 + seed}
        for kind, size in sizes.items():
            data[kind].x = torch.randn(size, WIDTH)
        for k, kind in enumerate(kinds):
            ends = sizes[kind[0]], sizes[kind[2]]
            data[kind].edge_index = random_edges(*ends, 50 + seed * (k + 2) + 30 * k, seed)
        return data.to(device)

    def loss(data, conv):
        return sum(x.square().mean() for x in conv(data.x_dict, data.edge_index_dict).values())

    for conv in (
        pyg.HeteroConv({kind: pyg.SAGEConv(WIDTH, WIDTH) for kind in kinds}),
        pyg.HGTConv(WIDTH, WIDTH, (["a", "b"], kinds), heads=2),
    ):
        own = Calling(loss, ef.accelerate(conv))
        assert_padding_never_shows(own, list(map(batch, range(7))), device, tolerance=1e-4)


def test_relations(device):
    conv = ef.accelerate(pyg.RGCNConv(WIDTH, WIDTH, 3))
    own = Calling(lambda b, conv: conv(b.x, b.edge_index, b.edge_type).square().mean(), conv)
    given = [molecules(seed, device, dtype=torch.float32) for seed in range(7)]
    assert_padding_never_shows(own, given, device, tolerance=1e-4)


@pytest.mark.parametrize("kind", [pyg.SAGEConv, pyg.GATv2Conv])
def test_our_loaders_batches_and_their_graphs(kind, device):
    def loss(batch, *convs):
        x = batch.x
        for conv, graph in zip(convs, batch.layer_graphs(), strict=True):
            x = conv((x, x[: graph.num_dst]), graph).tanh()
        return F.cross_entropy(x, batch.y[: batch.batch_size])

    edges = random_edges(900, 900, 9000, 0)
    data = Data(x=torch.randn(900, WIDTH), edge_index=edges, y=torch.randint(WIDTH, (900,)))
    loader = NeighborLoader(data.to(device), [4, 3], batch_size=16, shuffle=True, seed=0)
    own = Calling(loss, *(ef.accelerate(kind(WIDTH, WIDTH)) for _ in range(2)))
    given = list(itertools.islice(loader, 12))
    assert_padding_never_shows(own, given, device, tolerance=1e-4, most_runs=6)


def test_graphs(device):
    step = replayed(lambda graph, x: ef.aggregate(graph, x, "mean"), device)
    for n in range(10, 18):
        graph = ef.Graph.from_edge_index(random_edges(n, n, 3 * n, n).to(device), n)
        x = torch.randn(n, 3, device=device)
        torch.testing.assert_close(step(graph, x), ef.aggregate(graph, x, "mean"))
    assert len(step.runner.padded.traces) == 1


def test_a_count_that_is_zero_when_it_is_traced(device):
    def step(x, edge_index, seeds, others):
        own = x if len(x) == seeds else x[:seeds]
        graph = ef.Graph.from_edge_index(edge_index, (seeds + others, seeds))
        return ef.aggregate(graph, x) + own

    captured = replayed(step, device)
    for seeds, others in [(5, 2), (4, 4), (6, 3), (7, 0), (9, 0), (4, 2), (5, 1), (8, 3)]:
        edge_index = random_edges(seeds + others, seeds, 3 * seeds + 11, 0).to(device)
        given = torch.randn(seeds + others, 3, device=device), edge_index, seeds, others
        torch.testing.assert_close(captured(*given), step(*given))
    assert len(captured.runner.padded.traces) == 2


def test_containers_numbers_and_edits(device):
    def step(given, *, offset):
        given["x"][0].mul_(2)
        return {"sum": given["x"][0].sum() + offset, "sizes": [len(given["x"][0]), offset / 2]}

    captured = replayed(step, device)
    for k, x in enumerate(vectors(device, 5, 9, 7, 8, 30, 3)):
        copy = x.clone()
        torch.testing.assert_close(captured({"x": [x]}, offset=k), step({"x": [copy]}, offset=k))
        assert torch.equal(x, copy)
    assert len(captured.runner.padded.traces) == 1


def test_an_argument_gets_its_gradient(device):
    step = replayed(lambda x: x.square().mean().backward(), device)
    for x in vectors(device, 5, 9, 7, 8, 30, 3):
        step(x.requires_grad_())
        torch.testing.assert_close(x.grad, 2 * x.detach() / len(x))


def test_a_length_that_is_split_up(device):
    step = replayed(lambda x: x.view(-1, 7).sum(1), device)
    for x in vectors(device, 14, 35, 21, 28, 700, 49):
        torch.testing.assert_close(step(x), x.view(-1, 7).sum(1))
    assert len(step.runner.padded.traces) == 1


def test_no_rows_or_one(device):
    step = replayed(lambda x: (x.sum(), x * 2), device)
    for x in vectors(device, 5, 9, 7, 8, 0, 1, 0, 1, 1, 0, 4):
        torch.testing.assert_close(step(x), (x.sum(), x * 2))


def test_recordings_are_few_however_the_sizes_vary(device):
    step = replayed(torch.sum, device)
    lengths = (10 ** (2 + 3 * torch.rand(300))).long().tolist()
    for length in lengths:
        assert step(torch.ones(length, device=device)) == length
    assert 3 < len(step.runner.padded.recordings) <= MOST_CAPACITIES
    assert len(step.runner.padded.traces) == 1
