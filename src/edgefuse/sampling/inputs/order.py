"""The order in which epochs visit the inputs, on one rank or shared among several."""

import zlib
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import DistributedSampler

from edgefuse.sampling.inputs.schedule import Schedule, derive_seed


class Order:
    def __init__(
        self, inputs: Tensor, batch_size: int, shuffle: bool, drop_last: bool, seed: int
    ) -> None:
        self._inputs, self.batch_size = inputs, batch_size
        self.shuffle, self.drop_last, self.seed, self.epoch = shuffle, drop_last, seed, 0

    def place(self) -> tuple[int, int]:
        """This rank, and the number of ranks."""
        return 0, 1

    @cached_property
    def schedule(self) -> Schedule:
        return Schedule(len(self._inputs), self.batch_size, self.place()[1], self.drop_last)

    def positions(self, epoch: int) -> Tensor:
        """On the host, so that ranks agree whatever their devices."""
        if not self.shuffle:
            return torch.arange(len(self._inputs), device="cpu")
        generator = torch.Generator().manual_seed(derive_seed(self.seed, epoch))
        return torch.randperm(len(self._inputs), generator=generator, device="cpu")

    def batches(self, positions: Tensor, schedule: Schedule) -> Iterator[Tensor]:
        rank, _ = self.place()
        spans = (schedule.batch(step, rank) for step in range(len(schedule)))
        return (positions[span.start : span.stop] for span in spans)


class SharedOrder(Order, DistributedSampler):
    """As a `DistributedSampler`, it tells Lightning not to share the seeds out a second time."""

    _has_agreed = False

    def place(self) -> tuple[int, int]:
        if not dist.is_initialized():
            raise RuntimeError(
                "distributed=True needs torch.distributed.init_process_group() first"
            )
        return dist.get_rank(), dist.get_world_size()

    def agree(self) -> None:
        """Collective, once: takes rank 0's seed, and checks that there is one set to share."""
        if self._has_agreed or self.place()[1] == 1:
            return
        checksum = zlib.crc32(self._inputs.long().contiguous().numpy().data)
        offers = gather_on_hosts((self.seed, checksum, self.batch_size))
        if any(offer[1:] != offers[0][1:] for offer in offers):
            raise ValueError(
                "distributed=True shares out the inputs, so every rank must pass the same ones "
                "and one batch_size; leave it out if each rank already has its own"
            )
        self.seed, self._has_agreed = offers[0][0], True

    def positions(self, epoch: int) -> Tensor:
        self.agree()
        return super().positions(epoch)

    def __iter__(self) -> Iterator[int]:
        batches = self.batches(self.positions(self.epoch), self._whole_schedule())
        return (position for batch in batches for position in batch.tolist())

    def __len__(self) -> int:
        return sum(map(len, self.batches(torch.empty(len(self._inputs)), self._whole_schedule())))

    def _whole_schedule(self) -> Schedule:
        return Schedule(len(self._inputs), self.batch_size, self.place()[1])


def gather_on_hosts(value: Any) -> list[Any]:
    """Collective: every rank's value."""
    values: list[Any] = [None] * dist.get_world_size()
    # NCCL would send through the current GPU, which is GPU 0 on a rank that has not set one.
    group = dist.new_group(backend="gloo")
    dist.all_gather_object(values, value, group)
    dist.destroy_process_group(group)
    return values
