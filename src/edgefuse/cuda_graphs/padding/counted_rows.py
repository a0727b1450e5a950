"""Launches the kernels of csrc/padding/, which stop at a matrix's last real row by themselves."""

import functools
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from edgefuse.backends.card import sm_count
from edgefuse.context import is_tracing
from edgefuse.native import BuildError, nvrtc
from edgefuse.resources import resource_dir

_FORMATS = {torch.float32: "float", torch.bfloat16: "BFloat16Bits", torch.float16: "Float16Bits"}
_MOST_ROWS = 2**14
_MOST_BLOCKS = 2048
_CHANNELS, _THREADS = 8, 1024


class CountedRows(NamedTuple):
    """A matrix on a GPU, and the number of its real rows."""

    data: Tensor
    num_real: Tensor
    entry: Callable[..., None]

    @classmethod
    def of(cls, data: Tensor, count: Callable[[], Tensor]) -> "CountedRows | None":
        """None where PyTorch's operations do the same. Inductor, which traces, fuses those."""
        if is_tracing() or not data.is_cuda or data.dim() != 2 or not data.numel():
            return None
        entry = load(data.dtype, data.device)
        return cls(data, count(), entry) if entry else None

    def is_small(self, results: int = 1) -> bool:
        """For a sum with that many results for each channel. Blocks do not split the rows."""
        rows, width = self.data.shape
        return rows <= _MOST_ROWS and 0 < results * width <= _MOST_BLOCKS * _CHANNELS

    def launch(
        self, name: str, tensors: Sequence[Tensor | None], *numbers: float, results: int = 1
    ) -> None:
        """A sum's arguments are this matrix, and then these. What it writes is contiguous."""
        rows, width = self.data.contiguous(), self.data.shape[1]
        held = [None if each is None else each.contiguous() for each in tensors]
        words = [rows.data_ptr(), self.num_real.data_ptr(), width]
        words += [0 if each is None else each.data_ptr() for each in held]
        packed = struct.pack(f"{len(words)}q{len(numbers)}f", *words, *numbers)
        self.entry(f"edgefuse_{name}", (-(-width // _CHANNELS), results), _THREADS, packed)

    def sum(self, ids: Tensor | None = None, results: int = 1) -> Tensor:
        sums = self.data.new_empty(results, self.data.shape[1])
        self.launch("sum_rows", [None if ids is None else ids.long(), sums], results=results)
        return sums

    def zero_padding(self) -> Tensor:
        """In place, so that the real rows are not copied. The matrix must be contiguous."""
        data, start = self.data, self.data.data_ptr()
        packed = struct.pack(
            "4q", start, start + data.nbytes, self.num_real.data_ptr(), data.shape[1]
        )
        self.entry("edgefuse_zero_padding", (2 * sm_count(data.device), 1), _THREADS, packed)
        return data


def source_for(dtype: torch.dtype) -> str:
    text = (resource_dir("csrc") / "padding" / "counted_rows.cuh").read_text("utf-8")
    return f"#define STORED {_FORMATS[dtype]}\n{text}"


@functools.cache
def load(dtype: torch.dtype, device: torch.device) -> Callable[..., None] | None:
    try:
        return nvrtc.load(source_for(dtype), device) if dtype in _FORMATS else None
    except (BuildError, ImportError):
        return None
