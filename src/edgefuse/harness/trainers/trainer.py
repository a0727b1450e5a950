"""One model on one task, with all the state that decides its next step."""

import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.profiler import record_function

from edgefuse.distributed import PartitionedGraph, sync_batch_norm
from edgefuse.harness import ranks
from edgefuse.harness.config.training import TrainingConfig
from edgefuse.harness.data.task import Task
from edgefuse.harness.trainers.evaluation import evaluate
from edgefuse.harness.trainers.metrics import read_scores
from edgefuse.harness.trainers.optimizers import (
    build_optimizer,
    build_scheduler,
    explaining_overflow,
)
from edgefuse.harness.trainers.replay import EAGER_STEPS, replayed
from edgefuse.harness.trainers.step import Step
from edgefuse.sampling.inputs.schedule import derive_seed


class Pass(NamedTuple):
    """A forward and a backward pass."""

    loss: Tensor
    outputs: Tensor
    # Of a batch: the places of its outputs in the training split.
    places: Tensor | None = None


class Trainer:
    """Trains on the whole graph, which may be partitioned among the ranks.

    With several ranks, ``train`` and ``evaluate`` must give the same scores on all of them, and
    rank 0's state must be enough to resume them all.
    """

    steps_per_epoch = 1
    _step_type: Callable[..., Step] = Step

    def __init__(self, model: nn.Module, task: Task, config: TrainingConfig) -> None:
        if isinstance(task.graph, PartitionedGraph):
            sync_batch_norm(model)
        self.model, self.task, self.settings = model, task, config.training
        self.device = task.labels.device
        self.epochs_done = 0
        self._optimizer = build_optimizer(model, config.optimizer)
        self._scheduler = build_scheduler(
            self._optimizer, config.scheduler, self.settings.epochs, self.steps_per_epoch
        )
        self._build_step()

    def _build_step(self) -> None:
        step = type(self)._step_type(self.model, self.task, self._optimizer, self.settings)
        self._step = replayed(
            step, self.model, self._optimizer, self.settings.cuda_graph, self.device
        )

    def _skip_eager_steps(self) -> None:
        """A replayed optimizer is fused and rounds otherwise than an eager one.

        So a resumed run uses up the eager steps that the first made, before it loads its state.
        """
        self.model.train()
        for _ in range(min(self.epochs_done, EAGER_STEPS)):
            self._step()

    def train(self, epochs: int, after_step: Callable[[], None] | None = None) -> dict[str, float]:
        """Train with no wait for the device between epochs, and describe the last one."""
        self.model.train()
        start = time.perf_counter()
        for _ in range(epochs):
            lr, passes = self._optimizer.param_groups[0]["lr"], []
            if ranks.count() > 1:  # each rank draws its own dropout, with no state to save
                torch.manual_seed(derive_seed(self.settings.seed, self.epochs_done, ranks.rank()))
            with explaining_overflow():
                for step in self._epoch():
                    passes += step
                    if after_step:
                        after_step()
            self.epochs_done += 1
        passes[-1].loss.item()  # the clock must wait for the device
        return {
            "epoch": self.epochs_done,
            "epoch_time": (time.perf_counter() - start) / epochs,
            "lr": float(lr),
            **self._training_scores(passes),
        }

    def steps(self) -> Iterator[Tensor]:
        """Optimizer steps without end, in the model's present mode. Each gives a loss."""
        while True:
            yield from (passes[-1].loss for passes in self._epoch())
            self.epochs_done += 1

    def _epoch(self) -> Iterator[list[Pass]]:
        """The passes of each optimizer step."""
        result = Pass(*self._step())
        if self._scheduler:
            self._scheduler.step()
        yield [result]

    def _training_scores(self, passes: list[Pass]) -> dict[str, float]:
        return read_scores(self.task, "train", passes[0].outputs, passes[0].loss)

    def evaluate(self, part: str) -> dict[str, float]:
        with record_function("evaluation"):
            if dist.is_initialized() and not isinstance(self.task.graph, PartitionedGraph):
                for buffer in self.model.buffers():  # each rank's batch norms have seen other rows
                    dist.broadcast(buffer, 0)
            return self._evaluate(part)

    def _evaluate(self, part: str) -> dict[str, float]:
        return evaluate(self.model, self.task, part, use_amp=self.settings.use_amp)

    def state_dict(self) -> dict[str, Any]:
        on_gpu = self.device.type == "cuda"
        return {
            "epoch": self.epochs_done,
            "model_state_dict": self.model.state_dict(),
            "optimizer_state_dict": self._optimizer.state_dict(),
            "scheduler_state_dict": self._scheduler and self._scheduler.state_dict(),
            "cpu_rng_state": torch.get_rng_state(),
            "cuda_rng_state": torch.cuda.get_rng_state(self.device) if on_gpu else None,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """For a trainer that has made no step yet."""
        self.epochs_done = state["epoch"]
        if self.settings.cuda_graph and self.device.type == "cuda":
            self._skip_eager_steps()
        self.model.load_state_dict(state["model_state_dict"])
        self._optimizer.load_state_dict(state["optimizer_state_dict"])
        if self._scheduler:
            self._scheduler.load_state_dict(state["scheduler_state_dict"])
        torch.set_rng_state(state["cpu_rng_state"])
        if self.device.type == "cuda":
            torch.cuda.set_rng_state(state["cuda_rng_state"], self.device)
