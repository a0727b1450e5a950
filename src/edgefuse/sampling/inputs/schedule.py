"""Which seeds go into which batch, on which rank."""

import math
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Schedule:
    """Cuts `count` positions into steps, and each step into a batch for each rank.

    Every rank has the same number of batches, as DistributedDataParallel needs. None is empty and
    no position is repeated, so a last step with fewer positions than ranks joins the one before.
    """

    count: int
    batch_size: int
    ranks: int = 1
    drop_last: bool = False

    def __post_init__(self) -> None:
        if 0 < self.count < self.ranks:
            raise ValueError(f"{self.count} inputs are too few for {self.ranks} ranks")

    def __len__(self) -> int:
        whole, rest = divmod(self.count, self.batch_size * self.ranks)
        return whole + (rest >= self.ranks and not self.drop_last)

    def step(self, index: int) -> range:
        """The positions of all the ranks together."""
        size = self.batch_size * self.ranks
        takes_rest = index == len(self) - 1 and not self.drop_last
        return range(index * size, self.count if takes_rest else (index + 1) * size)

    def batch(self, index: int, rank: int) -> range:
        step = self.step(index)
        return step[len(step) * rank // self.ranks : len(step) * (rank + 1) // self.ranks]


class EvenSchedule(Schedule):
    """Steps of one size, to within a position: a small last one would be a noisy update."""

    def __len__(self) -> int:
        return min(math.ceil(self.count / (self.batch_size * self.ranks)), self.count // self.ranks)

    def step(self, index: int) -> range:
        return range(self.count * index // len(self), self.count * (index + 1) // len(self))


def derive_seed(*numbers: int) -> int:
    """A seed of its own for each combination, such as of an epoch, a step and a rank."""
    return int(np.random.SeedSequence(numbers[0], spawn_key=numbers[1:]).generate_state(1, "u8")[0])
