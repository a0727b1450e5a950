"""Operations in which no entry meets another, and those that make tensors."""

from typing import Any

import torch
from torch import Tensor

from edgefuse.cuda_graphs.padding.frame import Padded, Site
from edgefuse.cuda_graphs.padding.rules.table import POINTWISE, rule
from edgefuse.cuda_graphs.padding.sizes import is_symbolic

aten = torch.ops.aten
_HALVES = (torch.float16, torch.bfloat16)


@rule(
    POINTWISE,
    "_to_copy clone copy fill zero masked_fill where lerp rsub prims::convert_element_type",
    "empty_like zeros_like ones_like rand_like randn_like randint_like",
    "native_dropout native_dropout_backward uniform normal_ exponential",
    "relu elu celu gelu silu mish softplus softshrink hardshrink hardtanh hardswish hardsigmoid",
    "leaky_relu threshold log_sigmoid_forward _prelu_kernel isinf isnan eq ne lt le gt ge",
    "elu_backward gelu_backward silu_backward mish_backward softplus_backward hardtanh_backward",
    "leaky_relu_backward hardswish_backward hardsigmoid_backward log_sigmoid_backward",
    "softshrink_backward hardshrink_backward _prelu_kernel_backward",
)
def _elementwise(site: Site, **replaced: Tensor) -> Any:
    numbers = {k: site.frame.number(v) for k, v in site.arguments.items() if is_symbolic(v)}
    if not numbers:
        return site.run(**replaced)
    # The number is now a tensor, which PyTorch would round to half precision first.
    operands = {
        name: each.data.float() if each.data.dtype in _HALVES else each.data
        for name, each in site.arguments.items()
        if isinstance(each, Padded)
    }
    name = site.op._schema.name.partition("::")[2].removesuffix("_")
    if name in ("clamp", "where"):  # they take tensors for all their numbers, or for none
        fixed = {k: v for k, v in site.arguments.items() if isinstance(v, int | float)}
        numbers |= {k: site.frame.constant(v, torch.float64) for k, v in fixed.items()}
    given = site.arguments | operands | replaced | numbers
    if name == "fill":  # this and `masked_fill` would read the number back
        found = given["value"].expand(site.capacities()).clone()
    elif name == "masked_fill":
        found = torch.where(given["mask"], given["value"], given["self"])
    else:
        declared = [each.name for each in site.op._schema.arguments if not each.kwarg_only]
        positional = [given.pop(each) for each in declared if each in given]
        found = getattr(aten, name)(*positional, **given)
    return site["self"].data.copy_(found) if site.call.written else found.to(site.result.dtype)


@rule("div floor_divide remainder fmod")
def _divide(site: Site) -> Any:
    """On the CPU, an integer zero in the padding would raise."""
    divisor = site["other"]
    if isinstance(divisor, Padded) and not site.result.dtype.is_floating_point:
        return _elementwise(site, other=divisor.filled(1))
    return _elementwise(site)


@rule("bernoulli")
def _bernoulli(site: Site) -> Any:
    """It asserts that a probability is one."""
    name = "self" if site["p"] is None else "p"
    return (
        site.run(**{name: site[name].filled(0)}) if isinstance(site[name], Padded) else site.run()
    )


@rule("_assert_async")
def _assertion(site: Site) -> Any:
    return site.run(self=site["self"].filled(True))


@rule("empty zeros ones rand randn randint new_empty new_zeros new_ones")
def _new(site: Site) -> Any:
    if is_symbolic(site["high"]) or is_symbolic(site["low"]):
        low, span = site["low"] or 0, site["high"] - (site["low"] or 0)
        draws = torch.randint(2**62, site.capacities(), device=site.frame.device)
        return draws % site.frame.number(span) + site.frame.number(low)
    return site.run(size=site.capacities())


@rule("empty_strided new_empty_strided empty_permuted")
def _new_with_strides(site: Site) -> Tensor:
    return torch.empty(site.capacities(), dtype=site.result.dtype, device=site.frame.device)


@rule("full new_full full_like scalar_tensor")
def _full(site: Site) -> Tensor:
    value = site.frame.number(site["s"] if site["fill_value"] is None else site["fill_value"])
    result = _new_with_strides(site)
    return result.copy_(value) if isinstance(value, Tensor) else result.fill_(value)


@rule("arange")
def _arange(site: Site) -> Tensor:
    start, step = site["start"] or 0, 1 if site["step"] is None else site["step"]
    found = site.frame.positions(site.result.shape[0]).clone()
    if not site.result.dtype.is_floating_point and step == 1 and start == 0:
        return found
    found = found.double() if site.result.dtype.is_floating_point else found
    return found * site.frame.number(step) + site.frame.number(start)


@rule("eye")
def _eye(site: Site) -> Tensor:
    return torch.eye(*site.capacities(), dtype=site.result.dtype, device=site.frame.device)


@rule("tril triu")
def _by_position(site: Site) -> Any:
    return site.run()
