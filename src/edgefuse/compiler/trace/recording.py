"""From pending steps to a program and its arguments. Equal structure finds the same program."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from edgefuse.compiler import algebra, ir
from edgefuse.compiler.codegen.blocks import needs_blocks
from edgefuse.compiler.codegen.chains import Chip
from edgefuse.compiler.codegen.launch_chain import chip_of
from edgefuse.compiler.ir import TABLE, Kind, Node
from edgefuse.compiler.program import Program
from edgefuse.compiler.trace import rules
from edgefuse.compiler.trace.ids import Ids, hint, is_dense, label, version_of
from edgefuse.compiler.trace.rules import Site
from edgefuse.compiler.trace.values import Step, Use, Value

_MOST_ROWS_PER_EDGE = 2
"""For a product to move from the edges to the nodes."""
_SERIAL, _STEP = attrgetter("serial"), attrgetter("step")
Values = dict[Value, None]


def upstream(outputs: Sequence[Step], is_input: Callable[[Value], bool] | None = None) -> Values:
    """The values that are computed on the way to `outputs`. By default the inputs are the real."""
    found: Values = {}
    waiting = list(outputs)
    for step in waiting:
        for value, _, _ in step.operands:
            is_inner = not is_input(value) if is_input else value.tensor is None
            if is_inner and value not in found:
                found[value] = None
                waiting.append(value.step)
    return found


class Recording:
    """The steps that `outputs` depend on, back to the values that are `is_input`."""

    def __init__(
        self, outputs: Sequence[Step], is_input: Callable[[Value], bool] | None = None
    ) -> None:
        self.inner = upstream(outputs, is_input)
        self.steps = sorted({*outputs, *map(_STEP, self.inner)}, key=_SERIAL)
        self.inputs: list[Use] = []
        self.ids: list[tuple[Ids, Any]] = []
        self.scalars: list[float] = []
        self._entries: list[tuple[Any, ...]] = []
        self._places: dict[Hashable, int] = {}
        self._slots: dict[Hashable, int] = {}
        self._add_steps()
        self._outputs = tuple([(self._places[step], step.form.dtype) for step in outputs])
        if not self.ids and (edges := outputs[0].rows.edges):
            self._slot(*edges)
        self.axes = [axis for _, _, axis in self.inputs] + [step.axis for step in outputs]

    def program(self, is_trained: bool) -> Program:
        num_edges = self.ids[0][0].length
        dense = [is_dense(size, num_edges, _MOST_ROWS_PER_EDGE) for _, size in self.ids]
        trained = [is_trained and value.requires_grad for value, _, _ in self.inputs]
        device, allows_tf32 = self.ids[0][0].tensor.device, algebra.allows_tf32()
        sizes = (tuple(trained), tuple(dense))
        program = _build(tuple(self._entries), self._outputs, *sizes, allows_tf32, chip_of(device))
        width = program.product_width
        is_large = width and needs_blocks(hint(num_edges) or 0, width, device)
        return program.in_blocks if is_large else program

    def tensors(self) -> list[Tensor]:
        read: list[Any] = [each[0] for each in (*self.inputs, *self.ids)]
        for each in read:
            if version_of(each.tensor) != each.version:
                raise RuntimeError(
                    "a tensor that a fused layer has yet to read was modified in place, after the "
                    "layer returned or by code such as TorchScript; write to a clone of it"
                )
        return [each.tensor for each in read[: len(self.inputs)]]

    def report(self, program: Program) -> None:
        for step in self.steps:
            if step.ids:
                for report in step.reports:
                    report.is_fused = True
            elif step.product_at and program.stores_products:
                for report in step.reports:
                    report.obstacles[f"a matrix product on edges at {step.product_at}"] = None

    def bytes_per_edge(self) -> int:
        return sum(
            step.form.size * step.form.dtype.itemsize
            for step in self.steps
            if step.rows.kind is Kind.EDGE and (step.ids or not step.as_written)  # not a view
        )

    def _slot(self, ids: Ids, size: Any) -> int:
        slot = self._slots.setdefault((ids, label(size)), len(self.ids))
        if slot == len(self.ids):
            self.ids.append((ids, size))
        return slot

    def _add_steps(self) -> None:
        """An entry is flat, and ends with the place and the kind of each operand.

        Fills are left out: each use of one is a constant.
        """
        inner, places, entries = self.inner, self._places, self._entries
        for step in self.steps:
            if not step.operands:
                continue
            rows, form, first_scalar = step.rows, step.form, len(self.scalars)
            ids = step.ids or (rows.edges if rows.ids else None)
            span = self._slot(*ids) if ids else None
            entry = [step.rule, form.size, form.dtype, rows.kind, step.is_cut, span, first_scalar]
            for use in step.operands:
                place = places.get(use[0].step if use[0] in inner else use)
                entry += (self._leaf(use, span) if place is None else place, use[1])
            places[step] = len(entries)
            entries.append(tuple(entry))
            self.scalars += step.scalars

    def _leaf(self, use: Use, span: int | None) -> int:
        value, kind, axis = use
        is_fill = value in self.inner
        shape = list(value.shape if is_fill else value.tensor.shape)  # type: ignore[union-attr]
        if kind:
            del shape[axis]
        size, place = math.prod(map(int, shape)), len(self._entries)
        if is_fill:
            self._entries.append((value.step.rule, size))
        else:
            own_span = span if kind is TABLE else None
            self._entries.append((len(self.inputs), size, value.tensor.dtype, kind, own_span))  # type: ignore[union-attr]
            self._places[use] = place
            self.inputs.append(use)
        return place


@functools.lru_cache(maxsize=1024)
def _build(
    entries: Any, outputs: Any, trained: Any, dense: Any, allows_tf32: bool, chip: Chip | None
) -> Program:
    nodes: list[Node] = []
    inputs: list[Node] = []
    real = torch.float32
    for entry in entries:
        if isinstance(entry[0], int):
            inputs.append(ir.input_(*entry))
            nodes.append(inputs[-1])
            continue
        (rule, *constants), *rest = entry
        if rule is rules.fill:
            nodes.append(rule(Site([], 0, 0, *rest), *constants))
            continue
        size, dtype, kind, is_cut, span, first_scalar, *uses = rest
        operands = [
            ir.spread(nodes[place], rows, span if rows is TABLE else None)
            for place, rows in zip(uses[::2], uses[1::2], strict=True)
        ]
        node = rule(Site(operands, span, first_scalar, size), *constants)
        node = ir.detach(node) if is_cut else node
        nodes.append(ir.spread(node, kind, span if kind is TABLE else None))
        real = torch.float64 if dtype == torch.float64 else real
    dense_ids = [slot for slot, is_dense in enumerate(dense) if is_dense]
    roots = algebra.simplify([nodes[place] for place, _ in outputs], dense_ids, any(trained))
    chip = chip._replace(allows_tf32=allows_tf32) if chip and real == torch.float32 else None
    results = [(root, dtype) for root, (_, dtype) in zip(roots, outputs, strict=True)]
    return Program(inputs, trained, results, real, chip)
