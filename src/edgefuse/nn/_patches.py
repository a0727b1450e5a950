"""Notices that a user has replaced some of the PyG code that a fused call would not run."""

import sys
from collections.abc import Iterable
from types import FunctionType
from typing import Any

import torch
from torch.nn.modules import module as torch_module
from torch_geometric.nn import MessagePassing, aggr

GENERATED = ("propagate", "edge_updater")
"""PyG writes these for each class, when it builds the first layer of it."""
GLOBAL_HOOKS = (
    *(torch_module._global_forward_pre_hooks, torch_module._global_forward_hooks),
    *(torch_module._global_backward_pre_hooks, torch_module._global_backward_hooks),
)


class StockCode:
    """Some attributes of classes and modules, each of which should be PyG's own function."""

    def __init__(self, places: Iterable[tuple[Any, str, Any]]) -> None:
        """Each place is an owner, a name, and where that name has PyG's own function."""
        self.owners, self.names, sources = zip(*places, strict=True)
        self._originals = tuple(map(original, sources, self.names))
        self.passed: list[Any] = []
        """What they last were when none was replaced. Comparing with it is the quick check."""

    def replaced(self) -> str | None:
        """The name of one that is not."""
        found = []
        for owner, name, stock in zip(self.owners, self.names, self._originals, strict=True):
            function = getattr(owner, name)
            if not (is_pygs(function) if stock is None else function is stock):
                return name
            found.append(function)
        if not torch.compiler.is_dynamo_compiling():
            self.passed = found
        return None


def helpers_of(layer: type) -> list[tuple[Any, str]]:
    """The functions that a PyG layer's module has imported for its edges."""
    module = sys.modules[layer.__module__]
    names = ("gcn_norm", "softmax", "spmm", "add_self_loops", "remove_self_loops")
    names_for_gcn = ("add_remaining_self_loops", "scatter")
    return [(module, name) for name in (*names, *names_for_gcn) if hasattr(module, name)]


def is_pygs(function: Any) -> bool:
    return isinstance(function, FunctionType) and _is_written_by_pyg(function)


def _is_written_by_pyg(function: FunctionType) -> bool:
    # Not `__module__`, which `functools.wraps` copies.
    module = function.__globals__.get("__name__", "")
    is_generated = module.endswith(GENERATED) and f"{module}_" in function.__code__.co_filename
    return is_generated or module.startswith("torch_geometric.")


# `torch.compiler.assume_constant_result`, without its slow import of the compiler.
_is_written_by_pyg._dynamo_marked_constant = True  # type: ignore[attr-defined]


def original(owner: Any, name: str) -> Any:
    """None if it is still to be written, or was replaced before edgefuse was imported."""
    function = getattr(owner, name)
    return function if name not in GENERATED and is_pygs(function) else None


def is_unobserved(module: torch.nn.Module) -> bool:
    """Whether a call of it would run no hook of its own and no patch."""
    forward = module._forward_pre_hooks or module._forward_hooks or "forward" in vars(module)
    return not (forward or module._backward_pre_hooks or module._backward_hooks)


_SUM_AND_MEAN = {aggr.SumAggregation: "sum", aggr.MeanAggregation: "mean"}
_SUM_AND_MEAN_CODE = StockCode(
    (owner, name, owner)
    for owner, name in (
        *((kind, name) for kind in _SUM_AND_MEAN for name in ("__call__", "forward", "reduce")),
        (MessagePassing, "aggregate"),
        (aggr.base, "scatter"),
    )
)


def plain_sum_or_mean(aggregation: Any) -> str | None:
    """Which of the two it is, if a call of it would run no hook and no patch."""
    reduce = _SUM_AND_MEAN.get(type(aggregation))
    if reduce is None or _SUM_AND_MEAN_CODE.replaced() or any(GLOBAL_HOOKS):
        return None
    own = vars(aggregation)
    is_patched = "reduce" in own or "_compiled_call_impl" in own
    return reduce if is_unobserved(aggregation) and not is_patched else None
