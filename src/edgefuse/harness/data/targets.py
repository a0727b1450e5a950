"""From labels to a model's targets, and back: fitted on the training nodes, applied by name."""

from typing import Literal

import torch
from pydantic import BaseModel
from torch import Tensor
from torch_geometric.data import Data

from edgefuse.errors import InputError
from edgefuse.harness.config.dataset import DatasetSettings

Kind = Literal["classification", "multilabel", "regression", "link"]

# With a class this common, accuracy says little.
IMBALANCED_SHARE = 2 / 3


class TargetEncoding(BaseModel):
    kind: Kind
    # The label columns, where they have names.
    names: list[str]
    # For each output of a classification.
    classes: list[int] | list[str] = []
    # The share of the training nodes that have each class, or each of several labels.
    shares: list[float] = []
    # For each output of a regression.
    shift: list[float] = []
    scale: list[float] = []

    @classmethod
    def fit(cls, data: Data, train: Tensor, settings: DatasetSettings) -> "TargetEncoding":
        kind, names = kind_of(data, settings), data.get("label_names", [])
        if kind == "classification":
            labels = _class_numbers(data)
            present = labels[labels >= 0].unique()
            if len(present) == 1:
                raise InputError("all labelled nodes are of one class")
            if settings.preparation == 1:
                present = torch.arange(int(labels.max()) + 1)
            counts = labels[train].bincount(minlength=int(labels.max()) + 1)[present]
            classes = [_class_name(data, number) for number in present.tolist()]
            shares = (counts.double() / len(train)).tolist()
            return cls(kind=kind, names=names, classes=classes, shares=shares)  # type: ignore[arg-type]

        columns = [column[~column.isnan()] for column in _numbers(data)[train].unbind(1)]
        for index, column in enumerate(columns):
            if not len(column):
                raise InputError(f"no training node has label {names[index] if names else index!r}")
        if kind == "multilabel":
            return cls(kind=kind, names=names, shares=[float(c.mean()) for c in columns])
        shift, scale = [0.0] * len(columns), [1.0] * len(columns)
        if settings.standardize_targets:
            moments = [torch.std_mean(column, correction=0) for column in columns]
            shift, scale = [float(m) for _, m in moments], [float(s) or 1.0 for s, _ in moments]
        return cls(kind=kind, names=names, shift=shift, scale=scale)

    @property
    def num_outputs(self) -> int:
        return len(self.shares or self.shift)

    @property
    def positive(self) -> int:
        """Of two classes, the one to find: the second, unless that is a common one like "ok"."""
        if len(self.classes) != 2 or isinstance(second := self.classes[1], int):
            return 1
        return int(second.lower() in ("1", "true", "yes") or self.shares[1] <= IMBALANCED_SHARE)

    def apply(self, data: Data) -> Tensor:
        """Classes as int64 [N] with -1 for none, or float [N, num_outputs] with NaN."""
        if self.kind == "classification":
            return self._classes(data)
        if "class_names" in data:
            raise InputError("has classes for labels, and the model was trained on numbers")
        labels, names = _numbers(data), data.get("label_names", [])
        if len(self.names) > 1:
            for name in self.names:
                if name not in names:
                    raise InputError(f"has no label column {name!r}")
            labels = labels[:, [names.index(name) for name in self.names]]
        if labels.size(1) != self.num_outputs:
            raise InputError(f"has {labels.size(1)} labels a node, not {self.num_outputs}")
        if self.kind == "regression":
            return ((labels - _row(self.shift)) / _row(self.scale)).float()
        if not _are_flags(labels):
            raise InputError(_NOT_FLAGS.format(labels.size(1)))
        return labels.float()

    def in_own_units(self, outputs: Tensor) -> Tensor:
        return outputs.double() * _row(self.scale) + _row(self.shift)

    def _classes(self, data: Data) -> Tensor:
        labels = _class_numbers(data)
        numbers, places = labels.unique(return_inverse=True)
        output = {str(name): index for index, name in enumerate(self.classes)}
        names = [str(_class_name(data, number)) for number in numbers.tolist() if number >= 0]
        for name in names:
            if name not in output:
                known = ", ".join(map(repr, self.classes[:10])) + ", …" * (len(output) > 10)
                raise InputError(f"has the class {name!r}, and the model knows only {known}")
        unlabelled = [-1] * (len(numbers) - len(names))
        return torch.tensor(unlabelled + [output[name] for name in names])[places]

    def describe(self) -> str:
        if self.kind == "link":
            return "unused"
        if self.kind == "classification":
            found = f", positive: {self.classes[self.positive]}" if self.num_outputs == 2 else ""
            return f"label of {self.num_outputs} classes{found}"
        return "yes-or-no label" if self.kind == "multilabel" else "regression target"


_NOT_FLAGS = (
    "has {} labels a node, and not all are 0 or 1; dataset.task: regression fits them as numbers"
)


def kind_of(data: Data, settings: DatasetSettings) -> Kind:
    if data.y is None or not data.y.numel():
        hint = "; a data set YAML can name them in dataset.labels and dataset.label_column"
        raise InputError(f"has no node labels{hint if settings.path else ''}")
    if data.y.dim() == 0 or len(data.y) != data.num_nodes:
        raise InputError("does not have a label for each node")
    task, count = settings.stated_task, data.y[0].numel()
    if count > 1 and task != "regression" and settings.preparation > 1 and _are_flags(data.y):
        return "multilabel"
    if task == "regression" or (task == "auto" and data.y.is_floating_point()):
        return "regression"
    return "classification"


def labelled_nodes(data: Data, settings: DatasetSettings) -> Tensor:
    """A mask. Of several labels, a node may lack some."""
    if kind_of(data, settings) == "classification":
        return _class_numbers(data) >= 0
    is_known = ~_numbers(data).isnan()
    return is_known.all(1) if settings.preparation == 1 else is_known.any(1)


def _are_flags(labels: Tensor) -> bool:
    return bool(((labels == 0) | (labels == 1) | labels.isnan()).all())


def _row(values: list[float]) -> Tensor:
    return torch.tensor(values, dtype=torch.float64)


def _numbers(data: Data) -> Tensor:
    labels = data.y.reshape(data.num_nodes, -1).double()
    return labels.where(labels.isfinite(), torch.nan)


def _class_name(data: Data, number: int) -> int | str:
    if "has_boolean_labels" in data:
        return str(bool(number))
    return data.class_names[number] if "class_names" in data else number


def _class_numbers(data: Data) -> Tensor:
    labels = data.y.reshape(data.num_nodes, -1)
    if labels.size(1) != 1:
        raise InputError(_NOT_FLAGS.format(labels.size(1)))
    labels = labels.flatten()
    if labels.is_floating_point():
        labels = labels.nan_to_num(nan=-1)
        if len(fractions := labels[labels != labels.round()]):
            raise InputError(f"has the label {float(fractions[0]):g}, which is not a class")
    if (highest := int(labels.max())) > data.num_nodes:
        raise InputError(
            f"has the label {highest:,} on {data.num_nodes:,} nodes; "
            "number the classes from 0, or set dataset.task: regression"
        )
    return labels.long()
