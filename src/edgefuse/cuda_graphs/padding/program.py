"""A tape that is ready to run at any capacity."""

import collections
import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor

from edgefuse.cuda_graphs.errors import CaptureError
from edgefuse.cuda_graphs.padding.checks import Checks
from edgefuse.cuda_graphs.padding.frame import Frame, IdUse, Numbers
from edgefuse.cuda_graphs.padding.inductor import Compiled
from edgefuse.cuda_graphs.padding.interpreter import interpret
from edgefuse.cuda_graphs.padding.sizes import (
    Sizes,
    capacity_of,
    evaluate,
    formula,
    is_symbolic,
    names_in,
    round_up,
)
from edgefuse.cuda_graphs.padding.tape import Tape, Value, flat

_MOST_ROUNDINGS = 4


class Results(NamedTuple):
    tensors: dict[Value, Tensor]
    faults: dict[IdUse, Tensor]


class Program:
    """`options` are Inductor's, if the step was compiled."""

    def __init__(
        self,
        tape: Tape,
        arguments: Sequence[Value],
        wanted: Sequence[Value],
        device: torch.device,
        options: dict[str, Any] | None,
    ) -> None:
        self.tape, self.arguments, self.device = tape, list(arguments), device
        self.numbers = Numbers(device)
        self.checks: Checks | None = None
        """Known after the first rehearsal, as are `conditions`."""
        self.conditions: dict[Any, str] = {}
        self._wanted, self._options = dict.fromkeys(wanted), options
        self._compiled: list[Compiled] = []
        self._outside = {value: tensor.detach() for value, tensor in tape.outside.items()}
        self.written = [tensor for value, tensor in self._outside.items() if value.memory.writers]

        calls = tape.needed_for(wanted)
        # Inductor would copy all that an optimizer's kernels write in place.
        end = max((k + 1 for k, call in enumerate(calls) if not call.is_static), default=0)
        while end < len(calls) and not calls[end].op.name().startswith(
            ("aten::_foreach", "aten::_fused")
        ):
            end += 1
        self._head, self._tail = calls[:end], calls[end:]
        made = [value for call in self._head for value in call.results if value]
        later = {*wanted, *(value for call in self._tail for value in call.inputs)}
        self._handed_on = dict.fromkeys(value for value in made if value in later)
        read = {value for call in self._head for value in call.inputs}
        self._head_inputs = [value for value in (*arguments, *self._outside) if value in read]

        shapes = collections.Counter(each.shape for each in (*arguments, *made) if each.padded_dims)
        lengths = {size for shape in shapes for size in shape if is_symbolic(size)}
        ours = [call for call in calls if call.op.namespace == "edgefuse"]  # they count nodes
        lengths |= {n for call in ours for n in flat(call.arguments.values()) if is_symbolic(n)}
        self.names = sorted(names_in(*lengths))
        """Of the symbols that have a capacity."""
        self.lengths, self.rooms = formula(*lengths), formula(*map(capacity_of, lengths))
        entries = (count * math.prod(map(capacity_of, shape)) for shape, count in shapes.items())
        self._work = sympy.Add(*entries)

    def work(self, capacities: Sizes) -> int:
        """The entries of all its padded tensors, which stand for both time and memory."""
        return evaluate(self._work, capacities)

    def capacities_for(self, sizes: Sizes) -> dict[str, int]:
        capacities = dict(sizes)
        for _ in range(_MOST_ROUNDINGS):  # more than one for the likes of `n // 100`
            capacities = {name: round_up(capacities[name]) for name in self.names}
            if all(map(int.__lt__, self.lengths(sizes), self.rooms(capacities))):
                return capacities
        raise CaptureError("one of its sizes does not grow with the batch")

    def is_rehearsed_for(self, capacities: Sizes) -> bool:
        is_compiled = self._options is None or any(c.takes(capacities) for c in self._compiled)
        return self.checks is not None and is_compiled

    def rehearse(self, arguments: Sequence[Tensor], capacities: Sizes) -> None:
        """Runs it and undoes that. Rules can then still refuse, and every kernel gets built."""
        inputs = self._inputs(arguments)
        head_inputs = [inputs[value] for value in self._head_inputs]
        with self._undone():
            frame = self._frame(capacities)
            tensors = inputs | interpret(frame, self._head, inputs, self._handed_on)
            interpret(frame, self._tail, tensors, ())
            self.checks = Checks(self.tape, frame.id_uses, self.device)
            self.conditions, self._faults = frame.conditions, list(frame.faults)
            del frame, tensors
            if self._options is not None:
                shapes = [tuple(map(capacity_of, value.shape)) for value in self._head_inputs]
                examples = [*head_inputs, self.numbers.on_device]
                compiled = Compiled(self._run_head, examples, shapes, capacities, self._options)
                compiled(examples, capacities)  # it tunes its kernels on their first launch
                self._compiled.append(compiled)

    def run(self, arguments: Sequence[Tensor], capacities: Sizes) -> Results:
        inputs = self._inputs(arguments)
        run_head = next((c for c in self._compiled if c.takes(capacities)), self._run_head)
        with torch.no_grad(), torch._C._DisableAutocast():
            found = run_head(
                [*map(inputs.get, self._head_inputs), self.numbers.on_device], capacities
            )
            inputs |= zip(self._handed_on, found, strict=False)
            faults = dict(zip(self._faults, found[len(self._handed_on) :], strict=True))
            return Results(
                interpret(self._frame(capacities), self._tail, inputs, self._wanted), faults
            )

    def _inputs(self, arguments: Sequence[Tensor]) -> dict[Value, Tensor]:
        return self._outside | dict(zip(self.arguments, arguments, strict=True))

    def _frame(self, capacities: Sizes, counts: Tensor | None = None) -> Frame:
        counts = self.numbers.on_device if counts is None else counts
        return Frame(self.tape, self.numbers, counts, capacities)

    def _run_head(self, tensors: Sequence[Any], capacities: Sizes) -> list[Tensor]:
        frame = self._frame(capacities, tensors[-1])
        inputs = dict(zip(self._head_inputs, tensors, strict=False))
        found = interpret(frame, self._head, inputs, self._handed_on)
        return [*found.values(), *frame.faults.values()]

    @contextlib.contextmanager
    def _undone(self) -> Iterator[None]:
        gpus = [self.device] if self.device.type == "cuda" else []
        with torch.no_grad(), torch._C._DisableAutocast(), torch.random.fork_rng(gpus):
            copies = [tensor.clone() for tensor in self.written]
            try:
                yield
            finally:
                for tensor, copy in zip(self.written, copies, strict=True):
                    tensor.copy_(copy)
