"""A model for a task, and its scores there."""

from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch_geometric.data import Data

from edgefuse.errors import InputError, blame, suggest
from edgefuse.harness.config.model import ModelConfig
from edgefuse.harness.config.training import TrainingSettings
from edgefuse.harness.data.graph_task import GraphTask
from edgefuse.harness.data.task import Task
from edgefuse.harness.models.classifier import NodeClassifier
from edgefuse.harness.models.neighbourhood import neighbourhood
from edgefuse.harness.models.own import INPUTS, OwnModel
from edgefuse.harness.training import metrics
from edgefuse.limits import build_if_it_fits

Model = NodeClassifier | OwnModel


def build_model(config: ModelConfig, task: Task, *, is_sampled: bool = False) -> Model:
    """Weights are drawn on the CPU, so a seed gives the same start on every device."""
    width = config.embedding_dim if task.kind == "link" else task.num_outputs
    if config.is_own:
        return _build_own(config, task, width, is_sampled)
    with blame(config.origin):
        if task.kind != "classification" and config.num_classes not in (None, width):
            raise InputError(
                f"num_classes is {config.num_classes}, but the data has "
                f"{task.num_outputs} target(s); remove the key"
            )
        if not task.features.is_floating_point():
            raise InputError("takes floats, so it needs dataset.encode_features")
        sizes = task.features.size(1), width
        model = build_if_it_fits(config.origin, lambda: NodeClassifier(config, *sizes))
    return model.to(task.labels.device)


def _build_own(config: ModelConfig, task: Task, width: int, is_sampled: bool) -> OwnModel:
    sizes = {"in_channels": task.features[:1].numel(), "out_channels": width}
    if isinstance(task, GraphTask) and "edge_attr" in task.by_edge:
        sizes["edge_dim"] = task.by_edge["edge_attr"].shape[1:].numel()
    if not (is_sampled or isinstance(task, GraphTask)):
        sizes["num_nodes"] = len(task.features)
    model = OwnModel(config, sizes, embeds=task.kind == "link").to(task.labels.device)
    if any(map(is_lazy, model.parameters())):  # an optimizer and a checkpoint need their shapes
        with torch.no_grad():
            if isinstance(task, GraphTask):
                model.eval()(own_inputs(task.batch(torch.arange(min(task.num_graphs, 2)))))
            else:
                inputs = {"x": task.features, **task.edge_tensors}
                model.eval()({key: rows.to(task.labels.device) for key, rows in inputs.items()})
    return model


def own_inputs(batch: Data) -> dict[str, Tensor]:
    return {key: batch[key] for key in INPUTS if key in batch}


def with_class_weights(task: Task, settings: TrainingSettings) -> Task:
    """They are scaled to a mean of 1 over the training nodes."""
    asked = settings.class_weights
    if asked is None:
        return task
    if task.kind != "classification":
        raise InputError(f"training.class_weights needs one label of classes, not {task.kind}")
    shares = torch.tensor(task.shares)
    if isinstance(asked, dict):
        classes = task.record.encoding.targets.classes if task.record else range(task.num_outputs)
        names = list(map(str, classes))
        for name in asked:
            if name not in names:
                raise InputError(
                    f"training.class_weights: no class {name!r}; {suggest(name, names)}"
                )
        weights = torch.tensor([asked.get(name, 1.0) for name in names])
    else:
        weights = 1 / shares.where(shares > 0, 1)
    return replace(task, class_weights=(weights / (weights @ shares)).to(task.labels.device))


def autocast(device: torch.device, enabled: bool) -> torch.autocast:
    # Autocast's cache of cast weights must not outlive a capture, and saves nothing here.
    return torch.autocast(device.type, torch.bfloat16, enabled=enabled, cache_enabled=False)


def predict(model: nn.Module, task: Task, features: Tensor, *, use_amp: bool) -> Tensor:
    """A row for each node of the whole graph."""
    with autocast(features.device, use_amp):
        if isinstance(model, OwnModel):
            return model({"x": features, **task.edge_tensors}).float()
        return model(neighbourhood(task.graph, task.edge_weights), features).float()


@torch.no_grad()
def evaluate(model: nn.Module, task: Task, *parts: str, use_amp: bool) -> dict[str, float]:
    return scores_at(task, predict(model.eval(), task, task.features, use_amp=use_amp), *parts)


def scores_at(task: Task, outputs: Tensor, *parts: str) -> dict[str, float]:
    scores: dict[str, float] = {}
    outputs = outputs.to(task.labels.device)
    for part in parts:
        own, labels = outputs[task.nodes[part]], task.labels[task.nodes[part]]
        scores |= metrics.read_scores(task, part, own, metrics.loss_share(task, own, labels))
    return scores
