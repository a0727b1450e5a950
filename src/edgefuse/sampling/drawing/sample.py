"""What goes into the sampler and what comes out, and the latter as PyG's `SamplerOutput`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch_geometric.sampler import HeteroSamplerOutput, SamplerOutput

from edgefuse.sampling.stores import EdgeType, NodeType


class Seeds(NamedTuple):
    """On the host. The seeds are numbered through all types, in the order of `nodes`."""

    nodes: dict[NodeType, Tensor]
    metadata: tuple[Any, ...]
    """PyG's: the input ids, and what else the batch tells about its inputs."""
    times: Tensor | None = None
    inputs: Tensor | None = None
    """The input that each seed belongs to, if that is not its own number."""
    excluded: dict[EdgeType, Tensor] | None = None
    """Ascending slots not to draw. In disjoint batches each is `seed << 32 | slot`."""


class SampledNodes(NamedTuple):
    ids: Tensor
    inputs: Tensor | None
    """In a disjoint batch, the input to whose subgraph each node belongs."""
    per_hop: list[int] | None


class SampledEdges(NamedTuple):
    edge_index: Tensor
    """Both ends as positions among the sampled nodes."""
    ids: Tensor | None
    per_hop: list[int] | None
    are_distinct: bool = False


class Sample(NamedTuple):
    nodes: dict[NodeType, SampledNodes]
    edges: dict[EdgeType, SampledEdges]
    metadata: tuple[Any, ...]

    def to_pyg(self) -> SamplerOutput | HeteroSamplerOutput:
        is_typed = None not in self.nodes

        def field(parts: dict[Any, Any], read: Any) -> Any:
            values = {key: read(part) for key, part in parts.items()}
            if not is_typed:
                return values[None]
            return None if values and all(each is None for each in values.values()) else values

        return (HeteroSamplerOutput if is_typed else SamplerOutput)(
            node=field(self.nodes, lambda nodes: nodes.ids),
            row=field(self.edges, lambda edges: edges.edge_index[0]),
            col=field(self.edges, lambda edges: edges.edge_index[1]),
            edge=field(self.edges, lambda edges: edges.ids),
            batch=field(self.nodes, lambda nodes: nodes.inputs),
            num_sampled_nodes=field(self.nodes, lambda nodes: nodes.per_hop),
            num_sampled_edges=field(self.edges, lambda edges: edges.per_hop),
            metadata=self.metadata,
        )

    def updated_from(self, out: SamplerOutput | HeteroSamplerOutput) -> "Sample":
        """A type that `out` lacks becomes empty."""
        if not isinstance(out, SamplerOutput if None in self.nodes else HeteroSamplerOutput):
            raise TypeError(f"transform_sampler_output returned {type(out).__name__}")
        empty = next(iter(self.nodes.values())).ids[:0]

        def of(values: Any, key: Any, default: Tensor | None = None) -> Any:
            return values if key is None or values is None else values.get(key, default)

        nodes = {
            key: SampledNodes(
                of(out.node, key, empty).long(), of(out.batch, key), of(out.num_sampled_nodes, key)
            )
            for key in self.nodes
        }
        edges = {
            key: SampledEdges(
                torch.stack([of(out.row, key, empty), of(out.col, key, empty)]),
                of(out.edge, key, empty),
                of(out.num_sampled_edges, key),
            )
            for key in self.edges
        }
        return Sample(nodes, edges, out.metadata)
