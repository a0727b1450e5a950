"""Imports what ``file.py:Name`` or ``package.module:Name`` names.

A mistake in the reference is one line. Whatever the user's code raises keeps its traceback.
"""

import hashlib
import importlib
import importlib.util
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from edgefuse.errors import InputError, suggest


@contextmanager
def users_code() -> Iterator[None]:
    """Commands tell an ``OSError`` in one line, which would hide where the model raised it."""
    try:
        yield
    except OSError as error:
        raise RuntimeError(f"the model's own code raised {error!r}") from error


def import_model(reference: str) -> Callable[..., Any]:
    place, _, name = reference.rpartition(":")
    module = _import_file(Path(place)) if place.endswith(".py") else _import_module(place)
    if not callable(found := getattr(module, name, None)):
        classes = [
            key
            for key, value in vars(module).items()
            if isinstance(value, type) and issubclass(value, nn.Module)
        ]
        hint = suggest(name, classes) if classes else "it defines no torch.nn.Module"
        raise InputError(f"{place} has no class {name!r}; {hint}")
    return found


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    # A name of its own, so that it hides no module. PyG caches generated code by that name.
    digest = hashlib.sha256(os.fsencode(path) + path.read_bytes()).hexdigest()[:8]
    name = re.sub(r"\W", "_", f"_{path.stem}_{digest}", flags=re.ASCII)
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None
        assert spec.loader is not None
        _look_in(path.parent)
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            with users_code():
                spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _import_module(name: str) -> ModuleType:
    _look_in(Path.cwd())
    try:
        with users_code():
            return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):  # one that the user's module imports
            raise
        raise InputError(f"there is no module {error.name!r}; a file ends in .py") from error


def _look_in(folder: Path) -> None:
    """So that the model finds its neighbours. Last, so that they replace no library."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    importlib.invalidate_caches()
