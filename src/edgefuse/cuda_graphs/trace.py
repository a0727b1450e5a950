"""One trace of a step: when it holds, and how its results get back to Python."""

from collections.abc import Callable, Iterable, Sequence
from types import FunctionType
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from edgefuse.cuda_graphs.batch import Batch, flatten
from edgefuse.cuda_graphs.errors import CaptureError, NewStateError, explain
from edgefuse.cuda_graphs.guards import TRACED, Survey, holds_traced
from edgefuse.cuda_graphs.optimizers import LearningRates
from edgefuse.cuda_graphs.padding.inductor import options_of
from edgefuse.cuda_graphs.padding.program import Program
from edgefuse.cuda_graphs.padding.sizes import Sizes, evaluate, formula, names_in
from edgefuse.cuda_graphs.padding.symbolic_builtins import keeping_sizes_symbolic
from edgefuse.cuda_graphs.padding.tape import Value
from edgefuse.cuda_graphs.padding.tracer import Tracer, symbol_of
from edgefuse.cuda_graphs.pattern import Pattern, Withheld, sizes_of, stand_ins
from edgefuse.cuda_graphs.reach import Reference, is_users_function
from edgefuse.cuda_graphs.recording import no_host_random, survey_of
from edgefuse.graph import Graph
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
        device: torch.device,
    ) -> None:
        self.pattern, self.rates = pattern, LearningRates(optimizers, device)
        tracer = Tracer(device)
        given, lengths = sizes_of(batch), pattern.lengths(batch)
        varying = sorted({k for k in pattern.leaders if pattern.constants[k] is None})
        symbols = {k: tracer.symbol(given[k], is_size=k in lengths) for k in varying}
        sizes = [symbols.get(k, size) for k, size in zip(pattern.leaders, given, strict=True)]
        leaves = stand_ins(pattern, batch, sizes, tracer.argument)
        self.places = [k for k, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
        self.places = [k for k in self.places if k not in pattern.same]
        """Of the leaves that are copied into buffers."""
        arguments = [tracer.value_of(leaves[k]) for k in self.places]

        kept = [pattern.same[k] for k in batch.innermost() if k in pattern.same]
        survey = survey_of(step, kept, optimizers, device.type == "cpu")
        functions = [each for each in survey.objects if type(each) is FunctionType]
        outputs, assignments = self._run(step, batch, leaves, tracer, survey, functions)
        padded = [symbols[k] for k in varying if k in lengths]
        lines = {sympy.Ge(symbol_of(n), 2, evaluate=False): _TINY for n in padded} | tracer.finish()
        _refuse_if_tied(padded, lines)

        def on_tape(item: Any) -> Any:
            return tracer.value_of(item) if isinstance(item, Tensor) else tracer.expression(item)

        self._outputs = outputs
        self._results = list(map(on_tape, outputs.leaves))
        self._assignments: list[tuple[Reference, Any]] = []
        self.new_gradients: dict[Value, Tensor] = {}
        """Outside the recordings' shared memory, since they outlast the next replay."""
        for reference, value in assignments:
            if isinstance(value, TRACED) and isinstance(reference.parent, Tensor):
                buffer = torch.empty_like(reference.parent, dtype=value.dtype)
                value = self.new_gradients.setdefault(on_tape(value), buffer)
            self._assignments.append(
                (reference, on_tape(value) if isinstance(value, TRACED) else value)
            )
        trained = [k for k in self.places if batch.leaves[k].requires_grad]
        self._gradients = {
            k: on_tape(leaves[k].grad) for k in trained if leaves[k].grad is not None
        }
        self._edited = {
            k: v for k, v in zip(self.places, arguments, strict=True) if v.memory.writers
        }

        returned = [*self._results, *(value for _, value in self._assignments)]
        returned += [*self._gradients.values(), *self._edited.values()]
        self.returned = [each for each in returned if isinstance(each, Value)]
        wanted = [*self.returned, *self.new_gradients]
        self.program = Program(tracer.tape, arguments, wanted, device, options_of(functions))

        self._names = {k: symbol_of(symbol).name for k, symbol in symbols.items()}
        known = set(self._names.values())
        self.on_arguments = Conditions({g: v for g, v in lines.items() if names_in(g) <= known})
        self._on_reads = {g: v for g, v in lines.items() if not names_in(g) <= known}
        self.on_reads = Conditions(self._on_reads)
        self.latest_sizes: Sizes = {**self.named(given), **tracer.read_values}

    def named(self, sizes: Sequence[int]) -> dict[str, int]:
        return {name: sizes[k] for k, name in self._names.items()}

    def note_rehearsal(self) -> None:
        self.on_reads = Conditions(self._on_reads | self.program.conditions)

    def deliver(self, batch: Batch, tensors: dict[Value, Tensor], sizes: Sizes) -> Any:
        """After a replay: does in Python what the step would, and returns its outputs."""

        def real(item: Any) -> Any:
            if type(item) is not Value:
                return evaluate(item, sizes)
            return trimmed(tensors[item], item, sizes).clone()

        for place, value in self._edited.items():
            batch.leaves[place].detach().copy_(trimmed(tensors[value], value, sizes))
        for place, value in self._gradients.items():
            batch.leaves[place].grad = real(value)
        for reference, value in self._assignments:
            reference.assign(value if isinstance(value, Tensor) else real(value))
        # Autograd must know that the weights changed, or an older graph would use them unawares.
        torch.autograd.graph.increment_version(self.program.written)
        return self._outputs.rebuilt(list(map(real, self._results)))

    def _run(
        self,
        step: Callable[..., Any],
        batch: Batch,
        leaves: list[Any],
        tracer: Tracer,
        survey: Survey,
        functions: list[FunctionType],
    ) -> tuple[Batch, list[tuple[Reference, Any]]]:
        if any(issubclass(type(each), DistributedDataParallel) for each in survey.objects):
            raise CaptureError("DistributedDataParallel cannot be traced")
        failure: Exception | None = None
        try:
            with (
                self.rates.in_use(),
                no_host_random(),
                keeping_sizes_symbolic(filter(is_users_function, functions)),
                tracer.tracing(),
            ):
                args, kwargs = batch.rebuilt(leaves)
                outputs = flatten(step(*args, **kwargs))
            for leaf in outputs.leaves:  # a tensor that it only returns is guarded too
                if isinstance(leaf, Tensor):
                    tracer.value_of(leaf)
            touched = Addresses([])
            touched.add(tracer.tape.outside.values())
            self.guards, self.old_gradients = survey.guards(touched), survey.gradients(touched)
        except Exception as error:
            failure = error
        finally:
            assignments, where = survey.undo(), survey.remove_traced()
        if where:
            raise NewStateError(where) from failure
        if failure := failure or tracer.refusal:
            raise explain(failure) from failure
        inner = [outputs.leaves[k] for k in outputs.innermost()]
        for leaf in (*inner, *(leaf for leaf in outputs.leaves if type(leaf) is Graph)):
            if type(leaf) in (Graph, Withheld) or (
                not isinstance(leaf, TRACED) and holds_traced(leaf)
            ):
                raise CaptureError(f"it returns a {type(leaf).__name__}; return tensors instead")
        return outputs, assignments


def trimmed(tensor: Tensor, value: Value, sizes: Sizes) -> Tensor:
    """A view of its real entries."""
    for dim in value.padded_dims:
        tensor = tensor.narrow(dim, 0, evaluate(value.shape[dim], sizes))
    return tensor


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
