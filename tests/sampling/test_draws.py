"""χ² tests of what a node draws: uniformly, with replacement, by weight and by time."""

import itertools
import math
from collections import Counter

import pytest
import torch
from scipy.stats import chisquare
from torch_geometric.data import Data

from edgefuse.sampling import LinkNeighborLoader, NeighborLoader

DRAWS = 20_000


def star(degree, device, **attributes):
    leaves = torch.arange(1, degree + 1)
    edge_index = torch.stack([leaves, leaves * 0])
    return Data(edge_index=edge_index, num_nodes=degree + 1, **attributes).to(device)


def picks(data, fan_out, draws=DRAWS, **keys):
    """The edges that each of many copies of the centre draws."""
    (batch,) = NeighborLoader(data, [fan_out], [0] * draws, batch_size=draws, seed=0, **keys)
    return batch.e_id.view(draws, -1).cpu()


def assert_follows(rows, chances):
    counts = Counter(map(tuple, rows.tolist()))
    chances = {outcome: chance for outcome, chance in chances.items() if chance}
    assert set(counts) == set(chances)
    expected = [chance / sum(chances.values()) * len(rows) for chance in chances.values()]
    assert chisquare([counts[outcome] for outcome in chances], expected).pvalue > 1e-3


def subsets(edges, size):
    return dict.fromkeys(itertools.combinations(edges, size), 1)


def subsets_by_weight(weights, size):
    """Each pick follows the weights of the edges that are left."""
    chances = Counter()
    for order in itertools.permutations(range(len(weights)), size):
        left = [
            math.fsum(w for e, w in enumerate(weights) if e not in order[:i]) for i in range(size)
        ]
        chances[tuple(sorted(order))] += math.prod(
            weights[edge] / total for edge, total in zip(order, left, strict=True)
        )
    return chances


@pytest.mark.parametrize(
    ("degree", "fan_out"), [(2, 1), (6, 3), (7, 5), (10, 9), (18, 17), (12, 2), (66, 65)]
)
def test_every_subset_of_neighbours_is_equally_likely(degree, fan_out, device):
    assert_follows(
        picks(star(degree, device), fan_out).sort().values, subsets(range(degree), fan_out)
    )


@pytest.mark.parametrize(("degree", "fan_out"), [(70, 65), (300, 100)])
def test_a_large_fan_out_draws_all_pairs_equally_often(degree, fan_out, device):
    rows = picks(star(degree, device), fan_out, 5000)
    taken = torch.zeros(len(rows), degree).scatter_(1, rows, 1)
    assert (taken.sum(1) == fan_out).all()
    chance = fan_out * (fan_out - 1) / (degree * (degree - 1))
    together = (taken.T @ taken)[torch.ones(degree, degree).triu(1).bool()]
    scores = (together - len(rows) * chance) / math.sqrt(len(rows) * chance * (1 - chance))
    assert scores.abs().max() < 5.5  # of at most 45,000 standard normal values
    first_two = {(a, b): 1 for a in range(5) for b in range(5)}
    first_two |= {(a, a): 1 - 5 / degree for a in range(5)}
    assert_follows(rows[:, :2] % 5, first_two)


def test_a_hub_is_sampled_uniformly_over_batches_and_epochs(device):
    loader = NeighborLoader(star(100_000, device), [40], [0] * 10, seed=0)
    edges = torch.cat([batch.e_id for _ in range(10) for batch in loader])
    assert chisquare((edges // 2000).bincount().tolist()).pvalue > 1e-3
    assert chisquare((edges % 50).bincount().tolist()).pvalue > 1e-3


@pytest.mark.parametrize(("degree", "fan_out"), [(5, 2), (2, 4)])
def test_draws_with_replacement_are_independent(degree, fan_out, device):
    sequences = dict.fromkeys(itertools.product(range(degree), repeat=fan_out), 1)
    assert_follows(picks(star(degree, device), fan_out, replace=True), sequences)


@pytest.mark.parametrize(
    "weights", [[1, 2, 3, 4, 10], [0, 5, 1, 0, 2, 2], [1e-300, 3e-300, 2e-300, 4e-300]], ids=str
)
@pytest.mark.parametrize("fan_out", [1, 2, 3])
def test_draws_follow_the_weights(weights, fan_out, device):
    data = star(len(weights), device, weight=torch.tensor(weights, dtype=torch.float64))
    rows = picks(data, fan_out, weight_attr="weight")
    assert_follows(rows.sort().values, subsets_by_weight(weights, fan_out))
    shares = [weight / max(weights) for weight in weights]
    pairs = {(a, b): p * q for a, p in enumerate(shares) for b, q in enumerate(shares)}
    assert_follows(picks(data, 2, weight_attr="weight", replace=True), pairs)


def test_light_edges_keep_their_proportions_beside_a_heavy_one(device):
    data = star(4, device, weight=torch.tensor([1e12, 1, 2, 0]))
    assert_follows(picks(data, 2, weight_attr="weight"), {(0, 1): 1, (0, 2): 2})


def test_edges_of_weight_zero_fill_up_what_is_left(device):
    data = star(4, device, weight=torch.tensor([0, 1, 0, 0]))
    assert_follows(picks(data, 2, weight_attr="weight"), {(0, 1): 1, (1, 2): 1, (1, 3): 1})


@pytest.mark.parametrize("level", ["node", "edge"])
@pytest.mark.parametrize("dtype", [torch.int32, torch.float32])
def test_temporal_draws_are_from_the_past_alone(level, dtype, device):
    times = torch.tensor([9, -3, 5, 7, 0, 4, 6, 2]).to(dtype)
    past, weights = [1, 2, 4, 5, 7], [9, 1, 2, 9, 3, 1, 9, 5]
    time = times if level == "edge" else torch.cat([times[:1], times])
    data = star(8, device, time=time, weight=torch.tensor(weights))

    def drawn(fan_out, now=5, **keys):
        now = torch.full([DRAWS], now)
        return picks(data, fan_out, time_attr="time", input_time=now, **keys).sort().values

    assert_follows(drawn(2), subsets(past, 2))
    assert_follows(drawn(2, 5.9), subsets(past, 2))
    assert drawn(4, -0.5).unique(dim=0).tolist() == [[1]]
    assert drawn(3, temporal_strategy="last").unique(dim=0).tolist() == [[2, 5, 7]]
    latest = drawn(2, temporal_strategy="last", replace=True)
    assert_follows(latest, {(2, 2): 1, (2, 5): 2, (5, 5): 1})
    by_then = [weight * (edge in past) for edge, weight in enumerate(weights)]
    assert_follows(drawn(2, weight_attr="weight"), subsets_by_weight(by_then, 2))


@pytest.mark.parametrize("weight_attr", [None, "weight"])
def test_a_node_draws_as_if_the_excluded_edges_were_not_there(weight_attr, device):
    weights = [4, 9, 1, 2, 9, 3, 9]
    data = star(7, device, weight=torch.tensor(weights))
    data.edge_index[0, [1, 4, 6]] = 2
    links = torch.tensor([[2], [0]]).expand(2, DRAWS)
    keys = {"disjoint": True, "exclude_label_edges": True, "weight_attr": weight_attr}
    (batch,) = LinkNeighborLoader(data, [2], links, batch_size=DRAWS, seed=0, **keys)
    left = [(edge not in (1, 4, 6)) * (w if weight_attr else 1) for edge, w in enumerate(weights)]
    assert_follows(batch.e_id.view(DRAWS, 2).sort().values, subsets_by_weight(left, 2))


@pytest.mark.parametrize("weights", [None, [1, 0, 2, 3, 1, 4]], ids=["uniform", "weighted"])
@pytest.mark.parametrize("now", [None, 3])
def test_negatives_are_drawn_from_the_nodes_that_exist(weights, now):
    data = star(5, "cpu", time=torch.tensor([0, 1, 5, 3, 2, 4]))
    keys = {} if now is None else {"time_attr": "time", "edge_label_time": [now]}
    negatives = {"mode": "triplet", "amount": DRAWS}
    negatives["dst_weight"] = weights and torch.tensor(weights)
    (batch,) = LinkNeighborLoader(data, [0], [[1], [0]], neg_sampling=negatives, seed=0, **keys)
    exists = [now is None or time <= now for time in data.time.tolist()]
    chances = {(node,): weight * exists[node] for node, weight in enumerate(weights or [1] * 6)}
    assert_follows(batch.n_id[batch.dst_neg_index].view(-1, 1), chances)
