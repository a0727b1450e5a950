"""One view of `Data` and `HeteroData`. In a `Data`, the only node and edge type is None."""

from typing import Any, TypeAlias

from torch_geometric.data import Data, HeteroData

NodeType = str | None
EdgeType = tuple[str, str, str] | None
Key = NodeType | EdgeType
AnyData: TypeAlias = Data | HeteroData
Fields = dict[Key, dict[str, Any]]
"""Attributes by name, for each store."""


def node_stores(data: AnyData) -> dict[NodeType, Any]:
    return {None: data._store} if isinstance(data, Data) else dict(data.node_items())


def edge_stores(data: AnyData) -> dict[EdgeType, Any]:
    return {None: data._store} if isinstance(data, Data) else dict(data.edge_items())


def all_stores(data: AnyData) -> dict[Key, Any]:
    """None also stands for the attributes of a whole `HeteroData`."""
    if isinstance(data, Data):
        return {None: data._store}
    return {None: data._global_store, **dict(data.node_items()), **dict(data.edge_items())}


def ends_of(edge_type: EdgeType) -> tuple[NodeType, NodeType]:
    return (None, None) if edge_type is None else (edge_type[0], edge_type[2])


def name_of(key: Key) -> str:
    """How a user would write the store."""
    if key is None:
        return "data"
    return f"data[{key!r}]" if isinstance(key, str) else f"data[{', '.join(map(repr, key))}]"
