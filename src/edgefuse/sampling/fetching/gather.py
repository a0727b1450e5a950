"""Gathers rows by the kernel of csrc/sampling/gather.h."""

from typing import Any

import torch
from torch import Tensor

from edgefuse.context import current_stream
from edgefuse.sampling.kernels import kernels_on

_FEWEST_IDS = 2**14
_SHORT_ROWS = range(64, 1025)
"""In bytes. PyTorch gives such a row a whole block, and reaches a third of the bandwidth."""


def is_plain(values: Any) -> bool:
    """Whether its memory holds its numbers as they are."""
    if type(values) is not Tensor or values.layout != torch.strided:
        return False
    return values.numel() > 0 and not (values.is_conj() or values.is_neg() or values.requires_grad)


def gather_rows(
    values: Any, ids: Tensor, cached: Tensor | None = None, places: Tensor | None = None
) -> Tensor:
    """On the device of `ids`, which must be int64 and in range. Each row must be contiguous."""
    out = torch.empty((len(ids), *values.shape[1:]), dtype=values.dtype, device=ids.device)
    stream = current_stream(ids.device)
    kernels_on(ids.device).gather_rows(values, cached, places, ids.contiguous(), out, stream)
    return out


def take_on_device(values: Tensor, dim: int, ids: Tensor) -> Tensor:
    is_many = dim == 0 and len(ids) >= _FEWEST_IDS and values.is_cuda and is_plain(values)
    if is_many and (ids.dtype, ids.device) == (torch.int64, values.device):
        first = values[:1]
        if first.nbytes in _SHORT_ROWS and first.is_contiguous() and kernels_on(ids.device):
            return gather_rows(values, ids)
    return values.index_select(dim, ids)
