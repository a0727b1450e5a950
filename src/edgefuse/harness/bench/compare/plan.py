"""From a sweep's grids to the list of what each backend runs."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from edgefuse.backends import BackendError, get_backend
from edgefuse.errors import InputError, blame, suggest
from edgefuse.harness.bench.runner import contender_names
from edgefuse.harness.bench.workload import MULTI_HEAD
from edgefuse.harness.config import turbo_gnn
from edgefuse.harness.config.dataset import GRAPH_SETTINGS
from edgefuse.harness.config.sweep import ALL_BACKENDS, Sweep
from edgefuse.limits import MAX_HEADS, MAX_WIDTH

LAYER_DEFAULTS = {"feature_dim": 128, "heads": 1}
MAX_TRIALS = 100_000

_Grid = dict[str, list[Any]]


@dataclass(frozen=True)
class Trial:
    """One point of one backend's grid. It is run on every graph, in every precision."""

    conv_type: str
    backend: str
    values: dict[str, Any]

    @property
    def layer(self) -> dict[str, int]:
        return {key: self.values[key] for key in LAYER_DEFAULTS}

    @property
    def graph_settings(self) -> dict[str, Any]:
        return {key: value for key, value in self.values.items() if key in GRAPH_SETTINGS}

    @property
    def backend_settings(self) -> dict[str, Any]:
        others = (*LAYER_DEFAULTS, *GRAPH_SETTINGS)
        return {key: value for key, value in self.values.items() if key not in others}


def plan_trials(sweep: Sweep, conv_types: Sequence[str], backends: Sequence[str]) -> list[Trial]:
    """Every key and value is checked here, before anything is loaded or measured."""
    with blame(sweep.origin):
        grids = _checked_grids(sweep, backends)
        products = [
            (conv_type, backend, _grid_of(backend, conv_type, grids))
            for conv_type in conv_types
            for backend in backends
        ]
        count = sum(math.prod(map(len, grid.values())) for *_, grid in products)
        if count > MAX_TRIALS:
            raise InputError(f"the grids have {count:,} points, past the limit of {MAX_TRIALS:,}")
    return [
        Trial(conv_type, backend, dict(zip(grid, point, strict=True)))
        for conv_type, backend, grid in products
        for point in itertools.product(*grid.values())
    ]


def _grid_of(backend: str, conv_type: str, grids: dict[str, _Grid]) -> _Grid:
    known = _keys_of([backend])
    grid: _Grid = {key: [default] for key, default in LAYER_DEFAULTS.items()}
    grid |= {key: values for key, values in grids.get(ALL_BACKENDS, {}).items() if key in known}
    grid |= grids.get(backend, {})
    return grid if conv_type in MULTI_HEAD else grid | {"heads": [1]}


def _checked_grids(sweep: Sweep, backends: Sequence[str]) -> dict[str, _Grid]:
    """Both sections in one: what a key sets follows from its name, not from where it stands."""
    grids: dict[str, _Grid] = {}
    scopes, idle = [ALL_BACKENDS, *contender_names()], []
    for section in ("params_grid", "kernel_related_kwargs"):
        for scope, entries in getattr(sweep, section).items():
            if scope not in scopes:
                hint = suggest(scope, scopes)
                raise InputError(f"{section}.{scope}: unknown backend, or no value; {hint}")
            takers = list(backends) if scope == ALL_BACKENDS else [scope]
            grid = grids.setdefault(scope, {})
            declared = {key: v for name in takers for key, v in _settings_of(name).items()}
            with blame(f"{section}.{scope}"):
                entries, unused = turbo_gnn.translate(entries, declared)
            idle += unused
            for key, values in entries.items():
                with blame(f"{section}.{scope}.{key}"):
                    if key in grid:
                        raise InputError("is also given in params_grid")
                    _check_entry(key, values, takers, overridden=_overriders(sweep, scope, key))
                grid[key] = _distinct(key, values)
    turbo_gnn.note_idle(idle, sweep.origin)
    return grids


def _distinct(key: str, values: list[Any]) -> list[Any]:
    """Of two spellings, such as -1 and none, the first."""
    meanings: dict[Any, Any] = {}
    for value in values:
        meanings.setdefault(GRAPH_SETTINGS[key](value) if key in GRAPH_SETTINGS else value, value)
    return list(meanings.values())


def _overriders(sweep: Sweep, scope: str, key: str) -> set[str]:
    """The other backends, which have a list of their own for this key."""
    sections = (*sweep.params_grid.items(), *sweep.kernel_related_kwargs.items())
    return {name for name, entries in sections if name != scope and key in entries}


def _check_entry(key: str, values: list[Any], backends: list[str], overridden: set[str]) -> None:
    if key not in (known := _keys_of(backends)):
        owners = f"the layer, the graph or {' or '.join(map(repr, backends))}"
        raise InputError(f"not a setting of {owners}; {suggest(key, known)}")
    for value in values:
        if key in LAYER_DEFAULTS:
            most = MAX_HEADS if key == "heads" else MAX_WIDTH
            if type(value) is not int or not 1 <= value <= most:
                raise InputError(f"should be a whole number from 1 to {most}, got {value!r}")
        elif key in GRAPH_SETTINGS:
            GRAPH_SETTINGS[key](value)
        else:
            for backend in (name for name in backends if name not in overridden):
                if value not in (allowed := _settings_of(backend).get(key, (value,))):
                    choices = ", ".join(map(repr, allowed))
                    raise InputError(f"{backend!r} takes {choices}, not {value!r}")


def _keys_of(backends: Sequence[str]) -> list[str]:
    settings = (key for backend in backends for key in _settings_of(backend))
    return list(dict.fromkeys((*LAYER_DEFAULTS, *GRAPH_SETTINGS, *settings)))


def _settings_of(backend: str) -> dict[str, tuple[Any, ...]]:
    try:
        return dict(get_backend(backend).settings)
    except BackendError:  # "auto", PyG's own code, or a plug-in that did not load
        return {}
