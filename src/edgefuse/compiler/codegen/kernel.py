"""From a pass to the assignments of its kernel, the same for every device.

The program is restated in terms of what the kernel can read: `memory` at some index, and its own
`state`. A node's kind then says how often it changes, so what is the same for all of a row's edges
is computed once for the row.
"""

import math
from typing import NamedTuple

import torch

from edgefuse.compiler import ir
from edgefuse.compiler.codegen.lanes import VECTOR, round_up
from edgefuse.compiler.codegen.work import Buffer, Online, Pass
from edgefuse.compiler.indexing import Index
from edgefuse.compiler.ir import Kind, Node, where

Assignment = tuple[Node, Node]
"""A target in memory or in the state, and its new value."""
At = str | int
""" "shared", "row", "edge", "slot", "task", or the id vector that gives the index."""


class Memory(NamedTuple):
    operand: int | str
    """A position in `Kernel.operands`, or "partials", or "totals"."""
    at: At
    offset: int = 0


class Kernel:
    """`parts` are the methods that the walks in csrc/compiler call, in this order:

    setup   once for a task
    start   once for a row, or for a chunk of a hub
    edge    for each edge
    save    after a chunk: the state goes to its slot of `partials`
    merge   for each chunk of a hub, in order, after `start`
    finish  once for a row
    close   at least at the end of a task: its sums over rows move to its row of `totals`
    """

    def __init__(self, work: Pass, real: torch.dtype, is_stage: bool = False) -> None:
        """A chain's stage starts anew for each tile, and between tiles keeps only its totals."""
        self.work, self.real, self._is_stage = work, real, is_stage
        self.operands: list[Buffer] = []
        self.states: list[Node] = []
        names = ("setup", "start", "edge", "save", "merge", "finish", "close")
        self.parts: dict[str, list[Assignment]] = {name: [] for name in names}
        self._local: dict[tuple[Node, At], Node] = {}
        self.state_size = self._add_reductions()
        self.totals_at: dict[Node, int] = {}
        """Where each starts in a task's row of `totals`."""
        self.totals_size = self._add_totals()
        for buffer in work.stores:
            at, part = ("edge", "edge") if buffer.node.kind is Kind.EDGE else ("row", "finish")
            whole = self._memory(buffer, at)
            self.parts[part] += _piece_by_piece(whole, self._value(buffer.node, at))
        self._hoist("edge", Kind.EDGE if work.ids is not None else Kind.TABLE)
        self._hoist("finish", Kind.TABLE)

    def _new_state(self, size: int) -> Node:
        self.states.append(ir.make("state", (), len(self.states), size, (Kind.EDGE, None)))
        return self.states[-1]

    def _memory(self, buffer: Buffer, at: At) -> Node:
        if buffer not in self.operands:
            self.operands.append(buffer)
        return _leaf("memory", Memory(self.operands.index(buffer), at), buffer.node.size, at)

    def _value(self, root: Node, at: At) -> Node:
        reads, local = self.work.reads, self._local

        def is_leaf(node: Node) -> bool:
            return node in reads or node.op == "gather" or (node, at) in local

        for node in ir.ordered([root], is_leaf):
            if (node, at) in local:
                continue
            if node in reads:
                new = self._memory(reads[node], at if node.kind else "shared")
            elif node.op == "gather":
                new = self._value(node.args[0], "row" if node.attr == self.work.ids else node.attr)
            elif node.op == "degree":
                new = _leaf("degree", (node.attr, at), node.size, at)
            elif node.op == "spread":
                new = local[node.args[0], at]
            else:
                new = ir.rebuilt(node, [local[arg, at] for arg in node.args])
                if new.op == "take" and new.args[0].op == "memory":
                    new = _slice(new.args[0], new.attr) or new
            local[node, at] = new
        return local[root, at]

    def _add_reductions(self) -> int:
        reductions = self.work.reductions
        states = {node: self._new_state(node.size) for node in reductions}
        partials, size = {}, 0
        for node, state in states.items():
            partials[node] = _leaf("memory", Memory("partials", "slot", size), node.size, "slot")
            size += round_up(node.size, VECTOR)
            start = -math.inf if node.op == "segment_max" else 0
            self.parts["start"].append((state, ir.const(start, node.size)))
            self.parts["save"].append((partials[node], state))

        for node, online in reductions.items():
            state, partial = states[node], partials[node]
            if online:
                score = self._value(online.maximum.args[0], "edge")
                rescaling = _recounting if online.weight.op == "eq" else _rescaling
                on_edge, self._local[online.weight, "edge"] = rescaling(
                    score, states[online.maximum]
                )
                on_merge, weight = rescaling(partials[online.maximum], states[online.maximum])
                term = self._value(node.args[0], "edge")
                updates = [
                    state * ir.take(on_edge, online.features) + term,
                    state * ir.take(on_merge, online.features)
                    + partial * ir.take(weight, online.features),
                ]
            else:
                function = "add" if node.op == "segment_sum" else "maximum"
                terms = (self._value(node.args[0], "edge"), partial)
                updates = [ir.apply(function, state, term) for term in terms]
            self.parts["edge"].append((state, updates[0]))
            self.parts["merge"].append((state, updates[1]))
        for node, online in reductions.items():
            self._local[node, "row"] = self._finished(node, states, online)
        return size

    def _finished(self, node: Node, states: dict[Node, Node], online: Online | None) -> Node:
        if online is None:
            return states[node]
        maximum = states[online.maximum]
        if online.weight.op == "eq":  # nothing equals a NaN
            return where(maximum.equals(maximum), states[node], 0)
        # An infinite maximum makes `score - maximum` a NaN, which the running form skips.
        is_used = _leaf("degree", (self.work.ids, "row"), maximum.size, "row") > 0
        return states[node] + ir.take(where(is_used, maximum - maximum, 0), online.features)

    def _add_totals(self) -> int:
        size = 0
        for node in self.work.totals:
            at, part = ("edge", "edge") if node.args[0].kind is Kind.EDGE else ("row", "finish")
            state = self._new_state(node.size)
            target = _leaf("memory", Memory("totals", "task", size), node.size, "task")
            self.totals_at[node] = size
            size += round_up(node.size, VECTOR)
            zeros = ir.const(0, node.size)
            self.parts["setup"] += [(state, zeros), (target, zeros)]
            self.parts[part].append((state, state + self._value(node.args[0], at)))
            self.parts["close"] += [(target, target + state), (state, zeros)]
        return size

    def _hoist(self, part: str, kind: Kind) -> None:
        """What changes less often than `kind` is computed in an earlier part, into the state."""

        def is_invariant(node: Node) -> bool:
            return node.kind < kind

        targets, values = [t for t, _ in self.parts[part]], [v for _, v in self.parts[part]]
        kept = {}
        for node in ir.ordered(values, is_invariant):
            if is_invariant(node) and node.op not in ("const", "scalar"):
                kept[node] = self._new_state(node.size)
                earlier = "start" if node.kind or self._is_stage else "setup"
                self.parts[earlier].append((kept[node], node))
        self.parts[part] = list(zip(targets, ir.substitute(values, kept), strict=True))


def _leaf(op: str, attr: object, size: int, at: At) -> Node:
    kind = Kind.SHARED if at == "shared" else Kind.TABLE if at == "row" else Kind.EDGE
    return ir.make(op, (), attr, size, (kind, None))


def _slice(memory: Node, index: Index) -> Node | None:
    """Consecutive features are memory of their own, if vectors of them stay aligned."""
    first, size = int(index.array[0]), len(index)
    is_aligned = size % VECTOR or not (first % VECTOR or memory.size % VECTOR)
    if not is_aligned or memory.attr.offset or index != Index(range(first, first + size)):
        return None
    return _leaf("memory", memory.attr._replace(offset=first), size, memory.attr.at)


def _piece_by_piece(target: Node, value: Node) -> list[Assignment]:
    """So that a concatenation is never put together anywhere else."""
    if value.op == "join" and sum(piece.size for piece in value.args) == value.size:
        places = [place for index in value.attr if (place := _slice(target, index))]
        if len(places) == len(value.args):
            return list(zip(places, value.args, strict=True))
    return [(target, value)]


def _rescaling(score: Node, maximum: Node) -> tuple[Node, Node]:
    """The factors of the sum so far and of the new term. One of them is 1, so one `exp` serves."""
    ratio = ir.apply("exp", where(score.equals(maximum), 0, -ir.apply("abs", score - maximum)))
    return where(score > maximum, ratio, 1), where(score > maximum, 1, ratio)


def _recounting(score: Node, maximum: Node) -> tuple[Node, Node]:
    """The same for a count of ties."""
    return score <= maximum, score >= maximum
