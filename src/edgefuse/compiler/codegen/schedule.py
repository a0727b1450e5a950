"""Orders a lowered program into passes, and decides what they store and what they compute again.

A pass by an id vector visits each edge once, for all the reductions by those ids that are ready,
and then finishes each row. Only results, reductions, costly tables and the operands of matrix
products reach memory. On a GPU, products on edges go into chains: see chains.py.
"""

import functools
from collections.abc import Iterable, Sequence

import numpy as np
import torch

from edgefuse.compiler import ir
from edgefuse.compiler.codegen import chains
from edgefuse.compiler.codegen.chains import Chip
from edgefuse.compiler.codegen.work import (
    Buffer,
    Call,
    Chain,
    Matrix,
    Online,
    Pass,
    Step,
    exact_dtype,
    is_barrier,
    tile_of,
)
from edgefuse.compiler.functions import FUNCTIONS
from edgefuse.compiler.indexing import Index
from edgefuse.compiler.ir import Kind, Node


def schedule(outputs: Sequence[Buffer], real: torch.dtype, chip: Chip | None) -> list[Step]:
    return _Scheduler(outputs, real, chip).steps


class _Scheduler:
    def __init__(self, outputs: Sequence[Buffer], real: torch.dtype, chip: Chip | None) -> None:
        self.real, self.chip = real, chip
        self.steps: list[Step] = []
        nodes = ir.ordered(output.node for output in outputs)
        self.pending = [node for node in nodes if is_barrier(node) and node.op != "input"]
        self.outputs = list(outputs)
        self.cuts: dict[Node, Buffer] = {}
        """What chains have stored, since it cannot be computed again."""
        self.stored = {self._exact(node) for node in nodes if node.op == "input"}
        self.made_by: dict[Node, Step] = {}
        self.on_chip = {n for n in self.pending if n.op == "product" and chains.is_on_chip(n, chip)}
        self.calls: set[Node] = set()
        """Products for which a chain has stored an operand."""
        while self.pending:
            ready = [node for node in self.pending if self._is_ready(*node.args)]
            on_chip = [node for node in self.pending if node in self.on_chip]
            products = [node for node in ready if node.op in ir.PRODUCTS and node not in on_chip]
            reductions = [node for node in ready if node.op in ir.REDUCTIONS]
            if on_chip:  # what they need goes first, so that one chain takes them all
                needed = set(ir.ordered(on_chip))
                products = [node for node in products if node.op != "outer" or node in needed]
                reductions = [node for node in reductions if node in needed]
            if products:
                self._multiply(products)
            elif reductions:
                self._reduce(reductions)
            elif chip and any(node in on_chip for node in ready):
                free = [node for node in self.pending if node not in self.calls]
                self._chain(chains.members(free, self._waits_for, chip))
            else:
                self._map([], [node for node in ready if node.op == "total"])
        self._store(self.outputs)

    def _exact(self, node: Node) -> Buffer:
        return self.cuts.get(node) or Buffer(node, exact_dtype(node, self.real))

    def _waits_for(self, *nodes: Node) -> list[Node]:
        return [node for node in ir.ordered(nodes, is_barrier) if node in self.pending]

    def _is_ready(self, *nodes: Node) -> bool:
        return not self._waits_for(*nodes)

    def _finish(self, step: Step, nodes: Iterable[Node]) -> None:
        self.steps.append(step)
        for node in nodes:
            self.made_by[node] = step
            self.pending.remove(node)

    def _multiply(self, products: list[Node]) -> None:
        calls = []
        for node in products:
            operands = [self._operand(arg, node) for arg in node.args]
            matrix = self._matrix(node) if node.op == "product" else None
            operands[1] = matrix.source if matrix else operands[1]
            calls.append(Call(self._exact(node), operands, matrix=matrix))
        self._store([buffer for call in calls for buffer in call.operands])
        for call in calls:
            self.stored.add(call.result)
            self._finish(call, [call.result.node])

    def _matrix(self, product: Node) -> Matrix:
        source, offset, strides = chains.as_view(product.args[1], product.attr)
        return Matrix(self._exact(source), offset, strides)

    def _operand(self, node: Node, product: Node) -> Buffer:
        rounded, exact = Buffer(node, product.attr.dtype), self._exact(node)
        is_exact = node.kind is Kind.SHARED or (exact in self.stored and rounded not in self.stored)
        return exact if is_exact else rounded

    def _chain(self, members: list[Node]) -> None:
        products = [node for node in members if node.op == "product"]
        self.pending = [node for node in self.pending if node not in members]
        depth = chains.depths(products, [output.node for output in self.outputs])
        tiles = {tile for node in members for tile in chains.tiles_of(node)}

        @functools.cache
        def is_inside(node: Node) -> bool:
            return node.kind is Kind.EDGE and depth[node] > 0 and self._is_ready(node)

        totals = [
            node
            for node in self.pending
            if node.op == "total" and node.args[0].kind is Kind.EDGE and self._is_ready(*node.args)
        ]
        outputs = [each for each in self.outputs if is_inside(each.node)]
        stores = list(outputs)
        readers: dict[Node, list[Node]] = {}
        later = [node for node in self.pending if node not in totals]
        later += [each.node for each in self.outputs if each.node.kind is Kind.EDGE]
        for node in ir.ordered(later, lambda n: is_inside(n) or self._is_done(n)):
            for arg in () if is_inside(node) or self._is_done(node) else node.args:
                is_call = node.op in ir.PRODUCTS and node not in self.on_chip
                if is_call and (is_inside(arg) or tile_of(arg, node.attr.dtype) in tiles):
                    stores.append(Buffer(arg, node.attr.dtype))
                    self.calls.add(node)
                elif is_inside(arg):
                    readers.setdefault(arg, []).append(node)
        cuts = chains.cuts(readers, products, outputs, self.real)
        stores = [each for each in (*stores, *cuts.values()) if each not in self.stored]

        matrices = {node: self._matrix(node) for node in products}
        self._store([matrix.source for matrix in matrices.values()])
        chain = Chain(chains.phases(members, stores, totals), matrices)
        results = {node: tile_of(node, node.attr.dtype) for node in products}
        for stage in chain.stages:
            values = [*(each.args[0] for each in stage.totals), *(b.node for b in stage.stores)]
            self._read(stage, values, results)
        self.cuts |= cuts | {
            node: Buffer(node, self.real) for node in members if node.op == "outer"
        }
        self._finish(chain, totals)
        self.made_by |= dict.fromkeys(members, chain)
        sums = [node for node in (*members, *totals) if node.kind is Kind.SHARED]
        self.stored.update(stores, map(self._exact, sums))

    def _is_done(self, node: Node) -> bool:
        return is_barrier(node) and node not in self.pending

    def _reduce(self, ready: list[Node]) -> None:
        # Ids that still wait for something go last, in the hope that one pass serves them.
        def num_waiting(ids: int) -> int:
            return sum(
                n.op in ir.REDUCTIONS and n.attr == ids and n not in ready for n in self.pending
            )

        ids = min(dict.fromkeys(node.attr for node in ready), key=num_waiting)
        chosen: dict[Node, Online | None] = {node: None for node in ready if node.attr == ids}
        for node in self.pending:
            if node.op == "segment_sum" and node.attr == ids:
                awaited = self._waits_for(*node.args)
                is_after_max = len(awaited) == 1 and awaited[0].op == "segment_max"
                if is_after_max and awaited[0] in chosen and (found := _online(node, awaited[0])):
                    chosen[node] = found
        work = Pass(ids, next(iter(chosen)), chosen)
        work.totals = [
            node
            for node in self.pending
            if node.op == "total" and node.args[0].kind is Kind.EDGE and self._is_ready(*node.args)
        ]
        work.stores = [
            output
            for output in self.outputs
            if output.node.kind is Kind.EDGE
            and output not in self.stored
            and not is_barrier(output.node)
            and self._is_ready(output.node)
        ]
        self._start(work)

    def _start(self, work: Pass) -> None:
        sums = [node.args[0] for node in (*work.reductions, *work.totals)]
        self._read(work, [*sums, *(buffer.node for buffer in work.stores)])
        self._finish(work, [*work.reductions, *work.totals])
        self.stored.update(work.stores, map(self._exact, work.totals))

    def _read(self, work: Pass, nodes: list[Node], tiles: dict[Node, Buffer] | None = None) -> None:
        """Puts in memory what the pass needs in order to compute these, apart from `tiles`."""
        tiles = tiles or {}
        tables = {
            node.args[0]
            for node in ir.ordered(nodes, lambda node: is_barrier(node) or node in self.cuts)
            if node.op == "gather" and node.attr != work.ids and not _is_cheap(node.args[0])
        }

        def is_read(node: Node) -> bool:
            return is_barrier(node) or node in tables or node in self.cuts

        needed = [n for n in ir.ordered(nodes, is_read) if is_read(n) and n not in work.reductions]
        self._store([self._exact(node) for node in needed if node not in tiles])
        work.reads.update({node: tiles.get(node) or self._exact(node) for node in needed})

    def _store(self, buffers: Sequence[Buffer]) -> None:
        in_kernels = []
        for buffer in dict.fromkeys(buffers):
            node, exact = buffer.node, self._exact(buffer.node)
            if buffer in self.stored:
                continue
            if node.kind is Kind.SHARED and buffer == exact:
                operands = [self._exact(arg) for arg in node.args]
                self._store(operands)
                self.steps.append(Call(buffer, operands))
            elif node.kind is Kind.SHARED or (is_barrier(node) and node.op not in ir.REDUCTIONS):
                self._store([exact])
                self.steps.append(Call(buffer, [exact], is_copy=True))
            else:
                in_kernels.append(buffer)
                continue
            self.stored.add(buffer)
        self._map(in_kernels, [])

    def _map(self, stores: list[Buffer], totals: list[Node]) -> None:
        """Each goes at the end of the pass that it waits for, or else into a pass over its rows."""
        passes: dict[tuple[Kind, int | None], Pass] = {}
        jobs: list[tuple[Node, Buffer | Node]] = [(buffer.node, buffer) for buffer in stores]
        for node, job in [*jobs, *((total.args[0], total) for total in totals)]:
            if isinstance(job, Buffer) and job in self.stored:
                continue
            work = self._pass_that_can_finish(node)
            if work is None:
                work = passes.setdefault((node.kind, node.span), Pass(None, node))
            elif isinstance(job, Buffer):
                self._read(work, [node])
                self.stored.add(job)
            else:
                self._read(work, [node])
                self.pending.remove(job)
                self.made_by[job] = work
                self.stored.add(self._exact(job))
            work.stores.append(job) if isinstance(job, Buffer) else work.totals.append(job)
        for work in passes.values():
            work.stores = [buffer for buffer in work.stores if buffer not in self.stored]
            if work.stores or work.totals:
                self._start(work)

    def _pass_that_can_finish(self, table: Node) -> Pass | None:
        """The first one over its rows, once all that it reads is known."""
        if table.kind is not Kind.TABLE:
            return None
        awaited = {each for each in ir.ordered([table], is_barrier) if each in self.made_by}
        for step in self.steps:
            made = {each for each in awaited if self.made_by[each] is step}
            if isinstance(step, Pass) and awaited <= step.reductions.keys():
                is_over_its_rows = step.like.kind is Kind.TABLE and step.like.span == table.span
                if made or is_over_its_rows:
                    return step
            awaited -= made
        return None


def _is_cheap(table: Node) -> bool:
    """Whether computing it again for each edge costs no more than gathering a stored copy."""
    nodes = ir.ordered([table], is_barrier)
    read = sum(node.size for node in nodes if is_barrier(node) and node.kind)
    is_costly = any(
        node.op == "fold" or (node.op in FUNCTIONS and FUNCTIONS[node.op].is_costly)
        for node in nodes
        if node.kind
    )
    return is_barrier(table) or (read < 2 * table.size and not is_costly)


def _online(reduction: Node, maximum: Node) -> Online | None:
    weight = ir.apply("exp", maximum.args[0] - ir.gather(maximum, maximum.attr))
    x, positions = reduction.args[0], np.arange(reduction.size)
    if x is maximum.args[0].equals(ir.gather(maximum, maximum.attr)):
        return Online(maximum, x, Index(positions))
    while x is not weight:
        waiting = [arg for arg in x.args if maximum in ir.ordered([arg], is_barrier)]
        if x.op not in ("take", "mul") or len(waiting) != 1:
            return None
        x, positions = waiting[0], x.attr.array[positions] if x.op == "take" else positions
    return Online(maximum, weight, Index(positions))
