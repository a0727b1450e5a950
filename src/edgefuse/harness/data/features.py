"""From feature columns to a model's input: fitted on the training nodes, applied by name."""

import logging
from pathlib import Path
from typing import Literal

import torch
from pydantic import BaseModel
from torch import Tensor
from torch.nn.functional import normalize, pad
from torch_geometric.data import Data

from edgefuse.errors import InputError
from edgefuse.harness.config.dataset import DatasetSettings
from edgefuse.harness.data.graph_features import graph_features

_MOST_CATEGORIES = 256
# Standardising a column with fewer nonzeros than this would turn them into outliers.
_SPARSE_SHARE = 0.1

_logger = logging.getLogger(__name__)


class FeatureEncoding(BaseModel):
    """The input is the numbers, then a flag for each in ``gaps``, then the one-hot categories."""

    source: Literal["array", "feature ids", "table", "graph"]
    # Of the numeric columns. Only a table's have names.
    names: list[str] = []
    fill: list[float]
    shift: list[float]
    scale: list[float]
    # The numeric columns in which a training node lacks a value.
    gaps: list[int]
    # None stands for a missing value.
    categories: dict[str, list[str | None]] = {}
    normalize: bool

    @classmethod
    def fit(cls, data: Data, train: Tensor, settings: DatasetSettings) -> "FeatureEncoding":
        has_x = data.x is not None and data.x.numel() > 0
        is_table = has_x and "feature_names" in data
        is_auto = settings.standardize_features is None and not settings.normalize_features
        source = "table" if is_table else "array"
        names: list[str] = []
        categories: dict[str, list[str | None]] = {}
        if is_table:
            names, categories = _useful_columns(data, train, drop_constant=is_auto)
        if not has_x or (is_table and not names and not categories):
            source = "graph"
        elif ".json" in Path((settings.features or "").lower()).suffixes:
            source = "feature ids" if data.x.equal(data.x.bool().float()) else "array"

        rows = _numbers(data, source, names)
        if settings.preparation > 1:
            rows = rows[train]
        is_missing = rows.isnan()
        fill = rows.nanmean(0, dtype=torch.float64).nan_to_num().float()
        shift, scale = torch.zeros_like(fill), torch.ones_like(fill)
        if len(fill) and (settings.standardize_features or (is_auto and source in _SCALED)):
            rows = torch.where(is_missing, fill, rows)
            scale, shift = torch.std_mean(rows, dim=0, correction=0)
            if is_auto:
                is_flag = ((rows == 0) | (rows == 1) | is_missing).all(0)
                keeps_zero = is_flag | (rows.count_nonzero(0) < _SPARSE_SHARE * len(rows))
                shift = shift.where(~keeps_zero, 0)
                scale = scale.where(~keeps_zero, rows.abs().amax(0))
        return cls(
            source=source,  # type: ignore[arg-type]
            names=names,
            fill=fill.tolist(),
            shift=shift.tolist(),
            scale=scale.where(scale > 0, 1).tolist(),
            gaps=is_missing.any(0).nonzero().flatten().tolist(),
            categories=categories,
            normalize=settings.normalize_features,
        )

    @property
    def columns(self) -> list[str]:
        return [*self.names, *self.categories]

    def apply(self, data: Data) -> Tensor:
        present = set(data.get("feature_names", ()))
        if lacking := [name for name in self.columns if name not in present]:
            more = f" and {len(lacking) - 5} more" if len(lacking) > 5 else ""
            raise InputError(
                f"has no feature column {', '.join(map(repr, lacking[:5]))}{more}, "
                "which the model was trained with"
            )
        x, width = _numbers(data, self.source, self.names), len(self.fill)
        if self.source == "feature ids":  # the highest id that occurs decides a file's width
            x = pad(x, (0, width - x.size(1)))
        if x.size(1) != width:
            raise InputError(f"has {x.size(1)} features, and the model was trained with {width}")
        # A mapped file may be larger than the memory, so it gets no mask that it does not need.
        is_missing = x[:, :0].isnan() if _is_finite(x) and not self.gaps else x.isnan()
        if is_missing.any():
            x = torch.where(is_missing, torch.tensor(self.fill), x)
        if any(self.shift) or set(self.scale) - {1}:
            x = (x - torch.tensor(self.shift)) / torch.tensor(self.scale)
        if self.gaps or self.categories:
            one_hot = [_one_hot(data, name, known) for name, known in self.categories.items()]
            x = torch.cat([x, is_missing[:, self.gaps], *one_hot], dim=1)
        return normalize(x, p=1, dim=1) if self.normalize else x

    def describe(self) -> dict[str, str]:
        """What each of the named columns becomes."""
        roles, gaps = {}, set(self.gaps)
        for index, name in enumerate(self.names):
            is_scaled = (self.shift[index], self.scale[index]) != (0, 1)
            filled = " with gaps filled" if index in gaps else ""
            roles[name] = f"{'scaled ' if is_scaled else ''}number{filled}"
        return roles | {name: f"{len(known)} categories" for name, known in self.categories.items()}


# Arrays and the libraries' data sets come prepared for learning.
_SCALED = ("table", "graph")


def _useful_columns(
    data: Data, train: Tensor, *, drop_constant: bool
) -> tuple[list[str], dict[str, list[str | None]]]:
    """The numeric columns, and the categories that are worth an input in each text column."""
    rows, texts = data.x[train], data.get("categories", {})
    # Nothing can be learned about such a column, yet a later value would move the predictions.
    is_constant = ((rows == rows[0]).all(0) | rows.isnan().all(0)).tolist()
    names, categories = [], {}
    for index, name in enumerate(data.feature_names):
        if name in texts:
            values = [*texts[name], None]
            counts = rows[:, index].nan_to_num(len(values) - 1).long().bincount()
            # A value that one node alone has, such as its name, could only be memorised.
            order = counts.argsort(descending=True, stable=True)[:_MOST_CATEGORIES]
            if kept := sorted(order[counts[order] > 1].tolist()):
                categories[name] = [values[code] for code in kept]
        elif not (drop_constant and is_constant[index]):
            names.append(name)
    return names, categories


def _numbers(data: Data, source: str, names: list[str]) -> Tensor:
    if source == "graph":
        return graph_features(data)
    if data.x is None:
        raise InputError("has no node features, and the model was trained with some")
    x = data.x.to_dense().float().reshape(data.num_nodes, -1)
    for name in data.get("categories", {}):
        if name in names or source != "table":
            raise InputError(f"column {name!r} holds text, and the model was trained on numbers")
    if source == "table" and names != data.feature_names:
        position = {name: index for index, name in enumerate(data.feature_names)}
        x = x[:, [position[name] for name in names]]
    if not _is_finite(x) and len(bad := x.isinf().nonzero()):
        node, column = bad[0].tolist()
        title = repr(names[column]) if names else column
        raise InputError(f"feature {title} of node {node} is {float(x[node, column])}")
    return x


def _is_finite(x: Tensor) -> bool:
    return not x.numel() or all(extreme.isfinite() for extreme in x.aminmax())


def _one_hot(data: Data, name: str, known: list[str | None]) -> Tensor:
    """A value that training has not seen gets zeros."""
    column = data.x[:, data.feature_names.index(name)]
    is_missing, values = column.isnan(), data.get("categories", {}).get(name)
    if values is None:  # in this file, the column happens to hold only numbers
        distinct, column = column.nan_to_num().unique(return_inverse=True)
        values = [f"{number:.15g}" for number in distinct.tolist()]
    place = {value: index for index, value in enumerate(known)}
    places = torch.tensor([place.get(value, -1) for value in (*values, None)])
    places = places[column.masked_fill(is_missing, len(values)).long()]
    if (is_new := (places < 0) & ~is_missing).float().mean() > 0.5:
        message = "column %r: most values, such as %r, are categories that the model does not know"
        _logger.warning(message, name, values[int(column[is_new][0])])
    return (places[:, None] == torch.arange(len(known))).float()
