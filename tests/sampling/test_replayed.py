"""Batches of links, types and time go through a replayed step as they do through a plain one."""

import itertools

import torch
import torch.nn.functional as F
from support.replays import assert_padding_never_shows
from support.sampled_graphs import BOUGHT
from torch_geometric.data import HeteroData

import edgefuse as ef
from edgefuse.sampling import LinkNeighborLoader


class Recommender(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = ef.nn.SAGEConv(4, 4)

    def forward(self, batch):
        x, graph = batch.x_dict, batch.layer_graphs()[0][BOUGHT]
        users = self.conv((x["item"], x["user"][: graph.num_dst]), graph)
        item, user = batch[BOUGHT].edge_label_index
        scores = (x["item"][item] * users[user]).sum(1)
        return F.binary_cross_entropy_with_logits(scores, batch[BOUGHT].edge_label)


def test_temporal_links_replay(device):
    torch.manual_seed(0)
    data = HeteroData(user={"x": torch.randn(400, 4)}, item={"x": torch.randn(400, 4)})
    data[BOUGHT].edge_index = torch.randint(400, (2, 3000))
    data[BOUGHT].time = times = torch.randint(9, (3000,))
    keys = {"time_attr": "time", "neg_sampling": "binary", "exclude_label_edges": True}
    loader = LinkNeighborLoader(data.to(device), [4], BOUGHT, None, times, batch_size=32, **keys)
    batches = list(itertools.islice(loader, 12))
    assert_padding_never_shows(Recommender(), batches, device, tolerance=1e-4, most_runs=6)
