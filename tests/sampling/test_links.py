"""The link loader: its negatives, its fields, and the edges that it keeps out of a batch."""

import inspect
import math
import pickle
import random

import pytest
import torch
import torch.nn.functional as F
from support.sampled_graphs import BOUGHT, BUYS, KNOWS, SIZES, check_batch, shop
from torch.testing import assert_close
from torch_geometric import loader as pyg_loader
from torch_geometric import seed_everything
from torch_geometric.data import Data
from torch_geometric.datasets import Planetoid
from torch_geometric.sampler import NegativeSampling
from torch_geometric.transforms import NormalizeFeatures, RandomLinkSplit

import edgefuse as ef
from edgefuse.sampling import LinkNeighborLoader

NEGATIVES = [None, ("binary", 1), ("binary", 0.4), ("binary", 2.5), ("triplet", 1), ("triplet", 3)]


def friends(**attributes):
    data = shop()
    return Data(data["user"].x, data[KNOWS].edge_index, **attributes)


def links_of(batch, link_type):
    """The ends of all links, positive ones first, as columns of the batch's nodes."""
    if "edge_label_index" in batch[link_type]:
        return batch[link_type].edge_label_index
    sources, dst = batch[link_type[0]].src_index, batch[link_type[2]]
    others = torch.cat([dst.dst_pos_index[None], dst.dst_neg_index.view(len(sources), -1).T])
    return torch.stack([sources.expand_as(others), others]).flatten(1)


@pytest.mark.parametrize("case", range(48))
def test_a_batch_holds_its_links_and_gives_none_away(case, device):
    rng = random.Random(case)
    timed, link_type = rng.choice([None, None, "node", "edge"]), rng.choice([BUYS, BOUGHT, KNOWS])
    data, negatives = shop(case, timed), NEGATIVES[case % len(NEGATIVES)]
    links, (src, _, dst) = data[link_type].edge_index[:, :9], link_type
    times = data[link_type].time[:9] if timed == "edge" else torch.randint(6, (9,))
    fan_outs = {each: rng.choices([-1, 1, 2], k=2) for each in data.edge_types}
    excludes, last = rng.random() < 0.7, bool(timed) and rng.random() < 0.5
    loader = LinkNeighborLoader(
        data.clone().to(device),
        fan_outs,
        (link_type, links),
        edge_label_time=times if timed else None,
        time_attr=timed and "time",
        temporal_strategy="last" if last else "uniform",
        disjoint=rng.random() < 0.3,
        neg_sampling=negatives and NegativeSampling(*negatives),
        weight_attr=rng.choice([None, "weight"]),
        exclude_label_edges=excludes,
        batch_size=5,
        shuffle=True,
    )
    for batch in loader:
        batch = batch.cpu()
        chosen = batch[link_type].input_id
        count, (sources, destinations) = len(chosen), links_of(batch, link_type)
        found = torch.stack([batch[src].n_id[sources], batch[dst].n_id[destinations]])
        assert torch.equal(found[:, :count], links[:, chosen])
        assert len(sources) == count + (math.ceil(count * negatives[1]) if negatives else 0)
        if negatives and negatives[0] == "binary":
            assert batch[link_type].edge_label.tolist() == [1] * count + [0] * (
                len(sources) - count
            )
        own = torch.arange(len(sources)) % count
        if is_disjoint := loader.link_sampler.disjoint:
            assert batch[src].batch[sources].tolist() == own.tolist()
            assert batch[dst].batch[destinations].tolist() == own.tolist()
        else:
            assert all(len(s.n_id.unique()) == s.num_nodes for s in batch.node_stores)
        if timed:
            stated = batch[link_type].get("edge_label_time", batch[src].get("seed_time"))
            assert torch.equal(stated, times[chosen][own[: len(stated)]])
        if timed == "node":
            assert (batch[dst].time[destinations] <= times[chosen][own])[count:].all()

        def hidden(edge_type, edge, subgraph, chosen=chosen, is_disjoint=is_disjoint):
            ends = data[edge_type].edge_index[:, edge].tolist()
            forms = [ends] * (edge_type == link_type)
            forms += [ends[::-1]] * (edge_type[::2] == (dst, src))
            return excludes and any(
                links[:, link].tolist() in forms
                and (timed != "edge" or data[edge_type].time[edge] == times[link])
                for link in (chosen[subgraph, None] if is_disjoint else chosen)
            )

        now = times[chosen] if timed else None
        check_batch(data, batch, fan_outs, now=now, last=last, hidden=hidden)


@pytest.mark.parametrize("subgraph_type", ["directional", "bidirectional", "induced"])
def test_full_fan_out_gives_the_result_of_the_graph_without_the_links(subgraph_type, device):
    data, conv = friends().to(device), ef.nn.GATConv(4, 4).to(device)
    keys = {"exclude_label_edges": True, "subgraph_type": subgraph_type, "batch_size": 8}
    for batch in LinkNeighborLoader(data, [-1, -1], **keys):
        links = data.edge_index[:, batch.input_id]
        links = torch.cat([links, links.flip(0)], dim=1)

        def is_link(edges, links=links):
            return (edges[:, :, None] == links[:, None]).all(0).any(1)

        assert not is_link(batch.n_id[batch.edge_index]).any()
        if subgraph_type != "bidirectional":
            rest = data.edge_index[:, ~is_link(data.edge_index)]
            expected = conv(conv(data.x, rest), rest)[data.edge_index[:, batch.input_id]]
            out = conv(conv(batch.x, batch.edge_index), batch.edge_index)
            assert_close(out[batch.edge_label_index], expected)


def test_a_reverse_type_is_known_by_its_edges_too():
    data = shop()
    data["item", "sold_to", "user"].edge_index = data[BUYS].edge_index.flip(0, 1)
    data["item", "shown_to", "user"].edge_index = data[BOUGHT].edge_index[:, 1:]
    (batch,) = LinkNeighborLoader(data, [-1], "buys", batch_size=50, exclude_label_edges=True)
    sizes = [batch[name].num_edges for name in ("buys", "rev_buys", "sold_to", "shown_to")]
    assert sizes == [0, 0, 0, 49]


def test_arguments_and_fields_are_pygs():
    theirs = list(inspect.signature(pyg_loader.LinkNeighborLoader).parameters.values())[:-1]
    ours = inspect.signature(LinkNeighborLoader).parameters.values()
    assert [(p.name, p.kind, p.default) for p in ours][: len(theirs)] == [
        (p.name, p.kind, p.default) for p in theirs
    ]
    links, labels = torch.tensor([[5, 1, 5], [2, 2, 7]]), torch.tensor([0, 2, 1])
    data = friends(edge_label_index=links, edge_label=labels)

    def batch_of(*arguments, **keys):
        loader = LinkNeighborLoader(data, [2], links, *arguments, batch_size=3, **keys)
        assert isinstance(loader, pyg_loader.LinkLoader)
        return next(iter(pickle.loads(pickle.dumps(loader))))

    plain = batch_of(labels)
    assert (plain.n_id[:4].tolist(), plain.edge_label.tolist()) == ([1, 2, 5, 7], [0, 2, 1])
    assert plain.layer_graphs()[0].num_dst == 4
    assert "edge_label" not in batch_of()
    assert batch_of(labels, neg_sampling_ratio=0.5).edge_label.tolist() == [1, 3, 2, 0, 0]
    triplets = batch_of(neg_sampling="triplet")
    assert (triplets.dst_neg_index.shape, "edge_label_index" in triplets) == ((3,), False)
    assert batch_of(neg_sampling={"mode": "triplet", "amount": 2}).dst_neg_index.shape == (3, 2)
    assert list(LinkNeighborLoader(data, [2], links[:, :0], neg_sampling="binary")) == []


def test_the_seed_and_the_epoch_decide_the_negatives():
    def drawn(loader):
        return [batch.n_id[batch.edge_label_index].tolist() for batch in loader]

    keys = {"neg_sampling": "binary", "batch_size": 16, "seed": 1}
    loader = LinkNeighborLoader(friends(), [2], **keys)
    first = drawn(loader)
    assert (
        drawn(LinkNeighborLoader(friends(), [2], num_workers=2, **keys)) == first != drawn(loader)
    )


def test_links_may_be_of_a_type_that_has_no_edges():
    wanted = ("tag", "suits", "user")
    (batch,) = LinkNeighborLoader(shop(), [1], (wanted, [[2], [13]]))
    assert (batch["tag"].n_id[0], batch["user"].n_id[0]) == (2, 13)
    assert batch[wanted].edge_label_index.tolist() == [[0], [0]]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"edge_label_index": [[0], [SIZES["user"]]]}, r"edge_label_index\[1\] holds 14"),
        ({"edge_label_index": [0, 1]}, "edge_label_index has shape"),
        ({"edge_label": torch.ones(3)}, "edge_label has 3 entries for 40 links"),
        ({"edge_label": torch.ones(40), "neg_sampling": "triplet"}, "triplets have no edge_label"),
        ({"time_attr": "time"}, "must be given together"),
        ({"edge_label_time": torch.ones(40)}, "must be given together"),
        ({"time_attr": "time", "edge_label_time": [math.nan] * 40}, "edge_label_time holds NaN"),
        (
            {"time_attr": "time", "edge_label_time": [0] * 40, "neg_sampling": "binary"},
            "no negative src node can be drawn for link 0",
        ),
        (
            {"neg_sampling": NegativeSampling("triplet", dst_weight=torch.zeros(14))},
            "dst_weight is zero for all nodes",
        ),
        ({"data": shop()}, "must be an edge type"),
        ({"data": shop(), "edge_label_index": ("user", "eats", "item")}, "names the type"),
        ({"data": shop(), "edge_label_index": (("user", "eats", "pie"), [[0], [0]])}, "'pie'"),
    ],
)
def test_a_mistake_is_named(keys, message):
    with pytest.raises((ValueError, TypeError), match=message):
        LinkNeighborLoader(**{"data": friends(time=torch.ones(14)), "num_neighbors": [2], **keys})


@pytest.mark.slow
def test_coras_held_out_links_are_predicted_from_sampled_batches(shared_data, tmp_path):
    (tmp_path / "Cora").mkdir()
    (tmp_path / "Cora" / "raw").symlink_to(shared_data / "planetoid" / "Cora" / "raw")
    seed_everything(0)
    split = RandomLinkSplit(0.05, 0.1, is_undirected=True, add_negative_train_samples=False)
    train, _, test = split(Planetoid(tmp_path, "Cora", transform=NormalizeFeatures())[0])
    convs = torch.nn.ModuleList([ef.nn.GCNConv(1433, 128), ef.nn.GCNConv(128, 64)])
    optimizer = torch.optim.Adam(convs.parameters(), lr=0.01)

    def scores(batch):
        z = convs[1](convs[0](batch.x, batch.edge_index).relu(), batch.edge_index)
        return z[batch.edge_label_index].prod(0).sum(1)

    keys = {"neg_sampling": "binary", "exclude_label_edges": True, "shuffle": True}
    loader = LinkNeighborLoader(train, [10, 10], train.edge_label_index, batch_size=512, **keys)
    for _ in range(15):
        for batch in loader:
            optimizer.zero_grad()
            F.binary_cross_entropy_with_logits(scores(batch), batch.edge_label).backward()
            optimizer.step()
    loader = LinkNeighborLoader(test, [10, 10], test.edge_label_index, batch_size=512)
    out, is_real = torch.cat([scores(batch) for batch in loader]), test.edge_label.bool()
    roc_auc = float((out[is_real, None] > out[~is_real]).float().mean())
    print(f"ROC AUC {roc_auc:.3f}")
    assert roc_auc >= 0.90
