"""Graphs whose plan by destination is written by someone else, such as a sampler."""

from torch import Tensor

from edgefuse.graph.graph import Graph
from edgefuse.graph.rows import Rows, chunk_size
from edgefuse.graph.store import EdgeStore
from edgefuse.native.kernels import Plan


def empty_plan(num_src: int, num_dst: int, num_edges: int, on_gpu: bool) -> Plan:
    """With the sizes and launch settings that `build_rows` would give it, and no arrays."""
    return Plan(
        num_rows=num_dst,
        num_columns=num_src,
        num_edges=num_edges,
        chunk=chunk_size(num_edges, num_dst, on_gpu),
        strip_bytes=1024,
        blocks_per_sm=4,
        rounds=1,
    )


def planned_graph(ids: Tensor, rows: Rows) -> Graph:
    """Takes over checked, contiguous int32 ids and their plan, both from the current stream."""
    store = EdgeStore(ids, rows.plan.num_columns, rows.plan.num_rows).with_key()
    store.derived((Rows, False, False, None), lambda: rows)  # where `Graph._rows` looks
    return Graph(store)
