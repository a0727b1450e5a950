"""Training on a collection of graphs, and running a model on it, in batches."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout
from torch_geometric.data import Data
from torch_geometric.nn import global_add_pool, global_max_pool, global_mean_pool

from edgefuse.distributed.replicas import concatenate
from edgefuse.graph import Graph
from edgefuse.harness import ranks
from edgefuse.harness.config.training import TrainingConfig, TrainingSettings
from edgefuse.harness.data.graph_task import GraphTask
from edgefuse.harness.edge_weights import EdgeWeights
from edgefuse.harness.models.neighbourhood import neighbourhood
from edgefuse.harness.models.own import OwnModel
from edgefuse.harness.trainers import metrics
from edgefuse.harness.trainers.batches import BatchTrainer
from edgefuse.harness.trainers.building import Model, own_inputs
from edgefuse.harness.trainers.evaluation import autocast
from edgefuse.sampling.inputs.schedule import derive_seed

_BATCH_SIZE = 32
_POOLS = {"mean": global_mean_pool, "sum": global_add_pool, "max": global_max_pool}


def graph_outputs(model: Model, batch: Data, rate: float, hidden: bool = False) -> Tensor:
    """A row for each graph. ``rate`` is that of the features' dropout."""
    x, pool = dropout(batch.x, rate) if rate else batch.x, _POOLS[model.pooling]
    count = batch.ptr.size(0) - 1
    if isinstance(model, OwnModel):
        out = model(own_inputs(batch) | {"x": x})
        return pool(out, batch.batch, count) if out.size(0) == x.size(0) else out
    graph = Graph.from_edge_index(batch.edge_index, x.size(0))
    graph._store.is_short_lived = True
    if "edge_weight" in batch:
        graph = neighbourhood(graph, EdgeWeights(*(batch[key] for key in EdgeWeights._fields)))
    depth, finish = model.ending(hidden)
    for index in range(depth):
        x = model.apply_block(index, graph, x)
    return finish(pool(x, batch.batch, count))


@torch.no_grad()
def predict_graphs(
    model: Model, task: GraphTask, graphs: Tensor, settings: TrainingSettings, hidden: bool = False
) -> Tensor:
    model.eval()
    with autocast(task.labels.device, settings.use_amp):
        batches = map(task.batch, graphs.cpu().split(settings.batch_size or _BATCH_SIZE))
        return torch.cat([graph_outputs(model, each, 0.0, hidden).float() for each in batches])


def evaluate_graphs(
    model: Model, task: GraphTask, part: str, settings: TrainingSettings
) -> dict[str, float]:
    """The ranks share the work, and all get the scores."""
    graphs = task.nodes[part]
    if 1 < ranks.count() <= len(graphs):
        own = graphs.tensor_split(ranks.count())[ranks.rank()]
        outputs = concatenate(predict_graphs(model, task, own, settings))
    else:
        outputs = predict_graphs(model, task, graphs, settings)
    return metrics.read_scores(
        task, part, outputs, metrics.loss(task, outputs, task.labels[graphs])
    )


class GraphTrainer(BatchTrainer):
    model: Model
    task: GraphTask

    def __init__(self, model: nn.Module, task: GraphTask, config: TrainingConfig) -> None:
        batch_size = config.training.batch_size or _BATCH_SIZE
        super().__init__(model, task, config, batch_size, graph_outputs)

    def _batches(self) -> Iterator[Data]:
        graphs = self.task.nodes["train"].cpu()
        seed = derive_seed(self.settings.seed, self.epochs_done)
        order = torch.randperm(len(graphs), generator=torch.Generator().manual_seed(seed))
        for index in range(len(self._schedule)):
            own = self._schedule.batch(index, ranks.rank())
            places = order[own.start : own.stop]
            batch = self.task.batch(graphs[places])
            batch.input_id = places.to(self.device, non_blocking=True)
            yield batch

    def _evaluate(self, part: str) -> dict[str, float]:
        return evaluate_graphs(self.model, self.task, part, self.settings)
