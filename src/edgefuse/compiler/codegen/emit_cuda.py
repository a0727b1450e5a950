"""A kernel as CUDA. A group of lanes takes a row, and each lane keeps its features in registers.

A value goes through the group's shared memory only where a lane reads another's features, and a
fold over a power of two needs only shuffles.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import torch

from edgefuse.compiler.codegen.emit import C_TYPES, Emitter, indent
from edgefuse.compiler.codegen.kernel import Kernel
from edgefuse.compiler.codegen.lanes import WARP, Layout, lanes_for, layout_of, own_slots
from edgefuse.compiler.codegen.loops import Loop
from edgefuse.compiler.ir import Node

_THREADS = 128
SHARED_BYTES = 48 * 2**10
_BYTES_IN_FLIGHT = 64
"""Of the rows that a lane has gathered and not yet used. More would cost warps on an SM."""
_LONGEST_BATCH = 4
_STRIP_BYTES = 1024
"""What an edge may gather for one strip."""
_FEWEST_LANES_OF_A_STRIP = 8
_WORKING_REGISTERS = 24
"""Beside those for the state and the gathered rows."""


class CudaEmitter(Emitter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self._width = max(step.size for step in self.steps["edge"] or self.steps["finish"])
        gathered = sum(node.size * self._dtype(node).itemsize for node in self.gathered)
        self.lanes, self.strips = lanes_for(self._width), 1
        if self.can_go_in_strips():
            vector = self.vector_of(self._width)
            while (
                self.lanes > _FEWEST_LANES_OF_A_STRIP
                and gathered * self.lanes * vector > _STRIP_BYTES * self._width
            ):
                self.lanes //= 2
            self.strips = -(-self._width // (self.lanes * vector))
        self.shared_size = 1
        self._shared: dict[Node, str] = {}
        self._ahead: dict[Node, str] = {}
        self._used = 0
        self._loop: Loop

    @property
    def threads(self) -> int:
        """Of a block. It is known once the source is written."""
        groups = SHARED_BYTES // (self.shared_size * self.kernel.real.itemsize)
        return min(max(groups * self.lanes // WARP, 1) * WARP, _THREADS)

    def source(self) -> str:
        return "\n".join(
            [
                '#include "compiler/cuda_walk.cuh"',
                "namespace edgefuse {",
                *self.definitions(),
                "EF_ENTRY_POINTS(Kernel, Arguments, Real)",
                "}  // namespace edgefuse\n",
            ]
        )

    def definitions(self) -> list[str]:
        indices = [f"const uint32_t {name} = ids.{name};" for name in self.indices()]
        methods = self.methods("const Ids& ids, const Gathered& gathered", indices)
        edge_bytes = self._lane_bytes(self._ahead)
        batch = self.batch_for(edge_bytes)
        body = [
            *self.traits(),
            f"static constexpr int kLanes = {self.lanes}, kSharedSize = {self.shared_size};",
            f"static constexpr int kBatch = {batch}, {self.block_shape(batch * edge_bytes)};",
            *("const Arguments& call;", "const Group<kLanes> group;", "Real* const shared;"),
            *(f"Real state{node.attr}[{self.layout(node).slots}];" for node in self.kernel.states),
            *self._reading_ahead(indices),
            *methods,
        ]
        return [*self.declarations(), "struct Kernel {", *indent(body), "};"]

    def batch_for(self, edge_bytes: int) -> int:
        """The edges that a lane gathers together, if it takes so many bytes of each."""
        streams = all(node.attr.at == "edge" for node in self._ahead)  # from beyond the caches
        return max(min(_BYTES_IN_FLIGHT // max(edge_bytes, 1), _LONGEST_BATCH) << streams, 1)

    def place_of_an_edge(self) -> str:
        """The parameters that `indices` are in terms of."""
        return "uint32_t position"

    def assignment(self, target: Node, statement: str) -> str:
        return statement

    def vector_of(self, size: int) -> int:
        return layout_of(size, self.lanes).vector

    def can_go_in_strips(self) -> bool:
        """Whether no feature meets another, so that each strip of them is work of its own.

        The strips run one after another, and what a strip gathers is likelier to stay in a cache.
        """
        work, steps = self.kernel.work, [step for each in self.steps.values() for step in each]
        return all(node.size == self._width for node in (*work.reductions, *work.totals)) and all(
            isinstance(step, Loop)
            and step.size in (1, self._width)
            and all(node.args[0].size == 1 for node in step.nodes if node.op == "take")
            for step in steps
        )

    def block_shape(self, bytes_in_flight: int) -> str:
        """With how many must fit on an SM, or the compiler would take too many registers."""
        kept = [*self.kernel.states, *(node for node, _ in self.kernel.parts["finish"])]
        state = sum(self.layout(node).slots for node in kept) * self.kernel.real.itemsize
        registers = (state + bytes_in_flight) // 4 + _WORKING_REGISTERS
        blocks = max(min(2**16 // (_THREADS * registers), 8), 1)
        return f"kThreads = {self.threads}, kBlocks = {blocks}"

    def _dtype(self, memory: Node) -> torch.dtype:
        return self.kernel.operands[memory.attr.operand].dtype

    def _lane_bytes(self, nodes: Iterable[Node]) -> int:
        return sum(max(self.layout(each).slots * self._dtype(each).itemsize, 4) for each in nodes)

    def _read_ahead(self, node: Node) -> str | None:
        """The vectors of a row that the walk gathers before the edge's turn, if there is room."""
        is_new = node in self.gathered and node not in self._ahead
        is_new = is_new and self.layout(node).is_unrolled
        if is_new and self._lane_bytes([*self._ahead, node]) <= 4 * _BYTES_IN_FLIGHT:
            self._ahead[node] = f"row{len(self._ahead)}"
        return self._ahead.get(node) and f"gathered.{self._ahead[node]}"

    def _reading_ahead(self, indices: list[str]) -> list[str]:
        fields, loads = [], []
        for node, name in self._ahead.items():
            layout, kind = self.layout(node), C_TYPES[self._dtype(node)]
            fields.append(f"Vector<{kind}, {layout.vector}> {name}[{layout.rounds}];")
            load = f"load_now(gathered.{name}[round], {self.address(node.attr)} + first);"
            loads += self._for_each_vector(node, [load])
        ids = ", ".join(f"uint32_t({text})" for text in self.indices().values())
        return [
            *("struct Ids {", *indent(f"uint32_t {name};" for name in self.indices()), "};"),
            *("struct Gathered {", *indent(fields), "};"),
            f"EF_METHOD Ids ids_at({self.place_of_an_edge()}) const {{ return {{{ids}}}; }}",
            "EF_METHOD void gather(const Ids& ids, Gathered& gathered) const {",
            *indent([*indices, *loads]),
            "}",
        ]

    def part(self, name: str) -> list[str]:
        self._shared, self._used = {}, 0
        lines = []
        for step in self.steps[name]:
            if isinstance(step, Loop):
                lines += self._elementwise(step)
            else:
                lines += self._fold(step) if step.op == "fold" else self._join(step)
        self.shared_size = max(self.shared_size, self._used)
        # So that no lane writes in the next call while another still reads in this one.
        return [*lines, "group.sync();"] if self._used else lines

    def element(self, node: Node) -> str:
        if self._is_in_registers(node):
            return f"{self._name(node)}[own]"
        if node in self._shared:
            return f"{self._shared[node]}[f]"
        return f"widened(loaded{self._loop.nodes.index(node)}, step)"

    def taken(self, node: Node) -> str:
        source = node.args[0]
        if slots := self._own_slots(node):
            return f"{self._name(source)}[pick<{', '.join(map(str, slots))}>(own)]"
        if source in self.gathered:
            layout = self.layout(source)
            slots = own_slots(self.layout(node), layout, node.attr.array)
            if slots and (vectors := self._read_ahead(source)):
                slot = f"pick<{', '.join(map(str, slots))}>(own)"
                return f"widened({vectors}[{slot} / {layout.vector}], {slot} % {layout.vector})"
        position = self.position(node.attr, "f", None)
        if source in self._shared:
            return f"{self._shared[source]}[{position}]"
        return f"widen({self.address(source.attr)}[{position}])"

    def layout(self, node: Node | Loop) -> Layout:
        layout = layout_of(node.size, self.lanes)
        return layout._replace(rounds=1) if self.strips > 1 else layout

    def _name(self, node: Node) -> str:
        return self.arrays.get(node) or f"state{node.attr}"

    def _is_in_registers(self, node: Node) -> bool:
        return node.op == "state" or bool(self.arrays.get(node))

    def _own_slots(self, take: Node) -> list[int] | None:
        if not self._is_in_registers(take.args[0]):
            return None
        return own_slots(self.layout(take), self.layout(take.args[0]), take.attr.array)

    def _new_registers(self, node: Node) -> str:
        self.arrays[node] = f"array{len(self.arrays)}"
        return f"Real {self.arrays[node]}[{self.layout(node).slots}] = {{}};"

    def _new_shared(self, node: Node) -> str:
        self.arrays.setdefault(node, "")
        self._shared[node] = f"(shared + {self._used})"
        self._used += node.size
        return self._shared[node]

    def _for_each(
        self,
        node: Node | Loop,
        body: list[str],
        before: Sequence[str] = (),
        after: Sequence[str] = (),
    ) -> list[str]:
        vector = self.layout(node).vector
        inner = [f"const int f = first + step, own = round * {vector} + step;", *body]
        steps = [f"EF_FOR_EACH_STEP({vector}) {{", *indent(inner), "}"]
        return self._for_each_vector(node, [*before, *steps, *after])

    def _for_each_vector(self, node: Node | Loop, body: list[str]) -> list[str]:
        layout = self.layout(node)
        is_in_strips = self.strips > 1 and node.size > 1
        # The remainder tells the compiler that a strip lies within the row, and spares a branch.
        strip = f"blockIdx.y % {self.strips}"
        start = f"{strip} * {self.lanes * layout.vector}" if is_in_strips else 0
        shape = f"{start}, {layout.size}, {layout.vector}, {layout.copies}, {layout.rounds}"
        unroll = f"#pragma unroll {layout.rounds if layout.is_unrolled else 1}"
        return [unroll, f"EF_FOR_EACH_VECTOR({shape}) {{", *indent(body), "}"]

    def _if_first_copy(self, node: Node | Loop, statement: str) -> str:
        copies = self.layout(node).copies
        return statement if copies == 1 else f"if (group.lane % {copies} == 0) {statement}"

    def _publish(self, node: Node) -> list[str]:
        """From registers to shared memory."""
        if node in self._shared or not self._is_in_registers(node):
            return []
        copy = self._if_first_copy(node, f"{self._new_shared(node)}[f] = {self._name(node)}[own];")
        return [*self._for_each(node, [copy]), "group.sync();"]

    def _elementwise(self, loop: Loop) -> list[str]:
        self._loop, vector = loop, self.layout(loop).vector
        lines, before, after = [], [], []
        for place, node in enumerate(loop.nodes):
            if node.op == "take" and not self._own_slots(node) and node not in self.arrays:
                lines += self._publish(node.args[0])
            if node.op == "memory" and node not in self.arrays:
                ahead, address = self._read_ahead(node), self.address(node.attr)
                loaded = f"{ahead}[round]" if ahead else f"load<{vector}>({address} + first)"
                before.append(f"const auto loaded{place} = {loaded};")
        body, names = self.values(loop)
        for node in loop.arrays:
            lines.append(self._new_registers(node))
            body.append(f"{self.arrays[node]}[own] = {names[node]};")
        for place, (target, value) in enumerate(loop.assignments):
            if target.op == "state":
                update = f"state{target.attr}[own] = {_contracted(target, value, names)};"
                body.append(self.assignment(target, update))
            else:
                address = f"{self.address(target.attr)} + first"
                before.append(f"Vector<Real, {vector}> result{place};")
                body.append(f"result{place}.values[step] = {names[value]};")
                store = self._if_first_copy(loop, f"store({address}, result{place});")
                after.append(self.assignment(target, store))
        return lines + self._for_each(loop, body, before, after)

    def _fold(self, node: Node) -> list[str]:
        source, combine = node.args[0], "Sum" if node.attr == "sum" else "Max"
        layout, length = self.layout(source), source.size // node.size
        lanes = length * layout.copies // layout.vector  # that hold one run
        can_shuffle = length & (length - 1) == 0 and 1 <= lanes <= self.lanes and layout.is_unrolled
        if not (can_shuffle and self._is_in_registers(source)):
            lines = [*self._publish(source), self._new_registers(node)]
            fold = f"fold<{combine}, {length}>({self._shared[source]} + f * {length})"
            return lines + self._for_each(node, [f"{self.arrays[node]}[own] = {fold};"])

        def folded(round_: int) -> str:
            own = (
                f"fold<{combine}, {layout.vector}>({self._name(source)} + {round_ * layout.vector})"
            )
            return f"group.fold<{combine}, {layout.copies}, {lanes}>({own})"

        holders = Layout(node.size, self.lanes, 1, lanes, layout.rounds)
        if slots := own_slots(self.layout(node), holders, np.arange(node.size)):
            lines = [self._new_registers(node)]
            return lines + [f"{self.arrays[node]}[{k}] = {folded(r)};" for k, r in enumerate(slots)]
        name, lines = self._new_shared(node), []
        for round_ in range(layout.rounds):
            run = f"({round_ * self.lanes} + group.lane) / {lanes}"
            is_writer = f"group.lane % {lanes} == 0 && {run} < {node.size}"
            lines.append(
                f"if (const Real value = {folded(round_)}; {is_writer}) {name}[{run}] = value;"
            )
        return [*lines, "group.sync();"]

    def _join(self, node: Node) -> list[str]:
        name, lines = self._new_shared(node), []
        if sum(piece.size for piece in node.args) < node.size:
            lines += [
                *self._for_each(node, [self._if_first_copy(node, f"{name}[f] = 0;")]),
                "group.sync();",
            ]
        for piece, index in zip(node.args, node.attr, strict=True):
            copy = f"{name}[{self.position(index, 'f', None)}] = {self.element(piece)};"
            lines += self._for_each(piece, [self._if_first_copy(piece, copy)])
        return [*lines, "group.sync();"]


def _contracted(state: Node, value: Node, names: dict[Node, str]) -> str:
    """Adding to a sum may be an FMA, since no other kernel computes that sum again."""
    if value.op == "add" and state in (value.args[0], *value.args[0].args):
        for product, other in (value.args[::-1], value.args):
            if product.op == "mul" and all(each in names for each in (other, *product.args)):
                return "ef_fma({}, {}, {})".format(*map(names.get, (*product.args, other)))
    return names[value]
