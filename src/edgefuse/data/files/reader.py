"""``read_graph``: read the edges, number the nodes, and join the node tables to them."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd
import torch
from torch_geometric.data import Data

from edgefuse.choices import DECIMAL_MARKS, JSON_LISTS, LAYOUTS, TASKS
from edgefuse.data.files.cells import shown
from edgefuse.data.files.edges import Edges
from edgefuse.data.files.feature_lists import read_feature_lists
from edgefuse.data.files.formats import read_edges, read_table
from edgefuse.data.files.id_column import choose_id, with_any_header
from edgefuse.data.files.ids import IdColumn, Numbering, number_nodes
from edgefuse.data.files.label_copies import refuse_label_copies
from edgefuse.data.files.mapped import attach_features
from edgefuse.data.files.node_table import NodeRows, read_node_table, refuse_totals
from edgefuse.data.files.options import Column, Options, as_list
from edgefuse.data.files.text import format_suffix, read_text
from edgefuse.data.topology import MOST_UNUSED_IDS, check_size, symmetrize
from edgefuse.errors import InputError, blame, require_choice
from edgefuse.limits import require_memory


def read_graph(
    path: str | os.PathLike[str],
    *,
    undirected: bool = False,
    relabel: bool | None = None,
    num_nodes: int | None = None,
    layout: str | None = None,
    header: bool | None = None,
    edge_columns: Sequence[Column] | None = None,
    weight_column: Column | Literal[False] | None = None,
    features: str | os.PathLike[str] | None = None,
    labels: str | os.PathLike[str] | None = None,
    id_column: Column | None = None,
    feature_columns: Sequence[Column] | None = None,
    category_columns: Sequence[Column] | None = None,
    ignore_columns: Sequence[Column] | None = None,
    label_column: Column | Sequence[Column] | None = None,
    split_column: Column | None = None,
    missing_values: Sequence[str | float] | None = None,
    json_lists: str | None = None,
    require_labels: bool = True,
    task: str = "auto",
    encoding: str = "utf-8",
    decimal: str | None = None,
) -> Data:
    """Read a graph file, and any tables of its nodes. Nothing is unpickled.

    The graph is an edge list as text or Parquet, Matrix Market, METIS, GraphML, GML, GEXF or
    ``.npz``. A file that is wrong or ambiguous raises a ``ValueError`` that names the line
    and the cause. A column is given by its name, or by its number from 0.

    Args:
        undirected: Add each edge's reverse and merge repeats. Otherwise edges are as listed.
        relabel: Number integer ids from 0 without gaps, as is always done with other ids.
            None does so if most of the numbers up to the highest id are unused.
        num_nodes: Keep integer ids as they are, and add nodes past the highest.
        layout: ``edges``, ``matrix``, ``edge_index`` or ``metis``, where text leaves it open.
        header: Whether an edge list's first row names its columns. None tells from the file.
        edge_columns: The source and the target. By default those so named, or the first two.
        weight_column: By default one named ``weight``, or with no header a third of numbers.
            False reads no weights.
        features: A table with a row for each node, JSON with a list for each, or a ``.npy``
            array whose row i is node i. That is mapped, not read.
        labels: A table with a row for each labelled node. By default that of the features.
        id_column: The node's id in those tables. By default one named ``id``, or the one that
            holds the edges' nodes.
        feature_columns: By default all that serve no other purpose.
        category_columns: Features whose cells name categories even if they are numbers.
        ignore_columns: Columns of the node tables to leave out.
        label_column: One or several. By default one named ``label``, ``class``, ``target``
            or ``y``.
        split_column: Holds ``train``, ``val`` or ``test``, in the table of the labels. By
            default one named ``split``.
        missing_values: What means no value in the node tables, in place of the usual spellings.
        json_lists: Whether JSON lists hold feature ``ids`` or ``values``, where that is open.
        require_labels: With false, a table may lack the named label and split columns, as
            data to predict on does.
        task: ``classification`` or ``regression``. With ``auto``, fractions mean regression.
        encoding: Of all the text files.
        decimal: Their decimal mark, where they leave it open.

    Returns:
        ``edge_index`` and ``num_nodes``, and each of these where the files have it. Nothing is
        fitted: no value is filled in or scaled.

        - ``node_ids``: each node's id in the files, as a tensor of integers or a list of strings.
          Absent where a node's id is its number.
        - ``edge_weight``: float32, for each edge.
        - ``x``: float32, with NaN for a missing value. Absent with no features. From a table, it
          has the columns ``feature_names``, in the file's order; match them by name.
        - ``categories``: for each text column in ``x``, its values in sorted order. That column
          of ``x`` holds positions in this list, so codes differ from file to file.
        - ``y``: int64 classes with -1 for none, named in ``class_names`` unless they are their
          own numbers; or float32 targets with NaN for none. With several ``label_names`` it is
          float32 [N, k]. Absent with no label column, or an empty one.
        - ``has_boolean_labels``: the classes 0 and 1 are written as false and true.
        - ``train_mask``, ``val_mask``, ``test_mask``: from a split column, or columns so named.
        - ``column_roles``: such as ``{"nodes.csv: age": "feature"}``, for every column of every
          table. The roles are id, feature, category, label, split, source, target, weight and
          ignored.
    """
    for name, value, choices in (
        ("task", task, TASKS),
        ("layout", layout, LAYOUTS),
        ("json_lists", json_lists, JSON_LISTS),
        ("decimal", decimal, DECIMAL_MARKS),
    ):
        if value is not None:
            require_choice(name, value, choices)
    options = Options(
        encoding=encoding,
        decimal=decimal,
        missing_values=[missing_values] if isinstance(missing_values, str) else missing_values,
        layout=layout,
        header=header,
        edge_columns=edge_columns,
        weight_column=weight_column,
        id_column=id_column,
        feature_columns=None if feature_columns is None else as_list(feature_columns),
        category_columns=as_list(category_columns),
        ignore_columns=as_list(ignore_columns),
        label_columns=as_list(label_column),
        split_column=split_column,
        json_lists=json_lists,
        require_labels=require_labels,
        task=task,
    )
    file = Path(path).expanduser()
    feature_file, label_file = (Path(p).expanduser() if p else None for p in (features, labels))
    array_file = None
    if feature_file and feature_file.suffix.lower() == ".npy":
        array_file, feature_file, relabel = feature_file, None, relabel or False
    with blame(file):
        edges = read_edges(file, options, undirected=undirected)
        data = edges.data
        if relabel and "num_nodes" in data:
            raise InputError("numbers its own nodes from 0, so relabel does not apply")
    tables = _read_tables(file, feature_file, label_file, edges, options)

    ids = [IdColumn(file, edges.sources), IdColumn(file, edges.targets)]
    ids += [IdColumn(table, rows.ids) for table, rows in tables.items()]
    is_counted = num_nodes is not None or "num_nodes" in data
    if relabel is None and (is_counted or edges.nodes is not None):
        relabel = not is_counted  # a file that lists its nodes has no others
    numbering = number_nodes(ids, relabel=relabel)
    _set_edges(data, edges, numbering, has_weights=weight_column is not False)
    _set_node_count(data, ids, numbering, num_nodes)
    if numbering.ids is not None:
        is_text = isinstance(numbering.ids, list)
        data.node_ids = numbering.ids if is_text else torch.from_numpy(numbering.ids)
    if tables:
        _join_tables(data, tables, numbering, file, options)
    if array_file:
        with blame(array_file):
            attach_features(data, array_file)
    roles = [(file, edges.roles), *((table, rows.roles) for table, rows in tables.items())]
    if named := {f"{f.name}: {name}": role for f, some in roles for name, role in some.items()}:
        data.column_roles = named
    return symmetrize(data) if undirected else data


def _read_tables(
    file: Path, feature_file: Path | None, label_file: Path | None, edges: Edges, options: Options
) -> dict[Path, NodeRows]:
    """The labels' table comes first, so that the other knows what not to take for features."""
    is_json = feature_file is not None and format_suffix(feature_file) == ".json"
    has_feature_table = (feature_file is not None and not is_json) or edges.nodes is not None
    if (options.feature_columns or options.category_columns) and not has_feature_table:
        raise InputError("feature_columns and category_columns need a table in features")
    is_chosen = options.label_columns or (options.id_column, options.split_column) != (None, None)
    if is_chosen and options.require_labels and not (label_file or has_feature_table):
        raise InputError("id_column, label_column and split_column need a table in labels")

    tables: dict[Path, NodeRows] = {}
    columns = set()
    for path in dict.fromkeys(path for path in (label_file, feature_file) if path):
        with blame(path):
            if format_suffix(path) == ".json":
                if path == label_file:
                    raise InputError("labels must be in a table, not in JSON")
                ids, x = read_feature_lists(read_text(path, options.encoding), options.json_lists)
                tables[path] = NodeRows(ids, {"x": x.numpy()})
                continue
            table = with_any_header(read_table(path, options), options, edges)
            columns |= {column for column in options.ignore_columns if table.find(column)}
            tables[path] = rows = read_node_table(
                table,
                choose_id(table, options, edges, has_every_node=path == feature_file),
                options,
                has_features=path == feature_file,
                has_labels=None if label_file is None else path == label_file,
                label_rows=tables.get(label_file) if label_file else None,
            )
            refuse_totals(rows, edges)
    if edges.nodes is not None:
        columns |= {column for column in options.ignore_columns if edges.nodes.find(column)}
        has_labels = any("y" in rows.by_node for rows in tables.values())
        if not feature_file or not (has_labels or options.label_columns):
            with blame(file):
                tables[file] = read_node_table(
                    edges.nodes,
                    0,
                    options,
                    has_features=feature_file is None,
                    has_labels=False if has_labels else None,
                    label_rows=next(iter(tables.values()), None),
                )
        tables.setdefault(file, NodeRows(edges.nodes[0]))
    if options.require_labels and (unknown := set(options.ignore_columns) - columns):
        raise InputError(f"ignore_columns: no node table has a column {unknown.pop()!r}")
    return tables


def _set_edges(data: Data, edges: Edges, numbering: Numbering, has_weights: bool) -> None:
    ends, weights = np.stack(numbering.nodes[:2]), edges.weights if has_weights else None
    if edges.is_undirected:
        is_no_loop = ends[0] != ends[1]
        ends = np.concatenate([ends, ends[::-1, is_no_loop]], axis=1)
        weights = None if weights is None else np.concatenate([weights, weights[is_no_loop]])
    data.edge_index = torch.from_numpy(ends)
    if weights is not None:
        data.edge_weight = torch.from_numpy(weights)


def _set_node_count(
    data: Data, columns: list[IdColumn], numbering: Numbering, asked: int | None
) -> None:
    stated = data.num_nodes if "num_nodes" in data else None
    with blame(columns[0].file):
        if asked is not None:
            check_size("num_nodes", asked)
            require_memory(f"num_nodes: {asked:,}", 32 * asked)  # offsets and degrees, both ways
            if stated not in (None, asked):
                raise InputError(f"has {stated:,} nodes, but num_nodes is {asked:,}")
            if numbering.ids is not None:
                raise InputError("num_nodes cannot add nodes to relabelled ones, which need ids")
        if stated is not None and numbering.ids is not None:
            raise InputError("numbers its nodes from 0, but the node table's ids are not integers")
        count = next(n for n in (stated, asked, numbering.num_nodes) if n is not None)
        if count < 1:
            raise InputError("has no nodes")
    for column, nodes in zip(columns, numbering.nodes, strict=True):
        if count < numbering.num_nodes and (nodes >= count).any():
            with blame(column.file):
                column.cells.refuse(nodes >= count, f"id {{}} is outside 0 to {count - 1}")
    data.num_nodes = count


def _join_tables(
    data: Data, tables: dict[Path, NodeRows], numbering: Numbering, file: Path, options: Options
) -> None:
    joins = list(zip(tables, tables.values(), numbering.nodes[2:], strict=True))
    if data.num_nodes - sum(map(len, numbering.nodes)) > MOST_UNUSED_IDS:
        raise InputError(
            f"{file}: the ids make {data.num_nodes:,} nodes, and few are listed; set relabel: true"
        )
    is_in_edges = np.zeros(data.num_nodes, bool)
    is_in_edges[data.edge_index.numpy().ravel()] = True
    for table, rows, nodes in joins:
        with blame(table):
            _check_rows(rows, nodes, is_in_edges, numbering, options.id_column is not None)
    for table, rows, nodes in joins:
        with blame(table):
            join_rows(data, rows, nodes)
    for table, rows in tables.items():
        if "feature_names" in rows.names and "label_names" in data and not options.feature_columns:
            with blame(table):
                refuse_label_copies(data, is_same_table="y" in rows.by_node)


def _check_rows(
    rows: NodeRows,
    nodes: np.ndarray,
    is_in_edges: np.ndarray,
    numbering: Numbering,
    is_id_column_given: bool,
) -> None:
    advice = "" if is_id_column_given else "; if the ids are in another column, set id_column"
    rows.ids.refuse(pd.Index(nodes).duplicated(), f"node {{}} has a second row{advice}")
    in_edges, with_rows = int(is_in_edges.sum()), int(is_in_edges[nodes].sum())
    if "x" in rows.by_node and with_rows < in_edges:
        missing = np.setdiff1d(np.flatnonzero(is_in_edges), nodes)[0]
        name = missing if numbering.ids is None else numbering.ids[missing]
        raise InputError(
            f"has no features for {in_edges - with_rows:,} of the edges' {in_edges:,} nodes, "
            f"such as {shown(str(name))}{advice}"
        )
    # Labels may be few. But those that mostly miss the graph were joined on the wrong column.
    least = 1 if is_id_column_given else min(len(nodes), in_edges) / 2
    if in_edges and with_rows < least:
        raise InputError(f"only {with_rows:,} of its {len(nodes):,} ids are in edges{advice}")


def join_rows(data: Data, rows: NodeRows, nodes: np.ndarray) -> None:
    """A node with no row has zeros for numbers, no category, no label, and no part in a split."""
    for key, array in rows.by_node.items():
        values = torch.from_numpy(array)
        shape = (data.num_nodes, *values.shape[1:])
        check_size("nodes × features", math.prod(shape))
        require_memory(f"{key} of shape {list(shape)}", math.prod(shape) * values.element_size())
        no_label = torch.nan if values.is_floating_point() else -1
        data[key] = values.new_full(shape, no_label if key == "y" else 0)
        if key == "x" and (categories := rows.names.get("categories")):
            data.x[:, [name in categories for name in rows.names["feature_names"]]] = torch.nan
        data[key][torch.tensor(nodes)] = values
    for key, names in rows.names.items():
        data[key] = names
