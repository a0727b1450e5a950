"""Runs a program over blocks of edges, so that its memory follows the nodes and the block."""

import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from edgefuse.compiler import ir
from edgefuse.compiler.codegen.binding import new_memory
from edgefuse.compiler.codegen.chains import Chip
from edgefuse.compiler.codegen.executable import Executable
from edgefuse.compiler.codegen.sweeps import Stages, Sweep, widest_product
from edgefuse.compiler.codegen.work import Buffer
from edgefuse.compiler.interpreter import Arguments
from edgefuse.compiler.ir import Kind, Node
from edgefuse.context import is_cuda
from edgefuse.graph import Graph
from edgefuse.graph.capture import current_capture
from edgefuse.graph.store import EdgeStore, outside_inference_mode

T = TypeVar("T")

BLOCK_FEATURES = {"cpu": 2**20, "cuda": 2**25}
"""Of a block's widest value. On the CPU it stays in the cache; on a GPU it hides its launches."""
_FEWEST_BLOCKS = 4
_FEATURES_A_COPY, _COPIES_A_ROW = 3, 2
Order = tuple[int, ...]
"""Edges that none of these id vectors sorts are taken in the order of the first.

A block then has few of its rows.
"""


def needs_blocks(num_edges: int, width: int, device: torch.device) -> bool:
    return num_edges * width > _FEWEST_BLOCKS * BLOCK_FEATURES.get(device.type, torch.inf)


class Blocking(NamedTuple):
    """A program's passes share it, so that they compute its products with the same bits."""

    order: Order
    edge_width: int
    """Of the widest value that a block stores for each edge."""
    node_width: int
    """Of the widest row that it gathers or reduces to."""

    @classmethod
    def of(cls, roots: Sequence[Node]) -> "Blocking":
        """By type if a product is typed, and else by either end."""
        nodes = ir.ordered(roots)
        typed = [node.attr.ids for node in nodes if node.op == "typed_product"]
        at_ends = [node for op in (*ir.REDUCTIONS, "gather") for node in nodes if node.op == op]
        ends = [node.attr for node in at_ends]
        order = tuple(dict.fromkeys([ids for ids in typed if ids is not None][:1] or ends or [0]))
        return cls(order, widest_product(roots), max((node.size for node in at_ends), default=0))

    def copies_too_much(self, size: int, rows: int, graph: Graph) -> bool:
        """Whether a block of `size` edges among so many of the graph's rows should be longer.

        With no locality, a short block copies a row in and out for nearly every edge. It never
        grows past a few times the features of the nodes.
        """
        is_costly = _FEATURES_A_COPY * rows * self.node_width > size * self.edge_width
        return is_costly and rows * graph.num_edges > _COPIES_A_ROW * size * graph.num_dst


class Block(NamedTuple):
    edges: slice | Tensor
    rows: list[Tensor]
    """For each id vector, the rows that the block's edges have."""
    graphs: list[Graph]
    """With ids that count those rows."""


class BlockedExecutable(Executable):
    def __init__(
        self, results: Sequence[Buffer], real: torch.dtype, chip: Chip | None, blocking: Blocking
    ) -> None:
        super().__init__(results, real, chip)
        self._blocking = blocking
        self._num_inputs = max(self.input_slots, default=-1) + 1

    @functools.cached_property
    def name(self) -> str:
        return f"{super().name}-{tuple(self._blocking)}"

    @functools.cached_property
    def _stages(self) -> Stages:
        return Stages(self.results, self.real, self.chip, self._num_inputs)

    def parts(self) -> list[tuple[Executable, bool]]:
        return [
            (stage.block, True) if isinstance(stage, Sweep) else (stage, False)
            for stage in self._stages.stages
        ]

    def _run(self, arguments: Arguments) -> list[Tensor]:
        if (blocks := _blocks(arguments.graphs, self._blocking)) is None:
            return super()._run(arguments)
        inputs = list(arguments.inputs[: self._num_inputs])
        arguments = arguments._replace(inputs=inputs)
        for stage in self._stages.stages:
            if isinstance(stage, Sweep):
                inputs += _sweep(stage, blocks, arguments)
            else:
                inputs += stage.run(arguments)
        return [inputs[slot] for slot in self._stages.slots]


def _sweep(sweep: Sweep, blocks: list[Block], arguments: Arguments) -> list[Tensor]:
    device = arguments.graphs[0].device
    wholes = [
        arguments.inputs[node.attr[0]].reshape(arguments.shape(node))
        if node
        else torch.arange(arguments.graphs[0].num_edges, device=device)
        for node, _ in sweep.reads
    ]
    results = [_start(each, arguments) for each in sweep.block.results]
    for block in blocks:
        inputs = [
            whole if node and node.kind is Kind.SHARED else _part(whole, block, ids)
            for whole, (node, ids) in zip(wholes, sweep.reads, strict=True)
        ]
        parts = sweep.block.run(Arguments(block.graphs, inputs, arguments.scalars))
        for buffer, result, part in zip(sweep.block.results, results, parts, strict=True):
            _merge(buffer.node, result, part, block)
    return results


def _start(buffer: Buffer, arguments: Arguments) -> Tensor:
    node, device = buffer.node, arguments.graphs[0].device
    result = new_memory(arguments.shape(node), buffer.dtype, device)
    if node.kind is Kind.EDGE:
        return result
    return result.fill_(-torch.inf if node.op == "segment_max" else 0)


def _part(whole: Tensor, block: Block, ids: int | None) -> Tensor:
    rows = block.edges if ids is None else block.rows[ids]
    return whole[rows] if isinstance(rows, slice) else whole.index_select(0, rows)


def _merge(node: Node, result: Tensor, part: Tensor, block: Block) -> None:
    """A block has each row once, and blocks come in order, so every run has the same bits."""
    if node.kind is Kind.SHARED:
        result += part
        return
    rows = block.edges if node.span is None else block.rows[node.span]
    if isinstance(rows, slice):
        result[rows] = part
        return
    if node.op == "segment_max":
        torch.maximum(result.index_select(0, rows), part, out=part)
    is_sum = node.kind is Kind.TABLE and node.op != "segment_max"
    (result.index_add_ if is_sum else result.index_copy_)(0, rows.long(), part)


def _blocks(graphs: Sequence[Graph], blocking: Blocking) -> list[Block] | None:
    """They last as long as all the graphs do. A capture cannot make them, as that reads back."""
    store = graphs[blocking.order[0]]._store
    known: dict[Any, Any] = store.derived(Block, dict)
    stores = tuple(weakref.ref(graph._store) for graph in graphs)
    views = tuple(graph._is_reversed for graph in graphs)

    def kept(make: Callable[..., T], *arguments: Hashable) -> T | None:
        key = (stores, views, make, arguments)
        if key not in known and current_capture(store.device) is None:
            for old in [each for each in known if not all(ref() for ref in each[0])]:
                del known[old]
            known[key] = outside_inference_mode(lambda: make(graphs, *arguments))
        return known.get(key)

    least = 1 << (BLOCK_FEATURES[store.device.type] // blocking.edge_width // 2).bit_length()
    # On the CPU, a longer block would leave the cache.
    size = kept(_grown, blocking, least) if is_cuda(store.device) else least
    return kept(_cut, blocking.order, size) if size else None


def _grown(graphs: Sequence[Graph], blocking: Blocking, size: int) -> int:
    """The edges of a block, from `size` up. The middle block stands for all."""
    vectors, edges_of = _in_order(graphs, blocking.order)
    while True:
        edges = edges_of(graphs[0].num_edges // size // 2, size)
        rows = [len(vector[edges].unique()) for vector in vectors]
        if not any(map(functools.partial(blocking.copies_too_much, size), rows, graphs)):
            return size
        size *= 2


def _in_order(
    graphs: Sequence[Graph], order: Order
) -> tuple[list[Tensor], Callable[[int, int], slice | Tensor]]:
    """The id vectors, and what gives a block's edges from its number and the blocks' size."""
    vectors = [stored[axis] for stored, axis, _ in map(Graph._edge_list, graphs)]
    is_sorted = any((vectors[k][1:] >= vectors[k][:-1]).all() for k in order)

    def edges_of(number: int, size: int) -> slice | Tensor:
        edges = slice(number * size, (number + 1) * size)
        return edges if is_sorted else graphs[order[0]]._rows().edges[edges]

    return vectors, edges_of


def _cut(graphs: Sequence[Graph], order: Order, size: int) -> list[Block]:
    vectors, edges_of = _in_order(graphs, order)
    blocks, first = [], order[0]
    for number in range(-(-graphs[0].num_edges // size)):
        edges = edges_of(number, size)
        found = [vector[edges].unique(return_inverse=True) for vector in vectors]
        own_rows, own_ids = found[first]
        local = [
            Graph(EdgeStore(torch.stack([own_ids, ids]).int(), len(own_rows), len(rows)))
            for rows, ids in found
        ]
        if len(local) > 1:  # a pass then finds the other end's ids in its plan
            local[first] = local[first == 0].reversed()
        for graph in local:  # made later, among a sweep's buffers, they would fragment the heap
            graph._rows()
        blocks.append(Block(edges, [rows.clone() for rows, _ in found], local))
    if is_cuda(graphs[0].device):  # so that any stream may use them
        torch.cuda.current_stream(graphs[0].device).synchronize()
    return blocks
