"""Views, slices and concatenations. Where real entries would no longer come first, they move."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from edgefuse.cuda_graphs.padding.frame import Padded, Site
from edgefuse.cuda_graphs.padding.rules.table import rule
from edgefuse.cuda_graphs.padding.sizes import Size, are_equal, is_symbolic


@rule("t transpose permute unsqueeze detach alias select.int stack")
def _unchanged(site: Site) -> Any:
    return site.run()


@rule("squeeze")
def _squeeze(site: Site) -> Tensor:
    return site["self"].data.view(site.capacities())


@rule("expand")
def _expand(site: Site) -> Tensor:
    return site["self"].data.expand(site.capacities())


@rule("unbind split.Tensor unsafe_split.Tensor")
def _along_features(site: Site) -> Any:
    if site["self"].padded([site["dim"]]):
        raise site.refusal()
    return site.run()


@rule("constant_pad_nd")
def _pad_features(site: Site) -> Any:
    return site.run()


@rule("view.default _unsafe_view")
def _reshape(site: Site) -> Tensor:
    x, shape, frame = site["self"], site.result.shape, site.frame
    starts, new_starts = _padded_runs(x.shape), _padded_runs(shape)
    keeps_order = len(starts) == len(new_starts) and all(map(are_equal, starts, new_starts))
    if keeps_order and x.data.numel() == math.prod(site.capacities()):
        return x.data.view(site.capacities())
    place = frame.constant(0, torch.int64)
    for size in shape:
        place = place[..., None] * frame.number(size) + frame.positions(size)
    places: list[Tensor] = []
    for size in reversed(x.shape):
        places.insert(0, place % frame.number(size))
        place = place // frame.number(size)
    return site.copied(x.data[tuple(places)])


def _padded_runs(shape: Sequence[Size]) -> list[Size]:
    """How often each padded dimension starts again. A reshape that keeps these keeps the order."""
    return [math.prod(shape[:dim]) for dim, size in enumerate(shape) if is_symbolic(size)]


@rule("slice.Tensor")
def _slice(site: Site) -> Tensor:
    x, dim, start, step, frame = site["self"], site["dim"], site["start"], site["step"], site.frame
    length = site.result.shape[dim]
    if not (is_symbolic(start) or is_symbolic(step)):
        end = (start or 0) + (frame.capacity(length) - 1) * step + 1
        if not is_symbolic(length) or (x.padded([dim]) and end <= x.data.shape[dim]):
            return torch.ops.aten.slice(x.data, dim, start, max(end, start or 0), step)
    positions = frame.positions(length) * frame.number(step) + frame.number(start)
    return site.copied(x.take(dim, positions))


@rule("slice_scatter")
def _slice_scatter(site: Site) -> Tensor:
    x, source, dim, frame = site["self"], site["src"], site["dim"], site.frame
    if not any(map(is_symbolic, (site["start"], site["end"], x.shape[dim]))):
        return site.run()
    if are_equal(source.shape[dim], x.shape[dim]):
        return source.data.clone()
    if source.shape[dim] == 0:
        return x.data.clone()
    positions, step = frame.positions(x.shape[dim]), site["step"]
    is_inside = positions < frame.number(site["end"])
    if site["start"] != 0:
        positions = positions - frame.number(site["start"])
        is_inside &= positions >= 0
    if step != 1:
        is_inside &= positions % frame.number(step) == 0
        positions = positions // frame.number(step)
    return torch.where(x.along(dim, is_inside), source.take(dim, positions), x.data)


@rule("cat")
def _concatenate(site: Site) -> Tensor:
    frame, dim, rank = site.frame, site["dim"], len(site.result.shape)
    parts: list[Padded] = [each for each in site["tensors"] if len(each.shape) == rank]
    joined = torch.cat([each.data for each in parts], dim)
    capacity = site.capacities()[dim]
    if not any(each.padded([dim]) for each in parts[:-1]) and joined.shape[dim] == capacity:
        return joined
    # From each part's real end on, skip its padding.
    own = positions = frame.positions(site.result.shape[dim])
    ends = itertools.accumulate(each.shape[dim] for each in parts)
    for part, end in zip(parts[:-1], ends, strict=False):
        if part.padded([dim]):
            gap = part.data.shape[dim] - frame.number(part.shape[dim])
            positions = positions + (own >= frame.number(end)) * gap
    return joined.index_select(dim, positions.clamp(max=joined.shape[dim] - 1))


@rule("flip")
def _flip(site: Site) -> Tensor:
    x, frame = site["self"], site.frame
    padded = x.padded(site["dims"])
    found = x.data.flip([dim for dim in site["dims"] if dim % len(x.shape) not in padded])
    for dim in padded:
        positions = frame.number(x.shape[dim] - 1) - frame.positions(x.shape[dim])
        found = found.index_select(dim, positions.clamp(min=0))
    return found


@rule("diagonal")
def _diagonal(site: Site) -> Tensor:
    x, dims = site["self"], (site["dim1"], site["dim2"])
    if x.padded(dims) and (site["offset"] or x.shape[dims[0]] != x.shape[dims[1]]):
        raise site.refusal()
    return site.run()
