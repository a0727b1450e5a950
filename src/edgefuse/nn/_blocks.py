"""The relations of a heterogeneous graph as blocks of one graph, over its nodes laid end to end."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from edgefuse.compiler.trace.watch import why_not_watched
from edgefuse.context import is_intercepted, is_tracing_for_replay
from edgefuse.graph import Graph, cached_graph
from edgefuse.graph.cache import is_for_replay
from edgefuse.graph.capture import current_capture
from edgefuse.graph.store import outside_inference_mode
from edgefuse.nn._pairs import Pairs, derived_from, leads_derived, plan_pairs
from edgefuse.nn._relational import is_plain

T = TypeVar("T")


class Block(NamedTuple):
    edges: Tensor | None
    """None stands for an edge from each source to the destination of the same number."""
    src: tuple[int, int]
    """The first of its nodes, and their number."""
    dst: tuple[int, int]
    kind: int


class BlockGraph(NamedTuple):
    blocks: Sequence[Block]
    num_src: int
    num_dst: int
    num_kinds: int

    def pairs(self, ids: Tensor, by_source: bool = False) -> Pairs:
        """`ids` has a row of sources, one of destinations and one of kinds."""
        src, dst, kinds = ids
        ends = [(block.src if by_source else block.dst)[1] for block in self.blocks]
        most = sum([min(_count_edges(b), n) for b, n in zip(self.blocks, ends, strict=True)])
        if by_source:
            return plan_pairs(dst, src, kinds, (self.num_dst, self.num_src, self.num_kinds), most)
        return plan_pairs(src, dst, kinds, (self.num_src, self.num_dst, self.num_kinds), most)


def _count_edges(block: Block) -> int:
    return block.src[1] if block.edges is None else block.edges.shape[1]


def lay_out(counts: dict[T, int]) -> tuple[dict[T, tuple[int, int]], int]:
    """The start and the length of each, end to end, and their total."""
    places, total = {}, 0
    for name, count in counts.items():
        places[name], total = (total, count), total + count
    return places, total


def are_edge_lists(values: Iterable[Any], device: torch.device) -> bool:
    return all(
        is_plain(each)
        and each.shape[:-1] == (2,)
        and each.dtype in (torch.int32, torch.int64)
        and each.device == device
        for each in values
    )


def why_no_blocks(device: torch.device) -> str | None:
    if is_tracing_for_replay():
        return "`ef.capture` pads each type on its own"
    return why_not_watched(device)


def plan_blocks(graphs: Sequence[BlockGraph], build: Callable[..., T]) -> T:
    """`build(graphs, ids)`, with each graph's ids, once for the edges that the blocks now hold.

    Raises ValueError for an id outside its block.
    """
    blocks = [block for graph in graphs for block in graph.blocks]
    given = [block for block in blocks if block.edges is not None]
    lists: list[Any] = [block.edges for block in given]
    numbers = tuple(
        [(b.src[0], b.dst[0], b.kind, b.src[1], b.dst[1], _count_edges(b)) for b in blocks]
    )
    sizes = max([each.num_src for each in graphs]), max([each.num_dst for each in graphs])
    device = lists[0].device
    # Looked up at every call, so that a capture finds it.
    table = (
        torch.tensor(numbers, device=device) if is_intercepted() else _on_device(numbers, device)
    )

    def plan() -> T:
        return build(graphs, _shifted_ids(graphs, table, sizes))

    if is_intercepted() or (found := _converted(lists, sizes)) is None:
        return plan()
    shapes = [(*each[1:], *[block.edges is None for block in each.blocks]) for each in graphs]
    return derived_from(found, (build, numbers, *shapes), plan)


def _converted(lists: list[Tensor], sizes: tuple[int, int]) -> list[Graph] | None:
    """Graphs that stay the same objects while the lists hold the same ids. None if none would."""
    is_capturing = current_capture(lists[0].device) is not None
    if not is_for_replay():  # one comparison for all
        return None if is_capturing else [cached_graph(torch.cat(lists, dim=1), *sizes, lists[0])]
    # `ef.capture` lets a recording reuse what its warm-up made of tensors that the step holds.
    if is_capturing and not leads_derived(cached_graph(lists[0], *sizes)):
        return None
    return [cached_graph(edges, *sizes) for edges in lists]


def _shifted_ids(graphs: Sequence[BlockGraph], table: Tensor, sizes: tuple[int, int]) -> Any:
    blocks = [block for graph in graphs for block in graph.blocks]
    num_loops = sum([block.src[1] for block in blocks if block.edges is None])
    loops = torch.arange(num_loops, device=table.device).expand(2, -1)
    ids = torch.cat([loops[:, : b.src[1]] if b.edges is None else b.edges for b in blocks], dim=1)
    columns = table.T[:-1].repeat_interleave(table[:, -1], dim=1, output_size=ids.shape[1])
    firsts, kinds, limits = columns.split([2, 1, 2])
    ids = torch.where((ids >= 0) & (ids < limits), ids + firsts, -1)
    convert = cached_graph if is_intercepted() else _checked_graph
    ids = torch.cat([convert(ids, *sizes)._edge_list()[0].long(), kinds])
    return ids.split([sum([_count_edges(b) for b in graph.blocks]) for graph in graphs], dim=1)


def _checked_graph(ids: Tensor, num_src: int, num_dst: int) -> Graph:
    return Graph.from_edge_index(ids, (num_src, num_dst))


@functools.lru_cache(maxsize=256)
def _on_device(numbers: Any, device: torch.device) -> Tensor:
    """Kept, since a CUDA graph cannot record a copy from the host."""
    return outside_inference_mode(lambda: torch.tensor(numbers, device=device))


def small_graph(
    src: Iterable[int], dst: Iterable[int], sizes: tuple[int, int], device: torch.device
) -> Graph:
    """One whose nodes are types or relations, along which parameters are copied or summed."""
    ids = (tuple(src), tuple(dst))
    if is_intercepted():
        return cached_graph(torch.tensor(ids, device=device), *sizes)
    return _kept_graph(ids, sizes, device)


@functools.lru_cache(maxsize=256)
def _kept_graph(ids: Any, sizes: tuple[int, int], device: torch.device) -> Graph:
    return Graph.from_edge_index(torch.tensor(ids, device=device), sizes)


class Outputs:
    """Joins a layer's inputs and splits its result, as if each output were computed on its own.

    So an input that only unused outputs read gets no gradient, where it would get zeros. An
    optimizer treats the two differently.
    """

    def __init__(self) -> None:
        self._used = 0

    def cat(self, tensors: Sequence[Tensor], readers: Sequence[int]) -> Tensor:
        """For each tensor, `readers` has a bit for each output that depends on it."""
        pairs = zip(tensors, readers, strict=True)
        joined = torch.cat([each if bits else each.detach() for each, bits in pairs])
        if not is_intercepted() and joined.grad_fn is not None:
            joined.grad_fn.register_hook(functools.partial(self._drop_unused, readers))
        return joined

    def split(self, joined: Tensor, counts: Sequence[int]) -> Sequence[Tensor]:
        """The parts may be edited in place. Nothing may have saved `joined`."""
        if is_intercepted():
            return [each.clone() for each in joined.split(list(counts))]
        parts = joined.unsafe_split_with_sizes(counts)
        if parts[0].grad_fn is not None:
            parts[0].grad_fn.register_prehook(self._note_used)
        return parts

    def _note_used(self, grads: Any) -> None:
        # Never cleared, since a second derivative reaches the inputs and not the outputs.
        self._used |= sum(1 << k for k, grad in enumerate(grads) if grad is not None)

    def _drop_unused(self, readers: Sequence[int], grads: Any, _: Any) -> Any:
        pairs = zip(grads, readers, strict=True)
        return tuple([grad if bits & self._used else None for grad, bits in pairs])
