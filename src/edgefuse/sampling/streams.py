"""The CUDA streams on which batches are prepared while the caller's stream trains.

These are `torch.Stream`s, whose methods take a fraction of the time of `torch.cuda`'s.
"""

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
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
        with contextlib.ExitStack() as stack:
            for stream in self._streams:
                # A stream object remembers what it replaced, so threads cannot share one.
                stack.enter_context(
                    torch.Stream(stream.stream_id, stream.device_index, stream.device_type)
                )
            value = outside_inference_mode(lambda: work(job))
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
            for tensor in _dense_tensors(result.value):
                if tensor.device == device:
                    tensor.record_stream(stream)
        return result.value


def deliver(tensor: Tensor, device: torch.device) -> Tensor:
    """The tensor on `device`. The host waits only for a copy that it could read itself."""
    if tensor.device == device:
        return tensor
    if device.type != "cuda":
        return tensor.to(device)
    is_plain = tensor.is_cpu and tensor.layout == torch.strided and not tensor.requires_grad
    if is_plain and tensor.nbytes > _INLINE_BYTES:
        tensor = tensor.contiguous().pin_memory()
    return tensor.to(device, non_blocking=True)


@functools.cache
def _side_stream(device: torch.device) -> torch.Stream:
    """Kept, since PyTorch's allocator has a pool for each stream. Its short kernels go first."""
    return torch.Stream(device, priority=-1)


def _dense_tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        if value.layout == torch.strided:
            yield value
        elif value.layout == torch.sparse_coo:
            yield from (value._indices(), value._values())
        elif value.layout == torch.sparse_csr:
            yield from (value.crow_indices(), value.col_indices(), value.values())
        elif value.layout == torch.sparse_csc:
            yield from (value.ccol_indices(), value.row_indices(), value.values())
    elif isinstance(value, (dict, tuple)):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _dense_tensors(each)
