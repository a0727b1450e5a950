"""A graph's index, and the call that draws a batch from it. The kernels are in csrc/sampling."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData
from torch_geometric.sampler import NumNeighbors
from torch_geometric.sampler.base import SubgraphType

from edgefuse.context import current_stream
from edgefuse.graph.checks import MAX_SIZE, check_size
from edgefuse.ops.checks import check_choice
from edgefuse.sampling.checks import integer, weights_for_each
from edgefuse.sampling.drawing.adjacency import Adjacency
from edgefuse.sampling.drawing.sample import Sample, SampledEdges, SampledNodes, Seeds
from edgefuse.sampling.drawing.times import Times
from edgefuse.sampling.drawing.topology import Topology
from edgefuse.sampling.kernels import HOST, kernels_on, sampling_device
from edgefuse.sampling.stores import AnyData, EdgeType, edge_stores, ends_of, name_of, node_stores
from edgefuse.sampling.streams import deliver

ALL = -1
MOST_BOUNDED_EDGES = {"cuda": 2**23}
"""Up to here a batch gets room for the most that it could draw, which spares the read-backs."""


class Settings(NamedTuple):
    fan_outs: tuple[tuple[int, ...], ...]
    """For each hop, that of each edge type."""
    replace: bool = False
    latest: bool = False
    disjoint: bool = False
    subgraph_type: SubgraphType = SubgraphType.directional


class Sampler:
    """A loader's `node_sampler` or `link_sampler`. Threads and loaders may share it."""

    edge_permutation = None
    """PyG's name. The sampled edge ids are the caller's own."""
    _latest_bounds: tuple[Any, list[int]] = None, []

    def __init__(
        self,
        data: AnyData,
        num_neighbors: Any,
        subgraph_type: SubgraphType | str,
        replace: bool,
        disjoint: bool,
        temporal_strategy: str,
        time_attr: str | None,
        weight_attr: str | None,
    ) -> None:
        if not isinstance(data, (Data, HeteroData)):
            raise TypeError(f"data must be PyG's Data or HeteroData, not {type(data).__name__}")
        check_choice("temporal_strategy", temporal_strategy, ["uniform", "last"])
        subgraph_type = getattr(subgraph_type, "value", subgraph_type)
        check_choice("subgraph_type", subgraph_type, [kind.value for kind in SubgraphType])
        self.is_hetero, self.is_temporal = isinstance(data, HeteroData), time_attr is not None
        self.settings = Settings(
            (),
            bool(replace),
            self.is_temporal and temporal_strategy == "last",
            bool(disjoint) or self.is_temporal,
            SubgraphType(subgraph_type),
        )
        # A type that only has links to predict has no edges to draw.
        stores = {
            key: store
            for key, store in edge_stores(data).items()
            if key is None or any(form in store for form in ("edge_index", "adj_t", "adj"))
        }
        self.edge_types, self.num_neighbors = list(stores), num_neighbors
        self.sizes = {
            key: check_size(f"{name_of(key)}.num_nodes", store.num_nodes)
            for key, store in node_stores(data).items()
        }
        self.topologies = {
            key: Topology(store, name_of(key), *self.sizes_of(key)) for key, store in stores.items()
        }
        self.times = None if time_attr is None else Times(data, time_attr, self.sizes)
        self._index(stores, weight_attr)

    def _index(self, stores: dict[EdgeType, Any], weight_attr: str | None) -> None:
        if weight_attr is not None and not any(weight_attr in store for store in stores.values()):
            raise ValueError(f"weight_attr {weight_attr!r} is not an attribute of edges")
        edges = {key: self.topologies[key].read_edges(store) for key, store in stores.items()}
        homes = (each.device for each in edges.values() if not each.is_cpu)
        self.device = sampling_device(next(homes, HOST))
        self.adjacencies: dict[EdgeType, Adjacency] = {}
        for key, store in stores.items():
            ends, in_order = edges.pop(key).to(self.device), self.topologies[key].in_drawn_order
            times = self.times.of_edges(key, store, ends[0]) if self.times else None
            if self.times and self.times.is_on_edges and times is not None:
                times = in_order(times)
            weights = None
            if weight_attr in store:
                name = f"{name_of(key)}.{weight_attr}"
                weights = weights_for_each(name, store[weight_attr], ends.size(1), "edges")
                weights = in_order(weights).to(self.device)
            self.adjacencies[key] = Adjacency(ends, self.sizes_of(key)[1], times, weights)
        numbers = {key: number for number, key in enumerate(self.sizes)}
        self._ends = [(numbers[src], numbers[dst]) for src, dst in map(ends_of, stores)]
        self._arrays = [array for each in self.adjacencies.values() for array in each.arrays()]
        self._nothing = torch.empty(0, dtype=torch.int64, device=self.device)

    def sizes_of(self, edge_type: EdgeType) -> tuple[int, int]:
        for end in (ends := ends_of(edge_type)):
            if end not in self.sizes:
                raise ValueError(
                    f"{name_of(edge_type)} needs nodes of type {end!r}, and data has none; "
                    f"set {name_of(end)}.num_nodes"
                )
        return self.sizes[ends[0]], self.sizes[ends[1]]

    @property
    def num_nodes(self) -> Any:
        return self.sizes if self.is_hetero else self.sizes[None]

    @property
    def disjoint(self) -> bool:
        return self.settings.disjoint

    @property
    def num_neighbors(self) -> NumNeighbors:
        return self._num_neighbors

    @num_neighbors.setter
    def num_neighbors(self, counts: Any) -> None:
        values = counts.values if isinstance(counts, NumNeighbors) else counts
        if self.is_hetero and isinstance(values, Mapping):
            given = NumNeighbors(dict(values), getattr(counts, "default", None))
            by_type = [_fan_outs(each) for each in given.get_values(self.edge_types).values()]
            hops = tuple(zip(*by_type, strict=True))
        else:
            given = NumNeighbors(_fan_outs(values))
            hops = tuple((count,) * len(self.edge_types) for count in given.values)
        self._num_neighbors, self.settings = given, self.settings._replace(fan_outs=hops)

    def draw(self, seeds: Seeds, key: int, settings: Settings) -> "Draw":
        """Enqueues a batch on the current stream. `key` decides all its random choices."""
        device, spans, first = self.device, {}, 0
        for node_type, nodes in seeds.nodes.items():
            spans[node_type] = first, nodes.numel()
            first += nodes.numel()
        types = [(size, *spans.get(node_type, (0, 0))) for node_type, size in self.sizes.items()]
        num_seeds = [count for _, _, count in types]
        lists, excluded = list(seeds.nodes.values()), seeds.excluded or {}
        *results, counts = kernels_on(device).draw_batch(
            [number for fields in types for number in fields],
            [number for ends in self._ends for number in ends],
            self._arrays,
            [
                deliver(excluded[each], device) if each in excluded else self._nothing
                for each in self.edge_types
            ],
            [count for hop in settings.fan_outs for count in hop],
            len(settings.fan_outs),
            self._bounds(tuple(num_seeds), settings),
            deliver(lists[0] if len(lists) == 1 else torch.cat(lists), device),
            None if seeds.times is None else deliver(seeds.times, device),
            key,
            settings.replace,
            settings.latest,
            settings.disjoint,
            settings.subgraph_type == SubgraphType.induced,
            current_stream(device),
        )
        return Draw(results, counts.to(HOST, non_blocking=True), num_seeds, seeds, settings)

    def _bounds(self, num_seeds: tuple[int, ...], settings: Settings) -> list[int]:
        """Kept for the next batch, which mostly has as many seeds."""
        question = num_seeds, settings, MOST_BOUNDED_EDGES.get(self.device.type)
        if (latest := self._latest_bounds)[0] != question:
            latest = self._latest_bounds = question, self._most_columns(*question)
        return latest[1]

    def _most_columns(
        self, num_seeds: Sequence[int], settings: Settings, limit: int | None
    ) -> list[int]:
        """The most nodes of each type, then edges of each type; or none if that is too loose."""
        if limit is None or settings.subgraph_type == SubgraphType.induced:
            return []
        sizes, adjacencies = list(self.sizes.values()), self.adjacencies.values()
        frontier, reached, edges = num_seeds, [0] * len(sizes), [0] * len(adjacencies)
        for depth, fan_outs in enumerate(settings.fan_outs):
            new = [0] * len(sizes)
            relations = zip(self._ends, adjacencies, fan_outs, strict=True)
            for number, ((src, dst), adjacency, fan_out) in enumerate(relations):
                if settings.replace and fan_out != ALL:
                    drawn = frontier[dst] * fan_out
                else:
                    most = adjacency.highest_degree
                    drawn = frontier[dst] * (most if fan_out == ALL else min(fan_out, most))
                    if depth and not settings.disjoint:  # the seeds may repeat
                        drawn = min(drawn, adjacency.num_edges)
                edges[number] += drawn
                new[src] += drawn
                reached[src] += drawn
            frontier = new if settings.disjoint else list(map(min, new, sizes))
        if sum(edges) > limit:
            return []
        reached = reached if settings.disjoint else list(map(min, reached, sizes))
        return [seeds + more for seeds, more in zip(num_seeds, reached, strict=True)] + edges

    def collect(self, draw: "Draw") -> Sample:
        """Cuts a draw to its sizes, which must have arrived on the host."""
        settings, counts = draw.settings, iter(draw.counts.tolist())
        induces = settings.subgraph_type == SubgraphType.induced
        node_ends, edge_ends = [[0, count] for count in draw.num_seeds], [[0] for _ in self._ends]
        for _ in settings.fan_outs:
            for ends in node_ends:
                ends.append(ends[-1])
            for ends, (src, _dst) in zip(edge_ends, self._ends, strict=True):
                ends.append(max(ends[-1], next(counts)))
                node_ends[src][-1] = max(node_ends[src][-1], next(counts))

        results, inputs = iter(draw.results), draw.seeds.inputs
        inputs = None if inputs is None else deliver(inputs, self.device)
        sample = Sample({}, {}, draw.seeds.metadata)
        for node_type, ends in zip(self.sizes, node_ends, strict=True):
            nodes, groups = next(results), None
            ids = nodes[0, : ends[-1]].long()
            if settings.disjoint:
                groups = nodes[1, : ends[-1]]
                groups = groups.long() if inputs is None else inputs[groups]
            sample.nodes[node_type] = SampledNodes(ids, groups, None if induces else _steps(ends))
        for edge_type, ends in zip(self.edge_types, edge_ends, strict=True):
            if induces:  # a last hop has listed all the nodes' edges, also those from outside
                count, _ = next(counts), next(counts)
                edges = next(results)[:, :count]
                edges = edges[:, edges[0] >= 0].long()
            else:
                edges = next(results)[:, : ends[-1]].long()
            per_hop = None if induces else _steps(ends)
            sample.edges[edge_type] = SampledEdges(
                edges[:2], edges[2], per_hop, not settings.replace
            )
        if settings.subgraph_type == SubgraphType.bidirectional:
            return sample.updated_from(sample.to_pyg().to_bidirectional())
        return sample


class Draw(NamedTuple):
    """What `DrawBatch` in csrc/sampling/calls.h writes, and what it was asked for."""

    results: list[Tensor]
    counts: Tensor
    num_seeds: list[int]
    seeds: Seeds
    settings: Settings


def _steps(ends: list[int]) -> list[int]:
    return [end - begin for begin, end in pairwise(ends)]


def _fan_outs(counts: Any) -> list[int]:
    if not isinstance(counts, Sequence) or not counts:
        raise ValueError(f"num_neighbors must list each hop's fan-out, not {counts!r}")
    # No node has more edges, and no batch room for more.
    return [min(integer("a fan-out", count, ALL), MAX_SIZE + 1) for count in counts]
