"""Gathers and scatters. A padded id points at a padded row, which nothing real reads."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from edgefuse.cuda_graphs.padding.frame import Padded, Site
from edgefuse.cuda_graphs.padding.rules.table import rule
from edgefuse.cuda_graphs.padding.sizes import is_symbolic


@rule("index_select gather")
def _gather(site: Site) -> Tensor:
    table, index = site["self"], site["index"]
    _check_other_dims(site, index, table)
    return site.run(index=site.ids(index, table.shape[site["dim"]]))


@rule("embedding")
def _embedding(site: Site) -> Tensor:
    if site["sparse"]:
        raise site.refusal()
    return site.run(indices=site.ids(site["indices"], site["weight"].shape[0]))


@rule("embedding_dense_backward")
def _embedding_backward(site: Site) -> Tensor:
    ids, grad, size = site["indices"], site["grad_output"], site["num_weights"]
    if site["scale_grad_by_freq"]:
        raise site.refusal()
    is_plain = len(ids.shape) == 1 and site["padding_idx"] < 0 and not is_symbolic(size)
    if is_plain and (rows := grad.counted()) and rows.is_small(size):  # PyTorch would sort the ids
        return rows.sum(ids.data, size)
    safe, grads = site.ids(ids, size), grad.filled(0, range(len(ids.shape)))
    return site.run(grad_output=grads, indices=safe, num_weights=site.frame.capacity(size))


@rule("index.Tensor _unsafe_index")
def _index(site: Site) -> Tensor:
    pairs = zip(site["indices"], site["self"].shape, strict=False)
    return site.run(indices=[ids and site.ids(ids, size, wraps=True) for ids, size in pairs])


@rule("index_add index_copy index_fill index_reduce scatter scatter_add scatter_reduce")
def _scatter(site: Site) -> Tensor:
    table, index, dim = site["self"], site["index"], site["dim"]
    size, name = table.shape[dim], "source" if site["src"] is None else "src"
    _check_other_dims(site, index, table)
    if isinstance(site[name], Padded) and not _is_like(index, site[name], site):
        raise site.refusal()
    if is_symbolic(size) or not index.padded():
        return site.run(index=site.ids(index, size))
    if "add" in site.op._schema.name:
        return site.run(index=site.ids(index, size), **{name: site[name].filled(0)})
    ids = site.ids(index, size, spare=size)
    return _with_spare_rows(site, [dim], lambda wider: site.run(self=wider, index=ids))


@rule("index_put _index_put_impl _unsafe_index_put")
def _index_put(site: Site) -> Tensor:
    table, indices = site["self"], site["indices"]
    given = {dim: ids for dim, ids in enumerate(indices) if ids is not None}
    padded = [dim for dim, ids in given.items() if ids.padded()]
    # One padded id keeps an entry away from the real ones, if its padding covers the others'.
    shapes = {given[dim].shape for dim in padded}
    is_spared = len(shapes) == 1 and any(is_symbolic(table.shape[dim]) for dim in padded)
    spared = [] if is_spared else [dim for dim in padded if not is_symbolic(table.shape[dim])]
    safe: list[Tensor | None] = [None] * len(indices)
    for dim, ids in given.items():
        size = table.shape[dim]
        safe[dim] = site.ids(ids, size, spare=size if dim in spared else 0, wraps=True)
    if not spared:
        return site.run(indices=safe)
    return _with_spare_rows(site, spared, lambda wider: site.run(self=wider, indices=safe))


def _with_spare_rows(site: Site, dims: list[int], scatter: Callable[[Tensor], Tensor]) -> Tensor:
    """A table of a fixed size has no row for padded ids, so it gets one for a moment."""
    table = wider = site["self"].data
    for dim in dims:
        wider = torch.cat([wider, wider.narrow(dim, 0, 1)], dim)
    found = scatter(wider)
    for dim in dims:
        found = found.narrow(dim, 0, table.shape[dim])
    return table.copy_(found) if site.call.written else found


def _is_like(index: Padded, source: Padded, site: Site) -> Any:
    """`scatter` lets a source be longer than its index, whose padding then means nothing."""
    return "scatter" not in site.op._schema.name or index.shape == source.shape


def _check_other_dims(site: Site, index: Padded, table: Padded) -> None:
    """`gather` and `scatter` let an index be shorter than its table, but its padding may not be."""
    if not site.op._schema.name.startswith("aten::index"):
        dim = site["dim"] % len(table.shape)
        if any(k != dim and index.shape[k] != table.shape[k] for k in index.padded()):
            raise site.refusal()
