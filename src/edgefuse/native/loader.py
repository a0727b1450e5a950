"""Loads a unit's operators: from a prebuilt library if one fits, and else from a build."""

import functools
import os
import sys
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from edgefuse import context
from edgefuse.native import nvrtc
from edgefuse.native.build import Build, try_to_load
from edgefuse.native.prebuilt import find_prebuilt
from edgefuse.native.toolchain import BuildError, cache_dir, find_toolchain
from edgefuse.native.units import Unit

PARALLEL_BUILDS = min(os.cpu_count() or 1, 16)

_loaded: dict[Unit, Any] = {}
_thread_locks: dict[Unit, threading.Lock] = defaultdict(threading.Lock)


class _Operators:
    """A unit's operators by name, each resolved once."""

    def __init__(self, namespace: Any) -> None:
        self._namespace = namespace

    def __getattr__(self, name: str) -> Any:
        operator = vars(self)[name] = functools.partial(guarded, self.unguarded(name))
        return operator

    def unguarded(self, name: str) -> Any:
        """With no Python frame around it. The caller must pass its errors through `translated`."""
        return getattr(self._namespace, name).default._op


def guarded(operator: Any, *args: Any) -> Any:
    try:
        return operator(*args)
    except RuntimeError as error:
        raise translated(error) from None


def translated(error: RuntimeError) -> RuntimeError:
    """The stable ABI cannot raise `torch.OutOfMemoryError`, which batch-size finders catch."""
    return torch.OutOfMemoryError(*error.args) if "out of memory" in str(error) else error


def load(unit: Unit) -> Any:
    """The unit's operators, as attributes."""
    if unit not in _loaded:
        with _thread_locks[unit]:
            if unit not in _loaded:
                _loaded[unit] = _load_operators(unit)
    return _loaded[unit]


def substitute(unit: Unit, library: Path) -> None:
    """Sends this process's later calls of a unit to another build of it."""
    if str(library) not in torch.ops.loaded_libraries:
        torch.ops.load_library(library)
    replacement = _Operators(getattr(torch.ops, library.stem))
    # In place, because the backends keep the object that `load` gave them.
    _loaded.setdefault(unit, replacement).__dict__ = vars(replacement)
    context.generation += 1


def load_all(units: list[Unit]) -> None:
    """Loads several units, building the missing ones side by side."""
    if missing := [unit for unit in units if unit not in _loaded]:
        with ThreadPoolExecutor(PARALLEL_BUILDS) as pool:
            list(pool.map(load, missing))


@functools.cache
def build_failure(*units: Unit) -> str | None:
    """Loads them, or says why not. A build that failed is not tried again."""
    try:
        load_all(list(units))
    except BuildError as error:
        return str(error)
    return None


def unavailable_reason(device: str) -> str | None:
    """Why the kernels for "cpu" or "cuda" are neither prebuilt nor can be compiled."""
    prebuilt, objection = find_prebuilt(device)
    if prebuilt is None:
        try:
            find_toolchain(device)
        except BuildError as error:
            return f"{objection}; {error}" if objection else str(error)
    return None


def describe_toolchain() -> dict[str, str]:
    """Labelled facts about where the kernels come from, for people."""
    facts = {}
    for device in ("cpu", "cuda"):
        facts[f"{device} kernels"] = _describe_origin(device)
        facts[f"your layers on {device}"] = _describe_generated(device)
    return facts | {"kernel cache": str(cache_dir())}


def _describe_generated(device: str) -> str:
    """No wheel holds generated kernels, and they run on plans that the other kernels build."""
    if unavailable_reason(device):
        return f"run as written, for want of the {device} kernels"
    try:
        if device == "cpu":
            return f"fused, and compiled by {find_toolchain(device).versions[0]}"
        return "fused, and compiled by NVRTC {}.{}".format(*nvrtc.version())
    except BuildError as error:
        return f"run as written: {error}"


def _describe_origin(device: str) -> str:
    prebuilt, objection = find_prebuilt(device)
    if prebuilt:
        return f"prebuilt for {prebuilt.target}: {'; '.join(prebuilt.built_with)}"
    if reason := unavailable_reason(device):
        return reason
    toolchain = find_toolchain(device)
    tools = "; ".join(filter(None, (*toolchain.versions, " ".join(toolchain.target_flags))))
    because = f", because {objection}" if objection else ""
    return f"compiled on first use{because}: {tools}"


def _load_operators(unit: Unit) -> _Operators:
    prebuilt, _ = find_prebuilt(unit.device)
    library = prebuilt.library(unit) if prebuilt else None
    if library is None or not try_to_load(library):
        if library:
            print(f"edgefuse: {library} is damaged; reinstall edgefuse", file=sys.stderr)
        library = Build.of(unit, find_toolchain(unit.device)).load()
    return _Operators(getattr(torch.ops, library.stem))
