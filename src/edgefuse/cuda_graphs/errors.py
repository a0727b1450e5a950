"""Says why a step cannot be captured."""

import traceback
from pathlib import Path
from typing import Any

import torch

NOT_REPLAYED: Any = object()
"""In the place of the outputs of a step that has yet to run."""


class CaptureError(RuntimeError):
    """The step does something that a replay would not repeat."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"the step cannot be captured: {cause}")
        self.cause = cause


class HostRandomError(CaptureError):
    def __init__(self) -> None:
        super().__init__("it draws random numbers on the CPU; draw them on the GPU")


class NoRuleError(CaptureError):
    def __init__(self, op: Any, line: str) -> None:
        name = op._schema.name.rpartition("::")[2]
        super().__init__(f"`{name}` at {line} could give another result on padded tensors")


class NewStateError(CaptureError):
    """The first time, that may be an optimizer's state, which the next step will find."""

    def __init__(self, name: str) -> None:
        super().__init__(f"it keeps a result in {name}; return it instead")


class BadIdError(IndexError, ValueError):
    """Indexing raises the one, and our layers the other."""


# What CUDA and PyTorch say when captured code waits for the GPU.
_WAITING = ("not permitted when stream is capturing", "Cannot copy between CPU and CUDA")


def explain(error: Exception) -> CaptureError:
    """The error that a step raised under capture, with the line outside PyTorch that led to it."""
    if isinstance(error, CaptureError):
        return error
    ours = {Path(torch.__file__).parent, Path(__file__).parent}
    frames = traceback.extract_tb(error.__traceback__)
    frame = ([each for each in frames if ours.isdisjoint(Path(each.filename).parents)] or frames)[
        -1
    ]
    place = f"`{frame.line}` ({frame.filename}, line {frame.lineno})"
    if any(words in str(error) for words in _WAITING):
        return CaptureError(
            f"{place} waits for the GPU, as .item(), .cpu() and printing a tensor all do; "
            "return tensors instead"
        )
    return CaptureError(f"{place} raised {type(error).__name__}: {error}")
