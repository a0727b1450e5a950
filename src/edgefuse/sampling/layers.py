"""Each layer's graph, from a batch's public fields alone.

The edges are drawn in CSR order, so a layer's plan needs no sort. The kernel that writes it checks
that they still are, and an edited batch takes the way of any other `edge_index`.
"""

import ctypes
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from edgefuse.context import current_stream, is_intercepted, is_tracing
from edgefuse.graph import Graph
from edgefuse.graph.capture import current_capture
from edgefuse.graph.checks import check_ids, check_size
from edgefuse.graph.planned import empty_plan, planned_graph
from edgefuse.graph.rows import Rows
from edgefuse.graph.store import outside_inference_mode
from edgefuse.sampling.kernels import kernels_on
from edgefuse.sampling.stores import AnyData, EdgeType, edge_stores, ends_of, node_stores


class _Layer(NamedTuple):
    edge_index: Tensor
    num_src: int
    num_dst: int


def graphs_by_layer(batch: AnyData) -> list[dict[EdgeType, Graph]]:
    layers, nodes = {}, node_stores(batch)
    for edge_type, store in edge_stores(batch).items():
        if edge_type is None or "edge_index" in store or "adj_t" in store:
            for hop, layer in enumerate(_hops(store, *(nodes[end] for end in ends_of(edge_type)))):
                layers[hop, edge_type] = layer
    graphs = outside_inference_mode(lambda: _without_sorting(list(layers.values()))) or [
        Graph.from_edge_index(edges, (num_src, num_dst))
        for edges, num_src, num_dst in layers.values()
    ]
    by_hop: dict[int, dict[EdgeType, Graph]] = {}
    for (hop, edge_type), graph in zip(layers, graphs, strict=True):
        graph._store.is_short_lived = True
        by_hop.setdefault(hop, {})[edge_type] = graph
    return list(by_hop.values())[::-1]


def _hops(store: Any, sources: Any, destinations: Any) -> list[_Layer]:
    if "edge_index" not in store:
        raise ValueError("layer_graphs needs an edge_index, and this batch has only adj_t")
    if "num_sampled_edges" not in store:
        raise ValueError("layer_graphs needs edges listed by hop, as subgraph_type='directional'")
    edge_index, sampled = store["edge_index"], sum(store["num_sampled_edges"])
    check_ids("edge_index", edge_index, dims=2)
    if edge_index.size(1) != sampled:
        raise ValueError(
            f"edge_index has {edge_index.size(1)} edges, but {sampled} were sampled, "
            "so their hops are no longer known"
        )
    num_edges = accumulate(store["num_sampled_edges"])
    num_src = list(accumulate(sources["num_sampled_nodes"]))[1:]
    num_dst = accumulate(destinations["num_sampled_nodes"])
    return [
        _Layer(edge_index[:, :count], *sizes)
        for count, *sizes in zip(num_edges, num_src, num_dst, strict=False)
    ]


def _without_sorting(layers: list[_Layer]) -> list[Graph] | None:
    """With one read-back for all. None if the edges cannot be read now, or are out of order."""
    if not layers or is_intercepted() or is_tracing():
        return None
    device = layers[0].edge_index.device
    are_plain = all(
        type(edges) is Tensor
        and (edges.dtype, edges.device, edges.stride(1)) == (torch.int64, device, 1)
        for edges, _, _ in layers
    )
    if not are_plain or current_capture(device) is not None or not (kernels := kernels_on(device)):
        return None
    state, graphs = torch.zeros(2, dtype=torch.int32, device=device), []
    for edges, num_src, num_dst in layers:
        sizes = check_size("num_nodes", num_src), check_size("num_nodes", num_dst)
        plan = empty_plan(*sizes, edges.size(1), edges.is_cuda)
        address, stream = ctypes.addressof(plan), current_stream(device)
        ids, items, memory = kernels.plan_sorted(edges, address, state, stream)
        graphs.append(planned_graph(ids, Rows(plan, items, memory, {})))
    return None if state.tolist()[0] else graphs
