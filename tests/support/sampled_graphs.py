"""Random typed graphs, and a plain statement of what a batch drawn from one must be."""

from collections import Counter

import torch
from torch_geometric.data import HeteroData

SIZES = {"user": 14, "item": 9, "tag": 3, "nobody": 0}
BUYS, BOUGHT = ("user", "buys", "item"), ("item", "rev_buys", "user")
KNOWS, MARKS = ("user", "knows", "user"), ("tag", "marks", "item")


def shop(seed=0, timed=None):
    """With duplicate edges, self-loops and an empty type. Tags have no time and no weight."""
    torch.manual_seed(seed)
    data = HeteroData()
    for node_type, count in SIZES.items():
        data[node_type].x = torch.randn(count, 4)
        if timed == "node" and node_type != "tag":
            data[node_type].time = torch.randint(6, (count,)) * (torch.arange(count) > 0)
    for edge_type, count in {BUYS: 50, KNOWS: 40, MARKS: 8, ("nobody", "sees", "tag"): 0}.items():
        ends = [torch.randint(SIZES[end] or 1, (count,)) for end in edge_type[::2]]
        data[edge_type].edge_index = torch.stack(ends)
        data[edge_type].edge_attr = torch.randn(count, 2)
        if edge_type != MARKS:
            data[edge_type].weight = torch.randint(3, (count,))
            if timed == "edge":
                data[edge_type].time = torch.randint(6, (count,))
    for name, values in data[BUYS].items():
        data[BOUGHT][name] = values.flip(0) if name == "edge_index" else values
    return data


def edge_times(data, edge_type):
    sources = data[edge_type].edge_index[0]
    if "time" in data[edge_type[0]]:
        return data[edge_type[0]].time[sources].tolist()
    return data[edge_type].get("time", sources * 0 - 1).tolist()


def check_batch(data, batch, fan_outs, *, now=None, replace=False, last=False, hidden=None):
    """`now` has each subgraph's time. `hidden(edge_type, edge, subgraph)` rules edges out."""
    batch = batch.cpu()
    subgraphs = {}
    for node_type, store in batch.node_items():
        assert torch.equal(store.x, data[node_type].x[store.n_id])
        assert store.num_nodes == len(store.n_id) == sum(store.num_sampled_nodes)
        subgraphs[node_type] = store.get("batch", store.n_id * 0).tolist()
        reached = {
            source
            for edge_type in data.edge_types
            if edge_type[0] == node_type
            for source in batch[edge_type].edge_index[0].tolist()
        }
        assert reached >= set(range(store.num_sampled_nodes[0], store.num_nodes))

    for edge_type in data.edge_types:
        whole, store, (src, _, dst) = data[edge_type], batch[edge_type], edge_type
        sources, destinations = store.edge_index
        ends = torch.stack([batch[src].n_id[sources], batch[dst].n_id[destinations]])
        assert torch.equal(ends, whole.edge_index[:, store.e_id])
        assert torch.equal(store.edge_attr, whole.edge_attr[store.e_id])
        assert [subgraphs[src][i] for i in sources] == [subgraphs[dst][i] for i in destinations]
        assert torch.equal(destinations, destinations.sort().values)

        times, per_hop = edge_times(data, edge_type), []
        rows = torch.arange(batch[dst].num_nodes).split(batch[dst].num_sampled_nodes)
        for fan_out, frontier in zip([*fan_outs[edge_type], 0], rows, strict=True):
            per_hop.append(0)
            for row in frontier.tolist():
                subgraph, drawn = subgraphs[dst][row], store.e_id[destinations == row].tolist()
                allowed = [
                    edge
                    for edge in (whole.edge_index[1] == batch[dst].n_id[row])
                    .nonzero()[:, 0]
                    .tolist()
                    if (now is None or times[edge] <= now[subgraph])
                    and not (hidden and hidden(edge_type, edge, subgraph))
                ]
                if last and fan_out > 0:
                    allowed = sorted(allowed, key=times.__getitem__)[-fan_out:]
                assert set(drawn) <= set(allowed)
                if replace and fan_out >= 0:
                    assert len(drawn) == fan_out * bool(allowed)
                else:
                    assert len(set(drawn)) == len(drawn)
                    assert len(drawn) == len(allowed[:fan_out] if fan_out >= 0 else allowed)
                per_hop[-1] += len(drawn)
        assert store.num_sampled_edges == per_hop[:-1]


def assert_nodes_are_merged(batch):
    """Beyond the seeds, which may repeat, a subgraph holds a node once."""
    for store in batch.node_stores:
        nodes = list(zip(store.n_id.tolist(), store.get("batch", store.n_id).tolist(), strict=True))
        counts = Counter(nodes)
        assert all(counts[node] == 1 for node in nodes[store.num_sampled_nodes[0] :])
