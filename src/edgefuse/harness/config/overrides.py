"""``--set key=value``: one key of a config, changed from the command line or by a search."""

import copy
import os
import re
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeVar

from edgefuse.errors import InputError, blame, suggest
from edgefuse.harness.config.dataset import FILE_KEYS, DatasetConfig
from edgefuse.harness.config.loader import restore_config
from edgefuse.harness.config.model import ModelConfig, with_full_path
from edgefuse.harness.config.section import Document, key_paths
from edgefuse.harness.config.training import TrainingConfig
from edgefuse.harness.config.yaml_text import parse_yaml

_Schema = TypeVar("_Schema", bound=Document)
# No two of them share a top-level key.
_SCHEMAS = (DatasetConfig, ModelConfig, TrainingConfig)


class Override(NamedTuple):
    schema: type[Document]
    path: tuple[str, ...]
    value: Any

    @classmethod
    def of(cls, key: str, value: Any) -> "Override":
        """``key`` is a path such as ``layers[0].heads``, or a name that only one section has."""
        path = tuple(re.sub(r"\[(\d+)\]", r".\1", key).split("."))
        for heading in ("model", "encoder"):  # both may be left out
            path = path[1:] if path[0] == heading and path[1:] else path
        for schema in _SCHEMAS:
            if path[0] in schema.model_fields:
                return cls(schema, path, value)
        known = {".".join(p): s for s in _SCHEMAS for p in key_paths(s) if p[0] != "encoder"}
        found = [name for name in known if name.endswith(f".{key}")]
        if len(found) == 1:
            return cls(known[found[0]], tuple(found[0].split(".")), value)
        if found:
            raise InputError(f"{key} could be {' or '.join(found)}")
        hint = suggest(key, {*known, *(name.rpartition(".")[2] for name in known)})
        if not hint.endswith("?"):
            hint = f"an argument of your own model is spelled arguments.{key}"
        raise InputError(f"unknown key {key!r}; {hint}")

    @classmethod
    def parse(cls, text: str) -> "Override":
        key, equals, value = (part.strip() for part in text.partition("="))
        with blame("--set"):
            if not (key and equals):
                raise InputError(f"expected key=value, got {text!r}")
            return cls.of(key, parse_yaml(os.fsencode(f"value: {value}"), key)["value"])

    @property
    def key(self) -> str:
        return ".".join(self.path)


def overridden(config: _Schema, overrides: Iterable[Override], origin: str = "--set") -> _Schema:
    """A copy with those of the overrides that are its own, checked as a file would be."""
    own = [each for each in overrides if isinstance(config, each.schema)]
    if not own:
        return config
    content = config.model_dump(mode="json", exclude_unset=True)
    if encoder := content.pop("encoder", None):
        content["layers"] = encoder["layers"]
    for override in own:
        with blame(f"{origin}: {override.key}"):
            _assign(content, override.path, _with_full_paths(override))
    changed = restore_config(type(config), content, origin)
    changed._paths, changed._origin = config._paths, f"{config.origin} + {origin}"
    return changed


def _with_full_paths(override: Override) -> Any:
    if not isinstance(value := override.value, str):
        return value
    if override.key in [f"dataset.{key}" for key in FILE_KEYS]:
        return os.path.abspath(os.path.expanduser(value))
    return with_full_path(value) if override.key == "architecture" else value


def _assign(holder: Any, path: tuple[str, ...], value: Any) -> None:
    """A name after a list, as in ``layers.heads``, is set in all of its entries."""
    key: Any = path[0]
    if isinstance(holder, list):
        if not key.isdecimal():
            for entry in holder:
                _assign(entry, path, value)
            return
        if (key := int(key)) >= len(holder):
            raise InputError(f"the list has only {len(holder)} entries, counted from 0")
    elif not isinstance(holder, dict):
        raise InputError(f"there is no {key!r} under a plain value")
    elif path[1:] and holder.get(key) is None:
        holder[key] = {}
    if path[1:]:
        _assign(holder[key], path[1:], value)
    else:
        holder[key] = copy.deepcopy(value)
