"""What `optimize()` finds, and the plans and launches that follow from it."""

import itertools

import pytest
import torch
from support.graphs import KINDS, communities

import edgefuse as ef
from edgefuse.backends.fused import settings
from edgefuse.graph.locality import Locality, cluster_ranks, measure_locality
from edgefuse.graph.rows import into_spans

ITEM_COST = LENGTH_STEP = 4  # as in csrc/common/spans.h


def both_directions(graph):
    return graph._rows(), graph.reversed()._rows()


@pytest.mark.sanitizer
@pytest.mark.parametrize("kind", KINDS)
def test_an_order_holds_every_node_once_and_is_the_same_every_time(kind, device):
    graph = KINDS[kind].graph(device)
    ranks = cluster_ranks(*both_directions(graph))
    if graph.num_src != graph.num_dst or not graph.num_edges:
        assert ranks is None
    else:
        assert sorted(ranks.tolist()) == list(range(graph.num_dst))
        assert torch.equal(ranks, cluster_ranks(*both_directions(graph)))


@pytest.mark.parametrize("kind", ["star", "path", "loops_only", "one_edge_repeated"])
def test_an_order_of_a_degenerate_graph(kind, device):
    ids = torch.arange(5000, device=device)
    zeros = torch.zeros_like(ids)
    src, dst = {
        "star": (ids, zeros),
        "path": (ids[:-1], ids[1:]),
        "loops_only": (ids, ids),
        "one_edge_repeated": (zeros, zeros + 1),
    }[kind]
    ranks = cluster_ranks(*both_directions(ef.Graph.from_edge_index(torch.stack([src, dst]), 5000)))
    assert torch.equal(ranks.sort().values, ids.int())


def test_shuffled_communities_are_found_again(device):
    ordered, shuffled = (
        measure_locality(*both_directions(communities(4096, 128, 24, shuffle).graph(device)))
        for shuffle in (False, True)
    )
    assert ordered.ranks is None
    assert shuffled.ranks is not None
    assert shuffled.reuse > 0.5 * ordered.reuse > 8


def test_reuse_counts_edges_for_each_distinct_source_of_a_window(device):
    # Every one of 256 rows reads the same three sources, and the graph is not square.
    dst = torch.arange(256, device=device).repeat_interleave(3)
    graph = ef.Graph.from_edge_index(torch.stack([torch.arange(768).to(dst) % 3, dst]), (3, 256))
    assert measure_locality(*both_directions(graph)) == Locality(None, 128)


def test_a_sample_gives_about_the_reuse_of_the_whole(device, monkeypatch):
    rows = both_directions(communities(8192, 512, 24).graph(device))
    whole = measure_locality(*rows)
    monkeypatch.setattr("edgefuse.graph.locality.MEASURED_EDGES", 2**15)
    assert measure_locality(*rows)[1:] == pytest.approx(whole[1:], rel=0.05)


@pytest.mark.parametrize("num_spans", [1, 7, 1000])
@pytest.mark.parametrize("kind", ["hubs", "added_loops", "bipartite", "no_edges"])
def test_spans_hold_every_item_once_in_order_and_in_balance(kind, num_spans, device):
    graph = KINDS[kind].graph(device)
    rows, ranks = graph._rows(8), torch.arange(graph.num_dst, device=device).flip(0)
    items, spans = into_spans(rows, ranks, num_spans)
    items, spans = items.view(-1, 4).tolist(), spans.tolist()

    planned = [item for item in rows.arrays[0].view(-1, 4).tolist() if item[0] >= 0]
    assert (spans[0], len(spans)) == (0, num_spans + 1)
    assert sorted(items[: spans[-1]]) == sorted(planned)
    steps = [-(-(end - begin) // LENGTH_STEP) for _, begin, end, _ in items[: spans[-1]]]
    fair_share = (sum(steps) * LENGTH_STEP + len(steps) * ITEM_COST) / num_spans
    largest, lowest_row = max(steps) * LENGTH_STEP + ITEM_COST, graph.num_dst
    for begin, end in itertools.pairwise(spans):
        own = steps[begin:end]
        assert own == sorted(own, reverse=True)
        assert sum(own) * LENGTH_STEP + len(own) * ITEM_COST < fair_share + largest
        if own:
            assert max(item[0] for item in items[begin:end]) <= lowest_row
            lowest_row = min(item[0] for item in items[begin:end])


def test_other_chunk_sizes_share_the_sorted_edges(device):
    graph = KINDS["hubs"].graph(device)
    assert graph._rows(16).plan.chunk == 16
    assert graph._rows(16).arrays[2] is graph._rows().arrays[2]


class Sizes:
    """As much of a graph as the rules may look at."""

    device = torch.device("cuda")

    def __init__(self, num_nodes, degree):
        self.num_src = self.num_dst = num_nodes
        self.num_edges = num_nodes * degree


REORDERED, IN_ORDER = Locality(torch.zeros(1), 3.0), Locality(None, 20.0)


@pytest.mark.parametrize(
    ("sizes", "locality", "schedule", "strip"),
    [
        (Sizes(20_000, 10), None, "strided", 1024),
        (Sizes(20_000, 10), REORDERED._replace(reuse=1.2), "strided", 1024),
        (Sizes(20_000, 10), REORDERED, "clustered", 256),
        (Sizes(300_000, 10), REORDERED, "clustered", 1024),
        (Sizes(300_000, 10), IN_ORDER, "strided", 1024),
        (Sizes(20_000, 10), IN_ORDER, "strided", 1024),
        (Sizes(20_000, 100), IN_ORDER, "spans", 256),
        (Sizes(300_000, 100), IN_ORDER, "strided", 1024),
        (Sizes(300_000, 100), None, "strided", 128),  # only a strip of the rows fits in L2
        (Sizes(3_000_000, 100), None, "strided", 1024),  # and here not even that
    ],
)
def test_the_rules(sizes, locality, schedule, strip, monkeypatch):
    monkeypatch.setattr(settings, "sm_count", lambda _: 132)
    like = torch.empty(0, 128)
    launch = settings.choose_launch(sizes, settings.pass_of("sum", False, like), like, locality, {})
    assert (launch.schedule, launch.strip_bytes) == (schedule, strip)
    chosen = {"schedule": "spans", "strip_bytes": 512}
    launch = settings.choose_launch(
        sizes, settings.pass_of("dot", True, like), like, locality, chosen
    )
    assert (launch.schedule, launch.strip_bytes) == ("spans", 512)
    assert launch.num_spans >= 132


def test_the_gradient_of_max_in_halves_counts_its_wider_argmax(monkeypatch):
    monkeypatch.setattr(settings, "sm_count", lambda _: 132)
    like = torch.empty(0, 128, dtype=torch.bfloat16)

    def launch(sizes, locality, is_backward):
        kernel = settings.pass_of("max", is_backward, like)
        return settings.choose_launch(sizes, kernel, like, locality, {})

    assert [launch(Sizes(90_000, 10), None, back).strip_bytes for back in (0, 1)] == [1024, 128]
    assert [launch(Sizes(68_000, 10), REORDERED, back).num_spans for back in (0, 1)] == [132, 264]


@pytest.mark.parametrize(
    ("op", "width", "dtype", "edges_a_column", "takes"),
    [
        ("sum", 4, torch.float32, 6, True),
        ("max", 32, torch.bfloat16, 20, False),
        ("dot", 32, torch.bfloat16, 8, True),
        ("dot", 32, torch.bfloat16, 6, False),
        ("dot", 16, torch.float16, 20, False),
        ("dot", 32, torch.float32, 20, False),
        ("gatv2", 32, torch.bfloat16, 20, False),
    ],
)
def test_which_passes_take_tiles(op, width, dtype, edges_a_column, takes):
    like = torch.empty(0, 4, width, dtype=dtype)
    gains = settings.gains_from_tiles(op, like, edges_a_column)
    assert (settings.can_take_tiles(op, like) and gains) == takes


def test_views_and_moved_copies_stay_optimized(device):
    graph = KINDS["hubs"].graph("cpu").optimize()
    assert graph.to(device)._store.is_optimized
    assert not KINDS["hubs"].graph("cpu")._store.is_optimized
    assert graph.reversed().with_self_loops()._store.is_optimized


@pytest.mark.gpu
def test_optimize_bounds_the_longest_row_of_each_view():
    graph = ef.Graph.from_edge_index(torch.tensor([[0, 1, 2, 2], [3, 3, 3, 2]]).cuda(), 4)
    assert graph._longest_row() == 4
    graph.reversed().optimize()
    views = (graph, graph.reversed(), graph.with_self_loops())
    assert [view._longest_row() for view in views] == [3, 2, 4]


@pytest.mark.gpu
@pytest.mark.parametrize("turned", [False, True])
def test_a_generated_pass_merges_hubs_in_the_one_direction_that_has_them(turned):
    def layer(x, edge_index):
        return torch.zeros_like(x).index_add(
            0, edge_index[1], x[edge_index[0]].sin() * x[edge_index[1]]
        )

    leaves = torch.arange(500, device="cuda")
    edge_index = torch.stack([leaves, leaves % 3][:: -1 if turned else 1])
    x = torch.linspace(0, 1, 4000, device="cuda").view(500, 8).requires_grad_()
    got, want = ef.accelerate(layer, optimize=True)(x, edge_index), layer(x, edge_index)
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), x) for each in (got, want)))
