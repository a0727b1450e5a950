"""One copy of a host tensor for all the ranks of a machine."""

import os
import socket
import tempfile
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from edgefuse.sampling.inputs.order import gather_on_hosts

_MEMORY_FOLDER = "/dev/shm"


def share_among_ranks(tensor: Tensor | None) -> Tensor:
    """The tensor of each machine's first rank, in memory that the machine's ranks all map.

    All ranks call this. Only the first of each machine needs to pass a tensor, so only that one
    has to load it. A loader pins the result where it lies, and writes to it reach every rank.
    Without a process group, the tensor is returned as it is.

    >>> ef.sampling.share_among_ranks(x).shape
    torch.Size([4, 16])
    """
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return _checked(tensor)
    machines = gather_on_hosts(socket.gethostname())
    first = machines.index(machines[dist.get_rank()])
    offer: Any = None
    if first == dist.get_rank():
        try:
            offer = _write(_checked(tensor))
        except (OSError, TypeError) as error:
            offer = error  # every rank raises it, so that none waits for this one
    try:
        offers = gather_on_hosts(offer)
        if failure := next((each for each in offers if isinstance(each, Exception)), None):
            raise failure
        shared = _map(*offers[first])
        gather_on_hosts(None)  # the name can go once all have mapped it
    finally:
        if isinstance(offer, tuple):
            os.unlink(offer[0])
    return shared


def _checked(tensor: Any) -> Tensor:
    if not isinstance(tensor, Tensor) or not tensor.is_cpu or tensor.layout != torch.strided:
        raise TypeError("the first rank of each machine must pass a dense tensor in host memory")
    return tensor


def _write(tensor: Tensor) -> tuple[str, torch.Size, torch.dtype]:
    handle, path = tempfile.mkstemp(prefix="edgefuse-", dir=_MEMORY_FOLDER)
    try:
        # Without this, a full folder would end the process when the pages are written.
        os.posix_fallocate(handle, 0, max(tensor.nbytes, 1))
        _map(path, tensor.shape, tensor.dtype).copy_(tensor.detach())
    except OSError as error:
        os.unlink(path)
        raise OSError(
            f"cannot put {tensor.nbytes:,} bytes in {_MEMORY_FOLDER}: {error.strerror}"
        ) from error
    finally:
        os.close(handle)
    return path, tensor.shape, tensor.dtype


def _map(path: str, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    return torch.from_file(path, shared=True, size=shape.numel(), dtype=dtype).view(shape)
