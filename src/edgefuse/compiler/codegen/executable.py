"""A scheduled program: kernels and PyTorch calls in order, each buffer freed after its last use."""

import contextlib
import functools
import hashlib
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from operator import methodcaller
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.profiler import record_function

from edgefuse import context
from edgefuse.compiler import interpreter, ir
from edgefuse.compiler.codegen.binding import Setup
from edgefuse.compiler.codegen.chains import Chip
from edgefuse.compiler.codegen.launch import LAUNCHERS, Launcher
from edgefuse.compiler.codegen.launch_call import CallLauncher
from edgefuse.compiler.codegen.launch_chain import ChainLauncher
from edgefuse.compiler.codegen.schedule import schedule
from edgefuse.compiler.codegen.work import Buffer, Call, Chain, Pass, Step, matrices_of, read_by
from edgefuse.compiler.interpreter import Arguments
from edgefuse.compiler.ir import Node
from edgefuse.native import BuildError
from edgefuse.native.loader import PARALLEL_BUILDS

Launchers = dict[Step, Launcher | ChainLauncher]


class _Prepared(NamedTuple):
    """All that a run works out from its graphs."""

    inputs: list[tuple[Buffer, int, tuple[int, ...], bool]]
    """Each with its slot, its shape, and whether any shape of that size will do."""
    steps: list[tuple[Callable[..., None], Any, list[Buffer]]]
    """What runs each, with its setup, and the buffers that it is the last to read."""


class Executable:
    """`results` are lowered nodes. Each comes back in new memory, as [rows, size] or [size]."""

    label: str | None = None
    """The name of its spans in a profile. Without one it has none."""

    def __init__(
        self, results: Sequence[Buffer], real: torch.dtype, chip: Chip | None = None
    ) -> None:
        self.results, self.real, self.chip = list(results), real, chip
        nodes = ir.ordered(result.node for result in results)
        self._inputs = [Buffer(node, node.attr[1]) for node in nodes if node.op == "input"]
        self.input_slots = sorted(
            {node.attr[0] for node in nodes if node.op in ("input", "dropout")}
        )
        self._launchers: dict[torch.device, Launchers | None] = {}

    @property
    def table_inputs(self) -> list[Node]:
        return [each.node for each in self._inputs if each.node.kind is ir.Kind.TABLE]

    @functools.cached_property
    def steps(self) -> list[Step]:
        return schedule(self.results, self.real, self.chip)

    @functools.cached_property
    def name(self) -> str:
        """The same in every process, since `torch.compile` keeps it in its cache on disk."""
        roots = [result.node for result in self.results]
        spans = [node.span for node in ir.ordered(roots)]
        text = repr(
            (
                ir.describe(roots),
                spans,
                [result[1:] for result in self.results],
                self.real,
                self.chip,
            )
        )
        return hashlib.sha256(text.encode()).hexdigest()[:32]

    @functools.cached_property
    def _last_uses(self) -> list[list[Buffer]]:
        last = {}
        for place, step in enumerate(self.steps):
            for buffer in read_by(step):
                if buffer not in self.results:
                    last[buffer] = place
        return [[b for b in last if last[b] == place] for place in range(len(self.steps))]

    @functools.cached_property
    def _calls(self) -> dict[Step, CallLauncher]:
        calls = [step for step in self.steps if isinstance(step, Call)]
        return {call: CallLauncher(call, self.real, self.results) for call in calls}

    @functools.cached_property
    def _only_matrices(self) -> set[Buffer]:
        """The buffers that are read only as the memory of a matrix."""
        reads = Counter(buffer for step in self.steps for buffer in read_by(step))
        matrices = Counter(matrix.source for step in self.steps for matrix in matrices_of(step))
        return {buffer for buffer, count in matrices.items() if count == reads[buffer]}

    def parts(self) -> list[tuple["Executable", bool]]:
        """What it runs in turn, and whether each runs once for every block of edges."""
        return [(self, False)]

    def kernels(self, device: torch.device) -> Launchers:
        """Not built yet."""
        kind, found = LAUNCHERS[device.type], Launchers()
        for step in self.steps:
            if isinstance(step, Pass):
                found[step] = kind(step, self.real, device)
            elif isinstance(step, Chain) and self.chip:
                found[step] = ChainLauncher(step, self.chip, device)
        return found

    def launchers(self, device: torch.device) -> Launchers | None:
        """None if the kernels cannot be built."""
        if device not in self._launchers:
            launchers = self.kernels(device)
            try:
                with ThreadPoolExecutor(PARALLEL_BUILDS) as pool:
                    list(pool.map(methodcaller("build"), launchers.values()))
                self._launchers[device] = launchers
            except BuildError as error:
                warnings.warn(f"a fused layer runs in plain PyTorch: {error}", stacklevel=1)
                self._launchers[device] = None
        return self._launchers[device]

    def interpret(self, arguments: Arguments) -> list[Tensor]:
        values = interpreter.evaluate([each.node for each in self.results], arguments, self.real)
        return [
            value.to(result.dtype, copy=True, memory_format=torch.contiguous_format)
            for value, result in zip(values, self.results, strict=True)
        ]

    def run(self, arguments: Arguments) -> list[Tensor]:
        if self.label is None and not torch._C._is_any_autocast_enabled():
            return self._run(arguments)
        span = record_function(self.label) if self.label else contextlib.nullcontext()
        with span, torch._C._DisableAutocast():
            return self._run(arguments)

    def _run(self, arguments: Arguments) -> list[Tensor]:
        if (launchers := self.launchers(arguments.graphs[0].device)) is None:
            return self.interpret(arguments)
        prepared, memory = self._prepared(arguments, launchers), {}
        for buffer, slot, shape, is_only_memory in prepared.inputs:
            tensor = arguments.inputs[slot]
            is_ready = tensor.numel() == shape[0] if is_only_memory else tensor.shape == shape
            memory[buffer] = tensor if is_ready else tensor.reshape(shape)
        for run, setup, finished in prepared.steps:
            run(setup, arguments, memory)
            for buffer in finished:
                del memory[buffer]
        return [memory[result] for result in self.results]

    def _prepared(self, arguments: Arguments, launchers: Launchers) -> _Prepared:
        """If all graphs are views of one store, which never changes, that keeps it."""
        store = arguments.graphs[0]._store
        views = [graph._is_reversed for graph in arguments.graphs if graph._store is store]
        if len(views) < len(arguments.graphs):
            return self._prepare(arguments, launchers)
        key = (self, context.current_stream(store.device), context.generation, *views)
        if (prepared := store.bound.get(key)) is None:
            prepared = self._prepare(arguments, launchers)
            if not any(isinstance(setup, Setup) and setup.held for _, setup, _ in prepared.steps):
                store.keep_bound(key, prepared)
        return prepared

    def _prepare(self, arguments: Arguments, launchers: Launchers) -> _Prepared:
        inputs = [
            (each, each.node.attr[0], arguments.shape(each.node), each in self._only_matrices)
            for each in self._inputs
        ]
        in_order = [launchers.get(step) or self._calls[step] for step in self.steps]
        steps = [
            (launcher.run, launcher.set_up(arguments), finished)
            for launcher, finished in zip(in_order, self._last_uses, strict=True)
        ]
        return _Prepared(inputs, steps)
