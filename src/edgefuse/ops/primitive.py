"""Turns the description of a kernel into a registered operator and an autograd function.

Traced programs call the operator, which takes the graph as its ids, key and sizes. Eager code skips
it: what a call needs is decided once for a signature and kept on the graph, because on small graphs
the host's time is all of the time.
"""

from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter, is_not
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from edgefuse import context
from edgefuse.backends import KernelBackend, get_backend
from edgefuse.backends.registry import RECORDS
from edgefuse.context import current_stream, is_intercepted, is_transformed, with_memory
from edgefuse.graph import Graph
from edgefuse.graph.snapshot import LIBRARY, TAGS, prepared_store
from edgefuse.graph.store import EdgeStore
from edgefuse.native.kernels import Kernel
from edgefuse.native.loader import translated

_GRAPH_SCHEMA = (
    "Tensor edge_index, Tensor? graph_key, SymInt num_src, SymInt num_dst, bool reversed, "
    "bool loops, str backend"
)
_GRAPH_OPERANDS = 7
_UNBOUND: Any = object()
_describe = attrgetter("shape", "dtype", "device", "layout")
_is_given = partial(is_not, None)

Gradients = Sequence[Tensor | None]
Decision = TypeVar("Decision", bound=tuple[Any, ...])


def decide_once(
    decide: Callable[..., Decision],
    graph: Graph,
    tensors: tuple[Any, ...],
    options: tuple[Any, ...],
) -> Decision:
    """`decide(graph, tensors, *options)` checks a call, and gives its backend and whatever else."""
    if type(graph) is not Graph or graph._store.traced or is_intercepted():
        return decide(graph, tensors, *options)
    try:
        shapes = (*map(type, tensors), *map(_describe, filter(_is_given, tensors)))
        key = (decide, graph._is_reversed, graph._loops, options, context.selection(), shapes)
        decision = graph._store.bound.get(key)
    except (AttributeError, TypeError):  # an argument of a wrong type, which `decide` names
        return decide(graph, tensors, *options)
    if decision is None:
        decision = decide(graph, tensors, *options)
        graph._store.keep_bound(key, decision)
    for record in RECORDS:
        record.add(decision[0].name)
    return decision


class Backward(NamedTuple):
    """What a backward pass is given."""

    backend: KernelBackend
    graph: Graph
    saved: Sequence[Any]
    options: Sequence[Any]
    wanted: Sequence[bool]
    """For each differentiable argument, whether its gradient is needed."""
    is_transformed: bool
    """The gradients are batched or dual, which no kernel takes."""


class Primitive:
    """A subclass is one kernel. Its single instance is called as `(backend, graph, *args)`, with
    the kernel's inputs and then its options, which must be hashable."""

    kernel: Kernel
    num_differentiable = 0
    """How many leading inputs can have a gradient."""

    def run(self, backend: KernelBackend, graph: Graph, *args: Any) -> Any:
        """Calls the backend's method, for a call that the backend does not bind."""
        return getattr(backend, self.kernel.name)(graph, *args)

    def save(self, args: Sequence[Any], result: Any, wanted: Sequence[bool]) -> Gradients:
        """The tensors that `backward` needs."""
        return ()

    def backward(self, step: Backward, *grads: Any) -> Gradients:
        """The gradients of the differentiable inputs. Unused results have None for `grads`."""
        raise NotImplementedError

    def __init__(self) -> None:
        self._num_inputs = len(self.kernel.inputs)
        self._features = list(self.kernel.inputs).index(self.kernel.features)
        self._operator = self._register()
        # `apply` without its Python wrapper, which serves `torch.func` alone.
        self._apply = super(torch.autograd.Function, self._autograd_function()).apply  # type: ignore[misc]

    def __call__(self, backend: KernelBackend, graph: Graph, *args: Any) -> Any:
        store = graph._store
        if store.traced or is_intercepted():
            return self._operator(store.edge_index, store.key, *graph._view(), backend.name, *args)
        if torch.is_grad_enabled() and torch._C._any_requires_grad(
            *args[: self.num_differentiable]
        ):
            return self._apply(backend, graph, args[self._num_inputs :], *args[: self._num_inputs])
        return self._launch(backend, graph, args[: self._num_inputs], args[self._num_inputs :])

    def _launch(
        self, backend: KernelBackend, graph: Graph, inputs: Sequence[Any], options: tuple[Any, ...]
    ) -> Any:
        features, store = inputs[self._features], graph._store
        key = (
            *(self, backend, graph._is_reversed, graph._loops, options),
            *(features.shape, features.dtype, current_stream(store.device), context.generation),
        )
        bound = store.bound.get(key, _UNBOUND)
        if bound is _UNBOUND:
            bound = backend.bind(self.kernel, graph, features, options)
            store.keep_bound(key, bound)
        if bound is None:
            return self.run(backend, graph, *inputs, *options)
        try:
            return bound(*inputs)
        except RuntimeError as error:
            raise translated(error) from None

    def _autograd_function(self) -> type[torch.autograd.Function]:
        def forward(
            ctx: Any, backend: KernelBackend, graph: Graph, options: Any, *inputs: Any
        ) -> Any:
            result = self._launch(backend, graph, inputs, options)
            wanted = ctx.needs_input_grad[3 : 3 + self.num_differentiable]
            ctx.call = backend, graph, options, wanted
            ctx.set_materialize_grads(False)
            ctx.save_for_backward(*self.save(inputs + options, result, wanted))
            return result

        def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
            return None, None, None, *self._gradients(ctx.call, ctx.saved_tensors, grads)

        members = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        return type(type(self).__name__.lstrip("_"), (torch.autograd.Function,), members)

    def _gradients(
        self, call: tuple[Any, ...], saved: Sequence[Any], grads: Sequence[Any]
    ) -> list[Tensor | None]:
        """One for each input."""
        backend, graph, options, wanted = call
        result: list[Any] = [None] * self._num_inputs
        if given := list(filter(_is_given, grads)):
            if any(map(Tensor._is_zerotensor, given)):
                grads = [None if each is None else with_memory(each) for each in grads]
            step = Backward(backend, graph, saved, options, wanted, is_transformed(given))
            result[: self.num_differentiable] = self.backward(step, *grads)
        return result

    def _register(self) -> Callable[..., Any]:
        kernel, count = self.kernel, _GRAPH_OPERANDS + self._num_inputs

        def run(*operands: Any) -> Any:
            ids, key, num_src, num_dst, is_reversed, loops, name = operands[:_GRAPH_OPERANDS]
            for record in RECORDS:
                record.add(name)
            graph = Graph(prepared_store(ids, key, num_src, num_dst), is_reversed, loops)
            inputs = operands[_GRAPH_OPERANDS:count]
            backend: Any = get_backend(name)
            return self._launch(backend, graph, inputs, _frozen(operands[count:]))

        def fake(*operands: Any) -> Any:
            graph = _traced(*operands[: _GRAPH_OPERANDS - 1])
            return _empty_results(kernel, graph, operands[_GRAPH_OPERANDS:])

        def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
            ids, key, *ctx.view, name = inputs[:_GRAPH_OPERANDS]
            args = inputs[_GRAPH_OPERANDS:]
            wanted = [x is not None and x.requires_grad for x in args[: self.num_differentiable]]
            ctx.backend, ctx.call = get_backend(name), (_frozen(inputs[count:]), wanted)
            ctx.set_materialize_grads(False)
            ctx.save_for_backward(ids, key, *self.save(args, output, wanted))

        def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
            ids, key, *saved = ctx.saved_tensors
            graph = _traced(ids, key, *ctx.view)
            found = self._gradients((ctx.backend, graph, *ctx.call), saved, grads)
            return *[None] * _GRAPH_OPERANDS, *found, *[None] * len(kernel.options)

        LIBRARY.define(_schema(kernel), tags=TAGS)
        LIBRARY.impl(kernel.name, run, "CompositeExplicitAutograd")
        qualified = f"edgefuse::{kernel.name}"
        torch.library.register_fake(qualified, fake, lib=LIBRARY)
        if self.num_differentiable:
            torch.library.register_autograd(
                qualified, backward, setup_context=setup_context, lib=LIBRARY
            )
        return getattr(torch.ops.edgefuse, kernel.name).default


def _schema(kernel: Kernel) -> str:
    inputs = [f"Tensor{'?' * array.optional} {name}" for name, array in kernel.inputs.items()]
    options = [f"{kind} {name}" for name, kind in kernel.options.items()]
    results = ["Tensor" if each.when is None else "Tensor?" for each in kernel.results.values()]
    arguments = ", ".join([_GRAPH_SCHEMA, *inputs, *options])
    return f"{kernel.name}({arguments}) -> ({', '.join(results)})"


def _empty_results(kernel: Kernel, graph: Graph, args: Sequence[Any]) -> Any:
    given = dict(zip([*kernel.inputs, *kernel.options], args, strict=True))
    features = given[kernel.features]
    heads = features.shape[1:-1]
    rows = {"features": features.shape[1:], "heads": heads, "statistics": (*heads, 2)}
    results: list[Tensor | None] = []
    for (array, _), wanted in zip(
        kernel.results.values(), kernel.wanted_results(given), strict=True
    ):
        if not wanted:
            results.append(None)
        elif isinstance(array, str):
            results.append(given[array].new_empty(given[array].shape))
        else:
            dtype = features.dtype if array.dtype == "features" else getattr(torch, array.dtype)
            shape = (getattr(graph, array.rows), *rows[array.row])
            results.append(features.new_empty(shape, dtype=dtype))
    return tuple(results) if len(results) > 1 else results[0]


def _frozen(options: Sequence[Any]) -> tuple[Any, ...]:
    return tuple([tuple(each) if isinstance(each, list) else each for each in options])


def _traced(
    ids: Tensor, key: Tensor | None, num_src: int, num_dst: int, is_reversed: bool, loops: bool
) -> Graph:
    return Graph(EdgeStore(ids, num_src, num_dst, key, traced=True), is_reversed, loops)
