"""The schema of the YAML file given to ``gnn-train --search``."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from edgefuse.harness.config.autotune import Parameter
from edgefuse.harness.config.dataset import DatasetConfig
from edgefuse.harness.config.loader import find_config, load_config
from edgefuse.harness.config.overrides import Override
from edgefuse.harness.config.section import Document, key_error

# The trials must be scored alike, and on one split.
_DATASET_KEYS = ("feature_dropout", "normalize_features", "standardize_features", "self_loops")
_FIXED_KEYS = ("seed", "seeds", "splits", "monitor", "class_weights", "device", "profile")


def _read_parameters(entries: object) -> object:
    """A list stands for its choices."""
    if not isinstance(entries, dict):
        return entries
    for key in entries:
        try:
            schema, path, _ = Override.of(str(key), None)
        except ValueError as error:
            raise key_error(str(error), str(key)) from error
        is_fixed = path in [
            ("architecture",),
            ("training",),
            *(("training", k) for k in _FIXED_KEYS),
        ]
        if is_fixed or (schema is DatasetConfig and path[-1] not in _DATASET_KEYS):
            raise key_error("cannot be searched: all trials must be scored alike", str(key))
    return {
        key: {"type": "categorical", "choices": entry} if isinstance(entry, list) else entry
        for key, entry in entries.items()
    }


class SearchSpace(Document):
    trials: Annotated[int, Field(ge=1, le=10_000)] = 30
    prune: bool = True
    parameters: Annotated[
        dict[str, Parameter], Field(min_length=1), BeforeValidator(_read_parameters)
    ]

    def overrides(self, point: dict[str, Any]) -> list[Override]:
        return [Override.of(key, value) for key, value in point.items()]


def load_search_space(name_or_path: str) -> SearchSpace:
    return load_config(SearchSpace, [find_config(name_or_path, "search")])
