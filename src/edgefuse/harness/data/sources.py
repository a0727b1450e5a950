"""From what ``--dataset`` names to a configuration, and from that to the data."""

import logging
import re
from dataclasses import fields
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data

from edgefuse.data.files.collection import read_collection
from edgefuse.data.files.options import Options, as_list
from edgefuse.data.files.reader import read_graph
from edgefuse.data.files.text import format_suffix
from edgefuse.data.topology import MOST_UNUSED_IDS, symmetrize
from edgefuse.distributed.stored import INDEX
from edgefuse.errors import InputError, suggest
from edgefuse.harness.config.dataset import FILE_KEYS, DatasetConfig, DatasetSettings, FileOptions
from edgefuse.harness.config.loader import load_dataset_config
from edgefuse.harness.data.encoding import Encoding
from edgefuse.harness.data.libraries.dgl import load_dgl
from edgefuse.harness.data.libraries.ogb import OGB_NAMES, load_ogb
from edgefuse.harness.data.libraries.pyg import (
    SHORT_NAMES,
    is_pyg_name,
    load_pyg,
    load_pyg_collection,
)
from edgefuse.harness.data.partitioned import stored_config
from edgefuse.harness.data.synthetic import PLANE_LABELS, plane_dataset

_YAML_SUFFIXES = (".yaml", ".yml")
_GRAPH_SUFFIXES = {".csv", ".tsv", ".txt", ".edges", ".mtx", ".npz", ".parquet"}
_GRAPH_SUFFIXES |= {".graph", ".metis", ".graphml", ".gml", ".gexf"}

_logger = logging.getLogger(__name__)


def dataset_config(reference: str) -> DatasetConfig:
    """Read a YAML file or a shipped config, or describe a graph file or a folder of partitions."""
    path = Path(reference).expanduser()
    if (path / INDEX).is_file():
        return stored_config(path)
    if path.is_file() and path.suffix.lower() not in _YAML_SUFFIXES:
        settings = {"path": str(path.absolute()), "allow_random_split": True}
        config = DatasetConfig.model_validate({"dataset": settings})
        config._origin = "--dataset"
        return config
    if format_suffix(path) in _GRAPH_SUFFIXES:
        raise InputError(f"{reference}: no such file")
    try:
        config = load_dataset_config(reference)
    except InputError as error:
        if path.is_dir():
            raise InputError(
                f"{reference}: is a folder; name a graph or YAML file, or a folder of partitions"
            ) from error
        raise
    return _with_full_paths(config)


def _with_full_paths(config: DatasetConfig) -> DatasetConfig:
    """A file is looked for beside the YAML, then in the working folder."""
    paths = {}
    for key in FILE_KEYS:
        if (given := getattr(config.dataset, key)) is not None:
            file = Path(given).expanduser()
            beside = Path(config.origin).parent / file
            paths[key] = str((beside if beside.exists() else file).absolute())
    config = config.with_dataset(**paths)
    if "partitions" in paths and (Path(paths["partitions"]) / INDEX).is_file():
        return config.prepared_like(stored_config(Path(paths["partitions"])))
    return config


def load_data(settings: DatasetSettings, *, require_labels: bool = True) -> Data:
    if settings.path and settings.level != "graph":
        return _load_file(settings.path, settings, require_labels and settings.level == "node")
    data = _load_tables(settings, require_labels) if settings.path else _load_by_name(settings)
    return symmetrize(data) if settings.undirected else data


def load_inferring_undirected(config: DatasetConfig) -> tuple[DatasetConfig, Data]:
    """A file in which no edge has a reverse is read as undirected, and the config then says so."""
    data = load_data(config.with_dataset(undirected=False).dataset)
    count, loops = _one_way_edges(data), int((data.edge_index[0] == data.edge_index[1]).sum())
    if not 0 < count == data.num_edges - loops:
        _note_one_way_edges(config.dataset, data, count)
        return config, data
    _logger.warning(
        "%s: no edge has a reverse, so this model takes the graph to be undirected; "
        "dataset.undirected: false uses the edges as listed",
        config.dataset.name,
    )
    config = config.with_dataset(undirected=True)
    # Some formats drop an undirected graph's self-loops while they are read.
    return config, load_data(config.dataset) if loops else symmetrize(data)


def load_like(settings: DatasetSettings, encoding: Encoding, *, require_labels: bool) -> Data:
    """Read data for a trained model: a column keeps the role that its name had in training."""
    hints = {k: v for k, v in _column_options(encoding).items() if getattr(settings, k) is None}
    task = "regression" if encoding.targets.kind == "regression" else "classification"
    task = task if settings.level == "node" else settings.task
    if not require_labels and "feature_columns" in hints:
        # Name a column that there is not, so that whatever stands for the labels is left unread.
        settings = settings.model_copy(update={"label_column": "\0"})
        hints.pop("label_column", None)
    while True:
        hinted = settings.model_copy(update={"task": task, **(hints if settings.path else {})})
        try:
            return load_data(hinted, require_labels=require_labels)
        except InputError as error:
            # The reader names the option that does not fit these files. Its own rule then applies.
            if not (unfit := re.search(rf"\b({'|'.join(hints) or '(?!)'})\b", str(error))):
                raise
            del hints[unfit[1]]


def _column_options(encoding: Encoding) -> dict[str, object]:
    """Without a header, a column is named by its number, which another file need not keep."""

    def named(*roles: str) -> list[str]:
        names = [name for role in roles for name in dict.fromkeys(encoding.columns(role))]
        return names if all(name and not name.isdecimal() for name in names) else []

    ids, weights, labels = named("id"), named("weight"), named("label")
    options = {
        "edge_columns": named("source", "target"),
        "weight_column": weights and weights[0],
        "graph_column": next(iter(named("graph")), None),
        "id_column": len(ids) == 1 and ids[0],
        "label_column": labels[0] if len(labels) == 1 else labels,
        "feature_columns": named("feature", "category") and encoding.features.columns,
        "category_columns": list(encoding.features.categories),
    }
    return {key: value for key, value in options.items() if value}


def _load_by_name(settings: DatasetSettings) -> Data:
    name, source = settings.name, settings.source
    arguments = name, Path(settings.root).expanduser(), settings.loader_kwargs
    if source == "ogbn" or (source == "auto" and name.lower().startswith("ogb")):
        return load_ogb(*arguments, settings.level)
    is_plane = source != "pyg" and name.lower() in PLANE_LABELS
    if settings.level == "graph" and (source == "dgl" or is_plane):
        raise InputError(
            f"dataset.task: {settings.task} needs many graphs, from PyG, OGB or tables"
        )
    if source == "dgl":
        return load_dgl(*arguments)
    if is_plane:
        return plane_dataset(name.lower())
    if source != "builtin" and is_pyg_name(name):
        return (load_pyg_collection if settings.level == "graph" else load_pyg)(*arguments)

    if format_suffix(Path(name)) in _GRAPH_SUFFIXES:
        raise InputError(f"dataset.name: {name!r} looks like a file; give it as dataset.path")
    known = {"builtin": [*PLANE_LABELS], "pyg": [*SHORT_NAMES]}
    choices = known.get(source, [*PLANE_LABELS, *SHORT_NAMES, *OGB_NAMES])
    raise InputError(f"dataset.name: unknown data set {name!r}; {suggest(name, choices)}")


def _load_file(path: str, settings: DatasetSettings, require_labels: bool) -> Data:
    options = {key: getattr(settings, key) for key in FileOptions.model_fields}
    try:
        data = read_graph(
            path,
            undirected=bool(settings.undirected),
            task=settings.stated_task,
            require_labels=require_labels,
            **options,
        )
    except InputError as error:
        # Whoever names a bare file has no YAML yet, and would take the option for a flag.
        is_bare = settings.model_fields_set.isdisjoint(options)
        if is_bare and re.search(rf"\bset ({'|'.join(options)})\b", str(error)):
            raise InputError(
                f"{error}; that key goes beside dataset.path in a YAML file"
            ) from error
        raise
    unused = data.num_nodes - 2 * data.num_edges
    if unused > MOST_UNUSED_IDS and settings.num_nodes is None:
        raise InputError(
            f"{path}: has {data.num_edges:,} edges, but its ids make {data.num_nodes:,} nodes; "
            "set dataset.relabel: true, or dataset.num_nodes to keep them all"
        )
    if settings.undirected is None and ("y" in data or settings.level == "link"):
        _note_one_way_edges(settings, data, _one_way_edges(data))
    is_open = settings.task == settings.stated_task == "auto"
    if is_open and "y" in data and _look_like_classes(data.y):
        _logger.warning(
            "%s: the labels are stored as floats, so they are fitted by regression. If they are "
            "classes, set dataset.task: classification",
            settings.name,
        )
    return data


def _load_tables(settings: DatasetSettings, require_labels: bool) -> Data:
    """Of a collection of graphs."""
    for key in ("num_nodes", "layout", "json_lists"):
        if getattr(settings, key) is not None:
            raise InputError(f"dataset.{key} does not apply to tables of many graphs")
    own = {
        "category_columns": as_list(settings.category_columns),
        "ignore_columns": as_list(settings.ignore_columns),
        "label_columns": as_list(settings.label_column),
        "require_labels": require_labels,
        "task": settings.stated_task,
    }
    shared = {field.name: getattr(settings, field.name, None) for field in fields(Options)}
    features, labels = (
        Path(file) if file else None for file in (settings.features, settings.labels)
    )
    options = Options(**shared | own)  # type: ignore[arg-type]
    data = read_collection(
        Path(str(settings.path)),
        features,
        labels,
        settings.graph_column,
        options,
        relabel=bool(settings.relabel),
    )
    if settings.undirected is None:
        _note_one_way_edges(settings, data, _one_way_edges(data))
    return data


def _look_like_classes(labels: Tensor) -> bool:
    """Floats that are 0, 1, 2 and so on, with no gap."""
    if not labels.is_floating_point() or labels[:1].numel() > 1:
        return False
    values = labels[~labels.isnan()].unique()
    return values.equal(torch.arange(len(values), dtype=values.dtype))


def _note_one_way_edges(settings: DatasetSettings, data: Data, count: int) -> None:
    if count:
        _logger.warning(
            "%s: edges are used as listed, and %s of %s have no reverse. If the graph is "
            "undirected, pass --undirected; dataset.undirected: false silences this",
            settings.name,
            f"{count:,}",
            f"{data.num_edges:,}",
        )


def _one_way_edges(data: Data) -> int:
    src, dst = data.edge_index.numpy()
    return int(np.isin(src * data.num_nodes + dst, dst * data.num_nodes + src, invert=True).sum())
