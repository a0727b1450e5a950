"""Keeps alive the memory that a recording touches. A CUDA graph holds only its addresses."""

import gc
from collections.abc import Iterable

import torch
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

Held = list[tuple[Tensor, list[UntypedStorage]]]


def hold_all_tensors(known: Iterable[Tensor]) -> Held:
    """Those of the whole process, since a step may get at one by any road."""
    tracked = (each for each in gc.get_objects() if issubclass(type(each), Tensor))
    return [(tensor, storages_of(tensor)) for tensor in (*tracked, *known)]


def storages_of(tensor: Tensor) -> list[UntypedStorage]:
    """None for a tensor with no memory, such as a fake one."""
    if is_traceable_wrapper_subclass(tensor):
        parts = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
        return [storage for part in parts for storage in storages_of(part)]
    with torch._C.DisableTorchFunction():
        if torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python):
            return []
        if tensor.layout == torch.sparse_coo:
            parts = [tensor._indices(), tensor._values()]
        elif tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
            parts = [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
        elif tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
            parts = [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
        elif torch._C._has_storage(tensor) and not torch._is_functional_tensor(tensor):
            parts = [tensor]
        else:
            parts = []
        storages = [part.untyped_storage() for part in parts if part.is_cuda or part.is_cpu]
        return list(filter(_has_address, storages))


def _has_address(storage: UntypedStorage) -> bool:
    """The compiler's stand-ins for values that it has put off have none."""
    try:
        storage.data_ptr()
    except RuntimeError:
        return False
    return True
