"""Scores of stored weights, on nodes, links or graphs that they were not trained on."""

from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from edgefuse.backends import record_backends
from edgefuse.distributed.replicas import total
from edgefuse.errors import InputError, blame
from edgefuse.harness.config.dataset import DatasetConfig
from edgefuse.harness.config.device import activate_device
from edgefuse.harness.config.model import ModelConfig
from edgefuse.harness.config.training import TrainingSettings
from edgefuse.harness.data.encoding import DataRecord
from edgefuse.harness.data.graph_task import GraphTask
from edgefuse.harness.data.link_task import LinkTask
from edgefuse.harness.data.loading import check_fit, load, place_task, with_class_weights
from edgefuse.harness.data.partitioned import DataPart
from edgefuse.harness.data.task import Task, Trained
from edgefuse.harness.inference.checkpoint import Checkpoint
from edgefuse.harness.models.classifier import NodeClassifier
from edgefuse.harness.trainers.building import Model
from edgefuse.harness.trainers.evaluation import evaluate, scores_at
from edgefuse.harness.trainers.graphs import evaluate_graphs
from edgefuse.harness.trainers.links import evaluate_links
from edgefuse.harness.trainers.sampled import build_loader, predict_by_layer

SCORED_PARTS = {"val": "validation", "test": "test", "new": "newly labelled"}


def validate(
    checkpoint: Checkpoint,
    dataset: DatasetConfig,
    config: ModelConfig,
    device: torch.device,
    settings: TrainingSettings,
    *,
    redraw: bool,
) -> dict[str, Any]:
    """The scores of each part that has nodes, and what they were computed on.

    A model that was trained on samples is run layer by layer, in batches.
    """
    activate_device(device)
    if not dist.is_initialized() or settings.num_neighbors:  # read what the parts were cut from
        dataset = dataset.with_dataset(partitions=None)
    check_fit(config, dataset, settings)
    is_stored, trained = bool(dataset.dataset.partitions), None
    if not is_stored:
        trained = Trained(checkpoint.record(dataset, masks_suffice=True), redraw)
    data = load(dataset, settings, device, trained).data
    with blame(dataset.origin):
        task = place_task(data, dataset, settings, device, trained)
        if is_stored and (record := checkpoint.stored_record):
            task = _held_out(task, record)
    task = with_class_weights(task, settings)
    sizes = {part: len(task.nodes[part]) for part in SCORED_PARTS if part in task.nodes}
    if isinstance(task, LinkTask):
        sizes = {part: pairs.size(1) for part, pairs in task.links.items()}
    if isinstance(data, DataPart):
        sizes = {part: int(total(torch.tensor(size))) for part, size in sizes.items()}
    parts = [part for part, size in sizes.items() if size]

    model = checkpoint.load_model(config, task)
    with record_backends() as ran:
        scores = _scores(model, task, parts, settings)
    return {
        **scores,
        **{f"{part}_{dataset.dataset.level}s": sizes[part] for part in parts},
        "dataset": dataset.dataset.name,
        "split": dataset.dataset.split,
        "backends": sorted(ran) or [config.backend or "auto"],
        "device": str(device),
    }


def _scores(
    model: Model, task: Task, parts: list[str], settings: TrainingSettings
) -> dict[str, float]:
    if isinstance(task, LinkTask | GraphTask):
        score: Any = evaluate_links if isinstance(task, LinkTask) else evaluate_graphs
        return {k: v for part in parts for k, v in score(model, task, part, settings).items()}
    if settings.num_neighbors and isinstance(model, NodeClassifier):
        outputs = predict_by_layer(model, build_loader(task, settings), use_amp=settings.use_amp)
        return scores_at(task, outputs, *parts)
    return evaluate(model, task, *parts, use_amp=settings.use_amp)


def _held_out(task: Task, record: DataRecord) -> Task:
    """Partitions hold their rows encoded, so they cannot be matched to another encoding."""
    free = {"roles": True, "targets": {"shares"}}
    own = task.record and task.record.encoding.model_dump(exclude=free)  # type: ignore[arg-type]
    if task.keys is None or own != record.encoding.model_dump(exclude=free):  # type: ignore[arg-type]
        raise InputError(
            "these partitions were encoded for other training nodes or columns than the "
            "checkpoint's; name the whole data set with --dataset"
        )
    was_trained = torch.isin(task.keys, record.split["train"]).to(task.labels.device)
    return replace(task, nodes={part: ids[~was_trained[ids]] for part, ids in task.nodes.items()})
