"""A model's outputs on the whole graph, and their scores."""

import torch
from torch import Tensor, nn

from edgefuse.harness.data.task import Task
from edgefuse.harness.models.neighbourhood import neighbourhood
from edgefuse.harness.models.own import OwnModel
from edgefuse.harness.trainers import metrics


def autocast(device: torch.device, enabled: bool) -> torch.autocast:
    # Autocast's cache of cast weights must not outlive a capture, and saves nothing here.
    return torch.autocast(device.type, torch.bfloat16, enabled=enabled, cache_enabled=False)


def whole_graph_outputs(model: nn.Module, task: Task, features: Tensor, *, use_amp: bool) -> Tensor:
    """A row for each node."""
    with autocast(features.device, use_amp):
        if isinstance(model, OwnModel):
            return model({"x": features, **task.edge_tensors}).float()
        return model(neighbourhood(task.graph, task.edge_weights), features).float()


@torch.no_grad()
def evaluate(model: nn.Module, task: Task, *parts: str, use_amp: bool) -> dict[str, float]:
    outputs = whole_graph_outputs(model.eval(), task, task.features, use_amp=use_amp)
    return scores_at(task, outputs, *parts)


def scores_at(task: Task, outputs: Tensor, *parts: str) -> dict[str, float]:
    scores: dict[str, float] = {}
    outputs = outputs.to(task.labels.device)
    for part in parts:
        own, labels = outputs[task.nodes[part]], task.labels[task.nodes[part]]
        scores |= metrics.read_scores(task, part, own, metrics.loss_share(task, own, labels))
    return scores
