"""PyG's data sets."""

import inspect
from pathlib import Path
from typing import Any

import torch
from torch_geometric import datasets
from torch_geometric.data import Data

from edgefuse.choices import PARTS
from edgefuse.errors import InputError, blame
from edgefuse.harness.data.libraries.loading import (
    as_classes,
    as_collection,
    check_arguments,
    running_loader,
)

_GRAPHLAND_TASKS: dict[str, str] = datasets.GraphLandDataset.GRAPHLAND_DATASETS
_HETEROPHILOUS = ("roman_empire", "amazon_ratings", "minesweeper", "tolokers", "questions")
_TU = ("MUTAG", "NCI1", "NCI109", "PROTEINS", "ENZYMES", "DD", "COLLAB", "IMDB-BINARY")

# Short name -> the loader's class, and the arguments that pick the graph from its collection.
SHORT_NAMES: dict[str, tuple[str, dict[str, Any]]] = {
    "cora": ("Planetoid", {"name": "Cora"}),
    "citeseer": ("Planetoid", {"name": "CiteSeer"}),
    "pubmed": ("Planetoid", {"name": "PubMed"}),
    "reddit": ("Reddit", {}),
    "amazon-photo": ("Amazon", {"name": "Photo"}),
    "amazon-computers": ("Amazon", {"name": "Computers"}),
    "coauthor-cs": ("Coauthor", {"name": "CS"}),
    "coauthor-physics": ("Coauthor", {"name": "Physics"}),
    **{n.replace("_", "-"): ("HeterophilousGraphDataset", {"name": n}) for n in _HETEROPHILOUS},
    **{n.lower(): ("GraphLandDataset", {"name": n, "split": "RL"}) for n in _GRAPHLAND_TASKS},
    **{n.lower(): ("TUDataset", {"name": n}) for n in _TU},
}
_CLASS_NAMES = {name.lower(): name for name, _ in inspect.getmembers(datasets, inspect.isclass)}


def is_pyg_name(name: str) -> bool:
    return name.lower() in SHORT_NAMES or name.lower() in _CLASS_NAMES


def load_pyg(name: str, root: Path, options: dict[str, Any]) -> Data:
    """Load by short name or class name. PyG downloads what ``root`` lacks."""
    loader, arguments, raw = _find(name, root, options)
    with running_loader("PyG", name, raw):
        dataset = loader(**arguments)
        data = dataset[0] if len(dataset) == 1 else None
    if not isinstance(data, Data) or data.edge_index is None:
        hint = "; set dataset.task: graph_classification or graph_regression" * (data is None)
        raise InputError(f"data set {name!r} is not a single graph with one node type{hint}")
    if loader is datasets.GraphLandDataset and _GRAPHLAND_TASKS[arguments["name"]] != "regression":
        data.y = as_classes(data.y)
    return data


def load_pyg_collection(name: str, root: Path, options: dict[str, Any]) -> Data:
    """A loader such as ZINC's, which gives one part of its split at a time, is asked for all."""
    loader, arguments, raw = _find(name, root, options)
    split = inspect.signature(loader).parameters.get("split")
    has_parts = split is not None and split.default == "train" and "split" not in arguments
    with running_loader("PyG", name, raw):
        each = [{"split": part} for part in PARTS] if has_parts else [{}]
        pieces = [list(loader(**arguments, **keys)) for keys in each]
    graphs = [graph for piece in pieces for graph in piece]
    ids = torch.arange(len(graphs)).split(list(map(len, pieces)))
    with blame(f"data set {name!r}"):
        return as_collection(graphs, dict(zip(PARTS, ids, strict=True)) if has_parts else {})


def _find(name: str, root: Path, options: dict[str, Any]) -> tuple[Any, dict[str, Any], Path]:
    """The loader, its arguments, and the folder of its raw files."""
    class_name, preset = SHORT_NAMES.get(name.lower()) or (_CLASS_NAMES[name.lower()], {})
    loader, arguments = getattr(datasets, class_name), preset | options
    # A collection makes a folder for each of its graphs; the others need one to themselves.
    folder = root / str(arguments.get("name", class_name))
    if "root" in inspect.signature(loader).parameters:
        arguments = {"root": str(root if "name" in arguments else folder)} | arguments
    check_arguments(loader, arguments)
    return loader, arguments, folder / "raw"
