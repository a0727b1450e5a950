"""Starts and ends a CUDA graph capture, so that neither a failure nor another thread is harmed."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from edgefuse.graph.capture import Capture, current_capture
from edgefuse.timer import collector_paused

# PyTorch's allocators may still point at a graph whose capture failed.
_abandoned: list[torch.cuda.CUDAGraph] = []


@contextlib.contextmanager
def capturing(
    graph: torch.cuda.CUDAGraph, stream: torch.cuda.Stream, pool: Any = None
) -> Iterator[Capture]:
    """By default the graph gets a memory pool of its own."""
    torch.cuda.synchronize(stream.device)
    if pool is None:
        torch.cuda.empty_cache()  # a new pool cannot use what is cached
        pool = torch.cuda.graph_pool_handle()
    # The collector might destroy an older CUDA graph, which is forbidden during a capture.
    with torch.cuda.stream(stream), collector_paused():
        # By default CUDA would also refuse other threads' calls, such as a prefetcher's.
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            capture = current_capture(stream.device)
            assert capture is not None
            yield capture
            graph.capture_end()
        except BaseException:
            _abandon(graph, pool, stream.device)
            raise


@contextlib.contextmanager
def on_stream(stream: torch.cuda.Stream | None) -> Iterator[None]:
    """After the current stream's work so far, and before its next."""
    if stream is None:
        yield
        return
    outer = torch.cuda.current_stream(stream.device)
    stream.wait_stream(outer)
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        outer.wait_stream(stream)


def _abandon(graph: torch.cuda.CUDAGraph, pool: tuple[int, int], device: torch.device) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a graph is empty
        with contextlib.suppress(RuntimeError):
            graph.capture_end()
            return
        # CUDA has voided the capture, and PyTorch then leaves its allocator and its random
        # generator in capture mode. An empty capture brings the generator back.
        _abandoned.append(graph)
        with contextlib.suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(device.index, pool)
            torch._C._cuda_releasePool(device.index, pool)
        empty = torch.cuda.CUDAGraph()
        empty.capture_begin(capture_error_mode="thread_local")
        empty.capture_end()
