"""Optimizers and learning-rate schedules from their YAML sections."""

import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn, optim
from torch.optim import Optimizer, lr_scheduler

from edgefuse.errors import InputError
from edgefuse.harness.config.training import OptimizerSettings, SchedulerSettings

_OPTIMIZERS: dict[str, Callable[..., Optimizer]] = {
    "adamw": optim.AdamW,
    "adam": optim.Adam,
    "sgd": optim.SGD,
    "rmsprop": optim.RMSprop,
    "adagrad": optim.Adagrad,
}
_SCHEDULERS: dict[str, Callable[..., lr_scheduler.LRScheduler]] = {
    "step": lr_scheduler.StepLR,
    "multistep": lr_scheduler.MultiStepLR,
    "exponential": lr_scheduler.ExponentialLR,
    "cosine": lr_scheduler.CosineAnnealingLR,
    "warm_restarts": lr_scheduler.CosineAnnealingWarmRestarts,
    "onecycle": lr_scheduler.OneCycleLR,
}


def _lion() -> Callable[..., Optimizer]:
    try:
        from lion_pytorch import Lion
    except ImportError as error:
        raise InputError("optimizer.name: 'lion' needs: pip install lion-pytorch") from error
    return Lion


def build_optimizer(model: nn.Module, settings: OptimizerSettings) -> Optimizer:
    factory = _lion() if settings.name == "lion" else _OPTIMIZERS[settings.name]
    # Keys of other optimizers are allowed, so that one more file can switch the optimizer.
    own_keys = set(inspect.signature(factory).parameters)
    arguments = settings.model_dump(include=own_keys, exclude_none=True)
    if "betas" in arguments:
        arguments["betas"] = tuple(arguments["betas"])

    trained = [p for p in model.parameters() if p.requires_grad]
    groups: list[dict[str, Any]] = [{"params": trained}]
    if settings.no_decay_norm_bias:
        groups = [
            {"params": [p for p in trained if p.dim() > 1]},
            {"params": [p for p in trained if p.dim() <= 1], "weight_decay": 0.0},
        ]
    try:
        return factory([group for group in groups if group["params"]], **arguments)
    except (ValueError, RuntimeError) as error:  # keys that exclude each other
        raise InputError(f"optimizer: {error}") from error


@contextmanager
def explaining_overflow() -> Iterator[None]:
    """Around steps of an optimizer and its schedule, whose numbers must fit the weights' dtype."""
    try:
        yield
    except (OverflowError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "without overflow" not in str(error):
            raise
        raise InputError(
            "the learning rate, or another of the optimizer's numbers, is too large for a float; "
            "lower optimizer.lr, scheduler.gamma, or whichever key there is that large"
        ) from error


def build_scheduler(
    optimizer: Optimizer, settings: SchedulerSettings, epochs: int, steps_per_epoch: int = 1
) -> lr_scheduler.LRScheduler | None:
    """A schedule to be stepped after every epoch or, with ``step_on_batch``, every step."""
    epochs *= steps_per_epoch if settings.step_on_batch else 1
    lr, length = optimizer.defaults["lr"], settings.T_max or epochs
    if settings.name == "cosine_warmup":
        warmup = settings.warmup(steps_per_epoch)
        factor = _warmup_then_cosine(warmup, length, settings.eta_min / lr)
        return lr_scheduler.LambdaLR(optimizer, factor)
    if settings.name == "onecycle" and settings.pct_start * epochs <= 1:
        raise InputError("scheduler: 'onecycle' needs pct_start × epochs to be above 1")
    if (factory := _SCHEDULERS.get(settings.name)) is None:
        return None
    keys = settings.model_dump() | {"T_max": length, "max_lr": settings.max_lr or lr}
    # A CUDA graph would keep the momentum that it was captured with, so it is not cycled.
    keys |= {"total_steps": epochs, "cycle_momentum": False}
    taken = inspect.signature(factory).parameters
    return factory(optimizer, **{key: value for key, value in keys.items() if key in taken})


def _warmup_then_cosine(warmup: int, length: int, floor: float) -> Callable[[int], float]:
    def factor(epoch: int) -> float:
        if epoch < warmup:
            return (epoch + 1) / warmup
        progress = min(1.0, (epoch - warmup) / max(1, length - warmup))
        return floor + (1 - floor) * (1 + math.cos(math.pi * progress)) / 2

    return factor
