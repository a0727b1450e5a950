"""Brings the rows of an attribute from host memory, or a mapped file, to the device."""

import contextlib
import math
import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor

from edgefuse.sampling.fetching.gather import gather_rows, is_plain
from edgefuse.sampling.kernels import HOST, kernels_on
from edgefuse.sampling.streams import deliver


class HostRows:
    """A GPU reads pinned rows itself. Any others are gathered by the host, and then copied."""

    def __init__(self, values: Tensor | np.ndarray, device: torch.device, pin: bool) -> None:
        self._values, self._layout, self._device = values, _layout_of(values), device
        self._cached: Tensor | None = None
        self._places: Tensor | None = None
        self.is_direct = False
        if isinstance(values, Tensor) and values[:1].is_contiguous() and kernels_on(device):
            self._lock = PageLock.on(values, device, pin)
            self.is_direct = self._lock is not None or values.is_pinned()

    @staticmethod
    def suits(values: Any, device: torch.device) -> bool:
        """Whether these are plain numbers that are not yet in the device's own memory."""
        if isinstance(values, np.ndarray):
            return values.dtype.kind in "biufc" and values.size > 0
        return is_plain(values) and values.is_cpu and device.type == "cuda"

    @property
    def row_bytes(self) -> int:
        return math.prod(self._values.shape[1:]) * self._values.itemsize

    def serves(self, values: Any) -> bool:
        return values is self._values and _layout_of(values) == self._layout

    def cache(self, ids: Tensor, places: Tensor) -> None:
        """Keeps copies of these rows. `places` has every row's place among them, or -1."""
        self._cached, self._places = self.take(ids), places

    def take(self, ids: Tensor) -> Tensor:
        device, cached, places = self._device, self._cached, self._places
        if self.is_direct:
            return gather_rows(self._values, deliver(ids, device), cached, places)
        if cached is None or places is None:
            return take_on_host(self._values, 0, ids.to(HOST), device)
        ids = deliver(ids, device)
        found = places.index_select(0, ids)
        missing = (found < 0).nonzero().flatten()
        rest = take_on_host(self._values, 0, ids[missing].to(HOST), device)
        return cached.index_select(0, found.clamp_(min=0)).index_copy_(0, missing, rest)


def take_on_host(values: Tensor | np.ndarray, dim: int, ids: Tensor, device: torch.device) -> Any:
    if isinstance(values, np.ndarray):
        # Not `take`, which first copies the whole of an array that is not contiguous.
        rows = np.asarray(values)[(slice(None),) * (dim % values.ndim) + (ids.numpy(),)]
        if rows.dtype.kind not in "biufc":  # text or objects
            return rows
        rows = rows.astype(rows.dtype.newbyteorder("="), order="C", copy=False)
        return deliver(torch.from_numpy(rows), device)
    if device.type != "cuda" or values.requires_grad or values.is_sparse:
        return deliver(values.index_select(dim, ids), device)
    shape = list(values.shape)
    shape[dim] = len(ids)
    pinned = torch.empty(shape, dtype=values.dtype, device=HOST, pin_memory=True)
    return deliver(torch.index_select(values, dim, ids, out=pinned), device)


class PageLock:
    """Pins a tensor's memory where it lies, for as long as this lives. Nothing is copied."""

    @classmethod
    def on(cls, values: Tensor, device: torch.device, may_lock: bool) -> "PageLock | None":
        """Loaders of the same data share one. None if it is needless, or refused."""
        storage = values.untyped_storage()
        start, size = storage.data_ptr(), storage.nbytes()
        if (lock := _locks.get(start)) is not None:
            return lock if size <= lock._size else None
        if not may_lock or values.is_pinned() or _is_in_file(start):
            return None
        anchor = torch.empty(0, device=device)
        if not kernels_on(device).lock_pages(start, size, anchor):
            return None
        lock = _locks[start] = cls(size)
        weakref.finalize(lock, _unlock, start, anchor, storage).atexit = False
        return lock

    def __init__(self, size: int) -> None:
        self._size = size


_locks: weakref.WeakValueDictionary[int, PageLock] = weakref.WeakValueDictionary()


def _unlock(start: int, anchor: Tensor, _kept_until_now: torch.UntypedStorage) -> None:
    kernels_on(anchor.device).lock_pages(start, 0, anchor)


def _is_in_file(address: int) -> bool:
    """Pinning a mapped file would read all of it, and might give each rank a copy."""
    with contextlib.suppress(OSError), open("/proc/self/maps", errors="replace") as mappings:
        for mapping in mappings:
            span, access, _offset, _device, inode, *path = mapping.split()
            start, end = (int(bound, 16) for bound in span.split("-"))
            if start <= address < end:
                is_shared_memory = access.endswith("s") and "".join(path).startswith("/dev/")
                return inode != "0" and not is_shared_memory
    return True


def _layout_of(values: Tensor | np.ndarray) -> tuple[Any, ...]:
    if isinstance(values, Tensor):
        return values.data_ptr(), values.shape, values.stride(), values.dtype, values.requires_grad
    return values.shape, values.dtype
