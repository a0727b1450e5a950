"""Training on sampled mini-batches, and running a model layer by layer."""

from collections.abc import Iterable

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import dropout
from torch_geometric.data import Data

from edgefuse.errors import InputError
from edgefuse.graph import Graph
from edgefuse.harness.config.training import TrainingConfig, TrainingSettings
from edgefuse.harness.data.task import Task
from edgefuse.harness.edge_weights import EdgeWeights
from edgefuse.harness.models.classifier import NodeClassifier
from edgefuse.harness.models.neighbourhood import neighbourhood
from edgefuse.harness.models.own import OwnModel
from edgefuse.harness.trainers.batches import BatchTrainer
from edgefuse.harness.trainers.building import Model
from edgefuse.harness.trainers.evaluation import autocast, evaluate, scores_at
from edgefuse.sampling import NeighborLoader, SampledBatch

_BATCH_SIZE = 1024


def build_loader(task: Task, settings: TrainingSettings) -> NeighborLoader:
    edge_index, count = task.graph._edge_list()[0], task.graph.num_dst
    out_degree, in_degree = (ids.bincount(minlength=count).float() for ids in edge_index)
    weights = task.edge_weights.to(edge_index.device)._asdict() if task.edge_weights else {}
    return NeighborLoader(
        Data(task.features, edge_index, in_degree=in_degree, out_degree=out_degree, **weights),
        settings.num_neighbors or [-1],
        task.nodes.get("train"),
        batch_size=settings.batch_size or _BATCH_SIZE,
        shuffle=True,
        seed=settings.seed,
        device=task.labels.device,
        num_workers=settings.num_workers,
        filter_per_worker=True,
        pin_memory=settings.pin_memory,
        cache_bytes=settings.cache_mib * 2**20,
        distributed=dist.is_initialized(),
    )


def predict_by_layer(
    model: NodeClassifier, loader: NeighborLoader, *, use_amp: bool, hidden: bool = False
) -> Tensor:
    """Every node's outputs, or its last hidden layer. They are kept where the features are."""
    depth, finish = model.ending(hidden)
    model.eval()

    def layer(index: int, batch: SampledBatch) -> Tensor:
        with autocast(loader.device, use_amp):
            x = model.apply_block(index, _graphs_of(batch)[0], batch.x)
            return finish(x).float() if index == depth - 1 else x

    return loader.infer(layer, depth)


def _graphs_of(batch: SampledBatch) -> list[Graph]:
    def weights(count: int) -> EdgeWeights | None:
        if "edge_weight" not in batch:
            return None
        return EdgeWeights(batch.edge_weight[:count], batch.in_strength, batch.out_strength)

    degrees = batch.in_degree, batch.out_degree
    return [neighbourhood(each, weights(each.num_edges), degrees) for each in batch.layer_graphs()]


def _seed_outputs(model: Model, batch: SampledBatch, rate: float) -> Tensor:
    x = dropout(batch.x, rate)
    if isinstance(model, OwnModel):
        edges = {key: batch[key] for key in ("edge_index", "edge_weight") if key in batch}
        return model({"x": x, **edges})[: batch.input_id.size(0)]
    for index, graph in enumerate(_graphs_of(batch)):
        x = model.apply_block(index, graph, x)
    return model.apply_head(x)


class SampledTrainer(BatchTrainer):
    model: Model

    def __init__(self, model: Model, task: Task, config: TrainingConfig) -> None:
        settings = config.training
        hops = len(settings.num_neighbors or [])
        if isinstance(model, NodeClassifier) and hops != len(model.blocks):
            raise InputError(
                f"training.num_neighbors has {hops} fan-out(s), and the model has "
                f"{len(model.blocks)} layer(s); give one for each"
            )
        super().__init__(model, task, config, settings.batch_size or _BATCH_SIZE, _seed_outputs)
        self._loader = build_loader(task, settings)
        self._loader._order.schedule = self._schedule
        has_batch_norm = any(isinstance(module, nn.BatchNorm1d) for module in model.modules())
        if has_batch_norm and len(self._schedule.batch(0, 0)) < 2:  # the first is the smallest
            raise InputError("training.batch_size: a batch norm needs batches of 2 or more")

    def _batches(self) -> Iterable[SampledBatch]:
        self._loader.set_epoch(self.epochs_done)
        return self._loader

    def _evaluate(self, part: str) -> dict[str, float]:
        if isinstance(self.model, OwnModel):  # its layers cannot be told apart
            return evaluate(self.model, self.task, part, use_amp=self.settings.use_amp)
        outputs = predict_by_layer(self.model, self._loader, use_amp=self.settings.use_amp)
        return scores_at(self.task, outputs, part)
