"""BatchNorm over the real rows. A small batch on a GPU gets one kernel in the place of twenty."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from edgefuse.cuda_graphs.padding.counted_rows import CountedRows
from edgefuse.cuda_graphs.padding.frame import Padded, Site
from edgefuse.cuda_graphs.padding.rules.reductions import accumulation_dtype, centred, count
from edgefuse.cuda_graphs.padding.rules.table import rule

_BY_CHANNEL = ("weight", "bias", "running_mean", "running_var", "save_mean", "save_invstd")


@rule("native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training")
def _forward(site: Site) -> Any:
    x, dims = _channels(site)
    if not site["training"]:
        return site.run()
    if rows := _for_kernel(site):
        return _launch(rows, "batch_norm", site, _BY_CHANNEL[:4], site["momentum"], site["eps"])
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
    if rows := _for_kernel(site):
        return _launch(
            rows, "batch_norm_backward", site, ("grad_out", "weight", "save_mean", "save_invstd")
        )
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


def _for_kernel(site: Site) -> CountedRows | None:
    rows, grad = site["input"].counted(), site["grad_out"]
    if rows is None or not rows.is_small() or (grad and grad.data.dtype != rows.data.dtype):
        return None
    vectors = [site[name].data for name in _BY_CHANNEL if site[name] is not None]
    return rows if all(v.dtype == torch.float32 and v.is_contiguous() for v in vectors) else None


def _launch(
    rows: CountedRows, kernel: str, site: Site, names: Sequence[str], *numbers: float
) -> list[Tensor]:
    """Either kernel gives rows like the input's, and two numbers for each channel."""
    x = rows.data
    results = [
        x.new_empty(x.shape),
        *(x.new_empty(x.shape[1], dtype=torch.float32) for _ in range(2)),
    ]
    rows.launch(kernel, [*(site[name] and site[name].data for name in names), *results], *numbers)
    return results
