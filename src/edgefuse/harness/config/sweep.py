"""The schema of a sweep's YAML file, which tells ``gnn-compare`` what to measure."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from edgefuse.choices import GRAPH_MODES
from edgefuse.errors import InputError
from edgefuse.harness.config.loader import find_config, load_config
from edgefuse.harness.config.section import Document, Section, key_error, one_of, with_booleans

ALL_BACKENDS = "all"
PRECISIONS = ("fp32", "bf16", "fp16")


def _as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _as_filled_list(value: object) -> list[Any]:
    if value == []:
        raise ValueError("is empty; list one value or more, or remove this key")
    return _as_list(value)


def _read_grid(sections: object) -> dict[str, dict[str, list[Any]]]:
    """A single value is a list of one, and a key with no backend above it is for all of them."""
    if not isinstance(sections, dict | None):
        raise ValueError(f"expected 'all' or a backend's name under it, got {sections!r}")
    grid: dict[str, dict[str, list[Any]]] = {}
    for name, entry in (sections or {}).items():
        is_backend = isinstance(entry, dict | None) or name == ALL_BACKENDS
        if is_backend and not isinstance(entry, dict | None):
            raise key_error(f"expected 'key: [values]' lines under it, got {entry!r}", name)
        scope = grid.setdefault(str(name) if is_backend else ALL_BACKENDS, {})
        for key, values in (entry or {}).items() if is_backend else [(name, entry)]:
            place = (str(name), str(key)) if is_backend else (str(key),)
            values = _as_list(with_booleans(values))
            if not values or any(isinstance(value, list | dict | set) for value in values):
                raise key_error("expected one value, or a list of one or more", *place)
            if str(key) in scope:
                raise key_error(f"is also given under {ALL_BACKENDS!r}", str(key))
            scope[str(key)] = values
    return grid


_Grid = Annotated[dict[str, dict[str, list[Any]]], BeforeValidator(_read_grid)]
_ONE_OR_MORE = BeforeValidator(_as_filled_list)
_Precision = Annotated[str, one_of(PRECISIONS)]
_GraphMode = Annotated[str, one_of(GRAPH_MODES)]
_Names = Annotated[list[str], BeforeValidator(lambda names: _as_list(names or []))]


class Folder(Section):
    all: bool = False
    choices: _Names = Field(default_factory=list)


_Folders = Annotated[dict[str, Folder], BeforeValidator(lambda folders: folders or {})]


class RandomGraph(Section):
    num_nodes: Annotated[int, Field(ge=1, lt=2**31)] = 20_000
    avg_degree: Annotated[int, Field(ge=0, lt=2**31)] = 10


class SweepDatasets(Section):
    base_path: str = "configs/datasets"
    dirs: _Folders = Field(default_factory=dict)
    # As for `--dataset`: shipped names, YAML files and graph files.
    names: _Names = Field(default_factory=list)
    random: Annotated[list[RandomGraph], _ONE_OR_MORE] = Field(default_factory=list)


class Sweep(Document):
    params_grid: _Grid = Field(default_factory=dict)
    kernel_related_kwargs: _Grid = Field(default_factory=dict)
    precisions: Annotated[list[_Precision], _ONE_OR_MORE] = Field(["fp32"])
    graph_modes: Annotated[list[_GraphMode], _ONE_OR_MORE] = Field(["directed"])
    datasets: SweepDatasets = SweepDatasets(random=[RandomGraph()])


def load_sweep(name_or_path: str) -> Sweep:
    sweep = load_config(Sweep, [find_config(name_or_path, "kernels_measurements")])
    if not sweep.model_fields_set:
        raise InputError(f"{sweep.origin}: is empty; its keys are {', '.join(Sweep.model_fields)}")
    return sweep
