"""The CUDA streams on which batches are prepared while the caller's stream trains."""

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

_MOST_QUEUED_STEPS = 2


class Enqueued(NamedTuple):
    """A result whose tensors are complete once these events are."""

    value: Any
    events: list[torch.cuda.Event]

    def wait(self) -> Any:
        for event in self.events:
            event.synchronize()
        return self.value


class SideStreams:
    """One for each GPU among `devices`. With none, everything here is a plain call."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self.gpus = [device for device in dict.fromkeys(devices) if device.type == "cuda"]
        self._streams = [_side_stream(device) for device in self.gpus]
        self._turns: deque[torch.cuda.Event] = deque()

    def __enter__(self) -> "SideStreams":
        for stream in self._streams:
            stream.wait_stream(torch.cuda.current_stream(stream.device))
        return self

    def __exit__(self, *_: object) -> None:
        """Work that nobody will use may still read memory that the caller's stream then frees."""
        for stream in self._streams:
            torch.cuda.current_stream(stream.device).wait_stream(stream)

    def run(self, work: Callable[[Any], Any], job: Any) -> Enqueued:
        with contextlib.ExitStack() as stack:
            for stream in self._streams:
                stack.enter_context(torch.cuda.stream(stream))
            value = work(job)
        return Enqueued(value, [stream.record_event() for stream in self._streams])

    def hand_over(self, result: Enqueued) -> Any:
        """Makes a result safe to use, and to free, on the caller's streams."""
        for device, event in zip(self.gpus, result.events, strict=True):
            stream = torch.cuda.current_stream(device)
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
    return (tensor.contiguous().pin_memory() if is_plain else tensor).to(device, non_blocking=True)


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Kept, since PyTorch's allocator has a pool for each stream. Its short kernels go first."""
    return torch.cuda.Stream(device, priority=-1)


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
