"""Predicts from three tables who will return goods. A PyG program, but for one import.

Each row of a table is a node, and each foreign key an edge. A question is a customer and a day, and
its subgraph holds only the orders up to that day, since later ones would give the answer away.
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.data import HeteroData
from torch_geometric.nn import GraphSAGE, to_hetero
from torch_geometric.transforms import ToUndirected

from edgefuse.sampling import NeighborLoader  # was: from torch_geometric.loader import ...

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"

customers, products, orders = 300, 40, 6000
buyer, product = torch.randint(customers, (orders,)), torch.randint(products, (orders,))
day, quality = torch.randperm(orders) * 365 / orders, torch.randn(products)
data = HeteroData()
data["customer"].x = torch.ones(customers, 1)
data["product"].x = quality[:, None]
data["order"].x, data["order"].time = torch.ones(orders, 1), day
data["order", "by", "customer"].edge_index = torch.stack([torch.arange(orders), buyer])
data["order", "of", "product"].edge_index = torch.stack([torch.arange(orders), product])
data = ToUndirected()(data).to(device)


def questions(first_day: int, last_day: int, shuffle: bool) -> tuple[NeighborLoader, Tensor]:
    """A customer returns goods if the last three products that they ordered were poor."""
    who, when = torch.randint(customers, (1000,)), torch.randint(first_day, last_day, (1000,))
    latest = torch.where((buyer == who[:, None]) & (day <= when[:, None]), day, -1).topk(3)
    returns = (quality[product[latest.indices]] * (latest.values >= 0)).sum(dim=1) < 0
    loader = NeighborLoader(
        data,
        [3, 1],
        input_nodes=("customer", who),
        input_time=when.float(),
        time_attr="time",
        temporal_strategy="last",
        batch_size=100,
        shuffle=shuffle,
    )
    return loader, returns.long().to(device)


train_loader, train_answers = questions(60, 300, shuffle=True)
test_loader, test_answers = questions(300, 365, shuffle=False)
model = to_hetero(GraphSAGE(1, 16, num_layers=2, out_channels=2), data.metadata()).to(device)


def predict(batch: HeteroData) -> Tensor:
    return model(batch.x_dict, batch.edge_index_dict)["customer"][: batch["customer"].batch_size]


optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for _ in range(5):
    for batch in train_loader:
        optimizer.zero_grad()
        F.cross_entropy(predict(batch), train_answers[batch["customer"].input_id]).backward()
        optimizer.step()

with torch.no_grad():
    guesses = torch.cat([predict(batch).argmax(dim=1) for batch in test_loader])
print(f"test accuracy: {(guesses == test_answers).float().mean():.3f}")
