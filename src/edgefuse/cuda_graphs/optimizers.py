"""Makes an optimizer's step replayable, and leaves its settings as the user made them."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, Optimizer

from edgefuse.cuda_graphs.errors import CaptureError


def parameters_of(optimizers: Sequence[Optimizer]) -> list[Tensor]:
    return [p for each in optimizers for group in each.param_groups for p in group["params"]]


def followed_rates(optimizers: Sequence[Optimizer]) -> set[int]:
    """The `id` of each group whose rate a replay reads from the GPU."""
    return {id(g) for each in optimizers for g in each.param_groups if _follows_rate(each, g)}


def frozen_settings(optimizers: Sequence[Optimizer], followed: set[int]) -> list[Any]:
    """What a capture bakes in. A replay is right only while this stays the same."""
    settings: list[Any] = list(map(id, parameters_of(optimizers)))
    for optimizer in optimizers:
        settings.append(id(optimizer.param_groups))  # `load_state_dict` replaces it
        for group in optimizer.param_groups:
            skipped = ("params", "lr") if id(group) in followed else ("params",)
            settings += [
                id(value) if isinstance(value, Tensor) else value
                for key, value in group.items()
                if key not in skipped
            ]
    return settings


class LearningRates:
    """Copies of the groups' learning rates on the GPU, which a replay reads."""

    def __init__(self, optimizers: Sequence[Optimizer], device: torch.device) -> None:
        self._optimizers = optimizers
        self._settings, self._groups = [], []
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                flags = _capture_flags(optimizer, group)
                if _follows_rate(optimizer, group):
                    rate = torch.zeros((), dtype=_scalar_dtype(group | flags), device=device)
                    self._groups.append((group, rate.detach()))
                    # Unfused SGD reads any other tensor back to the host.
                    is_plain_sgd = type(optimizer) is SGD and not flags["fused"]
                    flags |= {"lr": rate.requires_grad_(is_plain_sgd)}
                self._settings.append((group, flags))
        self._uploaded: list[Any] = [None] * len(self._groups)
        for optimizer in optimizers:
            _move_state_to_gpu(optimizer, device)

    def upload(self) -> None:
        for i, (group, rate) in enumerate(self._groups):
            if isinstance(group["lr"], Tensor):
                rate.copy_(group["lr"])
            elif group["lr"] != self._uploaded[i]:
                rate.fill_(group["lr"])
                self._uploaded[i] = group["lr"]

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        originals = [{key: group[key] for key in ("lr", *flags)} for group, flags in self._settings]
        for group, flags in self._settings:
            group.update(flags)
        rates = [(group, group["lr"], _version(group["lr"])) for group, _ in self._settings]
        for optimizer in self._optimizers:
            # Its steps outside a capture are deliberate, and need no advice about `capturable`.
            optimizer._warned_capturable_if_run_uncaptured = True
        try:
            yield
            for group, rate, version in rates:
                if group["lr"] is not rate or _version(rate) != version:
                    raise CaptureError("it sets the learning rate; step the scheduler outside it")
        finally:
            for (group, _), original in zip(self._settings, originals, strict=True):
                group.update(original)


def _version(rate: Any) -> int | None:
    return rate._version if isinstance(rate, Tensor) and not rate.is_inference() else None


def _follows_rate(optimizer: Optimizer, group: dict[str, Any]) -> bool:
    """If not, the rate is recorded as a number. A fused kernel would round fp64's to fp32."""
    flags = _capture_flags(optimizer, group)
    return bool(flags) and not ((group | flags).get("fused") and _is_wide(group))


def _capture_flags(optimizer: Optimizer, group: dict[str, Any]) -> dict[str, Any]:
    """The settings under which a group's step waits for nothing; empty if there are none."""
    flags: dict[str, Any] = {"capturable": True} if "capturable" in group else {}
    if type(optimizer) is SGD and _is_wide(group):
        return {"fused": False, "foreach": False}
    # For Adam, fusing saves some twenty small kernels, and SGD then takes its rate from the GPU.
    fuses_adam = isinstance(optimizer, Adam) and group["foreach"] is None and not _is_wide(group)
    if type(optimizer) is SGD or fuses_adam:
        flags |= {"fused": True, "foreach": None}
    return flags


def _is_wide(group: dict[str, Any]) -> bool:
    return any(p.dtype == torch.float64 or p.is_complex() for p in group["params"])


def _scalar_dtype(group: dict[str, Any]) -> torch.dtype:
    """Of the rate and the step count. Fused kernels read both as fp32, whatever they are."""
    return torch.float64 if _is_wide(group) and not group.get("fused") else torch.float32


def _move_state_to_gpu(optimizer: Optimizer, device: torch.device) -> None:
    name = type(optimizer).__name__
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter.device != device:
                raise CaptureError(f"{name} has a parameter on {parameter.device}, not on {device}")
            state = optimizer.state.get(parameter, {})
            for key, value in state.items():
                if value is None or (isinstance(value, Tensor) and value.device == device):
                    continue
                if not (isinstance(value, Tensor) and "capturable" in group):
                    raise CaptureError(
                        f"{name} keeps {key!r} on the host and has no capturable form; "
                        "Adam, AdamW, RMSprop and SGD do"
                    )
                state[key] = value.to(device)
            if isinstance(state.get("step"), Tensor):
                dtype = _scalar_dtype(group | _capture_flags(optimizer, group))
                state["step"] = state["step"].to(dtype)
