"""How the calling code is being run: traced or not, on which stream, and with which backend."""

import contextlib
import ctypes
import functools
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import _TorchDispatchModeKey
from torch.autograd import forward_ad

_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch

generation = 0
"""Raised when the tuned settings or the loaded kernels change, so that calls are bound again."""


def is_tracing() -> bool:
    """Whether a compiler, an exporter, `make_fx` or a fake mode runs this call.

    Tensors may then have no data, and what they hold now must not shape the program.
    """
    return (
        torch.compiler.is_dynamo_compiling()
        or torch.compiler.is_exporting()
        or torch._C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
        or torch._C._get_dispatch_mode(_TorchDispatchModeKey.PROXY) is not None
        or torch._C._get_dispatch_mode(_TorchDispatchModeKey.FAKE) is not None
    )


def is_transformed(gradients: Sequence[Tensor] = ()) -> bool:
    """Whether `torch.func` or forward-mode autograd is active, for which kernels have no rules.

    Likewise if a gradient stands for several, as with `jacobian(vectorize=True)`.
    """
    if forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
        return True
    return not torch.compiler.is_dynamo_compiling() and any(
        map(torch._C._functorch.is_legacy_batchedtensor, gradients)
    )


def is_intercepted() -> bool:
    """Whether a tracer, a transform or any other dispatch mode sees each operation.

    It must then see the same ones whatever is cached, and none that works in place: selective
    checkpointing, for one, matches those of two passes and keeps their results.
    """
    return (
        torch.compiler.is_dynamo_compiling()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
        or forward_ad._current_level >= 0
        or torch._C._are_functorch_transforms_active()
    )


def with_memory(gradient: Tensor) -> Tensor:
    """Autograd may pass zeros that have none, as from the second derivative of `abs`."""
    if torch.compiler.is_dynamo_compiling() or not gradient._is_zerotensor():
        return gradient
    return torch.zeros(gradient.shape, dtype=gradient.dtype, device=gradient.device)


def is_exporting() -> bool:
    """In code that Dynamo traces, PyTorch 2.11's own function is true under `torch.compile` too."""
    return torch.compiler.is_exporting()


# `torch.compiler.assume_constant_result`, without its slow import of the compiler.
is_exporting._dynamo_marked_constant = True  # type: ignore[attr-defined]


def is_exporting_to_onnx() -> bool:
    return torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export()


def current_stream(device: torch.device) -> int:
    """The raw handle, or 0 on other devices. `torch.cuda.current_stream` is 20 times slower."""
    return torch._C._cuda_getCurrentRawStream(device.index) if is_cuda(device) else 0


@functools.cache
def is_cuda(device: torch.device) -> bool:
    return device.type == "cuda"  # builds a string, which is slow for a path this hot


class Selection(NamedTuple):
    """What `use_backend` has set: a default, and copies of backends that have settings."""

    default: str = "auto"
    configured: tuple[Any, ...] = ()


class _ThreadState(threading.local):
    selection = Selection()
    is_tracing_for_replay = False


# The selection is kept twice. The compiler can guard on a `threading.local`, and autograd carries
# PyTorch's own thread state to the threads on which it recomputes a checkpoint.
_thread = _ThreadState()
_AUTOGRAD_KEY = "edgefuse.backend"


def is_tracing_for_replay() -> bool:
    """Whether the tracer is that of `ef.capture`, whose program keeps our kernels."""
    return _thread.is_tracing_for_replay


@contextlib.contextmanager
def tracing_for_replay() -> Iterator[None]:
    _thread.is_tracing_for_replay = True
    try:
        yield
    finally:
        _thread.is_tracing_for_replay = False


def selection() -> Selection:
    if not torch.compiler.is_dynamo_compiling() and torch._C._is_key_in_tls(_AUTOGRAD_KEY):
        return torch._C._get_obj_in_tls(_AUTOGRAD_KEY)[0]
    return _thread.selection


def set_selection(chosen: Selection) -> None:
    _thread.selection = chosen
    if torch.compiler.is_dynamo_compiling():
        return
    if not torch._C._is_key_in_tls(_AUTOGRAD_KEY):
        cell = [chosen]
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(cell))  # PyTorch 2.11 takes no reference
        torch._C._stash_obj_in_tls(_AUTOGRAD_KEY, cell)
    torch._C._get_obj_in_tls(_AUTOGRAD_KEY)[0] = chosen
