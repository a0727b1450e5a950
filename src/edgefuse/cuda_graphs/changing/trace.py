"""One trace of a step, and when it holds."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FunctionType
from typing import Any

import sympy
import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from edgefuse.compiler.trace.ids import storage_of
from edgefuse.cuda_graphs.batch import Batch, flatten
from edgefuse.cuda_graphs.changing.counters import Counter, TracedCounters
from edgefuse.cuda_graphs.changing.effects import Effects
from edgefuse.cuda_graphs.errors import CaptureError, NewStateError, explain
from edgefuse.cuda_graphs.optimizers import LearningRates
from edgefuse.cuda_graphs.padding.inductor import options_of
from edgefuse.cuda_graphs.padding.program import Program
from edgefuse.cuda_graphs.padding.sizes import Sizes, formula, names_in
from edgefuse.cuda_graphs.padding.symbolic_builtins import keeping_sizes_symbolic
from edgefuse.cuda_graphs.padding.tape import Tape, flat
from edgefuse.cuda_graphs.padding.tracer import Tracer, symbol_of
from edgefuse.cuda_graphs.pattern import Pattern, sizes_of, stand_ins
from edgefuse.cuda_graphs.state.process import no_host_random, survey_of
from edgefuse.cuda_graphs.state.reach import Reference, is_users_function, without_other_threads
from edgefuse.cuda_graphs.state.survey import Survey
from edgefuse.graph.capture import Addresses

_TINY = "a size of 0 or 1"


class Conditions:
    """On the sizes, each with the line that made it."""

    def __init__(self, lines: dict[Any, str]) -> None:
        self._lines, self._evaluate = list(lines.values()), formula(*lines)

    def broken(self, sizes: Sizes) -> str | None:
        try:
            found = self._evaluate(sizes)
        except ArithmeticError:  # only where an earlier one is broken
            return self._lines[0]
        return None if all(found) else self._lines[list(map(bool, found)).index(False)]


class Trace:
    """Making one runs the step's Python, and leaves every tensor as it was."""

    def __init__(
        self,
        step: Callable[..., Any],
        batch: Batch,
        pattern: Pattern,
        optimizers: Sequence[Optimizer],
        counters: Sequence[Counter],
        device: torch.device,
    ) -> None:
        self.pattern, self.rates = pattern, LearningRates(optimizers, device)
        tracer = Tracer(device)
        given, lengths = sizes_of(batch), pattern.lengths(batch)
        varying = sorted({k for k in pattern.leaders if pattern.constants[k] is None})
        symbols = {k: tracer.symbol(given[k], is_size=k in lengths) for k in varying}
        sizes = [symbols.get(k, size) for k, size in zip(pattern.leaders, given, strict=True)]
        leaves = stand_ins(pattern, batch, sizes, tracer.argument)
        fakes = {k: leaf for k, leaf in enumerate(leaves) if isinstance(leaf, FakeTensor)}
        self.places = list(fakes)
        """Of the leaves that are copied into buffers."""
        arguments = {place: tracer.value_of(fake) for place, fake in fakes.items()}

        kept = [pattern.same[k] for k in batch.innermost() if k in pattern.same]
        survey = survey_of(step, kept, optimizers, device.type == "cpu")
        functions = [each for each in survey.objects if type(each) is FunctionType]

        self.counters = TracedCounters(counters, tracer)

        def call() -> Any:
            with (
                keeping_sizes_symbolic(filter(is_users_function, functions)),
                self.counters.as_symbols(),
                tracer.tracing(),
            ):
                args, kwargs = batch.rebuilt(leaves)
                return step(*args, **kwargs)

        try:
            outputs, assignments = self._run(call, tracer, survey)
        finally:
            self.counters.rewind()
        padded = [symbols[k] for k in varying if k in lengths]
        lines = {sympy.Ge(symbol_of(n), 2, evaluate=False): _TINY for n in padded} | tracer.finish()
        _refuse_if_tied(padded, lines)

        trained = {k: fake for k, fake in fakes.items() if batch.leaves[k].requires_grad}
        self.effects = Effects(tracer, outputs, assignments, arguments, trained)
        self.program = Program(
            tracer.tape,
            list(arguments.values()),
            self.effects.values,
            device,
            options_of(functions),
        )
        self._names = {k: symbol_of(symbol).name for k, symbol in symbols.items()}
        numbers = (n for call in tracer.tape.calls for n in flat(call.as_traced.values()))
        self.counters.finish(tracer, names_in(*lines, *numbers, *self.effects.numbers))
        known = {*self._names.values(), *self.counters.sizes()}
        self.on_arguments = Conditions({g: v for g, v in lines.items() if names_in(g) <= known})
        self._on_reads = {g: v for g, v in lines.items() if not names_in(g) <= known}
        self.on_reads = Conditions(self._on_reads)
        self.latest_sizes: Sizes = tracer.sizes

    def named(self, sizes: Sequence[int]) -> dict[str, int]:
        return {name: sizes[k] for k, name in self._names.items()} | self.counters.sizes()

    def note_rehearsal(self) -> None:
        self.on_reads = Conditions(self._on_reads | self.program.conditions)

    def load_state(self) -> None:
        """Brings to the program what may have been replaced since its last run."""
        self._gradients.load()
        self.rates.upload()
        for reference, buffer in self._carried:
            buffer.copy_(reference.current().detach())

    def _run(
        self, call: Callable[[], Any], tracer: Tracer, survey: Survey
    ) -> tuple[Batch, list[tuple[Reference, Any]]]:
        if any(issubclass(type(each), DistributedDataParallel) for each in survey.objects):
            raise CaptureError("DistributedDataParallel cannot be traced")
        failure: Exception | None = None
        try:
            with self.rates.in_use(), no_host_random():
                outputs = flatten(call())
            for leaf in outputs.leaves:  # a tensor that it only returns is guarded too
                if isinstance(leaf, Tensor):
                    tracer.value_of(leaf)
            self._carried = list(_carried_state(tracer.tape, survey))
            touched = Addresses([])
            touched.add(tracer.tape.outside.values())
            self.guards = survey.guards(touched, [reference for reference, _ in self._carried])
            self._gradients = survey.gradients(touched)
        except Exception as error:
            failure = error
        finally:
            assignments, where = survey.undo(), survey.remove_traced()
        for reference in without_other_threads(survey.changed_constants()):
            if type(reference.value) is float:  # no symbol stands for it
                reference.assign(reference.value)
                where = reference.name
        if where:
            raise NewStateError(where) from failure
        if failure := failure or tracer.refusal:
            raise explain(failure) from failure
        return outputs, assignments


def _carried_state(tape: Tape, survey: Survey) -> Iterator[tuple[Reference, Tensor]]:
    """Tensors that the step reads and then replaces, as PyG's `InstanceNorm` does its statistics.

    The tape gets a buffer in the place of each.
    """
    buffers = {id(each._buffers) for each in survey.objects if issubclass(type(each), Module)}
    for reference, new in survey.assignments():
        old = reference.value
        if (
            type(old) is not Tensor
            or type(new) is not FakeTensor
            or isinstance(reference.parent, Tensor)
        ):
            continue
        # A later backward pass may need the history of a recurrent state, but not of a buffer.
        if id(reference.holder) in buffers or not (old.requires_grad or new.requires_grad):
            values = [v for v, each in tape.outside.items() if storage_of(each) == storage_of(old)]
            is_only_read = len(values) == 1 and not values[0].memory.writers
            if is_only_read and tape.outside[values[0]] is old and survey.is_sole_way_to(old):
                buffer = tape.outside[values[0]] = old.detach().clone()
                yield reference, buffer


def _refuse_if_tied(lengths: Iterable[torch.SymInt], lines: dict[Any, str]) -> None:
    """A length that Python has used as a plain number holds for this one batch only."""
    for length in lengths:
        if length.node.expr.is_number:
            ties = (
                v for g, v in lines.items() if isinstance(g, sympy.Eq) and g.has(symbol_of(length))
            )
            line = next(ties, "the step")
            raise CaptureError(
                f"{line} needs a size that changes as a plain number, as a loop does"
            )
