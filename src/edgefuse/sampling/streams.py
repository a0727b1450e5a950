"""The CUDA streams on which batches are prepared while the caller's stream trains.

These are `torch.Stream`s, whose methods take a fraction of the time of `torch.cuda`'s.
"""

import functools
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.accelerator import current_stream

from edgefuse.graph.store import outside_inference_mode

_MOST_QUEUED_STEPS = 2
_INLINE_BYTES = 2**16
"""Up to here, CUDA copies pageable memory without making the host wait for the stream."""


class Enqueued(NamedTuple):
    """A result whose tensors are complete once these events are."""

    value: Any
    events: list[torch.Event]

    def wait(self) -> Any:
        for event in self.events:
            event.synchronize()
        return self.value


class SideStreams:
    """One for each GPU among `devices`. With none, everything here is a plain call."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self.gpus = [device for device in dict.fromkeys(devices) if device.type == "cuda"]
        self._streams = [_side_stream(device) for device in self.gpus]
        self._turns: deque[torch.Event] = deque()

    def __enter__(self) -> "SideStreams":
        self.follow_caller()
        return self

    def __exit__(self, *_: object) -> None:
        """Work that nobody will use may still read memory that the caller's stream then frees."""
        for stream in self._streams:
            current_stream(stream.device).wait_stream(stream)

    def follow_caller(self) -> None:
        """Later work sees what the caller's streams have been given so far."""
        for stream in self._streams:
            stream.wait_stream(current_stream(stream.device))

    def run(self, work: Callable[[Any], Any], job: Any) -> Enqueued:
        value = _run_on(self._streams, lambda: outside_inference_mode(lambda: work(job)))
        return Enqueued(value, [stream.record_event() for stream in self._streams])

    def hand_over(self, result: Enqueued) -> Any:
        """Makes a result safe to use, and to free, on the caller's streams."""
        for device, event in zip(self.gpus, result.events, strict=True):
            stream = current_stream(device.index)
            # A batch's memory is free only when its step has run, so the host must not run away.
            self._turns.append(stream.record_event())
            if len(self._turns) > _MOST_QUEUED_STEPS * len(self.gpus):
                self._turns.popleft().synchronize()
            stream.wait_event(event)
            _record(result.value, stream, device)
        return result.value


def deliver(tensor: Tensor, device: torch.device) -> Tensor:
    """The tensor on `device`. The host waits only for a copy that it could read itself."""
    if tensor.device == device:
        return tensor
    if device.type != "cuda":
        return tensor.to(device)
    is_large = tensor.layout == torch.strided and tensor.nbytes > _INLINE_BYTES
    if is_large and tensor.is_cpu and not tensor.requires_grad:
        tensor = tensor.contiguous().pin_memory()
    return tensor.to(device, non_blocking=True)


@functools.cache
def _side_stream(device: torch.device) -> torch.Stream:
    """Kept, since PyTorch's allocator has a pool for each stream. Its short kernels go first."""
    return torch.Stream(device, priority=-1)


def _run_on(streams: list[torch.Stream], work: Callable[[], Any]) -> Any:
    if not streams:
        return work()
    # A stream object remembers what it replaced, so threads cannot share one.
    with torch.Stream(streams[0].stream_id, streams[0].device_index, streams[0].device_type):
        return _run_on(streams[1:], work)


def _record(values: Any, stream: torch.Stream, device: torch.device) -> None:
    """Tells the allocator that `stream` uses the tensors in these nested tuples and dicts."""
    for value in values.values() if isinstance(values, dict) else values:
        if isinstance(value, (dict, tuple)):
            _record(value, stream, device)
        elif isinstance(value, Tensor) and value.device == device:
            for part in _dense_parts(value):
                part.record_stream(stream)


def _dense_parts(tensor: Tensor) -> tuple[Tensor, ...]:
    if tensor.layout == torch.strided:
        return (tensor,)
    if tensor.layout == torch.sparse_coo:
        return tensor._indices(), tensor._values()
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return tensor.crow_indices(), tensor.col_indices(), tensor.values()
    return tensor.ccol_indices(), tensor.row_indices(), tensor.values()
