"""The edges of a graph, and everything that has been derived from them."""

import os
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from edgefuse.context import current_stream
from edgefuse.graph.capture import current_capture

T = TypeVar("T")
_MOST_BOUND = 256


class Built(NamedTuple):
    """A value that holds tensors, and the CUDA streams that have waited for them."""

    value: Any
    built_on: int
    ready_on: set[int]

    def share(self, device: torch.device) -> None:
        """Makes it safe to use on the current stream."""
        stream = torch.cuda.current_stream(device)
        if self.built_on:
            stream.wait_stream(torch.cuda.ExternalStream(self.built_on, device))
        else:
            stream.wait_stream(torch.cuda.default_stream(device))
        tree_map_only(Tensor, lambda tensor: tensor.record_stream(stream), self.value)
        self.ready_on.add(stream.cuda_stream)


class EdgeStore:
    """What a Graph and its views share.

    A prepared store owns checked int32 ids. A traced store only names the tensors of a program
    that is being traced or transformed, and keeps nothing.
    """

    chunks: tuple[int | None, int | None] = (None, None)
    """The longest uncut row by destination and by source; None leaves it to `chunk_size`."""
    longest_rows: tuple[int, ...] | None = None
    """The most edges into one node and out of one, if `optimize` has looked."""
    is_optimized = False
    is_short_lived = False
    """It serves one step or one call, so a layer must not optimize it."""
    _key_bytes: bytearray

    def __init__(
        self, edge_index: Tensor, num_src: int, num_dst: int, key: Any = None, traced: bool = False
    ) -> None:
        self.edge_index = edge_index
        self.num_src = num_src
        self.num_dst = num_dst
        self.key: Tensor | None = key
        """One int64 on the CPU. By its value, an operator finds the prepared store of these ids."""
        self.traced = traced
        self.device = edge_index.device
        self._entries: dict[Hashable, Built] = {}
        self.bound: dict[Hashable, Any] = {}
        """What has been decided for each signature of a call. See ops/primitive.py."""

    def with_key(self) -> "EdgeStore":
        """Itself, ready for a traced program. The graph of one eager step needs no key."""
        if self.key is None and not self.traced:
            # Random, because an exported program may take a key to another process.
            buffer = self._key_bytes = bytearray(os.urandom(8))
            _by_key[memoryview(buffer).cast("q")[0]] = self
            self.key = outside_inference_mode(lambda: torch.frombuffer(buffer, dtype=torch.int64))
        return self

    def owning_key(self) -> Tensor:
        """A copy of `key` that keeps this store alive for as long as its own memory lives."""
        buffer = _Owner(self.with_key()._key_bytes)
        buffer.store = self
        return torch.frombuffer(buffer, dtype=torch.int64)

    def keep_bound(self, key: Hashable, value: Any) -> None:
        if current_capture(self.device) is None:  # or it may point at that capture's memory
            if len(self.bound) >= _MOST_BOUND:
                self.bound.clear()
            self.bound[key] = value

    def derived(self, key: Hashable, build: Callable[[], T]) -> T:
        """`build()`, computed once and safe to use on the current stream."""
        stream = current_stream(self.device)
        entry = self._entries.get(key)
        if entry is not None and stream in entry.ready_on:
            return entry.value
        if (capture := current_capture(self.device)) is not None:
            if entry is not None:  # a capture starts by waiting for the device
                return entry.value
            # What a capture builds exists only while that CUDA graph is replayed.
            key = (key, capture)
            entry = self._entries.get(key)
        if entry is None:
            entry = self._entries[key] = Built(outside_inference_mode(build), stream, {stream})
        elif stream not in entry.ready_on:
            entry.share(self.device)
        return entry.value


class _Owner(bytearray):
    store: EdgeStore


_by_key: "weakref.WeakValueDictionary[int, EdgeStore]" = weakref.WeakValueDictionary()


def store_with_key(key: Tensor) -> EdgeStore | None:
    return _by_key.get(key.tolist()[0])


def outside_inference_mode(build: Callable[[], T]) -> T:
    """What is kept may serve a later training step, which cannot use inference tensors."""
    if not torch.is_inference_mode_enabled():
        return build()
    with torch.inference_mode(False):
        return build()
