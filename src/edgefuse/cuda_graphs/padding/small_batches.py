"""Launches the kernels of csrc/padding/, which stop at a matrix's last real row by themselves."""

import functools
import struct
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from edgefuse.context import is_tracing
from edgefuse.cuda_graphs.padding.frame import Padded
from edgefuse.native import BuildError, nvrtc
from edgefuse.resources import resource_dir

_FORMATS = {torch.float32: "float", torch.bfloat16: "BFloat16Bits", torch.float16: "Float16Bits"}
_MOST_ROWS = 2**14
"""Since blocks split only the channels."""
_MOST_BLOCKS = 2048
_CHANNELS, _THREADS = 8, 1024


def takes(x: Padded, results: int = 1) -> bool:
    """With that many results for each channel. Inductor, which traces, fuses its own."""
    if is_tracing() or not x.data.is_cuda or len(x.shape) != 2 or x.padded() != (0,):
        return False
    is_small = len(x.data) <= _MOST_ROWS and 0 < results * x.shape[1] <= _MOST_BLOCKS * _CHANNELS
    return is_small and load(x.data.dtype, x.data.device) is not None


def launch(
    name: str, x: Padded, tensors: Sequence[Tensor | None], *numbers: float, results: int = 1
) -> None:
    """The kernel's arguments are `x`, and then these. Those that it writes are contiguous."""
    rows, width = x.data.contiguous(), x.shape[1]
    held = [None if each is None else each.contiguous() for each in tensors]
    words = [rows.data_ptr(), x.frame.number(x.shape[0]).data_ptr(), width]
    words += [0 if each is None else each.data_ptr() for each in held]
    packed = struct.pack(f"{len(words)}q{len(numbers)}f", *words, *numbers)
    entry = load(rows.dtype, rows.device)
    assert entry is not None
    entry(f"edgefuse_{name}", (-(-width // _CHANNELS), results), _THREADS, packed)


def sum_rows(x: Padded, ids: Tensor | None = None, results: int = 1) -> Tensor:
    sums = x.data.new_empty(results, x.shape[1])
    launch("sum_rows", x, [None if ids is None else ids.long(), sums], results=results)
    return sums


def source_for(dtype: torch.dtype) -> str:
    text = (resource_dir("csrc") / "padding" / "small_batches.cuh").read_text("utf-8")
    return f"#define STORED {_FORMATS[dtype]}\n{text}"


@functools.cache
def load(dtype: torch.dtype, device: torch.device) -> Callable[..., None] | None:
    try:
        return nvrtc.load(source_for(dtype), device) if dtype in _FORMATS else None
    except (BuildError, ImportError):  # PyTorch's operations then do the same
        return None
