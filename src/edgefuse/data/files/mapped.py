"""Features in a ``.npy`` file, which are mapped and not read: they may outgrow the memory."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data

from edgefuse.errors import InputError
from edgefuse.limits import require_memory


def attach_features(data: Data, path: Path) -> None:
    """Row i is node i."""
    rows = _map(path)
    if "node_ids" in data:
        raise InputError("has a row for each integer id from 0, and the graph's ids are others")
    if len(rows) != data.num_nodes:
        raise InputError(
            f"has {len(rows):,} rows for {data.num_nodes:,} nodes; if the last ones are in no "
            "edge, set num_nodes"
        )
    data.x, data.feature_names, data.categories = rows, None, None


def _map(path: Path) -> Tensor:
    """A write stays in memory. Only float32 in C order needs no copy."""
    try:
        array = np.lib.format.open_memmap(path, mode="c")
    except OSError as error:
        raise InputError(f"cannot be mapped: {error.strerror}") from error
    except ValueError as error:
        raise InputError(f"is not a whole .npy array of numbers ({error})") from error
    if array.dtype.kind not in "biuf" or array.ndim != 2:
        raise InputError(f"must be 2-D numbers, got {array.dtype} {list(array.shape)}")
    if array.dtype != np.float32 or not array.flags.c_contiguous:
        require_memory(f"a float32 copy of shape {list(array.shape)}", 4 * array.size)
    return torch.from_numpy(np.ascontiguousarray(array, np.float32))
