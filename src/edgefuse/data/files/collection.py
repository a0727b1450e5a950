"""Many small graphs, from tables with a column that says which graph each row belongs to."""

import re
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch_geometric.data import Data

from edgefuse.data.files.cells import Cells, words
from edgefuse.data.files.edge_list import read_edge_table
from edgefuse.data.files.edges import Edges
from edgefuse.data.files.formats import read_table
from edgefuse.data.files.id_column import named_ids
from edgefuse.data.files.ids import IdColumn, Numbering, number_nodes
from edgefuse.data.files.node_table import NodeRows, read_node_table
from edgefuse.data.files.options import Column, Options
from edgefuse.data.files.reader import join_rows
from edgefuse.data.files.table import Table
from edgefuse.data.files.values import refuse_near_twins
from edgefuse.errors import InputError, blame

_GRAPH_NAME = re.compile(r"(graph|mol|molecule) ?(id|idx|index|no|number)?")


class _Rows(NamedTuple):
    """A table without its graph column."""

    file: Path
    table: Table
    graphs: Cells | None
    roles: dict[str, str]


def read_collection(
    path: Path,
    features: Path | None,
    labels: Path | None,
    column: Column | None,
    options: Options,
    *,
    relabel: bool,
) -> Data:
    """All the graphs as one, as `read_graph` would give it, with its nodes sorted by graph.

    `batch` is each node's graph. `graphs` is a `Data` whose "nodes" are the graphs: it has their
    ids, labels and masks. A node's id need only be unique within its graph. `relabel` takes
    ids and classes as they are spelled, even where one looks like a slip.
    """
    edge_rows = _read_rows(path, column, options, is_optional=features is not None)
    with blame(path):
        edges = read_edge_table(edge_rows.table, replace(options, layout="edges"))
    label_rows = _read_labels(labels, column, options, relabel) if labels else None
    node_rows = _read_rows(features, column, options) if features else None
    nodes = _read_nodes(node_rows, label_rows, options) if node_rows else None

    listed = [rows for rows in (edge_rows, node_rows) if rows and rows.graphs]
    columns = [IdColumn(rows.file, rows.graphs) for rows in listed if rows.graphs]
    if labels and label_rows:
        columns.append(IdColumn(labels, label_rows.ids))
    graphs = _number(columns, is_checked=not relabel)
    graph_of = dict(zip((rows.file for rows in listed), graphs.nodes, strict=False))
    data = _join_nodes(edge_rows, edges, node_rows, nodes, graph_of, relabel)
    data.graphs = _graph_rows(graphs, data.batch, labels, label_rows)

    roles = {path: edge_rows.roles | edges.roles}
    if node_rows and nodes:
        roles[node_rows.file] = node_rows.roles | nodes.roles
    if labels and label_rows:
        roles[labels] = {k: role.replace("id", "graph") for k, role in label_rows.roles.items()}
    data.column_roles = {
        f"{file.name}: {name}": role for file, some in roles.items() for name, role in some.items()
    }
    return data


def _number(columns: list[IdColumn], *, is_checked: bool) -> Numbering:
    """Always without gaps."""
    if is_checked:
        number_nodes(columns, relabel=None)  # which refuses what looks like a slip
    return number_nodes(columns, relabel=True)


def _read_table(file: Path, options: Options) -> Table:
    """These tables always have a header."""
    table = read_table(file, options)
    if table.names is not None:
        return table
    is_commented = any(_GRAPH_NAME.fullmatch(words(name)) for name in table.commented_names)
    return table.with_commented_header() if is_commented else table.with_header()


def _graph_column(table: Table, column: Column | None, *, is_optional: bool) -> int | None:
    if column is not None and (table.find(column) or not is_optional):
        return table.position(column, "graph_column")
    named = [p for p, name in enumerate(table.names or ()) if _GRAPH_NAME.fullmatch(words(name))]
    if len(named) == 1 or (is_optional and not named):
        return named[0] if named else None
    names = ", ".join(table.shown(position) for position in range(min(table.width, 20)))
    raise InputError(f"set graph_column to the column with the graph's id; the header has {names}")


def _read_rows(
    file: Path, column: Column | None, options: Options, *, is_optional: bool = False
) -> _Rows:
    with blame(file):
        table = _read_table(file, options)
        if (key := _graph_column(table, column, is_optional=is_optional)) is None:
            return _Rows(file, table, None, {})
        others = [position for position in range(table.width) if position != key]
        rest = replace(
            table,
            columns=[table.columns[position] for position in others],
            names=[(table.names or [])[position] for position in others],
        )
        return _Rows(file, rest, table[key], {table.name(key): "graph"})


def _read_labels(file: Path, column: Column | None, options: Options, relabel: bool) -> NodeRows:
    with blame(file):
        table = _read_table(file, options)
        ids = named_ids(table)
        key = _graph_column(table, column, is_optional=len(ids) == 1)
        key = ids[0] if key is None else key
        rows = read_node_table(table, key, options, has_features=False, has_labels=True)
        if "class_names" in rows.names and not relabel:
            cells = table[list(rows.roles.values()).index("label")]
            refuse_near_twins(
                cells, rows.by_node["y"], rows.names["class_names"], "set relabel: true"
            )
        return rows


def _read_nodes(rows: _Rows, label_rows: NodeRows | None, options: Options) -> NodeRows:
    with blame(rows.file):
        if options.id_column is not None:
            key = rows.table.position(options.id_column, "id_column")
        elif len(named := named_ids(rows.table)) == 1:
            key = named[0]
        else:
            raise InputError("set id_column to the column with the node's id")
        nodes = read_node_table(
            rows.table, key, options, has_features=True, has_labels=False, label_rows=label_rows
        )
    return replace(nodes, by_node={key: x for key, x in nodes.by_node.items() if key == "x"})


def _join_nodes(
    edge_rows: _Rows,
    edges: Edges,
    node_rows: _Rows | None,
    nodes: NodeRows | None,
    graph_of: dict[Path, np.ndarray],
    relabel: bool,
) -> Data:
    columns = [IdColumn(edge_rows.file, end) for end in (edges.sources, edges.targets)]
    if node_rows and nodes:
        columns.append(IdColumn(node_rows.file, nodes.ids))
    ids = _number(columns, is_checked=not (relabel or nodes))  # or their table checks them
    count, ends = ids.num_nodes, np.stack(ids.nodes[:2])
    graphs = graph_of.get(edge_rows.file)
    if node_rows and nodes:
        own_graphs, own_ids = graph_of[node_rows.file], ids.nodes[2]
        listed = own_graphs * count + own_ids
        with blame(node_rows.file):
            nodes.ids.refuse(pd.Index(listed).duplicated(), "node {} has a second row in its graph")
            if graphs is None:
                problem = "node {} is in two graphs, so the edges need a graph column too"
                nodes.ids.refuse(pd.Index(own_ids).duplicated(), problem)
                graph_of_id = np.full(count, -1)
                graph_of_id[own_ids] = own_graphs
                graphs = graph_of_id[ends[0]]
        keys = np.sort(listed)
        with blame(edge_rows.file):
            for cells, end in zip((edges.sources, edges.targets), ends, strict=True):
                problem = f"{node_rows.file.name} has no node {{}} in this edge's graph"
                cells.refuse(~np.isin(graphs * count + end, keys), problem)
    else:
        assert graphs is not None
        keys = np.unique(graphs * count + ends)

    data = Data(num_nodes=len(keys), batch=torch.from_numpy(keys // count))
    data.edge_index = torch.from_numpy(np.searchsorted(keys, graphs * count + ends))
    if edges.weights is not None:
        data.edge_weight = torch.from_numpy(edges.weights)
    if nodes:
        join_rows(data, nodes, np.searchsorted(keys, listed))
    return data


def _graph_rows(
    numbering: Numbering, batch: torch.Tensor, file: Path | None, rows: NodeRows | None
) -> Data:
    ids = numbering.ids
    graphs = Data(num_nodes=numbering.num_nodes)
    graphs.node_ids = ids if isinstance(ids, list) else torch.from_numpy(np.asarray(ids))
    if rows:
        places = numbering.nodes[-1]
        with blame(file):
            rows.ids.refuse(pd.Index(places).duplicated(), "graph {} has a second row")
            rows.ids.refuse(~np.isin(places, batch.numpy()), "graph {} has no nodes")
            join_rows(graphs, rows, places)
    return graphs
