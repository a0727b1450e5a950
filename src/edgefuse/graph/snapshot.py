"""How a graph enters a traced program: as one pure operator of its ids.

`edgefuse::snapshot` gives a copy of the ids as they are at that point, and the key of their
prepared store. Layers with the same edges share the call once common subexpressions are merged,
and a backward pass keeps both results, so it sees the edges that its forward pass saw.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from edgefuse.context import is_exporting_to_onnx, is_transformed
from edgefuse.graph.cache import find
from edgefuse.graph.checks import check_ids
from edgefuse.graph.convert import int32_copy
from edgefuse.graph.store import EdgeStore, store_with_key

LIBRARY = torch.library.Library("edgefuse", "DEF")
# The operators keep plans between calls, which the compiler's own CUDA graphs cannot own.
TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe)


def traced_store(
    edge_index: Tensor, num_src: int, num_dst: int, wraps: Sequence[bool] = (False, False)
) -> EdgeStore:
    check_ids("edge_index", edge_index, dims=2)
    if is_transformed() or is_exporting_to_onnx() or not (edge_index.is_cpu or edge_index.is_cuda):
        return EdgeStore(edge_index.clone(), num_src, num_dst, traced=True)  # no kernel runs
    ids, key = torch.ops.edgefuse.snapshot.default(edge_index, num_src, num_dst, *wraps)
    return EdgeStore(ids, num_src, num_dst, key, traced=True)


def prepared_store(ids: Tensor, key: Tensor | None, num_src: int, num_dst: int) -> EdgeStore:
    """The twin of a traced store. Its key is unknown in a program that another process saved."""
    store = None if key is None else store_with_key(key)
    return find([ids], (num_src, num_dst)).store if store is None else store


def _snapshot(
    edge_index: Tensor, num_src: int, num_dst: int, wraps_src: bool = False, wraps_dst: bool = False
) -> tuple[Tensor, Tensor]:
    store = find([edge_index], (num_src, num_dst), wraps=(wraps_src, wraps_dst)).store
    # Copies, because a compiler reuses the memory of an operator's results.
    return store.edge_index.clone(), store.owning_key()


def _adopt(edge_index: Tensor, num_src: int, num_dst: int) -> tuple[Tensor, Tensor]:
    """A snapshot of ids that are known to be in range, and that no other call will bring."""
    store = EdgeStore(int32_copy(edge_index), num_src, num_dst)
    store.is_short_lived = True
    return store.edge_index.clone(), store.owning_key()


def _fake_snapshot(edge_index: Tensor, *sizes_and_wraps: int) -> tuple[Tensor, Tensor]:
    key = edge_index.new_empty(1, dtype=torch.int64, device="cpu")
    return edge_index.new_empty(edge_index.shape, dtype=torch.int32), key


LIBRARY.define(
    "snapshot(Tensor edge_index, SymInt num_src, SymInt num_dst, bool wraps_src=False, "
    "bool wraps_dst=False) -> (Tensor, Tensor)",
    tags=TAGS,
)
LIBRARY.impl("snapshot", _snapshot, "CompositeExplicitAutograd")
torch.library.register_fake("edgefuse::snapshot", _fake_snapshot, lib=LIBRARY)
LIBRARY.define(
    "adopt(Tensor edge_index, SymInt num_src, SymInt num_dst) -> (Tensor, Tensor)", tags=TAGS
)
LIBRARY.impl("adopt", _adopt, "CompositeExplicitAutograd")
torch.library.register_fake("edgefuse::adopt", _fake_snapshot, lib=LIBRARY)
