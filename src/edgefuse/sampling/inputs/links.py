"""The inputs of `LinkNeighborLoader`: the ends of each link, and of its negatives, are seeds."""

import math
from typing import Any

import torch
from torch import Tensor
from torch_geometric.sampler import EdgeSamplerInput, NegativeSampling

from edgefuse.graph.checks import Bounds, check_bounds, check_ids
from edgefuse.sampling.checks import as_tensor
from edgefuse.sampling.drawing.sample import Seeds
from edgefuse.sampling.drawing.sampler import Sampler
from edgefuse.sampling.inputs.exclusion import LabelEdges
from edgefuse.sampling.inputs.negatives import NegativeNodes
from edgefuse.sampling.kernels import HOST
from edgefuse.sampling.stores import AnyData, EdgeType, Fields, edge_stores, ends_of


class LinkInputs:
    def __init__(
        self,
        data: AnyData,
        sampler: Sampler,
        edge_label_index: Any,
        edge_label: Any,
        edge_label_time: Any,
        negatives: NegativeSampling | None,
        input_id: Any,
        exclude: bool,
    ) -> None:
        self._type, links = _with_type(edge_label_index, data, sampler)
        self._sampler, self._negatives = sampler, negatives
        self._is_triplet = negatives is not None and negatives.is_triplet()
        check_ids("edge_label_index", links, dims=2)
        links, sizes = links.to(HOST, torch.int64), sampler.sizes_of(self._type)
        check_bounds(*(Bounds(f"edge_label_index[{i}]", links[i], 0, sizes[i] - 1) for i in (0, 1)))
        count = links.size(1)
        labels, input_id = as_tensor(edge_label), as_tensor(input_id)
        for name, values in (("edge_label", labels), ("input_id", input_id)):
            if values is not None and len(values) != count:
                raise ValueError(f"{name} has {len(values)} entries for {count} links")
        if labels is not None and self._is_triplet:
            raise ValueError(
                "triplets have no edge_label; a batch's dst_neg_index tells them apart"
            )
        if labels is not None and negatives is not None and count and labels.min() == 0:
            labels = labels + 1  # as in PyG, 0 is for the negatives

        if (edge_label_time is None) != (sampler.times is None):
            raise ValueError("edge_label_time and time_attr must be given together")
        self._times = None
        if sampler.times is not None:
            self._times = sampler.times.read("edge_label_time", edge_label_time, count, "links")
            self._times = self._times.to(HOST, copy=True)
        self.data = EdgeSamplerInput(
            input_id, *links, labels, as_tensor(edge_label_time), self._type
        )
        ends = [] if negatives is None else [1] if self._is_triplet else [0, 1]
        self._negative_nodes = {end: self._candidates(end, sizes[end]) for end in ends}
        self._label_edges = LabelEdges(sampler, self._type, links, self._times) if exclude else None

    def _candidates(self, end: int, count: int) -> NegativeNodes:
        name, times = ("src", "dst")[end], self._sampler.times
        node_times = times.of_nodes.get(ends_of(self._type)[end]) if times else None
        nodes = NegativeNodes(name, count, getattr(self._negatives, f"{name}_weight"), node_times)
        nodes.check(self._times)
        return nodes

    @property
    def ids(self) -> Tensor:
        return torch.stack([self.data.row, self.data.col], dim=1)

    def check(self) -> None:
        """The links were checked and copied when the loader was built."""

    def seeds(self, positions: Tensor, key: int) -> Seeds:
        chosen, count = self.data[positions], len(positions)
        num_negatives = math.ceil(count * self._negatives.amount) if self._negatives else 0
        # Negative i belongs to link i % count, and has its time.
        own = torch.arange(count + num_negatives, device=HOST) % max(count, 1)
        times = None if self._times is None else self._times[positions[own[count:]]]
        ends, generator = [chosen.row, chosen.col], torch.Generator().manual_seed(key)
        for end, candidates in self._negative_nodes.items():
            ends[end] = torch.cat([ends[end], candidates.draw(num_negatives, times, generator)])
        nodes, (sources, destinations) = self._seed_nodes(*ends)

        input_id = chosen.input_id.clone()
        time = None if chosen.time is None else chosen.time[own[: len(sources)]]
        if self._is_triplet:
            negatives = destinations[count:].view(-1, max(count, 1)).t().squeeze(-1).contiguous()
            metadata: tuple[Any, ...] = (input_id, sources, destinations[:count], negatives, time)
        else:
            labels = chosen.label
            if self._negatives is not None:
                labels = torch.ones(count, device=HOST) if labels is None else labels
                labels = torch.cat([labels, labels.new_zeros(num_negatives, *labels.shape[1:])])
            metadata = (input_id, torch.stack([sources, destinations]), labels, time)

        is_disjoint = self._sampler.disjoint
        inputs = torch.cat([own[: len(end)] for end in ends]) if is_disjoint else None
        links = positions if inputs is None else positions[inputs]
        return Seeds(
            nodes,
            metadata,
            None if self._times is None else self._times[links],
            inputs,
            self._label_edges.excluded(links, is_disjoint) if self._label_edges else None,
        )

    def _seed_nodes(self, sources: Tensor, destinations: Tensor) -> tuple[Any, list[Tensor]]:
        """The seeds of each type, and the place among them of each source and destination."""

        def merged(nodes: Tensor) -> tuple[Tensor, Tensor]:
            if self._sampler.disjoint:
                return nodes, torch.arange(len(nodes), device=HOST)
            return nodes.unique(return_inverse=True)

        src_type, dst_type = ends_of(self._type)
        if src_type == dst_type:
            nodes, places = merged(torch.cat([sources, destinations]))
            return {src_type: nodes}, list(places.split([len(sources), len(destinations)]))
        (sources, src_places), (destinations, dst_places) = merged(sources), merged(destinations)
        return {src_type: sources, dst_type: destinations}, [src_places, dst_places]

    def fields(self, metadata: tuple[Any, ...]) -> Fields:
        input_id, *rest = metadata
        names = ("edge_label_index", "edge_label", "edge_label_time")
        if not self._is_triplet:
            return {self._type: {"input_id": input_id, **dict(zip(names, rest, strict=True))}}
        sources, positives, negatives, time = rest
        src_type, dst_type = ends_of(self._type)
        fields: Fields = {key: {"seed_time": time} for key in (src_type, dst_type)}
        fields[src_type]["src_index"] = sources
        fields[dst_type] |= {"dst_pos_index": positives, "dst_neg_index": negatives}
        fields.setdefault(self._type, {}).update(dict.fromkeys(names), input_id=input_id)
        return fields


def _with_type(given: Any, data: AnyData, sampler: Sampler) -> tuple[EdgeType, Any]:
    """By default the links are the type's own edges."""
    link_type, links, stores = None, given, edge_stores(data)
    if sampler.is_hetero:
        is_sequence = isinstance(given, (tuple, list)) and len(given) > 1
        is_type = isinstance(given, str) or (is_sequence and isinstance(given[1], str))
        if not is_type and not (is_sequence and isinstance(given[0], (str, tuple, list))):
            raise TypeError("for HeteroData, edge_label_index must be an edge type, or (type, ids)")
        name, links = (given, None) if is_type else given
        link_type = data._to_canonical(name if isinstance(name, str) else tuple(name))
        if not (isinstance(link_type, tuple) and len(link_type) == 3) or (
            links is None and link_type not in stores
        ):
            raise ValueError(f"edge_label_index names the type {name!r}; data has {list(stores)}")
    return link_type, as_tensor(stores[link_type].get("edge_index") if links is None else links)
