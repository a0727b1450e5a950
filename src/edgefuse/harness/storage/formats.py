"""The stored formats, JSON and checkpoints: versioned, and written by rank 0 alone."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from edgefuse import writing
from edgefuse.errors import InputError, blame
from edgefuse.harness import ranks
from edgefuse.stored import load_tensors, parse_json

FORMAT_VERSION = 1
# Checkpoints and resume states. Version 2 added `data` and `data_checksum`.
CHECKPOINT_VERSION = 2


def write_json(path: Path, content: dict[str, Any]) -> None:
    if ranks.is_main():
        writing.write_json(path, {"format_version": FORMAT_VERSION, **content})


def read_json(path: Path) -> dict[str, Any]:
    with blame(path):
        return _upgraded(parse_json(path.read_bytes(), FORMAT_VERSION))


def write_checkpoint(path: Path, content: dict[str, Any]) -> None:
    """Tensors are stored for the CPU, so that the file loads on a machine with no GPU."""
    if ranks.is_main():
        on_cpu = tree_map_only(Tensor, Tensor.cpu, content)
        with writing.replacing(path) as file:
            torch.save({"format_version": CHECKPOINT_VERSION, **on_cpu}, file)


def read_checkpoint(path: Path) -> dict[str, Any]:
    with blame(path):
        content = _upgraded(load_tensors(path, CHECKPOINT_VERSION, "a checkpoint"))
    weights = content.get("model_state_dict")
    if not isinstance(weights, dict) or not all(isinstance(v, Tensor) for v in weights.values()):
        raise InputError(f"{path}: has no model_state_dict")
    return content


def _upgraded(content: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(content.get("config", {}), dict):
        raise InputError("damaged: its config is no mapping")
    # Version 1 stored every key, but did not have this one.
    with suppress(KeyError, TypeError, AttributeError):
        content["config"]["dataset"]["dataset"].setdefault("preparation", 1)
    return content
