"""A task's model, of blocks or the user's own, at the sizes of its data."""

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch_geometric.data import Data

from edgefuse.errors import InputError, blame
from edgefuse.harness.config.model import ModelConfig
from edgefuse.harness.data.graph_task import GraphTask
from edgefuse.harness.data.task import Task
from edgefuse.harness.models.classifier import NodeClassifier
from edgefuse.harness.models.own import INPUTS, OwnModel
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
