"""A sampled batch: PyG's `Data` or `HeteroData`, and the graphs that each layer needs of it."""

from typing import Any

from torch_geometric.data import Data, HeteroData

from edgefuse.graph import Graph
from edgefuse.graph.cache import SHORT_LIVED
from edgefuse.sampling.layers import graphs_by_layer


class _ShortLived:
    """Tells the layers that these edges serve one step."""

    edge_stores: list[Any]

    def to(self, *args: Any, **kwargs: Any) -> Any:
        super().to(*args, **kwargs)  # type: ignore[misc]
        self._mark_short_lived()
        return self

    def _mark_short_lived(self) -> None:
        for store in self.edge_stores:
            if "edge_index" in store:
                setattr(store["edge_index"], SHORT_LIVED, True)


class SampledBatch(_ShortLived, Data):
    """What the loaders yield for a `Data`. Its nodes are listed hop by hop, seeds first."""

    def layer_graphs(self) -> list[Graph]:
        """A graph for each layer, first to last, with only the nodes that the next one needs.

        A layer maps the batch's first `num_src` nodes to its first `num_dst`, along its first
        `num_edges` edges. The last layer's destinations are the seeds.
        """
        return [graphs[None] for graphs in graphs_by_layer(self)]


class SampledHeteroBatch(_ShortLived, HeteroData):
    """What the loaders yield for a `HeteroData`. Each type is listed hop by hop, seeds first."""

    def layer_graphs(self) -> list[dict[Any, Graph]]:
        """For each layer, first to last, the trimmed graph of each edge type.

        All the graphs of a layer that end in one node type have the same `num_dst`.
        """
        return graphs_by_layer(self)
