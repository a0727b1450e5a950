"""The state that no reference leads to: PyTorch's modes, optimizer settings, host generators."""

import contextlib
import pickle
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy
import torch
from torch.optim import Optimizer

from edgefuse import context
from edgefuse.cuda_graphs.errors import HostRandomError
from edgefuse.cuda_graphs.optimizers import (
    followed_rates,
    frozen_settings,
    parameters_of,
)
from edgefuse.cuda_graphs.state.guards import Guard
from edgefuse.cuda_graphs.state.survey import Survey


def survey_of(
    step: Callable[..., Any],
    arguments: Any,
    optimizers: Sequence[Optimizer],
    is_for_cpu: bool = False,
) -> Survey:
    settings = "an optimizer setting (for OneCycleLR, pass cycle_momentum=False)"
    followed = followed_rates(optimizers)
    guards = [
        Guard(
            frozen_settings, optimizers, followed, frozen_settings(optimizers, followed), settings
        ),
        Guard.on(lambda *_: _pytorch_modes(), None, "a mode of PyTorch", is_mode=True),
    ]
    return Survey(
        (step, arguments, tuple(optimizers), parameters_of(optimizers)), guards, is_for_cpu
    )


def _pytorch_modes() -> tuple[Any, ...]:
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cuda"),
        torch.get_autocast_dtype("cuda"),
        torch.are_deterministic_algorithms_enabled(),
        torch.backends.cuda.matmul.fp32_precision,
        context.selection(),
    )


@contextlib.contextmanager
def no_host_random() -> Iterator[None]:
    before = _host_random_state()
    yield
    if _host_random_state() != before:
        raise HostRandomError


def _host_random_state() -> tuple[Any, ...]:
    return torch.get_rng_state().tolist(), random.getstate(), pickle.dumps(numpy.random.get_state())
