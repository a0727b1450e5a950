"""The times of a temporal graph, as int64 values that keep the order of the caller's."""

from typing import Any

import torch
from torch import Tensor

from edgefuse.sampling.checks import one_for_each
from edgefuse.sampling.kernels import HOST
from edgefuse.sampling.stores import (
    AnyData,
    EdgeType,
    NodeType,
    all_stores,
    edge_stores,
    ends_of,
    name_of,
    node_stores,
)

_LATEST = torch.iinfo(torch.int64).max
_LATEST_FLOAT = float(_LATEST - 1023)  # the highest float64 that int64 holds


class Times:
    """They are on nodes or on edges. A type without them has always been there."""

    def __init__(self, data: AnyData, attribute: str, num_nodes: dict[NodeType, int]) -> None:
        self._attribute = attribute
        timed = {key: store for key, store in all_stores(data).items() if attribute in store}
        nodes = [key for key in node_stores(data) if key in timed]
        edges = [key for key in edge_stores(data) if key in timed]
        if nodes == edges == [None]:
            nodes = nodes if timed[None].is_node_attr(attribute) else []
            edges = edges if timed[None].is_edge_attr(attribute) and not nodes else []
        if bool(nodes) == bool(edges):
            found = "both nodes and edges" if nodes else "neither nodes nor edges"
            raise ValueError(f"time_attr {attribute!r} is an attribute of {found}")
        self.is_on_edges = bool(edges)
        self._is_float = any(_is_float(timed[key][attribute]) for key in (*nodes, *edges))
        self.of_nodes = {
            key: self.read(
                f"{name_of(key)}.{attribute}", timed[key][attribute], num_nodes[key], "nodes"
            ).to(HOST, copy=True)
            for key in nodes
        }

    def read(self, name: str, values: Any, count: int, things: str) -> Tensor:
        times = one_for_each(name, values, count, things)
        if self._is_float:
            if not times.is_floating_point() and (times.double().long() != times).any():
                raise ValueError(f"{name} holds integers too large to compare with float times")
            bits = (times.double() + 0.0).view(torch.int64)  # adding zero turns -0.0 into 0.0
            return torch.where(bits < 0, bits ^ _LATEST, bits)
        if times.is_floating_point():
            times = times.double().floor().clamp(-_LATEST_FLOAT, _LATEST_FLOAT)
        return times.long()

    def of_edges(self, key: EdgeType, store: Any, sources: Tensor) -> Tensor | None:
        """From when each edge may be drawn: its own time, or that of its source."""
        if self.is_on_edges and self._attribute in store:
            name = f"{name_of(key)}.{self._attribute}"
            return self.read(name, store[self._attribute], len(sources), "edges").to(sources.device)
        times = self.of_nodes.get(ends_of(key)[0])
        return None if times is None else times.to(sources.device)[sources]


def _is_float(values: Any) -> bool:
    if isinstance(values, Tensor):
        return values.is_floating_point()
    return getattr(getattr(values, "dtype", None), "kind", "f") == "f"
