"""Find, read, merge and validate YAML files, blaming the right file and key for a mistake."""

import reprlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from edgefuse.errors import InputError, blame, suggest
from edgefuse.harness.config.dataset import DatasetConfig
from edgefuse.harness.config.model import CONV_TYPES, ModelConfig, names_code, with_full_path
from edgefuse.harness.config.section import UNKNOWN_KEY, Document, key_paths
from edgefuse.harness.config.training import TrainingConfig
from edgefuse.harness.config.yaml_text import read_yaml
from edgefuse.resources import resource_dir

_Schema = TypeVar("_Schema", bound=Document)
_Key = tuple[str | int, ...]
_KINDS: dict[type[Document], str] = {
    DatasetConfig: "a data set config, for --dataset",
    ModelConfig: "a model config, for --model",
    TrainingConfig: "a training config, for --config",
}
_HEADINGS: dict[str | int, type[Document]] = {
    key: schema for schema in _KINDS for key in schema.model_fields
}


def load_dataset_config(name_or_path: str) -> DatasetConfig:
    return load_config(DatasetConfig, [find_config(name_or_path, "datasets")])


def load_model_config(name_or_path: str) -> ModelConfig:
    """Of a file, or of the user's own class with no arguments. Nothing is imported yet."""
    with blame("--model"):
        is_code = names_code(name_or_path)
    if is_code:
        return restore_config(
            ModelConfig, {"architecture": with_full_path(name_or_path)}, "--model"
        )
    config = load_config(ModelConfig, [path := find_config(name_or_path, "models")])
    if not config.is_own:
        return config
    return config.model_copy(
        update={"architecture": with_full_path(config.architecture, path.parent)}
    )


def model_of_run(saved: object, origin: Path, named: str | None) -> ModelConfig:
    """What a run has stored, or what the user has ``named`` in its place.

    Whoever wrote the run chose its ``architecture``, so code is imported only if it is named again.
    A bare ``file.py:Name`` keeps the run's arguments.
    """
    given = None if named is None else load_model_config(named)
    if given and not (names_code(str(named)) and saved):
        return given
    stored = restore_config(ModelConfig, saved, origin)
    if given is None and stored.is_own:
        raise InputError(
            f"{origin}: needs the model's own code, which is imported only if you name it; "
            f"if you trust it, pass --model {stored.architecture}"
        )
    if given and stored.is_own:
        return stored.model_copy(update={"architecture": given.architecture})
    return given or stored


def load_training_config(names_or_paths: Sequence[str]) -> TrainingConfig:
    """Deep-merge the files; a later one wins."""
    paths = [find_config(name, "training", "comet", "benchmarks") for name in names_or_paths]
    return load_config(TrainingConfig, paths)


def load_config(schema: type[_Schema], paths: Sequence[Path]) -> _Schema:
    return _validate(schema, [(path, read_yaml(path)) for path in paths])


def restore_config(schema: type[_Schema], saved: object, origin: Path | str) -> _Schema:
    """The configuration that a run or a checkpoint has stored."""
    if not isinstance(saved, dict):
        raise InputError(f"{origin}: holds no configuration; name the YAML files in flags")
    return _validate(schema, [(Path(origin), saved)])


def find_config(name_or_path: str, *folders: str) -> Path:
    """Return the user's own file if there is one, else the shipped file of that name or path."""
    path = Path(name_or_path).expanduser()
    if path.is_file():
        return path
    root = resource_dir("configs")
    # `configs/models/gcn.yaml`, as typed in a checkout, also works from an installed package.
    if path.parts[:1] == ("configs",) and (root.parent / path).is_file():
        return root.parent / path

    shipped = _shipped_names(root / folder for folder in folders)
    if name_or_path in shipped:
        return shipped[name_or_path]
    if "models" in folders and name_or_path in CONV_TYPES:
        raise InputError(
            f"{name_or_path} is a conv type, not a model config; pass --conv-type {name_or_path}"
        )
    if path.stem in shipped:
        raise InputError(f"{name_or_path}: no such file; the shipped config is named {path.stem!r}")
    raise InputError(
        f"{name_or_path}: no such file or shipped config; {suggest(path.stem, shipped)}"
    )


def _shipped_names(folders: Iterable[Path]) -> dict[str, Path]:
    """``a/pyg_b.yaml`` is ``a/pyg_b`` and, unless a file higher up is, ``pyg_b`` and ``b``."""
    names: dict[str, Path] = {}
    for folder in folders:
        for file in sorted(folder.rglob("*.yaml"), key=lambda file: (len(file.parts), file)):
            full_name = file.relative_to(folder).with_suffix("").as_posix()
            for name in (file.stem.removeprefix("pyg_"), file.stem, full_name):
                names.setdefault(name, file)
    return names


def _merge(base: dict[Any, Any], override: dict[Any, Any]) -> dict[Any, Any]:
    merged = dict(base)
    for key, value in override.items():
        # An empty heading changes nothing; it must not wipe an earlier file's section.
        if isinstance(merged.get(key), dict) and isinstance(value, dict | None):
            merged[key] = _merge(merged[key], value or {})
        else:
            merged[key] = value
    return merged


def _validate(schema: type[_Schema], documents: Sequence[tuple[Path, dict[Any, Any]]]) -> _Schema:
    merged: dict[Any, Any] = {}
    for _, document in documents:
        merged = _merge(merged, document)
    try:
        config = schema.model_validate(merged)
    except ValidationError as error:
        first = error.errors()[0]
        key = (*first["loc"], *first.get("ctx", {}).get("key", ()))
        # Of the files that hold most of the key's path, the last one set the value.
        path, _ = max(reversed(documents), key=lambda item: _depth_held(item[1], key))
        problem = _problem(first)
        if problem.startswith(UNKNOWN_KEY):
            problem = problem.replace(UNKNOWN_KEY, UNKNOWN_KEY + _other_places(schema, key[-1]), 1)
        raise InputError(f"{path}: {_spell(key)}: {problem}") from error
    config._paths = tuple(path for path, _ in documents)
    config._origin = " + ".join(map(str, config._paths))
    return config


def _other_places(schema: type[Document], name: str | int) -> str:
    """For a key under the wrong heading, with the wrong indentation, or in the wrong file."""
    if places := [_spell(path) for path in key_paths(schema) if path[-1] == name]:
        return f" here (there is {' and '.join(places)})"
    if schema in _KINDS and name in _HEADINGS and schema is not _HEADINGS[name]:
        return f" here (it goes in {_KINDS[_HEADINGS[name]]})"
    return ""


def _depth_held(document: Any, key: _Key) -> int:
    if key and isinstance(document, dict) and key[0] in document:
        return 1 + _depth_held(document[key[0]], key[1:])
    return 0


def _spell(key: _Key) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in key).lstrip(".")


def _problem(error: ErrorDetails) -> str:
    match error["type"]:
        case "key":
            return error["msg"]
        case "value_error":
            return str(error["ctx"]["error"])
        case "missing":
            return "this key is required"
        case "model_type":
            return f"expected 'key: value' lines under it, got {reprlib.repr(error['input'])}"
    return f"{error['msg'].removeprefix('Input ')}, got {reprlib.repr(error['input'])}"
