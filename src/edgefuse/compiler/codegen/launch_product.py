"""Runs a large fp32 matrix product on tensor cores. See csrc/compiler/cuda_product.cuh."""

import functools
import struct
import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from edgefuse.backends.card import sm_count
from edgefuse.compiler.algebra import allows_tf32
from edgefuse.compiler.codegen.launch_chain import chip_of
from edgefuse.native import BuildError, nvrtc

LEAST_WORK = 2**28
"""Multiplications. Below, the GPU saves less time than the launch costs the host."""
SHORTEST_SIDE = 64
_TILE, _CHUNK, _THREADS, _SHARED_BYTES = 128, 64, 256, 192 * 2**10
_LONGEST_SIDE, _LONGEST_STRIDE = 2**30, 2**28
_ALIGNMENT = 4
"""In floats."""


def has_product_kernel(device: torch.device) -> bool:
    """Only Hopper's tensor cores are so far ahead of its fp32 units."""
    chip = chip_of(device)
    return chip is not None and chip.has_wgmma and not allows_tf32()


def is_large(rows: int, inner: int, columns: int) -> bool:
    return rows * inner * columns >= LEAST_WORK and min(rows, inner, columns) >= SHORTEST_SIDE


def product(left: Tensor, right: Tensor, addend: Tensor | None = None) -> Tensor:
    """`addend + left @ right`, with no gradient. What the kernel does not take goes to PyTorch."""
    if left.dtype is torch.float32 and has_product_kernel(left.device):
        sizes = (*left.shape, right.shape[1])
        is_suitable = is_large(*sizes) and max(sizes) <= _LONGEST_SIDE
        if is_suitable and (out := _launch(left, right, addend)) is not None:
            return out
    return left.mm(right) if addend is None else torch.addmm(addend, left, right)


def _launch(left: Tensor, right: Tensor, addend: Tensor | None) -> Tensor | None:
    (rows, inner), columns, device = left.shape, right.shape[1], left.device
    first, second = _layout(left), _layout(right.t())
    added = (False, 0) if addend is None else _layout(addend.expand(rows, columns))
    if not (first and second and added) or added[0] or columns % 2:
        return None
    if (entry := _kernel(first[0], second[0], device)) is None:
        return None

    # A weight's gradient has few tiles, so its long inner dimension is split over the SMs.
    tiles, processors = -(-rows // _TILE) * -(-columns // _TILE), sm_count(device)
    wanted = max(processors // tiles, 1) if addend is None else 1
    length = -(-inner // (wanted * _CHUNK)) * _CHUNK
    splits = -(-inner // length)
    out = left.new_empty((splits, rows, columns) if splits > 1 else (rows, columns))
    packed = struct.pack(
        "11q",
        *(left.data_ptr(), first[1], rows, right.data_ptr(), second[1], columns, inner, length),
        *(0 if addend is None else addend.data_ptr(), added[1], out.data_ptr()),
    )
    entry("edgefuse_product", (min(tiles * splits, processors), 1), _THREADS, packed, _SHARED_BYTES)
    return out.sum(0) if splits > 1 else out


def _layout(matrix: Tensor) -> tuple[bool, int] | None:
    """Whether its columns are what is contiguous, and their stride or else that of its rows."""
    down, across = matrix.stride()
    is_transposed = across != 1
    stride, length = (across, matrix.shape[0]) if is_transposed else (down, matrix.shape[1])
    is_aligned = (stride | length | matrix.data_ptr() // 4) % _ALIGNMENT == 0
    is_readable = is_aligned and stride <= _LONGEST_STRIDE and 1 in (down, across)
    return (is_transposed, stride) if is_readable and not matrix.is_neg() else None


@functools.cache
def _kernel(
    transposes_left: bool, transposes_right: bool, device: torch.device
) -> Callable[..., None] | None:
    try:
        return nvrtc.load(source(transposes_left, transposes_right), device)
    except BuildError as error:
        warnings.warn(f"a matrix product runs in plain PyTorch: {error}", stacklevel=1)
        return None


def source(transposes_left: bool, transposes_right: bool) -> str:
    return (
        f"#define EDGEFUSE_TRANSPOSE_LEFT {int(transposes_left)}\n"
        f"#define EDGEFUSE_TRANSPOSE_RIGHT {int(transposes_right)}\n"
        '#include "compiler/cuda_product.cuh"\n'
    )
