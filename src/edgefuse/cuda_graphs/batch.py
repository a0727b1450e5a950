"""A call's arguments or results as a flat list, looking into PyG's data objects and our graphs."""

import copy
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from edgefuse.graph import Graph
from edgefuse.graph.snapshot import traced_store

_NUMBERS = (Tensor, int, torch.SymInt, torch.SymFloat)
_LONGEST_LIST = 16
"""A longer list in a data object, such as one name for each graph, is not looked into."""
_STRUCTURE = frozenset(("_mapping", "_parent", "_key"))
_NOT_FOR_A_STEP = frozenset(("_slice_dict", "_inc_dict", "_cached_attr"))


class Batch(NamedTuple):
    leaves: list[Any]
    """A data object or a graph is followed by its fields."""
    structure: tuple[Any, ...]
    """The tree around them, and for each leaf of that tree what `_fields` says of it."""

    def are_fields(self) -> list[bool]:
        """For each leaf, whether it is a data object, a graph, or a part of one."""
        return [layout is not None for layout in self.structure[1:] for _ in range(_span(layout))]

    def innermost(self) -> list[int]:
        """The places of all leaves but those that are followed by their fields."""
        flags = [k > 0 or not layout for layout in self.structure[1:] for k in range(_span(layout))]
        return [place for place, is_innermost in enumerate(flags) if is_innermost]

    def rebuilt(self, leaves: Sequence[Any]) -> Any:
        """The same structure around other leaves. This batch's data objects are copied for it."""
        items, place = [], 0
        for layout in self.structure[1:]:
            template, own = self.leaves[place], leaves[place : place + _span(layout)]
            if layout is None:
                items.append(own[0])
            elif type(template) is Graph:
                is_same = own[0] is template
                items.append(template if is_same else Graph(traced_store(*own[1:]), *layout[1:]))
            else:
                items.append(_with_fields(template, layout, iter(own[1:])))
            place += len(own)
        return pytree.tree_unflatten(items, self.structure[0])


def flatten(tree: Any) -> Batch:
    items, spec = pytree.tree_flatten(tree)
    leaves: list[Any] = []
    layouts = []
    for item in items:
        leaves.append(item)
        layouts.append(None if isinstance(item, _NUMBERS) else _fields(item, leaves))
    return Batch(leaves, (spec, *layouts))


def _span(layout: Any) -> int:
    return 1 if layout is None else 1 + layout[0]


def _fields(item: Any, leaves: list[Any]) -> tuple[Any, ...] | None:
    """Appends them, and returns their number and layout. None for an object that has none."""
    if type(item) is Graph:
        leaves += (item._store.edge_index, *item._view()[:2])
        return (3, *item._view()[2:])
    pyg = sys.modules.get("torch_geometric.data.data")
    if pyg is None or not isinstance(item, pyg.BaseData):
        return None
    start, stores = len(leaves), []
    for store in item.stores:
        fields = []
        for holder in (store._mapping, vars(store)):
            for key, value in holder.items():
                if key not in _STRUCTURE and key not in _NOT_FOR_A_STEP:
                    parts, spec = _parts(value)
                    leaves += parts
                    fields.append((key, holder is store._mapping, spec))
        stores.append((store._key, fields))
    return (len(leaves) - start, type(item), stores)


def _parts(field: Any) -> tuple[list[Any], Any]:
    if type(field) in (list, tuple, dict) and len(field) <= _LONGEST_LIST:
        parts, spec = pytree.tree_flatten(field)
        if all(isinstance(each, _NUMBERS) for each in parts):
            return parts, spec
    return [field], None


def _with_fields(template: Any, layout: tuple[Any, ...], leaves: Iterator[Any]) -> Any:
    data = copy.copy(template)
    for store, (_, fields) in zip(data.stores, layout[2], strict=True):
        for key in _NOT_FOR_A_STEP:
            vars(store).pop(key, None)
        for key, is_public, spec in fields:
            parts = [next(leaves) for _ in range(spec.num_leaves if spec else 1)]
            holder = store._mapping if is_public else vars(store)
            holder[key] = pytree.tree_unflatten(parts, spec) if spec else parts[0]
    return data
