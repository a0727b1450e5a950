"""Finds the native operators of csrc/sampling for a device."""

import functools
import warnings
from typing import Any

import torch

from edgefuse import native

HOST = torch.device("cpu")


@functools.cache
def kernels_on(device: torch.device) -> Any:
    """None where they can neither be found nor built."""
    if device.type not in ("cpu", "cuda"):
        return None
    unit = native.Unit(device.type, "sampling")
    return None if native.build_failure(unit) else native.load(unit)


def sampling_device(home: torch.device) -> torch.device:
    """Where to draw the edges that are kept on `home`."""
    if kernels_on(home) is not None:
        return home
    if reason := native.build_failure(native.Unit("cpu", "sampling")):
        raise native.BuildError(
            f"sampling needs edgefuse's kernels, from a C++ compiler or a prebuilt wheel: {reason}"
        )
    if home.type == "cuda":
        reason = native.build_failure(native.Unit("cuda", "sampling"))
        warnings.warn(f"edgefuse samples on the CPU, which is slower: {reason}", stacklevel=2)
    return HOST
