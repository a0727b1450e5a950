"""Finds the edges that would give a link away: the link itself, and its reverse."""

from typing import NamedTuple

import torch
from torch import Tensor

from edgefuse.sampling.drawing.adjacency import Adjacency
from edgefuse.sampling.drawing.sampler import Sampler
from edgefuse.sampling.drawing.topology import pair_keys
from edgefuse.sampling.kernels import HOST
from edgefuse.sampling.stores import EdgeType, ends_of


class _Matches(NamedTuple):
    """Link i matches `counts[i]` of `slots`, from `starts[i]` on."""

    slots: Tensor
    starts: Tensor
    counts: Tensor

    def of(self, links: Tensor) -> tuple[Tensor, Tensor]:
        """For each match, the link's place in `links`, and the slot."""
        counts = self.counts[links]
        places = torch.repeat_interleave(counts)
        shifts = self.starts[links] - counts.cumsum(0) + counts
        return places, self.slots[shifts[places] + torch.arange(len(places), device=HOST)].long()


class LabelEdges:
    """Where edges have times, only those at a link's own time match: earlier ones are history."""

    def __init__(
        self, sampler: Sampler, link_type: EdgeType, links: Tensor, times: Tensor | None
    ) -> None:
        times = times if sampler.times and sampler.times.is_on_edges else None
        self._matches: dict[EdgeType, list[_Matches]] = {}
        for edge_type, adjacency in sampler.adjacencies.items():
            pairs = [links] * (edge_type == link_type)
            pairs += [links.flip(0)] * _is_reverse(edge_type, link_type, sampler)
            if pairs:
                self._matches[edge_type] = _match(adjacency, pairs, times)

    def excluded(self, links: Tensor, by_seed: bool) -> dict[EdgeType, Tensor]:
        """For `Seeds.excluded`. With `by_seed`, `links` has the link of each seed."""
        excluded = {}
        for edge_type, matches in self._matches.items():
            found = [each.of(links) for each in matches]
            keys = [(seeds << 32) + slots if by_seed else slots for seeds, slots in found]
            excluded[edge_type] = torch.cat(keys).unique()
        return excluded


def _is_reverse(edge_type: EdgeType, link_type: EdgeType, sampler: Sampler) -> bool:
    """By PyG's naming, or because it holds the same edges turned round."""
    if ends_of(edge_type) != ends_of(link_type)[::-1]:
        return False
    if edge_type is None or link_type is None or edge_type == link_type:
        return True
    if edge_type[1] == f"rev_{link_type[1]}" or link_type[1] == f"rev_{edge_type[1]}":
        return True
    own, other = sampler.adjacencies.get(link_type), sampler.adjacencies[edge_type]
    if own is None or own.num_edges != other.num_edges:
        return False
    both = pair_keys(own.endpoints()), pair_keys(other.endpoints().flip(0))
    return torch.equal(*(keys.sort().values for keys in both))


def _match(adjacency: Adjacency, pairs: list[Tensor], times: Tensor | None) -> list[_Matches]:
    device = adjacency.entries.device
    keys = [pair_keys(adjacency.endpoints()), *(pair_keys(each).to(device) for each in pairs)]
    if times is not None and adjacency.times is not None:
        all_times = [adjacency.times, *[times.to(device)] * len(pairs)]
        ranks = (torch.cat(each).unique(return_inverse=True)[1] for each in (keys, all_times))
        keys = list(pair_keys(torch.stack(list(ranks))).split([len(each) for each in keys]))
    ordered, slots = keys[0].sort()
    slots, matches = slots.to(HOST, torch.int32), []
    for wanted in keys[1:]:
        starts, ends = (
            torch.searchsorted(ordered, wanted, side=side) for side in ("left", "right")
        )
        matches.append(_Matches(slots, starts.to(HOST), (ends - starts).to(HOST)))
    return matches
