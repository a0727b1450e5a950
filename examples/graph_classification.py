"""Tells two kinds of random graph apart with PyG's ready-made GIN, accelerated and captured."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.data import Batch, Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GIN, global_mean_pool
from torch_geometric.utils import erdos_renyi_graph

import edgefuse as ef

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"

# Every node looks the same, so only the edges tell a sparse graph from a denser one.
graphs = [
    Data(x=torch.ones(25, 1), edge_index=erdos_renyi_graph(25, 0.1 + 0.1 * label), y=label)
    for label in [0, 1] * 200
]
model = ef.accelerate(GIN(1, 32, num_layers=2, out_channels=2)).to(device)
print(ef.nn.fusion_report(model))


def predict(batch: Batch) -> Tensor:
    return global_mean_pool(model(batch.x, batch.edge_index), batch.batch, batch.num_graphs)


optimizer = torch.optim.Adam(model.parameters(), lr=0.01)


@ef.capture  # on a GPU, one launch for each batch, whatever its size
def train(batch: Batch) -> None:
    optimizer.zero_grad()
    F.cross_entropy(predict(batch), batch.y).backward()
    optimizer.step()


for _ in range(10):
    for batch in DataLoader(graphs[:320], batch_size=32, shuffle=True):
        train(batch.to(device))

model.eval()
test = Batch.from_data_list(graphs[320:]).to(device)
print(f"test accuracy: {(predict(test).argmax(dim=1) == test.y).float().mean():.3f}")
