"""Which seeds each of two ranks gets: in a loop of one's own, and under Lightning."""

import os

import pytest
import torch
import torch.distributed as dist
from support.rank_pool import RankPool
from support.sampled_graphs import BUYS, shop
from torch_geometric.data import Data

from edgefuse.nn import SAGEConv
from edgefuse.sampling import LinkNeighborLoader, NeighborLoader, share_among_ranks

NODES = 30
SEEDS = list(range(4, 26))


@pytest.fixture(scope="module")
def two_ranks():
    pool = RankPool(2)
    yield pool
    pool.close()


def loader_of(nodes=SEEDS, **keys):
    generator = torch.Generator().manual_seed(0)
    data = Data(torch.ones(NODES, 2), torch.randint(NODES, (2, 99), generator=generator))
    return NeighborLoader(data, [2], nodes, batch_size=4, **keys)


def seeds_of(batch):
    return batch.n_id[: batch.batch_size].tolist()


def own_loop():
    rank = dist.get_rank()
    torch.manual_seed(rank)
    with pytest.raises(ValueError, match="every rank must pass the same"):
        loader_of(SEEDS[rank::2], distributed=True)
    with pytest.MonkeyPatch.context() as before_the_group:
        before_the_group.setattr(dist, "is_initialized", lambda: False)
        early = loader_of(shuffle=True, distributed=True)
    loaders = [
        loader_of(SEEDS[rank::2], shuffle=True),
        loader_of(shuffle=True, distributed=True),
        loader_of(shuffle=True, distributed=True, seed=rank),
        early,
    ]
    return [[seed for batch in loader for seed in seeds_of(batch)] for loader in loaders]


def test_ranks_cover_each_seed_once_in_a_loop_of_ones_own(two_ranks):
    for first, second in zip(*two_ranks.run(own_loop), strict=True):
        assert sorted(first + second) == SEEDS


def links_and_types():
    data, keys = shop(), {"batch_size": 4, "shuffle": True, "distributed": True}
    torch.manual_seed(dist.get_rank())
    links = LinkNeighborLoader(data, [2], BUYS, neg_sampling="binary", **keys)
    users = NeighborLoader(data, [2], "user", **keys)
    return [
        [each for batch in loader for each in batch[key].input_id.tolist()]
        for loader, key in ((links, BUYS), (users, "user"))
    ]


def test_ranks_share_out_links_and_typed_seeds(two_ranks):
    first, second = two_ranks.run(links_and_types)
    assert sorted(first[0] + second[0]) == list(range(50))
    assert sorted(first[1] + second[1]) == list(range(14))


def shared_features():
    rank, files = dist.get_rank(), set(os.listdir("/dev/shm"))
    with pytest.raises(TypeError, match="first rank of each machine must pass"):
        share_among_ranks(None)
    x = share_among_ranks(None if rank else torch.arange(6).bfloat16().view(2, 3).T)
    x[rank, 0] += 10
    dist.barrier()
    assert not [name for name in set(os.listdir("/dev/shm")) - files if "edgefuse" in name]
    return x.tolist(), share_among_ranks(torch.empty(0, 2)).shape


def test_ranks_map_one_copy_of_their_features(two_ranks):
    assert two_ranks.run(shared_features) == [([[10, 3], [11, 4], [2, 5]], (0, 2))] * 2


def under_lightning(in_hook, keys):
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.conv, self.seen = SAGEConv(2, 1), {}

        def note(self, stage, batch):
            self.seen.setdefault(stage, []).extend(seeds_of(batch))
            return self.conv(batch.x, batch.edge_index).sum()

        def training_step(self, batch):
            return self.note(f"epoch {self.current_epoch}", batch)

        def validation_step(self, batch):
            self.note("validation", batch)

        def predict_step(self, batch):
            self.note("prediction", batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

        def train_dataloader(self):
            return loader_of(shuffle=True, **keys)

        def val_dataloader(self):
            return loader_of(**keys)

        predict_dataloader = val_dataloader

    os.environ.update(LOCAL_RANK=str(dist.get_rank()), MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    torch.manual_seed(dist.get_rank())
    model = Model()
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=2,
        check_val_every_n_epoch=2,
        barebones=True,
    )
    train, other = (None, None) if in_hook else (model.train_dataloader(), model.val_dataloader())
    trainer.fit(model, train, other)
    trainer.predict(model, other)
    return model.seen


@pytest.mark.parametrize("keys", [{"num_workers": 1}, {"distributed": True}], ids=str)
@pytest.mark.parametrize("in_hook", [False, True])
@pytest.mark.slow
def test_lightnings_ranks_share_the_seeds_out(two_ranks, in_hook, keys):
    pytest.importorskip("lightning")
    first, second = two_ranks.run(under_lightning, in_hook, keys)
    for stage in ("epoch 0", "epoch 1", "validation", "prediction"):
        assert sorted(first[stage] + second[stage]) == SEEDS, stage
    assert set(first["epoch 0"]) != set(first["epoch 1"])
