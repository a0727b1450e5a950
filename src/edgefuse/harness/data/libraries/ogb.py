"""The data sets of the Open Graph Benchmark."""

import logging
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch_geometric.data import Data
from torch_geometric.data.data import DataEdgeAttr, DataTensorAttr
from torch_geometric.data.storage import GlobalStorage
from torch_geometric.utils import index_to_mask

from edgefuse.errors import InputError, suggest
from edgefuse.harness.data.libraries.loading import (
    as_classes,
    as_collection,
    check_arguments,
    running_loader,
)
from edgefuse.library_imports import import_ogb_loader

_MOLECULES = "bace bbbp clintox esol freesolv hiv lipo muv pcba sider tox21 toxcast"
# Those with several node or edge types are left out, as are ogbl-citation2 and ogbg-code2.
OGB_NAMES = (
    *(f"ogbn-{name}" for name in ("arxiv", "products", "proteins", "papers100M")),
    *(f"ogbl-{name}" for name in ("collab", "ddi", "ppa", "vessel")),
    *(f"ogbg-mol{name}" for name in _MOLECULES.split()),
    "ogbg-ppa",
)
_PARTS = {"train": "train", "val": "valid", "test": "test"}
_METRICS = {"rocauc": "roc_auc", "ap": "average_precision", "acc": "accuracy"}
_TASKS = {"l": "link_prediction", "g": "graph_classification or graph_regression"}

_logger = logging.getLogger(__name__)


def load_ogb(name: str, root: Path, options: dict[str, Any], level: str = "node") -> Data:
    """With OGB's own split. It downloads what ``root`` lacks, and asks no questions."""
    name = _full_name(name)
    if name[3] != level[0] and (name[3], level) != ("n", "link"):
        raise InputError(f"data set {name!r} needs dataset.task: {_TASKS.get(name[3], 'auto')}")
    level = "node" if name[3] == "n" else level
    if find_spec("ogb") is None:
        raise InputError("OGB is not installed; run: pip install ogb")
    module = import_ogb_loader(level)
    loader = getattr(module, f"Pyg{level.title()}PropPredDataset")
    arguments = {"name": name, "root": str(root)} | options
    check_arguments(loader, arguments)
    folder = root / name.replace("-", "_")
    if (older := folder.with_name(f"{folder.name}_pyg")).exists():  # OGB prefers this one
        folder = older

    def keep_files(question: str) -> str:
        if _has_files(folder):
            _logger.warning("%s has no RELEASE file of OGB's current version; using it", folder)
        return "n"

    def may_download(url: str) -> bool:
        if _has_files(folder):  # OGB would delete them
            raise InputError(f"{folder} is incomplete; remove it, and OGB downloads it again")
        return True

    # OGB reads its cache with a plain `torch.load`. Leaving `safe_globals` forbids what it was
    # given, so it must not be given what PyG has allowed for good.
    in_cache: set[Any] = {Data, DataEdgeAttr, DataTensorAttr, GlobalStorage, *_array_globals()}
    in_cache -= set(torch.serialization.get_safe_globals())
    with (
        running_loader("OGB", name, folder / "raw"),
        patch.multiple(module, create=True, input=keep_files, decide_download=may_download),
        torch.serialization.safe_globals(list(in_cache)),
    ):
        return _READERS[level](loader(**arguments))


def _array_globals() -> list[Any]:
    """The splits of links are pickled NumPy arrays, under NumPy's old and new module names."""
    rebuild = np.empty(0).__reduce__()[0]
    names = [(rebuild, f"numpy.{core}.multiarray._reconstruct") for core in ("core", "_core")]
    dtypes = [type(np.dtype(name)) for name in ("int32", "int64", "float32", "float64")]
    return [*names, np.ndarray, np.dtype, *dtypes]


def _read_nodes(dataset: Any) -> Data:
    data, split = dataset[0], dataset.get_idx_split()
    for part, key in _PARTS.items():
        data[f"{part}_mask"] = index_to_mask(torch.as_tensor(split[key]), data.num_nodes)
    data.y = as_classes(data.y).squeeze(1)
    return data


def _read_links(dataset: Any) -> Data:
    """The graph has only the training edges."""
    data, split = dataset[0], dataset.get_edge_split()
    for part in ("val", "test"):
        for name, key in (("links", "edge"), ("non_links", "edge_neg")):
            data[f"{part}_{name}"] = torch.as_tensor(split[_PARTS[part]][key]).T.contiguous().long()
    data.metric = _metric(dataset)
    return data


def _read_graphs(dataset: Any) -> Data:
    split = dataset.get_idx_split()
    data = as_collection(list(dataset), {part: split[key] for part, key in _PARTS.items()})
    data.graphs.metric = _metric(dataset)
    return data


def _metric(dataset: Any) -> str:
    return _METRICS.get(dataset.eval_metric, dataset.eval_metric.replace("@", "_at_"))


_READERS = {"node": _read_nodes, "link": _read_links, "graph": _read_graphs}


def _full_name(name: str) -> str:
    wanted = name.lower().replace("_", "-").removeprefix("ogbn-")
    if wanted == "mag":
        raise InputError(f"data set {name!r} is not a single graph with one node type")
    for known in OGB_NAMES:
        if known.lower() in (wanted, f"ogbn-{wanted}"):
            return known
    raise InputError(f"dataset.name: unknown data set {name!r}; {suggest(name, OGB_NAMES)}")


def _has_files(folder: Path) -> bool:
    return any(path.is_file() for path in folder.rglob("*"))
