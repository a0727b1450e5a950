"""The steps that a program is scheduled into, and the buffers between them."""

import dataclasses
import functools
from typing import NamedTuple

import torch

from edgefuse.compiler import ir
from edgefuse.compiler.indexing import Index
from edgefuse.compiler.ir import Node

_BARRIERS = frozenset({"input", "total", *ir.REDUCTIONS, *ir.PRODUCTS})


class Buffer(NamedTuple):
    node: Node
    dtype: torch.dtype
    output: int | None = None
    """A result shares its memory with nothing, since the caller may write to it."""
    is_tile: bool = False
    """Then it exists only in a GPU's shared memory, for one tile of edges."""


class Online(NamedTuple):
    """A sum of terms that each have the factor `weight = exp(score - maximum)`.

    It can share the pass of that maximum, by rescaling whenever the maximum grows (online softmax).
    So can a count of its ties, whose weight is `score == maximum`.
    """

    maximum: Node
    weight: Node
    features: Index
    """For each feature of the sum, the feature of the weight."""


@dataclasses.dataclass(eq=False)
class Pass:
    """One kernel: over the edges grouped by `ids`, or else over the rows of `like`."""

    ids: int | None
    like: Node
    reductions: dict[Node, Online | None] = dataclasses.field(default_factory=dict)
    stores: list[Buffer] = dataclasses.field(default_factory=list)
    totals: list[Node] = dataclasses.field(default_factory=list)
    reads: dict[Node, Buffer] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(eq=False)
class Call:
    """One PyTorch operation: a matrix product, work on shared values, or a copy."""

    result: Buffer
    operands: list[Buffer]
    is_copy: bool = False
    matrix: "Matrix | None" = None
    """Of a product, if its last operand is only what the matrix is a view of."""


class Phase(NamedTuple):
    """Work on each edge of a tile, and then the matrix products that it has made ready."""

    stage: Pass | None
    products: list[Node]


@dataclasses.dataclass(eq=False)
class Chain:
    """One kernel that takes tiles of edges through matrix products, and the work between them."""

    phases: list[Phase]
    matrices: dict[Node, "Matrix"]
    """Of each product."""

    @property
    def stages(self) -> list[Pass]:
        return [phase.stage for phase in self.phases if phase.stage]

    @property
    def products(self) -> list[Node]:
        """And outer products."""
        return [node for phase in self.phases for node in phase.products]

    @property
    def outers(self) -> list[Node]:
        return [node for node in self.products if node.op == "outer"]

    @functools.cached_property
    def outers_size(self) -> int:
        """A block keeps that many sums in registers, which is up to half of them."""
        return sum(node.size for node in self.outers)

    @property
    def stores(self) -> list[Buffer]:
        return [each for stage in self.stages for each in stage.stores if not each.is_tile]


class Matrix(NamedTuple):
    """A strided view of a shared value."""

    source: Buffer
    offset: int
    strides: tuple[int, int]


Step = Pass | Call | Chain


def tile_of(node: Node, dtype: torch.dtype) -> Buffer:
    return Buffer(node, dtype, is_tile=True)


def read_by(step: Step) -> list[Buffer]:
    if isinstance(step, Chain):
        read = [each for stage in step.stages for each in read_by(stage) if not each.is_tile]
        return read + [matrix.source for matrix in step.matrices.values()]
    return step.operands if isinstance(step, Call) else list(step.reads.values())


def matrices_of(step: Step) -> list[Matrix]:
    if isinstance(step, Chain):
        return list(step.matrices.values())
    return [step.matrix] if isinstance(step, Call) and step.matrix else []


def is_barrier(node: Node) -> bool:
    """Whether it comes from memory or from a finished reduction, and is never computed in line."""
    return node.op in _BARRIERS


def exact_dtype(node: Node, real: torch.dtype) -> torch.dtype:
    if node.op == "input":
        return node.attr[1]
    return node.attr.dtype if node.op in ir.PRODUCTS else real
