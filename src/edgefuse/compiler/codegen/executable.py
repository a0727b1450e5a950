"""A scheduled program: kernels and PyTorch calls in order, each buffer freed after its last use."""

import functools
import hashlib
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from operator import methodcaller

import torch
from torch import Tensor

from edgefuse.compiler import interpreter, ir
from edgefuse.compiler.codegen.chains import Chip
from edgefuse.compiler.codegen.launch import LAUNCHERS, Launcher
from edgefuse.compiler.codegen.launch_chain import ChainLauncher
from edgefuse.compiler.codegen.schedule import schedule
from edgefuse.compiler.codegen.work import Buffer, Call, Chain, Pass, Step, read_by
from edgefuse.compiler.interpreter import Arguments
from edgefuse.compiler.ir import Node
from edgefuse.native import BuildError
from edgefuse.native.loader import PARALLEL_BUILDS

_MAKE_MEMORY = (*ir.PRODUCTS, "total", "fold", "join")
Launchers = dict[Step, Launcher | ChainLauncher]


class Executable:
    """`results` are lowered nodes. Each comes back in new memory, as [rows, size] or [size]."""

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
        launchers = self.launchers(arguments.graphs[0].device)
        if launchers is None:
            return self.interpret(arguments)
        memory = {}
        for buffer in self._inputs:
            tensor, shape = arguments.inputs[buffer.node.attr[0]], arguments.shape(buffer.node)
            memory[buffer] = tensor if tensor.shape == shape else tensor.reshape(shape)
        for step, finished in zip(self.steps, self._last_uses, strict=True):
            if isinstance(step, Call):
                memory[step.result] = self._call(
                    step, [memory[b] for b in step.operands], arguments
                )
            else:
                launchers[step](arguments, memory)
            for buffer in finished:
                del memory[buffer]
        return [memory[result] for result in self.results]

    def _call(self, call: Call, operands: list[Tensor], arguments: Arguments) -> Tensor:
        node: Node = call.result.node
        if call.matrix:
            source, shape = operands[1].contiguous(), (node.attr.inner, node.attr.columns)
            first = source.storage_offset() + call.matrix.offset
            operands = [operands[0], source.as_strided(shape, call.matrix.strides, first)]
        if not call.is_copy:
            if node.op not in ir.PRODUCTS:
                operands = [each.to(self.real) for each in operands]
            return interpreter.operation(node, operands, arguments, self.real).to(call.result.dtype)
        is_only_owner = node.op in _MAKE_MEMORY and sum(r.node is node for r in self.results) == 1
        return operands[0].to(
            call.result.dtype, copy=not is_only_owner, memory_format=torch.contiguous_format
        )
