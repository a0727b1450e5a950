"""Converts plain tensors of ids once, for all the layers and steps that are given the same ids.

Their address only finds a candidate, and then their contents decide. Neither a tensor's identity
nor its version shows a write by a compiler, NumPy, another process or a CUDA graph replay.
"""

import contextlib
import dataclasses
import weakref
from collections.abc import Hashable, Iterator
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from edgefuse.context import current_stream
from edgefuse.graph.capture import Capture, current_capture
from edgefuse.graph.convert import convert_csr, convert_edge_list, int32_copy
from edgefuse.graph.rows import ID_KERNELS
from edgefuse.graph.store import Built, EdgeStore

LATEST_KEPT = 3
"""This many graphs stay, whatever their size."""
KEPT_BYTES = 32 * 2**20
"""More of them stay while all together hold less than this."""
_LEAST_BYTES = 2**18
"""What the smallest graph counts for, which bounds their number."""
SHORT_LIVED = "_edgefuse_short_lived"
"""An attribute of an `edge_index` that serves one step, so that no layer optimizes its graph."""
_describe = attrgetter("shape", "dtype", "device")


@dataclasses.dataclass(slots=True)
class Conversion:
    store: EdgeStore
    copies: list[Tensor]
    """What the caller's arrays held."""
    memory: "weakref.ref[Any]"
    """Of the caller's ids. The entry goes when that does."""
    size: int
    recorded: tuple[int, Built] | None = None
    """If a capture made it: how many nodes that had afterwards, and on which stream."""
    graph: Any = None
    """The `Graph` over `store`, once a layer has made one."""


class Use(NamedTuple):
    """A conversion, and the caller's arrays that it stood for."""

    arrays: list[Tensor]
    conversion: Conversion


Uses = dict[Hashable, Use]

# Oldest first. Each change is one operation on it, so threads and finalisers need no lock.
_conversions: dict[Hashable, Conversion] = {}
_listeners: list[Uses] = []
_offers: dict[Capture, tuple[Uses, Uses]] = {}


def clear_cache() -> None:
    """Frees the graphs that the layers made from `edge_index` tensors. No result depends on it."""
    _conversions.clear()


def find(
    arrays: list[Tensor],
    sizes: tuple[int, ...],
    origin: Tensor | None = None,
    wraps: tuple[bool, ...] = (),
) -> Conversion:
    """For `[edge_index]` and both node counts, or CSR's `[indptr, indices]` and that of sources.

    `origin` is the lasting tensor that a temporary `edge_index` was computed from. In a row of an
    `edge_index` that `wraps`, a negative id counts from the end, as it does in indexing.
    """
    places = tuple(map(Tensor.data_ptr, arrays)) if origin is None else origin.data_ptr()
    key = (places, sizes, *map(Tensor.stride, arrays), *map(_describe, arrays))
    origin = arrays[-1] if origin is None else origin
    if origin.is_cuda and torch.cuda.is_current_stream_capturing():
        return _find_in_capture(key, origin, arrays, sizes, wraps if any(wraps) else ())
    found = _conversions.pop(key, None)
    if found is not None and equal_ids(arrays, found.copies):
        _conversions[key] = found
    else:
        del found  # a backward pass may still hold it; if not, this makes room
        try:
            found = _convert(key, origin, arrays, sizes)
        except ValueError:
            if not any(wraps):
                raise
            return find([_wrapped(arrays[0], sizes, wraps)], sizes)
    for uses in _listeners:
        uses[key] = Use([array.detach() for array in arrays], found)
    return found


def _wrapped(edge_index: Tensor, sizes: tuple[int, ...], wraps: tuple[bool, ...]) -> Tensor:
    rows = zip(edge_index, sizes, wraps, strict=True)
    return torch.stack([ids.where(ids >= 0, ids + n) if wrap else ids for ids, n, wrap in rows])


@contextlib.contextmanager
def listing_uses() -> Iterator[Uses]:
    """Yields a dictionary that fills with the conversions that eager code uses."""
    global _listeners
    uses: Uses = {}
    _listeners = [*_listeners, uses]
    try:
        yield uses
    finally:
        _listeners = [each for each in _listeners if each is not uses]


@contextlib.contextmanager
def offering(uses: Uses, capture: Capture) -> Iterator[Uses]:
    """Lets a capture take these conversions in place of recording its own, and lists those taken.

    The caller must keep them alive, and check `are_current` before each replay.
    """
    taken: Uses = {}
    _offers[capture] = (uses, taken)
    try:
        yield taken
    finally:
        del _offers[capture]


def is_for_replay() -> bool:
    """Whether `ef.capture` is warming a step up, or recording it."""
    return bool(_listeners or _offers)


def are_current(uses: list[Use]) -> bool:
    arrays = [array for use in uses for array in use.arrays]
    return not uses or equal_ids(arrays, [copy for use in uses for copy in use.conversion.copies])


def equal_ids(ids: list[Tensor], copies: list[Tensor]) -> bool:
    """Whether arrays of ids, on one device, still equal their `int32_copy`. One read-back."""
    device = copies[0].device
    if device not in ID_KERNELS:
        return all(map(torch.equal, ids, copies))
    return ID_KERNELS[device][1](ids, copies, current_stream(device))


def _find_in_capture(
    key: Hashable,
    origin: Tensor,
    arrays: list[Tensor],
    sizes: tuple[int, ...],
    wraps: tuple[bool, ...],
) -> Conversion:
    """Nothing can be compared, so ids count as unchanged only if no recorded work touches them."""
    capture = current_capture(origin.device)
    assert capture is not None
    storages = [array.untyped_storage() for array in arrays]
    offered, taken = _offers.get(capture, ({}, {}))
    if key in offered and not capture.addresses().touch(storages):
        taken[key] = offered[key]
        return offered[key].conversion

    key, stream = (key, capture, wraps), current_stream(origin.device)
    found = _conversions.get(key)
    if found is not None and found.recorded is not None:
        nodes, ids = found.recorded
        if not capture.addresses(since=nodes).touch(storages):
            if stream not in ids.ready_on:
                ids.share(origin.device)
            return found
    found = _convert(key, origin, [_wrapped(arrays[0], sizes, wraps)] if wraps else arrays, sizes)
    found.recorded = (capture.count_nodes(), Built(found.store.edge_index, stream, {stream}))
    return found


def _convert(
    key: Hashable, origin: Tensor, arrays: list[Tensor], sizes: tuple[int, ...]
) -> Conversion:
    if len(arrays) == 1:
        store = convert_edge_list(arrays[0], *sizes)
        store.is_short_lived, copies = SHORT_LIVED in vars(arrays[0]), [store.edge_index]
    else:
        offsets = int32_copy(arrays[0])
        store = convert_csr(arrays[0], arrays[1], *sizes)
        copies = [offsets, store.edge_index[0]]
    forget = _conversions.pop  # bound now: at exit, the module may go before the tensor
    memory = weakref.ref(origin.untyped_storage(), lambda _: forget(key, None))
    with_plans = 24 * store.edge_index.size(1) + 28 * (store.num_src + store.num_dst)
    entry = _conversions[key] = Conversion(store, copies, memory, max(with_plans, _LEAST_BYTES))
    if len(_conversions) > LATEST_KEPT:
        _make_room()
    return entry


def _make_room() -> None:
    sizes = {key: entry.size for key, entry in _conversions.copy().items()}
    total = sum(sizes.values())
    for key in list(sizes)[:-LATEST_KEPT]:
        if total <= KEPT_BYTES:
            return
        total -= sizes[key]
        _drop_if_idle(key)


def _drop_if_idle(key: Hashable) -> None:
    """Dropping a graph that a backward pass holds frees nothing, and the next step may want it.

    An optimized graph is one that the user has said will come again.
    """
    entry = _conversions.get(key)
    if entry is None or entry.store.is_optimized:
        return
    store, rest = weakref.ref(entry.store), (entry.copies, entry.memory, entry.size, entry.recorded)
    _conversions.pop(key, None)
    del entry
    if (held := store()) is not None:
        _conversions[key] = Conversion(held, *rest)
