"""An edge program with its gradient: what runs forward, what is saved, and what runs backward."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from edgefuse.compiler import algebra, ir
from edgefuse.compiler.codegen.blocks import BlockedExecutable, Blocking
from edgefuse.compiler.codegen.chains import Chip, is_on_chip
from edgefuse.compiler.codegen.executable import Executable
from edgefuse.compiler.codegen.sweeps import multiplies_edges, widest_product
from edgefuse.compiler.codegen.work import Buffer, exact_dtype, is_barrier
from edgefuse.compiler.derivatives import gradients, varying_with
from edgefuse.compiler.interpreter import Arguments, evaluate
from edgefuse.compiler.ir import Node

Mask = tuple[bool, ...]


class Program:
    """`trained` says which inputs need a gradient. Slot `k` is `inputs[k]`.

    Its backward pass takes the inputs, then a cotangent for each output, then the saved values.
    """

    def __init__(
        self,
        inputs: Sequence[Node],
        trained: Mask,
        outputs: Sequence[tuple[Node, torch.dtype]],
        real: torch.dtype,
        chip: Chip | None,
        blocking: Blocking | None = None,
    ) -> None:
        self._chip, self._blocking = chip, blocking
        self.inputs, self.trained, self.outputs, self.real = list(inputs), trained, outputs, real
        self._cotangents = [
            ir.input_(len(inputs) + k, node.size, dtype, node.kind, node.span)
            for k, (node, dtype) in enumerate(outputs)
        ]
        self._backward: dict[Mask, tuple[Executable, list[int]]] = {}
        self._passed_on: dict[Mask, dict[int, int]] = {}
        self._gradient: dict[tuple[Mask, Mask], tuple[Program, list[int]]] = {}

    def _gradients(self, given: Mask) -> dict[int, Node]:
        """By slot, for those outputs that have a cotangent."""
        used = [k for k, is_given in enumerate(given) if is_given]
        slots = [k for k, is_trained in enumerate(self.trained) if is_trained]
        found = gradients(
            [self.outputs[k][0] for k in used],
            [self._cotangents[k] for k in used],
            [self.inputs[k] for k in slots],
        )
        return {slot: node for slot, node in zip(slots, found, strict=True) if node is not None}

    @functools.cached_property
    def constant_outputs(self) -> list[int]:
        """Those that pass no gradient to any input."""
        roots = [node for node, _ in self.outputs]
        varying = varying_with(
            [n for n, t in zip(self.inputs, self.trained, strict=True) if t], roots
        )
        return [
            k
            for k, (node, dtype) in enumerate(self.outputs)
            if node not in varying or not dtype.is_floating_point
        ]

    @functools.cached_property
    def product_width(self) -> int:
        """The most features that an edge stores for a matrix product, or 0."""
        return widest_product(self._lowered)

    @functools.cached_property
    def stores_products(self) -> bool:
        """Whether it keeps their results for every edge, and does not compute them again."""
        products = filter(multiplies_edges, ir.ordered(self._lowered))
        return not (self._blocking or all(is_on_chip(node, self._chip) for node in products))

    @functools.cached_property
    def in_blocks(self) -> "Program":
        """The same, but it stores those for one block of edges at a time, and saves none."""
        blocking = Blocking.of(self._lowered)
        return Program(self.inputs, self.trained, self.outputs, self.real, self._chip, blocking)

    def _executable(self, results: Sequence[Buffer]) -> Executable:
        if self._blocking and widest_product([result.node for result in results]):
            return BlockedExecutable(results, self.real, self._chip, self._blocking)
        return Executable(results, self.real, self._chip)

    def interpret(self, arguments: Arguments) -> list[Tensor]:
        """The outputs, by operations that PyTorch can differentiate and transform."""
        values = evaluate([node for node, _ in self.outputs], arguments, self.real)
        return [value.to(dtype) for value, (_, dtype) in zip(values, self.outputs, strict=True)]

    @functools.cached_property
    def _lowered(self) -> list[Node]:
        return algebra.lower([node for node, _ in self.outputs])

    @functools.cached_property
    def _lowered_gradients(self) -> list[Node]:
        given = tuple(dtype.is_floating_point for _, dtype in self.outputs)
        return self._lower(self._gradients(given))

    def _lower(self, gradients: dict[int, Node]) -> list[Node]:
        return algebra.reuse_sums(algebra.lower(list(gradients.values())), self._lowered)

    @functools.cached_property
    def saved(self) -> list[Node]:
        """The reductions and products that the gradient reads. All else is computed again."""
        kept = {n for n in ir.ordered(self._lowered) if is_barrier(n) and n.op != "input"}
        kept = {n for n in kept if self.stores_products or n.kind is not ir.Kind.EDGE}
        if self._chip and self.product_width and not (self.stores_products or self._blocking):
            kept.update(self._reductions_of_the_inputs())
        return [n for n in ir.ordered(self._lowered_gradients, kept.__contains__) if n in kept]

    def _reductions_of_the_inputs(self) -> list[Node]:
        """Such as the ties of a maximum. Going back, they would cost all the products once more."""
        return [
            node
            for node in ir.ordered(self._lowered_gradients)
            if node.op in ir.REDUCTIONS and set(ir.ordered([node])).isdisjoint(self._cotangents)
        ]

    @functools.cached_property
    def saved_inputs(self) -> list[int]:
        """Enough to compute the gradient from nothing, as a second derivative does."""
        read = Executable([Buffer(node, self.real) for node in self._lowered_gradients], self.real)
        return [slot for slot in read.input_slots if slot < len(self.inputs)]

    @functools.cached_property
    def forward(self) -> Executable:
        """Gives the outputs, and then the saved values."""
        results = [Buffer(node, self.outputs[k][1], k) for k, node in enumerate(self._lowered)]
        for node in self.saved:
            results.append(Buffer(node, exact_dtype(node, self.real)))
        return self._executable(results)

    def backward(self, given: Mask) -> tuple[Executable, list[int]]:
        """And the slot of the input that each of its results is the gradient of."""
        if given not in self._backward:
            first = len(self.inputs) + len(self.outputs)
            saved = {
                node: ir.input_(
                    first + k, node.size, exact_dtype(node, self.real), node.kind, node.span
                )
                for k, node in enumerate(self.saved)
            }
            found = self._gradients(given)
            for slot in self.passed_on(given):
                del found[slot]
            nodes = ir.substitute(self._lower(found), saved)
            results = [
                Buffer(n, self.inputs[k].attr[1], k) for k, n in zip(found, nodes, strict=True)
            ]
            self._backward[given] = self._executable(results), list(found)
        return self._backward[given]

    def passed_on(self, given: Mask) -> dict[int, int]:
        """The inputs whose gradient is an output's, as of a residual, with that output.

        `backward` leaves them out, since it would have to copy them.
        """
        if given not in self._passed_on:
            self._passed_on[given] = {
                slot: self._cotangents.index(node)
                for slot, node in self._gradients(given).items()
                if node in self._cotangents and node.attr[1] == self.inputs[slot].attr[1]
            }
        return self._passed_on[given]

    def gradient(self, given: Mask, trained: Mask) -> tuple["Program", list[int]]:
        """Like `backward`, but with no saved values, and so with a gradient of its own."""
        if (given, trained) not in self._gradient:
            found = self._gradients(given)
            outputs = [(node, self.inputs[slot].attr[1]) for slot, node in found.items()]
            inputs = self.inputs + self._cotangents
            program = Program(inputs, trained, outputs, self.real, self._chip, self._blocking)
            self._gradient[given, trained] = program, list(found)
        return self._gradient[given, trained]
