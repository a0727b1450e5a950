"""Training on sampled mini-batches, data-parallel where there are several ranks."""

import math
from collections.abc import Callable
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import dropout
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.profiler import record_function
from torch_geometric.data import Data

from edgefuse.errors import InputError
from edgefuse.graph import Graph
from edgefuse.harness.config.training import TrainingConfig, TrainingSettings
from edgefuse.harness.data.task import NodeTask
from edgefuse.harness.edge_weights import EdgeWeights
from edgefuse.harness.models.classifier import NodeClassifier
from edgefuse.harness.models.neighbourhood import neighbourhood
from edgefuse.harness.training import metrics, ranks
from edgefuse.harness.training.evaluation import autocast, scores_at
from edgefuse.harness.training.replay import replayed
from edgefuse.harness.training.step import clip_and_step
from edgefuse.harness.training.trainer import Trainer
from edgefuse.sampling import NeighborLoader, SampledBatch
from edgefuse.sampling.schedule import EvenSchedule

_BATCH_SIZE = 1024


def build_loader(task: NodeTask, settings: TrainingSettings) -> NeighborLoader:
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


class _BatchModel(nn.Module):
    def __init__(self, model: NodeClassifier, feature_dropout: float, device: torch.device) -> None:
        super().__init__()
        self.model, self._feature_dropout = model, feature_dropout
        # Keeps DistributedDataParallel from warning that it has found no unused parameter.
        self.unused = nn.Parameter(torch.zeros(1, device=device))

    def forward(self, batch: SampledBatch) -> Tensor:
        x = dropout(batch.x, self._feature_dropout)
        for index, graph in enumerate(_graphs_of(batch)):
            x = self.model.apply_block(index, graph, x)
        return self.model.apply_head(x)


class _BatchStep:
    """One batch's passes. It never synchronises and changes nothing in Python, so it replays."""

    def __init__(
        self, forward: nn.Module, task: NodeTask, optimizer: Optimizer, settings: TrainingSettings
    ) -> None:
        self._forward, self._task = forward, task
        self._optimizer, self._settings = optimizer, settings
        self._labels = task.labels[task.nodes["train"]]

    def __call__(
        self, batch: SampledBatch, weight: Tensor, is_first: bool, is_last: bool
    ) -> tuple[Tensor, Tensor]:
        """The seeds' outputs, and the sum of their losses.

        An optimizer step takes the batches from one that ``is_first`` to one that ``is_last``.
        """
        settings = self._settings
        if is_first:
            self._optimizer.zero_grad()
        with nullcontext() if is_last else getattr(self._forward, "no_sync", nullcontext)():
            with record_function("forward"):
                with autocast(weight.device, settings.use_amp):
                    output = self._forward(batch).float()
                labels = self._labels.index_select(0, batch.input_id)
                loss = metrics.loss(self._task, output, labels, settings.label_smoothing)
                loss = loss * labels.size(0)
            with record_function("backward"):
                (loss * weight).backward()
        if is_last:
            clip_and_step(self._forward, self._optimizer, settings)
        return output.detach(), loss.detach()


class SampledTrainer(Trainer):
    """An epoch visits each training node once, on one of the ranks."""

    model: NodeClassifier

    def __init__(self, model: NodeClassifier, task: NodeTask, config: TrainingConfig) -> None:
        settings = config.training
        if (hops := len(settings.num_neighbors or [])) != len(model.blocks):
            raise InputError(
                f"training.num_neighbors has {hops} fan-out(s), and the model has "
                f"{len(model.blocks)} layer(s); give one for each"
            )
        if len(task.nodes["train"]) < ranks.count():
            raise InputError(f"there are fewer training nodes than the {ranks.count()} ranks")
        self._loader = build_loader(task, settings)
        self._schedule = EvenSchedule(
            len(task.nodes["train"]), self._loader.batch_size, ranks.count()
        )
        self._loader._order.schedule = self._schedule
        has_batch_norm = any(isinstance(module, nn.BatchNorm1d) for module in model.modules())
        if has_batch_norm and len(self._schedule.batch(0, 0)) < 2:  # the first is the smallest
            raise InputError("training.batch_size: a batch norm needs batches of 2 or more")
        self.steps_per_epoch = math.ceil(len(self._loader) / settings.accumulation_steps)
        self._steps_schedule = config.scheduler.step_on_batch
        super().__init__(model, task, config)

    def _build_step(self) -> None:
        forward: nn.Module = _BatchModel(self.model, self.task.feature_dropout, self.device)
        if dist.is_initialized():
            # Some of PyG's layers have unused parameters. Looking for them also keeps the buckets
            # as they are; otherwise a resumed run would sum its first gradients in another order.
            forward = DistributedDataParallel(forward, find_unused_parameters=True)
        step = _BatchStep(forward, self.task, self._optimizer, self.settings)
        self._batch_step = replayed(step, self._optimizer, self.settings.cuda_graph, self.device)

    def _skip_eager_steps(self) -> None:
        """No use here: how a batch is padded also depends on those before it."""

    def _train_epoch(self, after_step: Callable[[], None] | None) -> tuple[Tensor, Tensor]:
        loader, settings = self._loader, self.settings
        loader.set_epoch(self.epochs_done)
        seen, outputs, losses = [], [], []
        for index, batch in enumerate(loader):
            first = index - index % settings.accumulation_steps
            last = min(first + settings.accumulation_steps, len(loader)) - 1
            # Each node of an optimizer step counts alike, whichever batch and rank it is in.
            nodes = self._schedule.step(last).stop - self._schedule.step(first).start
            weight = torch.full((), ranks.count() / nodes, device=self.device)
            output, loss = self._batch_step(batch, weight, index == first, index == last)
            seen.append(batch.input_id)
            outputs.append(output)
            losses.append(loss)
            if index == last:
                if self._scheduler and self._steps_schedule:
                    self._scheduler.step()
                if after_step:
                    after_step()
        if self._scheduler and not self._steps_schedule:
            self._scheduler.step()

        total, count = torch.stack(losses).sum(), len(self.task.nodes["train"])
        placed = outputs[0].new_zeros((count, outputs[0].size(1)))
        placed.index_copy_(0, torch.cat(seen), torch.cat(outputs))
        if dist.is_initialized():
            dist.all_reduce(total)
            dist.all_reduce(placed)
        return total / count, placed

    def evaluate(self, part: str) -> dict[str, float]:
        with record_function("evaluation"):
            if dist.is_initialized():  # each rank's batch norms have seen their own last batch
                for buffer in self.model.buffers():
                    dist.broadcast(buffer, 0)
            outputs = predict_by_layer(self.model, self._loader, use_amp=self.settings.use_amp)
            return scores_at(self.task, outputs, part)
