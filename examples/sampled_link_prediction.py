"""Recommends items to users from sampled batches of links. A PyG program, but for one import."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric import seed_everything
from torch_geometric.data import HeteroData
from torch_geometric.nn import GraphSAGE, to_hetero
from torch_geometric.transforms import RandomLinkSplit, ToUndirected

from edgefuse.sampling import LinkNeighborLoader  # was: from torch_geometric.loader import ...

seed_everything(0)
device = "cuda" if torch.cuda.is_available() else "cpu"

# Users mostly buy items of one of ten genres. Only the items' features hint at a genre.
likes, genre = torch.randint(10, (600,)), torch.randint(10, (300,))
data = HeteroData()
data["user"].x = torch.ones(600, 1)
data["item"].x = F.one_hot(genre, 10) + 0.3 * torch.randn(300, 10)
chances = 0.002 + 0.4 * (likes[:, None] == genre)
data["user", "buys", "item"].edge_index = torch.bernoulli(chances).nonzero().T

# Three tenths of the training links are targets, and the others carry the messages.
buys = ("user", "buys", "item")
train, _, test = RandomLinkSplit(
    num_val=0,
    num_test=0.1,
    disjoint_train_ratio=0.3,
    add_negative_train_samples=False,
    edge_types=buys,
    rev_edge_types=("item", "rev_buys", "user"),
)(ToUndirected()(data))
train_loader = LinkNeighborLoader(
    train.to(device),
    [8, 4],
    (buys, train[buys].edge_label_index),
    neg_sampling="binary",
    batch_size=256,
    shuffle=True,
)
test_loader = LinkNeighborLoader(
    test.to(device),
    [8, 4],
    (buys, test[buys].edge_label_index),
    test[buys].edge_label,
    batch_size=512,
)

model = to_hetero(GraphSAGE((-1, -1), 32, num_layers=2), train.metadata()).to(device)


def scores(batch: HeteroData) -> Tensor:
    z = model(batch.x_dict, batch.edge_index_dict)
    users, items = batch[buys].edge_label_index
    return (z["user"][users] * z["item"][items]).sum(dim=1)


scores(next(iter(train_loader)))  # gives the lazy layers their sizes
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for _ in range(6):
    for batch in train_loader:
        optimizer.zero_grad()
        F.binary_cross_entropy_with_logits(scores(batch), batch[buys].edge_label).backward()
        optimizer.step()

with torch.no_grad():
    out, is_real = torch.cat(list(map(scores, test_loader))), test[buys].edge_label.bool()
print(f"test AUC: {(out[is_real, None] > out[~is_real]).float().mean():.3f}")
