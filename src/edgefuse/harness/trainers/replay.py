"""Whether a training step is replayed as a CUDA graph, and the way back where it cannot be."""

import warnings
from collections.abc import Callable, Iterable
from typing import Generic, ParamSpec, TypeVar

import torch
from torch.optim import Optimizer

from edgefuse.cuda_graphs import CaptureError, capture
from edgefuse.cuda_graphs.state.survey import Survey
from edgefuse.errors import InputError
from edgefuse.harness import ranks
from edgefuse.harness.config.training import TrainingConfig

P = ParamSpec("P")
R = TypeVar("R")

EAGER_STEPS = 3

# The others keep state or their learning rate on the host.
_CAPTURABLE_OPTIMIZERS = ("adamw", "adam", "sgd", "rmsprop")
_CAPTURABLE_BACKENDS = (None, "auto", "cuda")


def settle_replay(
    config: TrainingConfig, backends: Iterable[str | None], *, in_batches: bool
) -> TrainingConfig:
    """Turns ``cuda_graph: auto`` off for a run that cannot be replayed, and refuses ``true``."""
    settings, obstacle = config.training, None
    if ranks.count() > 1:
        obstacle = "on a partitioned graph, or on several ranks"
    elif in_batches and settings.accumulation_steps > 1:
        obstacle = "that accumulates several batches"
    if settings.cuda_graph is True and obstacle:
        raise InputError(f"training.cuda_graph: cannot replay a step {obstacle}")
    is_unfit = (
        obstacle
        or settings.profile  # a replay hides the operators
        or config.optimizer.name not in _CAPTURABLE_OPTIMIZERS
        or any(name not in _CAPTURABLE_BACKENDS for name in backends)
    )
    is_off = is_unfit and settings.cuda_graph == "auto"
    return config.with_training(cuda_graph=False) if is_off else config


def replayed(
    step: Callable[P, R],
    model: torch.nn.Module,
    optimizer: Optimizer,
    setting: bool | str,
    device: torch.device,
) -> Callable[P, R]:
    """``step`` itself, unless ``setting``, which is ``training.cuda_graph``, applies here."""
    if not setting or device.type != "cuda":
        return step
    captured = capture(step, optimizer=optimizer, warmup=EAGER_STEPS)
    return _WherePossible(step, captured, model, device) if setting == "auto" else captured


class _WherePossible(Generic[P, R]):
    """A recording that fails has computed nothing, so the eager step can take its place."""

    def __init__(
        self,
        eager: Callable[P, R],
        captured: Callable[P, R],
        model: torch.nn.Module,
        device: torch.device,
    ) -> None:
        self._eager, self._current, self._device = eager, captured, device
        self._model, self._calls = model, 0
        warnings.filterwarnings("ignore", "the step runs ", RuntimeWarning)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        self._calls += 1
        if self._calls == EAGER_STEPS:
            self._before = Survey(self._model, [])
        elif self._calls == EAGER_STEPS + 1:
            # A replay would freeze what the model counts or anneals in Python.
            if self._before.changed_constants() or not _has_room(self._device):
                self._current = self._eager
            del self._before
        if self._current is self._eager or self._calls <= EAGER_STEPS:
            return self._current(*args, **kwargs)
        try:
            return self._current(*args, **kwargs)
        except (CaptureError, torch.OutOfMemoryError):
            self._current = self._eager
        return self._eager(*args, **kwargs)  # out here, the error no longer holds the recording


def _has_room(device: torch.device) -> bool:
    """A recording keeps a step's working memory to itself, and validation needs its own."""
    working = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return working < torch.cuda.mem_get_info(device)[0]
