"""Features that stay on the host: read in place by the device, cached, and fetched ahead."""

import gc

import numpy as np
import pytest
import torch
from support.sampled_graphs import shop
from torch_geometric.data import Data

from edgefuse.sampling import NeighborLoader
from edgefuse.sampling.fetching import host_rows
from edgefuse.sampling.fetching.cache import most_used
from edgefuse.sampling.fetching.gather import take_on_device
from edgefuse.sampling.fetching.host_rows import HostRows

NODES = 200
ROWS = {
    "16 bytes": lambda: torch.randn(NODES, 100),
    "wider than a warp": lambda: torch.randn(NODES, 3, 70, dtype=torch.float64),
    "one label": lambda: torch.arange(NODES),
    "odd halves": lambda: torch.randn(NODES, 7).bfloat16(),
    "flags": lambda: torch.rand(NODES, 3) < 0.5,
    "some columns": lambda: torch.randn(NODES, 12)[:, 1:9],
    "one row for all": lambda: torch.randn(1, 4).expand(NODES, 4),
    "by column": lambda: torch.randn(5, NODES).T,
}


def graph():
    """Most edges come from the first ten nodes."""
    torch.manual_seed(0)
    edge_index = torch.randint(NODES, (2, 2000))
    edge_index[0, :1600] %= 10
    return Data(torch.randn(NODES, 25), edge_index, torch.randn(2000, 2))


@pytest.mark.sanitizer
@pytest.mark.parametrize("kind", ROWS)
def test_the_device_gathers_from_the_host_and_its_cache(kind, device):
    device, values = torch.empty(0, device=device).device, ROWS[kind]()
    reader, ids = HostRows(values, device, pin=True), torch.randint(NODES, (333,))
    assert reader.is_direct == (kind != "by column")
    expected = values[ids]
    assert torch.equal(reader.take(ids).cpu(), expected)
    assert reader.take(ids[:0]).shape == (0, *values.shape[1:])

    places = torch.full([NODES], -1, dtype=torch.int32)
    places[::4] = torch.arange(NODES // 4)
    reader.cache(torch.arange(0, NODES, 4), places.to(device))
    reader._cached.zero_()
    expected[ids % 4 == 0] = 0
    assert torch.equal(reader.take(ids.to(device)).cpu(), expected)


def test_a_mapped_file_is_never_pinned_and_shared_memory_is(device, tmp_path):
    device, x = torch.empty(0, device=device).device, torch.randn(NODES, 4)
    torch.save(x, tmp_path / "x.pt")
    mapped = HostRows(torch.load(tmp_path / "x.pt", mmap=True), device, pin=True)
    shared = HostRows(x.share_memory_(), device, pin=True)
    assert (mapped.is_direct, shared.is_direct) == (False, True)
    assert mapped.take(torch.arange(9)).tolist() == shared.take(torch.arange(9)).tolist()


def test_the_budget_goes_to_the_most_used_rows_of_any_type():
    uses = {"a": torch.tensor([5.0, 1, 9]), "b": torch.tensor([2.0, 7])}

    def chosen(budget):
        return [ids.tolist() for ids in most_used(uses, {"a": 100, "b": 10}, budget).values()]

    assert chosen(20 + 219) == [[0, 2], [1]]
    assert chosen(20 + 220) == [[0, 2], [0, 1]]
    assert chosen(119) == [[], []]


@pytest.mark.parametrize("filter_per_worker", [False, True])
@pytest.mark.parametrize("mapped", [False, True])
def test_a_cache_changes_no_batch_and_is_filled_for_each_pass(
    mapped, filter_per_worker, device, tmp_path
):
    data, budget = graph().to(device, "edge_index"), 4 * NODES + 10 * 100
    if mapped:
        np.save(tmp_path / "x.npy", data.x.numpy())
        data.x = np.load(tmp_path / "x.npy", mmap_mode="r+")
    keys = {"batch_size": 8, "seed": 0, "filter_per_worker": filter_per_worker}
    loader, plain = (NeighborLoader(data, [3, 3], cache_bytes=n, **keys) for n in (budget, 0))
    for _ in range(2):
        for batch, expected in zip(loader, plain, strict=True):
            assert torch.equal(batch.n_id, expected.n_id)
            assert torch.equal(batch.x.cpu(), torch.as_tensor(data.x)[batch.n_id.cpu()])
            assert torch.equal(batch.edge_attr.cpu(), data.edge_attr[batch.e_id.cpu()])
        data.x += 1
    if mapped or device == "cuda":
        reader = loader._latest_pass.readers[None, "x", "n_id"]
        assert (reader._places >= 0).nonzero().flatten().tolist() == list(range(10))
        assert reader._cached.nbytes + reader._places.nbytes == budget


def test_types_share_one_budget(device):
    data = shop()
    features = data.x_dict
    for store in data.node_stores:
        store.x = store.x.numpy()
    for batch in NeighborLoader(data, [2, 2], "user", batch_size=5, device=device, cache_bytes=300):
        for node_type, store in batch.cpu().node_items():
            assert torch.equal(store.x, features[node_type][store.n_id])


@pytest.mark.gpu
def test_loaders_pin_a_tensor_where_it_lies_until_the_last_is_gone():
    data = graph().to("cuda", "edge_index")
    address = data.x.data_ptr()
    first, second = (NeighborLoader(data, [2], batch_size=50, pin_memory=True) for _ in range(2))
    list(first), list(second)
    del first
    gc.collect()
    assert (data.x.is_pinned(), data.x.data_ptr()) == (True, address)
    for batch in second:  # each batch sees what the loop has written so far
        assert torch.equal(batch.x.cpu(), data.x[batch.n_id.cpu()])
        data.x += 1
    del second
    gc.collect()
    assert not data.x.is_pinned()
    assert address not in host_rows._locks


@pytest.mark.gpu
def test_a_batch_sees_what_a_queued_step_writes():
    data = graph().to("cuda")
    adj_t = torch.sparse_coo_tensor(data.edge_index, data.x.new_zeros(2000), (NODES, NODES))
    data, sums = Data(data.x * 0, adj_t=adj_t.coalesce()), []
    for step, batch in enumerate(NeighborLoader(data, [2], batch_size=40)):
        sums += [(batch.x - step).abs().sum(), (batch.adj_t._values() - step).abs().sum()]
        torch.cuda._sleep(20_000_000)
        data.x += 1
        data.adj_t._values().add_(1)
    assert not torch.stack(sums).any()


@pytest.mark.gpu
@pytest.mark.parametrize("filter_per_worker", [False, True])
@pytest.mark.parametrize("workers", [0, 2])
def test_batches_stay_whole_while_a_slow_step_is_queued(workers, filter_per_worker):
    data = graph().to("cuda")
    keys = {"num_workers": workers, "filter_per_worker": filter_per_worker, "batch_size": 10}
    loader, are_right = NeighborLoader(data, [5, 5], shuffle=True, **keys), []
    for batch in loader:
        torch.cuda._sleep(5_000_000)
        are_right.append((batch.x == data.x[batch.n_id]).all())
        are_right.append((batch.n_id[batch.edge_index] == data.edge_index[:, batch.e_id]).all())
    assert torch.stack(are_right).all()


@pytest.mark.gpu
@pytest.mark.sanitizer
@pytest.mark.parametrize("kind", ROWS)
def test_many_rows_that_are_on_the_gpu(kind):
    values, ids = ROWS[kind]().cuda(), torch.randint(NODES, (20_001,), device="cuda")
    for view in (values, values[..., 1:] if values.dim() > 1 else values):
        assert torch.equal(take_on_device(view, 0, ids), view[ids])
