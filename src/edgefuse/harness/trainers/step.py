"""One optimizer step on the whole graph. It never synchronises, so a CUDA graph can hold it."""

from torch import Tensor, nn
from torch.nn.functional import dropout
from torch.optim import Optimizer
from torch.profiler import record_function

from edgefuse.distributed import sum_gradients
from edgefuse.harness import ranks
from edgefuse.harness.config.training import TrainingSettings
from edgefuse.harness.data.task import Task
from edgefuse.harness.trainers import metrics
from edgefuse.harness.trainers.evaluation import whole_graph_outputs

_SPARSE_SHARE = 0.1


class FeatureDropout:
    """For a bag of words, drawing a number for each zero would cost more than the whole model."""

    def __init__(self, features: Tensor, rate: float) -> None:
        self._features, self._rate = features, rate
        self._nonzero: Tensor | None = None
        if rate and features.count_nonzero() < _SPARSE_SHARE * features.numel():
            self._nonzero = features.flatten().nonzero().flatten()
            self._values = features.flatten()[self._nonzero]
            self._dropped = features.new_zeros(features.shape)

    def __call__(self) -> Tensor:
        """The result is valid until the next call."""
        if self._nonzero is None:
            return dropout(self._features, self._rate)
        self._dropped.view(-1).scatter_(0, self._nonzero, dropout(self._values, self._rate))
        return self._dropped


def clip_and_step(model: nn.Module, optimizer: Optimizer, settings: TrainingSettings) -> None:
    if settings.clip_grad_norm:
        nn.utils.clip_grad_norm_(model.parameters(), settings.clip_grad_norm)
    optimizer.step()


class Step:
    """With several ranks, each has a share of the loss."""

    def __init__(
        self, model: nn.Module, task: Task, optimizer: Optimizer, settings: TrainingSettings
    ) -> None:
        self._model, self._task, self._optimizer, self._settings = model, task, optimizer, settings
        self._features = FeatureDropout(task.features, task.feature_dropout)

    def __call__(self) -> tuple[Tensor, Tensor]:
        """The mean loss of the accumulated passes, and the last one's outputs."""
        settings = self._settings
        self._optimizer.zero_grad()
        total, outputs = self._forward_and_backward()
        for _ in range(settings.accumulation_steps - 1):
            share, outputs = self._forward_and_backward()
            total = total + share
        if ranks.count() > 1:
            sum_gradients(self._model)
        clip_and_step(self._model, self._optimizer, settings)
        return total, outputs

    def _forward_and_backward(self) -> tuple[Tensor, Tensor]:
        settings = self._settings
        with record_function("forward"):
            rows = whole_graph_outputs(
                self._model, self._task, self._features(), use_amp=settings.use_amp
            )
            loss, outputs = self._loss(rows)
            share = loss / settings.accumulation_steps
        with record_function("backward"):
            share.backward()
        return share.detach(), outputs.detach()

    def _loss(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """From the model's row for each node. Also the outputs that it is the loss of."""
        task, smoothing = self._task, self._settings.label_smoothing
        outputs, labels = (
            each.index_select(0, task.nodes["train"]) for each in (rows, task.labels)
        )
        return metrics.loss_share(task, outputs, labels, smoothing), outputs
