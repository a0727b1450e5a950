"""Whether a stored run may be continued: it must end as an unbroken run would."""

from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from edgefuse.errors import InputError
from edgefuse.harness.config.experiment import Configs
from edgefuse.harness.config.training import TrainingConfig
from edgefuse.harness.storage.formats import read_checkpoint, read_json
from edgefuse.harness.storage.run_folder import RunFolder

# These change no weight. Files may move, because their content is checked instead.
_FREE_KEYS = (
    "comet_ml*",
    "profiler.*",
    "dataset.root",
    "dataset.path",
    "dataset.features",
    "dataset.labels",
    "dataset.relabel",
    "dataset.partitioning",
    "dataset.partitions",
    "training.cache_mib",
    "training.checkpoint_interval",
    "training.device",
    "training.log_interval",
    "training.num_workers",
    "training.pin_memory",
    "training.profile",
)
_FREE_WITHOUT_BATCHES = ("training.batch_size", "training.keep_on_host")
_STATE_KEYS = {"epoch", "history", "best_metrics", "best_state_dict", "optimizer_state_dict"}


def check_resumable(folder: RunFolder, now: dict[str, Any], configs: Configs) -> bool:
    """Compare the folder's ``run.json`` with ``now``. Returns whether the run is made longer."""
    saved, config = read_json(folder.description), configs.training
    if lacking := {"config", "device"} - saved.keys():
        raise InputError(f"{folder.description}: damaged: has no {min(lacking)}")
    before = Configs.restore(saved["config"], folder.description)
    causes = changes(before, configs)
    kinds = [str(run["device"]).partition(":")[0] for run in (saved, now)]
    if kinds[0] != kinds[1]:
        causes.append(f"the device was {kinds[0]} and is {kinds[1]}")
    # The ranks shape the batches and the drawn pairs. A cut graph's step is the same on any number.
    if _shares_steps(configs) and saved.get("ranks", 1) != now["ranks"]:
        causes.append(f"the number of ranks was {saved.get('ranks', 1)} and is {now['ranks']}")
    if not causes and saved.get("data_checksum") != now["data_checksum"]:
        causes.append("the content of the data set has changed")
    if causes:
        more = f" (and {len(causes) - 3} more)" if len(causes) > 3 else ""
        raise InputError(
            f"{folder.path}: cannot resume, because {', '.join(causes[:3])}{more}; "
            "undo that, or train anew with another --out"
        )
    return before.training.training.epochs < config.training.epochs


def check_state(folder: RunFolder, configs: Configs, checksum: str) -> None:
    """One run's resume state must be whole and its own. A finished run must have one."""
    path = folder.resume_state
    history = read_json(folder.history) if folder.history.exists() else {}
    if not path.exists():
        if "test_loss" in history or folder.summary.exists():
            raise InputError(
                f"cannot resume: {folder.path} holds a finished run, and {path} is gone; "
                "train anew with another --out"
            )
        return
    state = read_checkpoint(path)
    if lacking := _STATE_KEYS - state.keys():
        raise InputError(f"{path}: not a resume state: it has no {min(lacking)}")
    causes = changes(Configs.restore(state.get("config", {}), path), configs)
    if "data_checksum" in state:
        has_same_data = state["data_checksum"] == checksum
    else:  # format 1, where only the curves can tell
        first = [row["train_loss"] for row in state["history"][:1]]
        has_same_data = history.get("train_loss", first)[:1] == first
    if causes or not has_same_data:
        cause = causes[0] if causes else "the data was different"
        raise InputError(f"{path}: is the state of another run, in which {cause}")


def difference_from_run(run: dict[str, Any], checkpoint: dict[str, Any], path: Path) -> str | None:
    """Why the checkpoint at ``path`` is not of the run with that ``run.json``, if it is not."""
    own, others = (Configs.restore(each.get("config", {}), path) for each in (checkpoint, run))
    # An extension that was killed leaves files of both lengths.
    causes = [cause for cause in changes(own, others) if not cause.startswith("training.epochs ")]
    if checkpoint.get("data_checksum") not in (None, run.get("data_checksum")):
        causes.append("the data was different")
    return causes[0] if causes else None


def changes(earlier: Configs, configs: Configs) -> list[str]:
    before, after, config = _settings(earlier.dump()), _settings(configs.dump()), configs.training
    in_batches = config.training.num_neighbors or configs.dataset.dataset.level == "graph"
    free_keys = _FREE_KEYS + (() if in_batches else _FREE_WITHOUT_BATCHES)
    return [
        f"{key} was {before.get(key)!r} and is {after.get(key)!r}"
        for key in {**before, **after}
        if before.get(key) != after.get(key)
        and not any(fnmatchcase(key, free) for free in free_keys)
        and not (key == "training.epochs" and _can_extend(before[key], config))
    ]


def _shares_steps(configs: Configs) -> bool:
    return bool(configs.training.training.num_neighbors) or configs.dataset.dataset.level != "node"


def _can_extend(epochs_before: int, config: TrainingConfig) -> bool:
    """Whether the shorter run is, step for step, the start of the longer one."""
    return (
        config.training.epochs > epochs_before
        and epochs_before % config.training.eval_interval == 0
        and not config.scheduler.depends_on_epochs
    )


def _settings(config: dict[str, Any]) -> dict[str, Any]:
    """Keys as their YAML files spell them: no two of the files share a top-level key."""
    keys = {key.lstrip("."): value for file in config.values() for key, value in _leaves(file, "")}
    return keys | {"architecture": keys["architecture"].rpartition(":")[2]}  # its file may move


def _leaves(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for name, child in value.items():
            yield from _leaves(child, f"{key}.{name}")
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        for index, child in enumerate(value):
            yield from _leaves(child, f"{key}[{index}]")
    else:
        yield key, value
