"""What a checkpoint knows of its data: how that became numbers, and how its nodes were split."""

import itertools
from dataclasses import dataclass
from typing import Any

import torch
from pydantic import BaseModel
from torch import Tensor
from torch_geometric.data import Data

from edgefuse.choices import PARTS
from edgefuse.harness.config.dataset import DatasetSettings
from edgefuse.harness.config.text import printable
from edgefuse.harness.data.features import FeatureEncoding
from edgefuse.harness.data.targets import TargetEncoding

_MOST_NAMES_SHOWN = 12


class Encoding(BaseModel):
    features: FeatureEncoding
    targets: TargetEncoding
    # Edge weights are divided by this. None if the model does not use them.
    edge_scale: float | None
    # `read_graph`'s `column_roles`, such as {"nodes.csv: user": "id"}.
    roles: dict[str, str]
    # Of the `edge_attr` of a collection of graphs.
    edge_features: FeatureEncoding | None = None

    @classmethod
    def fit(cls, data: Data, train: Tensor, settings: DatasetSettings) -> "Encoding":
        return cls(
            features=FeatureEncoding.fit(data, train, settings),
            targets=TargetEncoding.fit(data, train, settings),
            edge_scale=edge_scale(data, train, settings),
            roles=data.get("column_roles", {}),
        )

    def columns(self, role: str) -> list[str]:
        return [key.partition(": ")[2] for key, own in self.roles.items() if own == role]

    def describe(self) -> list[str]:
        """Which column became what: a line for each file."""
        features, weight = self.features.describe(), "weight" if self.edge_scale else "unused"
        files: dict[str, dict[str, list[str]]] = {}
        for key, role in self.roles.items():
            file, _, column = key.partition(": ")
            if role in ("feature", "category"):
                role = features.get(column, "unused, as its values are all alike or all different")
            role = {"label": self.targets.describe(), "weight": weight}.get(role, role)
            files.setdefault(file, {}).setdefault(role, []).append(column or '""')
        lines = [
            f"{file}: " + "; ".join(itertools.starmap(_describe_role, roles.items()))
            for file, roles in files.items()
        ]
        if self.features.source == "graph":
            lines.append("no node features, so they are made from the degrees and the edges")
        if self.edge_scale and "weight" not in self.roles.values():
            lines.append("the edges are weighted")
        return list(map(printable, lines))


def _describe_role(role: str, columns: list[str]) -> str:
    more = len(columns) - _MOST_NAMES_SHOWN
    return f"{', '.join(columns[:_MOST_NAMES_SHOWN])}{f' and {more:,} more' * (more > 0)} -> {role}"


def edge_scale(data: Data, train: Tensor, settings: DatasetSettings) -> float | None:
    """The mean size of the weights that lead to training nodes. Equal weights say nothing."""
    weights = data.get("edge_weight")
    if weights is None or not settings.edge_weights or settings.preparation == 1:
        return None
    if (weights == weights[:1]).all():
        return None
    sizes = weights[torch.isin(data.edge_index[1], train)].double().abs()
    return float(sizes.mean().nan_to_num()) or 1.0


@dataclass(frozen=True)
class DataRecord:
    encoding: Encoding
    # The sorted `node_keys` of "train", "val" and "test". Of links, [2, P] for those held out.
    split: dict[str, Tensor]

    @classmethod
    def of(cls, encoding: Encoding, keys: Tensor, parts: dict[str, Tensor]) -> "DataRecord":
        return cls(encoding, {part: keys[ids].sort().values for part, ids in parts.items()})

    def dump(self) -> dict[str, Any]:
        return {"encoding": self.encoding.model_dump(), "split": self.split}

    @classmethod
    def restore(cls, stored: dict[str, Any]) -> "DataRecord":
        split = {part: torch.as_tensor(stored["split"][part]) for part in PARTS}
        return cls(Encoding.model_validate(stored["encoding"]), split)
