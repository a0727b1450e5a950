"""What the CPU's and CUDA's source have in common: the arguments, and the text of each value."""

import abc
import itertools
import math
from collections.abc import Iterable, Mapping
from typing import TypeVar

import torch

from edgefuse.compiler import ir
from edgefuse.compiler.codegen.kernel import At, Kernel, Memory
from edgefuse.compiler.codegen.loops import Loop, arrange
from edgefuse.compiler.functions import FUNCTIONS
from edgefuse.compiler.indexing import Index
from edgefuse.compiler.ir import Kind, Node

Key = TypeVar("Key")
C_TYPES = {
    torch.float64: "double",
    torch.float32: "float",
    torch.bfloat16: "BFloat16Bits",
    torch.float16: "Float16Bits",
    torch.bool: "Byte",
    torch.uint8: "Byte",
    torch.int32: "int32_t",
    torch.int64: "int64_t",
}
_PARAMETERS = {
    "setup": "int64_t task",
    "start": "int64_t row",
    "save": "int64_t slot",
    "merge": "int64_t slot",
    "finish": "int64_t row",
    "close": "int64_t task",
}


def indent(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def starts(sizes: Mapping[Key, int], first: int = 0) -> dict[Key, int]:
    """Of things that lie end to end."""
    return dict(zip(sizes, itertools.accumulate(sizes.values(), initial=first), strict=False))


class Emitter(abc.ABC):
    """Writes `struct Arguments` and `struct Kernel`, for a walk of csrc/compiler to run.

    The arguments are 64-bit words: a `Walk`, and then a field for each entry of `id_vectors`,
    `degrees`, `seeds`, the kernel's operands (an address and a row stride) and `scalars`. Their
    names hold only positions in those lists, so equal work gives equal text, and is built once.
    """

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.steps = {part: arrange(pairs) for part, pairs in kernel.parts.items()}
        nodes = {
            part: ir.ordered(n for pair in pairs for n in pair)
            for part, pairs in kernel.parts.items()
        }
        everything = [node for each in nodes.values() for node in each]
        self.reads_edge_id = any(n.op == "dropout" or _at(n) == "edge" for n in nodes["edge"])
        self.id_vectors = _unique(at for n in everything if isinstance(at := _at(n), int))
        self.degrees = _unique(n.attr[0] for n in everything if n.op == "degree")
        self.seeds = _unique(
            slot
            for n in everything
            if n.op == "dropout"
            for slot in n.attr[::2]
            if slot is not None
        )
        self.scalars = _unique(
            n.attr if n.op == "scalar" else n.attr[1]
            for n in everything
            if n.op in ("scalar", "dropout")
        )
        read = ir.ordered(value for _, value in kernel.parts["edge"])
        self.gathered = [node for node in read if node.op == "memory"]
        self.tables: dict[Index, str] = {}
        self.arrays: dict[Node, str] = {}
        self.current_part = ""

    @abc.abstractmethod
    def source(self) -> str: ...

    @abc.abstractmethod
    def part(self, name: str) -> list[str]:
        """The statements of `steps[name]`."""

    @abc.abstractmethod
    def element(self, node: Node) -> str:
        """Feature `f` of a value that is in memory, in the state or in an array."""

    @abc.abstractmethod
    def taken(self, node: Node) -> str:
        """Feature `f` of a `take`."""

    def vector_of(self, size: int) -> int:
        """How many features of an operand of this size are read or written at once."""
        return 1

    def methods(self, edge_parameters: str, edge_indices: list[str]) -> list[str]:
        lines = []
        for name in self.steps:
            self.arrays, self.current_part = {}, name
            parameters = edge_parameters if name == "edge" else _PARAMETERS[name]
            body = [*(edge_indices if name == "edge" else ()), *self.part(name)]
            lines += [f"EF_METHOD void {name}({parameters}) {{", *indent(body), "}"]
        return lines

    def indices(self) -> dict[str, str]:
        """The names of an edge's ids, and how to read each at a `position` of the walk."""
        edge = "position" if self.kernel.work.ids is None else "call.walk.edges[position]"
        ids = {f"id{k}": f"call.ids{k}[position]" for k in range(len(self.id_vectors))}
        return {"edge": edge, **ids} if self.reads_edge_id else ids

    def declarations(self) -> list[str]:
        """Call it last: writing the methods finds the tables."""
        kernel, fields = self.kernel, ["Walk<Real> walk;"]
        fields += [f"const int32_t* ids{k};" for k in range(len(self.id_vectors))]
        fields += [f"const int32_t* offsets{k};" for k in range(len(self.degrees))]
        fields += [f"const int64_t* seed{k};" for k in range(len(self.seeds))]
        for k, buffer in enumerate(kernel.operands):
            constant = "" if buffer in kernel.work.stores else "const "
            fields += [f"{constant}{C_TYPES[buffer.dtype]}* data{k};", f"int64_t stride{k};"]
        fields += [f"double scalar{k};" for k in range(len(self.scalars))]
        tables = [
            f"EF_TABLE int32_t {name}[] = {{{', '.join(map(str, index.array))}}};"
            for index, name in self.tables.items()
        ]
        real = f"using Real = {C_TYPES[kernel.real]};"
        return [real, *tables, "struct Arguments {", *indent(fields), "};"]

    def traits(self) -> list[str]:
        work = self.kernel.work
        over = (
            "Groups" if work.ids is not None else "Edges" if work.like.kind is Kind.EDGE else "Rows"
        )
        return [f"static constexpr Over kOver = Over::k{over};"]

    def index_name(self, at: At) -> str:
        return f"id{self.id_vectors.index(at)}" if isinstance(at, int) else at

    def address(self, memory: Memory) -> str:
        """Of its first feature."""
        operand, at, offset = memory
        if isinstance(operand, str):
            stride = self.kernel.state_size if operand == "partials" else self.kernel.totals_size
            return f"(call.walk.{operand} + {at} * {stride} + {offset})"
        row = f"call.data{operand}"
        if at != "shared":
            row = f"row_at({row}, {self.index_name(at)}, call.stride{operand})"
        return f"({row} + {offset})" if offset else row

    def position(self, index: Index, first: str, step: str | None) -> str:
        """`index[first + step]`, where `step` stays within a run."""
        if (form := index.strided) is None:
            table = self.tables.setdefault(index, f"kIndex{len(self.tables)}")
            return f"{table}[{first} + {step or 0}]"
        terms = [str(form.offset)] if form.offset else []
        for axis, (count, stride) in enumerate(zip(form.shape, form.strides, strict=True)):
            if stride:
                inner = math.prod(form.shape[axis + 1 :])
                terms.append(f"{first} / {inner} % {count} * {stride}")
        terms += [f"{step} * {form.strides[-1]}"] if step and form.strides[-1] else []
        return " + ".join(terms) or "0"

    def values(self, loop: Loop) -> tuple[list[str], dict[Node, str]]:
        """Statements that compute feature `f` of each node, and their names."""
        lines: list[str] = []
        names: dict[Node, str] = {}
        for node in loop.nodes:
            if node.op in ("memory", "state") or node in self.arrays:
                text = self.element(node)
            elif node.op == "take":
                text = self.taken(node)
            else:
                text = self._expression(node, [names[arg] for arg in node.args])
            names[node] = f"v{len(names)}"
            lines.append(f"const Real {names[node]} = {text};")
        return lines, names

    def _expression(self, node: Node, args: list[str]) -> str:
        op, attr = node.op, node.attr
        if op == "const":
            return {"inf": "ef_infinity()", "-inf": "-ef_infinity()", "nan": "ef_nan()"}.get(
                repr(attr), repr(attr)
            )
        if op == "positions":
            return "f"
        if op == "spread":
            return args[0]
        if op == "scalar":
            return f"call.scalar{self.scalars.index(attr)}"
        if op == "degree":
            return f"degree(call.offsets{self.degrees.index(attr[0])}, {self.index_name(attr[1])})"
        if op == "round_to":
            return f"widen(narrow<{C_TYPES[attr]}>({args[0]}))"
        if op == "dropout":
            seed, probability = self.seeds.index(attr[0]), self.scalars.index(attr[1])
            edge = "edge" if attr[2] is None else f"call.seed{self.seeds.index(attr[2])}[edge]"
            return f"dropout_factor<Real>(*call.seed{seed}, {edge}, f, call.scalar{probability})"
        return FUNCTIONS[op].code.format(*args)


def _at(node: Node) -> At | None:
    return node.attr[1] if node.op in ("memory", "degree") else None


def _unique(items: Iterable) -> list:
    return list(dict.fromkeys(items))
