"""Sums on tensor cores in the `cuda` backend, and the windows that they read."""

import itertools

import pytest
import torch
from support import conformance
from support.conformance import CASES, Case, check
from support.graphs import KINDS, WINDOWED, Topology, communities, random_edges

import edgefuse as ef
from edgefuse.graph import windows
from edgefuse.ops.aggregate import gin_aggregate

gpu = pytest.mark.gpu
TOPOLOGIES = KINDS | WINDOWED
SUMS = [
    Case("aggregate", {"x": "SD"}, {}),
    Case("aggregate", {"x": "SHD"}, {"reduce": "mean"}),
    Case("aggregate", {"x": "SD"}, {"norm": "symmetric"}),
]


def edges_in(built):
    """As the PTX manual lays out the left operand of mma.m16n8k16, for the kernel's columns."""
    window_of = {
        tile: window for window, *tiles, _, _ in built.pieces.tolist() for tile in range(*tiles)
    }
    bits = built.tile_bitmaps.unsqueeze(2) >> torch.arange(64, device=built.pieces.device) & 1
    rows, sources = built.window_rows.view(-1, 64).tolist(), built.tile_sources.tolist()
    for tile, lane, bit in bits.nonzero().tolist():
        step, half, block, pair, lower = bit >> 5, bit >> 4 & 1, bit >> 2 & 3, bit >> 1 & 1, bit & 1
        column = 16 * step + 4 * (2 * pair + half) + lane % 4
        yield sources[tile][column], rows[window_of[tile]][16 * block + 8 * lower + lane // 4]


@pytest.mark.parametrize(
    "kind", [k for k in TOPOLOGIES if k not in ("no_nodes", "no_destinations")]
)
@pytest.mark.parametrize("at_a_time", [500, 2**23])
def test_windows_hold_each_visible_edge_once(kind, at_a_time, device, monkeypatch):
    monkeypatch.setattr(windows, "EDGES_AT_A_TIME", at_a_time)
    graph = TOPOLOGIES[kind].graph(device)
    ranks = torch.randperm(graph.num_dst, generator=torch.Generator().manual_seed(0))
    built = windows.build_windows(graph._rows(), ranks.int().to(device))
    edges, hidden = torch.stack(graph.endpoints(), 1), graph.hidden_edges()
    visible = edges if hidden is None else edges[~hidden]
    assert sorted(edges_in(built)) == sorted(map(tuple, visible.tolist()))
    assert built.window_rows[ranks].tolist() == list(range(graph.num_dst))

    pieces = built.pieces.tolist()
    assert {window for window, *_ in pieces} == set(range(-(-graph.num_dst // 64)))
    for index, (window, _, _, first, count) in enumerate(pieces):
        assert [i for i, each in enumerate(pieces) if each[0] == window] == [
            *range(first, first + count)
        ]
        assert (count > 1) == (index < built.num_split_pieces)


def test_copies_of_one_edge_do_not_count_as_shared_sources():
    distinct = torch.cartesian_prod(torch.arange(64), torch.arange(64)).T
    for edges, pays in [(distinct, True), (torch.zeros_like(distinct), False)]:
        graph = ef.Graph.from_edge_index(edges, 64)
        assert windows.build_windows(graph._rows(), None).pay_for(graph.num_edges) == pays


@gpu
@pytest.mark.parametrize("kind", TOPOLOGIES)
@pytest.mark.parametrize("dtype", conformance.COMPLETE["cuda"])
def test_sums_and_their_gradients(kind, dtype):
    with ef.use_backend("cuda", tiles=True):
        for case, shape in itertools.product(SUMS, [(1, 1), (3, 47), (4, 32)]):
            check(case, "cuda", "cuda", TOPOLOGIES[kind], *shape, dtype)


@gpu
@pytest.mark.sanitizer
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_split_windows_and_rows_with_gaps(dtype):
    def with_gaps(x):
        return torch.cat([x, x], 1)[:, : x.size(1)]

    with ef.use_backend("cuda", tiles=True):
        for case in SUMS:
            check(
                case, "cuda", "cuda", TOPOLOGIES["split_windows"], 1, 40, dtype, arrange=with_gaps
            )


@gpu
@pytest.mark.parametrize("name", ["max", "sum_weights", "sum_attr", "sum_relu"])
def test_other_messages_are_gathered(name):
    with ef.use_backend("cuda", tiles=True):
        check(CASES[name], "cuda", "cuda", KINDS["hubs"], 2, 16, torch.float32)


@gpu
def test_gin_adds_each_nodes_own_row():
    graph, x = KINDS["hubs"].graph("cuda"), torch.arange(30.0 * 40, device="cuda").view(30, 40)
    with ef.use_backend("cuda", tiles=True):
        out = gin_aggregate(graph, x, x.new_tensor([0.5]))
    assert torch.equal(out, ef.aggregate(graph, x, backend="torch_native") + 1.5 * x)


@gpu
@pytest.mark.sanitizer
@pytest.mark.parametrize("dtype", conformance.COMPLETE["cuda"])
def test_what_is_not_finite_follows_the_edges_alone(dtype):
    graph = TOPOLOGIES["split_windows"].graph("cuda")
    x = (torch.arange(3000 * 40, device="cuda") % 3).view(3000, 40).to(dtype)
    x[0, 3], x[1, 3], x[2, 17] = torch.inf, -torch.inf, torch.nan
    x[:, 30] = 0
    x[graph.endpoints()[0].max(), 30] = torch.finfo(dtype).max
    want = ef.aggregate(graph, x.double()).to(dtype)
    with ef.use_backend("cuda", tiles=True):
        torch.testing.assert_close(ef.aggregate(graph, x), want, rtol=0, atol=0, equal_nan=True)
    assert 0 < want[:, 17].isnan().sum() < 130


@gpu
@pytest.mark.parametrize("norm", [None, "symmetric"])
def test_fp32_is_as_exact_as_by_gathers(norm):
    """A tensor core rounds towards zero, which would show in long sums of one sign."""
    graph = communities(2048, 1024, 300, shuffle=False).graph("cuda")
    x = torch.rand(2048, 64, device="cuda", generator=torch.Generator("cuda").manual_seed(0))
    want = ef.aggregate(graph, x.double(), norm=norm)

    def error(tiles):
        with ef.use_backend("cuda", tiles=tiles):
            return (ef.aggregate(graph, x, norm=norm) - want).norm()

    assert error(True) <= 2 * error(False)


@gpu
def test_optimize_builds_them_where_rows_share_sources():
    dense = communities(2**14, 64, 30).graph("cuda")
    assert dense._windows() is None
    assert dense.optimize()._windows() is not None
    assert dense.reversed()._windows() is not None
    scattered = Topology(random_edges(2**15, 2**15, 2**19), 2**15, 2**15).graph("cuda")
    assert scattered.optimize()._windows() is None


@gpu
def test_a_capture_gathers_on_a_view_that_has_no_tiles_yet():
    graph = communities(2**14, 64, 30).graph("cuda").optimize().with_self_loops()
    x = (torch.arange(2**19, device="cuda") % 7).view(-1, 32).float()
    ef.aggregate(KINDS["hubs"].graph("cuda"), x[:30])  # loads the kernels
    with torch.cuda.graph(recording := torch.cuda.CUDAGraph()):
        out = ef.aggregate(graph, x)
    recording.replay()
    assert torch.equal(out, ef.aggregate(graph, x))
    assert graph._windows() is not None
