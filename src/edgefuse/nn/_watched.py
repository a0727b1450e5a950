"""Puts a module's `forward`, or a plain function, under the compiler's recorder.

A module gets a subclass of its own class, of the same name. Unlike a hook or an attribute, that
follows the module into copies and replicas, and leaves its state as it was.
"""

import functools
import warnings
import weakref
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch.utils.weak import WeakIdKeyDictionary
from torch_geometric.nn import MessagePassing

from edgefuse.compiler.trace.deferred import Deferred
from edgefuse.compiler.trace.report import Report
from edgefuse.compiler.trace.watch import aggregated, watch_compiled_graph, watched
from edgefuse.graph import Graph
from edgefuse.nn._patches import plain_sum_or_mean
from edgefuse.nn._scripting import swap_class_while_scripting
from edgefuse.ops.graph_part import GraphPart

__all__ = ["is_watched"]  # see _base.py

REPORTS: Any = WeakIdKeyDictionary()
"""Of the latest eager call of each module and function."""
_expected: Any = WeakIdKeyDictionary()
_widths: Any = WeakIdKeyDictionary()


def is_watched(module: Module) -> bool:
    return "_unwatched_class" in vars(type(module))


def watch_module(module: Module, optimize: bool) -> None:
    kind: Any = type(module)
    if is_watched(module):
        kind, optimize = kind._unwatched_class, optimize or kind._optimizes
    module.__class__ = _watched_class(kind, optimize)


def watch_function(function: Callable[..., Any], optimize: bool) -> Callable[..., Any]:
    def accelerated(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            watch_compiled_graph()
            return function(*args, **kwargs)
        return call_watched(wrapper, function, args, kwargs, optimize)

    wrapper = functools.update_wrapper(_with_own_code(accelerated), function)
    return wrapper


def call_watched(
    owner: Any,
    function: Callable[..., Any],
    args: Any,
    kwargs: Any,
    optimize: bool,
    width: Callable[[], int] | None = None,
) -> Any:
    report = REPORTS[owner] = Report()
    result = watched(function, args, kwargs, report, optimize, width)
    if _expected and owner in _expected:
        _check_expectation(owner)
    return result


def call_fused(owner: Any, function: Callable[..., Any], *args: Any) -> Any:
    """For our own layers, in eager and in compiled code."""
    if torch.compiler.is_dynamo_compiling():
        watch_compiled_graph()
        return function(*args)
    return call_watched(owner, function, args, {}, getattr(owner, "_optimizes", False))


def expect_fusion(owners: list[Any]) -> None:
    """Warns once all of them have been called, if none has fused anything."""
    group = [weakref.ref(owner) for owner in owners]
    for owner in owners:
        _expected[owner] = group


def _check_expectation(called: Any) -> None:
    owners = [owner for ref in _expected[called] if (owner := ref()) is not None]
    reports = [REPORTS.get(owner) for owner in owners]
    is_fused = any(report and report.is_fused for report in reports)
    if is_fused or (all(reports) and not any(report.is_open for report in reports)):
        for owner in owners:
            _expected.pop(owner, None)
        if not is_fused:
            why = next((report for report in reports if report.obstacles), reports[0])
            warn_of_no_fusion(str(why).removeprefix("PyG: "))


def warn_of_no_fusion(why: str) -> None:
    warnings.warn(f"edgefuse.accelerate has fused nothing: {why}", stacklevel=3)


def _widest_message(module: Module) -> int:
    """A guess from its weights: the longest side of a matrix, or one whole matrix of a stack."""
    if (width := _widths.get(module)) is None:
        shapes = [
            each.shape for each in (*module.parameters(), *module.buffers()) if not is_lazy(each)
        ]
        sides = [max(shape[0], shape[1:].numel()) for shape in shapes if len(shape) > 1]
        width = max(sides, default=0)
        if not any(map(is_lazy, module.parameters())):
            _widths[module] = width
    return width


def _with_own_code(function: Any) -> FunctionType:
    """Dynamo counts recompilations for each code object."""
    code, defaults = function.__code__.replace(), function.__defaults__
    return FunctionType(code, function.__globals__, None, defaults, function.__closure__)


@functools.cache
def _watched_class(original: Any, optimize: bool) -> Any:
    def forward(self: Module, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            watch_compiled_graph()
            return original.forward(self, *args, **kwargs)
        width = functools.partial(_widest_message, self)
        return call_watched(self, original.forward, (self, *args), kwargs, optimize, width)

    def reduce(self: Module, protocol: int) -> tuple[Any, ...]:
        return _new, (original, optimize), self.__getstate__()

    def prepare_scriptable(self: Any) -> Module:
        swap_class_while_scripting(self, original)
        return (
            self.__prepare_scriptable__() if hasattr(original, "__prepare_scriptable__") else self
        )

    namespace: dict[str, Any] = {
        **{name: getattr(original, name) for name in ("__module__", "__qualname__", "__doc__")},
        "forward": functools.update_wrapper(_with_own_code(forward), original.forward),
        "__reduce_ex__": reduce,
        "__prepare_scriptable__": prepare_scriptable,
        "_unwatched_class": original,
        "_optimizes": optimize,
    }
    if issubclass(original, MessagePassing):
        namespace |= _message_passing_methods(original)
    return type(original)(original.__name__, (original,), namespace)


def _message_passing_methods(original: Any) -> dict[str, Any]:
    def set_jittable_templates(self: MessagePassing, raise_on_error: bool = False) -> None:
        # PyG generates `propagate` for the class. Both classes must share it; see FusedLayer.
        twin = object.__new__(original)
        vars(twin).update(vars(self))
        twin._set_jittable_templates(raise_on_error)

    def check_input(self: MessagePassing, *args: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # `forward` may have broken the graph before
            watch_compiled_graph()
        if isinstance(args[0], Graph):
            raise _graph_error(original.__name__, args[0])
        return original._check_input(self, *args)

    def aggregate(
        self: MessagePassing, inputs: Any, index: Any, ptr: Any = None, dim_size: Any = None
    ) -> Any:
        if torch.compiler.is_dynamo_compiling():
            if dim_size is None and ptr is None:
                # PyG would break the graph for this, and resume in a frame that is not watched.
                dim_size = int(index.max()) + 1 if index.numel() else 0
                watch_compiled_graph()
        elif (
            type(inputs) is Deferred
            and ptr is None
            and type(dim_size) is int
            and original.aggregate is MessagePassing.aggregate
            and (reduce := plain_sum_or_mean(self.aggr_module))
            and (out := aggregated(inputs, index, self.node_dim, dim_size, reduce)) is not None
        ):
            return out
        return original.aggregate(self, inputs, index, ptr, dim_size)

    methods: dict[str, Any] = {
        "_set_jittable_templates": set_jittable_templates,
        "_check_input": check_input,
    }
    if original.aggregate is MessagePassing.aggregate:
        methods["aggregate"] = functools.wraps(original.aggregate)(_with_own_code(aggregate))
    return methods


def _graph_error(layer: str, graph: Graph) -> TypeError:
    # A part's own edges would give a result, but without the rows of the other ranks.
    remedy = "" if isinstance(graph, GraphPart) else ". Pass torch.stack(graph.endpoints())"
    return TypeError(
        f"{layer} takes an edge_index; a {type(graph).__name__} is for edgefuse's operations and "
        f"the layers of edgefuse.nn{remedy}"
    )


def _new(original: Any, optimize: bool) -> Module:
    """Pickles name this function."""
    return object.__new__(_watched_class(original, optimize))
