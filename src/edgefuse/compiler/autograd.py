"""Runs a program as one node of PyTorch's autograd, and as one operator of a traced graph."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from edgefuse.compiler.codegen.executable import Executable
from edgefuse.compiler.interpreter import Arguments
from edgefuse.compiler.program import Program
from edgefuse.context import is_intercepted, is_transformed, with_memory
from edgefuse.graph import Graph
from edgefuse.graph.snapshot import LIBRARY, TAGS, prepared_store
from edgefuse.graph.store import EdgeStore

Gradients = list[Tensor | None]


class Invocation(NamedTuple):
    program: Program
    graphs: Sequence[Graph]
    scalars: Sequence[float]
    shapes: Sequence[Any]
    """Of the outputs."""
    axes: Sequence[int]
    """The dimension of the rows: of each input, and then of each output."""
    detour: Callable[[Sequence[Tensor | None]], Gradients | None] | None = None
    """Asked first in the backward pass. If it has an answer, that is the gradient."""


def apply(call: Invocation, *inputs: Tensor | None) -> Sequence[Tensor]:
    """Inputs beyond the program's get a gradient only from the `detour`."""
    if any(call.program.trained):
        return _Fused.apply(call, *inputs)
    with torch.no_grad():
        return _outputs(call, _run(call.program.forward, call, inputs[: len(call.program.inputs)]))


def differentiate(
    call: Invocation,
    inputs: Sequence[Tensor | None],
    shapes: Sequence[Any],
    cotangents: Sequence[Tensor | None],
) -> Gradients:
    """The gradient from the inputs alone, which autograd can differentiate again."""
    everything = [*inputs, *cotangents]
    is_plain = is_transformed([each for each in cotangents if each is not None])
    records = torch.is_grad_enabled() and not is_plain
    trained = tuple(records and each is not None and each.requires_grad for each in everything)
    program, slots = call.program.gradient(tuple(g is not None for g in cotangents), trained)
    axes = [*call.axes, *(call.axes[slot] for slot in slots)]
    inner = Invocation(program, call.graphs, call.scalars, [shapes[slot] for slot in slots], axes)
    if is_plain:
        arguments = Arguments(call.graphs, _rows_first(everything, call.axes), call.scalars)
        found = list(_outputs(inner, program.interpret(arguments), Tensor.reshape))
    else:
        found = list(apply(inner, *everything)) if slots else []
    return _by_slot(slots, found, len(inputs))


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Invocation, *inputs: Tensor | None) -> tuple[Tensor, ...]:
        program = call.program
        results = _run(program.forward, call, inputs[: len(program.inputs)])
        ctx.call, ctx.shapes = call, [None if each is None else each.shape for each in inputs]
        ctx.set_materialize_grads(False)
        saved_inputs = map(inputs.__getitem__, program.saved_inputs)
        ctx.save_for_backward(*saved_inputs, *results[len(call.shapes) :])
        outputs = _outputs(call, results)
        if program.constant_outputs:
            ctx.mark_non_differentiable(*(outputs[k] for k in program.constant_outputs))
        return outputs

    @staticmethod
    def backward(ctx: Any, *arrived: Tensor | None) -> tuple[Tensor | None, ...]:
        call, shapes, program = ctx.call, ctx.shapes, ctx.call.program
        cotangents = [
            None if g is None or k in program.constant_outputs else with_memory(g)
            for k, g in enumerate(arrived)
        ]
        if call.detour and (found := call.detour(cotangents)) is not None:
            return (None, *found)
        saved, count = ctx.saved_tensors, len(program.saved_inputs)
        inputs = _by_slot(program.saved_inputs, saved[:count], len(program.inputs))
        if torch.is_grad_enabled() or is_transformed([g for g in cotangents if g is not None]):
            found = differentiate(call, inputs, shapes, cotangents)
            return (None, *found, *[None] * (len(shapes) - len(found)))
        given = tuple([g is not None for g in cotangents])
        executable, slots = program.backward(given)
        results = _run(executable, call, [*inputs, *cotangents, *saved[count:]]) if slots else []
        gradients: Gradients = [None] * len(shapes)
        for slot, result in zip(slots, results, strict=True):
            gradients[slot] = _shaped(result, shapes[slot], call.axes[slot], Tensor.view)
        for slot, k in program.passed_on(given).items():
            cotangent: Any = cotangents[k]
            axis = call.axes[len(inputs) + k]
            result = cotangent.movedim(axis, 0) if axis else cotangent
            gradients[slot] = _shaped(result, shapes[slot], call.axes[slot], Tensor.reshape)
        return (None, *gradients)


def _by_slot(slots: Sequence[int], values: Sequence[Tensor], count: int) -> Gradients:
    placed: Gradients = [None] * count
    for slot, value in zip(slots, values, strict=True):
        placed[slot] = value
    return placed


def _outputs(
    call: Invocation,
    results: Sequence[Tensor],
    reshape: Any = torch.ops.aten._unsafe_view.default,  # autograd forbids writes to views
) -> tuple[Tensor, ...]:
    axes = call.axes[len(call.program.inputs) :]
    return tuple(map(_shaped, results, call.shapes, axes, itertools.repeat(reshape)))


def _shaped(result: Tensor, shape: Sequence[Any], axis: int, reshape: Any) -> Tensor:
    if not axis:
        is_ready = result._base is None and not is_intercepted() and result.shape == shape
        return result if is_ready else reshape(result, shape)
    rows_first = result.reshape(shape[axis], *shape[:axis], *shape[axis + 1 :])
    return rows_first.movedim(0, axis).clone(memory_format=torch.contiguous_format)


def _rows_first(tensors: Sequence[Tensor | None], axes: Sequence[int]) -> list[Tensor | None]:
    moved = list(tensors)
    for slot, (tensor, axis) in enumerate(zip(tensors, axes, strict=False)):
        if axis and tensor is not None:
            moved[slot] = tensor.movedim(axis, 0)
    return moved


def _run(executable: Executable, call: Invocation, inputs: Sequence[Tensor | None]) -> list[Tensor]:
    if any(call.axes):
        inputs = _rows_first(inputs, call.axes)
    if not (is_intercepted() or call.graphs[0]._store.traced):
        return executable.run(Arguments(call.graphs, inputs, call.scalars))
    stores = [graph._store.with_key() for graph in call.graphs]
    return torch.ops.edgefuse.edge_program.default(
        register(executable),
        [store.edge_index for store in stores],
        [store.key for store in stores],
        [size for store in stores for size in (store.num_src, store.num_dst)],
        [int(graph._is_reversed) for graph in call.graphs],
        [inputs[slot] for slot in executable.input_slots],
        list(call.scalars),
    )


_executables: dict[str, Executable] = {}
executable_named = _executables.__getitem__


def register(executable: Executable) -> str:
    """Returns the name by which the operator finds it."""
    return _executables.setdefault(executable.name, executable).name


def _arguments(store_of: Callable[..., EdgeStore], name: str, *lists: Any) -> Arguments:
    ids, keys, sizes, reversals, tensors, scalars = lists
    stores = map(store_of, ids, keys, sizes[::2], sizes[1::2])
    slots = _executables[name].input_slots
    inputs = _by_slot(slots, tensors, max(slots, default=-1) + 1)
    return Arguments(list(map(Graph, stores, map(bool, reversals))), inputs, scalars)


def _edge_program(name: str, *lists: Any) -> list[Tensor]:
    return _executables[name].run(_arguments(prepared_store, name, *lists))


def _fake_edge_program(name: str, *lists: Any) -> list[Tensor]:
    arguments = _arguments(
        lambda ids, key, *sizes: EdgeStore(ids, sizes[0], sizes[1], traced=True), name, *lists
    )
    results = _executables[name].results
    return [lists[0][0].new_empty(arguments.shape(each.node), dtype=each.dtype) for each in results]


LIBRARY.define(
    "edge_program(str name, Tensor[] ids, Tensor[] keys, SymInt[] sizes, int[] reversals, "
    "Tensor[] inputs, float[] scalars) -> Tensor[]",
    tags=TAGS,
)
LIBRARY.impl("edge_program", _edge_program, "CompositeExplicitAutograd")
torch.library.register_fake("edgefuse::edge_program", _fake_edge_program, lib=LIBRARY)
