"""What calling any library's loader takes."""

import inspect
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Batch, Data
from torch_geometric.utils import index_to_mask

from edgefuse.errors import InputError, is_out_of_memory


@contextmanager
def running_loader(library: str, name: str, raw_folder: Path) -> Iterator[None]:
    """Keep its messages out of a command's results, and put its failure in one line."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except Exception as error:  # network, archive, pickle and missing-package errors alike
        if isinstance(error, InputError) or is_out_of_memory(error):
            raise
        raise InputError(
            f"{library} could not download or read {name!r} ({type(error).__name__}: {error}); "
            f"its raw files belong in {raw_folder}"
        ) from error


def check_arguments(loader: type, arguments: dict[str, Any]) -> None:
    try:
        inspect.signature(loader).bind(**arguments)
    except TypeError as error:
        raise InputError(f"dataset.loader_kwargs: {loader.__name__}: {error}") from error


def as_classes(labels: Tensor) -> Tensor:
    """Loaders hold classes as floats in order to write NaN for no label. Here that is -1."""
    return torch.nan_to_num(labels, nan=-1).long()


def as_collection(graphs: Sequence[Data], parts: Mapping[str, Tensor]) -> Data:
    """In the form that `graph_task` describes. `parts` is the split, if there is one."""
    if not all(isinstance(graph, Data) and graph.edge_index is not None for graph in graphs):
        raise InputError("is not a collection of graphs with edges and one node type")
    keys = ("x", "edge_index", "edge_weight", "edge_attr", "pos", "y")
    others = [key for key in graphs[0].keys() if key not in (*keys, "num_nodes")]  # noqa: SIM118
    whole, count = Batch.from_data_list(list(graphs), exclude_keys=others), len(graphs)
    if count < 2 or (whole.y is not None and len({graph.y.numel() for graph in graphs}) > 1):
        raise InputError("is not a collection of graphs with a label for each")
    data = Data(**{key: whole[key] for key in keys[:-1] if key in whole})
    data.num_nodes, data.batch = whole.num_nodes, whole.batch
    data.graphs = Data(y=None if whole.y is None else whole.y.reshape(count, -1), num_nodes=count)
    for part, ids in parts.items():
        data.graphs[f"{part}_mask"] = index_to_mask(ids, count)
    return data
