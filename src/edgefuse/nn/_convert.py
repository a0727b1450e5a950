"""Converting a model in place, and reporting what runs where."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch.nn import Module
from torch_geometric import nn as pyg
from torch_geometric.nn import Aggregation, MessagePassing

from edgefuse.nn import _hgt  # noqa: F401  (it adds its layer to REPLACEMENTS)
from edgefuse.nn._base import REPLACEMENTS, FusedLayer
from edgefuse.nn._heterogeneous import HeteroConv
from edgefuse.nn._relational import HeteroLinear
from edgefuse.nn._scan import scatters
from edgefuse.nn._to_hetero import is_from_to_hetero, share_relations
from edgefuse.nn._watched import (
    REPORTS,
    expect_fusion,
    is_watched,
    warn_of_no_fusion,
    watch_function,
    watch_module,
)

Model = TypeVar("Model", bound=Callable[..., Any])
_PLAIN_REPLACEMENTS: Any = {pyg.HeteroConv: HeteroConv, pyg.HeteroLinear: HeteroLinear}
_NOT_CALLED = "PyG: not called yet"
_ONLY_COMPILED = "unknown: a compiled call leaves no report, so call the uncompiled model once"


def accelerate(model: Model, *, optimize: bool = False) -> Model:
    """Fuses the message passing in `model`, in place, and returns `model`.

    Twelve of PyG's layers become edgefuse's, and so do its [typed layers](layers.md#typed-graphs).
    Any other layer that gathers and scatters is fused by [the compiler](compiler.md). Layers keep
    their parameter objects, hooks and `state_dict` keys, so an optimizer or a checkpoint made
    earlier still works. `fusion_report` says what was fused. Given a plain function, it returns a
    fused one.

    With `optimize`, the layers call `Graph.optimize` on each graph when they first meet it. That is
    for a graph that stays the same from step to step.

    >>> from torch_geometric.nn import GraphSAGE
    >>> model = ef.accelerate(GraphSAGE(16, 32, num_layers=2))
    >>> ef.nn.fusion_report(model)
    {'convs.0': 'fused', 'convs.1': 'fused'}
    """
    if not isinstance(model, Module):
        if isinstance(model, type):
            raise TypeError(f"model is a class; pass an instance, as in {model.__name__}(...)")
        if not callable(model):
            raise TypeError(
                f"model must be a torch.nn.Module or a function, got {type(model).__name__}"
            )
        function: Any = watch_function(model, optimize)
        expect_fusion([function])
        return function
    for module in model.modules():
        # Exact classes only: a subclass may compute something else.
        if type(module) in REPLACEMENTS:
            module.__class__ = REPLACEMENTS[type(module)]
            module._take_state_from_pyg()  # type: ignore[operator]
        elif type(module) in _PLAIN_REPLACEMENTS:
            module.__class__ = _PLAIN_REPLACEMENTS[type(module)]
        if optimize and isinstance(module, FusedLayer):
            module._optimizes = True
    for module in filter(is_from_to_hetero, model.modules()):
        share_relations(module)
    watched = [module for module in model.modules() if _needs_the_compiler(module)]
    for module in watched:
        watch_module(module, optimize)
    if not any(isinstance(module, FusedLayer | HeteroLinear) for module in model.modules()):
        if watched:
            expect_fusion(watched)
        else:
            warn_of_no_fusion(f"{type(model).__name__} has no layer that passes messages")
    return model


def _needs_the_compiler(module: Module) -> bool:
    if isinstance(module, MessagePassing):
        return not isinstance(module, FusedLayer)
    # A module may do the gathers for the aggregations and plain layers within it.
    return _can_be_watched(module) and _reaches_a_scatter(module)


def _can_be_watched(module: Module) -> bool:
    """Not PyTorch's modules, nor PyG's norms and aggregations, which start from a plain tensor."""
    is_library = type(module).__module__.startswith(
        ("torch.", "torch_geometric.nn.norm", "edgefuse.")
    )
    has_forward = type(module).forward is not Module.forward
    return has_forward and not is_library and not isinstance(module, Aggregation)


def _reaches_a_scatter(module: Module) -> bool:
    if isinstance(module, MessagePassing):
        return False
    if isinstance(module, Aggregation) or (_can_be_watched(module) and scatters(module)):
        return True
    return any(map(_reaches_a_scatter, module.children()))


def fusion_report(model: Callable[..., Any]) -> dict[str, str]:
    """Maps the name of each message-passing layer in `model` to what happens to it.

    That is "fused", "fused, except for <operation> at <line>" or "PyG: <reason>".
    It comes from the layer's class, from its settings or from its latest eager call.
    """
    if not isinstance(model, Module):
        if not hasattr(model, "__wrapped__"):
            raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
        return {"": str(REPORTS.get(model, _NOT_CALLED))}
    report = {}
    for name, module in model.named_modules():
        if isinstance(module, FusedLayer):
            report[name] = _state_of(module)
        elif isinstance(module, MessagePassing) or (
            _can_be_watched(module) and _scatters_itself(module)
        ):
            before = _ONLY_COMPILED if "_orig_mod" in name.split(".") else _NOT_CALLED
            if not is_watched(module):
                before = "PyG: not converted; call edgefuse.accelerate"
            report[name] = str(REPORTS.get(module, before))
    return report


def _scatters_itself(module: Module) -> bool:
    return scatters(module) or any(isinstance(child, Aggregation) for child in module.children())


def _state_of(layer: FusedLayer) -> str:
    if reason := layer._why_layer_unfused():
        report = REPORTS.get(layer) if layer._compiler_takes(reason) else None
        return str(report) if report and report.is_fused else f"PyG: {reason}"
    return f"PyG: in the latest call, {layer._last_fallback}" if layer._last_fallback else "fused"
