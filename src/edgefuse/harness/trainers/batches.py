"""Training in batches of sampled nodes or of graphs, data-parallel on several ranks."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.profiler import record_function
from torch_geometric.data import Data

from edgefuse.errors import InputError
from edgefuse.harness import ranks
from edgefuse.harness.config.training import TrainingConfig, TrainingSettings
from edgefuse.harness.data.task import Task
from edgefuse.harness.trainers import metrics
from edgefuse.harness.trainers.evaluation import autocast
from edgefuse.harness.trainers.replay import replayed
from edgefuse.harness.trainers.step import clip_and_step
from edgefuse.harness.trainers.trainer import Pass, Trainer
from edgefuse.sampling.inputs.schedule import EvenSchedule

Outputs = Callable[[Any, Any, float], Tensor]
"""From a model, a batch and the features' dropout rate to a row for each of the batch's inputs."""


class _BatchModel(nn.Module):
    def __init__(self, model: nn.Module, outputs: Outputs, task: Task) -> None:
        super().__init__()
        self.model, self._outputs, self._feature_dropout = model, outputs, task.feature_dropout
        # Keeps DistributedDataParallel from warning that it has found no unused parameter.
        self.unused = nn.Parameter(torch.zeros(1, device=task.labels.device))

    def forward(self, batch: Data) -> Tensor:
        return self._outputs(self.model, batch, self._feature_dropout)


class _BatchStep:
    """One batch's passes. It never synchronises and changes nothing in Python, so it replays."""

    def __init__(
        self, forward: nn.Module, task: Task, optimizer: Optimizer, settings: TrainingSettings
    ) -> None:
        self._forward, self._task = forward, task
        self._optimizer, self._settings = optimizer, settings
        self._labels = task.labels[task.nodes["train"]]

    def __call__(
        self, batch: Data, weight: Tensor, is_first: bool, is_last: bool
    ) -> tuple[Tensor, Tensor]:
        """The sum of the inputs' losses, and their outputs.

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
        return loss.detach(), output.detach()


class BatchTrainer(Trainer, ABC):
    """An epoch visits each training node or graph once, on one of the ranks."""

    def __init__(
        self,
        model: nn.Module,
        task: Task,
        config: TrainingConfig,
        batch_size: int,
        outputs: Outputs,
    ) -> None:
        count, self._outputs = len(task.nodes["train"]), outputs
        if count < ranks.count():
            raise InputError(f"there are fewer training nodes than the {ranks.count()} ranks")
        self._schedule = EvenSchedule(count, batch_size, ranks.count())
        self.steps_per_epoch = math.ceil(len(self._schedule) / config.training.accumulation_steps)
        self._steps_schedule = config.scheduler.step_on_batch
        super().__init__(model, task, config)

    @abstractmethod
    def _batches(self) -> Iterable[Data]:
        """This rank's, by `_schedule`. `input_id` has their places in the training split."""

    def _build_step(self) -> None:
        forward: nn.Module = _BatchModel(self.model, self._outputs, self.task)
        if dist.is_initialized():
            # Some of PyG's layers have unused parameters. Looking for them also keeps the buckets
            # as they are; otherwise a resumed run would sum its first gradients in another order.
            forward = DistributedDataParallel(forward, find_unused_parameters=True)
        step = _BatchStep(forward, self.task, self._optimizer, self.settings)
        self._batch_step = replayed(
            step, self.model, self._optimizer, self.settings.cuda_graph, self.device
        )

    def _skip_eager_steps(self) -> None:
        """No use here: how a batch is padded also depends on those before it."""

    def _epoch(self) -> Iterator[list[Pass]]:
        size, passes = self.settings.accumulation_steps, []
        for index, batch in enumerate(self._batches()):
            first = index - index % size
            last = min(first + size, len(self._schedule)) - 1
            # Each input of an optimizer step counts alike, whichever batch and rank it is in.
            count = self._schedule.step(last).stop - self._schedule.step(first).start
            weight = torch.full((), ranks.count() / count, device=self.device)
            loss, outputs = self._batch_step(batch, weight, index == first, index == last)
            passes.append(Pass(loss, outputs, batch.input_id))
            if index == last:
                if self._scheduler and self._steps_schedule:
                    self._scheduler.step()
                yield passes
                passes = []
        if self._scheduler and not self._steps_schedule:
            self._scheduler.step()

    def _training_scores(self, passes: list[Pass]) -> dict[str, float]:
        losses, outputs, places = zip(*passes, strict=True)
        total, count = torch.stack(losses).sum(), len(self.task.nodes["train"])
        placed = outputs[0].new_zeros((count, outputs[0].size(1)))
        placed.index_copy_(0, torch.cat(places), torch.cat(outputs))
        if dist.is_initialized():
            dist.all_reduce(total)
            dist.all_reduce(placed)
        return metrics.read_scores(self.task, "train", placed, total / count)
