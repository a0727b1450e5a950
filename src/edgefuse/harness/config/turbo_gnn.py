"""The settings of turbo-gnn's own kernels, as its sweep and Optuna files name them."""

import math
import re
import sys
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from edgefuse.errors import InputError
from edgefuse.tuning.space import Interval

# Ours, and what one of its units is in ours. Features count as fp32.
_COUNTERPARTS = {
    "edges_per_block_heavy_nodes": ("chunk_size", 1),
    "features_per_block": ("strip_bytes", 4),
}
_OTHERS = (
    "average_heads",
    "grad_A_reduce_row_chunk_size",
    "heavy_warps",
    "light_warps",
    "tiles_y",
    "use_2d_kernel",
    "warps_per_block",
)


def translate(
    entries: Mapping[str, Any], declared: Mapping[str, Collection[Any]]
) -> tuple[dict[str, Any], list[str]]:
    """The entries in terms of the ``declared`` settings, and the keys that have no effect.

    A value becomes the nearest that our setting takes.
    """
    ours, idle = {}, []
    for key, values in entries.items():
        name = re.sub("^(forward|backward)_", "", str(key))
        if key in declared or name not in (*_COUNTERPARTS, *_OTHERS):
            ours[key] = values
            continue
        setting, unit = _COUNTERPARTS.get(name, ("", 0))
        if setting not in declared or setting in entries or setting in ours:
            idle.append(key)
            continue
        allowed = [value for value in declared[setting] if value != "auto"]
        if isinstance(values, Interval):
            low, high = (_nearest(key, end, unit, allowed) for end in values[:2])
            ours[setting] = [value for value in allowed if low <= value <= high]
        else:
            listed = values if isinstance(values, list) else [values]
            ours[setting] = list(dict.fromkeys(_nearest(key, v, unit, allowed) for v in listed))
    return ours, idle


def note_idle(keys: Iterable[str], origin: str) -> None:
    if names := ", ".join(dict.fromkeys(keys)):
        print(f"warning: {origin}: no effect, as turbo-gnn's own: {names}", file=sys.stderr)


def _nearest(key: str, value: Any, unit: int, allowed: list[int]) -> int:
    if type(value) not in (int, float) or not 0 < value < math.inf:
        raise InputError(f"{key}: should be a positive number, got {value!r}")
    return min(allowed, key=lambda each: abs(math.log(each / (value * unit))))
