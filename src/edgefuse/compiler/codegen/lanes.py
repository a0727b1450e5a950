"""Which lane of a group of GPU threads holds which features of a value."""

import functools
from typing import NamedTuple

import numpy as np

WARP = 32
VECTOR = 4
_MOST_UNROLLED = 16


class Layout(NamedTuple):
    """In round `k`, a lane has the `vector` features from `(k * lanes + lane) // copies * vector`.

    A narrow value is spread in `copies`, so that a head's score lies beside the head's channels.
    """

    size: int
    lanes: int
    vector: int
    copies: int
    rounds: int

    @property
    def slots(self) -> int:
        return self.rounds * self.vector

    @property
    def is_unrolled(self) -> bool:
        """Only then does it stay in registers, and have slots that can be picked at will."""
        return self.rounds <= _MOST_UNROLLED

    def features(self) -> np.ndarray:
        """By lane and slot. Those from `size` on do not exist."""
        slot, lane = np.arange(self.slots), np.arange(self.lanes)[:, None]
        return (
            slot // self.vector * self.lanes + lane
        ) // self.copies * self.vector + slot % self.vector


def lanes_for(widest: int) -> int:
    """So that short rows share a warp."""
    return min(_power_of_two_from(widest // VECTOR if widest % VECTOR == 0 else widest), WARP)


@functools.cache
def layout_of(size: int, lanes: int) -> Layout:
    vector = VECTOR if size % VECTOR == 0 and size > lanes else 1
    copies = max(lanes // _power_of_two_from(size), 1)
    return Layout(size, lanes, vector, copies, -(-size * copies // (lanes * vector)))


def own_slots(reader: Layout, source: Layout, positions: np.ndarray) -> list[int] | None:
    """For each slot of `reader`, the slot in which every lane itself holds what it reads there."""
    if not (reader.is_unrolled and source.is_unrolled):
        return None
    held, slots = source.features(), []
    for features in reader.features().T:
        exists = features < reader.size
        matches = (held[exists] == positions[features[exists], None]).all(0)
        if not matches.any():
            return None
        slots.append(int(matches.argmax()))
    return slots


def round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


def _power_of_two_from(count: int) -> int:
    return 1 << (count - 1).bit_length()
