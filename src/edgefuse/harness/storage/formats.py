"""The stored formats, JSON and checkpoints: versioned, and replaced atomically."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from edgefuse.errors import InputError, blame
from edgefuse.harness import ranks
from edgefuse.stored import load_tensors, parse_json
from edgefuse.writing import replacing

FORMAT_VERSION = 1
# Checkpoints and resume states. Version 2 added `data` and `data_checksum`.
CHECKPOINT_VERSION = 2


def replace_file(target: Path, write: Callable[[IO[bytes]], object]) -> None:
    """A kill at any moment leaves the old file or the new one. Only rank 0 writes."""
    if ranks.is_main():
        with replacing(target) as file:
            write(file)


def write_json(path: Path, content: dict[str, Any]) -> None:
    text = json.dumps({"format_version": FORMAT_VERSION, **content}, indent=2) + "\n"
    replace_file(path, lambda file: file.write(text.encode()))


def read_json(path: Path) -> dict[str, Any]:
    with blame(path):
        return _upgraded(parse_json(path.read_bytes(), FORMAT_VERSION))


def write_checkpoint(path: Path, content: dict[str, Any]) -> None:
    """Tensors are stored for the CPU, so that the file loads on a machine with no GPU."""
    on_cpu = tree_map_only(Tensor, Tensor.cpu, {"format_version": CHECKPOINT_VERSION, **content})
    replace_file(path, lambda file: torch.save(on_cpu, file))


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
