"""The CUDA graph capture in progress, and the memory that its work so far may read or write.

The driver is asked, not PyTorch, so that compiled code and other libraries' kernels count too.
"""

import bisect
import ctypes
import functools
from collections.abc import Iterable
from ctypes import POINTER, byref, c_size_t, c_uint, c_void_p
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from edgefuse.context import current_stream, is_cuda

# Values of CUgraphNodeType. Host calls, events and allocations touch no tensor.
_KERNEL, _MEMCPY, _MEMSET = 0, 1, 2
_HARMLESS_NODES = (3, 5, 6, 7, 8, 9, 10, 11)
_PARAMETER_BUFFER, _PARAMETER_BUFFER_SIZE = 1, 2
_COPY_PARAMETER_BYTES = 256


class _KernelNode(ctypes.Structure):
    """CUDA_KERNEL_NODE_PARAMS_v2."""

    _fields_ = (
        ("function", c_void_p),
        ("geometry", c_uint * 7),
        ("arguments", POINTER(c_void_p)),
        ("extra", POINTER(c_void_p)),
        ("kernel", c_void_p),
        ("context", c_void_p),
    )


class Addresses:
    """A set that holds every address in some kernels' arguments, among other numbers."""

    def __init__(self, by_node: list[list[int] | None]) -> None:
        self._is_unknown = None in by_node
        self._sorted = sorted({word for words in by_node for word in words or ()})

    def add(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            bisect.insort(self._sorted, tensor.data_ptr())

    def touch(self, storages: Iterable[UntypedStorage]) -> bool:
        """Whether any of them may lie in one of these."""
        for storage in storages:
            start, words = storage.data_ptr(), self._sorted
            if bisect.bisect_left(words, start) < bisect.bisect_left(words, start + len(storage)):
                return True
        return self._is_unknown


class Capture:
    """There is one object for a capture, whichever of its streams is current."""

    def __init__(self, graph: int) -> None:
        self._graph = c_void_p(graph)
        self.asserted: list[Any] = []
        """The bounds of ids that it checks by a device assertion, which ends the process's work."""
        self._by_node: dict[int, list[int] | None] = {}

    def count_nodes(self) -> int:
        count = c_size_t()
        _call("cuGraphGetNodes", self._graph, None, byref(count))
        if count.value > len(self._by_node):
            nodes = (c_void_p * count.value)()
            _call("cuGraphGetNodes", self._graph, nodes, byref(count))
            for node in filter(None, nodes):
                if node not in self._by_node:
                    self._by_node[node] = _words_of(c_void_p(node))
        return count.value

    def addresses(self, since: int = 0) -> Addresses:
        """Those of the nodes that were added after `count_nodes` gave `since`."""
        self.count_nodes()
        return Addresses(list(self._by_node.values())[since:])


def current_capture(device: torch.device) -> Capture | None:
    if not is_cuda(device) or not torch.cuda.is_current_stream_capturing():
        return None
    status, number, graph = ctypes.c_int(), ctypes.c_uint64(), c_void_p()
    stream = c_void_p(current_stream(device))
    _call("cuStreamGetCaptureInfo_v2", stream, *map(byref, (status, number, graph)), None, None)
    return _capture(number.value, graph.value)


_capture = functools.lru_cache(maxsize=16)(lambda number, graph: Capture(graph))


def _words_of(node: c_void_p) -> list[int] | None:
    """The aligned 64-bit words of a node's arguments; None if they cannot be read."""
    kind = ctypes.c_int()
    _call("cuGraphNodeGetType", node, byref(kind))
    if kind.value in _HARMLESS_NODES:
        return []
    if kind.value in (_MEMCPY, _MEMSET):
        parameters = ctypes.create_string_buffer(_COPY_PARAMETER_BYTES)
        name = "Memcpy" if kind.value == _MEMCPY else "Memset"
        _call(f"cuGraph{name}NodeGetParams", node, parameters)
        return _words(parameters.raw)
    if kind.value != _KERNEL or not hasattr(_driver(), "cuFuncGetParamInfo"):  # before CUDA 12.4
        return None
    kernel = _KernelNode()
    if _driver().cuGraphKernelNodeGetParams_v2(node, byref(kernel)):
        return None
    if kernel.extra:
        options = dict(zip(kernel.extra[0:4:2], kernel.extra[1:4:2], strict=True))
        size = c_size_t.from_address(options[_PARAMETER_BUFFER_SIZE]).value
        return _words(ctypes.string_at(options[_PARAMETER_BUFFER], size))
    sizes = _argument_sizes(kernel)
    arguments = map(ctypes.string_at, kernel.arguments[: len(sizes)], sizes) if sizes else ()
    return [word for argument in arguments for word in _words(argument)] if sizes else None


def _argument_sizes(kernel: _KernelNode) -> list[int]:
    query = _driver().cuFuncGetParamInfo if kernel.function else _driver().cuKernelGetParamInfo
    handle, offset, size = c_void_p(kernel.function or kernel.kernel), c_size_t(), c_size_t()
    sizes: list[int] = []
    while not query(handle, c_size_t(len(sizes)), byref(offset), byref(size)):
        sizes.append(size.value)
    return sizes


def _words(data: bytes) -> list[int]:
    return memoryview(data[: len(data) // 8 * 8]).cast("Q").tolist()


def _call(function: str, *arguments: Any) -> None:
    if failure := getattr(_driver(), function)(*arguments):
        raise RuntimeError(f"the CUDA driver's {function} failed with error {failure}")


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")
