"""Runs a large fp32 matrix product on tensor cores. See csrc/compiler/cuda_product.cuh."""

import functools
import struct
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from edgefuse.backends.card import sm_count
from edgefuse.compiler.algebra import allows_tf32
from edgefuse.compiler.codegen.lanes import round_up
from edgefuse.compiler.codegen.launch_chain import chip_of
from edgefuse.native import BuildError, nvrtc

LEAST_WORK = 2**29
"""Multiplications. Below, the GPU saves less time than the launch costs the host."""
LEAST_FILL = 0.6
"""Of the kernel's tiles. cuBLAS has smaller ones."""
TILE, _CHUNK, _THREADS, _SHARED_BYTES = 128, 64, 256, 192 * 2**10
_LONGEST_SIDE, _LONGEST_STRIDE = 2**30, 2**28
_ALIGNMENT = 16
_pack = struct.Struct("10q").pack


class _Launch(NamedTuple):
    transposes: tuple[bool, bool]
    strides: tuple[int, int]
    split_length: int
    splits: int
    blocks: int


def has_product_kernel(device: torch.device) -> bool:
    """Only Hopper's tensor cores are so far ahead of its fp32 units."""
    chip = chip_of(device)
    return chip is not None and chip.has_wgmma and not allows_tf32()


def fills_tiles(rows: int, inner: int, columns: int) -> bool:
    padded = round_up(rows, TILE) * round_up(inner, _CHUNK) * round_up(columns, TILE)
    return rows * inner * columns >= LEAST_FILL * padded


def product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """`left @ right + bias`, with no gradient. What the kernel does not take goes to PyTorch."""
    is_large = left.dtype is torch.float32 and left.numel() * right.shape[1] >= LEAST_WORK
    if (
        is_large
        and has_product_kernel(left.device)
        and (out := _run(left, right, bias)) is not None
    ):
        return out
    return left.mm(right) if bias is None else torch.addmm(bias, left, right)


def _run(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor | None:
    (rows, inner), columns, device = left.shape, right.shape[1], left.device
    bias = None if bias is None else bias.contiguous()
    first, second, third = left.data_ptr(), right.data_ptr(), 0 if bias is None else bias.data_ptr()
    strides = left.stride(), right.stride()
    launch = _plan(rows, inner, columns, *strides, bias is not None, sm_count(device))
    if not launch or (first | second | third) % _ALIGNMENT:
        return None
    if (entry := _kernel(*launch.transposes, device)) is None:
        return None
    out = left.new_empty((launch.splits, rows, columns) if launch.splits > 1 else (rows, columns))
    operands = (first, launch.strides[0], rows, second, launch.strides[1], columns)
    packed = _pack(*operands, inner, launch.split_length, third, out.data_ptr())
    entry("edgefuse_product", (launch.blocks, 1), _THREADS, packed, _SHARED_BYTES)
    return out.sum(0) if launch.splits > 1 else out


@functools.lru_cache(maxsize=256)
def _plan(
    rows: int,
    inner: int,
    columns: int,
    left_strides: tuple[int, int],
    right_strides: tuple[int, int],
    has_bias: bool,
    processors: int,
) -> _Launch | None:
    left, right = _layout(rows, inner, *left_strides), _layout(columns, inner, *right_strides[::-1])
    if not (left and right and fills_tiles(rows, inner, columns)) or columns % 2:
        return None
    # A weight's gradient has few tiles, so its long inner dimension is split over the SMs.
    tiles = -(-rows // TILE) * -(-columns // TILE)
    wanted = 1 if has_bias else max(processors // tiles, 1)
    length = round_up(-(-inner // wanted), _CHUNK)
    splits = -(-inner // length)
    blocks = min(tiles * splits, processors)
    return _Launch((left[0], right[0]), (left[1], right[1]), length, splits, blocks)


def _layout(outer: int, inner: int, down: int, across: int) -> tuple[bool, int] | None:
    """Whether an operand's outer dimension is the contiguous one, and the other one's stride."""
    is_transposed = across != 1
    stride, length = (across, outer) if is_transposed else (down, inner)
    is_aligned = (stride | length) % (_ALIGNMENT // 4) == 0 and 1 in (down, across)
    fits = stride <= _LONGEST_STRIDE and max(outer, inner) <= _LONGEST_SIDE
    return (is_transposed, stride) if is_aligned and fits else None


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
