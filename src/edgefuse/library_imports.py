"""Import DGL and OGB beside a newer PyTorch, and without their calls to the network."""

import importlib
import os
import sys
from types import ModuleType

# With this package, importing OGB asks the network for its newest version. DGL imports OGB.
_VERSION_CHECK = "outdated"


def import_dgl() -> ModuleType:
    """The ``dgl`` module, or an ``ImportError`` whose one line says how to get it."""
    if (loaded := sys.modules.get("dgl")) is not None:
        return loaded
    # Unset, DGL prints a notice and writes a settings file to the home folder.
    os.environ.setdefault("DGLBACKEND", "pytorch")
    # DGL 2's sampler loads only beside the PyTorch it was built for, and nothing here uses it.
    sys.modules.setdefault("dgl.graphbolt", ModuleType("dgl.graphbolt"))
    try:
        return _import_without("dgl", _VERSION_CHECK)
    except (ImportError, OSError) as error:
        is_absent = isinstance(error, ModuleNotFoundError) and error.name == "dgl"
        state = "is not installed" if is_absent else f"does not load ({error})"
        raise ImportError(f"DGL {state}; run: pip install dgl") from error


def import_ogb_loader(level: str = "node") -> ModuleType:
    """OGB's loader for PyG, without the one beside it that would import DGL."""
    package = f"ogb.{level}proppred"
    return _import_without(f"{package}.dataset_pyg", _VERSION_CHECK, f"{package}.dataset_dgl")


def _import_without(name: str, *hidden: str) -> ModuleType:
    """Meanwhile the ``hidden`` modules fail to import, which OGB takes in its stride."""
    present = {each: sys.modules[each] for each in hidden if each in sys.modules}
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        return importlib.import_module(name)
    finally:
        for each in hidden:
            del sys.modules[each]
        sys.modules.update(present)
