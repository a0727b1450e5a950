"""BatchNorm over the real rows. A small batch on a GPU gets one kernel in the place of twenty."""

import functools
import struct
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from edgefuse.context import is_tracing
from edgefuse.cuda_graphs.padding.frame import Padded, Site
from edgefuse.cuda_graphs.padding.rules.reductions import accumulation_dtype, centred, count
from edgefuse.cuda_graphs.padding.rules.table import rule
from edgefuse.native import BuildError, nvrtc
from edgefuse.resources import resource_dir

_FORMATS = {torch.float32: "float", torch.bfloat16: "BFloat16Bits", torch.float16: "Float16Bits"}
_BY_CHANNEL = ("weight", "bias", "running_mean", "running_var", "save_mean", "save_invstd")
_MOST_ROWS = 2**14
"""For the kernel, whose blocks split only the channels."""
_CHANNELS, _THREADS = 8, 1024


@rule("native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training")
def _forward(site: Site) -> Any:
    x, dims = _channels(site)
    if not site["training"]:
        return site.run()
    if kernel := _kernel(site, "edgefuse_batch_norm"):
        return kernel(_BY_CHANNEL[:4], site["momentum"], site["eps"])
    mean, differences = centred(x, dims)
    mean, variance = mean.flatten(), differences.square().sum(dims) / count(x, dims)
    inverse_std = (variance + site["eps"]).rsqrt()
    if site["running_mean"] is not None:
        size = count(x, dims).double()
        for name, new in (("running_mean", mean), ("running_var", variance * (size / (size - 1)))):
            site[name].data.lerp_(new.to(site[name].data.dtype), site["momentum"])
    out = differences * x.along(1, _scale(site, inverse_std))
    return out if site["bias"] is None else out + x.along(1, site["bias"].data), mean, inverse_std


@rule("native_batch_norm_backward")
def _backward(site: Site) -> Any:
    x, dims = _channels(site)
    if not site["train"]:
        return site.run(grad_out=site["grad_out"].filled(0), input=x.filled(0))
    if kernel := _kernel(site, "edgefuse_batch_norm_backward"):
        return kernel(("grad_out", "weight", "save_mean", "save_invstd"))
    wide, inverse_std = accumulation_dtype(x.data.dtype), site["save_invstd"].data
    normal = (x.data - x.along(1, site["save_mean"].data)) * x.along(1, inverse_std)
    normal = torch.where(x.mask(), normal, site.frame.constant(0, wide))
    grad = site["grad_out"].filled(0).to(wide)
    of_bias, of_weight = grad.sum(dims), (grad * normal).sum(dims)
    means = torch.addcmul(x.along(1, of_bias), normal, x.along(1, of_weight)) / count(x, dims)
    return (grad - means) * x.along(1, _scale(site, inverse_std)), of_weight, of_bias


def _channels(site: Site) -> tuple[Padded, list[int]]:
    """The input, and the dimensions of one channel's entries."""
    x = site["input"]
    if x.padded([1]):
        raise site.refusal()
    return x, [0, *range(2, len(x.shape))]


def _scale(site: Site, inverse_std: Tensor) -> Tensor:
    return inverse_std if site["weight"] is None else inverse_std * site["weight"].data


def _kernel(site: Site, name: str) -> Callable[..., tuple[Tensor, ...]] | None:
    """A function of the names of its operands and of its numbers. Inductor fuses its own."""
    x = site["input"].data
    if is_tracing() or not (x.is_cuda and x.dim() == 2 and len(x) <= _MOST_ROWS and x.numel()):
        return None
    vectors = [site[each].data for each in _BY_CHANNEL if site[each] is not None]
    are_plain = all(each.dtype == torch.float32 and each.is_contiguous() for each in vectors)
    is_alike = site["grad_out"] is None or site["grad_out"].data.dtype == x.dtype
    if not (are_plain and is_alike and (launch := _load(x.dtype, x.device))):
        return None

    def run(names: tuple[str, ...], *numbers: float) -> tuple[Tensor, ...]:
        rows, width = x.contiguous(), x.shape[1]
        operands = [site[each] and site[each].data.contiguous() for each in names]
        results = (torch.empty_like(rows), *(x.new_empty(width, dtype=torch.float32) for _ in "ab"))
        matrix = (rows.data_ptr(), count(site["input"], [0]).data_ptr(), width)
        addresses = [0 if each is None else each.data_ptr() for each in (*operands, *results)]
        packed = struct.pack(f"10q{len(numbers)}f", *matrix, *addresses, *numbers)
        launch(name, (-(-width // _CHANNELS), 1), _THREADS, packed)
        return results

    return run


def source_for(dtype: torch.dtype) -> str:
    text = (resource_dir("csrc") / "padding" / "batch_norm.cuh").read_text("utf-8")
    return f"#define STORED {_FORMATS[dtype]}\n{text}"


@functools.cache
def _load(dtype: torch.dtype, device: torch.device) -> Callable[..., None] | None:
    try:
        return nvrtc.load(source_for(dtype), device) if dtype in _FORMATS else None
    except (BuildError, ImportError):  # PyTorch's operations then do the same
        return None
