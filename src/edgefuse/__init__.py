"""Fused, exact and repeatable GNN aggregation kernels for PyTorch."""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

from edgefuse.backends import available_backends, use_backend
from edgefuse.cuda_graphs import capture
from edgefuse.graph import Graph, clear_cache
from edgefuse.ops import (
    additive_attention,
    aggregate,
    dot_attention,
    edge_dot,
    edge_softmax,
    gat_attention,
    gatv2_attention,
)

if TYPE_CHECKING:
    from edgefuse import data as data
    from edgefuse import distributed as distributed
    from edgefuse import nn as nn
    from edgefuse import sampling as sampling
    from edgefuse.nn import accelerate as accelerate
    from edgefuse.nn import explain as explain
    from edgefuse.nn import fusion_report as fusion_report
    from edgefuse.tuning.library import tune as tune

__version__ = "0.1.0"

__all__ = [
    "Graph",
    "additive_attention",
    "aggregate",
    "available_backends",
    "capture",
    "clear_cache",
    "dot_attention",
    "edge_dot",
    "edge_softmax",
    "gat_attention",
    "gatv2_attention",
    "use_backend",
]
_OF_LAYERS = ("nn", "accelerate", "explain", "fusion_report")


def __dir__() -> list[str]:
    return [*globals(), *(name for name in _OF_LAYERS if name not in globals() and _has_pyg())]


def _has_pyg() -> bool:
    return importlib.util.find_spec("torch_geometric") is not None


def __getattr__(name: str) -> Any:
    # The layers, the loader and the data readers import PyG, which is optional and slow to import.
    if name in ("data", "distributed", "sampling"):
        return importlib.import_module(f"edgefuse.{name}")
    if name in _OF_LAYERS:
        if not _has_pyg():
            message = f"edgefuse.{name} needs PyG; run: pip install torch-geometric"
            raise ModuleNotFoundError(message, name="torch_geometric")
        layers = importlib.import_module("edgefuse.nn")
        return layers if name == "nn" else getattr(layers, name)
    if name == "tune":
        return importlib.import_module("edgefuse.tuning.library").tune
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
