"""`F.linear` for the layers that we run, with its large fp32 products on tensor cores."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import Parameter

from edgefuse import context
from edgefuse.compiler.codegen import launch_product
from edgefuse.compiler.codegen.launch_product import product
from edgefuse.graph.cache import is_for_replay
from edgefuse.graph.snapshot import LIBRARY

_TAGS = (torch.Tag.pt2_compliant_tag,)
_EAGER_FACTOR = 8
"""Autograd's Python costs the host more than the launch does, so an eager call must be larger."""


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if runs_on_tensor_cores(x, weight, bias):
        return torch.ops.edgefuse.linear.default(x, weight, bias)
    return F.linear(x, weight, bias)


def runs_on_tensor_cores(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    """A size that changes in a trace does not count, since it would need a guard."""
    work = x.numel() * weight.shape[0] if weight.dim() == 2 else 0
    return (
        statically_known_true(work >= launch_product.LEAST_WORK)
        and x.dtype is torch.float32
        and x.dim() == 2
        and not x.is_nested
        and _has_kernel(x.device)
        and launch_product.fills_tiles(launch_product.TILE, weight.shape[1], weight.shape[0])
        and x.shape[1] == weight.shape[1]
        and (bias is None or bias.shape == weight.shape[:1])
        and all(_is_plain(each, x) for each in (x, weight, bias) if each is not None)
        and _may_replace(x.device, work >= _EAGER_FACTOR * launch_product.LEAST_WORK)
    )


@torch.compiler.assume_constant_result
def _has_kernel(device: torch.device) -> bool:
    return launch_product.has_product_kernel(device)


def _is_plain(tensor: Tensor, like: Tensor) -> bool:
    kind = type(tensor)
    is_known = kind in (Tensor, Parameter) or kind.__module__.startswith("torch._subclasses")
    is_alike = tensor.dtype is like.dtype and tensor.device == like.device
    return is_known and is_alike and tensor.layout is torch.strided


def _may_replace(device: torch.device, pays_in_eager: bool) -> bool:
    """Exporters, transforms and dispatch modes, such as a counter of FLOPs, know PyTorch's own."""
    if torch.is_autocast_enabled(device.type) or context.is_transformed():
        return False
    if context.is_exporting() or context.selection().default not in ("auto", "cuda"):
        return False
    if context.is_tracing():
        return True
    is_observed = context.is_intercepted() or torch.jit.is_tracing()
    return not is_observed and (pays_in_eager or is_for_replay())


class _Product(torch.autograd.Function):
    """`bias + left @ right`."""

    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
        of_left, of_right, _ = ctx.needs_input_grad
        ctx.save_for_backward(left if of_right else None, right if of_left else None)
        ctx.is_transposed = right.stride(0) == 1
        return torch.ops.edgefuse.product.default(left, right, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        def multiply(left: Tensor, right: Tensor) -> Tensor:
            is_plain = context.is_transformed([grad])
            return left.mm(right) if is_plain else _Product.apply(left, right, None)

        (left, right), (of_left, of_right, of_bias) = ctx.saved_tensors, ctx.needs_input_grad
        grad, grad_right = context.with_memory(grad), None
        if of_right and ctx.is_transposed:  # in a weight's own layout, which spares it a copy
            grad_right = multiply(grad.t(), left).t()
        elif of_right:
            grad_right = multiply(left.t(), grad)
        grad_left = multiply(grad, right.t()) if of_left else None
        return grad_left, grad_right, grad.sum(0) if of_bias else None


def _run(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    with torch._C._DisableAutocast():
        return product(left, right, bias)


# A compiled program calls only `product`, which is quicker for having no autograd of its own.
LIBRARY.define("linear(Tensor x, Tensor weight, Tensor? bias) -> Tensor", tags=_TAGS)
LIBRARY.impl(
    "linear",
    lambda x, weight, bias: _Product.apply(x, weight.t(), bias),
    "CompositeImplicitAutograd",
)
LIBRARY.define("product(Tensor left, Tensor right, Tensor? bias) -> Tensor", tags=_TAGS)
LIBRARY.impl("product", _run, "CompositeExplicitAutograd")
torch.library.register_fake(
    "edgefuse::product",
    lambda left, right, bias: left.new_empty(left.shape[0], right.shape[1]),
    lib=LIBRARY,
)
