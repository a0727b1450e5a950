"""A batch's graphs come with their plans, and follow whatever its `edge_index` holds."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch_geometric.data import Data

import edgefuse as ef
from edgefuse.graph import graph as graph_module
from edgefuse.sampling import NeighborLoader, SampledBatch


def batch_of(fan_outs, device):
    """Its graph has hubs, which a plan cuts into chunks, and nodes with no edges."""
    torch.manual_seed(0)
    edge_index = (torch.rand(2, 9000) ** torch.tensor([[1], [5]]) * 3000).long()
    data = Data(torch.randn(3000, 8), edge_index).to(device)
    return next(iter(NeighborLoader(data, fan_outs, batch_size=700)))


def sorted_anew(batch, layer):
    edge_index = batch.edge_index[:, : layer.num_edges]
    return ef.Graph.from_edge_index(edge_index, (layer.num_src, layer.num_dst))


def plan_of(graph):
    rows = graph._rows()
    items, *arrays = rows.arrays
    items = items.view(-1, 4).tolist()
    chunks = [item for item in items if item[3] >= 0]
    assert [item[3] for item in items[: len(chunks)]] == list(range(len(chunks)))
    arrays += [rows.inverse_degree, rows.inverse_sqrt_degree]
    return sorted(item[:3] for item in items), rows.plan.chunk, [each.tolist() for each in arrays]


@pytest.mark.sanitizer
@pytest.mark.parametrize("fan_outs", [[5, 3], [-1, -1], [0, 2], [32], [33]], ids=str)
def test_the_plans_need_no_sort_and_equal_those_of_one(fan_outs, device, monkeypatch):
    batch = batch_of(fan_outs, device)
    with monkeypatch.context() as patch:
        patch.setattr(graph_module, "build_rows", lambda *_: pytest.fail("sorted"))
        layers = batch.layer_graphs()
        plans = list(map(plan_of, layers))
    assert plans == [plan_of(sorted_anew(batch, layer)) for layer in layers]
    x = batch.x[: layers[0].num_src]
    assert torch.equal(ef.aggregate(layers[0], x), ef.aggregate(sorted_anew(batch, layers[0]), x))


@pytest.mark.parametrize("edit", ["reversed", "rewired", "int32"])
def test_the_graphs_follow_an_edited_batch(edit, device):
    batch = batch_of([5], device)
    batch.layer_graphs()
    if edit == "reversed":
        batch.edge_index.data.copy_(batch.edge_index.flip(1))
    elif edit == "rewired":
        batch.edge_index.data[0] = 1
    else:
        batch.edge_index = batch.edge_index.int()
    (layer,) = batch.layer_graphs()
    assert plan_of(layer) == plan_of(sorted_anew(batch, layer))


@pytest.mark.parametrize(("row", "value"), [(0, -1), (0, 2**32), (1, -1), (1, 700)])
@pytest.mark.parametrize("place", [0, -1])
def test_an_id_out_of_range_is_named(row, value, place, device):
    batch = batch_of([5], device)
    batch.edge_index[row, place] = value
    with pytest.raises(ValueError, match=f"holds {value}"):
        batch.layer_graphs()


def test_the_public_fields_are_enough_for_a_tracer():
    batch = batch_of([5, 3], "cpu")
    with FakeTensorMode() as mode:
        fields = {
            name: mode.from_tensor(value) if isinstance(value, torch.Tensor) else value
            for name, value in batch
        }
        traced = list(map(repr, SampledBatch(**fields).layer_graphs()))
    assert traced == list(map(repr, batch.layer_graphs()))
