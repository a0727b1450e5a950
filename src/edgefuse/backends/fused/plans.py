"""The plan and launch settings of one pass over a graph, worked out once for each shape."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from edgefuse import context
from edgefuse.backends.base import KernelBackend
from edgefuse.backends.fused import settings
from edgefuse.backends.tuned import stored_settings
from edgefuse.graph import Graph
from edgefuse.graph.rows import Rows, into_spans


class Schedule(NamedTuple):
    rows: Rows
    spans: Tensor | None = None
    """The plan points at them, so they must live as long."""


def schedule_for(
    backend: KernelBackend, graph: Graph, op: str, like: Tensor, is_backward: bool = False
) -> Schedule:
    """For a pass of `op` over the rows of `graph` that gathers rows `like` these.

    Each setting comes from `use_backend`, or else from the tuner's store, or else from the rules.
    """
    chosen = stored_settings(backend.name, graph, op, like)
    if chosen or backend.chosen:
        given = {name: value for name, value in backend.chosen.items() if value != "auto"}
        chosen = _usable(chosen, backend, graph) | given
    if not like.is_cuda or (not chosen and settings.is_bound_by_launches(graph, op, like)):
        return Schedule(graph._rows(chosen.get("chunk_size")))
    state = (graph._store.is_optimized, context.generation, *chosen.items())
    return graph.derived(
        (op, is_backward, like.shape[1:], like.dtype, state),
        lambda: _build(graph, op, like, is_backward, chosen),
    )


def source_positions(graph: Graph) -> Tensor | None:
    """Where each edge of the CSR by destination is in the CSR by source, if that pays."""
    if not settings.maps_positions(graph):
        return None

    def build() -> Tensor:
        by_dst, by_src = graph._rows().edges, graph.reversed()._rows().edges
        of_edge = torch.empty_like(by_src)
        of_edge[by_src] = torch.arange(len(by_src), dtype=torch.int32, device=graph.device)
        return of_edge[by_dst]

    return graph.derived(source_positions, build)


def _usable(stored: Mapping[str, Any], backend: KernelBackend, graph: Graph) -> dict[str, Any]:
    """Except what needs an `optimize()` that was not called, or overrides the graph's chunks."""
    unwanted = [] if graph._store.is_optimized else ["schedule", "tiles"]
    unwanted += ["chunk_size"] if graph._store.chunks[graph._is_reversed] else []
    return {
        name: value
        for name, value in stored.items()
        if name not in unwanted and value in backend.settings.get(name, ())
    }


def _build(
    graph: Graph, op: str, like: Tensor, is_backward: bool, chosen: Mapping[str, Any]
) -> Schedule:
    rows = graph._rows(chosen.get("chunk_size"))
    locality = graph._locality(measure=chosen.get("schedule") == "clustered")
    launch = settings.choose_launch(
        graph, settings.pass_of(op, is_backward, like), like, locality, chosen
    )
    fields = {name: getattr(launch, name) for name in ("strip_bytes", "blocks_per_sm", "rounds")}
    items, spans = rows.items, None
    if launch.schedule != "strided" and graph.num_dst:
        ranks = locality.ranks if locality and launch.schedule == "clustered" else None
        items, spans = graph.derived(
            (into_spans, rows.plan.chunk, ranks is None, launch.num_spans),
            lambda: into_spans(rows, ranks, launch.num_spans),
        )
        fields |= {"spans": spans.data_ptr(), "num_spans": len(spans) - 1}
    tiles = chosen.get("tiles")
    if tiles is not False and settings.can_take_tiles(op, like):
        windows = graph._windows(in_any_case=bool(tiles))
        if windows and (
            tiles or settings.gains_from_tiles(op, like, windows.reuse(graph.num_edges))
        ):
            fields |= windows.plan_fields()  # the graph keeps them alive
    return Schedule(rows.with_items(items, **fields), spans)
