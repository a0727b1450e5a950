"""The linear maps around an aggregation, arranged to make few passes over the node features."""

import torch
from torch import Tensor
from torch.nn import Module

from edgefuse.compiler.linear import linear, runs_on_tensor_cores
from edgefuse.context import is_intercepted
from edgefuse.nn._base import plain_parameters
from edgefuse.nn._propagation import Propagation


def project(module: Module, x: Tensor) -> Tensor:
    """`module(x)`, for a linear map."""
    parameters = plain_parameters(module)
    return module(x) if parameters is None else linear(x, *parameters[0])


def transform_neighbors(
    propagation: Propagation,
    x: Tensor,
    module: Module,
    x_root: Tensor | None = None,
    root: Module | None = None,
) -> Tensor:
    """`module(propagation(x)) + root(x_root)`, or the first term alone without a root."""
    if root is None or x_root is None:
        parameters = plain_parameters(module)
        if parameters is None or not _narrows(propagation, parameters[0][0], False):
            return project(module, propagation(x))
        ((weight, bias),) = parameters
        narrow = linear(x, weight)
        out = propagation(narrow)
        return (out if bias is None else out + bias).to(narrow.dtype)

    parameters = plain_parameters(module, root)
    if parameters is None or parameters[1][1] is not None or not x.dim() == x_root.dim() == 2:
        return project(module, propagation(x)) + project(root, x_root)
    (weight, bias), (root_weight, _) = parameters
    is_watched = is_intercepted()
    if _narrows(propagation, weight, x_root is x):
        out, gathered = linear(x_root, root_weight, bias), propagation(linear(x, weight))
        return out + gathered.to(out.dtype) if is_watched else out.add_(gathered)
    out = linear(propagation(x), weight, bias)
    # Autocast does not reach in-place operations.
    is_mixed = not out.dtype == x_root.dtype == root_weight.dtype
    if is_watched or is_mixed or runs_on_tensor_cores(x_root, root_weight):
        return out + linear(x_root, root_weight)
    return out.addmm_(x_root, root_weight.t())


def _narrows(propagation: Propagation, weight: Tensor, is_root: bool) -> bool:
    """Whether it is exact, and less work, to apply `weight` ahead of the aggregation.

    Every row must count anyway, as a root or by its self-loop: a NaN in a row that no edge reads
    would otherwise reach the weight's gradient.
    """
    return (
        weight.shape[0] < weight.shape[1]
        and propagation.is_linear
        and (is_root or propagation.has_loops)
    )


def is_autocast(x: Tensor) -> bool:
    return torch.is_autocast_enabled("cuda" if x.is_cuda else "cpu")
