"""Chooses the nodes whose rows are worth keeping on the device."""

from collections.abc import Iterable

import torch
from torch import Tensor

from edgefuse.sampling.drawing.sample import Sample
from edgefuse.sampling.drawing.sampler import Sampler
from edgefuse.sampling.fetching.host_rows import HostRows
from edgefuse.sampling.stores import NodeType, ends_of

TRIAL_BATCHES = 64
_PLACE_BYTES = 4


def count_uses(sampler: Sampler, samples: Iterable[Sample]) -> dict[NodeType, Tensor]:
    """How often these samples hold each node. A fraction for its outgoing edges breaks ties."""
    uses = {key: torch.zeros(size, device=sampler.device) for key, size in sampler.sizes.items()}
    for edge_type, adjacency in sampler.adjacencies.items():
        counts = uses[ends_of(edge_type)[0]]
        counts += adjacency.entries[:, 0].bincount(minlength=len(counts))
    uses = {key: counts.log1p_() / 32 for key, counts in uses.items()}
    for sample in samples:
        for key, nodes in sample.nodes.items():
            uses[key] += nodes.ids.bincount(minlength=len(uses[key]))
    return uses


def most_used(
    uses: dict[NodeType, Tensor], row_bytes: dict[NodeType, int], budget: int
) -> dict[NodeType, Tensor]:
    """The ids to cache for each type in `row_bytes`. The budget also pays for finding them."""
    counts = [uses[key] for key in row_bytes]
    budget -= _PLACE_BYTES * sum(map(len, counts))
    sizes = [torch.full_like(uses[key], size, dtype=torch.int64) for key, size in row_bytes.items()]
    order = torch.cat(counts).argsort(descending=True, stable=True)
    fits = torch.empty_like(order, dtype=torch.bool)
    fits[order] = torch.cat(sizes)[order].cumsum(0) <= budget
    parts = zip(row_bytes, fits.split([len(each) for each in counts]), strict=True)
    return {key: part.nonzero().flatten() for key, part in parts}


def fill_caches(
    readers: dict[NodeType, list[HostRows]],
    uses: dict[NodeType, Tensor],
    budget: int,
    device: torch.device,
) -> None:
    row_bytes = {key: sum(reader.row_bytes for reader in own) for key, own in readers.items()}
    for key, ids in most_used(uses, row_bytes, budget).items():
        if len(ids):
            ids = ids.to(device)
            places = torch.full((len(uses[key]),), -1, dtype=torch.int32, device=device)
            places[ids] = torch.arange(len(ids), dtype=torch.int32, device=device)
            for reader in readers[key]:
                reader.cache(ids, places)
