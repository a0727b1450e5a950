"""Norms, losses and other layers that PyTorch runs as one operation."""

import math
from typing import Any

import torch
from torch import Tensor

from edgefuse.cuda_graphs.padding.frame import Padded, Site
from edgefuse.cuda_graphs.padding.rules.reductions import accumulation_dtype
from edgefuse.cuda_graphs.padding.rules.table import rule
from edgefuse.cuda_graphs.padding.sizes import is_symbolic

_NONE, _MEAN, _SUM = range(3)


def _tensors(site: Site) -> dict[str, Padded]:
    return {name: each for name, each in site.arguments.items() if isinstance(each, Padded)}


@rule(
    "native_layer_norm _fused_rms_norm native_group_norm convolution",
    "_thnn_fused_lstm_cell",
)
def _row_wise(site: Site, **replaced: Any) -> Any:
    """Only the leading dimensions, along which it is a batch, may be padded."""
    for each in _tensors(site).values():
        features = len(site["normalized_shape"] or each.shape[1:])
        if each.padded(range(-features, 0)):
            raise site.refusal()
    if site.op._schema.name.startswith("aten::convolution") and site["weight"].padded():
        raise site.refusal()
    if is_symbolic(site["N"]):
        replaced["N"] = site.frame.capacity(site["N"])
    return site.run(**replaced)


@rule(
    "native_layer_norm_backward _fused_rms_norm_backward native_group_norm_backward",
    "convolution_backward _thnn_fused_lstm_cell_backward_impl",
)
def _row_wise_backward(site: Site) -> Any:
    """The weights' gradients are sums over the rows."""
    return _row_wise(site, **{name: each.filled(0) for name, each in _tensors(site).items()})


@rule("glu glu_backward linalg_cross")
def _over_features(site: Site) -> Any:
    if site["self"].padded([site["dim"]]):
        raise site.refusal()
    return site.run()


@rule("nll_loss_forward nll_loss_backward")
def _negative_log_likelihood(site: Site) -> Any:
    """It has its own way to leave rows out, also of the mean."""
    if site["self"].padded([-1]):  # such as a contrastive loss, whose classes are the batch
        target = site["target"]
        ignored = (target.data == site["ignore_index"]) | ~target.mask()
        if site["weight"] is not None or site["ignore_index"] >= 0 or not target.padded():
            raise site.refusal()
        return site.run(target=target.data.masked_fill(ignored, site["ignore_index"]))
    return site.run(target=site["target"].filled(site["ignore_index"]))


def _loss_operands(site: Site) -> dict[str, Tensor]:
    """Cross entropy asserts that these are probabilities."""
    names = ("self", "target") if "binary_cross_entropy" in site.op._schema.name else ()
    return {name: site[name].filled(0) for name in names}


@rule(
    "mse_loss smooth_l1_loss huber_loss soft_margin_loss",
    "binary_cross_entropy binary_cross_entropy_with_logits",
)
def _loss(site: Site) -> Tensor:
    x = site["self"]
    if x.shape != site["target"].shape:
        raise site.refusal()
    terms = site.run(reduction=_NONE, **_loss_operands(site))
    if site["reduction"] == _NONE:
        return terms
    wide = accumulation_dtype(terms.dtype)
    total = torch.where(x.mask(), terms, site.frame.constant(0, terms.dtype)).sum(dtype=wide)
    return total if site["reduction"] == _SUM else total / site.frame.number(math.prod(x.shape))


@rule(
    "mse_loss_backward smooth_l1_loss_backward huber_loss_backward soft_margin_loss_backward",
    "binary_cross_entropy_backward",
)
def _loss_backward(site: Site) -> Tensor:
    if site["reduction"] != _MEAN:
        return site.run(**_loss_operands(site))
    grad = site["grad_output"].data
    share = grad.double() / site.frame.number(math.prod(site["self"].shape))
    return site.run(grad_output=share.to(grad.dtype), reduction=_SUM, **_loss_operands(site))
