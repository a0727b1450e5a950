"""Operations in which entries meet: the padding is filled with what changes nothing."""

import math
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import Tensor

from edgefuse.cuda_graphs.padding.frame import Padded, Site
from edgefuse.cuda_graphs.padding.rules.table import rule
from edgefuse.cuda_graphs.padding.sizes import plain

aten = torch.ops.aten


def reduced_dims(site: Site) -> Sequence[int]:
    dims = site["dim"]
    return [dims] if isinstance(dims, int) else dims or range(len(site["self"].shape))


def count(x: Padded, dims: Sequence[int]) -> Any:
    """Of the real entries that one result comes from."""
    return x.frame.number(math.prod(x.shape[dim] for dim in dims))


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _extreme(x: Padded, is_highest: bool) -> Any:
    dtype = x.data.dtype
    if dtype == torch.bool:
        return is_highest
    if dtype.is_floating_point:
        return math.inf if is_highest else -math.inf
    return torch.iinfo(dtype).max if is_highest else torch.iinfo(dtype).min


def _with(site: Site, fill: Any) -> Any:
    return site.run(self=site["self"].filled(fill, reduced_dims(site)))


rule("nansum any count_nonzero")(lambda site: _with(site, 0))
rule("prod all")(lambda site: _with(site, 1))
rule("logsumexp _softmax _log_softmax")(lambda site: _with(site, -math.inf))
# Real entries come first, and depend on none after them.
rule("cumsum cumprod cummax cummin logcumsumexp")(Site.run)


@rule("sum")
def _sum(site: Site) -> Tensor:
    rows = site["self"].counted()
    if rows and rows.is_small() and list(reduced_dims(site)) == [0] and site["dtype"] is None:
        return rows.sum().view(site.result.shape)  # as for a bias's gradient
    return _with(site, 0)


@rule("amin argmin min.dim min.default amax argmax max.dim max.default")
def _extremum(site: Site) -> Any:
    x, name = site["self"], site.op._schema.name
    if "arg" in name and site["dim"] is None and x.padded(range(1, len(x.shape))):
        raise site.refusal()  # its position would count the padding
    return _with(site, _extreme(x, is_highest="min" in name))


@rule("_softmax_backward_data _log_softmax_backward_data")
def _softmax_backward(site: Site) -> Any:
    dims = [site["dim"]]
    return site.run(**{name: site[name].filled(0, dims) for name in ("grad_output", "output")})


@rule("mean")
def _mean(site: Site) -> Tensor:
    x, dims = site["self"], reduced_dims(site)
    if not x.padded(dims):
        return site.run()
    wide = accumulation_dtype(site.result.dtype)
    return x.filled(0, dims).sum(list(dims), bool(site["keepdim"]), dtype=wide) / count(x, dims)


def centred(x: Padded, dims: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The mean, with its dimensions kept, and the differences from it, with zeros as padding."""
    wide = accumulation_dtype(x.data.dtype)
    mean = x.filled(0, dims).sum(list(dims), True, dtype=wide) / count(x, dims)
    return mean, torch.where(x.mask(dims), x.data - mean, x.frame.constant(0, wide))


@rule("var.correction std.correction var_mean.correction std_mean.correction")
def _variance(site: Site) -> Any:
    x, dims, name = site["self"], reduced_dims(site), site.op._schema.name
    if not x.padded(dims):
        return site.run()
    mean, differences = centred(x, dims)
    correction = 1 if site["correction"] is None else site["correction"]
    freedom = sympy.Max(math.prod(x.shape[dim] for dim in dims) - correction, 0)
    found = differences.square().sum(list(dims), site["keepdim"]) / x.frame.number(plain(freedom))
    found = found.sqrt() if "std" in name else found
    return (found, mean.view(found.shape)) if name.endswith("mean") else found


@rule("linalg_vector_norm")
def _norm(site: Site) -> Any:
    return _with(site, 0 if site["ord"] >= 0 else math.inf)


@rule("sort")
def _sort(site: Site) -> Any:
    x, dim, is_descending = site["self"], site["dim"], site["descending"]
    if not x.padded([dim]):
        return site.run()
    is_last_nan = x.data.is_floating_point() and not is_descending
    last = math.nan if is_last_nan else _extreme(x, not is_descending)
    return x.filled(last, [dim]).sort(stable=True, dim=dim, descending=is_descending)


@rule("topk")
def _top(site: Site) -> Any:
    """By a stable sort, so that padding loses every tie."""
    x, dim = site["self"], site["dim"]
    if not x.padded([dim]):
        return site.run()
    by_sort = Site(
        site.frame, site.call, site.arguments | {"descending": site["largest"], "dim": dim}
    )
    return [each.narrow(dim, 0, site.capacities()[dim]) for each in _sort(by_sort)]


@rule("searchsorted.Tensor")
def _search(site: Site) -> Tensor:
    entries = site["sorted_sequence"]
    if not entries.padded([-1]):
        return site.run()
    if site["sorter"] is not None:
        raise site.refusal()
    found = site.run(sorted_sequence=entries.filled(_extreme(entries, True), [-1]))
    return torch.minimum(found, site.frame.number(entries.shape[-1]))


@rule("bucketize.Tensor")
def _bucketize(site: Site) -> Tensor:
    if site["boundaries"].padded():
        raise site.refusal()
    return site.run()


@rule("segment_reduce _segment_reduce_backward")
def _by_offsets(site: Site) -> Tensor:
    """As by PyG's `ptr`. The padded segments are empty."""
    offsets = site["offsets"]
    if offsets is None or len(offsets.shape) > 1:
        raise site.refusal()
    unchecked = {} if site["grad"] else {"unsafe": True}  # the check would read back
    ends = offsets.filled(0).cummax(0).values if offsets.padded() else offsets.data
    return site.run(offsets=ends, **unchecked)


@rule("nonzero_static")
def _nonzero(site: Site) -> Tensor:
    x = site["self"]
    before = (x.filled(0) != 0).flatten().cumsum(0)
    place = torch.searchsorted(before, site.frame.positions(site.result.shape[0]), right=True)
    places: list[Tensor] = []
    for capacity in reversed(x.data.shape):
        places.insert(0, place % capacity)
        place = place // capacity
    found = torch.stack(places, 1)
    return torch.where(
        site.frame.positions(site.result.shape[0])[:, None] < before[-1], found, site["fill_value"]
    )


_FACTORS = {
    **{"mm": ("self", "mat2"), "bmm": ("self", "mat2"), "mv": ("self", "vec")},
    **{"addmm": ("mat1", "mat2"), "baddbmm": ("batch1", "batch2"), "addmv": ("mat", "vec")},
    **{"dot": ("self", "tensor"), "edgefuse::product": ("left", "right")},
}


@rule(*_FACTORS)
def _product(site: Site) -> Tensor:
    left, right = _FACTORS[site.op._schema.name.removeprefix("aten::").removesuffix("_")]
    inner = -min(len(site[right].shape), 2)
    return site.run(**{left: site[left].filled(0, [-1]), right: site[right].filled(0, [inner])})
