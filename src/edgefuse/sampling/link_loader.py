"""The loader of links."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch_geometric import loader as pyg
from torch_geometric.sampler import NegativeSampling

from edgefuse.sampling.epochs import Epochs
from edgefuse.sampling.inputs.links import LinkInputs
from edgefuse.sampling.stores import AnyData


class LinkNeighborLoader(Epochs, pyg.LinkNeighborLoader):
    """Batches of links with the neighbourhoods of their ends, like PyG's loader of this name.

    The arguments up to `directed` are PyG's. Those that are not described here are as for
    `NeighborLoader`.

    Args:
        edge_label_index: the links; by default all edges. For `HeteroData`, an edge type or
            `(type, links)`.
        edge_label: a label for each link. With binary negatives, which get 0, labels that start
            at 0 are raised by one.
        edge_label_time: with `time_attr`, the time of each link and its negatives.
        neg_sampling: "binary", "triplet", or PyG's `NegativeSampling` or a dict of its arguments.
        batch_size: the links in one batch of one rank, without their negatives.
        exclude_label_edges: a batch is drawn as if its links, and their reverses, were not in the
            graph, so that no message gives them away.
    """

    def __init__(
        self,
        data: AnyData,
        num_neighbors: Any,
        edge_label_index: Any = None,
        edge_label: Tensor | None = None,
        edge_label_time: Tensor | None = None,
        replace: bool = False,
        subgraph_type: Any = "directional",
        disjoint: bool = False,
        temporal_strategy: str = "uniform",
        neg_sampling: Any = None,
        neg_sampling_ratio: float | None = None,
        time_attr: str | None = None,
        weight_attr: str | None = None,
        transform: Callable[[Any], Any] | None = None,
        transform_sampler_output: Callable[[Any], Any] | None = None,
        is_sorted: bool = False,
        filter_per_worker: bool | None = None,
        neighbor_sampler: Any = None,
        directed: bool = True,
        *,
        exclude_label_edges: bool = False,
        batch_size: int = 1,
        shuffle: bool | None = False,
        drop_last: bool = False,
        seed: int | None = None,
        device: torch.device | str | int | None = None,
        num_workers: int = 0,
        distributed: bool = False,
        cache_bytes: int = 0,
        input_id: Tensor | None = None,
        **kwargs: Any,
    ) -> None:
        self.link_sampler = self._keep_arguments(locals())
        if neg_sampling_ratio:
            neg_sampling = NegativeSampling("binary", neg_sampling_ratio)
        self.neg_sampling = NegativeSampling.cast(neg_sampling)
        inputs = LinkInputs(
            data,
            self.link_sampler,
            edge_label_index,
            edge_label,
            edge_label_time,
            self.neg_sampling,
            input_id,
            exclude_label_edges,
        )
        self._schedule(inputs, batch_size, shuffle, drop_last, kwargs)
