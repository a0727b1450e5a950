"""The loader of seed nodes, and inference layer by layer."""

import copy
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch_geometric import loader as pyg

from edgefuse.sampling.batch import SampledBatch
from edgefuse.sampling.checks import integer
from edgefuse.sampling.drawing.sampler import ALL, Settings
from edgefuse.sampling.epochs import Epochs
from edgefuse.sampling.fetching.attributes import home_of
from edgefuse.sampling.inputs.nodes import NodeInputs
from edgefuse.sampling.inputs.schedule import Schedule
from edgefuse.sampling.stores import AnyData


class NeighborLoader(Epochs, pyg.NeighborLoader):
    """Batches of seed nodes with their sampled neighbourhoods, like PyG's loader of this name.

    Edges are drawn on the device of `data.edge_index` or `data.adj_t`. Every other attribute may
    be on a GPU, in host memory, or in a memory-mapped array. The arguments up to `directed` are
    PyG's.

    Args:
        num_neighbors: the fan-out of each hop, from the seeds outwards; -1 takes all. For
            `HeteroData`, there may be a list for each edge type.
        input_nodes: the seeds, as ids or a mask; by default all nodes. For `HeteroData`, a node
            type or `(type, seeds)`.
        time_attr: names the times of nodes or edges. Each seed then has a subgraph of its own,
            with nothing later than its `input_time`, which by default is the node's time.
        weight_attr: names the weights by which edges are drawn.
        filter_per_worker: the attributes too are gathered ahead of the batch's turn.
        neighbor_sampler: another loader's sampler, whose index and settings this one then shares.
        batch_size: the seeds in one batch of one rank.
        seed: decides every batch of every epoch. By default PyTorch's generator draws it.
            Each pass is a new epoch, and `set_epoch(epoch)` chooses the next.
        device: where batches arrive. By default that is a GPU if any of `data` is on one.
        num_workers: threads that sample ahead. They do not change the batches.
        distributed: shares each epoch among the ranks of the default process group.
        cache_bytes: the device memory for copies of the most used rows of node attributes that
            are kept on the host. It implies `pin_memory`.
        kwargs: those of `DataLoader`. `pin_memory` pins host tensors where they lie, so that the
            GPU gathers straight from them.
    """

    def __init__(
        self,
        data: AnyData,
        num_neighbors: Any,
        input_nodes: Any = None,
        input_time: Tensor | None = None,
        replace: bool = False,
        subgraph_type: Any = "directional",
        disjoint: bool = False,
        temporal_strategy: str = "uniform",
        time_attr: str | None = None,
        weight_attr: str | None = None,
        transform: Callable[[Any], Any] | None = None,
        transform_sampler_output: Callable[[Any], Any] | None = None,
        is_sorted: bool = False,
        filter_per_worker: bool | None = None,
        neighbor_sampler: Any = None,
        directed: bool = True,
        *,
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
        self.node_sampler = self._keep_arguments(locals())
        inputs = NodeInputs(self.node_sampler, input_nodes, input_time, input_id)
        self._schedule(inputs, batch_size, shuffle, drop_last, kwargs)

    @torch.no_grad()
    def infer(
        self,
        layer: Callable[[int, SampledBatch], Tensor],
        num_layers: int | None = None,
        *,
        batch_size: int | None = None,
    ) -> Tensor:
        """A model's output for every node, from all neighbours, computed one layer at a time.

        `layer(index, batch)` gets a batch of one hop, whose `x` is the previous layer's output,
        and returns rows that start with the seeds'. Outputs are kept where `data.x` is. There is a
        layer for each fan-out, unless `num_layers` is given. With `distributed`, ranks share the
        work, so all must call this, and all get the whole result.
        """
        sampler = self.node_sampler
        if sampler.is_hetero or sampler.is_temporal:
            raise ValueError("infer needs one node type and no times; run the model on batches")
        if self.data.x is None:
            raise ValueError("data has no features x")
        count = len(sampler.settings.fan_outs) if num_layers is None else num_layers
        size = integer("batch_size", self.batch_size if batch_size is None else batch_size, 1)
        inputs = NodeInputs(sampler, None, None, None)
        nodes = inputs.ids
        schedule = Schedule(len(nodes), size, self._order.place()[1])
        data = copy.copy(self.data)
        data.num_nodes, home = len(nodes), home_of(data.x)
        for index in range(integer("num_layers", count, 1)):
            outputs = torch.empty(0, device=home)
            jobs = ((seeds, 0) for seeds in self._order.batches(nodes, schedule))
            batches = self._batches(self._attributes(data), inputs, jobs, Settings(((ALL,),)))
            for step, batch in enumerate(batches):
                rows = layer(index, batch)[: batch.batch_size]
                if len(rows) < batch.batch_size:
                    raise ValueError(
                        f"layer {index} gave {len(rows)} rows for {batch.batch_size} seed nodes"
                    )
                if step == 0:
                    outputs = rows.new_empty((len(nodes), *rows.shape[1:]), device=home)
                for span, part in _from_all_ranks(rows, schedule, step):
                    outputs[span.start : span.stop] = part
            data.x = outputs
        return outputs

    def _finish(self, batch: Any) -> Any:
        sampler = self.node_sampler
        is_for_inference = (
            not sampler.is_hetero
            and len(sampler.settings.fan_outs) == 1
            and len(self.dataset) == sampler.num_nodes
            and not self._order.shuffle
        )
        # PyG's `inference` takes such a loader, and looks `n_id` up in host memory.
        if is_for_inference and self.__dict__["device"] is None:
            batch.n_id = batch.n_id.cpu()
        return Epochs._finish(self, batch)


def _from_all_ranks(rows: Tensor, schedule: Schedule, step: int) -> list[tuple[range, Tensor]]:
    spans = [schedule.batch(step, rank) for rank in range(schedule.ranks)]
    if schedule.ranks == 1:
        return [(spans[0], rows)]
    padded = rows.new_zeros((max(map(len, spans)), *rows.shape[1:]))
    padded[: len(rows)] = rows
    parts = [torch.empty_like(padded) for _ in spans]
    dist.all_gather(parts, padded)
    return [(span, part[: len(span)]) for span, part in zip(spans, parts, strict=True)]
