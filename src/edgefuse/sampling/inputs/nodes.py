"""The inputs of `NeighborLoader`: each is a seed node."""

from typing import Any

import torch
from torch import Tensor
from torch_geometric.sampler import NodeSamplerInput

from edgefuse.graph.checks import Bounds, check_bounds, check_ids
from edgefuse.sampling.checks import as_tensor
from edgefuse.sampling.drawing.sample import Seeds
from edgefuse.sampling.drawing.sampler import Sampler
from edgefuse.sampling.kernels import HOST
from edgefuse.sampling.stores import Fields, NodeType


class NodeInputs:
    def __init__(self, sampler: Sampler, input_nodes: Any, input_time: Any, input_id: Any) -> None:
        self._type, nodes = _with_type(input_nodes, sampler)
        self._sampler, self._count = sampler, sampler.sizes[self._type]
        nodes = torch.arange(self._count, device=HOST) if nodes is None else as_tensor(nodes)
        if isinstance(nodes, Tensor) and nodes.dtype == torch.bool:
            if nodes.shape != (self._count,):
                raise ValueError(
                    f"input_nodes is a mask of shape {list(nodes.shape)}, but there are "
                    f"{self._count} nodes"
                )
            nodes = nodes.nonzero().flatten()
            input_id = nodes if input_id is None else input_id
        elif isinstance(nodes, Tensor) and not nodes.numel():
            nodes = nodes.long().flatten()
        check_ids("input_nodes", nodes, dims=1)
        if input_id is not None and len(input_id) != len(nodes):
            raise ValueError(f"input_id has {len(input_id)} entries for {len(nodes)} input nodes")

        times, self._times = sampler.times, None
        if input_time is not None:
            if times is None:
                raise ValueError("input_time needs a time_attr")
            self._times = times.read("input_time", input_time, len(nodes), "input nodes")
            self._times = self._times.to(HOST, copy=True)
        elif times is not None and self._type not in times.of_nodes:
            raise ValueError("the input nodes have no time of their own, so input_time is needed")
        self.data = NodeSamplerInput(as_tensor(input_id), nodes, as_tensor(input_time), self._type)
        self.check()

    @property
    def ids(self) -> Tensor:
        return self.data.node

    def check(self) -> None:
        """As in PyG, the caller's tensor of ids is not copied, so it may have changed."""
        check_bounds(Bounds("input_nodes", self.data.node, 0, self._count - 1))

    def seeds(self, positions: Tensor, key: int) -> Seeds:
        def chosen(values: Tensor | None) -> Tensor | None:
            return None if values is None else values.index_select(0, positions)

        # In NumPy, which is quicker for so few. A negative id is a huge unsigned one.
        ids = self.data.node.numpy()[positions.numpy()].astype("i8", copy=False)
        if ids.view("u8").max(initial=0) >= self._count:
            self.check()
        nodes = torch.from_numpy(ids)
        input_id = positions.clone() if self.data.input_id is None else chosen(self.data.input_id)
        times = chosen(self._times)
        if times is None and self._sampler.times is not None:
            times = self._sampler.times.of_nodes[self._type].index_select(0, nodes)
        return Seeds({self._type: nodes}, (input_id, chosen(self.data.time)), times)

    def fields(self, metadata: tuple[Any, ...]) -> Fields:
        input_id, time = metadata
        own = {"input_id": input_id, "batch_size": input_id.size(0)}
        return {self._type: own if time is None else own | {"seed_time": time}}


def _with_type(input_nodes: Any, sampler: Sampler) -> tuple[NodeType, Any]:
    if not sampler.is_hetero:
        return None, input_nodes
    pair = (input_nodes, None) if isinstance(input_nodes, str) else input_nodes
    if not (isinstance(pair, (tuple, list)) and len(pair) == 2 and isinstance(pair[0], str)):
        raise TypeError("for HeteroData, input_nodes must be a node type, or (type, ids or mask)")
    if pair[0] not in sampler.sizes:
        raise ValueError(
            f"input_nodes names the type {pair[0]!r}, and data has {list(sampler.sizes)}"
        )
    return pair[0], pair[1]
